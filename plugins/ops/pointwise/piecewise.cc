// Elementwise operators that round, clip and classify numbers, or take their signs and parts.

#include "plugins/ops/pointwise/pointwise.h"

namespace keyrail::ops {
namespace {

constexpr double kInfinity = std::numeric_limits<double>::infinity();

KrDType DTypeOfFirst(const KrValue* args) { return DTypeOf(args[0].as.tensor); }
bool FirstIsComplex(const KrValue* args) { return KindOf(DTypeOfFirst(args)) == Kind::kComplex; }

Tensor Ceil(const KrValue* args) {
  return IsInexact(DTypeOfFirst(args)) ? kNegative(kFloor(kNegative(args[0]))) : kCopy(args[0]);
}

Tensor Trunc(const KrValue* args) {
  return IsInexact(DTypeOfFirst(args)) ? kCopySign(kFloor(kAbs(args[0])), args[0]) : kCopy(args[0]);
}

// For float32 and float64. Adding a number whose last place is 1 rounds ties to even.
Tensor NearestWhole(const Tensor& x) {
  const double rounder = DTypeOf(x.get()) == KR_DTYPE_FLOAT32 ? 0x1p23 : 0x1p52;
  const Tensor size = kAbs(x);
  return kWhere(kLess(size, rounder), kCopySign(kSubtract(kAdd(size, rounder), rounder), x), x);
}

Tensor Round(const KrValue* args) {
  const KrDType dtype = DTypeOfFirst(args);
  const auto decimals = static_cast<double>(args[1].as.i);
  if (!IsInexact(dtype) && decimals >= 0) return kCopy(args[0]);
  const double scale = std::pow(10, std::abs(decimals));
  const Op& there = decimals >= 0 ? kMultiply : kDivide;
  const Op& back = decimals >= 0 ? kDivide : kMultiply;
  const auto round = [&](const Tensor& x) {
    if (decimals == 0) return NearestWhole(x);
    // The scale may be infinite. A number that overflows with it has no digits to lose.
    const Tensor whole = NearestWhole(there(x, scale));
    return kWhere(kIsFinite(whole), kWhere(kEqual(whole, 0), whole, back(whole, scale)), x);
  };
  const KrDType wide = IsInexact(dtype) ? Widened(dtype) : KR_DTYPE_FLOAT64;
  return CastTo(OnParts(CastTo(args[0].as.tensor, wide), round).get(), dtype);
}

// An integer beyond the dtype's range on the bound's own side is no bound, as in NumPy.
bool IsBound(const KrValue& bound, KrDType dtype, bool upper) {
  if (bound.tag == KR_SYM_INT && IsInteger(dtype)) {
    const bool is_signed = KindOf(dtype) == Kind::kSigned;
    if (ItemSize(dtype) == 8) return upper || is_signed || Require(Size::Of(bound) >= 0);
    const int64_t end = int64_t{1} << (8 * ItemSize(dtype) - (is_signed ? 1 : 0));
    return Require(upper ? Size::Of(bound) < end : Size::Of(bound) >= (is_signed ? -end : 0));
  }
  if (bound.tag != KR_INT && bound.tag != KR_UINT) return bound.tag != KR_NONE;
  const bool positive = bound.tag == KR_UINT || bound.as.i > 0;
  return !IsInteger(dtype) || IntegerFits(bound, dtype) || positive != upper;
}

void ClipRule(KrCall& call, const KrValue* args, KrValue* results) {
  const KrDType dtype = ResultType({args, 3});
  CheckKind(dtype, kReals);
  uint32_t promoted = 1;
  for (const int i : {1, 2}) {
    if (!IsBound(args[i], dtype, i == 2)) continue;
    CheckNumberFits(args[i], dtype);
    promoted |= 1U << i;
  }
  MarkPromoted(call, promoted, dtype);
  results[0] = PointwiseResult(call, std::span<const KrValue, 3>(args, 3), dtype);
}

Tensor Clip(const KrValue* args) {
  const KrDType dtype = ResultType({args, 3});
  Tensor x = CastTo(args[0].as.tensor, dtype);
  if (IsBound(args[1], dtype, /*upper=*/false)) x = kMaximum(x, args[1]);
  if (IsBound(args[2], dtype, /*upper=*/true)) x = kMinimum(x, args[2]);
  return x.get() == args[0].as.tensor ? kCopy(x) : x;
}

// Of pairs along the last axis. They are scaled first, since a length may be infinite.
Tensor Directions(const Tensor& pairs) {
  const KrValue last = kr_int(-1);
  const Tensor scale = kMax(kAbs(pairs), kr_list(&last, 1), true);
  const Tensor infinite = kEqual(kAbs(pairs), kInfinity);
  const Tensor scaled = kWhere(infinite, kCopySign(1.0, pairs), kDivide(pairs, scale));
  const Tensor squares = kSum(kMultiply(scaled, scaled), kr_list(&last, 1), kr_none(), true);
  return kWhere(kEqual(scale, 0), 0, kDivide(scaled, kSqrt(squares)));
}

Tensor Sign(const KrValue* args) {
  const KrValue& x = args[0];
  if (FirstIsComplex(args)) return OnParts(Tensor::Share(x.as.tensor), Directions);
  const Tensor sign = kSubtract(CastTo(kGreater(x, 0).get(), DTypeOfFirst(args)), kLess(x, 0));
  return IsInexact(DTypeOfFirst(args)) ? kWhere(kEqual(x, x), sign, x) : sign;
}

Tensor SignBit(const KrValue* args) {
  const KrDType dtype = DTypeOfFirst(args);
  if (!IsInexact(dtype)) return kLess(args[0], false);
  const KrDType bits = FromDLDataType({kDLInt, ToDLDataType(dtype).bits, 1});
  return kLess(kViewDType(args[0], kr_dtype(bits)), 0);
}

Tensor CopySign(const KrValue* args) {
  const auto [a, b] = BothAs(ToInexact(ResultType({args, 2})), args);
  return kWhere(kEqual(kSignBit(a), kSignBit(b)), a, kNegative(a));
}

Tensor IsNan(const KrValue* args) { return kNotEqual(args[0], args[0]); }
Tensor IsFinite(const KrValue* args) { return kEqual(kMultiply(args[0], false), false); }

Tensor IsInf(const KrValue* args) {
  if (!IsInexact(DTypeOfFirst(args))) return kNotEqual(args[0], args[0]);
  const auto is_inf = [](const auto& part) { return kEqual(kAbs(part), kInfinity); };
  if (!FirstIsComplex(args)) return is_inf(args[0]);
  return kBitwiseOr(is_inf(kReal(args[0])), is_inf(kImag(args[0])));
}

Tensor Conj(const KrValue* args) {
  if (!FirstIsComplex(args)) return kCopy(args[0]);
  return OnParts(Tensor::Share(args[0].as.tensor), [](const Tensor& parts) {
    const Tensor is_imag = kEqual(kArange(2, kr_none(), 1, kr_none(), parts->device), 1);
    return kWhere(is_imag, kNegative(parts), parts);
  });
}

Tensor Part(const KrValue& x, int index) {
  return kSlice(PartsOf(x.as.tensor), Borrow({kr_ellipsis(), kr_int(index)}));
}

Tensor Real(const KrValue* args) {
  return FirstIsComplex(args) ? Part(args[0], 0) : Tensor::Share(args[0].as.tensor);
}

Tensor Imag(const KrValue* args) {
  static constinit const Op broadcast_to("broadcast_to");
  if (FirstIsComplex(args)) return Part(args[0], 1);
  const KrTensor* x = args[0].as.tensor;
  return broadcast_to(kZeros(ListValue({}), kr_dtype(DTypeOf(x)), x->device), SizeList(ShapeOf(x)));
}

}  // namespace

void DefinePiecewise(const Registrar& registrar) {
  const PointwiseDefiner define{registrar};
  using enum Typing;

  define(Unary("floor"), "x rounded down.", kPointwise<1, kReals>);
  define(Unary("ceil"), "x rounded up.", kPointwise<1, kReals>, kReturns<Ceil>);
  define(Unary("trunc"), "x rounded toward zero.", kPointwise<1, kReals>, kReturns<Trunc>);
  define("round(Tensor x, int decimals=0) -> Tensor",
         "x rounded to so many decimals, with ties to even.", kPointwise<1, kAnyKind>,
         kReturns<Round>);
  define("clip(Tensor x, Operand? min=None, Operand? max=None) -> Tensor",
         "minimum(maximum(x, min), max).", kKernel<ClipRule>, kReturns<Clip>);
  define(Binary("nextafter"), "The float next to x1 in the direction of x2.",
         kPointwise<2, kReals, kInexact>);

  define(Unary("sign"), "x / |x|, or 0.", kPointwise<1, kNumbers>, kReturns<Sign>);
  define(Unary("signbit"), "Whether the sign bit is set, as it is in -0.",
         kPointwise<1, kReals, kPredicate>, kReturns<SignBit>);
  define(Binary("copysign"), "The magnitude of x1 with the sign bit of x2.",
         kPointwise<2, kReals, kInexact>, kReturns<CopySign>);

  constexpr KrKernel kTest = kPointwise<1, kAnyKind, kPredicate>;
  define(Unary("isnan"), "Whether x is NaN.", kTest, kReturns<IsNan>);
  define(Unary("isinf"), "Whether x is infinite.", kTest, kReturns<IsInf>);
  define(Unary("isfinite"), "Whether x is neither infinite nor NaN.", kTest, kReturns<IsFinite>);

  define(Unary("conj"), "The complex conjugate.", kPointwise<1, kAnyKind>, kReturns<Conj>);
  Define(registrar, {.schema = "real(Tensor x) -> Tensor",
                     .doc = "A view of the real parts.",
                     .decomposition = kReturns<Real>});
  Define(registrar, {.schema = "imag(Tensor x) -> Tensor",
                     .doc = "A view of the imaginary parts; read-only zeros for a real dtype.",
                     .decomposition = kReturns<Imag>});
}

}  // namespace keyrail::ops
