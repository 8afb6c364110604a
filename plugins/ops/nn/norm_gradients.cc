// The gradients of the normalisations.

#include "plugins/ops/common/definition.h"
#include "plugins/ops/nn/layers.h"

namespace keyrail::ops {
namespace {

enum class Norm : uint8_t { kLayer, kRms, kGroup, kBatch };

// The arguments are (gradient, x, [num_groups,] weight, eps[, mean, scale]).
struct NormGradientCall {
  NormGradientCall(Norm kind, const KrValue* args)
      : norm(kind),
        weight_index(norm == Norm::kGroup ? 3 : 2),
        shape(ShapeOf(args[1].as.tensor)),
        weight(args[weight_index]),
        eps(args[weight_index + 1]),
        mean(norm == Norm::kRms ? kr_none() : args[weight_index + 2]),
        scale(norm == Norm::kRms ? kr_none() : args[weight_index + 3]) {
    const KrValue factors[] = {args[0], args[1], weight};
    dtype = LayerType(factors, 3);
  }

  bool has_channels() const { return norm == Norm::kGroup || norm == Norm::kBatch; }
  Sizes parameters() const { return has_channels() ? shape.first(2).last(1) : shape.last(1); }

  Norm norm;
  int weight_index;
  Sizes shape;
  KrValue weight, eps, mean, scale;
  KrDType dtype;
};

template <Norm kNorm>
void NormGradientRule(KrCall& call, const KrValue* args, KrValue* results) {
  const NormGradientCall given(kNorm, args);
  const Sizes shape = given.shape;
  if (shape.size() < (given.has_channels() ? 2 : 1)) {
    Fail(KR_ERROR_VALUE, "cannot normalise a tensor of shape ", shape);
  }
  SizeVector statistics(kNorm == Norm::kBatch ? given.parameters() : shape.first(shape.size() - 1));
  if (kNorm == Norm::kGroup) {
    CheckGroupsOfChannels(shape, args[2].as.i);
    statistics = {shape[0], args[2].as.i};
  }
  CheckParameter(call, args, 1, ShapeOf(args[0].as.tensor));
  CheckParameter(call, args, given.weight_index, given.parameters());
  if (given.mean.tag != given.scale.tag) Fail(KR_ERROR_VALUE, "mean and scale come together");
  if (given.mean.tag != KR_NONE) {
    LayerType(args + given.weight_index + 2, 2);
    for (const int i : {2, 3}) CheckParameter(call, args, given.weight_index + i, statistics);
  }
  MarkPromoted(call, 0b11 | 1U << given.weight_index, given.dtype);
  for (int i = 0; i < call.num_results; ++i) {
    results[i] = NewResult(call, given.dtype, i == 0 ? shape : given.parameters());
  }
}

// How a norm sees its input: the axes along which elements share a mean, and those along which
// they share a weight.
struct NormAxes {
  NormAxes(const NormGradientCall& given, const KrValue* args) : shape(given.shape) {
    const int rank = shape.size();
    if (given.norm == Norm::kGroup) {
      const Size groups = args[2].as.i;
      shape = {shape[0], groups, shape[1] / groups, Product(given.shape.last(rank - 2))};
      of_mean = {2, 3};
      of_weight = {0, 3};
      return;
    }
    const int own = given.norm == Norm::kBatch ? 1 : rank - 1;
    for (int axis = 0; axis < rank; ++axis) {
      if (axis != own) of_weight.push_back(axis);
    }
    of_mean = given.norm == Norm::kBatch ? of_weight : SizeVector{own};
  }

  SizeVector ReducedAlong(Sizes axes) const {
    SizeVector reduced = shape;
    for (const Size axis : axes) reduced[static_cast<int>(axis.raw())] = 1;
    return reduced;
  }

  Tensor Mean(const Tensor& x) const {
    Size count = 1;
    for (const Size axis : Sizes(of_mean)) count *= shape[static_cast<int>(axis.raw())];
    return "divide"_op("sum"_op(x, SizeList(of_mean), kr_none(), true), Max(count, 1));
  }

