// Reductions. A team folds one share of one result's terms, in an order that only the shapes
// decide.
#pragma once

#include "plugins/cuda/kernels/operations.h"
#include "plugins/cuda/kernels/threads.h"

namespace keyrail::cuda {

template <typename T>
KEYRAIL_INLINE T IdentityOf(int operation) {
  if constexpr (!kIsComplexNumber<T>) {
    const bool seeks_most = operation == kMaximum || operation == kArgMax;
    if (seeks_most || operation == kMinimum || operation == kArgMin) {
      if constexpr (std::is_floating_point_v<T>) {
        return seeks_most ? -INFINITY : INFINITY;
      } else {
        const auto lowest =
            std::is_signed_v<T> ? pointwise::Wrapping(T(1)) << (8 * sizeof(T) - 1) : 0;
        return T(seeks_most ? lowest : ~lowest);
      }
    }
  }
  return T(operation == kMultiply ? 1 : 0);
}

template <typename T>
struct Found {
  T value;
  int64_t position;
};

// A NaN beats every number, and of equals the first wins.
template <typename T>
KEYRAIL_INLINE Found<T> Better(Found<T> a, Found<T> b) {
  if constexpr (!kIsComplexNumber<T>) {
    const bool tie = a.value == b.value || (IsNan(a.value) && IsNan(b.value));
    const bool beats =
        IsNan(a.value) || (kSettings.operation == kArgMax ? a.value > b.value : a.value < b.value);
    if (!(tie ? a.position < b.position : beats)) return b;
  }
  return a;
}

template <typename T>
KEYRAIL_INLINE void Run(const Reduce& p) {
  constexpr int kLoadsInFlight = 4;
  const int operation = kSettings.operation;
  const bool locates = operation == kArgMax || operation == kArgMin;
  const int size = SizeOf(kSettings.in[0]);
  const Team team(p.teams);
  const int64_t result = int64_t{blockIdx.x / p.splits} * team.per_block + team.slot;
  const int64_t split = blockIdx.x % p.splits;
  const int64_t next = (split + 1) * p.share;
  const int64_t end = result >= p.results ? 0 : (next < p.terms ? next : p.terms);
  const char* line = p.in + Locate(p.kept, kSettings.rank, result).of[0];

  Found<T> total = {IdentityOf<T>(operation), int64_t{1} << 62};
  for (int64_t first = split * p.share + team.lane; first < end;
       first += kLoadsInFlight * team.lanes) {
    Bits packs[kLoadsInFlight] = {};
    KEYRAIL_UNROLL
    for (int k = 0; k < kLoadsInFlight; ++k) {
      const int64_t term = first + k * team.lanes;
      if (term >= end) continue;
      packs[k] =
          Read(line + Locate(p.folded, kSettings.folded_rank, term).of[0], size * kSettings.pack);
    }
    KEYRAIL_UNROLL
    for (int k = 0; k < kLoadsInFlight; ++k) {
      const int64_t term = first + k * team.lanes;
      if (term >= end) continue;
      KEYRAIL_UNROLL
      for (int i = 0; i < kSettings.pack; ++i) {
        const T x = DecodeInput<T>(Extract(packs[k], i, size), 0);
        int64_t position = term * kSettings.pack + i;
        if (kSettings.resumes != 0) {
          position = p.earlier_positions[result * p.terms * kSettings.pack + position];
        }
        total =
            locates ? Better(total, {x, position}) : Found<T>{Join(operation, total.value, x), 0};
      }
    }
  }
  if (locates) {
    total = team.Fold(total, [](Found<T> a, Found<T> b) { return Better(a, b); });
  } else {
    total.value = team.Fold(total.value, [=](T a, T b) { return Join(operation, a, b); });
  }
  if (team.lane != 0 || result >= p.results) return;
  if constexpr (!std::is_integral_v<T>) {
    using Real = std::conditional_t<std::is_same_v<T, float> || std::is_same_v<T, Complex<float>>,
                                    float, double>;
    if (operation == kMean) total.value = total.value / static_cast<Real>(p.divisor);
  }
  if (p.values != nullptr) StoreOutput(p.values, result * p.splits + split, total.value);
  if (locates) p.positions[result * p.splits + split] = total.position;
}

}  // namespace keyrail::cuda
