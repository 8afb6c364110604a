// Reductions along axes.

#include <cmath>

#include "plugins/ops/common/calls.h"
#include "plugins/ops/common/definition.h"
#include "plugins/ops/common/promotion.h"
#include "plugins/ops/common/shapes.h"

namespace keyrail::ops {
namespace {

// Every schema here starts with (x, axis).
AxisSet AxesOf(const KrValue* args) {
  const int rank = RankOf(args[0].as.tensor);
  return args[1].tag == KR_INT ? AxisSet::Only(NormalizeAxis(args[1].as.i, rank))
                               : AxisSet::Of(args[1], rank);
}

KrValue ReducedResult(const KrCall& call, const KrValue* args, KrDType dtype, const KrValue& keep) {
  const Sizes from = ShapeOf(args[0].as.tensor);
  const AxisSet axes = AxesOf(args);
  const bool keepdims = keep.as.i != 0;
  SizeVector shape;
  for (int i = 0; i < from.size(); ++i) {
    if (!axes.contains(i) || keepdims) shape.push_back(axes.contains(i) ? Size(1) : from[i]);
  }
  return NewResult(call, dtype, shape);
}

void TotalRule(KrCall& call, const KrValue* args, KrValue* results) {
  const KrDType own = DTypeOf(args[0].as.tensor);
  const KrDType dtype = DTypeOr(args[2], TotalType(own));
  if (dtype != own) CheckAssignable(dtype, ShapeOf(args[0].as.tensor), args[0]);
  MarkPromoted(call, 0b1, dtype);
  results[0] = ReducedResult(call, args, dtype, args[3]);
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
  results[0] = ReducedResult(call, args, kGivesIndex ? KR_DTYPE_INT64 : DTypeOf(x), args[2]);
}

KrDType MeanType(const KrValue& x) {
  return IsInexact(DTypeOf(x.as.tensor)) ? DTypeOf(x.as.tensor) : KR_DTYPE_FLOAT64;
}

KrDType CheckedMeanType(const KrValue& x, const KrValue& asked) {
  const KrDType dtype = DTypeOr(asked, MeanType(x));
  CheckKind(dtype, kFloats | kComplexes);
  CheckAssignable(dtype, ShapeOf(x.as.tensor), x);
  return dtype;
}

void MeanRule(KrCall& call, const KrValue* args, KrValue* results) {
  results[0] = ReducedResult(call, args, CheckedMeanType(args[0], args[2]), args[3]);
}

// Of the elements that fall to each result.
Size CountOf(const KrValue* args) {
  const Sizes shape = ShapeOf(args[0].as.tensor);
  const AxisSet axes = AxesOf(args);
  Size count = 1;
  for (int i = 0; i < shape.size(); ++i) {
    if (axes.contains(i)) count *= shape[i];
  }
  return count;
}

Tensor Mean(const KrValue* args) {
  const KrDType dtype = DTypeOr(args[2], MeanType(args[0]));
  const Tensor total = "sum"_op(args[0], args[1], kr_dtype(Widened(dtype)), args[3]);
  return CastTo("divide"_op(total, CountOf(args)).get(), dtype);
}

void SpreadRule(KrCall& call, const KrValue* args, KrValue* results) {
  results[0] = ReducedResult(call, args, RealPartOf(CheckedMeanType(args[0], args[4])), args[3]);
}

// In the dtype in which it accumulates.
Tensor WideVariance(const KrValue* args) {
  const KrDType dtype = Widened(RealPartOf(DTypeOr(args[4], MeanType(args[0]))));
  if (KindOf(DTypeOf(args[0].as.tensor)) == Kind::kComplex) {
    const auto of = [&](const Op& part) {
      return "var"_op(part(args[0]), args[1], args[2], args[3], kr_dtype(dtype));
    };
    const Tensor real = of("real"_op);
    return "add"_op(real, of("imag"_op));
  }
  const Tensor x = CastTo(args[0].as.tensor, dtype);
  const Size count = CountOf(args);
  const auto centred = [&](const Tensor& values) {
    return "subtract"_op(values, "divide"_op("sum"_op(values, args[1], kr_none(), true), count));
  };
  const Tensor deviations = centred(centred(x));  // Again, for the mean's rounding error.
  const Tensor total = "sum"_op("multiply"_op(deviations, deviations), args[1], kr_none(), args[3]);
  const Tensor freedom =
      "subtract"_op("full"_op(ListValue({}), count, kr_dtype(dtype), x->device), args[2]);
  return "where"_op("greater"_op(freedom, 0), "divide"_op(total, freedom), double{NAN});
}

template <bool kRoot>
Tensor Spread(const KrValue* args) {
  const Tensor variance = WideVariance(args);
  return CastTo((kRoot ? "sqrt"_op(variance) : variance).get(),
                RealPartOf(DTypeOr(args[4], MeanType(args[0]))));
}

void CountRule(KrCall& call, const KrValue* args, KrValue* results) {
  results[0] = ReducedResult(call, args, KR_DTYPE_INT64, args[2]);
}

Tensor CountNonzero(const KrValue* args) {
  return "sum"_op("not_equal"_op(args[0], false), args[1], kr_none(), args[2]);
}

void TruthRule(KrCall& call, const KrValue* args, KrValue* results) {
  results[0] = ReducedResult(call, args, KR_DTYPE_BOOL, args[2]);
}

Tensor All(const KrValue* args) {
  return "equal"_op("sum"_op("equal"_op(args[0], false), args[1], kr_none(), args[2]), 0);
}

Tensor Any(const KrValue* args) { return "not_equal"_op(CountNonzero(args), 0); }

void DTypeForOut(KrCall&, const KrValue* args, KrValue* results) {
  const KrDType own = TotalType(static_cast<KrDType>(args[0].as.i));
  const auto out = static_cast<KrDType>(args[1].as.i);
  if (IsInexact(out) && Promote(own, out) != own) results[0] = kr_dtype(Promote(own, out));
}

}  // namespace

void DefineReductions(const Registrar& registrar) {
  const auto define = [&](const std::string& schema, const char* doc, const char* python,
                          KrKernel rule, KrKernel decomposition = nullptr,
                          Autocast autocast = Autocast::kNone, const Attributes& attributes = {}) {
    Define(registrar, {.schema = schema,
                       .doc = doc,
                       .derive = KR_DERIVE_OUT,
                       .rule = rule,
                       .decomposition = decomposition,
                       .cost = decomposition == nullptr ? StatedCost(1.0) : StatedCost(),
                       .autocast = autocast,
                       .attributes = attributes,
                       .python = python});
  };
  using enum Autocast;
  const auto over_axes = [](const char* name) {
    return Concat(name, "(Tensor x, int[]? axis=None, *, bool keepdims=False) -> Tensor");
  };
  const auto with_dtype = [](const char* name) {
    return Concat(
        name, "(Tensor x, int[]? axis=None, *, DType? dtype=None, bool keepdims=False) -> Tensor");
  };
  const auto over_axis = [](const char* name) {
    return Concat(name, "(Tensor x, int? axis=None, *, bool keepdims=False) -> Tensor");
  };
  define(with_dtype("sum"),
         "The sum along the axes, or of all the elements. `keepdims` leaves those axes with size "
         "1. It is computed in `dtype`: by default that of `x`, but int64 for bools and signed "
         "integers and uint64 for unsigned ones. NumPy's `sum`.",
         "kr Tensor", kKernel<TotalRule>, nullptr, kFloat32, {WidensForOut()});
  define(
      with_dtype("prod"),
      "The product along the axes, or of all the elements, with the arguments and dtype of `sum`.",
      "kr Tensor", kKernel<TotalRule>, nullptr, kFloat32, {WidensForOut()});
  define(over_axes("max"),
         "The largest element along the axes, or of all. NaN propagates. NumPy's `max`.",
         "kr Tensor", kKernel<ExtremeRule<false>>, nullptr, kFloat32);
  define(over_axes("min"),
         "The smallest element along the axes, or of all. NaN propagates. NumPy's `min`.",
         "kr Tensor", kKernel<ExtremeRule<false>>, nullptr, kFloat32);
  define(over_axis("argmax"),
         "The int64 index of the first largest element, or of the first NaN, along the axis or in "
         "row-major order. NumPy's `argmax`.",
         "kr Tensor", kKernel<ExtremeRule<true>>);
  define(over_axis("argmin"),
         "The int64 index of the first smallest element, or of the first NaN, along the axis or in "
         "row-major order. NumPy's `argmin`.",
         "kr Tensor", kKernel<ExtremeRule<true>>);
  define(with_dtype("mean"),
         "The mean along the axes, or of all the elements. Integers give float64. NumPy's `mean`.",
         "kr Tensor", kKernel<MeanRule>, kReturns<Mean>, kFloat32,
         {WidensForOut(), KeepsGradient()});
  const auto corrected = [](const char* name) {
    return Concat(name,
                  "(Tensor x, int[]? axis=None, *, float correction=0.0, bool keepdims=False, ",
                  "DType? dtype=None) -> Tensor");
  };
  define(corrected("var"),
         "The sum of `abs(x - mean(x))**2` along the axes, divided by the count less `correction`, "
         "or NaN unless that is positive. NumPy's `var`, whose `ddof` is the correction.",
         nullptr, kKernel<SpreadRule>, kReturns<Spread<false>>, kFloat32, {WidensForOut()});
  define(corrected("std"), "The standard deviation: the square root of `var`.", nullptr,
         kKernel<SpreadRule>, kReturns<Spread<true>>, kFloat32, {WidensForOut()});
  define(over_axes("count_nonzero"),
         "How many elements along the axes, or of all, are not zero, as int64.", "kr",
         kKernel<CountRule>, kReturns<CountNonzero>);
  define(over_axes("all"), "Whether every element along the axes, or of all, is nonzero.",
         "kr Tensor", kKernel<TruthRule>, kReturns<All>);
  define(over_axes("any"), "Whether some element along the axes, or of all, is nonzero.",
         "kr Tensor", kKernel<TruthRule>, kReturns<Any>);
  registrar.Service("ops::dtype_for_out(DType x, DType out) -> DType?", kKernel<DTypeForOut>,
                    "The dtype in which to accumulate, if a wider out= calls for one.");
}

}  // namespace keyrail::ops
