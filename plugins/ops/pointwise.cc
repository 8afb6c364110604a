// Elementwise operators.

#include <numbers>

#include "keyrail/sdk/element.h"
#include "keyrail/sdk/format.h"
#include "plugins/ops/calls.h"
#include "plugins/ops/definition.h"
#include "plugins/ops/promotion.h"
#include "plugins/ops/shapes.h"

namespace keyrail::ops {
namespace {

// How the dtypes of the arithmetic and of the result follow from the operands' common dtype.
enum class Typing : uint8_t {
  kSame,
  kInexact,    // Integers become the smallest float that holds them.
  kQuotient,   // Integers become float64.
  kPower,      // Bools become int8.
  kMagnitude,  // The result is real.
  kPredicate,  // The result is bool.
};

[[gnu::noinline]] KrValue BroadcastResult(const KrCall& call, std::span<const KrValue> operands,
                                          KrDType dtype) {
  const SizeVector shape = BroadcastOperands(operands);
  return NewResult(call, dtype, shape, StridesLike(operands, shape));
}

// The common case, row-major tensors of one shape, needs no broadcasting and no ordering of axes.
template <size_t kCount>
KrValue PointwiseResult(const KrCall& call, std::span<const KrValue, kCount> operands,
                        KrDType dtype) {
  const KrTensor* first = nullptr;
  for (const KrValue& operand : operands) {
    const KrTensor* tensor = TensorOf(operand);
    if (tensor == nullptr) continue;
    if ((tensor->flags & KR_TENSOR_CONTIGUOUS) == 0 ||
        (first != nullptr &&
         !std::ranges::equal(ShapeOf(first), ShapeOf(tensor), {}, &Size::raw, &Size::raw))) {
      return BroadcastResult(call, operands, dtype);
    }
    first = tensor;
  }
  return NewResult(call, dtype, first != nullptr ? ShapeOf(first) : Sizes());
}

// Integers compare exactly, even with a number that their dtype cannot hold.
KrDType ComparisonType(KrDType dtype, const KrValue& operand) {
  const bool whole = operand.tag == KR_INT || operand.tag == KR_UINT;
  if (!whole || !IsInteger(dtype) || IntegerFits(operand, dtype)) return dtype;
  return Promote(dtype, DefaultDType(operand));
}

template <int kArity, Kinds kKinds, Typing kTyping = Typing::kSame>
void Rule(KrCall& call, const KrValue* args, KrValue* results) {
  const std::span<const KrValue, kArity> operands(args, kArity);
  const bool all_tensors = args[0].tag == KR_TENSOR && args[kArity - 1].tag == KR_TENSOR;
  KrDType dtype = all_tensors
                      ? Promote(DTypeOf(args[0].as.tensor), DTypeOf(args[kArity - 1].as.tensor))
                      : ResultType(operands);
  CheckKind(dtype, kKinds);
  if (kTyping == Typing::kInexact) dtype = ToInexact(dtype);
  if (kTyping == Typing::kQuotient && !IsInexact(dtype)) dtype = KR_DTYPE_FLOAT64;
  if (kTyping == Typing::kPower && dtype == KR_DTYPE_BOOL) dtype = KR_DTYPE_INT8;
  if (!all_tensors && IsInteger(dtype)) {
    for (const KrValue& operand : operands) {
      if (kTyping == Typing::kPredicate) dtype = ComparisonType(dtype, operand);
      CheckNumberFits(operand, dtype);
    }
  }
  if (kTyping == Typing::kPower && IsInteger(dtype) && args[1].tag == KR_INT && args[1].as.i < 0) {
    Fail(KR_ERROR_VALUE, "cannot raise integers to the negative power ", args[1].as.i);
  }
  MarkPromoted(call, (1U << kArity) - 1, dtype);
  if (kTyping == Typing::kMagnitude) dtype = RealPartOf(dtype);
  results[0] =
      PointwiseResult(call, operands, kTyping == Typing::kPredicate ? KR_DTYPE_BOOL : dtype);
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
  Rule<1, kReals, Typing::kInexact>(call, args, results);
}

// Applies `formula` in a dtype wide enough that the result is rounded once.
template <typename Formula>
Tensor InFloatingPoint(const KrValue& x, Formula formula) {
  const KrDType dtype = ToInexact(DTypeOf(x.as.tensor));
  return CastTo(formula(CastTo(x.as.tensor, Widened(dtype))).get(), dtype);
}

Tensor Relu(const KrValue* args) { return kMaximum(args[0], false); }
Tensor IsNan(const KrValue* args) { return kNotEqual(args[0], args[0]); }

Tensor Sigmoid(const KrValue* args) {
  return InFloatingPoint(args[0], [](const Tensor& x) {
    // exp(-|x|) cannot overflow, so the smallest results keep their digits.
    const Tensor small = kExp(kMultiply(kAbs(x), -1.0));
    return kDivide(kWhere(kLess(x, 0.0), small, 1.0), kAdd(small, 1.0));
  });
}

Tensor Silu(const KrValue* args) {
  return InFloatingPoint(args[0], [](const Tensor& x) { return kMultiply(x, kSigmoid(x)); });
}

Tensor Gelu(const KrValue* args) {
  return InFloatingPoint(args[0], [&](const Tensor& x) {
    if (StringOf(args[1]) == "none") {
      return kMultiply(kMultiply(x, 0.5), kAdd(kErf(kMultiply(x, std::numbers::sqrt2 / 2)), 1.0));
    }
    // (1 + tanh(u)) / 2 is sigmoid(2u), which does not cancel for negative x.
    constexpr double kScale = 2 * std::numbers::sqrt2 * std::numbers::inv_sqrtpi;
    const Tensor slope = kAdd(kMultiply(kMultiply(x, x), kScale * 0.044715), kScale);
    return kMultiply(x, kSigmoid(kMultiply(x, slope)));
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
  const Tensor distance = kAbs(kSubtract(a, b));
  const Tensor near = kLessEqual(distance, kAdd(kMultiply(kAbs(kAdd(b, 0.0)), args[2]), args[3]));
  const Tensor finite = kLess(distance, std::numeric_limits<double>::infinity());
  results[0] = kItem.Invoke(kAll(kBitwiseOr(kBitwiseAnd(near, finite), kEqual(a, b)))).Release();
}

}  // namespace

void DefinePointwise(const Registrar& registrar) {
  const auto define = [&](const std::string& schema, const char* doc, KrKernel rule,
                          KrKernel decomposition = nullptr) {
    Define(registrar, {schema.c_str(), doc, KR_OP_POINTWISE | KR_OP_HOST_SCALARS,
                       KR_DERIVE_IN_PLACE | KR_DERIVE_OUT, rule, decomposition});
  };
  const auto unary = [](const char* name) { return Concat(name, "(Tensor x) -> Tensor"); };
  const auto binary = [](const char* name) {
    return Concat(name, "(Operand x1, Operand x2) -> Tensor");
  };
  using enum Typing;
  constexpr Kinds kNumbers = kAnyKind & ~kBools;
  constexpr Kinds kBits = kBools | kIntegers;

  define(binary("add"), "x1 + x2.", kKernel<Rule<2, kAnyKind>>);
  define(binary("subtract"), "x1 - x2.", kKernel<Rule<2, kNumbers>>);
  define(binary("multiply"), "x1 * x2.", kKernel<Rule<2, kAnyKind>>);
  define(binary("divide"), "x1 / x2. Integers give float64.",
         kKernel<Rule<2, kAnyKind, kQuotient>>);
  define(binary("pow"), "x1 ** x2.", kKernel<Rule<2, kAnyKind, kPower>>);
  define(binary("maximum"), "The larger of x1 and x2, or NaN.", kKernel<Rule<2, kReals>>);
  define(binary("minimum"), "The smaller of x1 and x2, or NaN.", kKernel<Rule<2, kReals>>);
  define(binary("bitwise_and"), "x1 & x2.", kKernel<Rule<2, kBits>>);
  define(binary("bitwise_or"), "x1 | x2.", kKernel<Rule<2, kBits>>);
  define(binary("bitwise_xor"), "x1 ^ x2.", kKernel<Rule<2, kBits>>);
  define(binary("equal"), "x1 == x2.", kKernel<Rule<2, kAnyKind, kPredicate>>);
  define(binary("not_equal"), "x1 != x2.", kKernel<Rule<2, kAnyKind, kPredicate>>);
  define(binary("less"), "x1 < x2.", kKernel<Rule<2, kReals, kPredicate>>);
  define(binary("less_equal"), "x1 <= x2.", kKernel<Rule<2, kReals, kPredicate>>);
  define(binary("greater"), "x1 > x2.", kKernel<Rule<2, kReals, kPredicate>>);
  define(binary("greater_equal"), "x1 >= x2.", kKernel<Rule<2, kReals, kPredicate>>);

  define(unary("negative"), "-x.", kKernel<Rule<1, kNumbers>>);
  define(unary("abs"), "The magnitude of x.", kKernel<Rule<1, kAnyKind, kMagnitude>>);
  define(unary("bitwise_invert"), "~x.", kKernel<Rule<1, kBits>>);
  define(unary("exp"), "e to the power x.", kKernel<Rule<1, kAnyKind, kInexact>>);
  define(unary("log"), "The natural logarithm.", kKernel<Rule<1, kAnyKind, kInexact>>);
  define(unary("sqrt"), "The principal square root.", kKernel<Rule<1, kAnyKind, kInexact>>);
  define(unary("tanh"), "The hyperbolic tangent.", kKernel<Rule<1, kAnyKind, kInexact>>);
  define(unary("erf"), "The error function.", kKernel<Rule<1, kReals, kInexact>>);
  define(unary("isnan"), "Whether x is NaN.", kKernel<Rule<1, kAnyKind, kPredicate>>,
         kReturns<IsNan>);
  define(unary("relu"), "maximum(x, 0).", kKernel<Rule<1, kReals>>, kReturns<Relu>);
  define(unary("sigmoid"), "1 / (1 + exp(-x)).", kKernel<Rule<1, kReals, kInexact>>,
         kReturns<Sigmoid>);
  define(unary("silu"), "x * sigmoid(x).", kKernel<Rule<1, kReals, kInexact>>, kReturns<Silu>);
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
