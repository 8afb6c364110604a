// Kernels for the gradients of the norms. Each finishes with the elements that share a mean while
// they are in the cache.
#include <cmath>
#include <limits>
#include <vector>

#include "libs/loops/deviations.h"
#include "plugins/cpu/nn/dense.h"

namespace keyrail::cpu {
namespace {

// x is normalised as (x - centre - error) * scale. The error is what rounding took from the mean.
struct Statistics {
  double centre;
  double error;
  double scale;

  // From the sums with x - centre.
  double TimesNormalized(DeviationSums sums) const {
    return (sums.times_deviation - error * sums.plain) * scale;
  }
  // What is added to the weighted gradient before it is scaled. The two are means over the unit, of
  // the weighted gradient and of that times the normalised x.
  Affine Correction(double plain, double along) const {
    const double slope = -scale * along;
    return {slope, -plain - slope * error};
  }
};

// The arguments, row-major. A unit is the elements that share a mean.
class NormOperands {
 public:
  // `options` are (weight, eps), and then (mean, scale) if the norm `centres`.
  NormOperands(const KrValue* args, const KrValue* options, KrValue* results, bool centres)
      : dtype(LayerDType(results[0].as.tensor)),
        gradient(Dense(args[0])),
        x(Dense(args[1])),
        weight(Dense(options[0])),
        out(results[0], dtype),
        centres_(centres),
        eps_(options[1].tag != KR_NONE   ? options[1].as.f
             : dtype == KR_DTYPE_FLOAT32 ? std::numeric_limits<float>::epsilon()
                                         : std::numeric_limits<double>::epsilon()),
        means_(centres ? Dense(options[2]) : nullptr),
        scales_(centres ? Dense(options[3]) : nullptr),
        results_(results) {
    if (x->numel == 0) LeaveToDecomposition("an empty input");
  }

  double Element(const Tensor& vector, int64_t i) const {
    return dtype == KR_DTYPE_FLOAT32 ? DataOf<float>(vector.get())[i]
                                     : DataOf<double>(vector.get())[i];
  }

  Statistics StatisticsOf(int64_t unit, const Matrix& elements) const {
    if (means_) return {Element(means_, unit), 0, Element(scales_, unit)};
    const auto count = static_cast<double>(elements.rows * elements.cols);
    DeviationSums sums = SumDeviations({.x = elements});
    if (!centres_) return {0, 0, 1 / std::sqrt(sums.times_deviation / count + eps_)};
    const double mean = sums.plain / count;
    const double centre = dtype == KR_DTYPE_FLOAT32 ? static_cast<float>(mean) : mean;
    sums = SumDeviations({.x = elements, .centre = centre});
    const double error = sums.plain / count;
    const double variance = std::max(sums.times_deviation / count - error * error, 0.0);
    return {centre, error, 1 / std::sqrt(variance + eps_)};
  }

  // Each row of `sums` has terms of the weight's gradient, and then as many of the bias's.
  void Finish(const Matrix& sums) const {
    Scratch scratch[2];
    const Matrix totals = DenseCopy(sums.Rows(0, 1), KR_DTYPE_FLOAT64, scratch[0]);
    for (int64_t row = 1; row < sums.rows; ++row) {
      AddMatrix(totals, StageInput(sums.Rows(row, 1), KR_DTYPE_FLOAT64, scratch[1]));
    }
    const int64_t count = sums.cols / 2;
    CopyMatrix(RepeatedRow(results_[1].as.tensor, 1), totals.Cols(0, count));
    if (centres_) CopyMatrix(RepeatedRow(results_[2].as.tensor, 1), totals.Cols(count, count));
    out.Finish();
  }

  const KrDType dtype;
  const Tensor gradient;
  const Tensor x;
  const Tensor weight;  // Or null.
  const DenseResult out;

 private:
  Tensor Dense(const KrValue& given) const {
    return given.tag != KR_NONE ? RowMajor(given.as.tensor, dtype) : nullptr;
  }

