// Softmax and the norms, in one launch. A team reads its line from memory once, and then from the
// caches.
#pragma once

#include "plugins/cuda/kernels/threads.h"

namespace keyrail::cuda {

template <typename T>
KEYRAIL_INLINE void Run(const Normalize& p) {
  if constexpr (std::is_floating_point_v<T>) {
    const Team team(p.teams);
    const int64_t line = int64_t{blockIdx.x} * team.per_block + team.slot;
    const int64_t length = line < p.lines ? p.length : 0;
    const int64_t start = line / p.inner * p.length * p.inner + line % p.inner;
    const auto x = [&](int64_t i) { return LoadInput<T>(p.in, start + i * p.inner); };
    const auto sum = [&](auto term) {
      T total = 0;
      for (int64_t i = team.lane; i < length; i += team.lanes) total += term(x(i));
      return team.Fold(total, [](T a, T b) { return a + b; });
    };
    const auto store = [&](auto result) {
      for (int64_t i = team.lane; i < length; i += team.lanes) {
        StoreOutput(p.out, start + i * p.inner, result(x(i), i));
      }
    };

    if (kSettings.operation == kSoftmax || kSettings.operation == kLogSoftmax) {
      T most = -INFINITY;
      for (int64_t i = team.lane; i < length; i += team.lanes) most = std::fmax(most, x(i));
      most = team.Fold(most, [](T a, T b) { return std::fmax(a, b); });
      const T total = sum([&](T value) { return std::exp(value - most); });
      const T scale = kSettings.operation == kSoftmax ? 1 / total : std::log(total);
      return store([&](T value, int64_t) {
        return kSettings.operation == kSoftmax ? std::exp(value - most) * scale
                                               : value - most - scale;
      });
    }
    const auto count = static_cast<T>(p.length);
    const bool centres = kSettings.operation == kLayerNorm;
    const T mean = centres ? sum([](T value) { return value; }) / count : 0;
    // A small deviation would magnify the mean's rounding error.
    const T error = centres ? sum([&](T value) { return value - mean; }) / count : 0;
    const auto centred = [&](T value) { return value - mean - error; };
    const T variance = sum([&](T value) { return centred(value) * centred(value); }) / count;
    const T scale = 1 / std::sqrt(variance + static_cast<T>(p.eps));
    store([&](T value, int64_t i) {
      value = centred(value) * scale;
      if (kSettings.in[1] != kNoDType) value *= LoadInput<T>(p.weight, i, 1);
      if (kSettings.in[2] != kNoDType) value += LoadInput<T>(p.bias, i, 2);
      return value;
    });
  }
}

}  // namespace keyrail::cuda
