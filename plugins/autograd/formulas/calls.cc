#include "plugins/autograd/formulas/calls.h"

namespace keyrail::autograd {

Tensor Apply(const Op& op, Operand a, Operand b) { return op(a.value, b.value); }

Tensor Where(const Tensor& condition, Operand a, Operand b) {
  return "where"_op(condition, a.value, b.value);
}

Tensor Filled(const Step& step, Sizes shape, double number) {
  return Filled(Type(DTypeOf(step.g.get()), step.g->device, shape), number);
}

Tensor Zeros(const Step& step) { return Filled(step, step.shape(), 0); }

Tensor Unchanged(const Step& step) { return step.g; }

Tensor Positions(const Tensor& like, Sizes shape) {
  return Reshaped("arange"_op(Product(shape), kr_none(), 1, kr_none(), like->device), shape);
}

Tensor Widened(const Tensor& x) {
  return IsHalf(DTypeOf(x.get())) ? Converted(x, KR_DTYPE_FLOAT32, x->device) : x;
}

Tensor SumAlong(const Tensor& x, int64_t axis) {
  return "sum"_op(x, Borrow({kr_int(axis)}), kr_none(), true);
}

Tensor Part(const Tensor& x, int axis, const KrValue& start, const KrValue& stop) {
  const KrValue everything[] = {kr_none(), kr_none(), kr_none()};
  const KrValue bounds[] = {start, stop, kr_none()};
  KrValue index[KR_MAX_RANK];
  std::fill_n(index, axis, kr_slice(everything));
  index[axis] = kr_slice(bounds);
  return "slice"_op(x, kr_list(index, axis + 1));
}

Tensor Padded(const Tensor& x, int axis, Size count, double number) {
  SizeVector shape(ShapeOf(x.get()));
  shape[axis] = count;
  const Tensor padding = Filled(Type(DTypeOf(x.get()), x->device, shape), number);
  return "concat"_op(Borrow({Borrow(x), Borrow(padding)}), axis);
}

Tensor Reversed(const Tensor& x, int axis) { return "flip"_op(x, Borrow({kr_int(axis)})); }

Tensor ProductsBefore(const Tensor& x, int axis) {
  return Part("cumulative_prod"_op(x, axis, kr_none(), true), axis, kr_none(), kr_int(-1));
}

Tensor ProductsOfOthers(const Tensor& x, int axis) {
  return ProductsBefore(x, axis) * Reversed(ProductsBefore(Reversed(x, axis), axis), axis);
}

}  // namespace keyrail::autograd
