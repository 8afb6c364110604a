// Kernels of pooling.
#include <cmath>
#include <limits>

#include "keyrail/sdk/element.h"
#include "plugins/cpu/common/libraries.h"
#include "plugins/cpu/nn/layers.h"
#include "plugins/cpu/nn/sliding.h"

namespace keyrail::cpu {
namespace {

// Combines the taps in `dtype`, and calls `finish(tile, first position)` before it stores a tile.
template <typename Finish>
void Pool(const KrTensor* in, const KrTensor* out, const Window& rows, const Window& cols,
          Map combine, double neutral, KrDType dtype, const Finish& finish) {
  constexpr int64_t kTileElements = 2048;
  const Sliding sliding(in, FirstMatrix(out).cols, rows, cols);
  const Matrix result = ChannelsOf(out);
  const Span tap_rows = rows.UsefulTaps(FirstMatrix(out).rows, FirstMatrix(in).rows);
  const Span tap_cols = cols.UsefulTaps(FirstMatrix(out).cols, FirstMatrix(in).cols);
  const int64_t channels = out->dl.shape[RankOf(out) - 3];
  const int64_t width = std::min(result.cols, kTileElements);
  const int64_t height = std::min(channels, kTileElements / width);
  const int64_t across = CeilDiv(result.cols, width);
  const int64_t down = CeilDiv(channels, height);
  const int64_t taps = std::clamp<int64_t>(tap_rows.size() * tap_cols.size(), 1, kWorkPerThread);
  const MapLoop loop = ActiveLoops().map(combine, dtype);
  const int64_t tiles = result.rows / channels * down * across;
  ParallelFor(tiles, 2 * height * width * taps, [&](int64_t begin, int64_t end) {
    Scratch scratch[2];
    alignas(double) std::byte fill[sizeof(double)];
    StoreElement(kr_float(neutral), dtype, fill);
    for (int64_t i = begin; i < end; ++i) {
      const int64_t image = i / across / down;
      const int64_t channel = i / across % down * height;
      const int64_t first = i % across * width;
      const Matrix to =
          result.Rows(image * channels, channels).Block(channel, first, height, width);
      const Matrix total = NewMatrix(dtype, to.rows, to.cols, scratch[0]);
      const Matrix tap = NewMatrix(dtype, to.rows, to.cols, scratch[1]);
      CopyMatrix(total, {fill, dtype, to.rows, to.cols, 0, 0});
      for (int64_t y = tap_rows.begin; y < tap_rows.end; ++y) {
        for (int64_t x = tap_cols.begin; x < tap_cols.end; ++x) {
          sliding.CopyTap(tap, image, channel, first, y, x, fill);
          Apply(loop, total.data, {total.data, tap.data}, 0, to.rows * to.cols);
        }
      }
      finish(total, first);
      CopyMatrix(to, total);
    }
  });
}

void MaxPool(KrCall& /*call*/, const KrValue* args, KrValue* results) {
  const KrTensor* out = results[0].as.tensor;
  Pool(args[0].as.tensor, out, Window::OfPool(0, args[1], args[2], args[3], args[4]),
       Window::OfPool(1, args[1], args[2], args[3], args[4]), Map::kMaximum,
       -std::numeric_limits<double>::infinity(), LayerDType(out), [](const Matrix&, int64_t) {});
}

void AveragePool(KrCall& /*call*/, const KrValue* args, KrValue* results) {
  const KrTensor* in = args[0].as.tensor;
  const KrTensor* out = results[0].as.tensor;
  const Window rows = Window::OfPool(0, args[1], args[2], args[3], kr_none());
  const Window cols = Window::OfPool(1, args[1], args[2], args[3], kr_none());
  const Matrix image = FirstMatrix(in);
  const int64_t width = FirstMatrix(out).cols;
  const auto counted = [&](const Window& w, int64_t output, int64_t size) {
    const int64_t margin = args[5].as.i != 0 ? w.before : 0;
    const int64_t start = w.Source(output, 0);
    return std::min(start + w.taps, size + margin) - std::max(start, -margin);
  };
  // Taps are added one after another, so a large window needs more digits.
  const KrDType dtype = rows.taps * cols.taps > 16 ? KrDType{KR_DTYPE_FLOAT64} : LayerDType(out);
  Scratch scratch;
  const Matrix divisors = NewMatrix(dtype, FirstMatrix(out).rows, width, scratch);
  VisitLayerDType(dtype, [&]<typename T>() {
    for (int64_t y = 0; y < divisors.rows; ++y) {
      for (int64_t x = 0; x < width; ++x) {
        const int64_t count = counted(rows, y, image.rows) * counted(cols, x, image.cols);
        *divisors.At<T>(y, x) = static_cast<T>(args[6].tag != KR_NONE ? args[6].as.i : count);
      }
    }
  });
  const MapLoop divide = ActiveLoops().map(Map::kDivide, dtype);
  Pool(in, out, rows, cols, Map::kAdd, 0, dtype, [&](const Matrix& sums, int64_t first) {
    for (int64_t row = 0; row < sums.rows; ++row) {
      Apply(divide, sums.At(row), {sums.At(row), divisors.At(0, first)}, 0, sums.cols);
    }
  });
}

// The taps of one output's window that read inside an axis of `size` elements.
Span TapsInside(const Window& w, int64_t output, int64_t size) {
  const int64_t start = w.Source(output, 0);
  return {start < 0 ? CeilDiv(-start, w.dilation) : 0,
          std::min(w.taps, CeilDiv(size - start, w.dilation))};
}

// The place of the first NaN in an output's window, or else of its first largest element.
template <typename T>
int64_t LocateLargest(const Matrix& image, const Window& rows, const Window& cols, int64_t y,
                      int64_t x) {
  const Span ys = TapsInside(rows, y, image.rows);
  const Span xs = TapsInside(cols, x, image.cols);
  int64_t place = image.rows * image.cols;
  T best = std::numeric_limits<T>::quiet_NaN();
  for (int64_t i = ys.begin; i < ys.end; ++i) {
    for (int64_t j = xs.begin; j < xs.end; ++j) {
      const T value = image.At<T>(rows.Source(y, i))[cols.Source(x, j)];
      const int64_t here = rows.Source(y, i) * image.cols + cols.Source(x, j);
      if (std::isnan(value)) return here;
      place = value <= best ? place : here;
      best = value <= best ? best : value;
    }
  }
  return place;
}

void MaxPoolIndices(KrCall& call, const KrValue* args, KrValue* results) {
  const KrTensor* in = args[0].as.tensor;
  const KrTensor* out = results[0].as.tensor;
  const KrDType dtype = ComputeDType(call.promoted_dtype);
  const Window rows = Window::OfPool(0, args[1], args[2], args[3], args[4]);
  const Window cols = Window::OfPool(1, args[1], args[2], args[3], args[4]);
  const Matrix result = ChannelsOf(out);
  const int64_t width = FirstMatrix(out).cols;
  Nest<1> planes;
  for (int i = 0; i < RankOf(in) - 2; ++i) planes.Push({in->dl.shape[i], {ByteStride(in, i)}});
  const int64_t work = result.cols * std::min(rows.taps * cols.taps, kWorkPerThread) * 4;
  ParallelFor(result.rows, work, [&](int64_t begin, int64_t end) {
    Scratch scratch;
    for (int64_t i = begin; i < end; ++i) {
      const Matrix image =
          StageInput(FirstMatrix(in).Shifted(planes.OffsetsAt(i)[0]), dtype, scratch);
      VisitLayerDType(dtype, [&]<typename T>() {
        auto* to = result.At<int64_t>(i);
        for (int64_t y = 0; y < result.cols / width; ++y) {
          for (int64_t x = 0; x < width; ++x) *to++ = LocateLargest<T>(image, rows, cols, y, x);
        }
      });
    }
  });
}

}  // namespace

void RegisterPooling(const Registrar& registrar) {
  constexpr uint32_t kFlags = KR_KERNEL_RAW_OPERANDS;
  registrar.DeviceKernel("max_pool2d", kDevice, 6, kKernel<MaxPool>, kFlags);
  registrar.DeviceKernel("max_pool2d_indices", kDevice, 6, kKernel<MaxPoolIndices>, kFlags);
  registrar.DeviceKernel("avg_pool2d", kDevice, 7, kKernel<AveragePool>, kFlags);
}

}  // namespace keyrail::cpu
