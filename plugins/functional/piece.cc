#include "plugins/functional/piece.h"

#include <algorithm>
#include <ranges>

namespace keyrail::functional {
namespace {

Tensor Slice(const Tensor& value, const Index& index, const ViewOps& ops) {
  return index.empty() ? value : ops.slice(value, IndexList(index));
}

Tensor Rearrange(Tensor value, Rearrangement::Kind kind, const Vector<int64_t>& argument,
                 const ViewOps& ops) {
  const Sizes sizes(argument.data(), static_cast<int>(argument.size()));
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
  value = Retype(value, region.dtype, ops);
  return parts.rank() == region.rank() ? value : Reshape(std::move(value), region.shape(), ops);
}

Tensor ExtractBroadcast(const Piece& piece, const Region& region, const ViewOps& ops) {
  Region distinct{region.dtype, region.address, {}};
  for (int i = 0; i < region.rank(); ++i) {
    const Axis& axis = region.axes[i];
    const bool repeats = axis.stride == 0;
    const bool is_added = distinct.rank() == 0 && region.rank() - i > piece.frame.rank();
    if (!repeats || !is_added) distinct.axes.push_back(repeats ? Axis{1, 0} : axis);
  }
  const Tensor value = Extract(piece, distinct, ops);
  return value ? ops.broadcast_to(value, SizeList(region.shape())) : nullptr;
}

// The operand of a write to `region`, as the operand of one to where the steps began.
Value RearrangeBack(const KrValue& operand, const Region& region, const Rearrangements& steps,
                    const ViewOps& ops) {
  if (steps.empty() || IsUniform(operand)) return Value::Copy(operand);
  Tensor value = Stretched(operand.as.tensor, region.shape(), ops);
  for (const Rearrangement& step : std::views::reverse(steps)) {
    value = Rearrange(std::move(value), step.kind, step.backwards, ops);
  }
  return value;
}

bool InsertOtherDType(Piece& piece, const Region& region, const KrValue& operand, bool spare,
                      const ViewOps& ops) {
  if (!Holds(piece.frame, region)) return false;
  if (region.itemsize() > piece.frame.itemsize()) {
    const Piece whole{region,
                      Converted(operand, region.dtype, region.shape(), piece.value->device)};
    const Piece parts = Narrow(whole, piece.frame.dtype, ops);
    return Insert(piece, parts.frame, Borrow(parts.value), spare, ops);
  }
  Piece narrow = Narrow(piece, region.dtype, ops);
  if (!Insert(narrow, region, operand, spare, ops)) return false;
  piece = std::move(narrow);
  return true;
}

}  // namespace

Piece Blank(KrDType dtype, Span span, const KrDevice* device) {
  const Region frame = Region::Flat(dtype, span);
  return {frame, Zeros(dtype, frame.shape(), device)};
}

Tensor Extract(const Piece& piece, const Region& region, const ViewOps& ops, int max_views) {
  if (Same(piece.frame, region)) return piece.value;
  if (region.numel() == 0) return Empty(region.dtype, region.shape(), piece.value->device);
  if (piece.frame.numel() == 0) return nullptr;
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
  if (ops.alias && HasStrides(piece.value.get(), Layout(piece.frame))) {
    const int64_t shift = Region::Of(piece.value.get()).address - piece.frame.address;
    return AsStrided(piece.value, Shifted(region, shift), ops);
  }
  const Region& packed = *route->packed;
  return "strided_gather"_op(Regroup(piece.value, *route, ops), SizeList(packed.shape()),
                             SizeList(packed.strides()), packed.address / packed.itemsize());
}

bool Insert(Piece& piece, const Region& region, const KrValue& operand, bool spare,
            const ViewOps& ops) {
  const int64_t bytes = piece.frame.numel() * piece.frame.itemsize();
  if (bytes == 0) return false;
  const bool covers = region.numel() * region.itemsize() == bytes &&
                      (Same(piece.frame, region) || Holds(piece.frame, region));
  if (covers) {
    const KrDevice* device = piece.value->device;
    if (Tensor value = Replacement(operand, spare, region.dtype, region.shape(), device)) {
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
    piece.value =
        "strided_scatter"_op(base, operand, SizeList(packed->shape()), SizeList(packed->strides()),
                             packed->address / region.itemsize());
  } else {
    piece.value = "slice_scatter"_op(base, RearrangeBack(operand, region, route->after, ops),
                                     IndexList(route->index));
  }
  if (route->regrouped) piece.frame = *std::move(route->regrouped);
  return true;
}

void Overlay(Piece& piece, const Piece& part, const ViewOps& ops) {
  if (part.frame.numel() == 0) return;
  if (!Insert(piece, part.frame, Borrow(part.value), /*spare=*/false, ops)) {
    Fail(KR_ERROR_RUNTIME, "cannot place a tensor of shape ", Sizes(part.frame.shape()),
         " in the memory that it overlaps");
  }
}

Tensor AsStrided(const Tensor& tensor, const Region& region, const ViewOps& ops) {
  if (DTypeOf(tensor.get()) != region.dtype) {
    return ops.view_bytes(tensor, region.address, region.numel());
  }
  return ops.as_strided(tensor, SizeList(region.shape()), SizeList(region.strides()),
                        region.address / region.itemsize());
}

}  // namespace keyrail::functional
