// embedding_bag, and scatter_add, whose bags are the positions at which each index occurs.
#include "plugins/codegen/indexing/indexing.h"
#include "plugins/codegen/indexing/layouts.h"
#include "plugins/codegen/indexing/picks.h"
#include "plugins/codegen/indexing/sorting.h"
#include "plugins/codegen/runtime/items.h"

namespace keyrail::codegen {
namespace {

// What kernels/bags.h folds. Steps are in bytes.
struct Bags {
  const KrTensor* tables;
  int64_t table_count = 1;
  int64_t table_step = 0;
  int64_t rows;
  int64_t row_step;
  int64_t columns;
  int64_t column_step;
  const KrTensor* picks;              // Contiguous, as are the next two.
  const KrTensor* factors = nullptr;  // One for each pick.
  const KrTensor* starts;             // If it is null, the bags are equally long.
  int64_t count;
  int64_t padding = -1;
  BagMode mode = kSumOfBag;
  Describe bad_pick;
};

void FoldBags(const Queue& queue, const Bags& bags, const KrTensor* out) {
  const int64_t picks = bags.picks->numel;
  const int64_t longest = bags.starts != nullptr ? picks : picks / bags.count;
  // A level is worth its launch only if a bag can hold several of its blocks.
  int levels = 0;
  int64_t blocks = 0;
  while (longest >> (kBagLevelBits * (levels + 1)) >= 4) {
    blocks += picks >> (kBagLevelBits * ++levels);
  }
  const Type type = ComputeType(DTypeOf(out));
  const Tensor totals = queue.Scratch(type.dtype, bags.table_count * blocks * bags.columns);
  const Tensor counts = queue.Scratch(KR_DTYPE_INT64, blocks);
  const int64_t width = queue.dialect().is_serial() ? kSerialBagColumns : kParallelBagColumns;
  const int64_t work = std::max(out->numel, bags.table_count * picks * bags.columns);
  for (int done = 0; done <= levels; ++done) {
    const int64_t targets = done == levels ? bags.count : picks >> (kBagLevelBits * (done + 1));
    const int64_t items = bags.table_count * targets * CeilDiv(bags.columns, width);
    RunItems(queue,
             Launch(queue, "FoldBags", {type}, work)
                 .Buffer("tables", bags.tables)
                 .DType("dtype", out)
                 .Number("table_step", bags.table_step)
                 .Number("rows", bags.rows)
                 .Number("row_step", bags.row_step)
                 .Number("columns", bags.columns)
                 .Number("column_step", bags.column_step)
                 .Hint("is_dense", bags.column_step == out->itemsize)
                 .Buffer("picks", bags.picks)
                 .DType("pick_dtype", bags.picks)
                 .Number("pick_count", picks)
                 .Buffer("factors", bags.factors)
                 .Hint("has_factors", bags.factors != nullptr)
                 .Number("padding", bags.padding)
                 .Buffer("starts", bags.starts)
                 .Number("start_count", bags.starts != nullptr ? bags.starts->numel : 0)
                 .Number("bags", bags.count)
                 .Number("bag_length", longest)
                 .Hint("mode", bags.mode)
                 .Number("levels", done)
                 .Number("is_final", done == levels)
                 .Number("targets", targets)
                 .Number("blocks", blocks)
                 .Buffer("block_totals", totals)
                 .Buffer("block_counts", counts)
                 .Buffer("out", out)
                 .Check("fault", bags.bad_pick),
             items, work / items);
  }
}

IndexRange FromZeroUpTo(int64_t limit, const char* subject) {
  return {limit, false, subject, [=] { return Concat("is outside the range [0, ", limit, ")"); }};
}

Tensor CheckedOffsets(const Queue& queue, const KrTensor* given, int64_t picks) {
  const uint64_t limit = picks + 1;
  Tensor offsets = CheckedIndices(queue, given, FromZeroUpTo(picks + 1, "offset"));
  const auto describe = [=](uint64_t both) -> Failure {
    return {KR_ERROR_VALUE, Concat("offsets must start at 0 and never fall, but offset ",
                                   both / limit, " is ", both % limit)};
  };
  RunItems(queue,
           Launch(queue, "CheckBagOffsets", {}, /*work=*/0)
               .Buffer("offsets", offsets)
               .Number("limit", picks + 1)
               .Check("fault", describe),
           offsets->numel);
  return offsets;
}

void EmbeddingBag(KrCall& call, const KrValue* args, KrValue* results) {
  const Queue queue(call);
  const KrTensor* input = args[0].as.tensor;
  const KrTensor* table = args[1].as.tensor;
  const KrTensor* out = results[0].as.tensor;
  const int64_t rows = table->dl.shape[0];
  const IndexRange range = FromZeroUpTo(rows, "index");
  const Tensor starts =
      args[2].tag != KR_NONE ? CheckedOffsets(queue, args[2].as.tensor, input->numel) : Tensor();
  if (out->numel == 0) {
    CheckedIndices(queue, input, range);
    return;
  }
  const Tensor picks = DenseAs(queue, args[0], DTypeOf(input));
  const Tensor factors = args[4].tag != KR_NONE ? DenseAs(queue, args[4], DTypeOf(out)) : Tensor();
  const std::string_view mode = StringOf(args[3]);
  FoldBags(queue,
           {.tables = table,
            .rows = rows,
            .row_step = strided::ByteStride(table, 0),
            .columns = table->dl.shape[1],
            .column_step = strided::ByteStride(table, 1),
            .picks = picks.get(),
            .factors = factors.get(),
            .starts = starts.get(),
            .count = out->dl.shape[0],
            .padding = args[6].tag == KR_NONE ? -1 : (args[6].as.i + rows) % rows,
            .mode = mode == "max" ? kMaxOfBag : (mode == "mean" ? kMeanOfBag : kSumOfBag),
            .bad_pick = range.ErrorFor(DTypeOf(input))},
           out);
}

void ScatterAdd(KrCall& call, const KrValue* args, KrValue* results) {
  const Queue queue(call);
  const KrTensor* out = results[0].as.tensor;
  const int axis = AxisOf(args[2], out);
  const int64_t size = out->dl.shape[axis];
  Tensor indices = CheckedIndices(queue, args[1].as.tensor, IndexRange::OfAxis(out, axis));
  if (out->numel == 0) return;
  const int64_t count = indices->numel;
  if (count == 0) return Copy(queue, out, kr_int(0));
  // Their low halves sort faster.
  if (size <= INT32_MAX) {
    indices = NewView(indices.get(), MakeLayout(KR_DTYPE_INT32, SizeVector{count}, SizeVector{2}));
  }
  const Tensor sorted = queue.Scratch(DTypeOf(indices.get()), count);
  const Tensor order = queue.Scratch(KR_DTYPE_INT64, count);
  const Tensor starts = queue.Scratch(KR_DTYPE_INT64, size);
  SortAlong(queue, indices.get(), 0, kAscendingOrder, sorted.get(), order.get());
  Search(queue, sorted.get(), nullptr, kPlaceBeforeEquals, starts.get());
  const int64_t columns = Product(ShapeOf(out).last(RankOf(out) - 1 - axis)).raw();
  FoldBags(queue,
           {.tables = args[0].as.tensor,
            .table_count = out->numel / (size * columns),
            .table_step = count * columns * out->itemsize,
            .rows = count,
            .row_step = columns * out->itemsize,
            .columns = columns,
            .column_step = out->itemsize,
            .picks = order.get(),
            .starts = starts.get(),
            .count = size},
           out);
}

}  // namespace

void AddBags(const Operators& operators) {
  operators.Add("embedding_bag", 7, kKernel<EmbeddingBag>);
  operators.Add("scatter_add", 4, kKernel<ScatterAdd>, KR_KERNEL_CONTIGUOUS);
}

}  // namespace keyrail::codegen
