// NumPy 2's type promotion, with weak numbers.
#pragma once

#include <array>
#include <span>

#include "keyrail/sdk/tensor.h"

namespace keyrail::ops {

extern const std::array<std::array<uint8_t, kNumDTypes>, kNumDTypes> kPromotions;

// KR_DTYPE_NONE gives way to anything.
inline KrDType Promote(KrDType a, KrDType b) { return kPromotions[a][b]; }

// The dtype that a number has when nothing else decides.
KrDType DefaultDType(const KrValue& number);
KrDType PromoteWithNumber(KrDType dtype, const KrValue& number);
// Of tensors, lists of tensors, numbers and nones.
KrDType ResultType(std::span<const KrValue> operands);

// The smallest floating-point dtype that holds the dtype's values.
inline KrDType ToInexact(KrDType dtype) {
  return IsInexact(dtype) ? dtype : Promote(dtype, KR_DTYPE_FLOAT16);
}
// What half types accumulate in.
inline KrDType Widened(KrDType dtype) { return IsHalf(dtype) ? KR_DTYPE_FLOAT32 : dtype; }
// Of a sum or a product, unless the caller names one.
inline KrDType TotalType(KrDType dtype) {
  if (IsInexact(dtype)) return dtype;
  return KindOf(dtype) == Kind::kUnsigned ? KR_DTYPE_UINT64 : KR_DTYPE_INT64;
}
KrDType RealPartOf(KrDType dtype);

// The number that a symbol stands for now, with a guard. Anything else stays as it is.
KrValue Specialized(KrValue value);
// The same with no guard. A symbol that depends on data stays too.
KrValue Hinted(const KrValue& value);

// Fails if `value` is a number that would not survive as `dtype`. Ignores anything else.
// A symbol that fits now needs no guard, since a replay checks the number again.
void CheckNumberFits(const KrValue& value, KrDType dtype);

using Kinds = uint32_t;
constexpr Kinds KindBit(Kind kind) { return 1U << static_cast<int>(kind); }
inline constexpr Kinds kBools = KindBit(Kind::kBool);
inline constexpr Kinds kIntegers = KindBit(Kind::kSigned) | KindBit(Kind::kUnsigned);
inline constexpr Kinds kFloats = KindBit(Kind::kFloat);
inline constexpr Kinds kComplexes = KindBit(Kind::kComplex);
inline constexpr Kinds kReals = kBools | kIntegers | kFloats;
inline constexpr Kinds kAnyKind = kReals | kComplexes;

inline void CheckKind(KrDType dtype, Kinds kinds) {
  if ((KindBit(KindOf(dtype)) & kinds) == 0) {
    Fail(KR_ERROR_TYPE, "the dtype ", DTypeName(dtype), " is not supported");
  }
}

// Of a `DType?` argument.
inline KrDType DTypeOr(const KrValue& argument, KrDType otherwise) {
  return argument.tag == KR_DTYPE ? static_cast<KrDType>(argument.as.i) : otherwise;
}

// Tells the host and the kernel which arguments, one bit each, are computed with as `dtype`.
inline void MarkPromoted(KrCall& call, uint32_t args, KrDType dtype) {
  call.promoted_args = args;
  call.promoted_dtype = dtype;
}

}  // namespace keyrail::ops
