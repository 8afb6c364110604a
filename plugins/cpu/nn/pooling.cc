// Kernels of pooling, and of its gradients.
#include <atomic>
#include <cmath>
#include <limits>
#include <vector>

#include "keyrail/sdk/element.h"
#include "libs/loops/winners.h"
#include "plugins/cpu/common/libraries.h"
#include "plugins/cpu/nn/dense.h"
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

// Either result of max pooling, for small windows over a padded copy of each plane. False if it
// does not suit, or if it met a NaN or a window of -inf.
bool TryToFindWinners(const KrCall& call, const KrValue* args, const KrTensor* out) {
  const KrTensor* in = args[0].as.tensor;
  const Window rows = Window::OfPool(0, args[1], args[2], args[3], args[4]);
  const Window cols = Window::OfPool(1, args[1], args[2], args[3], args[4]);
  const Matrix image = FirstMatrix(in);
  const Matrix result = FirstMatrix(out);
  const auto padded = [](const Window& w, int64_t size, int64_t count) {
    return std::max(w.before + size, (count - 1) * w.stride + w.Extent());
  };
  const int64_t height = padded(rows, image.rows, result.rows);
  const int64_t width = padded(cols, image.cols, result.cols);
  if (call.promoted_dtype != KR_DTYPE_FLOAT32 || cols.stride > 2 || result.cols < 4 ||
      std::max({rows.stride, rows.Extent(), cols.Extent()}) > 8 || height * width > 1 << 22) {
    return false;
  }
  const auto tap_at = [&](int64_t y, int64_t x) {
    return PoolTap{static_cast<int32_t>(y * width + x), static_cast<int32_t>(y * image.cols + x)};
  };
  std::vector<PoolTap> taps(rows.taps * cols.taps);
  for (int64_t i = 0; i < std::ssize(taps); ++i) {
    taps[i] = tap_at(i / cols.taps * rows.dilation, i % cols.taps * cols.dilation);
  }
  Nest<2> planes;
  for (int i = 0; i < RankOf(in) - 2; ++i) {
    planes.Push({in->dl.shape[i], {ByteStride(in, i), ByteStride(out, i)}});
  }
  std::atomic<bool> is_ordinary = true;
  ParallelFor(planes.count(), 2 * height * width, [&](int64_t begin, int64_t end) {
    Scratch scratch;
    const Matrix all = NewMatrix(KR_DTYPE_FLOAT32, 1, height * width + kWinnersSlack, scratch);
    std::fill_n(all.At<float>(0), all.cols, -INFINITY);
    const Matrix inside = Matrix::Dense(all.data, all.dtype, height, width)
                              .Block(rows.before, cols.before, image.rows, image.cols);
    const PoolWindows windows = {all.At<float>(0), cols.stride, tap_at(rows.stride, 0),
                                 tap_at(-rows.before, -cols.before).place, taps};
    for (int64_t i = begin; i < end && is_ordinary.load(std::memory_order_relaxed); ++i) {
      const auto [to_in, to_out] = planes.OffsetsAt(i);
      CopyMatrix(inside, image.Shifted(to_in));
      if (!FindWinners(result.Shifted(to_out), windows)) is_ordinary = false;
    }
  });
  return is_ordinary;
}

void MaxPool(KrCall& call, const KrValue* args, KrValue* results) {
  const KrTensor* out = results[0].as.tensor;
  if (TryToFindWinners(call, args, out)) return;
  Pool(args[0].as.tensor, out, Window::OfPool(0, args[1], args[2], args[3], args[4]),
       Window::OfPool(1, args[1], args[2], args[3], args[4]), Map::kMaximum,
       -std::numeric_limits<double>::infinity(), LayerDType(out), [](const Matrix&, int64_t) {});
}

// What each window's sum is divided by. `options` are (count_include_pad, divisor_override).
Matrix Divisors(const Window& rows, const Window& cols, const Matrix& image, const Matrix& result,
                const KrValue* options, KrDType dtype, Scratch& scratch) {
  const auto counted = [&](const Window& w, int64_t output, int64_t size) {
    const int64_t margin = options[0].as.i != 0 ? w.before : 0;
    const int64_t start = w.Source(output, 0);
    return std::min(start + w.taps, size + margin) - std::max(start, -margin);
  };
  const Matrix divisors = NewMatrix(dtype, result.rows, result.cols, scratch);
  VisitLayerDType(dtype, [&]<typename T>() {
    for (int64_t y = 0; y < divisors.rows; ++y) {
      for (int64_t x = 0; x < divisors.cols; ++x) {
        const int64_t count = counted(rows, y, image.rows) * counted(cols, x, image.cols);
        *divisors.At<T>(y, x) = static_cast<T>(options[1].tag != KR_NONE ? options[1].as.i : count);
      }
    }
  });
  return divisors;
}

