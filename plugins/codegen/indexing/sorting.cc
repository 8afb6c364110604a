#include "plugins/codegen/indexing/sorting.h"

#include <bit>

#include "keyrail/sdk/call.h"
#include "plugins/codegen/indexing/indexing.h"
#include "plugins/codegen/indexing/layouts.h"
#include "plugins/codegen/indexing/picks.h"
#include "plugins/codegen/runtime/items.h"

namespace keyrail::codegen {
namespace {

// The steps of kernels/sorting.h, for the lines of one tensor.
class Sorter {
 public:
  Sorter(const Queue& queue, const KrTensor* x, int axis, SortOrder order)
      : queue_(queue),
        x_(x),
        axis_(axis),
        order_(order),
        length_(x->dl.shape[axis]),
        lines_(x->numel / length_),
        key_{x->itemsize <= 4 && length_ <= INT32_MAX ? KR_DTYPE_UINT32 : KR_DTYPE_UINT64},
        entry_bytes_(2 * ItemSize(key_.dtype)) {}

  // Afterwards at least the first `wanted` entries of each line are in order.
  void Sort(int64_t wanted) {
    while (true) {
      const int64_t tile = TileLength();
      const bool is_last = tile >= length_;
      const bool selects = wanted * kLeastThinning <= tile;
      SortTiles(tile, selects ? wanted : tile);
      if (is_last) return;
      if (selects) continue;
      for (int64_t run = tile; run < length_; run *= 2) Merge(run);
      return;
    }
  }

  void Write(const KrTensor* values, const KrTensor* indices) const {
    const KrTensor* out = values != nullptr ? values : indices;
    Nest<2> nest;
    int64_t later_lines = lines_;
    for (int i = 0; i < RankOf(out); ++i) {
      if (i == axis_) {
        nest.Push({out->dl.shape[i], {0, 1}});
      } else {
        later_lines /= out->dl.shape[i];
        nest.Push({out->dl.shape[i], {strided::ByteStride(x_, i), later_lines * length_}});
      }
    }
    nest.Coalesce();
    RunItems(queue_,
             Launch(queue_, "WriteSorted", {key_}, out->numel)
                 .Buffer("entries", entries_)
                 .Buffer("x", x_)
                 .Loops("loops", nest)
                 .Number("step", strided::ByteStride(x_, axis_))
                 .DType("dtype", x_)
                 .Hint("order", order_)
                 .Hint("has_values", values != nullptr)
                 .Buffer("values", values)
                 .Hint("has_indices", indices != nullptr)
                 .Buffer("indices", indices),
             out->numel);
  }

 private:
  static constexpr int kSharedBytes = 16 << 10;
  // Keeping only the wanted entries of each tile pays if it leaves at most one in so many.
  static constexpr int64_t kLeastThinning = 8;
  // A shorter line is not worth sharing between a CPU's threads.
  static constexpr int64_t kLeastSerialTile = 1 << 16;

  bool is_serial() const { return queue_.dialect().is_serial(); }
  int64_t most_slots() const { return kSharedBytes / entry_bytes_; }
  Tensor NewEntries() const {
    return queue_.Scratch(KR_DTYPE_UINT64, lines_ * length_ * entry_bytes_ / 8);
  }

  int64_t TileLength() const {
    if (is_serial()) {
      const int64_t threads = CeilDiv(queue_.dialect().units, lines_);
      return CeilDiv(length_, std::clamp<int64_t>(length_ / kLeastSerialTile, 1, threads));
    }
    return std::clamp(static_cast<int64_t>(std::bit_ceil<uint64_t>(length_)), int64_t{2},
                      most_slots());
  }

  // Reads the tensor the first time, and after that the entries that were kept.
  void SortTiles(int64_t tile, int64_t keep) {
    const Tensor earlier = std::move(entries_);
    const int64_t length = length_;
    const int64_t tiles = CeilDiv(length, tile);
    length_ = (tiles - 1) * keep + std::min(keep, length - (tiles - 1) * tile);
    entries_ = NewEntries();
    Nest<1> lines;
    for (int i = 0; i < RankOf(x_) && !earlier; ++i) {
      if (i != axis_) lines.Push({x_->dl.shape[i], {strided::ByteStride(x_, i)}});
    }
    lines.Coalesce();
    const int64_t step = earlier ? entry_bytes_ : strided::ByteStride(x_, axis_);
    Launch launch(queue_, is_serial() ? "SortTilesAlone" : "SortTilesTogether", {key_},
                  lines_ * length);
    launch.Buffer("x", earlier ? earlier.get() : x_)
        .Loops("lines", lines)
        .Number("step", step)
        .DType("dtype", earlier ? nullptr : x_)
        .Hint("order", order_)
        .Number("length", length)
        .Number("tile", tile)
        .Number("keep", keep)
        .Number("kept", length_)
        .Buffer("out", entries_);
    if (is_serial()) {
      spare_ = NewEntries();
      launch.Hint("is_dense", !earlier && step == x_->itemsize)
          .Hint("selects", keep < tile)
          .Buffer("spare", spare_);
      return RunItems(queue_, launch, lines_ * tiles, /*cost=*/4 * tile);
    }
    const int64_t slots = std::max<int64_t>(tile, 2 * queue_.dialect().threads);
    launch.Number("count", lines_ * tiles)
        .Number("slots", slots)
        .Shared("shared", kSharedBytes)
        .Run(CeilDiv(lines_ * tiles, slots / tile));
  }

