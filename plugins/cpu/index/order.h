// The order in which elements are sorted, and sorts of dense runs.
#pragma once

#include <cmath>
#include <tuple>

#include "keyrail/sdk/element.h"
#include "keyrail/sdk/tensor.h"

namespace keyrail::cpu {

// Element `index` of a run of T, as something that C++ can compare.
template <typename T>
auto ElementAt(const void* run, int64_t index) {
  if constexpr (std::is_same_v<T, bool>) {
    return static_cast<const uint8_t*>(run)[index] != 0;  // A foreign bool may hold any byte.
  } else if constexpr (kIsHalf<T>) {
    return static_cast<float>(static_cast<const T*>(run)[index]);
  } else {
    return static_cast<const T*>(run)[index];
  }
}

// Ascending, with NaNs last. Complex numbers, which only sets need to order, go by their parts.
template <typename T>
bool Before(T a, T b) {
  if constexpr (kIsComplex<T>) {
    const auto rank = [](T z) {
      const bool real = std::isnan(z.real());
      const bool imag = std::isnan(z.imag());
      return std::tuple(real, imag, real ? 0 : z.real(), imag ? 0 : z.imag());
    };
    return rank(a) < rank(b);
  } else if constexpr (std::is_floating_point_v<T>) {
    return !(a >= b) & !std::isnan(a);
  } else {
    return a < b;
  }
}

// Both are stable, and put NaNs last in either direction. `out` and `in` do not overlap. Complex
// numbers are always put in ascending order.
void SortRun(KrDType dtype, void* out, const void* in, int64_t count, bool descending);
void ArgSortRun(KrDType dtype, int64_t* out, const void* in, int64_t count, bool descending);

// The 64-bit dtype that holds an integer operand exactly, or none for any other operand.
inline KrDType ExactDType(const KrValue& operand) {
  if (operand.tag == KR_FLOAT || operand.tag == KR_COMPLEX) return KR_DTYPE_NONE;
  if (operand.tag != KR_TENSOR) return operand.tag == KR_UINT ? KR_DTYPE_UINT64 : KR_DTYPE_INT64;
  const KrDType dtype = DTypeOf(operand.as.tensor);
  if (IsInexact(dtype)) return KR_DTYPE_NONE;
  return dtype == KR_DTYPE_UINT64 ? dtype : KR_DTYPE_INT64;
}

}  // namespace keyrail::cpu
