// One row of rms_norm, for its kernel and for fusion alike.
#pragma once

#include <cmath>
#include <limits>

#include "plugins/cpu/nn/layers.h"

namespace keyrail::cpu {

inline double RmsEpsilon(const KrValue& given, KrDType dtype) {
  if (given.tag != KR_NONE) return given.as.f;
  return dtype == KR_DTYPE_FLOAT32 ? std::numeric_limits<float>::epsilon()
                                   : std::numeric_limits<double>::epsilon();
}

// `weight` may be null. `y` and `x` do not overlap.
template <typename T>
void NormalizeByRms(void* y, const void* x, const void* weight, double eps, int64_t count) {
  constexpr KrDType kDType = sizeof(T) == 4 ? KR_DTYPE_FLOAT32 : KR_DTYPE_FLOAT64;
  const MapLoop multiply = ActiveLoops().map(Map::kMultiply, kDType);
  Apply(multiply, y, {x, x}, 0, count);
  T squares = 0;
  const auto sum = ActiveLoops().fold(Fold::kSum, kDType).rows;
  sum(Matrix::Dense(y, kDType, 1, count), 0, {&squares, nullptr});
  const T scale = 1 / std::sqrt(squares / static_cast<T>(count) + static_cast<T>(eps));
  Apply(multiply, y, {x, &scale}, 0b10, count);
  if (weight != nullptr) Apply(multiply, y, {y, weight}, 0, count);
}

}  // namespace keyrail::cpu
