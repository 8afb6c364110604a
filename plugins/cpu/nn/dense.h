// For kernels that compute on whole row-major tensors of a LayerDType.
#pragma once

#include "libs/loops/gathered.h"
#include "plugins/cpu/nn/layers.h"
#include "plugins/cpu/pointwise/map.h"

namespace keyrail::cpu {

// Has the host run the operator's decomposition.
[[noreturn]] inline void LeaveToDecomposition(const char* what) {
  Fail(KR_ERROR_DECLINED, "cpu has no kernel for ", what);
}

// The bytes of a row that has room for whole vectors.
inline int64_t VectorBytes(KrDType dtype, int64_t cols) {
  return CeilDiv(cols * ItemSize(dtype), kWidestVectorBytes) * kWidestVectorBytes;
}

// A matrix whose rows have such room, and spread evenly over the cache. Only that room is set.
inline Matrix NewPanel(KrDType dtype, int64_t rows, int64_t cols, Scratch& scratch) {
  const int64_t stride = OddLines(cols * ItemSize(dtype));
  const Matrix panel = {scratch.Get(rows * stride), dtype, rows, cols, stride, ItemSize(dtype)};
  if (VectorBytes(dtype, cols) != cols * ItemSize(dtype)) {
    std::fill_n(panel.data, rows * stride, std::byte{});
  }
  return panel;
}

// Working memory that is large, and so is best taken from the caching allocator.
inline Tensor NewBuffer(KrDType dtype, int64_t count) {
  return NewTensor(api->device_host(), MakeLayout(dtype, SizeVector{count}));
}

inline void AddMatrix(const Matrix& to, const Matrix& from) {
  const MapLoop add = ActiveLoops().map(Map::kAdd, to.dtype);
  for (int64_t row = 0; row < to.rows; ++row) {
    Apply(add, to.At(row), {to.At(row), from.At(row)}, 0, to.cols);
  }
}

// Where to compute a row-major result in `dtype`.
class DenseResult {
 public:
  DenseResult(const KrValue& result, KrDType dtype)
      : result_(result.as.tensor),
        wide_(DTypeOf(result_) == dtype
                  ? Tensor::Share(result_)
                  : NewTensor(result_->device, MakeLayout(dtype, ShapeOf(result_)))) {}

  const KrTensor* get() const { return wide_.get(); }
  void Finish() const {
    if (wide_.get() != result_) CopyTensor(result_, Borrow(wide_));
  }

 private:
  KrTensor* result_;
  Tensor wide_;
};

// A row-major tensor as a matrix of so many columns, which cannot be 0.
inline Matrix RowsOf(const KrTensor* x, int64_t cols) {
  return Matrix::Dense(kr_tensor_data(x), DTypeOf(x), x->numel / cols, cols);
}

}  // namespace keyrail::cpu
