// Scaled dot-product attention, also with grouped heads and with dropout.

#include <cmath>

#include "libs/contracts/autograd.h"
#include "plugins/ops/common/definition.h"
#include "plugins/ops/nn/layers.h"

namespace keyrail::ops {
namespace {

struct AttentionArguments {
  KrValue query, key, value, mask, causal, scale, fill, adds_fill, bias, is_safe, is_grouped;

  static AttentionArguments Of(const KrValue* a) {
    return {a[0], a[1], a[2], a[3], a[4], a[5], a[6], a[7], a[8], a[9], a[10]};
  }
  static AttentionArguments OfDropout(const KrValue* a) {
    return {a[0],      a[1],           a[2],      a[5],          a[6], a[7],
            kr_none(), kr_bool(false), kr_none(), kr_bool(true), a[8]};
  }

  KrDType dtype() const {
    const KrValue operands[] = {query, key, value};
    return LayerType(operands, 3);
  }
  Tensor Wide(const KrValue& x) const { return CastTo(x.as.tensor, Widened(dtype())); }
};

// 1 / sqrt(width)
KrValue DefaultScale(Size width) {
  if (!width.is_symbolic()) return kr_float(1 / std::sqrt(static_cast<double>(width.raw())));
  const KrValue root = internal::ApplySymbolic(KR_SYM_POWER, width.AsValue(), kr_float(0.5));
  return IsSymbolic(root) ? internal::ApplySymbolic(KR_SYM_DIVIDE, kr_int(1), root)
                          : kr_float(1 / root.as.f);
}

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

SizeVector ShapeOfScores(const AttentionArguments& given) {
  const Sizes q = ShapeOf(given.query.as.tensor);
  const Sizes k = ShapeOf(given.key.as.tensor);
  const Sizes v = ShapeOf(given.value.as.tensor);
  const auto reject = [&](const char* why) {
    Fail(KR_ERROR_VALUE, "query, key and value have shapes ", q, ", ", k, " and ", v, ": ", why);
  };
  const int own = given.is_grouped.as.i != 0 ? 3 : 2;  // The axes that do not broadcast.
  if (std::min({q.size(), k.size(), v.size()}) < own) {
    reject(own == 3 ? "enable_gqa needs an axis of heads" : "each needs at least two dimensions");
  }
  if (!Require(q.last(2)[1] == k.last(2)[1])) reject("query and key differ in their last size");
  if (!Require(k.last(2)[0] == v.last(2)[0])) reject("key and value differ in length");
  if (const Size groups = k.last(own)[0];
      own == 3 &&
      !(Require((groups != 0) & (v.last(3)[0] == groups)) && Require(q.last(3)[0] % groups == 0))) {
    reject("their heads do not make equal groups");
  }
  SizeVector shape(q.first(q.size() - own));
  if (!BroadcastWith(shape, k.first(k.size() - own)) ||
      !BroadcastWith(shape, v.first(v.size() - own))) {
    reject("the batch dimensions do not broadcast");
  }
  shape.Append(q.last(own).first(own - 1));
  shape.push_back(k.last(2)[0]);
  return shape;
}

KrValue AttentionResult(KrCall& call, const AttentionArguments& given) {
  SizeVector shape = ShapeOfScores(given);
  CheckLikeScores("attn_mask", given.mask, /*may_be_bool=*/true, shape);
  CheckLikeScores("bias", given.bias, /*may_be_bool=*/false, shape);
  shape[shape.size() - 1] = ShapeOf(given.value.as.tensor).last(1)[0];
  MarkPromoted(call, 0b111, given.dtype());
  return NewResult(call, call.promoted_dtype, shape);
}

void AttentionRule(KrCall& call, const KrValue* args, KrValue* results) {
  results[0] = AttentionResult(call, AttentionArguments::Of(args));
}

void DropoutAttentionRule(KrCall& call, const KrValue* args, KrValue* results) {
  results[0] = AttentionResult(call, AttentionArguments::OfDropout(args));
  const KrValue of_dropout[] = {args[0], args[3], args[4]};
  Value unused;
  Check(api->infer("dropout"_op.get(), of_dropout, nullptr, unused.Out()));
}

// Splits the axis of heads in two, so that keys and values broadcast and are not copied. Gives
// `attend` of those views, with the heads joined again.
template <typename Attend>
Tensor InGroups(AttentionArguments given, const Attend& attend) {
  const Size heads = ShapeOf(given.query.as.tensor).last(3)[0];
  const Size groups = ShapeOf(given.key.as.tensor).last(3)[0];
  const auto with_heads = [](const Tensor& x, int replaced, Sizes sizes) {
    SizeVector shape(ShapeOf(x.get()).first(RankOf(x.get()) - 2 - replaced));
    shape.Append(sizes);
    shape.Append(ShapeOf(x.get()).last(2));
    return Reshaped(x, shape);
  };
  Arguments views;
  for (KrValue* arg : {&given.query, &given.key, &given.value, &given.mask, &given.bias}) {
    KrTensor* x = TensorOf(*arg);
    if (x == nullptr || RankOf(x) < 3) continue;
    const bool is_shared = arg == &given.key || arg == &given.value ||
                           (arg != &given.query && Guard(ShapeOf(x).last(3)[0] != heads));
    views.Append(is_shared ? "unsqueeze"_op(x, -3)
                           : with_heads(Tensor::Share(x), 1, SizeVector{groups, heads / groups}));
    *arg = views.span().back();
  }
  given.is_grouped = kr_bool(false);
  return with_heads(attend(given), 2, SizeVector{heads});
}

// What the softmax gets.
Tensor MaskedScores(const AttentionArguments& given) {
  const Size width = Max(ShapeOf(given.query.as.tensor).last(1)[0], 1);
  const KrValue scale = given.scale.tag == KR_FLOAT ? given.scale : DefaultScale(width);
  Tensor scores = "multiply"_op(
      "matmul"_op(given.Wide(given.query), "swapaxes"_op(given.Wide(given.key), -1, -2)), scale);
  const double fill = given.fill.tag == KR_FLOAT ? given.fill.as.f : -kInfinity;
  Tensor seen;
  if (KrTensor* mask = TensorOf(given.mask); mask != nullptr && DTypeOf(mask) == KR_DTYPE_BOOL) {
    seen = Tensor::Share(mask);
  } else if (mask != nullptr) {
    scores = "add"_op(scores, given.Wide(given.mask));
  }
  if (given.causal.as.i != 0) {
    const Tensor triangle = OffDiagonal(scores.get(), "less_equal"_op, 0);
    seen = seen ? "bitwise_and"_op(seen, triangle) : triangle;
  }
  if (seen && given.adds_fill.as.i != 0) {
    const Tensor zero = "zeros"_op(ListValue({}), kr_dtype(DTypeOf(scores.get())), scores->device);
    scores = "add"_op(scores, "where"_op(seen, zero, fill));
  } else if (seen) {
    scores = "where"_op(seen, scores, fill);
  }
  if (given.bias.tag != KR_NONE) scores = "add"_op(scores, given.Wide(given.bias));
  return scores;
}

// Zeros in the rows that are blind. The inner `where` keeps NaN out of the gradient.
Tensor SafeWeights(const Tensor& scores, const Tensor& blind) {
  const Tensor weights = "softmax"_op("where"_op(blind, 0.0, scores), -1);
  return "where"_op(blind, 0.0, weights);
}

Tensor AttendBySteps(const AttentionArguments& given) {
  const KrDType dtype = given.dtype();
  const Tensor scores = MaskedScores(given);
  const Tensor value = given.Wide(given.value);
  if (given.is_safe.as.i == 0 || IsEmptyAlong(scores, -1)) {
    return CastTo("matmul"_op("softmax"_op(scores, -1), value).get(), dtype);
  }
  const Tensor blind = "equal"_op(MaxAlong(scores, kr_int(-1)), -kInfinity);
  if (given.mask.tag != KR_NONE || given.bias.tag != KR_NONE) {
    return CastTo("matmul"_op(SafeWeights(scores, blind), value).get(), dtype);
  }
  // Here only an infinite query or key blinds a row, so the gradient is NaN in any case. To mend
  // the result, with what weights of zero would give, saves two passes over the scores.
  const Tensor product = "matmul"_op("softmax"_op(scores, -1), value);
  return CastTo("where"_op(blind, SumAlong("multiply"_op(value, 0.0), kr_int(-2)), product).get(),
                dtype);
}

Tensor Attention(const KrValue* args) {
  const auto given = AttentionArguments::Of(args);
  if (given.is_grouped.as.i == 0) return AttendBySteps(given);
  // A kernel that knows no groups can take the views. Only a backward pass has autograd on here,
  // and it would run that kernel for nothing.
  bool is_recorded = false;
  ForEachTensor({args, 9}, [&](const KrTensor* x) { is_recorded |= contracts::IsRecorded(x); });
  if (is_recorded) return InGroups(given, AttendBySteps);
  return InGroups(given, [](const AttentionArguments& a) {
    return "scaled_dot_product_attention"_op(a.query, a.key, a.value, a.mask, a.causal, a.scale,
                                             a.fill, a.adds_fill, a.bias, a.is_safe);
  });
}

Tensor DropoutAttention(const KrValue* args) {
  const auto attend = [&](const AttentionArguments& given) {
    Tensor x = MaskedScores(given);  // One variable, so that each step frees the one before.
    x = SafeWeights(x, "all"_op("equal"_op(x, -kInfinity), Borrow({kr_int(-1)}), true));
    // The values may have batch axes of their own, and each position draws anew.
    x = "dropout"_op("broadcast_to"_op(x, SizeList(ShapeOfScores(given))), args[3], args[4]);
    return CastTo("matmul"_op(x, given.Wide(given.value)).get(), given.dtype());
  };
  const auto given = AttentionArguments::OfDropout(args);
  return given.is_grouped.as.i != 0 ? InGroups(given, attend) : attend(given);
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

void DefineAttention(const Registrar& registrar) {
  Define(
      registrar,
      {.schema = "scaled_dot_product_attention(Tensor query, Tensor key, Tensor value, "
                 "Tensor? attn_mask=None, bool is_causal=False, *, "
                 "float? scale=None, float? fill=None, bool add_fill=False, Tensor? bias=None, "
                 "bool safe_softmax=True, bool enable_gqa=False) -> Tensor",
       .doc =
           "`softmax(query @ key.mT * scale + attn_mask) @ value`, with batch axes that "
           "broadcast. `scale` defaults to `1 / sqrt(query.shape[-1])`. A bool mask is not added, "
           "but is true where a query may see a key. With `is_causal`, query i sees keys 0 to i. "
           "`fill`, by default `-inf`, takes the place of each hidden score, or is added to it "
           "with `add_fill`. `bias` is added last. A row of nothing but `-inf` has weights of "
           "zero, or of NaN without `safe_softmax`. With `enable_gqa`, each head of `key` and "
           "`value`, along axis -3, serves an equal group of consecutive heads of `query`.",
       .rule = kKernel<AttentionRule>,
       .decomposition = kReturns<Attention>,
       .cost = AttentionCost,
       .autocast = Autocast::kHalf});
  Define(registrar,
         {.schema = "dropout_attention(Tensor query, Tensor key, Tensor value, Tensor state, "
                    "float p=0.5, Tensor? attn_mask=None, bool is_causal=False, *, "
                    "float? scale=None, bool enable_gqa=False) -> Tensor",
          .doc = "`scaled_dot_product_attention` in which the softmax's weights pass through "
                 "`dropout(weights, state, p)`. The weights have the result's shape, except that "
                 "their last axis has one element for each key.",
          .tags = KR_OP_RANDOM,
          .rule = kKernel<DropoutAttentionRule>,
          .decomposition = kReturns<DropoutAttention>,
          .autocast = Autocast::kHalf,
          .attributes = {RecordedInParts(), {"autocast_in_parts", kr_bool(true)}}});
}

}  // namespace keyrail::ops
