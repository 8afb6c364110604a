#include "plugins/functional/piece.h"

#include <algorithm>
#include <array>
#include <ranges>

#include "plugins/functional/route.h"

namespace keyrail::functional {

constinit const ViewOps kAliasingViews = {true,
                                          Op("slice"),
                                          Op("transpose"),
                                          Op("view"),
                                          Op("view_dtype"),
                                          Op("broadcast_to"),
                                          Op("as_strided")};
constinit const ViewOps kCopyingViews = {false,
                                         Op("slice.pure"),
                                         Op("transpose.pure"),
                                         Op("view.pure"),
                                         Op("view_dtype.pure"),
                                         Op("broadcast_to.pure"),
                                         Op("as_strided.pure")};

namespace {

constinit const Op kCast("cast");
constinit const Op kEmpty("empty");
constinit const Op kSliceScatter("slice_scatter");
constinit const Op kStridedGather("strided_gather");
constinit const Op kStridedScatter("strided_scatter");
constinit const Op kZeros("zeros");

// An Index[] argument, which borrows from this.
class IndexList {
 public:
  explicit IndexList(const Index& index) : bounds_(index.size()) {
    for (const Cut& cut : index) {
      Bounds& bounds = bounds_[items_.size()];
      bounds.fill(kr_none());
      if (cut.kind == Cut::kRange) {
        const Size last = cut.start + (cut.count - 1) * cut.step;
        const bool forwards = Guard(cut.step > 0);
        bounds[0] = cut.start.AsValue();
        if (forwards || Guard(last > 0)) bounds[1] = (last + (forwards ? 1 : -1)).AsValue();
        if (Guard(cut.step != 1)) bounds[2] = cut.step.AsValue();
      }
      items_.push_back(cut.kind == Cut::kPick      ? cut.start.AsValue()
                       : cut.kind == Cut::kNewAxis ? kr_none()
                                                   : kr_slice(bounds.data()));
    }
  }
  IndexList(const IndexList&) = delete;
  IndexList& operator=(const IndexList&) = delete;
  operator KrValue() const { return ListValue(items_); }

