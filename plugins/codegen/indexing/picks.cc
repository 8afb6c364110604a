#include "plugins/codegen/indexing/picks.h"

#include "libs/strided/common_shape.h"
#include "plugins/codegen/indexing/indexing.h"
#include "plugins/codegen/indexing/layouts.h"
#include "plugins/codegen/indexing/sorting.h"
#include "plugins/codegen/runtime/items.h"

namespace keyrail::codegen {
namespace {

using strided::BroadcastStride;
using strided::ByteStride;

// With no more points than this, each write looks at all the indices, and needs no other launch.
constexpr int64_t kFewPoints = 16;

// The offset of each point of arrays of indices that broadcast to one shape.
class PointOffsets {
 public:
  PointOffsets(const Queue& queue, Sizes shape)
      : queue_(queue),
        shape_(shape),
        offsets_(queue.Scratch(KR_DTYPE_INT64, Product(shape).raw())),
        failed_(queue.Scratch(KR_DTYPE_INT64, 1)) {}

  const Tensor& offsets() const { return offsets_; }
  // A bad index sets it to 1. Nothing else writes it.
  const Tensor& failed() const { return failed_; }

  void Add(const KrTensor* indices, const IndexRange& range, int64_t stride) {
    Nest<1> nest;
    for (int i = 0; i < shape_.size(); ++i) {
      nest.Push({shape_[i].raw(), {BroadcastStride(indices, i, shape_.size())}});
    }
    nest.Coalesce();
    RunItems(queue_,
             Launch(queue_, "ResolveIndices", {}, offsets_->numel)
                 .Buffer("offsets", offsets_)
                 .Buffer("indices", indices)
                 .Loops("loops", nest)
                 .DType("dtype", indices)
                 .Number("bound", range.bound)
                 .Number("wraps", range.wraps)
                 .Number("stride", stride)
                 .Number("adds", std::exchange(is_started_, true))
                 .Buffer("failed", failed_)
                 .Check("fault", range.ErrorFor(DTypeOf(indices))),
             offsets_->numel);
  }

  // Of points with one offset, leaves only the last.
  void SkipOverwritten() const {
    const int64_t count = offsets_->numel;
    const Tensor sorted = queue_.Scratch(KR_DTYPE_INT64, count);
    const Tensor order = queue_.Scratch(KR_DTYPE_INT64, count);
    SortAlong(queue_, offsets_.get(), 0, kAscendingOrder, sorted.get(), order.get());
    RunItems(queue_,
             Launch(queue_, "SkipOverwrittenPoints", {}, /*work=*/0)
                 .Buffer("offsets", offsets_)
                 .Buffer("sorted", sorted)
                 .Buffer("order", order),
             count - 1);
  }

