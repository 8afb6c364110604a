#include "plugins/ops/common/promotion.h"

#include <cmath>

#include "keyrail/sdk/element.h"
#include "keyrail/sdk/format.h"

namespace keyrail::ops {
namespace {

// NumPy's "safe" casting, by which 64-bit integers count as fitting float64.
constexpr bool Holds(KrDType wide, KrDType narrow) {
  const Kind from = KindOf(narrow);
  const Kind to = KindOf(wide);
  if (wide == narrow || from == Kind::kBool) return true;
  if (from > to) return false;
  const int room = ItemSize(wide) / (to == Kind::kComplex && from != Kind::kComplex ? 2 : 1);
  if (from == Kind::kFloat && to == Kind::kComplex) return room >= ItemSize(narrow);
  return room > ItemSize(narrow) || (IsInteger(narrow) && IsInexact(wide) && room == 8);
}

constexpr KrDType SmallestHolding(KrDType a, KrDType b) {
  if (a == KR_DTYPE_NONE || Holds(b, a)) return b == KR_DTYPE_NONE ? a : b;
  if (b == KR_DTYPE_NONE || Holds(a, b)) return a;
  // Within a kind the dtypes are numbered by size, and integers come before floats.
  KrDType dtype = 1;
  while (!Holds(dtype, a) || !Holds(dtype, b)) ++dtype;
  return dtype;
}

}  // namespace

constexpr std::array<std::array<uint8_t, kNumDTypes>, kNumDTypes> kPromotions = [] {
  std::array<std::array<uint8_t, kNumDTypes>, kNumDTypes> table{};
  for (KrDType a = 0; a < kNumDTypes; ++a) {
    for (KrDType b = 0; b < kNumDTypes; ++b) table[a][b] = SmallestHolding(a, b);
  }
  return table;
}();

KrDType DefaultDType(const KrValue& number) {
  switch (number.tag) {
    case KR_BOOL:
    case KR_SYM_BOOL:
      return KR_DTYPE_BOOL;
    case KR_INT:
    case KR_SYM_INT:
      return KR_DTYPE_INT64;
    case KR_UINT:
      return KR_DTYPE_UINT64;
    case KR_COMPLEX:
      return KR_DTYPE_COMPLEX128;
    default:
      return KR_DTYPE_FLOAT64;
  }
}

KrDType PromoteWithNumber(KrDType dtype, const KrValue& number) {
  const KrDType own = DefaultDType(number);
  if (dtype == KR_DTYPE_NONE) return own;
  if (IsInteger(own)) return dtype == KR_DTYPE_BOOL ? KR_DTYPE_INT64 : dtype;
  if (KindOf(own) <= KindOf(dtype)) return dtype;
  return KindOf(dtype) == Kind::kFloat ? Promote(dtype, KR_DTYPE_COMPLEX64) : own;
}

KrDType ResultType(std::span<const KrValue> operands) {
  KrDType dtype = KR_DTYPE_NONE;
  // Floats go first: float16 holds both int8 and uint8, but not the int16 that they promote to.
  ForEachTensor(operands, [&](const KrTensor* tensor) {
    if (IsInexact(DTypeOf(tensor))) dtype = Promote(dtype, DTypeOf(tensor));
  });
  ForEachTensor(operands, [&](const KrTensor* tensor) { dtype = Promote(dtype, DTypeOf(tensor)); });
  for (const KrValue& operand : operands) {
    if (operand.tag != KR_TENSOR && operand.tag != KR_LIST && operand.tag != KR_NONE) {
      dtype = PromoteWithNumber(dtype, operand);
    }
  }
  return dtype;
}

KrDType RealPartOf(KrDType dtype) {
  if (dtype == KR_DTYPE_COMPLEX64) return KR_DTYPE_FLOAT32;
  return dtype == KR_DTYPE_COMPLEX128 ? KR_DTYPE_FLOAT64 : dtype;
}

KrValue Specialized(KrValue value) {
  if (IsSymbolic(value)) Check(value.as.sym->table->specialize(value.as.sym, &value));
  return value;
}

KrValue Hinted(const KrValue& value) {
  KrValue number = kr_none();
  if (IsSymbolic(value)) Check(value.as.sym->table->hint(value.as.sym, &number));
  return number.tag != KR_NONE ? number : value;
}

void CheckNumberFits(const KrValue& given, KrDType dtype) {
  const KrValue value = Hinted(given);
  if (value.tag == KR_COMPLEX && KindOf(dtype) != Kind::kComplex && dtype != KR_DTYPE_BOOL) {
    Fail(KR_ERROR_TYPE, "cannot convert ", FormatValue(value), " to ", DTypeName(dtype));
  }
  if (!IsInteger(dtype)) return;
  bool fits = true;
  if (value.tag == KR_INT || value.tag == KR_UINT) {
    fits = IntegerFits(value, dtype);
  } else if (value.tag == KR_FLOAT) {
    const double number = value.as.f;
    if (std::isnan(number)) Fail(KR_ERROR_VALUE, "cannot convert nan to ", DTypeName(dtype));
    fits = number >= -0x1p63 && number < 0x1p64 &&
           IntegerFits(
               number < 0 ? kr_int(NumberAs<int64_t>(value)) : kr_uint(NumberAs<uint64_t>(value)),
               dtype);
  }
  if (!fits) {
    Fail(KR_ERROR_OVERFLOW, FormatValue(Specialized(given)), " is out of bounds for ",
         DTypeName(dtype));
  }
}

}  // namespace keyrail::ops
