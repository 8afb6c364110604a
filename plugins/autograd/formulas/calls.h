// The operators that formulas call, and arithmetic on tensors.
#pragma once

#include "plugins/autograd/formulas/formula.h"

namespace keyrail::autograd {

inline constinit const Op kAdd("add");
inline constinit const Op kArange("arange");
inline constinit const Op kArgsort("argsort");
inline constinit const Op kBitwiseAnd("bitwise_and");
inline constinit const Op kBitwiseOr("bitwise_or");
inline constinit const Op kBroadcastTo("broadcast_to");
inline constinit const Op kConcat("concat");
inline constinit const Op kCos("cos");
inline constinit const Op kCosh("cosh");
inline constinit const Op kCumulativeProd("cumulative_prod");
inline constinit const Op kCumulativeSum("cumulative_sum");
inline constinit const Op kDivide("divide");
inline constinit const Op kDropout("dropout");
inline constinit const Op kEqual("equal");
inline constinit const Op kErf("erf");
inline constinit const Op kExp("exp");
inline constinit const Op kFlip("flip");
inline constinit const Op kFloorDivide("floor_divide");
inline constinit const Op kFull("full");
inline constinit const Op kGather("gather");
inline constinit const Op kGreater("greater");
inline constinit const Op kGreaterEqual("greater_equal");
inline constinit const Op kHypot("hypot");
inline constinit const Op kIndex("index");
inline constinit const Op kInv("inv");
inline constinit const Op kLess("less");
inline constinit const Op kLessEqual("less_equal");
inline constinit const Op kLog("log");
inline constinit const Op kMatmul("matmul");
inline constinit const Op kMean("mean");
inline constinit const Op kMaximum("maximum");
inline constinit const Op kMultiply("multiply");
inline constinit const Op kNegative("negative");
inline constinit const Op kNotEqual("not_equal");
inline constinit const Op kPow("pow");
inline constinit const Op kScatterAdd("scatter_add");
inline constinit const Op kSearchsorted("searchsorted");
inline constinit const Op kSigmoid("sigmoid");
inline constinit const Op kSign("sign");
inline constinit const Op kSin("sin");
inline constinit const Op kSinh("sinh");
inline constinit const Op kSlice("slice");
inline constinit const Op kSliceScatter("slice_scatter");
inline constinit const Op kSoftmax("softmax");
inline constinit const Op kSolve("solve");
inline constinit const Op kSqrt("sqrt");
inline constinit const Op kStridedGather("strided_gather");
inline constinit const Op kStridedScatter("strided_scatter");
inline constinit const Op kSubtract("subtract");
inline constinit const Op kSum("sum");
inline constinit const Op kSwapaxes("swapaxes");
inline constinit const Op kTakeAlongAxis("take_along_axis");
inline constinit const Op kTranspose("transpose");
inline constinit const Op kTril("tril");
inline constinit const Op kTriu("triu");
inline constinit const Op kUnsqueeze("unsqueeze");
inline constinit const Op kWhere("where");

// A borrowed tensor or number.
struct Operand {
  Operand(const KrValue& given) : value(given) {}
  Operand(const Tensor& x) : value(Borrow(x)) {}
  Operand(double number) : value(kr_float(number)) {}

  KrValue value;
};

Tensor Apply(const Op& op, Operand a, Operand b);
Tensor Where(const Tensor& condition, Operand a, Operand b);

inline Tensor operator+(const Tensor& a, Operand b) { return Apply(kAdd, a, b); }
inline Tensor operator-(const Tensor& a, Operand b) { return Apply(kSubtract, a, b); }
inline Tensor operator*(const Tensor& a, Operand b) { return Apply(kMultiply, a, b); }
inline Tensor operator/(const Tensor& a, Operand b) { return Apply(kDivide, a, b); }
inline Tensor operator-(double a, const Tensor& b) { return Apply(kSubtract, a, b); }
inline Tensor operator&(const Tensor& a, const Tensor& b) { return Apply(kBitwiseAnd, a, b); }
inline Tensor operator|(const Tensor& a, const Tensor& b) { return Apply(kBitwiseOr, a, b); }
inline Tensor operator-(const Tensor& x) { return kNegative(x); }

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
