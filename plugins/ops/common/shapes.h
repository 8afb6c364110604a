// Axes, broadcasting and result layouts: what shape rules share.
#pragma once

#include <cstdlib>
#include <span>

#include "keyrail/sdk/tensor.h"

namespace keyrail::ops {

// Counts a negative axis from the end.
inline int NormalizeAxis(int64_t axis, int rank) {
  if (axis < -rank || axis >= rank) {
    Fail(KR_ERROR_AXIS, "axis ", axis, " is out of bounds for a tensor of dimension ", rank);
  }
  return static_cast<int>(axis < 0 ? axis + rank : axis);
}

class AxisSet {
 public:
  // From an `int[]?` argument; none is every axis.
  static AxisSet Of(const KrValue& axes, int rank);
  static AxisSet Only(int axis) { return AxisSet(uint64_t{1} << axis); }

  bool contains(int axis) const { return ((bits_ >> axis) & 1) != 0; }

 private:
  explicit AxisSet(uint64_t bits) : bits_(bits) {}

  uint64_t bits_;
};

// Empty for a number.
inline Sizes ShapeOfOperand(const KrValue& operand) {
  return operand.tag == KR_TENSOR ? ShapeOf(operand.as.tensor) : Sizes();
}

// Widens `shape` so that `other` broadcasts to it. False if they do not agree.
bool BroadcastWith(SizeVector& shape, Sizes other);
SizeVector BroadcastOperands(std::span<const KrValue> operands);

// Dense strides for `shape` that order the axes in memory as the operands do, so that an
// elementwise kernel walks every tensor in step. Empty, which means row-major, if they disagree.
SizeVector StridesLike(std::span<const KrValue> operands, Sizes shape);

// Fails unless `source`, a tensor or a number, can be assigned to such a tensor.
void CheckAssignable(KrDType dtype, Sizes shape, const KrValue& source);

// A layout under construction.
struct Region {
  SizeVector shape;
  SizeVector strides;
  Size offset = 0;

  Region() = default;
  explicit Region(const KrTensor* x)
      : shape(ShapeOf(x)), strides(StridesOf(x)), offset(x->layout.offset) {}

  void AddAxis(Size size, Size stride) {
    shape.push_back(size);
    strides.push_back(stride);
  }
  void KeepAxis(const KrTensor* x, int axis) { AddAxis(ShapeOf(x)[axis], StridesOf(x)[axis]); }
  // On `x`'s storage.
  Tensor ViewOf(const KrTensor* x, uint32_t flags = 0) const {
    return NewView(x, MakeLayout(DTypeOf(x), shape, strides, offset), flags);
  }
};

// The stride of an axis that takes every `step`th element, `length` of them. A step that is never
// taken may be any number, even one whose stride would overflow.
inline Size SteppedStride(Size stride, Size step, Size length) {
  if (!Known(length <= 1)) return stride * step;
  const bool small = Known((step > -(1 << 20)) & (step < (1 << 20))) &&
                     (stride.is_symbolic() || std::abs(stride.raw()) < int64_t{1} << 36);
  return small ? stride * step : stride;
}

}  // namespace keyrail::ops
