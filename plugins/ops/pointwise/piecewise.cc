// Elementwise operators that round, clip and classify numbers, or take their signs and parts.

#include "plugins/ops/pointwise/pointwise.h"

namespace keyrail::ops {
namespace {

constexpr double kInfinity = std::numeric_limits<double>::infinity();

KrDType DTypeOfFirst(const KrValue* args) { return DTypeOf(args[0].as.tensor); }
bool FirstIsComplex(const KrValue* args) { return KindOf(DTypeOfFirst(args)) == Kind::kComplex; }

Tensor Ceil(const KrValue* args) {
  return IsInexact(DTypeOfFirst(args)) ? "negative"_op("floor"_op("negative"_op(args[0])))
                                       : "copy"_op(args[0]);
}

Tensor Trunc(const KrValue* args) {
  return IsInexact(DTypeOfFirst(args)) ? "copysign"_op("floor"_op("abs"_op(args[0])), args[0])
                                       : "copy"_op(args[0]);
}

// For float32 and float64. Adding a number whose last place is 1 rounds ties to even.
Tensor NearestWhole(const Tensor& x) {
  const double rounder = DTypeOf(x.get()) == KR_DTYPE_FLOAT32 ? 0x1p23 : 0x1p52;
  const Tensor size = "abs"_op(x);
  return "where"_op("less"_op(size, rounder),
                    "copysign"_op("subtract"_op("add"_op(size, rounder), rounder), x), x);
}

Tensor Round(const KrValue* args) {
  const KrDType dtype = DTypeOfFirst(args);
  const auto decimals = static_cast<double>(args[1].as.i);
  if (!IsInexact(dtype) && decimals >= 0) return "copy"_op(args[0]);
  const double scale = std::pow(10, std::abs(decimals));
  const Op& there = decimals >= 0 ? "multiply"_op : "divide"_op;
  const Op& back = decimals >= 0 ? "divide"_op : "multiply"_op;
  const auto round = [&](const Tensor& x) {
    if (decimals == 0) return NearestWhole(x);
    // The scale may be infinite. A number that overflows with it has no digits to lose.
    const Tensor whole = NearestWhole(there(x, scale));
    return "where"_op("isfinite"_op(whole),
                      "where"_op("equal"_op(whole, 0), whole, back(whole, scale)), x);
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
  if (IsBound(args[1], dtype, /*upper=*/false)) x = "maximum"_op(x, args[1]);
  if (IsBound(args[2], dtype, /*upper=*/true)) x = "minimum"_op(x, args[2]);
  return x.get() == args[0].as.tensor ? "copy"_op(x) : x;
}

// Of pairs along the last axis. They are scaled first, since a length may be infinite.
Tensor Directions(const Tensor& pairs) {
  const KrValue last = kr_int(-1);
  const Tensor scale = "max"_op("abs"_op(pairs), kr_list(&last, 1), true);
  const Tensor infinite = "equal"_op("abs"_op(pairs), kInfinity);
  const Tensor scaled = "where"_op(infinite, "copysign"_op(1.0, pairs), "divide"_op(pairs, scale));
  const Tensor squares =
      "sum"_op("multiply"_op(scaled, scaled), kr_list(&last, 1), kr_none(), true);
  return "where"_op("equal"_op(scale, 0), 0, "divide"_op(scaled, "sqrt"_op(squares)));
}

Tensor Sign(const KrValue* args) {
  const KrValue& x = args[0];
  if (FirstIsComplex(args)) return OnParts(Tensor::Share(x.as.tensor), Directions);
  const Tensor sign =
      "subtract"_op(CastTo("greater"_op(x, 0).get(), DTypeOfFirst(args)), "less"_op(x, 0));
  return IsInexact(DTypeOfFirst(args)) ? "where"_op("equal"_op(x, x), sign, x) : sign;
}

Tensor SignBit(const KrValue* args) {
  const KrDType dtype = DTypeOfFirst(args);
  if (!IsInexact(dtype)) return "less"_op(args[0], false);
  const KrDType bits = FromDLDataType({kDLInt, ToDLDataType(dtype).bits, 1});
  return "less"_op("view_dtype"_op(args[0], kr_dtype(bits)), 0);
}

Tensor CopySign(const KrValue* args) {
  const auto [a, b] = BothAs(ToInexact(ResultType({args, 2})), args);
  return "where"_op("equal"_op("signbit"_op(a), "signbit"_op(b)), a, "negative"_op(a));
}

Tensor IsNan(const KrValue* args) { return "not_equal"_op(args[0], args[0]); }

// float8 has no arithmetic, and may have no infinity to compare with.
Tensor ComputableFirst(const KrValue* args) {
  const KrDType dtype = DTypeOfFirst(args);
  return CastTo(args[0].as.tensor, IsFloat8(dtype) ? KR_DTYPE_FLOAT32 : dtype);
}

Tensor IsFinite(const KrValue* args) {
  return "equal"_op("multiply"_op(ComputableFirst(args), false), false);
}

Tensor IsInf(const KrValue* args) {
  if (!IsInexact(DTypeOfFirst(args))) return "not_equal"_op(args[0], args[0]);
  const auto is_inf = [](const auto& part) { return "equal"_op("abs"_op(part), kInfinity); };
  if (!FirstIsComplex(args)) return is_inf(ComputableFirst(args));
  return "bitwise_or"_op(is_inf("real"_op(args[0])), is_inf("imag"_op(args[0])));
}

Tensor Conj(const KrValue* args) {
  if (!FirstIsComplex(args)) return "copy"_op(args[0]);
  return OnParts(Tensor::Share(args[0].as.tensor), [](const Tensor& parts) {
    const Tensor is_imag = "equal"_op("arange"_op(2, kr_none(), 1, kr_none(), parts->device), 1);
    return "where"_op(is_imag, "negative"_op(parts), parts);
  });
}

Tensor Part(const KrValue& x, int index) {
  return "slice"_op(PartsOf(x.as.tensor), Borrow({kr_ellipsis(), kr_int(index)}));
}

Tensor Real(const KrValue* args) {
  return FirstIsComplex(args) ? Part(args[0], 0) : Tensor::Share(args[0].as.tensor);
}

Tensor Imag(const KrValue* args) {
  if (FirstIsComplex(args)) return Part(args[0], 1);
  const KrTensor* x = args[0].as.tensor;
  return "broadcast_to"_op("zeros"_op(ListValue({}), kr_dtype(DTypeOf(x)), x->device),
                           SizeList(ShapeOf(x)));
}

}  // namespace

void AddPiecewise(TableDefinitions& table) {
  table[Map::kCeil].decomposition = kReturns<Ceil>;
  table[Map::kCeil].attributes.push_back(KeepsGradient());
  table[Map::kTrunc].decomposition = kReturns<Trunc>;
  table[Map::kRound].schema = "round(Tensor x, int decimals=0) -> Tensor";
  table[Map::kRound].decomposition = kReturns<Round>;
  table[Map::kClip].schema = "clip(Tensor x, Operand? min=None, Operand? max=None) -> Tensor";
  table[Map::kClip].rule = kKernel<ClipRule>;
  table[Map::kClip].decomposition = kReturns<Clip>;
  table[Map::kSign].decomposition = kReturns<Sign>;
  table[Map::kSignBit].decomposition = kReturns<SignBit>;
  table[Map::kCopySign].decomposition = kReturns<CopySign>;
  table[Map::kIsNan].decomposition = kReturns<IsNan>;
  table[Map::kIsInf].decomposition = kReturns<IsInf>;
  table[Map::kIsFinite].decomposition = kReturns<IsFinite>;
  table[Map::kConj].decomposition = kReturns<Conj>;
}

void DefinePiecewise(const Registrar& registrar) {
  Define(registrar, {.schema = "real(Tensor x) -> Tensor",
                     .doc = "A view of the real parts; `x` itself for a real dtype.",
                     .decomposition = kReturns<Real>,
                     .python = "kr"});
  Define(registrar, {.schema = "imag(Tensor x) -> Tensor",
                     .doc = "A view of the imaginary parts; read-only zeros for a real dtype.",
                     .decomposition = kReturns<Imag>,
                     .python = "kr"});
}

}  // namespace keyrail::ops
