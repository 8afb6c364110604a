// The kernel of cross_entropy.
#include <optional>
#include <span>
#include <vector>

#include "plugins/cpu/nn/labels.h"

namespace keyrail::cpu {
namespace {

// The samples of the logits and of the target, whose classes lie along one axis.
struct Samples {
  Nest<2> nest;
  Matrix logits;  // Of the first sample.
  Matrix probabilities;

  // `target` is null for labels.
  Samples(const KrTensor* in, const KrTensor* target) {
    const int axis = RankOf(in) > 1 ? 1 : 0;
    const KrTensor* other = target != nullptr ? target : in;
    for (int i = 0; i < RankOf(in); ++i) {
      if (i != axis) nest.Push({in->dl.shape[i], {ByteStride(in, i), ByteStride(other, i)}});
    }
    nest.Coalesce();
    const auto line = [axis](const KrTensor* x) -> Matrix {
      return {DataOf<std::byte>(x), DTypeOf(x), 1, x->dl.shape[axis], 0, ByteStride(x, axis)};
    };
    logits = line(in);
    probabilities = line(other);
  }
};

// Each sample's loss, or 0 if it is ignored. `weights` has one element for each class.
template <typename T>
void FindLosses(const KrValue* args, KrDType dtype, const Samples& samples,
                const std::optional<Labels>& labels, std::span<const double> weights,
                std::span<double> losses) {
  const auto classes = std::ssize(weights);
  if (classes == 0) return;
  const double smoothing = args[5].as.f;
  const auto log_softmax = ActiveLoops().layer[dtype].log_softmax;
  ParallelFor(std::ssize(losses), 8 * classes + 64, [&](int64_t begin, int64_t end) {
    Scratch scratch[2];
    T* logs = NewMatrix(dtype, 1, classes, scratch[0]).At<T>(0);
    for (int64_t i = begin; i < end; ++i) {
      if (labels && (*labels)[i] == args[3].as.i) continue;
      const auto [to_logits, to_target] = samples.nest.OffsetsAt(i);
      log_softmax(logs, StageInput(samples.logits.Shifted(to_logits), dtype, scratch[1]).data,
                  classes);
      double gain = 0;
      if (labels) {
        gain = weights[(*labels)[i]] * logs[(*labels)[i]];
      } else {
        const Matrix given =
            StageInput(samples.probabilities.Shifted(to_target), dtype, scratch[1]);
        for (int64_t c = 0; c < classes; ++c) gain += weights[c] * logs[c] * given.At<T>(0)[c];
      }
      losses[i] -= (1 - smoothing) * gain;
      if (smoothing == 0) continue;
      double spread = 0;
      for (int64_t c = 0; c < classes; ++c) spread += weights[c] * logs[c];
      losses[i] -= smoothing * spread / static_cast<double>(classes);
    }
  });
}

double Total(std::span<double> values) {
  double total = 0;
  if (values.empty()) return total;
  ActiveLoops()
      .fold(Fold::kSum, KR_DTYPE_FLOAT64)
      .rows(Matrix::Dense(values.data(), KR_DTYPE_FLOAT64, 1, std::ssize(values)), 0,
            {&total, nullptr});
  return total;
}

void CrossEntropy(KrCall& /*call*/, const KrValue* args, KrValue* results) {
  const KrTensor* out = results[0].as.tensor;
  KrTensor* target = args[1].as.tensor;
  const Samples samples(args[0].as.tensor, IsInexact(DTypeOf(target)) ? target : nullptr);
  const int64_t classes = samples.logits.cols;
  std::optional<Labels> labels;
  if (!IsInexact(DTypeOf(target)))
    labels.emplace(target).CheckBelow(classes, "label", args[3].as.i);
  const auto as_row = [](std::vector<double>& values) {
    return Matrix::Dense(values.data(), KR_DTYPE_FLOAT64, 1, std::ssize(values));
  };
  std::vector<double> weights(classes, 1);
  if (args[2].tag != KR_NONE) CopyMatrix(as_row(weights), RepeatedRow(args[2].as.tensor, 1));
  std::vector<double> values(samples.nest.count());
  VisitLayerDType(LayerDType(out), [&]<typename T>() {
    FindLosses<T>(args, LayerDType(out), samples, labels, weights, values);
  });

  const Matrix result = Matrix::Dense(kr_tensor_data(out), DTypeOf(out), 1, out->numel);
  if (StringOf(args[4]) == "none") return CopyMatrix(result, as_row(values));
  double loss = Total(values);
  if (StringOf(args[4]) == "mean") {
    for (int64_t i = 0; i < std::ssize(values); ++i) {
      values[i] = !labels ? 1 : ((*labels)[i] == args[3].as.i ? 0 : weights[(*labels)[i]]);
    }
    loss /= Total(values);
  }
  CopyMatrix(result, Matrix::Dense(&loss, KR_DTYPE_FLOAT64, 1, 1));
}

}  // namespace

void RegisterLosses(const Registrar& registrar) {
  registrar.DeviceKernel("cross_entropy", kDevice, 6, kKernel<CrossEntropy>,
                         KR_KERNEL_RAW_OPERANDS);
}

}  // namespace keyrail::cpu