 private:
  const Queue& queue_;
  Sizes shape_;
  Tensor offsets_;
  Tensor failed_;
  bool is_started_ = false;
};

enum class Transfer { kGather, kPut, kPutDistinct };

// Copies between the elements of `x` that the indices pick, from `axis` on, and `other`, which
// broadcasts to the shape of that selection.
void MovePicked(const Queue& queue, const KrTensor* x, int axis, std::span<const KrValue> indices,
                const KrTensor* other, Transfer transfer) {
  const SizeVector shape = strided::CommonShape(indices);
  const int64_t points = Product(shape).raw();
  if (points == 0) return;
  const bool puts = transfer != Transfer::kGather;
  const int end = axis + static_cast<int>(indices.size());
  const int rank = RankOf(x) - (end - axis) + shape.size();
  const KrTensor* first = indices[0].as.tensor;

  // The offsets are worked out beforehand, unless the kernel that moves can check the indices.
  std::optional<PointOffsets> resolved;
  if (indices.size() > 1 || x->numel == 0 ||
      (puts && (points > kFewPoints || !IsContiguous(first)))) {
    resolved.emplace(queue, shape);
    if (puts) Copy(queue, resolved->failed().get(), kr_int(0));
    for (int i = axis; i < end; ++i) {
      resolved->Add(indices[i - axis].as.tensor, IndexRange::OfAxis(x, i), ByteStride(x, i));
    }
  }
  if (x->numel == 0) return;

  Nest<3> nest;
  bool values_vary = false;
  int64_t later_points = points;
  for (int i = 0; i < rank; ++i) {
    const int64_t in_other = BroadcastStride(other, i, rank);
    const int within = i - axis;
    if (within < 0 || within >= shape.size()) {
      const int own = within < 0 ? i : end + within - shape.size();
      nest.Push({x->dl.shape[own], {ByteStride(x, own), in_other, 0}});
      continue;
    }
    later_points /= shape[within].raw();
    values_vary |= in_other != 0;
    const int64_t in_indices =
        resolved ? later_points * ItemSize(KR_DTYPE_INT64) : ByteStride(first, within);
    nest.Push({shape[within].raw(), {0, in_other, in_indices}});
  }
  nest.Coalesce();
  const int64_t work = nest.count();
  uint64_t misfit = Place(x).alignment_bits | Place(other).alignment_bits;
  for (int i = axis; i < end; ++i) misfit |= ByteStride(x, i);
  const int64_t size = WidenElements(nest, /*moved=*/2, x->itemsize, misfit);

  // The last of repeated points has to win. One thread of a CPU can simply write them in order.
  const bool order_matters = resolved && transfer == Transfer::kPut && values_vary;
  if (order_matters && !queue.dialect().is_serial()) resolved->SkipOverwritten();
  Launch launch(queue, "MovePicked", {int64_t{puts}}, work);
  launch.Buffer("x", x)
      .Buffer("other", other)
      .Buffer("indices", resolved ? resolved->offsets().get() : first)
      .Loops("loops", nest)
      .Hint("size", size)
      .Hint("is_row", nest.rank() == 0 || nest[nest.rank() - 1].strides[2] == 0)
      .DType("dtype", resolved ? nullptr : first)
      .Number("bound", x->dl.shape[axis])
      .Number("stride", ByteStride(x, axis))
      .Number("rivals", points)
      .Buffer("failed", resolved ? resolved->failed().get() : nullptr)
      .Check("fault", resolved ? nullptr : IndexRange::OfAxis(x, axis).ErrorFor(DTypeOf(first)));
  if (order_matters && queue.dialect().is_serial()) {
    return launch.Number("count", nest.count()).Number("share", nest.count()).Run(1);
  }
  RunItems(queue, launch, nest.count());
}

Tensor BroadcastCopy(const Queue& queue, const KrTensor* x, Sizes shape) {
  Tensor copy = NewTensor(x->device, MakeLayout(DTypeOf(x), shape));
  if (copy->numel > 0) Copy(queue, copy.get(), Borrow(x));
  return copy;
}

// With more axes than a kernel takes, it works on contiguous copies, whose axes merge into three.
void MovePickedOfAnyRank(const Queue& queue, const KrTensor* x, int axis,
                         std::span<const KrValue> indices, const KrTensor* other,
                         Transfer transfer) {
  const SizeVector points = strided::CommonShape(indices);
  SizeVector shape(ShapeOf(x).first(axis));
  shape.Append(points);
  shape.Append(ShapeOf(x).last(RankOf(x) - axis - static_cast<int>(indices.size())));
  if (shape.size() <= kMaxRank) return MovePicked(queue, x, axis, indices, other, transfer);
  std::vector<Tensor> copies;
  absl::InlinedVector<KrValue, 4> dense_indices;
  for (const KrValue& each : indices) {
    dense_indices.push_back(
        Borrow(copies.emplace_back(BroadcastCopy(queue, each.as.tensor, points))));
  }
  const Tensor dense = DenseAs(queue, Borrow(x), DTypeOf(x));
  const Tensor values = transfer == Transfer::kPut ? BroadcastCopy(queue, other, shape) : Tensor();
  MovePicked(queue, dense.get(), axis, dense_indices, values ? values.get() : other, transfer);
  if (values && dense.get() != x && x->numel > 0) Copy(queue, x, Borrow(dense));
}

void Gather(KrCall& call, const KrValue* args, KrValue* results) {
  const KrTensor* x = args[0].as.tensor;
  MovePickedOfAnyRank(Queue(call), x, AxisOf(args[2], x),
                      args[1].tag == KR_TENSOR ? std::span(&args[1], 1) : ItemsOf(args[1]),
                      results[0].as.tensor, Transfer::kGather);
}

void IndexPut(KrCall& call, const KrValue* args, KrValue* /*results*/) {
  const KrTensor* x = args[0].as.tensor;
  MovePickedOfAnyRank(Queue(call), x, AxisOf(args[3], x), ItemsOf(args[1]), args[2].as.tensor,
                      Transfer::kPut);
}

}  // namespace

IndexRange IndexRange::OfAxis(const KrTensor* x, int axis) {
  const int64_t size = x->dl.shape[axis];
  return {size, true, "index",
          [=] { return Concat("is out of range for axis ", axis, " of size ", size); }};
}

Describe IndexRange::ErrorFor(KrDType dtype) const {
  return [dtype, subject = subject, complaint = complaint](int64_t index) -> Failure {
    const std::string number =
        dtype == KR_DTYPE_UINT64 ? Concat(static_cast<uint64_t>(index)) : Concat(index);
    return {KR_ERROR_INDEX, Concat(subject, " ", number, " ", complaint())};
  };
}

Tensor CheckedIndices(const Queue& queue, const KrTensor* indices, const IndexRange& range) {
  PointOffsets points(queue, ShapeOf(indices));
  if (indices->numel > 0) points.Add(WithFewAxes(queue, indices).get(), range, /*stride=*/1);
  return points.offsets();
}

void PutDistinct(const Queue& queue, const KrTensor* x, const KrTensor* indices,
                 const KrTensor* values) {
  const KrValue list[] = {Borrow(indices)};
  MovePicked(queue, x, 0, list, values, Transfer::kPutDistinct);
}

void AddPicks(const Operators& operators) {
  operators.Add("gather", 3, kKernel<Gather>, KR_KERNEL_RAW_OPERANDS, nullptr,
                /*takes_float8=*/true);
  operators.Add("index", 3, kKernel<Gather>, 0, nullptr, /*takes_float8=*/true);
  operators.Add("index_put_", 4, kKernel<IndexPut>, 0, nullptr, /*takes_float8=*/true);
}

}  // namespace keyrail::codegen
