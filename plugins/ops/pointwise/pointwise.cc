// Defines the operators of libs/pointwise/table.h, and adds what a row cannot say: decompositions,
// and the schemas and rules of the few that are irregular.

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

template <int kBase>
Tensor LogToBase(const KrValue* args) {
  return InFloatingPoint(args[0], [](const Tensor& x) {
    return OnParts("log"_op(x),
                   [](const Tensor& part) { return "divide"_op(part, std::log(kBase)); });
  });
}

Tensor LogAddExp(const KrValue* args) {
  const KrDType dtype = ToInexact(ResultType({args, 2}));
  const auto [x1, x2] = BothAs(dtype, args);
  const Tensor a = CastTo(x1.get(), Widened(dtype));
  // Equal infinities have no difference.
  const Tensor gap =
      "where"_op("equal"_op(a, x2), 0.0, "negative"_op("abs"_op("subtract"_op(a, x2))));
  return CastTo("add"_op("maximum"_op(a, x2), "log1p"_op("exp"_op(gap))).get(), dtype);
}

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

Definition DefinitionOf(const pointwise::Row& row, KrKernel rule) {
  constexpr const char* kOperands[] = {"Tensor x", "Operand x1, Operand x2",
                                       "Operand x1, Operand x2, Operand x3"};
  return {.schema = Concat(row.name, "(", kOperands[row.arity - 1], ") -> Tensor"),
          .doc = row.doc,
          .tags = KR_OP_POINTWISE | KR_OP_HOST_SCALARS,
          .derive = KR_DERIVE_IN_PLACE | KR_DERIVE_OUT,
          .rule = rule,
          .python = row.python};
}

}  // namespace

KrValue BroadcastResult(const KrCall& call, std::span<const KrValue> operands, KrDType dtype) {
  const SizeVector shape = BroadcastOperands(operands);
  return NewResult(call, dtype, shape, StridesLike(operands, shape));
}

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
  using enum Map;
  TableDefinitions table = {{
#define KEYRAIL_ROW(Name, name, arity, kinds, typing, ...) \
  DefinitionOf(pointwise::RowOf(k##Name), kKernel<PointwiseRule<arity, kinds, Typing::typing>>),
#include "libs/pointwise/table.h"
  }};
  table[kPow].rule = kKernel<PowRule>;
  table[kPow].attributes.push_back(MayRaiseForIntegers("x2"));
  table[kWhere].schema = "where(Tensor condition, Operand x1, Operand x2) -> Tensor";
  table[kWhere].derive = KR_DERIVE_OUT;
  table[kWhere].rule = kKernel<WhereRule>;
  table[kGelu].schema = R"(gelu(Tensor x, str approximate="none") -> Tensor)";
  table[kGelu].rule = kKernel<GeluRule>;

  table[kPositive].decomposition = kReturns<Positive>;
  table[kSquare].decomposition = kReturns<Square>;
  table[kReciprocal].decomposition = kReturns<Reciprocal>;
  table[kLogicalAnd].decomposition = kReturns<Logical<"bitwise_and"_op>>;
  table[kLogicalOr].decomposition = kReturns<Logical<"bitwise_or"_op>>;
  table[kLogicalXor].decomposition = kReturns<Logical<"bitwise_xor"_op>>;
  table[kLogicalNot].decomposition = kReturns<LogicalNot>;
  table[kLog2].decomposition = kReturns<LogToBase<2>>;
  table[kLog10].decomposition = kReturns<LogToBase<10>>;
  table[kLogAddExp].decomposition = kReturns<LogAddExp>;
  table[kRelu].decomposition = kReturns<Relu>;
  table[kSigmoid].decomposition = kReturns<Sigmoid>;
  table[kSilu].decomposition = kReturns<Silu>;
  table[kGelu].decomposition = kReturns<Gelu>;
  for (const Map op : {kPositive, kLog2, kLog10}) table[op].attributes.push_back(KeepsGradient());
  for (const Map op : {kWhere, kEqual, kNotEqual, kIsNan, kIsInf, kIsFinite}) {
    table[op].takes_float8 = true;
  }
  AddPiecewise(table);

  for (const pointwise::Row& row : pointwise::kRows) {
    if (row.IsOperator()) Define(registrar, table[row.map]);
  }
  DefineSpecial(registrar);
  Define(registrar,
         {.schema = "allclose(Operand a, Operand b, float rtol=1e-5, float atol=1e-8) -> bool",
          .doc = "Whether `abs(a - b) <= atol + rtol * abs(b)` everywhere.",
          .decomposition = kKernel<AllClose>,
          .python = "kr"});
}

}  // namespace keyrail::ops