  const bool centres_;
  const double eps_;
  const Tensor means_;
  const Tensor scales_;
  const KrValue* results_;
};

template <bool kCentres>
void LastAxisNormGradient(KrCall& /*call*/, const KrValue* args, KrValue* results) {
  const NormOperands given(args, args + 2, results, kCentres);
  const int64_t width = results[1].as.tensor->numel;
  const Matrix x = RowsOf(given.x.get(), width);
  const Matrix gradient = RowsOf(given.gradient.get(), width);
  const Matrix out = RowsOf(given.out.get(), width);
  const void* weight = given.weight ? kr_tensor_data(given.weight.get()) : nullptr;
  const int64_t height = std::max<int64_t>(32, CeilDiv(x.rows, 256));
  const int64_t parts = CeilDiv(x.rows, height);
  const Tensor buffer = NewBuffer(given.dtype, parts * 2 * width);
  const Matrix sums = RowsOf(buffer.get(), 2 * width);
  ParallelFor(parts, 6 * height * width, [&](int64_t begin, int64_t end) {
    FillWithZeros(sums.Rows(begin, end - begin));
    for (int64_t row = begin * height; row < std::min(end * height, x.rows); ++row) {
      const Statistics s = given.StatisticsOf(row, x.Rows(row, 1));
      const Deviations line = {x.Rows(row, 1), s.centre, gradient.Rows(row, 1), weight};
      const DeviationSums found = SumGradients(line);
      const auto count = static_cast<double>(width);
      CombineGradients(
          out.Rows(row, 1), line, 1,
          s.Correction(kCentres ? found.plain / count : 0, s.TimesNormalized(found) / count),
          s.scale);
      AddParameterGradients(sums.At(row / height), sums.At(row / height, width), line,
                            {s.scale, kCentres ? -s.error * s.scale : 0});
    }
  });
  given.Finish(sums);
}

// Each channel's elements in a unit are a matrix: one row for a group, or one for each sample.
void ChannelNormGradient(const KrValue* args, const KrValue* options, KrValue* results,
                         int64_t groups, bool spans_batch) {
  const KrTensor* in = args[1].as.tensor;
  const int64_t channels = in->dl.shape[1];
  const int64_t area = in->numel / std::max<int64_t>(in->dl.shape[0] * channels, 1);
  if (area < 4) LeaveToDecomposition("so few elements in a channel");
  const NormOperands given(args, options, results, /*centres=*/true);
  const int64_t members = channels / groups;
  const int64_t rows = spans_batch ? in->dl.shape[0] : 1;
  const int64_t samples = in->dl.shape[0] / rows;
  const auto count = static_cast<double>(members * rows * area);
  const Tensor buffer = NewBuffer(KR_DTYPE_FLOAT64, samples * 2 * channels);
  const Matrix sums = RowsOf(buffer.get(), 2 * channels);
  ParallelFor(samples * groups, 4 * members * rows * area, [&](int64_t begin, int64_t end) {
    for (int64_t unit = begin; unit < end; ++unit) {
      const int64_t sample = unit / groups;
      const int64_t first = unit % groups * members;
      const auto part = [&](const KrTensor* x, int64_t channel, int64_t extent) {
        return RowsOf(x, channels * area).Block(sample, channel * area, rows, extent * area);
      };
      const Statistics s = given.StatisticsOf(unit, part(given.x.get(), first, members));
      const auto deviations = [&](int64_t c) -> Deviations {
        return {part(given.x.get(), c, 1), s.centre, part(given.gradient.get(), c, 1), nullptr};
      };
      const auto weight = [&](int64_t c) {
        return given.weight ? given.Element(given.weight, c) : 1;
      };
      double plain = 0;
      double along = 0;
      for (int64_t c = first; c < first + members; ++c) {
        const DeviationSums found = SumGradients(deviations(c));
        along += weight(c) * (sums.At<double>(sample)[c] = s.TimesNormalized(found));
        plain += weight(c) * (sums.At<double>(sample)[channels + c] = found.plain);
      }
      for (int64_t c = first; c < first + members; ++c) {
        CombineGradients(part(given.out.get(), c, 1), deviations(c), weight(c),
                         s.Correction(plain / count, along / count), s.scale);
      }
    }
  });
  given.Finish(sums);
}

void GroupNormGradient(KrCall& /*call*/, const KrValue* args, KrValue* results) {
  ChannelNormGradient(args, args + 3, results, args[2].as.i, /*spans_batch=*/false);
}

void BatchNormGradient(KrCall& /*call*/, const KrValue* args, KrValue* results) {
  ChannelNormGradient(args, args + 2, results, args[1].as.tensor->dl.shape[1],
                      /*spans_batch=*/true);
}

}  // namespace

void RegisterNormGradients(const Registrar& registrar) {
  const auto add = [&](const char* op, int num_args, KrKernel kernel) {
    registrar.DeviceKernel(op, kDevice, num_args, kernel, KR_KERNEL_RAW_OPERANDS);
  };
  add("layer_norm_gradient", 6, kKernel<LastAxisNormGradient<true>>);
  add("rms_norm_gradient", 4, kKernel<LastAxisNormGradient<false>>);
  add("group_norm_gradient", 7, kKernel<GroupNormGradient>);
  add("batch_norm_gradient", 6, kKernel<BatchNormGradient>);
}

}  // namespace keyrail::cpu
