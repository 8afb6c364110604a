// Layers of neural networks: softmax and the normalisations.

#include "plugins/ops/nn/layers.h"
#include "plugins/ops/common/calls.h"
#include "plugins/ops/common/definition.h"
#include "plugins/ops/common/promotion.h"
#include "plugins/ops/common/shapes.h"

namespace keyrail::ops {
namespace {

void SoftmaxRule(KrCall& call, const KrValue* args, KrValue* results) {
  NormalizeAxis(args[1].as.i, RankOf(args[0].as.tensor));
  MarkPromoted(call, 0b1, LayerType(args, 1));
  results[0] = NewResult(call, call.promoted_dtype, ShapeOf(args[0].as.tensor));
}

template <bool kLogarithm>
Tensor Softmax(const KrValue* args) {
  const KrDType dtype = LayerType(args, 1);
  const Tensor x = CastTo(args[0].as.tensor, Widened(dtype));
  if (IsEmptyAlong(x, args[1].as.i)) return "cast"_op(x, kr_dtype(dtype));
  const Tensor shifted = "subtract"_op(x, MaxAlong(x, args[1]));
  const Tensor powers = "exp"_op(shifted);
  const Tensor total = SumAlong(powers, args[1]);
  return CastTo(
      (kLogarithm ? "subtract"_op(shifted, "log"_op(total)) : "divide"_op(powers, total)).get(),
      dtype);
}

// The input is followed by kCount - 1 optional vectors as long as its last axis.
template <int kCount>
void LastAxisNormRule(KrCall& call, const KrValue* args, KrValue* results) {
  const Sizes shape = ShapeOf(args[0].as.tensor);
  if (shape.size() == 0) Fail(KR_ERROR_VALUE, "cannot normalise a tensor of shape ()");
  for (int i = 1; i < kCount; ++i) CheckParameter(call, args, i, shape.last(1));
  MarkPromoted(call, (1U << kCount) - 1, LayerType(args, kCount));
  results[0] = NewResult(call, call.promoted_dtype, shape);
}

Tensor LayerNorm(const KrValue* args) {
  const KrDType dtype = LayerType(args, 3);
  const Tensor x = CastTo(args[0].as.tensor, Widened(dtype));
  const auto mean = [&](const Tensor& values) {
    return "divide"_op(SumAlong(values, kr_int(-1)), ShapeOf(x.get()).last(1)[0]);
  };
  // The second step takes off the mean's rounding error, which a small deviation would magnify.
  const Tensor rough = "subtract"_op(x, mean(x));
  const Tensor centred = "subtract"_op(rough, mean(rough));
  Tensor y =
      "divide"_op(centred, "sqrt"_op("add"_op(mean("multiply"_op(centred, centred)), args[3])));
  if (args[1].tag != KR_NONE) y = "multiply"_op(y, args[1]);
  if (args[2].tag != KR_NONE) y = "add"_op(y, args[2]);
  return CastTo(y.get(), dtype);
}

Tensor RmsNorm(const KrValue* args) {
  const KrDType dtype = LayerType(args, 2);
  const Tensor x = CastTo(args[0].as.tensor, Widened(dtype));
  const double eps = args[2].tag == KR_NONE ? DefaultEpsilon(dtype) : args[2].as.f;
  const Tensor mean =
      "divide"_op(SumAlong("multiply"_op(x, x), kr_int(-1)), ShapeOf(x.get()).last(1)[0]);
  Tensor y = "divide"_op(x, "sqrt"_op("add"_op(mean, eps)));
  if (args[1].tag != KR_NONE) y = "multiply"_op(y, args[1]);
  return CastTo(y.get(), dtype);
}

KrDType GroupNormType(const KrValue* args) {
  const KrValue factors[] = {args[0], args[2], args[3]};
  return LayerType(factors, 3);
}

void GroupNormRule(KrCall& call, const KrValue* args, KrValue* results) {
  const Sizes shape = ShapeOf(args[0].as.tensor);
  CheckGroupsOfChannels(shape, args[1].as.i);
  for (const int i : {2, 3}) CheckParameter(call, args, i, SizeVector{shape[1]});
  MarkPromoted(call, 0b1101, GroupNormType(args));
  results[0] = NewResult(call, call.promoted_dtype, shape);
}

Tensor GroupNorm(const KrValue* args) {
  const KrDType dtype = GroupNormType(args);
  const Sizes shape = ShapeOf(args[0].as.tensor);
  const int later = shape.size() - 2;
  const Size groups = args[1].as.i;
  const Tensor lines =
      Reshaped(CastTo(args[0].as.tensor, Widened(dtype)),
               SizeVector{shape[0], groups, shape[1] / groups * Product(shape.last(later))});
  Tensor y = Reshaped("layer_norm"_op(lines, kr_none(), kr_none(), args[4]), shape);
  if (args[2].tag != KR_NONE) y = "multiply"_op(y, PerChannel(args[2], Widened(dtype), later));
  if (args[3].tag != KR_NONE) y = "add"_op(y, PerChannel(args[3], Widened(dtype), later));
  return CastTo(y.get(), dtype);
}

// The statistics are often wider than the input, and leave the result's dtype alone.
KrDType BatchNormType(const KrValue* args) {
  LayerType(args, 5);
  const KrValue factors[] = {args[0], args[3], args[4]};
  return LayerType(factors, 3);
}

void BatchNormRule(KrCall& call, const KrValue* args, KrValue* results) {
  const Sizes shape = ShapeOf(args[0].as.tensor);
  if (shape.size() < 2) Fail(KR_ERROR_VALUE, "needs at least two dimensions, not shape ", shape);
  for (int i = 1; i < 5; ++i) CheckParameter(call, args, i, SizeVector{shape[1]});
  MarkPromoted(call, 0b11001, BatchNormType(args));
  results[0] = NewResult(call, call.promoted_dtype, shape);
}

Tensor BatchNorm(const KrValue* args) {
  const KrDType dtype = BatchNormType(args);
  const Tensor x = CastTo(args[0].as.tensor, Widened(dtype));
  const auto vector = [&](int i) {
    return PerChannel(args[i], Widened(dtype), RankOf(x.get()) - 2);
  };
  const Tensor deviation = "sqrt"_op("add"_op(vector(2), args[5]));
  const Tensor scale =
      args[3].tag != KR_NONE ? "divide"_op(vector(3), deviation) : "divide"_op(1.0, deviation);
  Tensor y = "multiply"_op("subtract"_op(x, vector(1)), scale);
  if (args[4].tag != KR_NONE) y = "add"_op(y, vector(4));
  return CastTo(y.get(), dtype);
}

KrDType StatisticsType(const KrTensor* x) {
  return IsInexact(DTypeOf(x)) ? Widened(DTypeOf(x)) : KR_DTYPE_FLOAT64;
}

// Of the new value of the running statistic at `index`.
KrDType RunningType(const KrValue* args, int index) {
  const KrTensor* running = TensorOf(args[index]);
  if (running != nullptr && KindOf(DTypeOf(running)) != Kind::kFloat) {
    Fail(KR_ERROR_TYPE, "running statistics must be floats, not ", DTypeName(DTypeOf(running)));
  }
  return Promote(StatisticsType(args[0].as.tensor),
                 running != nullptr ? DTypeOf(running) : KrDType{KR_DTYPE_NONE});
}

void BatchNormTrainingRule(KrCall& call, const KrValue* args, KrValue* results) {
  BatchNormRule(call, args, results);
  const SizeVector channels = {ShapeOf(args[0].as.tensor)[1]};
  for (int i = 1; i <= 2; ++i) {
    results[i] = NewResult(call, StatisticsType(args[0].as.tensor), channels);
    results[i + 2] = NewResult(call, RunningType(args, i), channels);
  }
}

// The same numbers, with no gradient: none passes through integers.
Tensor AsConstant(const Tensor& x) {
  const KrDType dtype = DTypeOf(x.get());
  const KrDType bits = dtype == KR_DTYPE_FLOAT64 ? KR_DTYPE_INT64 : KR_DTYPE_INT32;
  return "view_dtype"_op("copy"_op("view_dtype"_op(x, kr_dtype(bits))), kr_dtype(dtype));
}

void BatchNormTraining(KrCall& /*call*/, const KrValue* args, KrValue* results) {
  const KrTensor* x = args[0].as.tensor;
  SizeVector others = {0};
  for (int axis = 2; axis < RankOf(x); ++axis) others.push_back(axis);
  const SizeList axes(others);
  const KrValue wide = kr_dtype(StatisticsType(x));
  const Size count = ShapeOf(x)[0] * Product(ShapeOf(x).last(RankOf(x) - 2));
  const bool has_elements = Require(count > 0);

  Tensor mean = "mean"_op(x, axes, wide);
  Tensor variance = "var"_op(x, axes, 0.0, false, wide);
  if (has_elements) {
    // Normalising would magnify what rounding took from the mean of equal elements.
    const KrValue everything[] = {kr_none(), kr_none(), kr_none()};
    KrValue first[KR_MAX_RANK];
    std::fill_n(first, RankOf(x), kr_int(0));
    first[1] = kr_slice(everything);
    const Tensor error = "subtract"_op("slice"_op(x, kr_list(first, RankOf(x))), mean);
    mean = "add"_op(mean, AsConstant("where"_op("equal"_op(variance, 0), error, 0.0)));
  }
  const auto moved = [&](int index, const Tensor& target) {
    if (args[index].tag == KR_NONE) return "copy"_op(target);
    const Tensor old = CastTo(args[index].as.tensor, RunningType(args, index));
    const double momentum = args[5].as.f;
    return has_elements
               ? "add"_op("multiply"_op(old, 1 - momentum), "multiply"_op(target, momentum))
               : old;
  };
  const Tensor unbiased = "divide"_op("multiply"_op(variance, count), count - 1);
  results[3] = kr_tensor(moved(1, mean).Release());
  results[4] = kr_tensor(moved(2, unbiased).Release());
  results[0] = kr_tensor("batch_norm"_op(x, mean, variance, args[3], args[4], args[6]).Release());
  results[1] = kr_tensor(mean.Release());
  results[2] = kr_tensor(variance.Release());
}

}  // namespace

void DefineLayers(const Registrar& registrar) {
  Define(registrar, {.schema = "softmax(Tensor x, int axis=-1) -> Tensor",
                     .doc = "`exp(x) / sum(exp(x))` along `axis`, with no overflow.",
                     .rule = kKernel<SoftmaxRule>,
                     .decomposition = kReturns<Softmax<false>>,
                     .autocast = Autocast::kFloat32,
                     .attributes = {KeepsGradient()},
                     .python = "nn"});
  Define(registrar, {.schema = "log_softmax(Tensor x, int axis=-1) -> Tensor",
                     .doc = "`log(softmax(x, axis))`, without its underflow.",
                     .rule = kKernel<SoftmaxRule>,
                     .decomposition = kReturns<Softmax<true>>,
                     .autocast = Autocast::kFloat32,
                     .attributes = {KeepsGradient()},
                     .python = "nn"});
  Define(
      registrar,
      {.schema =
           "layer_norm(Tensor x, Tensor? weight=None, Tensor? bias=None, float eps=1e-5) -> Tensor",
       .doc = "`(x - mean) / sqrt(variance + eps) * weight + bias`, with the mean and the "
              "uncorrected variance of each line along the last axis. `weight` and `bias` are "
              "vectors as long as that axis.",
       .rule = kKernel<LastAxisNormRule<3>>,
       .decomposition = kReturns<LayerNorm>,
       .autocast = Autocast::kFloat32,
       .attributes = {KeepsGradient()},
       .python = "nn"});
  Define(
      registrar,
      {.schema = "rms_norm(Tensor x, Tensor? weight=None, float? eps=None) -> Tensor",
       .doc = "`x / sqrt(mean(x * x) + eps) * weight`, with the mean of each line along the last "
              "axis. `weight` is a vector as long as that axis. `eps` defaults to the epsilon of "
              "`float32`, or of `float64` for that dtype.",
       .rule = kKernel<LastAxisNormRule<2>>,
       .decomposition = kReturns<RmsNorm>,
       .autocast = Autocast::kFloat32,
       .attributes = {KeepsGradient()}});
  Define(
      registrar,
      {.schema = "group_norm(Tensor input, int num_groups, Tensor? weight=None, "
                 "Tensor? bias=None, float eps=1e-5) -> Tensor",
       .doc = "`(input - mean) / sqrt(variance + eps) * weight + bias`, as in PyTorch. `input` has "
              "shape `(batch, channels, ...)`, and its channels form `num_groups` equal groups of "
              "neighbours. The mean and the uncorrected variance are those of one group of one "
              "sample. `weight` and `bias` have an element for each channel.",
       .rule = kKernel<GroupNormRule>,
       .decomposition = kReturns<GroupNorm>,
       .autocast = Autocast::kFloat32,
       .attributes = {KeepsGradient()},
       .python = "nn"});
  Define(
      registrar,
      {.schema = "batch_norm(Tensor x, Tensor mean, Tensor variance, Tensor? weight=None, "
                 "Tensor? bias=None, float eps=1e-5) -> Tensor",
       .doc = "`(x - mean) / sqrt(variance + eps) * weight + bias`, where each of the four vectors "
              "has an element for each channel, along axis 1 of `x`. The dtypes of `mean` and "
              "`variance` do not affect the result's.",
       .rule = kKernel<BatchNormRule>,
       .decomposition = kReturns<BatchNorm>});
  Define(
      registrar,
      {.schema = "batch_norm_training(Tensor x, Tensor? running_mean=None, "
                 "Tensor? running_var=None, Tensor? weight=None, Tensor? bias=None, "
                 "float momentum=0.1, float eps=1e-5) -> (Tensor y, Tensor mean, "
                 "Tensor variance, Tensor new_mean, Tensor new_var)",
       .doc = "`y` is `batch_norm` with the batch's own `mean` and uncorrected `variance`, over "
              "every axis but axis 1. Those are at least `float32`, and the mean of equal elements "
              "is exact. `new_mean` is `running_mean * (1 - momentum) + mean * momentum`, and "
              "`new_var` is the same for `running_var` and the variance with a correction of 1. "
              "Where a running statistic is `None`, the new one is the batch's. An empty batch "
              "leaves them as they are. No argument is written.",
       .rule = kKernel<BatchNormTrainingRule>,
       .decomposition = kKernel<BatchNormTraining>,
       .attributes = {RecordedInParts(), KeepsGradient()}});
}

}  // namespace keyrail::ops
