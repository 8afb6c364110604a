// Kernels that normalise along one axis: softmax, log_softmax, and the norms.
#include <cmath>

#include "plugins/cpu/common/lines.h"
#include "plugins/cpu/index/blocks.h"
#include "plugins/cpu/nn/channel_factors.h"
#include "plugins/cpu/nn/layers.h"
#include "plugins/cpu/nn/rms_row.h"

namespace keyrail::cpu {
namespace {

// Calls `normalize(out, in, count)` for each line along `axis`, as dense runs of `dtype`.
template <typename Normalize>
void ForEachLine(const KrTensor* out, const KrTensor* in, int axis, KrDType dtype, int cost,
                 const Normalize& normalize) {
  Lines(out, in, axis).ForEach(dtype, dtype, cost, normalize);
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
  Scratch scratch[2];
  const void* weight = StageVector(args[1], dtype, scratch[0]);
  const void* bias = StageVector(args[2], dtype, scratch[1]);
  const auto loop = ActiveLoops().layer[dtype].layer_norm;
  ForEachLine(out, in, RankOf(in) - 1, dtype, /*cost=*/3,
              [&](void* y, const void* x, int64_t count) {
                loop(y, x, weight, bias, args[3].as.f, count);
              });
}

// A group is one run of elements. It is still in the cache when its channels are scaled.
void GroupNorm(KrCall& /*call*/, const KrValue* args, KrValue* results) {
  const KrTensor* in = args[0].as.tensor;
  const KrTensor* out = results[0].as.tensor;
  const KrDType dtype = LayerDType(out);
  const int64_t groups = args[1].as.i;
  const int64_t lines = in->dl.shape[0] * groups;
  const int64_t count = in->numel / lines;
  const int64_t channels = in->dl.shape[1] / groups;
  const int64_t area = count / channels;
  const LayerLoops& loops = ActiveLoops().layer[dtype];
  // Short channels are not worth a call each, so their factors are repeated for each element.
  const bool by_element = area <= 64;
  Scratch vectors[2];
  const auto stage = [&](int i) -> Matrix {
    if (args[2 + i].tag == KR_NONE) return {};
    const Matrix repeated = RepeatedRow(args[2 + i].as.tensor, by_element ? area : 1);
    return DenseCopy(repeated.Transposed(), dtype, vectors[i]);
  };
  const Matrix weight = stage(0);
  const Matrix bias = stage(1);
  const Matrix from = Matrix::Dense(DataOf<std::byte>(in), DTypeOf(in), lines, count);
  const Matrix to = Matrix::Dense(DataOf<std::byte>(out), DTypeOf(out), lines, count);
  VisitLayerDType(dtype, [&]<typename T>() {
    const auto factor = [](const Matrix& factors, int64_t channel, const T* otherwise) {
      return factors.data != nullptr ? factors.At<T>(channel) : otherwise;
    };
    const T zero = 0;
    const T one = 1;
    ParallelFor(lines, count * 4, [&](int64_t begin, int64_t end) {
      Scratch scratch[2];
      for (int64_t line = begin; line < end; ++line) {
        const Matrix x = StageInput(from.Rows(line, 1), dtype, scratch[0]);
        const Matrix y = StageOutput(to.Rows(line, 1), dtype, scratch[1]);
        const int64_t first = line % groups * channels;
        loops.layer_norm(y.data, x.data, by_element ? factor(weight, first, nullptr) : nullptr,
                         by_element ? factor(bias, first, nullptr) : nullptr, args[4].as.f, count);
        for (int64_t i = 0; !by_element && i < channels; ++i) {
          const void* const mean_scale_bias[] = {&zero, factor(weight, first + i, &one),
                                                 factor(bias, first + i, &zero)};
          T* const run = y.At<T>(0) + i * area;
          loops.standardize(run, run, mean_scale_bias, /*repeated=*/true, area);
        }
        FinishOutput(to.Rows(line, 1), y);
      }
    });
  });
}

void RmsNorm(KrCall& /*call*/, const KrValue* args, KrValue* results) {
  const KrTensor* in = args[0].as.tensor;
  const KrTensor* out = results[0].as.tensor;
  const KrDType dtype = LayerDType(out);
  Scratch scratch;
  const void* weight = StageVector(args[1], dtype, scratch);
  const double eps = RmsEpsilon(args[2], dtype);
  const auto loop = dtype == KR_DTYPE_FLOAT32 ? NormalizeByRms<float> : NormalizeByRms<double>;
  ForEachLine(out, in, RankOf(in) - 1, dtype, /*cost=*/3,
              [&](void* y, const void* x, int64_t count) { loop(y, x, weight, eps, count); });
}

void BatchNorm(KrCall& /*call*/, const KrValue* args, KrValue* results) {
  const KrTensor* out = results[0].as.tensor;
  const KrDType dtype = LayerDType(out);
  const auto standardize = ActiveLoops().layer[dtype].standardize;
  SizeVector channel_steps = SizeVector::Filled(RankOf(out), 0);
  channel_steps[1] = 1;
  Scratch scratch;
  const Matrix factors = NewMatrix(dtype, 3, out->dl.shape[1], scratch);
  FindChannelFactors(args + 1, factors);
  ForEachBlock(out, args[0].as.tensor, channel_steps, dtype, /*cost=*/1, [&](const Block& block) {
    for (int64_t row = 0; row < block.out.rows; ++row) {
      const int64_t c = block.index + row * block.row_step;
      const void* const by_channel[] = {factors.At(0, c), factors.At(1, c), factors.At(2, c)};
      standardize(block.out.At(row), block.in.At(row), by_channel, block.col_step == 0,
                  block.out.cols);
    }
  });
}

}  // namespace

void RegisterNormalizations(const Registrar& registrar) {
  constexpr uint32_t kFlags = KR_KERNEL_RAW_OPERANDS;
  registrar.DeviceKernel("softmax", kDevice, 2, kKernel<Softmax<&LayerLoops::softmax>>, kFlags);
  registrar.DeviceKernel("log_softmax", kDevice, 2, kKernel<Softmax<&LayerLoops::log_softmax>>,
                         kFlags);
  registrar.DeviceKernel("layer_norm", kDevice, 4, kKernel<LayerNorm>, kFlags);
  registrar.DeviceKernel("group_norm", kDevice, 5, kKernel<GroupNorm>,
                         kFlags | KR_KERNEL_CONTIGUOUS);
  registrar.DeviceKernel("rms_norm", kDevice, 3, kKernel<RmsNorm>, kFlags);
  registrar.DeviceKernel("batch_norm", kDevice, 6, kKernel<BatchNorm>, kFlags);
}

}  // namespace keyrail::cpu
