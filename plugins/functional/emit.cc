#include "plugins/functional/emit.h"

#include <algorithm>

namespace keyrail::functional {

constinit const ViewOps kAliasingViews = {true,
                                          Op("slice"),
                                          Op("transpose"),
                                          Op("view"),
                                          Op("view_dtype"),
                                          Op("broadcast_to"),
                                          Op("as_strided"),
                                          Op("view_bytes")};
constinit const ViewOps kCopyingViews = {false,
                                         Op("slice.pure"),
                                         Op("transpose.pure"),
                                         Op("view.pure"),
                                         Op("view_dtype.pure"),
                                         Op("broadcast_to.pure"),
                                         Op("as_strided.pure"),
                                         Op("view_bytes.pure")};

namespace {

// Gives the value, or a copy if its layout does not allow the view.
Tensor FitFor(const Op& view, const Tensor& value, const KrValue& argument) {
  const KrValue args[] = {Borrow(value), argument};
  Results results(1);
  KrError* refusal = api->infer(view.get(), args, nullptr, results.data());
  api->error_free(refusal);
  return refusal == nullptr ? value : "copy"_op(value);
}

}  // namespace

IndexList::IndexList(const Index& index) : bounds_(index.size()) {
  for (const Cut& cut : index) {
    Bounds& bounds = bounds_[items_.size()];
    bounds.fill(kr_none());
    if (cut.kind == Cut::kRange) {
      const int64_t last = cut.start + (cut.count - 1) * cut.step;
      bounds[0] = kr_int(cut.start);
      if (cut.step > 0 || last > 0) bounds[1] = kr_int(last + (cut.step > 0 ? 1 : -1));
      if (cut.step != 1) bounds[2] = kr_int(cut.step);
    }
    items_.push_back(cut.kind == Cut::kPick      ? kr_int(cut.start)
                     : cut.kind == Cut::kNewAxis ? kr_none()
                                                 : kr_slice(bounds.data()));
  }
}

Tensor Empty(KrDType dtype, Sizes shape, const KrDevice* device) {
  return "empty"_op(SizeList(shape), kr_dtype(dtype), device);
}

Tensor Zeros(KrDType dtype, Sizes shape, const KrDevice* device) {
  return "zeros"_op(SizeList(shape), kr_dtype(dtype), device);
}

Tensor Padded(const Tensor& value, Sizes shape, const ViewOps& ops) {
  const KrDType dtype = DTypeOf(value.get());
  if (value->numel == 0) return Zeros(dtype, shape, value->device);
  const Size count = value->numel;
  const KrValue bounds[] = {kr_none(), count.AsValue(), kr_none()};
  const Tensor flat = Reshape(value, SizeVector{count}, ops);
  const Tensor zeros = Zeros(dtype, SizeVector{Product(shape)}, value->device);
  return Reshape("slice_scatter"_op(zeros, flat, Borrow({kr_slice(bounds)})), shape, ops);
}

Tensor Reshape(Tensor value, Sizes shape, const ViewOps& ops) {
  if (Known(Equal(ShapeOf(value.get()), shape))) return value;
  const SizeList sizes(shape);
  if (!Known(Contiguity(value.get()))) {
    // To ask whether symbolic strides allow the view would be to guard them.
    value = HasSymbols(value.get()) ? "copy"_op(value) : FitFor(kAliasingViews.view, value, sizes);
  }
  return ops.view(value, sizes);
}

Tensor Retype(const Tensor& value, KrDType dtype, const ViewOps& ops) {
  return ops.view_dtype(FitFor(kAliasingViews.view_dtype, value, kr_dtype(dtype)), kr_dtype(dtype));
}

Tensor Transpose(const Tensor& value, std::span<const int> order, const ViewOps& ops) {
  if (std::ranges::is_sorted(order)) return value;
  Vector<KrValue> axes;
  for (const int axis : order) axes.push_back(kr_int(axis));
  return ops.transpose(value, ListValue(axes));
}

Size ValidOffset(const KrLayout& layout) { return Max(Size(layout.offset), 0); }

Tensor ViewAs(const Tensor& tensor, const KrLayout& layout) {
  const ViewOps& ops = kAliasingViews;
  const Tensor typed = DTypeOf(tensor.get()) == layout.dtype
                           ? tensor
                           : ops.view_dtype(ops.view_bytes(tensor, 0, 0), kr_dtype(layout.dtype));
  return ops.as_strided(typed, SizeList(Sizes(layout.shape, layout.ndim)),
                        SizeList(Sizes(layout.strides, layout.ndim)), ValidOffset(layout));
}

void GrowStorageOf(const Tensor& tensor, int64_t nbytes) {
  "resize_"_op(kAliasingViews.view_bytes(tensor, 0, 0), Borrow({kr_int(nbytes)}));
}

Tensor WithStrides(Tensor value, const Layout& layout) {
  if (HasStrides(value.get(), layout) && value->layout.offset == 0) return value;
  return "restride"_op(value, SizeList(layout.strides()));
}

bool Matches(const KrValue& operand, KrDType dtype, Sizes shape, const KrDevice* device) {
  const KrTensor* tensor = TensorOf(operand);
  return tensor != nullptr && tensor->device == device && DTypeOf(tensor) == dtype &&
         Known(Equal(ShapeOf(tensor), shape));
}

Tensor Converted(const KrValue& operand, KrDType dtype, Sizes shape, const KrDevice* device) {
  if (Matches(operand, dtype, shape, device)) return Tensor::Share(operand.as.tensor);
  return "slice_scatter"_op(Empty(dtype, shape, device), operand, ListValue({}));
}

Tensor Replacement(const KrValue& operand, bool spare, KrDType dtype, Sizes shape,
                   const KrDevice* device) {
  KrTensor* tensor = TensorOf(operand);
  if (tensor == nullptr || !Matches(operand, DTypeOf(tensor), shape, device)) return nullptr;
  if (DTypeOf(tensor) != dtype) return "cast"_op(tensor, kr_dtype(dtype));
  return spare ? Tensor::Share(tensor) : "copy"_op(tensor);
}

bool IsUniform(const KrValue& operand) {
  return operand.tag != KR_TENSOR || Known(Size(operand.as.tensor->numel) == 1);
}

Tensor Stretched(KrTensor* operand, Sizes shape, const ViewOps& ops) {
  Tensor value = Tensor::Share(operand);
  if (RankOf(operand) > shape.size()) {
    const Vector<KrValue> firsts(RankOf(operand) - shape.size(), kr_int(0));
    value = ops.slice(value, ListValue(firsts));
  }
  return Known(Equal(ShapeOf(value.get()), shape)) ? value
                                                   : ops.broadcast_to(value, SizeList(shape));
}

}  // namespace keyrail::functional