  void Merge(int64_t run) {
    if (!spare_) spare_ = NewEntries();
    const int64_t chunk = is_serial() ? kLeastSerialTile : most_slots();
    Launch(queue_, "MergeSortedRuns", {key_}, /*work=*/0)
        .Buffer("from", entries_)
        .Buffer("to", spare_)
        .Number("length", length_)
        .Number("run", run)
        .Number("chunk", chunk)
        .Shared("shared", is_serial() ? 0 : kSharedBytes)
        .Run(lines_ * CeilDiv(length_, 2 * run) * CeilDiv(2 * run, chunk));
    std::swap(entries_, spare_);
  }

  const Queue& queue_;
  const KrTensor* x_;
  int axis_;
  SortOrder order_;
  int64_t length_;  // Of a line of entries.
  int64_t lines_;
  Type key_;
  int64_t entry_bytes_;
  Tensor entries_;
  Tensor spare_;
};

template <bool kGivesIndices>
void Sort(KrCall& call, const KrValue* args, KrValue* results) {
  const KrTensor* x = args[0].as.tensor;
  const KrTensor* out = results[0].as.tensor;
  SortAlong(Queue(call), x, AxisOf(args[1], x),
            args[2].as.i != 0 ? kDescendingOrder : kAscendingOrder, kGivesIndices ? nullptr : out,
            kGivesIndices ? out : nullptr);
}

void TopK(KrCall& call, const KrValue* args, KrValue* results) {
  const KrTensor* x = args[0].as.tensor;
  SortAlong(Queue(call), x, AxisOf(args[2], x),
            args[3].as.i != 0 ? kLargestFirstOrder : kAscendingOrder, results[0].as.tensor,
            results[1].as.tensor);
}

void SearchSorted(KrCall& call, const KrValue* args, KrValue* results) {
  const Queue queue(call);
  Tensor sorted = Tensor::Share(args[0].as.tensor);
  if (const KrTensor* sorter = TensorOf(args[3])) {
    const int64_t size = sorter->numel;
    const IndexRange range = {size, false, "the sorter's index",
                              [=] { return Concat("is out of range for size ", size); }};
    sorted = "gather"_op(sorted, CheckedIndices(queue, sorter, range), 0);
  }
  Search(queue, sorted.get(), args[1].as.tensor,
         StringOf(args[2]) == "right" ? kPlaceAfterEquals : kPlaceBeforeEquals,
         results[0].as.tensor);
}

}  // namespace

void SortAlong(const Queue& queue, const KrTensor* x, int axis, SortOrder order,
               const KrTensor* values, const KrTensor* indices) {
  const KrTensor* out = values != nullptr ? values : indices;
  if (out->numel == 0) return;
  const Tensor source = WithFewAxes(queue, x);
  Sorter sorter(queue, source.get(), axis, order);
  sorter.Sort(out->dl.shape[axis]);
  sorter.Write(values, indices);
}

void Search(const Queue& queue, const KrTensor* sorted, const KrTensor* sought,
            SearchQuestion question, const KrTensor* out, bool is_mixed) {
  const int64_t probes = std::bit_width<uint64_t>(sorted->numel);
  RunItems(queue,
           Launch(queue, "SearchSortedKeys", {Type{KR_DTYPE_UINT64}}, out->numel)
               .Buffer("sorted", sorted)
               .Number("length", sorted->numel)
               .Buffer("sought", sought)
               .Hint("counts_up", sought == nullptr)
               .DType("dtype", sorted)
               .Hint("question", question)
               .Number("is_mixed", is_mixed)
               .Buffer("out", out),
           out->numel, probes);
}

void AddSorting(const Operators& operators) {
  operators.Add("sort", 4, kKernel<Sort<false>>);
  operators.Add("argsort", 4, kKernel<Sort<true>>);
  operators.Add("topk", 4, kKernel<TopK>);
  operators.Add("searchsorted", 4, kKernel<SearchSorted>, KR_KERNEL_CONTIGUOUS);
}

}  // namespace keyrail::codegen
