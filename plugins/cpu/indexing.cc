// Kernels of gather and arange.
#include <bit>
#include <cstring>

#include "plugins/cpu/kernels.h"
#include "plugins/cpu/map.h"

namespace keyrail::cpu {
namespace {

// The positions that indices pick along one axis.
struct Picks {
  const int64_t* indices;
  int64_t size;
  int64_t stride;

  int64_t Offset(int64_t i) const { return (indices[i] + (indices[i] < 0 ? size : 0)) * stride; }
};

// Unsigned indices that look negative as int64_t are huge.
void CheckIndices(const Picks& picks, int64_t count, bool is_signed, int axis) {
  const auto outside = [low = is_signed ? -picks.size : 0, high = picks.size](int64_t index) {
    return index < low || index >= high;
  };
  ParallelFor(count, 2, [&](int64_t begin, int64_t end) {
    if (std::none_of(picks.indices + begin, picks.indices + end, outside)) return;
    // Whichever thread gets here, the message names the first.
    const int64_t index = *std::find_if(picks.indices, picks.indices + end, outside);
    Fail(KR_ERROR_INDEX, "index ", is_signed ? Concat(index) : Concat(static_cast<uint64_t>(index)),
         " is out of range for axis ", axis, " of size ", picks.size);
  });
}

template <int kSize>
void GatherElements(std::byte* to, const std::byte* from, Picks picks, int64_t begin, int64_t end) {
  for (int64_t i = begin; i < end; ++i) std::memcpy(to + i * kSize, from + picks.Offset(i), kSize);
}

void Gather(KrCall& /*call*/, const KrValue* args, KrValue* results) {
  const KrTensor* in = args[0].as.tensor;
  const KrTensor* out = results[0].as.tensor;
  const int axis = AxisOf(args[2], in);
  const Tensor indices = RowMajor(args[1].as.tensor, KR_DTYPE_INT64);
  const int64_t count = indices->numel;
  const Picks picks = {DataOf<int64_t>(indices.get()), in->dl.shape[axis], ByteStride(in, axis)};
  CheckIndices(picks, count, DTypeOf(args[1].as.tensor) != KR_DTYPE_UINT64, axis);

  // Each index picks a slice, which is a stack of matrices.
  Nest<1> before;
  Nest<1> stack;
  for (int i = 0; i < RankOf(in); ++i) {
    if (i != axis) (i < axis ? before : stack).Push({in->dl.shape[i], {ByteStride(in, i)}});
  }
  stack.Coalesce();
  const int64_t slice = stack.count();
  const Axis<1> cols = stack.TakeInnermost();
  const Axis<1> rows = stack.TakeInnermost();
  const Matrix source = {DataOf<std::byte>(in), DTypeOf(in),    rows.size, cols.size,
                         rows.strides[0],       cols.strides[0]};
  const int64_t slice_bytes = slice * in->itemsize;
  constexpr decltype(&GatherElements<1>) kBySize[] = {GatherElements<1>, GatherElements<2>,
                                                      GatherElements<4>, GatherElements<8>,
                                                      GatherElements<16>};

  // Copies the slices `begin` to `end` of one position of the axes before.
  const auto gather = [&](std::byte* to, const Matrix& from, int64_t begin, int64_t end) {
    if (slice == 1)
      return kBySize[std::countr_zero(in->itemsize)](to, from.data, picks, begin, end);
    for (int64_t i = begin; i < end; ++i) {
      if (stack.rank() == 0 && from.IsDense()) {
        std::memcpy(to + i * slice_bytes, from.data + picks.Offset(i), slice_bytes);
        continue;
      }
      Matrix target = Matrix::Dense(to + i * slice_bytes, from.dtype, from.rows, from.cols);
      for (int64_t k = 0; k < stack.count(); ++k, target.data = target.At(target.rows)) {
        CopyMatrix(target, from.Shifted(picks.Offset(i) + stack.OffsetsAt(k)[0]));
      }
    }
  };
  ParallelFor(before.count() * count, slice + 4, [&](int64_t begin, int64_t end) {
    for (int64_t outer = begin / count; outer * count < end; ++outer) {
      const int64_t first = outer * count;
      gather(DataOf<std::byte>(out) + first * slice_bytes,
             source.Shifted(before.OffsetsAt(outer)[0]), std::max<int64_t>(begin - first, 0),
             std::min(end - first, count));
    }
  });
}

// Computes in T, which is uint64_t for integers, so that they wrap, or double.
template <typename T>
void FillRange(const KrTensor* out, T start, T step, KrDType dtype) {
  constexpr int64_t kPiece = 256;
  const Matrix all = Matrix::Dense(DataOf<void>(out), DTypeOf(out), 1, out->numel);
  ParallelFor(all.cols, 2, [&](int64_t begin, int64_t end) {
    T piece[kPiece];
    for (int64_t first = begin; first < end; first += kPiece) {
      const int64_t count = std::min(kPiece, end - first);
      for (int64_t i = 0; i < count; ++i) piece[i] = start + static_cast<T>(first + i) * step;
      CopyMatrix(all.Cols(first, count), Matrix::Dense(piece, dtype, 1, count));
    }
  });
}

void Arange(KrCall& /*call*/, const KrValue* args, KrValue* results) {
  const KrTensor* out = results[0].as.tensor;
  const KrValue start = args[1].tag == KR_NONE ? kr_int(0) : args[0];
  const KrValue step = out->numel > 1 ? args[2] : kr_int(0);  // One never taken may be infinite.
  if (start.tag == KR_FLOAT || step.tag == KR_FLOAT || IsInexact(DTypeOf(out))) {
    FillRange(out, NumberAs<double>(start), NumberAs<double>(step), KR_DTYPE_FLOAT64);
  } else {
    FillRange(out, start.as.u, step.as.u, KR_DTYPE_INT64);
  }
}

}  // namespace

void RegisterIndexing(const Registrar& registrar) {
  registrar.DeviceKernel("gather", kDevice, 3, kKernel<Gather>, KR_KERNEL_RAW_OPERANDS);
  registrar.DeviceKernel("arange", kDevice, 5, kKernel<Arange>);
}

}  // namespace keyrail::cpu
