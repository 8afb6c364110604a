// Views, copies, and writes to regions. A view with no formula, such as `as_strided`, is
// differentiated by where its elements lie.
#include "plugins/autograd/formulas/calls.h"

namespace keyrail::autograd {
namespace {

Tensor ShapedBack(const Step& s) { return Reshaped(s.g, s.shape()); }

Tensor Transpose(const Step& s) {
  if (s.arg(1).tag == KR_NONE) return "transpose"_op(s.g);
  const int rank = s.shape().size();
  KrValue inverse[KR_MAX_RANK];
  for (int i = 0; i < rank; ++i) inverse[AxisOf(s.arg(1).as.items[i], rank)] = kr_int(i);
  return "transpose"_op(s.g, kr_list(inverse, rank));
}

// A row-major tensor like the input, with no data.
Tensor Outline(const Step& s) {
  return NewTensor(s.g->device, MakeLayout(s.type().dtype(), s.shape()), KR_STORAGE_NO_DATA);
}

Tensor Diagonal(const Step& s) {
  const Tensor outline = Outline(s);
  const KrValue args[] = {Borrow(outline), s.arg(1), s.arg(2), s.arg(3)};
  Value result;
  Check(api->infer("diagonal"_op.get(), args, nullptr, result.Out()));
  const KrTensor* view = result->as.tensor;
  return "strided_scatter"_op(Zeros(s), s.g, SizeList(ShapeOf(view)), SizeList(StridesOf(view)),
                              Size(view->layout.offset));
}

Tensor Unfold(const Step& s) {
  const int rank = s.shape().size();
  const int axis = AxisOf(s.arg(1), rank);
  KrValue order[KR_MAX_RANK];
  for (int i = 0; i <= rank; ++i) order[i] = kr_int(i <= axis ? i : i == axis + 1 ? rank : i - 1);
  const Tensor starts = Positions(s.g, SizeVector{ShapeOf(s.g.get())[axis], 1}) * s.arg(3);
  const Tensor places = starts + Positions(s.g, ShapeOf(s.g.get()).last(1));
  return "scatter_add"_op("transpose"_op(s.g, kr_list(order, rank + 1)), places, axis,
                          s.shape()[axis]);
}

Tensor StridedGather(const Step& s) {
  if (Known(Size(s.g->numel) == 0)) return Zeros(s);
  const SizeVector strides = SizeVector::Of(s.arg(2));
  const KrLayout region =
      MakeLayout(s.type().dtype(), ShapeOf(s.g.get()), strides, Size::Of(s.arg(3)));
  if (!RepeatsElements(Outline(s)->storage, region)) {
    return "strided_scatter"_op(Zeros(s), s.g, s.arg(1), s.arg(2), s.arg(3));
  }
  const SizeVector flat = {Product(s.shape())};
  const Tensor places = "strided_gather"_op(Positions(s.g, flat), s.arg(1), s.arg(2), s.arg(3));
  return Reshaped("scatter_add"_op(s.g, places, 0, flat[0]), s.shape());
}

Tensor StridedScatter(const Step& s) {
  if (s.wrt() == 0) return "strided_scatter"_op(s.g, 0.0, s.arg(2), s.arg(3), s.arg(4));
  return "strided_gather"_op(s.g, s.arg(2), s.arg(3), s.arg(4));
}

Tensor SliceScatter(const Step& s) {
  return s.wrt() == 0 ? "slice_scatter"_op(s.g, 0.0, s.arg(2)) : "slice"_op(s.g, s.arg(2));
}

Tensor Concatenate(const Step& s) {
  const bool flat = s.arg(1).tag == KR_NONE;
  const int axis = flat ? 0 : AxisOf(s.arg(1), s.shape().size());
  const Size start = s.Before(s.arg(1));
  const Size stop = start + (flat ? Product(s.shape()) : s.shape()[axis]);
  return Reshaped(Part(s.g, axis, start.AsValue(), stop.AsValue()), s.shape());
}

Tensor Overwrite(const Step& s) { return s.wrt() == 0 ? Zeros(s) : s.g; }

}  // namespace

void AddLayouts(Formulas& f) {
  for (const char* op : {"copy", "cast", "restride", "transfer", "literal", "broadcast_to"}) {
    f[op] = {Unchanged};
  }
  for (const char* op : {"view", "squeeze", "unsqueeze"}) f[op] = {ShapedBack};
  for (const char* op : {"copy_", "strided_copy"})
    f[op] = {.gradient = Overwrite, .overwrites = true};
  f["transpose"] = {Transpose};
  f["swapaxes"] = {[](const Step& s) { return "swapaxes"_op(s.g, s.arg(1), s.arg(2)); }};
  f["flip"] = {[](const Step& s) { return "flip"_op(s.g, s.arg(1)); }};
  f["slice"] = {[](const Step& s) { return "slice_scatter"_op(Zeros(s), s.g, s.arg(1)); }};
  f["diagonal"] = {Diagonal};
  f["unfold"] = {Unfold};
  f["strided_gather"] = {StridedGather};
  f["strided_scatter"] = {StridedScatter};
  f["slice_scatter"] = {SliceScatter};
  for (const char* op : {"view", "squeeze", "unsqueeze", "transpose", "swapaxes", "flip"}) {
    f[op].reach = Reach::kAll;
  }
  for (const char* op : {"broadcast_to", "unfold"}) f[op].reach = Reach::kRepeats;
  for (const char* op : {"slice", "diagonal", "strided_gather"}) f[op].reach = Reach::kSome;
  for (const char* op : {"slice_scatter", "strided_scatter"}) f[op].reach = Reach::kReplaces;
  f["concat"] = {Concatenate};
  f["tril"] = {[](const Step& s) { return "tril"_op(s.g, s.arg(1)); }};
  f["triu"] = {[](const Step& s) { return "triu"_op(s.g, s.arg(1)); }};
}

}  // namespace keyrail::autograd
