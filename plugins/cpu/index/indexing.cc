// Kernels of gather, scatter_add and arange.
#include <cstring>

#include "plugins/cpu/index/picks.h"
#include "plugins/cpu/kernels.h"
#include "plugins/cpu/pointwise/map.h"

namespace keyrail::cpu {
namespace {

// Checks each index as it goes, which saves a pass over them. False if one is out of range.
template <int kSize, bool kDense>
bool GatherElements(std::byte* to, const std::byte* from, Picks picks, bool is_signed,
                    int64_t begin, int64_t end) {
  const uint64_t size = picks.size;
  const int64_t stride = kDense ? kSize : picks.stride;
#pragma GCC unroll 4
  for (int64_t i = begin; i < end; ++i) {
    uint64_t index = picks.indices[i];
    if (index >= size) [[unlikely]] {
      index += size;
      if (!is_signed || index >= size) return false;
    }
    std::memcpy(to + i * kSize, from + static_cast<int64_t>(index) * stride, kSize);
  }
  return true;
}

void Gather(KrCall& /*call*/, const KrValue* args, KrValue* results) {
  const KrTensor* in = args[0].as.tensor;
  const KrTensor* out = results[0].as.tensor;
  const int axis = AxisOf(args[2], in);
  const Tensor indices = RowMajor(args[1].as.tensor, KR_DTYPE_INT64);
  const int64_t count = indices->numel;
  const Picks picks = {DataOf<int64_t>(indices.get()), in->dl.shape[axis], ByteStride(in, axis)};
  const bool is_signed = DTypeOf(args[1].as.tensor) != KR_DTYPE_UINT64;
  if (out->numel == 0) return CheckIndices(picks, count, is_signed, axis);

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
  if (slice != 1) CheckIndices(picks, count, is_signed, axis);
  decltype(&GatherElements<1, true>) gather_elements = nullptr;
  VisitItemSize(in->itemsize, [&]<int kSize>() {
    gather_elements =
        picks.stride == kSize ? GatherElements<kSize, true> : GatherElements<kSize, false>;
  });

  // Copies the slices `begin` to `end` of one position of the axes before.
  const auto gather = [&](std::byte* to, const Matrix& from, int64_t begin, int64_t end) {
    if (slice == 1) {
      if (gather_elements(to, from.data, picks, is_signed, begin, end)) return;
      return CheckIndices(picks, count, is_signed, axis);
    }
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

// Adds in the order of the indices, so that the sums do not depend on the threads.
template <typename T>
void AddSlices(const KrTensor* sums, const KrTensor* values, Picks picks, int64_t count) {
  const int64_t inner = picks.stride;
  const int64_t outer = sums->numel / (picks.size * inner);
  ParallelFor(outer, (count + picks.size) * inner, [&](int64_t begin, int64_t end) {
    T* to = DataOf<T>(sums) + begin * picks.size * inner;
    const T* from = DataOf<T>(values) + begin * count * inner;
    std::fill_n(to, (end - begin) * picks.size * inner, T{0});
    for (int64_t block = begin; block < end; ++block, to += picks.size * inner) {
      for (int64_t i = 0; i < count; ++i, from += inner) {
        T* slice = to + picks.Offset(i);
        for (int64_t k = 0; k < inner; ++k) slice[k] += from[k];
      }
    }
  });
}

void ScatterAdd(KrCall& /*call*/, const KrValue* args, KrValue* results) {
  KrTensor* out = results[0].as.tensor;
  const int axis = AxisOf(args[2], out);
  const Tensor indices = RowMajor(args[1].as.tensor, KR_DTYPE_INT64);
  const Picks picks = {DataOf<int64_t>(indices.get()), out->dl.shape[axis], out->dl.strides[axis]};
  CheckIndices(picks, indices->numel, DTypeOf(args[1].as.tensor) != KR_DTYPE_UINT64, axis);
  if (out->numel == 0) return;
  const bool half = IsHalf(DTypeOf(out));
  const KrDType dtype = half ? KrDType{KR_DTYPE_FLOAT32} : DTypeOf(out);
  const Tensor sums =
      half ? NewTensor(out->device, MakeLayout(dtype, ShapeOf(out))) : Tensor::Share(out);
  const Tensor values = RowMajor(args[0].as.tensor, dtype);
  const auto add = dtype == KR_DTYPE_FLOAT32 ? AddSlices<float> : AddSlices<double>;
  add(sums.get(), values.get(), picks, indices->numel);
  if (!half) return;
  CopyMatrix(Matrix::Dense(DataOf<void>(out), DTypeOf(out), 1, out->numel),
             Matrix::Dense(DataOf<void>(sums.get()), dtype, 1, out->numel));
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
  registrar.DeviceKernel("gather", kDevice, 3, kKernel<Gather>, KR_KERNEL_RAW_OPERANDS,
                         kEveryDType);
  registrar.DeviceKernel("scatter_add", kDevice, 4, kKernel<ScatterAdd>);
  registrar.DeviceKernel("arange", kDevice, 5, kKernel<Arange>);
}

}  // namespace keyrail::cpu
