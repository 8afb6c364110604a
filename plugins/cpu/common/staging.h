// Brings pieces of tensors into the form that loops need, and takes results back.
#pragma once

#include "keyrail/sdk/tensor.h"
#include "libs/strided/nest.h"
#include "plugins/cpu/common/libraries.h"
#include "plugins/cpu/common/scratch.h"

namespace keyrail::cpu {

using strided::Axis;
using strided::BroadcastStride;
using strided::ByteStride;
using strided::CeilDiv;
using strided::Nest;

// The size, a multiple of `unit`, of the fewest equal parts of `count` that are within `limit`.
inline int64_t EvenPart(int64_t count, int64_t limit, int64_t unit = 1) {
  return count <= limit ? count : CeilDiv(CeilDiv(count, CeilDiv(count, limit)), unit) * unit;
}

// Rows this many bytes apart fall into every set of a cache in turn.
inline int64_t OddLines(int64_t at_least) {
  return (CeilDiv(at_least, kCacheLine) | 1) * kCacheLine;
}

// A dense matrix, not initialised, in `scratch`.
inline Matrix NewMatrix(KrDType dtype, int64_t rows, int64_t cols, Scratch& scratch) {
  return Matrix::Dense(scratch.Get(rows * cols * ItemSize(dtype)), dtype, rows, cols);
}

inline Matrix DenseCopy(const Matrix& from, KrDType dtype, Scratch& scratch) {
  const Matrix copy = NewMatrix(dtype, from.rows, from.cols, scratch);
  CopyMatrix(copy, from);
  return copy;
}

// `from` itself if it has dense rows of `dtype`, or else a copy that has.
inline Matrix StageInput(const Matrix& from, KrDType dtype, Scratch& scratch) {
  return from.HasDenseRowsOf(dtype) ? from : DenseCopy(from, dtype, scratch);
}

// Somewhere with dense rows of `dtype` to compute `to`. Follow it with FinishOutput.
inline Matrix StageOutput(const Matrix& to, KrDType dtype, Scratch& scratch) {
  return to.HasDenseRowsOf(dtype) ? to : NewMatrix(dtype, to.rows, to.cols, scratch);
}

inline void FinishOutput(const Matrix& to, const Matrix& staged) {
  if (staged.data != to.data) CopyMatrix(to, staged);
}

// The last axis of a tensor, as `rows` rows that are all the same.
inline Matrix RepeatedRow(const KrTensor* tensor, int64_t rows) {
  const int last = RankOf(tensor) - 1;
  return {DataOf<std::byte>(tensor), DTypeOf(tensor), rows, tensor->dl.shape[last], 0,
          ByteStride(tensor, last)};
}

// The last two axes of a tensor, at the first position of the others.
inline Matrix FirstMatrix(const KrTensor* tensor) {
  const int axis = RankOf(tensor) - 2;
  Matrix matrix = RepeatedRow(tensor, tensor->dl.shape[axis]);
  matrix.row_stride = ByteStride(tensor, axis);
  return matrix;
}

}  // namespace keyrail::cpu
