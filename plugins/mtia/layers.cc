// Softmax and layer norm. Each processing element takes whole lines.
#include "plugins/mtia/kernels.h"

namespace keyrail::mtia {
namespace {

enum class Layer { kSoftmax, kLogSoftmax, kNorm };

constexpr int64_t kOperationsPerElement = 8;
// A line, its result, and a norm's weight and bias, each as float32.
constexpr int64_t kLongestStagedLine = kLocalBytes / 4 / sizeof(float);

struct Normalize {
  Buffer in;
  Buffer out;
  Buffer weight;
  Buffer bias;
  Factors shape;  // A line runs along the middle.
  double eps;
  Layer layer;

  // Lines of float32 along the last axis stream through the engine as they lie.
  bool needs_staging() const { return shape.inner > 1 || IsHalf(in.dtype); }

  void Run(Chip& chip) const {
    const loops::LayerLoops& engine = ActiveLoops().layer[KR_DTYPE_FLOAT32];
    const auto room = [&] { return chip.Local<float>(needs_staging() ? shape.middle : 0); };
    const auto vector = [&](const Buffer& given) -> const void* {
      return given.present() ? Staged(given.Read(chip), KR_DTYPE_FLOAT32, room()).data : nullptr;
    };
    const void* factors = vector(weight);
    const void* terms = vector(bias);
    const Matrix source = in.Read(chip);
    const Matrix target = out.Write(chip);
    float* given = room();
    float* computed = room();
    chip.Spread(shape.outer * shape.inner, 1, kOperationsPerElement * shape.middle,
                [&](int64_t index, int64_t /*count*/) {
                  const Matrix x = Staged(shape.Line(source, index), KR_DTYPE_FLOAT32, given);
                  const Matrix y = StandIn(shape.Line(target, index), KR_DTYPE_FLOAT32, computed);
                  if (layer == Layer::kNorm) {
                    engine.layer_norm(y.data, x.data, factors, terms, eps, x.cols);
                  } else {
                    (layer == Layer::kSoftmax ? engine.softmax : engine.log_softmax)(y.data, x.data,
                                                                                     x.cols);
                  }
                  WriteBack(shape.Line(target, index), y);
                });
  }
};

template <Layer kLayer>
void LaunchLayer(KrCall& call, const KrValue* args, KrValue* results) {
  Normalize command = {.in = Buffer::Of(args[0]), .out = Buffer::Of(results[0]), .layer = kLayer};
  command.shape = Factors::Around(args[0].as.tensor, kLayer == Layer::kNorm ? kr_int(-1) : args[1]);
  if constexpr (kLayer == Layer::kNorm) {
    command.weight = Buffer::Of(args[1]);
    command.bias = Buffer::Of(args[2]);
    command.eps = args[3].as.f;
  }
  if (command.needs_staging() && command.shape.middle > kLongestStagedLine) {
    Fail(KR_ERROR_DECLINED, "a line of ", command.shape.middle, " does not fit in local memory");
  }
  Launch(call, command);
}

}  // namespace

void RegisterLayers(const Registrar& registrar) {
  const auto add = [&](const char* op, int num_args, KrKernel kernel) {
    registrar.DeviceKernel(op, kDevice, num_args, kernel, KR_KERNEL_CONTIGUOUS, kFloatDTypes);
  };
  add("softmax", 2, kKernel<LaunchLayer<Layer::kSoftmax>>);
  add("log_softmax", 2, kKernel<LaunchLayer<Layer::kLogSoftmax>>);
  add("layer_norm", 4, kKernel<LaunchLayer<Layer::kNorm>>);
}

}  // namespace keyrail::mtia
