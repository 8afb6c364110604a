// The operators that formulas call, and arithmetic on tensors.
#pragma once

#include "plugins/autograd/formulas/formula.h"

namespace keyrail::autograd {

// A borrowed tensor or number.
struct Operand {
  Operand(const KrValue& given) : value(given) {}
  Operand(const Tensor& x) : value(Borrow(x)) {}
  Operand(double number) : value(kr_float(number)) {}

  KrValue value;
};

Tensor Apply(const Op& op, Operand a, Operand b);
Tensor Where(const Tensor& condition, Operand a, Operand b);

inline Tensor operator+(const Tensor& a, Operand b) { return Apply("add"_op, a, b); }
inline Tensor operator-(const Tensor& a, Operand b) { return Apply("subtract"_op, a, b); }
inline Tensor operator*(const Tensor& a, Operand b) { return Apply("multiply"_op, a, b); }
inline Tensor operator/(const Tensor& a, Operand b) { return Apply("divide"_op, a, b); }
inline Tensor operator-(double a, const Tensor& b) { return Apply("subtract"_op, a, b); }
inline Tensor operator&(const Tensor& a, const Tensor& b) { return Apply("bitwise_and"_op, a, b); }
inline Tensor operator|(const Tensor& a, const Tensor& b) { return Apply("bitwise_or"_op, a, b); }
inline Tensor operator-(const Tensor& x) { return "negative"_op(x); }

// Zeros like the selected input, in the gradient's dtype and on its device.
Tensor Zeros(const Step& step);
// The same of another shape.
Tensor Filled(const Step& step, Sizes shape, double number);
// The gradient as it is.
Tensor Unchanged(const Step& step);
// 0, 1, ... in row-major order, on `like`'s device.
Tensor Positions(const Tensor& like, Sizes shape);
// In float32 if it has a half type, in which counts and powers overflow.
Tensor Widened(const Tensor& x);
// With the axis kept.
Tensor SumAlong(const Tensor& x, int64_t axis);
// x from `start` up to `stop` along an axis. Either may be none.
Tensor Part(const Tensor& x, int axis, const KrValue& start, const KrValue& stop);
// x with `count` slices of a number after it along an axis.
Tensor Padded(const Tensor& x, int axis, Size count, double number);
Tensor Reversed(const Tensor& x, int axis);
// For each element, the product of those before it along an axis, or of all the others. Neither
// divides, so zeros need no cases.
Tensor ProductsBefore(const Tensor& x, int axis);
Tensor ProductsOfOthers(const Tensor& x, int axis);

}  // namespace keyrail::autograd
