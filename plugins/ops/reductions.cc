// Reductions along axes.

#include "plugins/ops/calls.h"
#include "plugins/ops/definition.h"
#include "plugins/ops/promotion.h"
#include "plugins/ops/shapes.h"

namespace keyrail::ops {
namespace {

// Every schema here is (x, axis, ..., keepdims).
AxisSet AxesOf(const KrValue* args) {
  const int rank = RankOf(args[0].as.tensor);
  return args[1].tag == KR_INT ? AxisSet::Only(NormalizeAxis(args[1].as.i, rank))
                               : AxisSet::Of(args[1], rank);
}

KrValue ReducedResult(const KrCall& call, const KrValue* args, KrDType dtype) {
  const Sizes from = ShapeOf(args[0].as.tensor);
  const AxisSet axes = AxesOf(args);
  const bool keepdims = args[call.num_args - 1].as.i != 0;
  SizeVector shape;
  for (int i = 0; i < from.size(); ++i) {
    if (!axes.contains(i) || keepdims) shape.push_back(axes.contains(i) ? Size(1) : from[i]);
  }
  return NewResult(call, dtype, shape);
}

void SumRule(KrCall& call, const KrValue* args, KrValue* results) {
  const KrDType own = DTypeOf(args[0].as.tensor);
  const KrDType widest = KindOf(own) == Kind::kUnsigned ? KR_DTYPE_UINT64 : KR_DTYPE_INT64;
  const KrDType dtype = DTypeOr(args[2], IsInexact(own) ? own : widest);
  if (dtype != own) CheckAssignable(dtype, ShapeOf(args[0].as.tensor), args[0]);
  MarkPromoted(call, 0b1, dtype);
  results[0] = ReducedResult(call, args, dtype);
}

template <bool kGivesIndex>
void ExtremeRule(KrCall& call, const KrValue* args, KrValue* results) {
  const KrTensor* x = args[0].as.tensor;
  CheckKind(DTypeOf(x), kReals);
  const AxisSet axes = AxesOf(args);
  for (int i = 0; i < RankOf(x); ++i) {
    if (axes.contains(i) && !Require(ShapeOf(x)[i] != 0)) {
      Fail(KR_ERROR_VALUE, "cannot reduce the empty axis ", i, " of shape ", ShapeOf(x));
    }
  }
  results[0] = ReducedResult(call, args, kGivesIndex ? KR_DTYPE_INT64 : DTypeOf(x));
}

KrDType MeanType(const KrValue& x) {
  return IsInexact(DTypeOf(x.as.tensor)) ? DTypeOf(x.as.tensor) : KR_DTYPE_FLOAT64;
}

void MeanRule(KrCall& call, const KrValue* args, KrValue* results) {
  results[0] = ReducedResult(call, args, MeanType(args[0]));
}

Tensor Mean(const KrValue* args) {
  const Sizes shape = ShapeOf(args[0].as.tensor);
  const AxisSet axes = AxesOf(args);
  Size count = 1;
  for (int i = 0; i < shape.size(); ++i) {
    if (axes.contains(i)) count *= shape[i];
  }
  const KrDType dtype = MeanType(args[0]);
  const Tensor total = kSum(args[0], args[1], kr_dtype(Widened(dtype)), args[2]);
  return CastTo(kDivide(total, count).get(), dtype);
}

void TruthRule(KrCall& call, const KrValue* args, KrValue* results) {
  results[0] = ReducedResult(call, args, KR_DTYPE_BOOL);
}

Tensor All(const KrValue* args) {
  return kEqual(kSum(kEqual(args[0], false), args[1], kr_none(), args[2]), 0);
}

Tensor Any(const KrValue* args) {
  return kNotEqual(kSum(kNotEqual(args[0], false), args[1], kr_none(), args[2]), 0);
}

}  // namespace

void DefineReductions(const Registrar& registrar) {
  const auto define = [&](const std::string& schema, const char* doc, KrKernel rule,
                          KrKernel decomposition = nullptr) {
    Define(registrar, {schema.c_str(), doc, 0, KR_DERIVE_OUT, rule, decomposition});
  };
  const auto over_axes = [](const char* name) {
    return Concat(name, "(Tensor x, int[]? axis=None, *, bool keepdims=False) -> Tensor");
  };
  const auto over_axis = [](const char* name) {
    return Concat(name, "(Tensor x, int? axis=None, *, bool keepdims=False) -> Tensor");
  };
  define("sum(Tensor x, int[]? axis=None, *, DType? dtype=None, bool keepdims=False) -> Tensor",
         "The sum. Bools and integers add up in 64 bits unless dtype says otherwise.",
         kKernel<SumRule>);
  define(over_axes("max"), "The largest element, or NaN.", kKernel<ExtremeRule<false>>);
  define(over_axes("min"), "The smallest element, or NaN.", kKernel<ExtremeRule<false>>);
  define(over_axis("argmax"), "The index of the first largest element, or of the first NaN.",
         kKernel<ExtremeRule<true>>);
  define(over_axis("argmin"), "The index of the first smallest element, or of the first NaN.",
         kKernel<ExtremeRule<true>>);
  define(over_axes("mean"), "The arithmetic mean. Integers give float64.", kKernel<MeanRule>,
         kReturns<Mean>);
  define(over_axes("all"), "Whether every element is non-zero.", kKernel<TruthRule>, kReturns<All>);
  define(over_axes("any"), "Whether some element is non-zero.", kKernel<TruthRule>, kReturns<Any>);
}

}  // namespace keyrail::ops
