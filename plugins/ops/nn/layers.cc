// Layers of neural networks: normalisation and attention.

#include <cmath>

#include "plugins/ops/common/calls.h"
#include "plugins/ops/common/definition.h"
#include "plugins/ops/common/promotion.h"
#include "plugins/ops/common/shapes.h"
#include "plugins/ops/nn/layers.h"

namespace keyrail::ops {
namespace {

Tensor MaxAlong(const Tensor& x, const KrValue& axis) {
  return "max"_op(x, kr_list(&axis, 1), true);
}

bool IsEmptyAlong(const Tensor& x, int64_t axis) {
  return !Require(ShapeOf(x.get())[NormalizeAxis(axis, RankOf(x.get()))] != 0);
}

// 1 / sqrt(width)
KrValue DefaultScale(Size width) {
  if (!width.is_symbolic()) return kr_float(1 / std::sqrt(static_cast<double>(width.raw())));
  const KrValue root = internal::ApplySymbolic(KR_SYM_POWER, width.AsValue(), kr_float(0.5));
  return IsSymbolic(root) ? internal::ApplySymbolic(KR_SYM_DIVIDE, kr_int(1), root)
                          : kr_float(1 / root.as.f);
}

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
  const double epsilon = dtype == KR_DTYPE_FLOAT64 ? 0x1p-52 : 0x1p-23;
  const Tensor mean =
      "divide"_op(SumAlong("multiply"_op(x, x), kr_int(-1)), ShapeOf(x.get()).last(1)[0]);
  Tensor y =
      "divide"_op(x, "sqrt"_op("add"_op(mean, args[2].tag == KR_NONE ? epsilon : args[2].as.f)));
  if (args[1].tag != KR_NONE) y = "multiply"_op(y, args[1]);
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

struct AttentionArguments {
  KrValue query, key, value, mask, causal, scale, fill, adds_fill, bias, is_safe;