 private:
  using Bounds = std::array<KrValue, 3>;
  Vector<Bounds> bounds_;
  Vector<KrValue> items_;
};

// For the views that only some layouts allow: gives the value, or a copy if it has another layout.
Tensor FitFor(const Op& view, const Tensor& value, const KrValue& argument) {
  const KrValue args[] = {Borrow(value), argument};
  Results results(1);
  KrError* refusal = api->infer(view.get(), args, nullptr, results.data());
  api->error_free(refusal);
  return refusal == nullptr ? value : kCopy(value);
}

Tensor Reshape(Tensor value, Sizes shape, const ViewOps& ops) {
  const SizeList sizes(shape);
  if (!IsContiguous(value.get())) value = FitFor(kAliasingViews.view, value, sizes);
  return ops.view(value, sizes);
}

Tensor Slice(const Tensor& value, const Index& index, const ViewOps& ops) {
  return index.empty() ? value : ops.slice(value, IndexList(index));
}

Tensor Rearrange(Tensor value, Rearrangement::Kind kind, const Vector<Size>& argument,
                 const ViewOps& ops) {
  const Sizes sizes(reinterpret_cast<const KrSize*>(argument.data()),
                    static_cast<int>(argument.size()));
  if (kind == Rearrangement::kReshape) return Reshape(std::move(value), sizes, ops);
  return ops.transpose(value, SizeList(sizes));
}

Tensor Rearrange(Tensor value, const Rearrangements& steps, const ViewOps& ops) {
  for (const Rearrangement& step : steps) {
    value = Rearrange(std::move(value), step.kind, step.forwards, ops);
  }
  return value;
}

Tensor Regroup(const Tensor& value, const Route& route, const ViewOps& ops) {
  return Rearrange(Slice(value, route.unreverse, ops), route.before, ops);
}

// The same bytes in a dtype that is no wider. With aliasing views it never copies.
Piece Narrow(const Piece& piece, KrDType dtype, const ViewOps& ops) {
  const bool lengthen = EndsDense(piece.frame) && EndsDense(Region::Of(piece.value.get()));
  Tensor value = piece.value;
  if (!lengthen && ItemSize(dtype) < piece.frame.itemsize()) {
    value = ops.slice(value, ListValue({{kr_ellipsis(), kr_none()}}));
  }
  return {Narrowed(piece.frame, dtype, lengthen), ops.view_dtype(value, kr_dtype(dtype))};
}

Tensor ExtractOtherDType(const Piece& piece, const Region& region, const ViewOps& ops) {
  if (region.itemsize() < piece.frame.itemsize()) {
    return Extract(Narrow(piece, region.dtype, ops), region, ops);
  }
  const Region parts = Narrowed(region, piece.frame.dtype, EndsDense(region));
  Tensor value = Extract(piece, parts, ops);
  if (!value) return nullptr;
  const KrValue dtype = kr_dtype(region.dtype);
  value = ops.view_dtype(FitFor(kAliasingViews.view_dtype, value, dtype), dtype);
  return parts.rank() == region.rank() ? value : Reshape(std::move(value), region.shape(), ops);
}

Tensor ExtractBroadcast(const Piece& piece, const Region& region, const ViewOps& ops) {
  Region distinct{region.dtype, region.address, {}};
  for (int i = 0; i < region.rank(); ++i) {
    const Axis& axis = region.axes[i];
    const bool repeats = Guard(axis.stride == 0);
    const bool is_added = distinct.rank() == 0 && region.rank() - i > piece.frame.rank();
    if (!repeats || !is_added) distinct.axes.push_back(repeats ? Axis{1, 0} : axis);
  }
  const Tensor value = Extract(piece, distinct, ops);
  return value ? ops.broadcast_to(value, SizeList(region.shape())) : nullptr;
}

Tensor Empty(const Region& region, const KrDevice* device) {
  return kEmpty(SizeList(region.shape()), kr_dtype(region.dtype), device);
}

// What `copy_` of the operand leaves in the region.
Tensor Converted(const KrValue& operand, const Region& region, const KrDevice* device) {
  if (Matches(operand, region, device)) return Tensor::Share(operand.as.tensor);
  return kSliceScatter(Empty(region, device), operand, ListValue({}));
}

// The operand of a write to `region`, as the operand of one to where the steps began.
Value RearrangeBack(const KrValue& operand, const Region& region, const Rearrangements& steps,
                    const ViewOps& ops) {
  Tensor value = Tensor::Share(TensorOf(operand));
  if (steps.empty() || !value || Guard(Size(value->numel) == 1)) return Value::Copy(operand);
  const SizeVector shape = region.shape();
  if (RankOf(value.get()) > region.rank()) {
    value = Reshape(value, ShapeOf(value.get()).last(region.rank()), ops);
  }
  if (!Guard(Equal(ShapeOf(value.get()), shape))) value = ops.broadcast_to(value, SizeList(shape));
  for (const Rearrangement& step : std::views::reverse(steps)) {
    value = Rearrange(std::move(value), step.kind, step.backwards, ops);
  }
  return value;
}

bool InsertOtherDType(Piece& piece, const Region& region, const KrValue& operand, bool spare,
                      const ViewOps& ops) {
  if (!Holds(piece.frame, region)) return false;
  if (region.itemsize() > piece.frame.itemsize()) {
    const Piece whole{region, Converted(operand, region, piece.value->device)};
    const Piece parts = Narrow(whole, piece.frame.dtype, ops);
    return Insert(piece, parts.frame, Borrow(parts.value), spare, ops);
  }
  Piece narrow = Narrow(piece, region.dtype, ops);
  if (!Insert(narrow, region, operand, spare, ops)) return false;
  piece = std::move(narrow);
  return true;
}

// The value that the operand gives a region all by itself, if that takes no scatter.
Tensor Replacement(const KrValue& operand, bool spare, const Region& region,
                   const KrDevice* device) {
  KrTensor* tensor = TensorOf(operand);
  if (tensor == nullptr || tensor->device != device) return nullptr;
  if (!Guard(Equal(ShapeOf(tensor), region.shape()))) return nullptr;
  if (DTypeOf(tensor) != region.dtype) return kCast(tensor, kr_dtype(region.dtype));
  return spare ? Tensor::Share(tensor) : kCopy(tensor);
}

}  // namespace

Piece Blank(KrDType dtype, Span span, const KrDevice* device) {
  const Region frame = Region::Flat(dtype, span);
  return {frame, kZeros(SizeList(frame.shape()), kr_dtype(dtype), device)};
}

Tensor Extract(const Piece& piece, const Region& region, const ViewOps& ops, int max_views) {
  if (Same(piece.frame, region)) return piece.value;
  if (Guard(region.numel() == 0)) return Empty(region, piece.value->device);
  if (Guard(piece.frame.numel() == 0)) return nullptr;
  if (region.dtype != piece.frame.dtype) {
    return Holds(piece.frame, region) ? ExtractOtherDType(piece, region, ops) : nullptr;
  }
  if (std::ranges::any_of(region.axes, &Axis::is_broadcast)) {
    return ExtractBroadcast(piece, region, ops);
  }

  const std::optional<Route> route = FindRoute(piece.frame, region, max_views);
  if (!route) return nullptr;
  if (!route->packed) {
    return Rearrange(Slice(Regroup(piece.value, *route, ops), route->index, ops), route->after,
                     ops);
  }
  if (ops.alias && HasStrides(piece.value.get(), piece.frame)) {
    Region moved = region;
    moved.address += Region::Of(piece.value.get()).address - piece.frame.address;
    return AsStrided(piece.value, moved, ops);
  }
  const Region& packed = *route->packed;
  return kStridedGather(Regroup(piece.value, *route, ops), SizeList(packed.shape()),
                        SizeList(packed.strides()), packed.address / packed.itemsize());
}

bool Insert(Piece& piece, const Region& region, const KrValue& operand, bool spare,
            const ViewOps& ops) {
  const bool covers =
      Guard(region.numel() * region.itemsize() == piece.frame.numel() * piece.frame.itemsize()) &&
      (Same(piece.frame, region) || Holds(piece.frame, region));
  if (covers) {
    if (Tensor value = Replacement(operand, spare, region, piece.value->device)) {
      piece = {region, std::move(value)};
      return true;
    }
  }
  if (region.dtype != piece.frame.dtype) {
    return InsertOtherDType(piece, region, operand, spare, ops);
  }

  std::optional<Route> route = FindRoute(piece.frame, region, INT_MAX);
  if (!route) return false;
  const Tensor base = Regroup(piece.value, *route, ops);
  if (const std::optional<Region>& packed = route->packed) {
    piece.value = kStridedScatter(base, operand, SizeList(packed->shape()),
                                  SizeList(packed->strides()), packed->address / region.itemsize());
  } else {
    piece.value = kSliceScatter(base, RearrangeBack(operand, region, route->after, ops),
                                IndexList(route->index));
  }
  if (route->regrouped) piece.frame = *std::move(route->regrouped);
  return true;
}

void Overlay(Piece& piece, const Piece& part, const ViewOps& ops) {
  if (!Insert(piece, part.frame, Borrow(part.value), /*spare=*/false, ops)) {
    Fail(KR_ERROR_RUNTIME, "cannot place a tensor of shape ", Sizes(part.frame.shape()),
         " in the memory that it overlaps");
  }
}

Tensor AsDType(Tensor tensor, KrDType dtype) {
  if (DTypeOf(tensor.get()) == dtype) return tensor;
  const Tensor nothing =
      kAliasingViews.as_strided(tensor, Borrow({kr_int(0)}), Borrow({kr_int(1)}), 0);
  return kAliasingViews.view_dtype(nothing, kr_dtype(dtype));
}

Tensor AsStrided(const Tensor& tensor, const Region& region, const ViewOps& ops) {
  if (!ops.alias && DTypeOf(tensor.get()) != region.dtype) {
    Fail(KR_ERROR_NOT_IMPLEMENTED, "cannot remove views that reach the end of a storage of ",
         Size(tensor->storage->nbytes), " bytes from a tensor of dtype ",
         DTypeName(DTypeOf(tensor.get())));
  }
  const Size offset = region.address - static_cast<KrSize>(tensor->storage->address);
  return ops.as_strided(AsDType(tensor, region.dtype), SizeList(region.shape()),
                        SizeList(region.strides()), offset / region.itemsize());
}

bool Matches(const KrValue& operand, const Region& region, const KrDevice* device) {
  const KrTensor* tensor = TensorOf(operand);
  return tensor != nullptr && tensor->device == device && DTypeOf(tensor) == region.dtype &&
         Guard(Equal(ShapeOf(tensor), region.shape()));
}

bool HasStrides(const KrTensor* tensor, const Region& region) {
  Region actual = Region::Of(tensor);
  actual.address = region.address;
  return Same(actual, region);
}

}  // namespace keyrail::functional
