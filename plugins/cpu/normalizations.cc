// Kernels that normalise along one axis: softmax, log_softmax and layer_norm.
#include "plugins/cpu/kernels.h"
#include "plugins/cpu/staging.h"
#include "plugins/cpu/thread_pool.h"

namespace keyrail::cpu {
namespace {

// Calls `normalize(out, in, count)` for each line along `axis`, as dense runs of `dtype`.
template <typename Normalize>
void ForEachLine(const KrTensor* out, const KrTensor* in, int axis, KrDType dtype, int cost,
                 const Normalize& normalize) {
  Nest<2> outer;
  for (int i = 0; i < RankOf(in); ++i) {
    if (i != axis) outer.Push({in->dl.shape[i], {ByteStride(out, i), ByteStride(in, i)}});
  }
  outer.Coalesce();
  const Axis<2> rows = outer.TakeInnermost();
  const auto lines = [&](const KrTensor* tensor, int64_t row_stride) {
    const bool scalar = RankOf(tensor) == 0;
    return Matrix{DataOf<std::byte>(tensor),
                  DTypeOf(tensor),
                  rows.size,
                  scalar ? 1 : tensor->dl.shape[axis],
                  row_stride,
                  scalar ? 0 : ByteStride(tensor, axis)};
  };
  const Matrix to = lines(out, rows.strides[0]);
  const Matrix from = lines(in, rows.strides[1]);

  // Strided lines are staged several at a time, so as to use the whole of each cache line.
  const bool strided = !to.HasDenseRows() || !from.HasDenseRows();
  const int64_t fewest = strided ? std::clamp<int64_t>(256 * 1024 / to.cols, 1, 16) : 1;
  const int64_t height = std::min(rows.size, std::max(fewest, 2048 / to.cols));
  const int64_t blocks = CeilDiv(rows.size, height);
  ParallelFor(outer.count() * blocks, height * to.cols * cost, [&](int64_t begin, int64_t end) {
    Scratch in_scratch;
    Scratch out_scratch;
    for (int64_t i = begin; i < end; ++i) {
      const auto [to_out, to_in] = outer.OffsetsAt(i / blocks);
      const int64_t first = i % blocks * height;
      const Matrix target = to.Shifted(to_out).Rows(first, height);
      const Matrix x = StageInput(from.Shifted(to_in).Rows(first, height), dtype, in_scratch);
      const Matrix y = StageOutput(target, dtype, out_scratch);
      for (int64_t row = 0; row < y.rows; ++row) normalize(y.At(row), x.At(row), y.cols);
      FinishOutput(target, y);
    }
  });
}

template <auto kLoop>
void Softmax(KrCall& /*call*/, const KrValue* args, KrValue* results) {
  const KrTensor* in = args[0].as.tensor;
  const KrTensor* out = results[0].as.tensor;
  const KrDType dtype = LayerDType(out);
  ForEachLine(out, in, AxisOf(args[1], in), dtype, /*cost=*/8, ActiveLoops().layer[dtype].*kLoop);
}

void LayerNorm(KrCall& /*call*/, const KrValue* args, KrValue* results) {
  const KrTensor* in = args[0].as.tensor;
  const KrTensor* out = results[0].as.tensor;
  const KrDType dtype = LayerDType(out);
  const auto stage = [&](const KrValue& value, Scratch& scratch) -> const void* {
    if (value.tag == KR_NONE) return nullptr;
    return StageInput(RepeatedRow(value.as.tensor, 1), dtype, scratch).data;
  };
  Scratch scratch[2];
  const void* weight = stage(args[1], scratch[0]);
  const void* bias = stage(args[2], scratch[1]);
  const auto loop = ActiveLoops().layer[dtype].layer_norm;
  ForEachLine(out, in, RankOf(in) - 1, dtype, /*cost=*/3,
              [&](void* y, const void* x, int64_t count) {
                loop(y, x, weight, bias, args[3].as.f, count);
              });
}

}  // namespace

void RegisterNormalizations(const Registrar& registrar) {
  constexpr uint32_t kFlags = KR_KERNEL_RAW_OPERANDS;
  registrar.DeviceKernel("softmax", kDevice, 2, kKernel<Softmax<&LayerLoops::softmax>>, kFlags);
  registrar.DeviceKernel("log_softmax", kDevice, 2, kKernel<Softmax<&LayerLoops::log_softmax>>,
                         kFlags);
  registrar.DeviceKernel("layer_norm", kDevice, 4, kKernel<LayerNorm>, kFlags);
}

}  // namespace keyrail::cpu
