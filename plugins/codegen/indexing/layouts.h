// Bringing operands into the layouts that the kernels of this folder want.
#pragma once

#include <bit>

#include "keyrail/sdk/call.h"
#include "plugins/codegen/pointwise/pointwise.h"

namespace keyrail::codegen {

// A contiguous tensor of the dtype with the elements of a tensor or a number. It copies if it must.
inline Tensor DenseAs(const Queue& queue, const KrValue& operand, KrDType dtype) {
  KrTensor* given = TensorOf(operand);
  if (given != nullptr && DTypeOf(given) == dtype && IsContiguous(given)) {
    return Tensor::Share(given);
  }
  Tensor dense = NewTensor(queue.target().device(),
                           MakeLayout(dtype, given != nullptr ? ShapeOf(given) : Sizes()));
  if (dense->numel > 0) Copy(queue, dense.get(), operand);
  return dense;
}

// The same as a vector.
inline Tensor DenseVectorAs(const Queue& queue, const KrValue& operand, KrDType dtype) {
  const Tensor dense = DenseAs(queue, operand, dtype);
  return NewView(dense.get(),
                 MakeLayout(dtype, SizeVector{dense->numel}, {}, dense->layout.offset));
}

// A contiguous copy if it has more axes than a kernel takes, so that they merge.
inline Tensor WithFewAxes(const Queue& queue, const KrTensor* x) {
  const KrValue given = Borrow(x);
  return RankOf(x) > kMaxRank ? DenseAs(queue, given, DTypeOf(x)) : Tensor::Share(given.as.tensor);
}

// For a kernel that moves the bits of its first `moved` operands. If these are dense along the
// innermost axis, and the others do not change along it, neighbouring elements become one, as wide
// as their alignment allows. `misfit` has the bits of every address and offset that is not in the
// nest. Gives the elements' new size.
template <int N>
int64_t WidenElements(Nest<N>& nest, int moved, int64_t itemsize, uint64_t misfit) {
  strided::Axis<N> line = nest.TakeInnermost();
  bool is_dense = true;
  for (int k = 0; k < N; ++k) is_dense &= line.strides[k] == (k < moved ? itemsize : 0);
  int64_t size = itemsize;
  if (is_dense) {
    for (int i = 0; i < nest.rank(); ++i) {
      for (int k = 0; k < moved; ++k) misfit |= nest[i].strides[k];
    }
    size = int64_t{1} << std::countr_zero(misfit | (line.size * itemsize) | kPackBytes);
    line.size = line.size * itemsize / size;
    std::fill_n(line.strides.begin(), moved, size);
  }
  nest.Push(line);
  return size;
}

}  // namespace keyrail::codegen
