// The pointwise operations. Each takes and gives T; a truth is 0 or 1. Narrow integers compute in
// 32 bits and half types in float, and are wrapped or rounded when they are stored.
#pragma once

#include "libs/pointwise/formulas.h"
#include "plugins/cuda/kernels/elements.h"

namespace keyrail::cuda {

template <typename T>
KEYRAIL_INLINE bool IsNan(T x) {
  if constexpr (std::is_floating_point_v<T>) return std::isnan(x);
  return false;
}

template <typename Formula, typename T>
KEYRAIL_INLINE T Evaluate(T a, T b, T c = {}) {
  if constexpr (pointwise::kHasClause<Formula, T>) return Convert<T>(Formula::Of(a, b, c));
  return a;  // The operator's rule has ruled this out.
}

// The associative operations: kAdd, kMultiply, kMaximum and kMinimum.
template <typename T>
KEYRAIL_INLINE T Join(int operation, T a, T b) {
  if (operation == kMultiply) return Evaluate<pointwise::Multiply>(a, b);
  if (operation == kMaximum) return Evaluate<pointwise::Maximum>(a, b);
  if (operation == kMinimum) return Evaluate<pointwise::Minimum>(a, b);
  return Evaluate<pointwise::Add>(a, b);
}

// An int64 may be compared with a uint64, whose bits it then holds.
template <typename T>
KEYRAIL_INLINE T CompareIntegers(int operation, T a, T b) {
  const bool mixed =
      std::is_same_v<T, int64_t> && (kSettings.in[0] == kUInt64 || kSettings.in[1] == kUInt64);
  const bool a_is_beyond = mixed && kSettings.in[0] == kUInt64 && int64_t(a) < 0;
  const bool b_is_beyond = mixed && kSettings.in[1] == kUInt64 && int64_t(b) < 0;
  const bool equal = a == b && a_is_beyond == b_is_beyond;
  const bool less = a_is_beyond == b_is_beyond ? a < b : b_is_beyond;
  if (operation == kLess || operation == kLessEqual) return less || (equal && operation != kLess);
  return equal == (operation == kEqual);
}

// A half type's neighbour is further away than that of the float in which it computes.
KEYRAIL_INLINE float NextHalf(float a, float b) {
  const uint8_t dtype = kSettings.out;
  const auto from = static_cast<uint16_t>(Encode(a, dtype).low);
  const auto to = static_cast<uint16_t>(Encode(b, dtype).low);
  const uint64_t next = dtype == kFloat16 ? scalar::NextAfter<uint16_t>(from, to, 0x7C00)
                                          : scalar::NextAfter<uint16_t>(from, to, 0x7F80);
  return Decode<float>({next, 0}, dtype);
}

// NVRTC is spared the other formulas, so that a longer table does not make a first call slower.
constexpr bool IsCompiled([[maybe_unused]] Operation operation) {
#ifdef __CUDACC_RTC__
  return kSettings.operation == operation || kSettings.operation == kEveryFormula;
#else
  return true;
#endif
}

// The table's formula, unless the dtypes in memory matter as well as T.
template <typename T>
KEYRAIL_INLINE T Apply(int operation, T a, T b, T c) {
  if constexpr (std::is_integral_v<T>) {
    if (operation == kEqual || operation == kNotEqual || operation == kLess ||
        operation == kLessEqual) {
      return CompareIntegers(operation, a, b);
    }
    if (operation == kBitwiseInvert && kSettings.out == kBool) return a ^ 1;
  } else if constexpr (std::is_same_v<T, float>) {
    if (operation == kNextAfter && SizeOf(kSettings.out) == 2) return NextHalf(a, b);
  }
  switch (operation) {
#define KEYRAIL_ROW(Name, ...)                                                    \
  case k##Name:                                                                   \
    if constexpr (IsCompiled(k##Name)) return Evaluate<pointwise::Name>(a, b, c); \
    break;
#include "libs/pointwise/table.h"
    default:
      break;
  }
  return a;
}

}  // namespace keyrail::cuda
