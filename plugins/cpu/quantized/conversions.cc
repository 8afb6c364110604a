// quantize and dequantize. Each thread converts a few thousand elements at a time.

#include "libs/failed_check/failed_check.h"
#include "libs/loops/quantize.h"
#include "libs/quantized/search.h"
#include "plugins/cpu/common/staging.h"
#include "plugins/cpu/kernels.h"
#include "plugins/cpu/nn/dense.h"

namespace keyrail::cpu {
namespace {

constexpr int64_t kConvertedAtOnce = 4096;

void Quantize(KrCall& /*call*/, const KrValue* args, KrValue* results) {
  const KrTensor* x = args[0].as.tensor;
  const int bits = static_cast<int>(args[1].as.i);
  const int64_t size = args[2].as.i;
  const int last = RankOf(x) - 1;
  // The groups of x, in the order of the results.
  Nest<1> outer;
  for (int i = 0; i < last; ++i) outer.Push({x->dl.shape[i], {ByteStride(x, i)}});
  outer.Push({x->dl.shape[last] / size, {ByteStride(x, last) * size}});
  outer.Coalesce();
  const Axis<1> inner = outer.TakeInnermost();
  const Matrix run = {DataOf<std::byte>(x), DTypeOf(x),         inner.size, size,
                      inner.strides[0],     ByteStride(x, last)};

  const int64_t height = std::clamp<int64_t>(kConvertedAtOnce / size, 1, run.rows);
  const int64_t blocks = CeilDiv(run.rows, height);
  const int64_t work = height * size * 4 * quantized::kProposals;
  ParallelFor(outer.count() * blocks, work, [&](int64_t begin, int64_t end) {
    Scratch scratch;
    for (int64_t i = begin; i < end; ++i) {
      const int64_t row = i % blocks * height;
      const Matrix groups = run.Shifted(outer.OffsetsAt(i / blocks)[0]).Rows(row, height);
      const int64_t first = i / blocks * run.rows + row;
      const int64_t refused =
          QuantizeGroups(StageInput(groups, KR_DTYPE_FLOAT32, scratch), groups.dtype, bits,
                         DataOf<std::byte>(results[0].as.tensor) + first * (size * bits / 8),
                         DataOf<Float16>(results[1].as.tensor) + first);
      if (refused < 0) continue;
      Fail(KR_ERROR_VALUE, failed_check::Describe(quantized::kRefusal, groups.dtype,
                                                  groups.At(refused / size, refused % size)));
    }
  });
}

void Dequantize(KrCall& /*call*/, const KrValue* args, KrValue* results) {
  const Matrix out = RowsOf(results[0].as.tensor, results[0].as.tensor->numel);
  const Matrix scales = RowsOf(args[1].as.tensor, args[1].as.tensor->numel);
  const Matrix offsets = args[3].tag != KR_NONE ? RowsOf(args[3].as.tensor, scales.cols) : Matrix{};
  const QuantizedWeight weight = {DataOf<std::byte>(args[0].as.tensor), scales, offsets,
                                  static_cast<int>(args[2].as.i), out.cols / scales.cols};
  ParallelFor(CeilDiv(out.cols, kConvertedAtOnce), kConvertedAtOnce,
              [&](int64_t begin, int64_t end) {
                Scratch scratch;
                for (int64_t i = begin; i < end; ++i) {
                  const Matrix to = out.Cols(i * kConvertedAtOnce, kConvertedAtOnce);
                  const Matrix staged = StageOutput(to, KR_DTYPE_FLOAT32, scratch);
                  DequantizeRun(staged.At<float>(0), weight, i * kConvertedAtOnce, to.cols);
                  FinishOutput(to, staged);
                }
              });
}

}  // namespace

void RegisterQuantizedConversions(const Registrar& registrar) {
  registrar.DeviceKernel("quantize", kDevice, 3, kKernel<Quantize>);
  registrar.DeviceKernel("dequantize", kDevice, 5, kKernel<Dequantize>, KR_KERNEL_CONTIGUOUS);
}

}  // namespace keyrail::cpu
