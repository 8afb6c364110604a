// Elementwise arithmetic, comparisons, logic and activations.

#include "plugins/ops/pointwise/pointwise.h"

#include <numbers>

#include "keyrail/sdk/format.h"

namespace keyrail::ops {
namespace {

void PowRule(KrCall& call, const KrValue* args, KrValue* results) {
  PointwiseRule<2, kAnyKind, Typing::kNumeric>(call, args, results);
  const bool whole = args[1].tag == KR_INT || args[1].tag == KR_SYM_INT;
  if (whole && IsInteger(call.promoted_dtype) && !Require(Size::Of(args[1]) >= 0)) {
    Fail(KR_ERROR_VALUE, "cannot raise integers to the negative power ", FormatValue(args[1]));
  }
}

void WhereRule(KrCall& call, const KrValue* args, KrValue* results) {
  if (const KrDType given = DTypeOf(args[0].as.tensor); given != KR_DTYPE_BOOL) {
    Fail(KR_ERROR_TYPE, "the condition must be bool, not ", DTypeName(given));
  }
  const KrDType dtype = ResultType({args + 1, 2});
  CheckNumberFits(args[1], dtype);
  CheckNumberFits(args[2], dtype);
  MarkPromoted(call, 0b110, dtype);
  results[0] = PointwiseResult(call, std::span<const KrValue, 3>(args, 3), dtype);
}

void GeluRule(KrCall& call, const KrValue* args, KrValue* results) {
  if (StringOf(args[1]) != "none" && StringOf(args[1]) != "tanh") {
    Fail(KR_ERROR_VALUE, "approximate must be 'none' or 'tanh', not ", FormatValue(args[1]));
  }
  PointwiseRule<1, kReals, Typing::kInexact>(call, args, results);
}

Tensor Positive(const KrValue* args) { return "copy"_op(args[0]); }
Tensor Reciprocal(const KrValue* args) { return "divide"_op(1, args[0]); }

Tensor Square(const KrValue* args) {
  KrTensor* x = args[0].as.tensor;
  return "multiply"_op(x, CastTo(x, DTypeOf(x) == KR_DTYPE_BOOL ? KR_DTYPE_INT8 : DTypeOf(x)));
}

template <const Op& kBitwise>
Tensor Logical(const KrValue* args) {
  const auto [a, b] = BothAs(KR_DTYPE_BOOL, args);
  return kBitwise(a, b);
}

Tensor LogicalNot(const KrValue* args) { return "equal"_op(args[0], false); }
Tensor Relu(const KrValue* args) { return "maximum"_op(args[0], false); }

Tensor Sigmoid(const KrValue* args) {
  return InFloatingPoint(args[0], [](const Tensor& x) {
    // exp(-|x|) cannot overflow, so the smallest results keep their digits.
    const Tensor small = "exp"_op("multiply"_op("abs"_op(x), -1.0));
    return "divide"_op("where"_op("less"_op(x, 0.0), small, 1.0), "add"_op(small, 1.0));
  });
}

Tensor Silu(const KrValue* args) {
  return InFloatingPoint(args[0],
                         [](const Tensor& x) { return "multiply"_op(x, "sigmoid"_op(x)); });
}

Tensor Gelu(const KrValue* args) {
  return InFloatingPoint(args[0], [&](const Tensor& x) {
    if (StringOf(args[1]) == "none") {
      return "multiply"_op("multiply"_op(x, 0.5),
                           "add"_op("erf"_op("multiply"_op(x, std::numbers::sqrt2 / 2)), 1.0));
    }
    // (1 + tanh(u)) / 2 is sigmoid(2u), which does not cancel for negative x.
    constexpr double kScale = 2 * std::numbers::sqrt2 * std::numbers::inv_sqrtpi;
    const Tensor slope = "add"_op("multiply"_op("multiply"_op(x, x), kScale * 0.044715), kScale);
    return "multiply"_op(x, "sigmoid"_op("multiply"_op(x, slope)));
  });
}

void AllClose(KrCall&, const KrValue* args, KrValue* results) {
  const KrDType dtype = Promote(ResultType({args, 2}), KR_DTYPE_FLOAT64);
  const auto widen = [&](const KrValue& x) {
    if (x.tag == KR_TENSOR) return Value(CastTo(x.as.tensor, dtype));
    return Value::Copy(x.tag == KR_COMPLEX || IsSymbolic(x) ? x : kr_float(NumberAs<double>(x)));
  };
  const Value a = widen(args[0]);
  const Value b = widen(args[1]);
  const Tensor distance = "abs"_op("subtract"_op(a, b));
  const Tensor near = "less_equal"_op(
      distance, "add"_op("multiply"_op("abs"_op("add"_op(b, 0.0)), args[2]), args[3]));
  const Tensor finite = "less"_op(distance, std::numeric_limits<double>::infinity());
  results[0] =
      "item"_op.Invoke("all"_op("bitwise_or"_op("bitwise_and"_op(near, finite), "equal"_op(a, b))))
          .Release();
}

}  // namespace

KrValue BroadcastResult(const KrCall& call, std::span<const KrValue> operands, KrDType dtype) {
  const SizeVector shape = BroadcastOperands(operands);
  return NewResult(call, dtype, shape, StridesLike(operands, shape));
}

void PointwiseDefiner::operator()(const std::string& schema, const char* doc, KrKernel rule,
                                  KrKernel decomposition, const Attributes& attributes) const {
  Define(registrar, {.schema = schema,
                     .doc = doc,
                     .tags = KR_OP_POINTWISE | KR_OP_HOST_SCALARS,
                     .derive = KR_DERIVE_IN_PLACE | KR_DERIVE_OUT,
                     .rule = rule,
                     .decomposition = decomposition,
                     .attributes = attributes});
}

std::string Unary(const char* name) { return Concat(name, "(Tensor x) -> Tensor"); }
std::string Binary(const char* name) { return Concat(name, "(Operand x1, Operand x2) -> Tensor"); }

std::pair<Tensor, Tensor> BothAs(KrDType dtype, const KrValue* args) {
  const KrDevice* device = nullptr;
  ForEachTensor(std::span(args, 2), [&](const KrTensor* tensor) {
    if (device == nullptr || IsHost(device)) device = tensor->device;
  });
  const auto convert = [&](const KrValue& operand) {
    if (operand.tag == KR_TENSOR) return MoveTo(CastTo(operand.as.tensor, dtype).get(), device);
    return "full"_op(ListValue({}), operand, kr_dtype(dtype),
                     device ? kr_device(device) : kr_none());
  };
  return {convert(args[0]), convert(args[1])};
}

void DefinePointwise(const Registrar& registrar) {
  const PointwiseDefiner define{registrar};
  using enum Typing;

  define(Binary("add"), "x1 + x2.", kPointwise<2, kAnyKind>);
  define(Binary("subtract"), "x1 - x2.", kPointwise<2, kNumbers>);
  define(Binary("multiply"), "x1 * x2.", kPointwise<2, kAnyKind>);
  define(Binary("divide"), "x1 / x2. Integers give float64.", kPointwise<2, kAnyKind, kQuotient>);
  define(Binary("pow"), "x1 ** x2.", kKernel<PowRule>, nullptr, {MayRaiseForIntegers("x2")});
  define(Binary("floor_divide"), "x1 // x2. An integer divided by zero is 0.",
         kPointwise<2, kReals, kNumeric>);
  define(Binary("remainder"), "x1 % x2, which has the sign of x2. An integer modulo zero is 0.",
         kPointwise<2, kReals, kNumeric>);
  define(Binary("maximum"), "The larger of x1 and x2, or NaN.", kPointwise<2, kReals>);
  define(Binary("minimum"), "The smaller of x1 and x2, or NaN.", kPointwise<2, kReals>);
  define(Binary("bitwise_and"), "x1 & x2.", kPointwise<2, kBits>);
  define(Binary("bitwise_or"), "x1 | x2.", kPointwise<2, kBits>);
  define(Binary("bitwise_xor"), "x1 ^ x2.", kPointwise<2, kBits>);
  define(Binary("bitwise_left_shift"), "x1 << x2. A count out of range shifts every bit out.",
         kPointwise<2, kBits, kNumeric>);
  define(Binary("bitwise_right_shift"), "x1 >> x2. A count out of range shifts every bit out.",
         kPointwise<2, kBits, kNumeric>);
  define(Binary("logical_and"), "Whether both are nonzero.", kPointwise<2, kAnyKind, kLogical>,
         kReturns<Logical<"bitwise_and"_op>>);
  define(Binary("logical_or"), "Whether either is nonzero.", kPointwise<2, kAnyKind, kLogical>,
         kReturns<Logical<"bitwise_or"_op>>);
  define(Binary("logical_xor"), "Whether just one is nonzero.", kPointwise<2, kAnyKind, kLogical>,
         kReturns<Logical<"bitwise_xor"_op>>);
  define(Binary("equal"), "x1 == x2.", kPointwise<2, kAnyKind, kPredicate>);
  define(Binary("not_equal"), "x1 != x2.", kPointwise<2, kAnyKind, kPredicate>);
  define(Binary("less"), "x1 < x2.", kPointwise<2, kReals, kPredicate>);
  define(Binary("less_equal"), "x1 <= x2.", kPointwise<2, kReals, kPredicate>);
  define(Binary("greater"), "x1 > x2.", kPointwise<2, kReals, kPredicate>);
  define(Binary("greater_equal"), "x1 >= x2.", kPointwise<2, kReals, kPredicate>);

  define(Unary("negative"), "-x.", kPointwise<1, kNumbers>);
  define(Unary("positive"), "+x.", kPointwise<1, kNumbers>, kReturns<Positive>, {KeepsGradient()});
  define(Unary("square"), "x * x.", kPointwise<1, kAnyKind, kNumeric>, kReturns<Square>);
  define(Unary("reciprocal"), "1 / x. Integers give float64.", kPointwise<1, kAnyKind, kQuotient>,
         kReturns<Reciprocal>);
  define(Unary("logical_not"), "Whether x is zero.", kPointwise<1, kAnyKind, kLogical>,
         kReturns<LogicalNot>);
  define(Unary("abs"), "The magnitude of x.", kPointwise<1, kAnyKind, kMagnitude>);
  define(Unary("bitwise_invert"), "~x.", kPointwise<1, kBits>);
  define(Unary("relu"), "maximum(x, 0).", kPointwise<1, kReals>, kReturns<Relu>);
  define(Unary("sigmoid"), "1 / (1 + exp(-x)).", kPointwise<1, kReals, kInexact>,
         kReturns<Sigmoid>);
  define(Unary("silu"), "x * sigmoid(x).", kPointwise<1, kReals, kInexact>, kReturns<Silu>);
  define(R"(gelu(Tensor x, str approximate="none") -> Tensor)",
         "x times the normal distribution function of x, or its 'tanh' approximation.",
         kKernel<GeluRule>, kReturns<Gelu>);

  Define(registrar, {.schema = "where(Tensor condition, Operand x1, Operand x2) -> Tensor",
                     .doc = "x1 where the condition holds, and x2 elsewhere.",
                     .tags = KR_OP_POINTWISE | KR_OP_HOST_SCALARS,
                     .derive = KR_DERIVE_OUT,
                     .rule = kKernel<WhereRule>});
  Define(registrar,
         {.schema = "allclose(Operand a, Operand b, float rtol=1e-5, float atol=1e-8) -> bool",
          .doc = "Whether |a - b| <= atol + rtol * |b| everywhere.",
          .decomposition = kKernel<AllClose>});
}

}  // namespace keyrail::ops
