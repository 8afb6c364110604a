// Scaled dot-product attention, also with grouped heads and with dropout, and its gradient.

#include <cmath>
#include <vector>

#include "libs/contracts/autograd.h"
#include "plugins/ops/common/definition.h"
#include "plugins/ops/nn/layers.h"

namespace keyrail::ops {
namespace {

struct AttentionArguments {
  KrValue query, key, value, mask, causal, scale, fill, adds_fill, bias, is_safe, is_grouped;
  // Only attention_gradient has these. The log totals have a last axis of one element.
  KrValue gradient = kr_none(), result = kr_none(), log_totals = kr_none();
  int64_t first_query = 0;  // Of a block, among those of the call.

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

Sizes WithoutLastAxis(Sizes shape) { return shape.first(shape.size() - 1); }

void LogTotalsRule(KrCall& call, const KrValue* args, KrValue* results) {
  AttentionRule(call, args, results);
  results[1] =
      NewResult(call, Widened(call.promoted_dtype), WithoutLastAxis(ShapeOf(results[0].as.tensor)));
}

// The arguments are (gradient, result, log_totals), and then those of attention.
void AttentionGradientRule(KrCall& call, const KrValue* args, KrValue* results) {
  const Value planned = Value::Adopt(AttentionResult(call, AttentionArguments::Of(args + 3)));
  const Sizes shape = ShapeOf((*planned).as.tensor);
  LayerType(args, 3);
  if (args[1].tag != args[2].tag) Fail(KR_ERROR_VALUE, "result and log_totals come together");
  for (int i = 0; i < 3; ++i) {
    const Sizes needed = i < 2 ? shape : WithoutLastAxis(shape);
    if (args[i].tag != KR_NONE && !Require(Equal(ShapeOf(args[i].as.tensor), needed))) {
      Fail(KR_ERROR_VALUE, call.op->schema->args[i].name, " must have shape ", needed, ", not ",
           ShapeOf(args[i].as.tensor));
    }
    results[i] = NewResult(call, call.promoted_dtype, ShapeOf(args[3 + i].as.tensor));
  }
  call.promoted_args = 0b111011;
}

// Other sizes in place of the `replaced` axes that come before the matrices.
Tensor WithHeads(const Tensor& x, int replaced, Sizes sizes) {
  SizeVector shape(ShapeOf(x.get()).first(RankOf(x.get()) - 2 - replaced));
  shape.Append(sizes);
  shape.Append(ShapeOf(x.get()).last(2));
  return Reshaped(x, shape);
}

// With enable_gqa, views in which the axis of heads is split in two, so that keys and values
// broadcast and are not copied.
class Ungrouped {
 public:
  explicit Ungrouped(const AttentionArguments& given)
      : args(given), was_grouped_(given.is_grouped.as.i != 0) {
    if (!was_grouped_) return;
    const Size heads = ShapeOf(args.query.as.tensor).last(3)[0];
    const Size groups = ShapeOf(args.key.as.tensor).last(3)[0];
    for (KrValue* arg : {&args.query, &args.key, &args.value, &args.mask, &args.bias,
                         &args.gradient, &args.result, &args.log_totals}) {
      KrTensor* x = TensorOf(*arg);
      if (x == nullptr || RankOf(x) < 3) continue;
      const bool may_broadcast = arg == &args.mask || arg == &args.bias;
      const bool is_shared = arg == &args.key || arg == &args.value ||
                             (may_broadcast && Guard(ShapeOf(x).last(3)[0] != heads));
      views_.push_back(is_shared
                           ? "unsqueeze"_op(x, -3)
                           : WithHeads(Tensor::Share(x), 1, SizeVector{groups, heads / groups}));
      *arg = Borrow(views_.back());
    }
    args.is_grouped = kr_bool(false);
    heads_ = heads;
  }

  // For a tensor that has a matrix for each head of the queries.
  Tensor Joined(const Tensor& x) const {
    return was_grouped_ ? WithHeads(x, 2, SizeVector{heads_}) : x;
  }

  AttentionArguments args;