void AveragePool(KrCall& /*call*/, const KrValue* args, KrValue* results) {
  const KrTensor* in = args[0].as.tensor;
  const KrTensor* out = results[0].as.tensor;
  const Window rows = Window::OfPool(0, args[1], args[2], args[3], kr_none());
  const Window cols = Window::OfPool(1, args[1], args[2], args[3], kr_none());
  // Taps are added one after another, so a large window needs more digits.
  const KrDType dtype = rows.taps * cols.taps > 16 ? KrDType{KR_DTYPE_FLOAT64} : LayerDType(out);
  Scratch scratch;
  const Matrix divisors =
      Divisors(rows, cols, FirstMatrix(in), FirstMatrix(out), args + 5, dtype, scratch);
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
  if (TryToFindWinners(call, args, out)) return;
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

void MaxPoolGradient(KrCall& /*call*/, const KrValue* args, KrValue* results) {
  const KrDType dtype = LayerDType(results[0].as.tensor);
  const Tensor gradient = RowMajor(args[0].as.tensor, dtype);
  const Tensor indices = RowMajor(args[1].as.tensor, KR_DTYPE_INT64);
  const DenseResult result(results[0], dtype);
  const Matrix planes = RowsOf(result.get(), keyrail::Product(SizeVector::Of(args[2])).raw());
  const int64_t count = gradient->numel / planes.rows;
  VisitLayerDType(dtype, [&]<typename T>() {
    ParallelFor(planes.rows, planes.cols + 8 * count, [&](int64_t begin, int64_t end) {
      const T* from = DataOf<T>(gradient.get());
      const auto* places = DataOf<uint64_t>(indices.get());
      const uint64_t area = planes.cols;
      for (int64_t plane = begin; plane < end; ++plane) {
        T* to = planes.At<T>(plane);
        std::fill_n(to, area, T{0});
        for (int64_t i = plane * count, last = i + count; i < last; ++i) {
          if (places[i] < area) to[places[i]] += from[i];
        }
      }
    });
  });
  result.Finish();
}

// Spreads each row of shares along the columns, and adds that line to the rows of its windows.
void AveragePoolGradient(KrCall& /*call*/, const KrValue* args, KrValue* results) {
  const KrDType dtype = LayerDType(results[0].as.tensor);
  const Tensor gradient = RowMajor(args[0].as.tensor, dtype);
  const DenseResult result(results[0], dtype);
  const Window rows = Window::OfPool(0, args[2], args[3], args[4], kr_none());
  const Window cols = Window::OfPool(1, args[2], args[3], args[4], kr_none());
  const Matrix image = FirstMatrix(result.get());
  Scratch scratch;
  const Matrix divisors =
      Divisors(rows, cols, image, FirstMatrix(gradient.get()), args + 6, dtype, scratch);
  const Matrix from = ChannelsOf(gradient.get());
  const Matrix planes = ChannelsOf(result.get());
  const auto covered = [](const Window& w, int64_t output, int64_t size) -> Span {
    return {std::max<int64_t>(w.Source(output, 0), 0), std::min(w.Source(output, w.taps), size)};
  };
  VisitLayerDType(dtype, [&]<typename T>() {
    ParallelFor(planes.rows, 4 * planes.cols, [&](int64_t begin, int64_t end) {
      Scratch line_scratch;
      const Matrix line = NewMatrix(dtype, 1, image.cols, line_scratch);
      T* sums = line.At<T>(0);
      for (int64_t i = begin; i < end; ++i) {
        std::fill_n(planes.At<T>(i), planes.cols, T{0});
        for (int64_t y = 0; y < divisors.rows; ++y) {
          std::fill_n(sums, line.cols, T{0});
          for (int64_t x = 0; x < divisors.cols; ++x) {
            const T share = from.At<T>(i)[y * divisors.cols + x] / divisors.At<T>(y)[x];
            const Span xs = covered(cols, x, image.cols);
            for (int64_t k = xs.begin; k < xs.end; ++k) sums[k] += share;
          }
          const Span ys = covered(rows, y, image.rows);
          AddMatrix(Matrix::Dense(planes.At(i, ys.begin * image.cols), dtype, ys.size(), line.cols),
                    {line.data, dtype, ys.size(), line.cols, 0, line.col_stride});
        }
      }
    });
  });
  result.Finish();
}

}  // namespace

void RegisterPooling(const Registrar& registrar) {
  constexpr uint32_t kFlags = KR_KERNEL_RAW_OPERANDS;
  registrar.DeviceKernel("max_pool2d", kDevice, 6, kKernel<MaxPool>, kFlags);
  registrar.DeviceKernel("max_pool2d_indices", kDevice, 6, kKernel<MaxPoolIndices>, kFlags);
  registrar.DeviceKernel("avg_pool2d", kDevice, 7, kKernel<AveragePool>, kFlags);
  registrar.DeviceKernel("max_pool_gradient", kDevice, 3, kKernel<MaxPoolGradient>, kFlags);
  registrar.DeviceKernel("avg_pool2d_gradient", kDevice, 8, kKernel<AveragePoolGradient>, kFlags);
}

}  // namespace keyrail::cpu
