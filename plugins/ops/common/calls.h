// The operators that decompositions and generic kernels call.
#pragma once

#include "keyrail/sdk/call.h"
#include "plugins/ops/common/optional_copy.h"

namespace keyrail::ops {

// Each gives the tensor itself if it already is as asked.
inline Tensor CastTo(KrTensor* x, KrDType dtype) {
  return DTypeOf(x) == dtype ? Tensor::Share(x) : "cast"_op(x, kr_dtype(dtype));
}
inline Tensor MoveTo(KrTensor* x, const KrDevice* device) {
  return x->device == device ? Tensor::Share(x) : "transfer"_op(x, device);
}
// If that depends on data, it is required not to be.
inline Tensor Contiguous(KrTensor* x) {
  if (MayCopyOptionally(x)) return OptionalCopy(x);
  return Require(!Contiguity(x)) ? "copy"_op(x) : Tensor::Share(x);
}
inline Tensor Flattened(KrTensor* x) {
  return RankOf(x) == 1 ? Tensor::Share(x) : "reshape"_op(x, Borrow({kr_int(-1)}));
}

// The view `x[:, ..., :, item]`, with the item at `axis`.
inline Value IndexAlong(const KrValue& x, int axis, const KrValue& item) {
  const KrValue everything[] = {kr_none(), kr_none(), kr_none()};
  KrValue index[KR_MAX_RANK];
  std::fill_n(index, axis, kr_slice(everything));
  index[axis] = item;
  return "slice"_op(x, kr_list(index, axis + 1));
}

// The matrix `compare(column - row, k)` over the last two axes of `x`.
inline Tensor OffDiagonal(const KrTensor* x, const Op& compare, Size k) {
  const auto count = [&](int axis) {
    return "arange"_op(ShapeOf(x).last(2)[axis], kr_none(), 1, kr_none(), x->device);
  };
  return compare("subtract"_op(count(1), "unsqueeze"_op(count(0), 1)), k);
}

}  // namespace keyrail::ops
