// Facts about dtypes.
#pragma once

#include <cstdint>

#include "keyrail/keyrail.h"

namespace keyrail {

// In the order in which a value may be written to a wider kind.
enum class Kind : uint8_t { kBool, kUnsigned, kSigned, kFloat, kComplex };

struct DTypeInfo {
  const char* name;
  Kind kind;
  uint8_t itemsize;
  uint8_t dl_code;
};

// Valid dtypes are 1 to kNumDTypes - 1.
inline constexpr int kNumDTypes = KR_DTYPE_FLOAT8_E5M2 + 1;

// Sets of KR_DTYPE_BITs.
inline constexpr uint64_t kEveryDType = KR_DTYPE_BIT(kNumDTypes) - KR_DTYPE_BIT(KR_DTYPE_BOOL);
inline constexpr uint64_t kFloat8DTypes =
    KR_DTYPE_BIT(KR_DTYPE_FLOAT8_E4M3FN) | KR_DTYPE_BIT(KR_DTYPE_FLOAT8_E5M2);
inline constexpr uint64_t kArithmeticDTypes = kEveryDType & ~kFloat8DTypes;

inline constexpr DTypeInfo kDTypes[kNumDTypes] = {
    {"none", Kind::kBool, 0, kDLOpaqueHandle},
    {"bool", Kind::kBool, 1, kDLBool},
    {"int8", Kind::kSigned, 1, kDLInt},
    {"int16", Kind::kSigned, 2, kDLInt},
    {"int32", Kind::kSigned, 4, kDLInt},
    {"int64", Kind::kSigned, 8, kDLInt},
    {"uint8", Kind::kUnsigned, 1, kDLUInt},
    {"uint16", Kind::kUnsigned, 2, kDLUInt},
    {"uint32", Kind::kUnsigned, 4, kDLUInt},
    {"uint64", Kind::kUnsigned, 8, kDLUInt},
    {"float16", Kind::kFloat, 2, kDLFloat},
    {"bfloat16", Kind::kFloat, 2, kDLBfloat},
    {"float32", Kind::kFloat, 4, kDLFloat},
    {"float64", Kind::kFloat, 8, kDLFloat},
    {"complex64", Kind::kComplex, 8, kDLComplex},
    {"complex128", Kind::kComplex, 16, kDLComplex},
    {"float8_e4m3fn", Kind::kFloat, 1, kDLFloat8_e4m3fn},
    {"float8_e5m2", Kind::kFloat, 1, kDLFloat8_e5m2},
};

constexpr bool IsDType(int64_t number) { return number > 0 && number < kNumDTypes; }
constexpr const char* DTypeName(KrDType dtype) { return kDTypes[dtype].name; }
constexpr Kind KindOf(KrDType dtype) { return kDTypes[dtype].kind; }
constexpr int ItemSize(KrDType dtype) { return kDTypes[dtype].itemsize; }
constexpr bool IsInteger(KrDType dtype) {
  return KindOf(dtype) == Kind::kSigned || KindOf(dtype) == Kind::kUnsigned;
}
constexpr bool IsInexact(KrDType dtype) { return KindOf(dtype) >= Kind::kFloat; }
constexpr bool IsHalf(KrDType dtype) {
  return dtype == KR_DTYPE_FLOAT16 || dtype == KR_DTYPE_BFLOAT16;
}
constexpr bool IsFloat8(KrDType dtype) {
  return dtype == KR_DTYPE_FLOAT8_E4M3FN || dtype == KR_DTYPE_FLOAT8_E5M2;
}

// NumPy's "same_kind" casting, which in-place and out= forms follow.
constexpr bool CanCastSameKind(KrDType from, KrDType to) { return KindOf(from) <= KindOf(to); }

constexpr DLDataType ToDLDataType(KrDType dtype) {
  return {kDTypes[dtype].dl_code, static_cast<uint8_t>(kDTypes[dtype].itemsize * 8), 1};
}

// KR_DTYPE_NONE if there is no such dtype.
constexpr KrDType FromDLDataType(DLDataType type) {
  // From the last down, since floats are the commonest.
  for (KrDType dtype = kNumDTypes - 1; dtype > 0 && type.lanes == 1; --dtype) {
    if (kDTypes[dtype].dl_code == type.code && ItemSize(dtype) * 8 == type.bits) return dtype;
  }
  return KR_DTYPE_NONE;
}

}  // namespace keyrail
