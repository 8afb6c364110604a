// Kernels that normalise along one axis: softmax, log_softmax and layer_norm.
#include "plugins/cpu/kernels.h"
#include "plugins/cpu/lines.h"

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
