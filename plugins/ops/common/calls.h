// The operators that decompositions and generic kernels call.
#pragma once

#include "keyrail/sdk/call.h"

namespace keyrail::ops {

inline constinit const Op kAbs("abs");
inline constinit const Op kAdd("add");
inline constinit const Op kAll("all");
inline constinit const Op kArange("arange");
inline constinit const Op kBitwiseAnd("bitwise_and");
inline constinit const Op kBitwiseOr("bitwise_or");
inline constinit const Op kBitwiseXor("bitwise_xor");
inline constinit const Op kCast("cast");
inline constinit const Op kConcat("concat");
inline constinit const Op kCopy("copy");
inline constinit const Op kCopyInto("copy_");
inline constinit const Op kCopySign("copysign");
inline constinit const Op kDivide("divide");
inline constinit const Op kEmpty("empty");
inline constinit const Op kEqual("equal");
inline constinit const Op kErf("erf");
inline constinit const Op kExp("exp");
inline constinit const Op kFloor("floor");
inline constinit const Op kFull("full");
inline constinit const Op kGather("gather");
inline constinit const Op kGreater("greater");
inline constinit const Op kGreaterEqual("greater_equal");
inline constinit const Op kImag("imag");
inline constinit const Op kIsFinite("isfinite");
inline constinit const Op kItem("item");
inline constinit const Op kLess("less");
inline constinit const Op kLessEqual("less_equal");
inline constinit const Op kLog("log");
inline constinit const Op kLog1p("log1p");
inline constinit const Op kMatmul("matmul");
inline constinit const Op kMax("max");
inline constinit const Op kMaximum("maximum");
inline constinit const Op kMinimum("minimum");
inline constinit const Op kMultiply("multiply");
inline constinit const Op kNegative("negative");
inline constinit const Op kNotEqual("not_equal");
inline constinit const Op kOnes("ones");
inline constinit const Op kReal("real");
inline constinit const Op kReshape("reshape");
inline constinit const Op kSigmoid("sigmoid");
inline constinit const Op kSignBit("signbit");
inline constinit const Op kSlice("slice");
inline constinit const Op kSoftmax("softmax");
inline constinit const Op kSqrt("sqrt");
inline constinit const Op kStridedCopy("strided_copy");
inline constinit const Op kSubtract("subtract");
inline constinit const Op kSum("sum");
inline constinit const Op kSwapaxes("swapaxes");
inline constinit const Op kTransfer("transfer");
inline constinit const Op kTranspose("transpose");
inline constinit const Op kUnsqueeze("unsqueeze");
inline constinit const Op kView("view");
inline constinit const Op kViewDType("view_dtype");
inline constinit const Op kWhere("where");
inline constinit const Op kZeros("zeros");

// Each gives the tensor itself if it already is as asked.
inline Tensor CastTo(KrTensor* x, KrDType dtype) {
  return DTypeOf(x) == dtype ? Tensor::Share(x) : kCast(x, kr_dtype(dtype));
}
inline Tensor MoveTo(KrTensor* x, const KrDevice* device) {
  return x->device == device ? Tensor::Share(x) : kTransfer(x, device);
}
// If that depends on data, it is required not to be.
inline Tensor Contiguous(KrTensor* x) {
  return Require(!Contiguity(x)) ? kCopy(x) : Tensor::Share(x);
}
inline Tensor Flattened(KrTensor* x) {
  return RankOf(x) == 1 ? Tensor::Share(x) : kReshape(x, Borrow({kr_int(-1)}));
}

// The view `x[:, ..., :, item]`, with the item at `axis`.
inline Value IndexAlong(const KrValue& x, int axis, const KrValue& item) {
  const KrValue everything[] = {kr_none(), kr_none(), kr_none()};
  KrValue index[KR_MAX_RANK];
  std::fill_n(index, axis, kr_slice(everything));
  index[axis] = item;
  return kSlice(x, kr_list(index, axis + 1));
}

// The matrix `compare(column - row, k)` over the last two axes of `x`.
inline Tensor OffDiagonal(const KrTensor* x, const Op& compare, Size k) {
  const auto count = [&](int axis) {
    return kArange(ShapeOf(x).last(2)[axis], kr_none(), 1, kr_none(), x->device);
  };
  return compare(kSubtract(count(1), kUnsqueeze(count(0), 1)), k);
}

}  // namespace keyrail::ops