 private:
  bool was_grouped_;
  Size heads_ = 0;
  std::vector<Tensor> views_;
};

// Calls `visit` with the arguments for each block of queries, so that the scores that exist at a
// time grow only with the number of keys. Sizes that are symbolic make one block.
template <typename Visit>
void ForEachBlockOfQueries(const AttentionArguments& given, const Visit& visit) {
  constexpr int64_t kScoresAtOnce = 1 << 24;
  constexpr int64_t kFewestQueries = 256;
  const SizeVector shape = ShapeOfScores(given);
  if (std::ranges::any_of(Sizes(shape), &Size::is_symbolic)) return visit(given);
  const int64_t queries = shape[shape.size() - 2].raw();
  const int64_t blocks = std::min((Product(shape).raw() + kScoresAtOnce - 1) / kScoresAtOnce,
                                  queries / kFewestQueries);
  if (blocks < 2) return visit(given);
  const int64_t height = (queries + blocks - 1) / blocks;
  // Converted once for all the blocks, whose dtype is then the wide one.
  const Tensor key = given.Wide(given.key);
  const Tensor value = given.Wide(given.value);
  for (int64_t first = 0; first < queries; first += height) {
    const KrValue rows[] = {kr_int(first), kr_int(first + height), kr_none()};
    AttentionArguments block = given;
    block.first_query = first;
    block.key = Borrow(key);
    block.value = Borrow(value);
    std::vector<Value> views;
    for (KrValue* arg : {&block.query, &block.mask, &block.bias, &block.gradient, &block.result,
                         &block.log_totals}) {
      const KrTensor* x = TensorOf(*arg);
      if (x == nullptr || RankOf(x) < 2 || Guard(ShapeOf(x).last(2)[0] == 1)) continue;
      *arg = *views.emplace_back(IndexAlong(*arg, RankOf(x) - 2, kr_slice(rows)));
    }
    visit(block);
  }
}

Tensor JoinBlocks(const std::vector<Tensor>& blocks) {
  if (blocks.size() == 1) return blocks[0];
  return "concat"_op(Value::List(blocks.size(), [&](size_t i) { return Value(blocks[i]); }), -2);
}

KrValue ScaleOf(const AttentionArguments& given) {
  const Size width = Max(ShapeOf(given.query.as.tensor).last(1)[0], 1);
  return given.scale.tag == KR_FLOAT ? given.scale : DefaultScale(width);
}

Tensor Swapped(const Tensor& x) { return "swapaxes"_op(x, -1, -2); }

// What the softmax gets. If the fill replaced any, `kept` is where it did not.
Tensor MaskedScores(const AttentionArguments& given, Tensor* kept = nullptr) {
  Tensor scores = "multiply"_op(
      "matmul"_op(given.Wide(given.query), Swapped(given.Wide(given.key))), ScaleOf(given));
  const double fill = given.fill.tag == KR_FLOAT ? given.fill.as.f : -kInfinity;
  Tensor seen;
  if (KrTensor* mask = TensorOf(given.mask); mask != nullptr && DTypeOf(mask) == KR_DTYPE_BOOL) {
    seen = Tensor::Share(mask);
  } else if (mask != nullptr) {
    scores = "add"_op(scores, given.Wide(given.mask));
  }
  if (given.causal.as.i != 0) {
    const Tensor triangle = OffDiagonal(scores.get(), "less_equal"_op, given.first_query);
    seen = seen ? "bitwise_and"_op(seen, triangle) : triangle;
  }
  if (seen && given.adds_fill.as.i != 0) {
    const Tensor zero = "zeros"_op(ListValue({}), kr_dtype(DTypeOf(scores.get())), scores->device);
    scores = "add"_op(scores, "where"_op(seen, zero, fill));
  } else if (seen) {
    scores = "where"_op(seen, scores, fill);
    if (kept != nullptr) *kept = seen;
  }
  if (given.bias.tag != KR_NONE) scores = "add"_op(scores, given.Wide(given.bias));
  return scores;
}

// Zeros in the rows that are blind. The inner `where` keeps NaN out of the gradient.
Tensor SafeWeights(const Tensor& scores, const Tensor& blind) {
  const Tensor weights = "softmax"_op("where"_op(blind, 0.0, scores), -1);
  return "where"_op(blind, 0.0, weights);
}

Tensor BlindRows(const Tensor& scores) {
  return "all"_op("equal"_op(scores, -kInfinity), Borrow({kr_int(-1)}), true);
}

Tensor AttendBySteps(const AttentionArguments& given, KrDType dtype) {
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
  const Ungrouped ungrouped(AttentionArguments::Of(args));
  const AttentionArguments& a = ungrouped.args;
  // A kernel that knows no groups can take the views. Only a backward pass has autograd on here,
  // and it would run that kernel for nothing.
  bool is_recorded = false;
  ForEachTensor({args, 9}, [&](const KrTensor* x) { is_recorded |= contracts::IsRecorded(x); });
  if (args[10].as.i != 0 && !is_recorded) {
    return ungrouped.Joined("scaled_dot_product_attention"_op(a.query, a.key, a.value, a.mask,
                                                              a.causal, a.scale, a.fill,
                                                              a.adds_fill, a.bias, a.is_safe));
  }
  std::vector<Tensor> blocks;
  ForEachBlockOfQueries(
      a, [&](const auto& block) { blocks.push_back(AttendBySteps(block, a.dtype())); });
  return ungrouped.Joined(JoinBlocks(blocks));
}

void AttentionWithLogTotals(KrCall& /*call*/, const KrValue* args, KrValue* results) {
  const Ungrouped ungrouped(AttentionArguments::Of(args));
  std::vector<Tensor> blocks;
  std::vector<Tensor> logs;
  ForEachBlockOfQueries(ungrouped.args, [&](const AttentionArguments& given) {
    Tensor x = MaskedScores(given);  // One variable, so that each step frees the one before.
    Tensor largest = IsEmptyAlong(x, -1) ? SumAlong(x, kr_int(-1)) : MaxAlong(x, kr_int(-1));
    largest = "where"_op("equal"_op(largest, -kInfinity), 0.0, largest);
    x = "exp"_op("subtract"_op(x, largest));
    const Tensor sum = SumAlong(x, kr_int(-1));
    const Tensor total = "where"_op("equal"_op(sum, 0.0), 1.0, sum);
    const bool is_safe = given.is_safe.as.i != 0 || IsEmptyAlong(x, -1);
    x = "divide"_op("matmul"_op(x, given.Wide(given.value)), is_safe ? total : sum);
    blocks.push_back(CastTo(x.get(), ungrouped.args.dtype()));
    SizeVector rows(WithoutLastAxis(ShapeOf(x.get())));  // The values may have batch axes too.
    rows.push_back(1);
    logs.push_back("broadcast_to"_op("add"_op(largest, "log"_op(total)), SizeList(rows)));
  });
  results[0] = kr_tensor(ungrouped.Joined(JoinBlocks(blocks)).Release());
  results[1] =
      kr_tensor("squeeze"_op(ungrouped.Joined(JoinBlocks(logs)), Borrow({kr_int(-1)})).Release());
}

// Undoes the broadcasting of an operand's batch axes.
Tensor SummedLike(const KrValue& operand, const Tensor& x) {
  const Sizes shape = ShapeOf(operand.as.tensor);
  const int added = RankOf(x.get()) - shape.size();
  SizeVector axes;
  for (int axis = 0; axis < RankOf(x.get()) - 2; ++axis) {
    if (axis < added || Guard(shape[axis - added] != ShapeOf(x.get())[axis])) axes.push_back(axis);
  }
  return axes.size() == 0 ? x : Reshaped("sum"_op(x, SizeList(axes)), shape);
}

void AttentionGradient(KrCall& /*call*/, const KrValue* args, KrValue* results) {
  auto whole = AttentionArguments::Of(args + 3);
  const Tensor log_totals = args[2].tag != KR_NONE ? "unsqueeze"_op(args[2], -1) : nullptr;
  whole.gradient = args[0];
  whole.result = args[1];
  whole.log_totals = Borrow(log_totals);
  const Ungrouped ungrouped(whole);
  std::vector<Tensor> of_queries;
  Tensor sums[2];  // For the keys and the values.
  const auto add = [&](int i, const Tensor& x) { sums[i] = sums[i] ? "add"_op(sums[i], x) : x; };
  ForEachBlockOfQueries(ungrouped.args, [&](const AttentionArguments& given) {
    const Tensor gradient = given.Wide(given.gradient);
    Tensor kept;
    Tensor weights = MaskedScores(given, &kept);
    if (log_totals) {
      weights = "exp"_op("subtract"_op(weights, given.Wide(given.log_totals)));
    } else if (given.is_safe.as.i != 0) {
      weights = SafeWeights(weights, BlindRows(weights));
    } else {
      weights = "softmax"_op(weights, -1);
    }
    add(1, SummedLike(given.value, "matmul"_op(Swapped(weights), gradient)));
    Tensor slopes = "matmul"_op(gradient, Swapped(given.Wide(given.value)));
    const Tensor expected = SumAlong(log_totals ? "multiply"_op(gradient, given.Wide(given.result))
                                                : "multiply"_op(slopes, weights),
                                     kr_int(-1));
    slopes = "subtract"_op(slopes, expected);
    slopes = "multiply"_op(slopes, std::exchange(weights, nullptr));
    if (kept) slopes = "where"_op(kept, slopes, 0.0);
    of_queries.push_back(SummedLike(given.query, "matmul"_op(slopes, given.Wide(given.key))));
    add(0, SummedLike(given.key, "matmul"_op(Swapped(slopes), given.Wide(given.query))));
  });
  const Tensor of_query = "multiply"_op(JoinBlocks(of_queries), ScaleOf(whole));
  const Tensor found[] = {of_query, "multiply"_op(sums[0], ScaleOf(whole)), sums[1]};
  for (int i = 0; i < 3; ++i) {
    const Tensor x = Reshaped(found[i], ShapeOf(args[3 + i].as.tensor));
    results[i] = kr_tensor(CastTo(x.get(), whole.dtype()).Release());
  }
}

Tensor DropoutAttention(const KrValue* args) {
  const Ungrouped ungrouped(AttentionArguments::OfDropout(args));
  const AttentionArguments& given = ungrouped.args;
  Tensor x = MaskedScores(given);  // One variable, so that each step frees the one before.
  x = SafeWeights(x, BlindRows(x));
  // The values may have batch axes of their own, and each position draws anew.
  x = "dropout"_op("broadcast_to"_op(x, SizeList(ShapeOfScores(given))), args[3], args[4]);
  return ungrouped.Joined(CastTo("matmul"_op(x, given.Wide(given.value)).get(), given.dtype()));
}

// Those that is_causal leaves.
double CountOfScores(const AttentionArguments& given, const KrValue& result) {
  const double queries = SizeAlong(given.query, -2);
  const double keys = SizeAlong(given.key, -2);
  const double diagonal = given.causal.as.i != 0 ? std::min(queries, keys) : 0;
  const double hidden = diagonal * keys - diagonal * (diagonal + 1) / 2;
  const Sizes shape = ShapeOf(result.as.tensor);
  const auto heads = static_cast<double>(Product(shape.first(shape.size() - 2)).Specialize());
  return heads * (queries * keys - hidden);
}

// Two products and a softmax.
Cost AttentionCost(const KrValue* args, const KrValue* results) {
  const auto given = AttentionArguments::Of(args);
  const double scores = CountOfScores(given, results[0]);
  return {.flops = 6 * scores,
          .matrix_flops = 2 * scores * (SizeAlong(given.query, -1) + SizeAlong(given.value, -1))};
}

// The weights again, and then four more products.
Cost AttentionGradientCost(const KrValue* args, const KrValue* /*results*/) {
  const auto given = AttentionArguments::Of(args + 3);
  const double scores = CountOfScores(given, args[0]);
  return {.flops = 11 * scores,
          .matrix_flops =
              2 * scores * (3 * SizeAlong(given.query, -1) + 2 * SizeAlong(given.value, -1))};
}

}  // namespace

void DefineAttention(const Registrar& registrar) {
  const char* arguments =
      "Tensor query, Tensor key, Tensor value, Tensor? attn_mask=None, bool is_causal=False, *, "
      "float? scale=None, float? fill=None, bool add_fill=False, Tensor? bias=None, "
      "bool safe_softmax=True, bool enable_gqa=False";
  Define(
      registrar,
      {.schema = Concat("scaled_dot_product_attention(", arguments, ") -> Tensor"),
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
       .autocast = Autocast::kHalf,
       .attributes = {KeepsGradient()}});
  Define(registrar,
         {.schema = Concat("attention_with_log_totals(", arguments,
                           ") -> (Tensor result, Tensor log_totals)"),
          .doc = "`scaled_dot_product_attention`, and for each query the logarithm of the sum of "
                 "the exponentials of what its softmax got. That is at least `float32`, and is 0 "
                 "for a row of nothing but `-inf`.",
          .rule = kKernel<LogTotalsRule>,
          .decomposition = kKernel<AttentionWithLogTotals>,
          .cost = AttentionCost,
          .autocast = Autocast::kHalf});
  Define(
      registrar,
      {.schema = Concat("attention_gradient(Tensor gradient, Tensor? result, Tensor? log_totals, ",
                        arguments, ") -> (Tensor of_query, Tensor of_key, Tensor of_value)"),
       .doc = "The gradients of `query`, `key` and `value` in `scaled_dot_product_attention`, "
              "given the `gradient` of its result. It finds the weights again, a block of "
              "queries at a time. If the two results of `attention_with_log_totals` are given, "
              "the weights are `exp(scores - log_totals)`, so the keys may be only some of those "
              "that the queries saw.",
       .rule = kKernel<AttentionGradientRule>,
       .decomposition = kKernel<AttentionGradient>,
       .cost = AttentionGradientCost});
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
