#include "plugins/ops/nn/sliding.h"

#include "keyrail/sdk/format.h"

namespace keyrail::ops {

void CheckImages(Sizes x, int rank) {
  if (x.size() != rank + 1 && x.size() != rank + 2) {
    Fail(KR_ERROR_VALUE, "the input must have ", rank + 1, " or ", rank + 2,
         " dimensions, not shape ", x);
  }
}

void CheckSetting(const char* name, const KrValue& list, int rank, int64_t least) {
  if (list.tag == KR_NONE) return;
  bool valid = list.count == 1 || std::ssize(ItemsOf(list)) == rank;
  for (const KrValue& item : ItemsOf(list)) {
    valid = valid && item.as.i >= least && item.as.i <= kLargestSetting;
  }
  if (!valid) {
    Fail(KR_ERROR_VALUE, name, " must be one integer from ", least, " to ", kLargestSetting,
         ", or one for each axis of the window, not ", FormatValue(list));
  }
}

Tensor WindowsAlong(const Tensor& x, int axis, Size start, Size count, Size extent, int64_t stride,
                    int64_t dilation) {
  const Size end = start + (count - 1) * stride + extent;
  const KrValue reached[] = {start.AsValue(), end.AsValue(), kr_none()};
  const KrValue tapped[] = {kr_none(), kr_none(), kr_int(dilation)};
  const Tensor all =
      "unfold"_op(IndexAlong(Borrow(x), axis, kr_slice(reached)), axis, extent, stride);
  return dilation == 1 ? all
                       : IndexAlong(Borrow(all), RankOf(x.get()), kr_slice(tapped)).TakeTensor();
}

Sliding::Sliding(Sizes taps, const KrValue& stride, const KrValue& padding, const KrValue& dilation)
    : rank(taps.size()) {
  const int sides = std::ssize(ItemsOf(padding)) == int64_t{2} * rank ? 2 : 1;
  CheckSetting("stride", stride, rank, 1);
  CheckSetting("padding", padding, sides * rank, 0);
  CheckSetting("dilation", dilation, rank, 1);
  using strided::ForAxis;
  for (int axis = 0; axis < rank; ++axis) {
    windows[axis] = {1, ForAxis(stride, axis), ForAxis(dilation, axis),
                     ForAxis(padding, sides * axis), ForAxis(padding, sides * axis + sides - 1)};
    extents.push_back((taps[axis] - 1) * windows[axis].dilation + 1);
  }
}

void Sliding::SlideOver(Sizes x, bool ceil_mode) {
  CheckImages(x, rank);
  for (int axis = 0; axis < rank; ++axis) {
    const Window& w = windows[axis];
    const Size size = x.last(rank)[axis];
    const Size room = size + w.before + w.after - extents[axis] + (ceil_mode ? w.stride - 1 : 0);
    if (!Require((room >= 0) & (size > 0))) {
      Fail(KR_ERROR_VALUE, "a window of shape ", Sizes(extents), " does not fit an input of shape ",
           x, " and its padding");
    }
    // A window that overhangs still has to start before the padding at the end.
    counts.push_back((ceil_mode ? Min(room, size + w.before - 1) : room) / w.stride + 1);
  }
}

Tensor Sliding::Unfold(const Tensor& x, const KrValue& fill, int axes) const {
  const int first = RankOf(x.get()) - rank;
  SizeVector shape(ShapeOf(x.get()));
  KrValue bounds[kMostWindowAxes][3] = {};
  KrValue inside[1 + kMostWindowAxes] = {{KR_ELLIPSIS, 0, {}}};
  for (int axis = 0; axis < rank; ++axis) {
    inside[axis + 1] = kr_slice(bounds[axis]);
    if (axis >= axes) continue;
    const Size end = shape[first + axis] + windows[axis].before;
    shape[first + axis] = Max(end, (counts[axis] - 1) * windows[axis].stride + extents[axis]);
    bounds[axis][0] = kr_int(windows[axis].before);
    bounds[axis][1] = end.AsValue();
  }
  Tensor view = x;
  if (!Known(Equal(shape, ShapeOf(x.get())))) {
    view = "full"_op(SizeList(shape), fill, kr_dtype(DTypeOf(x.get())), x->device);
    view = "slice_scatter"_op(view, x, kr_list(inside, rank + 1));
  }
  for (int axis = 0; axis < axes; ++axis) {
    const Window& w = windows[axis];
    view = WindowsAlong(view, first + axis, 0, counts[axis], extents[axis], w.stride, w.dilation);
  }
  return view;
}

}  // namespace keyrail::ops
