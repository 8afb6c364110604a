#include "plugins/cpu/reduce/spread.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "keyrail/sdk/element.h"

namespace keyrail::cpu {
namespace {

// Leaves in the results the sums of the squared distances from the means.
template <typename T>
void SumSquaredDeviations(const Matrix& results, int64_t count, const AddUp& add_up) {
  using enum Reduction::Terms;
  T* const out = reinterpret_cast<T*>(results.data);
  const int64_t num_results = results.cols;
  Scratch scratch;
  T* const kept = reinterpret_cast<T*>(scratch.Get(num_results * sizeof(T)));
  add_up(kElements);
  std::copy_n(out, num_results, kept);
  add_up(kSquaredDeviations);

  const T margin = 64 * std::numeric_limits<T>::epsilon() * static_cast<T>(count);
  bool error_of_mean_shows = false;
  for (int64_t i = 0; i < num_results; ++i) {
    error_of_mean_shows |= out[i] > 0 && out[i] <= margin * kept[i] * kept[i];
  }
  if (!error_of_mean_shows) return;

  // The mean of the deviations is that error. What is too small to add to the mean is kept.
  std::copy_n(kept, num_results, out);
  add_up(kDeviations);
  for (int64_t i = 0; i < num_results; ++i) {
    const T better = kept[i] + out[i];
    kept[i] = out[i] - (better - kept[i]);
    out[i] = better;
  }
  add_up(kSquaredDeviations);
  for (int64_t i = 0; i < num_results; ++i) {
    if (out[i] > 0 && std::isfinite(out[i])) out[i] -= static_cast<T>(count) * kept[i] * kept[i];
  }
}

}  // namespace

// Two passes, since the sum of the squares alone would lose a small spread about a large mean.
void FindSpread(const Matrix& results, int64_t count, double freedom, bool takes_root,
                const AddUp& add_up) {
  const KrDType dtype = results.dtype;
  (dtype == KR_DTYPE_FLOAT32 ? SumSquaredDeviations<float>
                             : SumSquaredDeviations<double>)(results, count, add_up);
  alignas(16) std::byte divisor[16];
  StoreElement(kr_float(freedom), dtype, divisor);
  const void* operands[] = {results.data, divisor};
  ActiveLoops().map(Map::kDivide, dtype)(results.data, operands, 0b10, results.cols);
  if (takes_root) ActiveLoops().map(Map::kSqrt, dtype)(results.data, operands, 0, results.cols);
}

}  // namespace keyrail::cpu
