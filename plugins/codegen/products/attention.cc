// scaled_dot_product_attention and attention_with_log_totals.
#include <bit>
#include <cmath>

#include "plugins/codegen/products/products.h"

namespace keyrail::codegen {
namespace {

enum AttentionOperand : uint8_t { kQueries, kKeys, kValues, kMask, kScoreBias, kAttentionOperands };

struct AttentionShape {
  int64_t heads;
  int64_t queries;
  int64_t cols;  // Of the values.
  int64_t keys;
  int64_t width;  // Of a query.

  double work() const {
    return static_cast<double>(heads * queries) * static_cast<double>(keys) *
           static_cast<double>(width + cols);
  }
  bool is_small() const { return work() < (1 << 16); }
};

struct AttentionPlan {
  int thread_cols = 0;  // The kernel's kCols.
  std::array<int64_t, 3> tile;
  int shared_elements = 0;
};

AttentionPlan PlanForOneQuery(const AttentionShape& shape, const Dialect& dialect) {
  constexpr int64_t kFewestKeysInSlice = 512;
  constexpr int64_t kMostSlices = 64;
  constexpr int kFewestScores = 64;
  const int own = dialect.is_serial() ? kValuesOfLoneThread : 4;
  const auto members = static_cast<int64_t>(
      std::bit_ceil<uint64_t>(std::min<int64_t>(CeilDiv(shape.cols, own), dialect.threads)));
  // Slices of the keys give work to idle units.
  const int64_t groups_wanted = int64_t{dialect.units} * (dialect.is_serial() ? 1 : 2);
  const int64_t slices = std::clamp<int64_t>(
      std::min(groups_wanted / (shape.heads * shape.queries), shape.keys / kFewestKeysInSlice), 1,
      kMostSlices);
  return {.tile = {1, members * own, std::max<int64_t>(CeilDiv(shape.keys, slices), 1)},
          .shared_elements = std::max(dialect.threads * (own + 2), kFewestScores)};
}

AttentionPlan PlanAttention(const AttentionShape& shape, const Dialect& dialect, int size) {
  constexpr int64_t kFewQueries = 4;
  constexpr int kFewestThreads = 64;
  const bool has_tiles = dialect.is_serial() ? std::max(shape.width, shape.cols) <= kMostHeadWidth
                                             : dialect.threads >= kFewestThreads;
  if (shape.is_small() || shape.queries <= kFewQueries || !has_tiles) {
    return PlanForOneQuery(shape, dialect);
  }
  if (dialect.is_serial()) {
    return {.thread_cols = 1, .tile = {kMostQueryBytes / size, shape.cols, shape.keys}};
  }
  const int queries = dialect.threads / kThreadsAcross * 4;
  const int thread_cols = size == 4 && shape.cols > int64_t{4} * kThreadsAcross ? 8 : 4;
  const int cols = thread_cols * kThreadsAcross;
  return {.thread_cols = thread_cols,
          .tile = {queries, cols, shape.keys},
          .shared_elements = kSharedTileArea / 4 * (queries + cols + (size == 4 ? 8 : 0))};
}

using AttentionTensors = std::array<const KrTensor*, kAttentionOperands>;

// Along an axis of the result, or of the scores.
int64_t StrideOrZero(const KrTensor* x, int axis, int rank) {
  return x != nullptr ? strided::BroadcastStride(x, axis, rank) : 0;
}

void FindHeads(const AttentionTensors& tensors, const KrTensor* result, bool is_grouped,
               Nest<kAttentionOperands>& heads) {
  const int rank = RankOf(result);
  for (int i = 0; i < rank - 2; ++i) {
    strided::Axis<kAttentionOperands> axis = {result->dl.shape[i], {}};
    for (int k = 0; k < kAttentionOperands; ++k)
      axis.strides[k] = StrideOrZero(tensors[k], i, rank);
    if (is_grouped && i == rank - 3) {
      strided::Axis<kAttentionOperands> groups = axis;
      groups.size = ShapeOf(tensors[kKeys]).last(3)[0].raw();
      axis.size /= groups.size;
      for (const int k : {kQueries, kMask, kScoreBias}) groups.strides[k] *= axis.size;
      axis.strides[kKeys] = axis.strides[kValues] = 0;
      heads.Push(groups);
    }
    heads.Push(axis);
  }
  heads.Coalesce();
}

void Attend(KrCall& call, const KrValue* args, KrValue* results) {
  const Queue queue(call);
  const KrTensor* result = results[0].as.tensor;
  const KrTensor* log_totals = call.op->schema->num_results > 1 ? results[1].as.tensor : nullptr;
  if (result->numel == 0) {
    if (log_totals == nullptr || log_totals->numel == 0) return;
    Fail(KR_ERROR_DECLINED, "the values have no columns");
  }
  const AttentionTensors tensors = {args[0].as.tensor, args[1].as.tensor, args[2].as.tensor,
                                    TensorOf(args[3]), TensorOf(args[8])};
  const int rank = RankOf(result);
  Nest<kAttentionOperands> heads;
  FindHeads(tensors, result, args[10].as.i != 0, heads);
  const Sizes of_keys = ShapeOf(tensors[kKeys]).last(2);
  const AttentionShape shape = {heads.count(), result->dl.shape[rank - 2],
                                result->dl.shape[rank - 1], of_keys[0].raw(), of_keys[1].raw()};

  std::array<Place, kAttentionOperands> places;
  std::array<int64_t, kAttentionOperands> orders = {};
  absl::InlinedVector<int64_t, 2 * kAttentionOperands> measures;
  std::array<int64_t, kAttentionOperands> dtypes = {};
  for (int k = 0; k < kAttentionOperands; ++k) {
    places[k] = tensors[k];
    if (tensors[k] != nullptr) dtypes[k] = DTypeOf(tensors[k]);
    queue.Require(static_cast<KrDType>(dtypes[k]));
    int64_t strides[] = {StrideOrZero(tensors[k], rank - 2, rank),
                         StrideOrZero(tensors[k], rank - 1, rank)};
    if (k == kValues) std::swap(strides[0], strides[1]);
    measures.insert(measures.end(), std::begin(strides), std::end(strides));
    if (k > kValues) continue;
    uint64_t head_strides = 0;
    for (int i = 0; i < heads.rank(); ++i) head_strides |= heads[i].strides[k];
    Factor factor = Factor::Strided(tensors[k], strides[0], strides[1]);
    factor.Settle(queue.dialect(), head_strides);
    orders[k] = factor.order();
  }
  const double scale = args[5].tag != KR_NONE
                           ? args[5].as.f
                           : 1 / std::sqrt(static_cast<double>(std::max<int64_t>(shape.width, 1)));
  const double fill = args[6].tag != KR_NONE ? args[6].as.f : -INFINITY;
  const bool is_causal = args[4].as.i != 0;
  const bool adds_fill = args[7].as.i != 0;
  const std::array<int64_t, kAttentionOrders + 3> flags = {
      is_causal,
      adds_fill,
      is_causal && fill == -INFINITY && !adds_fill && tensors[kScoreBias] == nullptr,
      args[9].as.i != 0 || shape.keys == 0,
      log_totals != nullptr,
      orders[kQueries],
      orders[kKeys],
      orders[kValues]};

  const Type type = ComputeType(DTypeOf(result));
  const auto size = static_cast<int>(ItemSize(type.dtype));
  const AttentionPlan plan = PlanAttention(shape, queue.dialect(), size);
  const int64_t slices = std::max<int64_t>(CeilDiv(shape.keys, plan.tile[2]), 1);
  const Tensor partial =
      slices == 1
          ? nullptr
          : queue.Scratch(type.dtype, shape.heads * shape.queries * slices * (shape.cols + 2));
  Launch launch(queue, "Attend", {type, plan.thread_cols}, shape.is_small() ? 0 : kLargeWork);
  // One query takes as long as reading the keys and values does.
  FoldsFlags(queue.dialect(), shape.work() * (plan.thread_cols == 0 ? 32 : 1))
      ? launch.Hints("flags", flags)
      : launch.Numbers("flags", flags);
  launch.Buffers("operands", places)
      .AnyLoops("heads", heads)
      .Hints("form", std::array<int64_t, kFactorForms>{kStridedFactor, dtypes[kQueries]})
      .Numbers("measures", measures)
      .Hints("dtypes", std::array{dtypes[kQueries], dtypes[kMask], dtypes[kScoreBias]})
      .Numbers("sizes", std::array{shape.queries, shape.cols, shape.keys, shape.width})
      .Numbers("tile", plan.tile)
      .Element("scale", kr_float(scale), type)
      .Element("fill", kr_float(fill), type)
      .Buffer("results", result)
      .Buffer("log_totals", log_totals)
      .Buffer("partial", partial)
      .Shared("shared", plan.shared_elements * size)
      .Run(shape.heads * CeilDiv(shape.queries, plan.tile[0]) * CeilDiv(shape.cols, plan.tile[1]) *
           slices);
  if (slices == 1) return;
  Launch(queue, "JoinAttentionSlices", {type}, /*work=*/0)
      .Buffer("partial", partial)
      .Hints("dtypes", std::array{dtypes[kQueries]})
      .Numbers("flags", flags)
      .Number("count", result->numel)
      .Number("cols", shape.cols)
      .Number("slices", slices)
      .Buffer("results", result)
      .Buffer("log_totals", log_totals)
      .RunThreads(result->numel);
}

}  // namespace

void AddAttention(const Operators& operators) {
  operators.Add("scaled_dot_product_attention", 11, kKernel<Attend>);
  operators.Add("attention_with_log_totals", 11, kKernel<Attend>);
}

}  // namespace keyrail::codegen