  SizeVector shape;
  SizeVector of_mean;
  SizeVector of_weight;
};

template <Norm kNorm>
void NormGradient(KrCall& call, const KrValue* args, KrValue* results) {
  const NormGradientCall given(kNorm, args);
  const NormAxes axes(given, args);
  const auto in_shape = [](const Tensor& x, Sizes shape) {
    return Known(Equal(ShapeOf(x.get()), shape)) ? x : Reshaped(x, shape);
  };
  const auto operand = [&](const KrValue& x, Sizes reduced) {
    return in_shape(CastTo(x.as.tensor, Widened(given.dtype)), axes.ReducedAlong(reduced));
  };
  const Tensor gradient = operand(args[0], {});
  Tensor normal = operand(args[1], {});
  Tensor scale;
  if (given.mean.tag != KR_NONE) {
    normal = "subtract"_op(normal, operand(given.mean, axes.of_mean));
    scale = operand(given.scale, axes.of_mean);
  } else {
    // The second step takes off the mean's rounding error, which a small deviation would magnify.
    for (int step = 0; step < 2 && kNorm != Norm::kRms; ++step) {
      normal = "subtract"_op(normal, axes.Mean(normal));
    }
    const double eps = given.eps.tag != KR_NONE ? given.eps.as.f : DefaultEpsilon(given.dtype);
    scale = "divide"_op(1.0, "sqrt"_op("add"_op(axes.Mean("multiply"_op(normal, normal)), eps)));
  }
  normal = "multiply"_op(normal, scale);

  const Tensor weighted = given.weight.tag != KR_NONE
                              ? "multiply"_op(gradient, operand(given.weight, axes.of_weight))
                              : gradient;
  Tensor of_x =
      "subtract"_op(weighted, "multiply"_op(normal, axes.Mean("multiply"_op(weighted, normal))));
  if (kNorm != Norm::kRms) of_x = "subtract"_op(of_x, axes.Mean(weighted));
  const auto finish = [&](const Tensor& x, Sizes shape) {
    return kr_tensor(CastTo(in_shape(x, shape).get(), given.dtype).Release());
  };
  results[0] = finish("multiply"_op(of_x, scale), given.shape);
  for (int i = 1; i < call.num_results; ++i) {
    const Tensor terms = i == 1 ? "multiply"_op(gradient, normal) : gradient;
    results[i] = finish("sum"_op(terms, SizeList(axes.of_weight)), given.parameters());
  }
}

template <Norm kNorm>
void DefineNormGradient(const Registrar& registrar, const std::string& schema, const char* doc) {
  Define(registrar, {.schema = schema,
                     .doc = doc,
                     .rule = kKernel<NormGradientRule<kNorm>>,
                     .decomposition = kKernel<NormGradient<kNorm>>,
                     .cost = kNorm == Norm::kRms ? 10.0 : 14.0});
}

}  // namespace

void DefineNormGradients(const Registrar& registrar) {
  const char* rest =
      "Tensor? weight=None, float eps=1e-5, Tensor? mean=None, Tensor? scale=None) -> "
      "(Tensor of_x, Tensor of_weight, Tensor of_bias)";
  DefineNormGradient<Norm::kLayer>(
      registrar, Concat("layer_norm_gradient(Tensor gradient, Tensor x, ", rest),
      "The gradients of `layer_norm`'s `x`, `weight` and `bias`, given the `gradient` of its "
      "result. A caller that has kept each line's `mean`, and its `scale` of `1 / sqrt(variance + "
      "eps)`, may give both. They have the shape of `x` without its last axis.");
  DefineNormGradient<Norm::kRms>(
      registrar,
      "rms_norm_gradient(Tensor gradient, Tensor x, Tensor? weight=None, float? eps=None) -> "
      "(Tensor of_x, Tensor of_weight)",
      "The gradients of `rms_norm`'s `x` and `weight`, given the `gradient` of its result.");
  DefineNormGradient<Norm::kGroup>(
      registrar, Concat("group_norm_gradient(Tensor gradient, Tensor x, int num_groups, ", rest),
      "Like `layer_norm_gradient`, for `group_norm`. `mean` and `scale` have the shape `(batch, "
      "num_groups)`.");
  DefineNormGradient<Norm::kBatch>(
      registrar, Concat("batch_norm_gradient(Tensor gradient, Tensor x, ", rest),
      "Like `layer_norm_gradient`, for the result `y` of `batch_norm_training`. `mean` and `scale` "
      "have an element for each channel.");
}

}  // namespace keyrail::ops
