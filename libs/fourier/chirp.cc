#include "libs/fourier/chirp.h"

#include <algorithm>
#include <bit>

#include "libs/fourier/roots.h"
#include "libs/fourier/split_plan.h"

namespace keyrail::fourier {
namespace {

// The least product of 2s, 3s and 5s that is at least `least`.
int64_t SmoothLength(int64_t least) {
  auto best = static_cast<int64_t>(std::bit_ceil<uint64_t>(least));
  for (int64_t fives = 1; fives < best; fives *= 5) {
    for (int64_t odd = fives; odd < best; odd *= 3) {
      const auto twos = static_cast<int64_t>(std::bit_ceil<uint64_t>((least + odd - 1) / odd));
      best = std::min(best, odd * twos);
    }
  }
  return best;
}

}  // namespace

// The spectrum is found in double precision, so that in single precision it adds little error.
template <typename T>
Chirp<T>::Chirp(const BundleLoops<T>& loops, const Transform& transform, int64_t unit)
    : factors(transform.length) {
  const int64_t length = transform.length;
  const int64_t distances = transform.inputs() + transform.outputs() - 1;
  const int64_t longer = unit * SmoothLength(RoundUp(distances, unit) / unit);
  std::vector<std::complex<double>> kernel(longer);
  const auto set = [&](int64_t k, std::complex<double> factor) {
    factors[k] = std::complex<T>(factor);
    if (k < transform.outputs()) kernel[k] = std::conj(factor);
    if (k > 0 && k < transform.inputs()) kernel[longer - k] = std::conj(factor);
  };
  const Roots<T> roots(2 * length);
  // The second half repeats the first backwards, but for a sign.
  for (int64_t k = 0, square = 0; 2 * k <= length; ++k) {
    std::complex<double> factor(roots.Unrounded(square));
    if (transform.inverse) factor = std::conj(factor);
    set(k, factor);
    if (k > 0) set(length - k, length % 2 == 0 ? factor : -factor);
    square += 2 * k + 1;
    if (square >= 2 * length) square -= 2 * length;
  }

  const SplitPlan<double> plan(loops.in_double(), {longer});
  AlignedVector<double> memory(plan.work_size() + plan.between_size());
  auto* line = reinterpret_cast<double*>(kernel.data());
  plan.Run(line, line, 1, &memory[plan.work_size()], [&](int64_t count, const Task<double>& task) {
    for (int64_t i = 0; i < count; ++i) task(i, memory.data());
  });
  memory = AlignedVector<double>();
  spectrum.reserve(longer);
  for (const std::complex<double>& term : kernel) {
    spectrum.emplace_back(term / static_cast<double>(longer));
  }
}

template struct Chirp<float>;
template struct Chirp<double>;

}  // namespace keyrail::fourier