  static AttentionArguments Of(const KrValue* a) {
    return {a[0], a[1], a[2], a[3], a[4], a[5], a[6], a[7], a[8], a[9]};
  }
};

void CheckLikeScores(const char* name, const KrValue& given, bool may_be_bool, Sizes scores) {
  const KrTensor* x = TensorOf(given);
  if (x == nullptr) return;
  if (KindOf(DTypeOf(x)) != Kind::kFloat && (!may_be_bool || DTypeOf(x) != KR_DTYPE_BOOL)) {
    Fail(KR_ERROR_TYPE, name, " must be ", may_be_bool ? "bool or " : "", "floating-point, not ",
         DTypeName(DTypeOf(x)));
  }
  if (!BroadcastsTo(ShapeOf(x), scores)) {
    Fail(KR_ERROR_VALUE, name, " of shape ", ShapeOf(x),
         " does not broadcast to the scores' shape ", scores);
  }
}

void AttentionRule(KrCall& call, const KrValue* args, KrValue* results) {
  const auto given = AttentionArguments::Of(args);
  const Sizes q = ShapeOf(given.query.as.tensor);
  const Sizes k = ShapeOf(given.key.as.tensor);
  const Sizes v = ShapeOf(given.value.as.tensor);
  const auto reject = [&](const char* why) {
    Fail(KR_ERROR_VALUE, "query, key and value have shapes ", q, ", ", k, " and ", v, ": ", why);
  };
  if (q.size() < 2 || k.size() < 2 || v.size() < 2) reject("each needs at least two dimensions");
  if (!Require(q.last(2)[1] == k.last(2)[1])) reject("query and key differ in their last size");
  if (!Require(k.last(2)[0] == v.last(2)[0])) reject("key and value differ in length");
  SizeVector shape(q.first(q.size() - 2));
  if (!BroadcastWith(shape, k.first(k.size() - 2)) ||
      !BroadcastWith(shape, v.first(v.size() - 2))) {
    reject("the batch dimensions do not broadcast");
  }
  shape.push_back(q.last(2)[0]);
  shape.push_back(k.last(2)[0]);

  CheckLikeScores("attn_mask", given.mask, /*may_be_bool=*/true, shape);
  CheckLikeScores("bias", given.bias, /*may_be_bool=*/false, shape);
  shape[shape.size() - 1] = v.last(2)[1];
  MarkPromoted(call, 0b111, LayerType(args, 3));
  results[0] = NewResult(call, call.promoted_dtype, shape);
}

Tensor Attention(const KrValue* args) {
  const auto given = AttentionArguments::Of(args);
  const KrDType dtype = LayerType(args, 3);
  const auto widen = [&](const KrValue& x) { return CastTo(x.as.tensor, Widened(dtype)); };
  const Size width = Max(ShapeOf(given.query.as.tensor).last(1)[0], 1);
  const KrValue scale = given.scale.tag == KR_FLOAT ? given.scale : DefaultScale(width);

  Tensor scores = "multiply"_op(
      "matmul"_op(widen(given.query), "swapaxes"_op(widen(given.key), -1, -2)), scale);
  const double fill = given.fill.tag == KR_FLOAT ? given.fill.as.f : -kInfinity;
  Tensor seen;
  if (KrTensor* mask = TensorOf(given.mask); mask != nullptr && DTypeOf(mask) == KR_DTYPE_BOOL) {
    seen = Tensor::Share(mask);
  } else if (mask != nullptr) {
    scores = "add"_op(scores, widen(given.mask));
  }
  if (given.causal.as.i != 0) {
    const Tensor triangle = OffDiagonal(scores.get(), "less_equal"_op, 0);
    seen = seen ? "bitwise_and"_op(seen, triangle) : triangle;
  }
  if (seen && given.adds_fill.as.i != 0) {
    const Tensor zero = "zeros"_op(ListValue({}), kr_dtype(Widened(dtype)), scores->device);
    scores = "add"_op(scores, "where"_op(seen, zero, fill));
  } else if (seen) {
    scores = "where"_op(seen, scores, fill);
  }
  if (given.bias.tag != KR_NONE) scores = "add"_op(scores, widen(given.bias));

  const Tensor value = widen(given.value);
  if (given.is_safe.as.i == 0 || IsEmptyAlong(scores, -1)) {
    return CastTo("matmul"_op("softmax"_op(scores, -1), value).get(), dtype);
  }
  const Tensor blind = "equal"_op(MaxAlong(scores, kr_int(-1)), -kInfinity);
  if (given.mask.tag != KR_NONE || given.bias.tag != KR_NONE) {
    // The inner `where` keeps NaN out of the gradient.
    const Tensor weights = "where"_op(blind, 0.0, "softmax"_op("where"_op(blind, 0.0, scores), -1));
    return CastTo("matmul"_op(weights, value).get(), dtype);
  }
  // Here only an infinite query or key blinds a row, so the gradient is NaN in any case. To mend
  // the result, with what weights of zero would give, saves two passes over the scores.
  const Tensor product = "matmul"_op("softmax"_op(scores, -1), value);
  return CastTo("where"_op(blind, SumAlong("multiply"_op(value, 0.0), kr_int(-2)), product).get(),
                dtype);
}

// Two products and a softmax, over the scores that is_causal leaves.
Cost AttentionCost(const KrValue* args, const KrValue* results) {
  const auto given = AttentionArguments::Of(args);
  const double queries = SizeAlong(given.query, -2);
  const double keys = SizeAlong(given.key, -2);
  const double diagonal = given.causal.as.i != 0 ? std::min(queries, keys) : 0;
  const double hidden = diagonal * keys - diagonal * (diagonal + 1) / 2;
  const Sizes shape = ShapeOf(results[0].as.tensor);
  const auto heads = static_cast<double>(Product(shape.first(shape.size() - 2)).Specialize());
  const double scores = heads * (queries * keys - hidden);
  return {.flops = 6 * scores,
          .matrix_flops = 2 * scores * (SizeAlong(given.query, -1) + SizeAlong(given.value, -1))};
}

}  // namespace

void DefineLayers(const Registrar& registrar) {
  Define(registrar, {.schema = "softmax(Tensor x, int axis=-1) -> Tensor",
                     .doc = "exp(x) / sum(exp(x)) along an axis, with no overflow.",
                     .rule = kKernel<SoftmaxRule>,
                     .decomposition = kReturns<Softmax<false>>,
                     .autocast = Autocast::kFloat32,
                     .attributes = {KeepsGradient()}});
  Define(registrar, {.schema = "log_softmax(Tensor x, int axis=-1) -> Tensor",
                     .doc = "log(softmax(x)), with no underflow.",
                     .rule = kKernel<SoftmaxRule>,
                     .decomposition = kReturns<Softmax<true>>,
                     .autocast = Autocast::kFloat32,
                     .attributes = {KeepsGradient()}});
  Define(
      registrar,
      {.schema =
           "layer_norm(Tensor x, Tensor? weight=None, Tensor? bias=None, float eps=1e-5) -> Tensor",
       .doc = "(x - mean) / sqrt(variance + eps) * weight + bias, over the last axis.",
       .rule = kKernel<LastAxisNormRule<3>>,
       .decomposition = kReturns<LayerNorm>,
       .autocast = Autocast::kFloat32,
       .attributes = {KeepsGradient()}});
  Define(registrar,
         {.schema = "rms_norm(Tensor x, Tensor? weight=None, float? eps=None) -> Tensor",
          .doc = "x / sqrt(mean(x * x) + eps) * weight, over the last axis. eps is by default the "
                 "epsilon of float32, or of float64 for that dtype.",
          .rule = kKernel<LastAxisNormRule<2>>,
          .decomposition = kReturns<RmsNorm>,
          .autocast = Autocast::kFloat32});
  Define(registrar,
         {.schema = "batch_norm(Tensor x, Tensor mean, Tensor variance, Tensor? weight=None, "
                    "Tensor? bias=None, float eps=1e-5) -> Tensor",
          .doc = "(x - mean) / sqrt(variance + eps) * weight + bias, with vectors along axis 1.",
          .rule = kKernel<BatchNormRule>,
          .decomposition = kReturns<BatchNorm>});
  Define(
      registrar,
      {.schema = "scaled_dot_product_attention(Tensor query, Tensor key, Tensor value, "
                 "Tensor? attn_mask=None, bool is_causal=False, *, "
                 "float? scale=None, float? fill=None, bool add_fill=False, Tensor? bias=None, "
                 "bool safe_softmax=True) -> Tensor",
       .doc = "softmax(query @ key.mT * scale + attn_mask) @ value. A bool mask says what may be "
              "seen; with is_causal, query i sees keys 0 to i. fill, by default -inf, takes the "
              "place of each hidden score, or is added to it with add_fill. bias is added last. A "
              "row of nothing but -inf has weights of zero, or without safe_softmax of NaN.",
       .rule = kKernel<AttentionRule>,
       .decomposition = kReturns<Attention>,
       .cost = AttentionCost,
       .autocast = Autocast::kHalf});
}

}  // namespace keyrail::ops
