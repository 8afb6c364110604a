// Kernels of convolution and pooling. Both cut the result into tiles that fit the cache, and copy
// out what each tap of the window reads for one tile at a time.
#include <limits>

#include "keyrail/sdk/element.h"
#include "libs/strided/window.h"
#include "plugins/cpu/layers.h"
#include "plugins/cpu/map.h"
#include "plugins/cpu/multiply.h"
#include "plugins/cpu/thread_pool.h"

namespace keyrail::cpu {
namespace {

using strided::Span;
using strided::Window;

// Matrices at even distances from each other.
struct Planes {
  Matrix first;
  int64_t count;
  int64_t stride;

  Planes Block(int64_t row, int64_t col, int64_t rows, int64_t cols) const {
    return {first.Block(row, col, rows, cols), count, stride};
  }
  // One row of each.
  Matrix Row(int64_t row) const {
    return {first.At(row), first.dtype, count, first.cols, stride, first.col_stride};
  }
  Planes Transposed() const { return {first.Transposed(), count, stride}; }
};

// Loops over the shortest of the three axes.
void CopyPlanes(const Planes& to, const Planes& from) {
  const Matrix& plane = to.first;
  if (plane.rows == 0 || plane.cols == 0) return;
  if (to.count <= std::min(plane.rows, plane.cols)) {
    for (int64_t i = 0; i < to.count; ++i) {
      CopyMatrix(plane.Shifted(i * to.stride), from.first.Shifted(i * from.stride));
    }
  } else if (plane.rows <= plane.cols) {
    for (int64_t row = 0; row < plane.rows; ++row) CopyMatrix(to.Row(row), from.Row(row));
  } else {
    CopyPlanes(to.Transposed(), from.Transposed());
  }
}

// An input, and the windows that slide over it to give `out`.
class Sliding {
 public:
  Sliding(const KrTensor* in, const KrTensor* out, const Window& rows, const Window& cols)
      : rows_(rows),
        cols_(cols),
        image_(FirstMatrix(in)),
        channel_stride_(ByteStride(in, RankOf(in) - 3)),
        batch_stride_(BroadcastStride(in, 0, 4)),
        width_(out->dl.shape[RankOf(out) - 1]) {}

  // Row i of `to` gets what one tap reads in `channel + i`, for the result's row-major positions
  // from `first` on. Padding reads as the element at `fill`, which has the dtype of `to`.
  void CopyTap(const Matrix& to, int64_t image, int64_t channel, int64_t first, int64_t tap_row,
               int64_t tap_col, std::byte* fill) const {
    const Matrix plane = image_.Shifted(image * batch_stride_ + channel * channel_stride_);
    const Planes padding = {{fill, to.dtype, 0, 0, 0, 0}, to.rows, 0};
    // The positions make up to three rectangles: the end of a row, whole rows, and a beginning.
    for (int64_t done = 0; done < to.cols;) {
      const int64_t top = (first + done) / width_;
      const int64_t left = (first + done) % width_;
      const int64_t cols = std::min(width_ - left, to.cols - done);
      const int64_t rows = cols == width_ ? (to.cols - done) / width_ : 1;
      const Planes target = {Matrix::Dense(to.At(0, done), to.dtype, rows, cols), to.rows,
                             to.row_stride};
      done += rows * cols;

      const Span ys = rows_.Inside({top, top + rows}, tap_row, image_.rows);
      const Span xs = cols_.Inside({left, left + cols}, tap_col, image_.cols);
      const auto copy = [&](Span y, Span x, Planes from) {
        from.first.rows = y.size();
        from.first.cols = x.size();
        CopyPlanes(target.Block(y.begin - top, x.begin - left, y.size(), x.size()), from);
      };
      copy({top, ys.begin}, {left, left + cols}, padding);
      copy({ys.end, top + rows}, {left, left + cols}, padding);
      copy(ys, {left, xs.begin}, padding);
      copy(ys, {xs.end, left + cols}, padding);
      if (ys.size() == 0 || xs.size() == 0 || to.rows == 0) continue;
      Matrix read = plane;
      read.data = plane.At(rows_.Source(ys.begin, tap_row), cols_.Source(xs.begin, tap_col));
      read.row_stride *= ys.size() > 1 ? rows_.stride : 1;
      read.col_stride *= xs.size() > 1 ? cols_.stride : 1;
      copy(ys, xs, {read, to.rows, channel_stride_});
    }
  }

 private:
  Window rows_;
  Window cols_;
  Matrix image_;
  int64_t channel_stride_;
  int64_t batch_stride_;
  int64_t width_;
};

// A row-major result with a row for each channel of each image.
Matrix ChannelsOf(const KrTensor* out) {
  const int64_t area = keyrail::Product(ShapeOf(out).last(2)).raw();
  return Matrix::Dense(kr_tensor_data(out), DTypeOf(out), out->numel / area, area);
}

// For each image and group, the filters times a matrix with a row for each tap in each channel.
void Convolve(KrCall& /*call*/, const KrValue* args, KrValue* results) {
  constexpr int64_t kPanelElements = 16 * 1024;
  const KrTensor* out = results[0].as.tensor;
  const KrDType dtype = LayerDType(out);
  const Tensor weight = RowMajor(args[1].as.tensor, dtype);
  const int64_t* shape = weight->dl.shape;
  const int64_t groups = args[6].as.i;
  const int64_t outputs = shape[0] / groups;
  const int64_t taps = shape[2] * shape[3];
  const int64_t depth = shape[1] * taps;
  const Matrix filters = Matrix::Dense(kr_tensor_data(weight.get()), dtype, shape[0], depth);
  const Matrix result = ChannelsOf(out);
  const Sliding sliding(args[0].as.tensor, out, Window::Of(0, shape[2], args[3], args[4], args[5]),
                        Window::Of(1, shape[3], args[3], args[4], args[5]));

  // With few filters the time goes into copying, which long runs make cheaper.
  const int64_t panel_cols = ActiveLoops().product[dtype].panel_cols;
  const int64_t panels = outputs > 4 ? 1 : kPanelElements / panel_cols / (depth + 1) + 1;
  const int64_t width = std::min(CeilDiv(result.cols, panel_cols), panels) * panel_cols;
  const int64_t across = CeilDiv(result.cols, width);
  // A small image has too few tiles to share out, unless the filters are divided too.
  const int64_t stacks = result.rows / outputs;
  const int64_t height = stacks * across < 8 ? std::min<int64_t>(outputs, 96) : outputs;
  const int64_t down = CeilDiv(outputs, height);

  const int64_t work = ProductWork(height, depth, width);
  ParallelFor(stacks * across * down, work, [&](int64_t begin, int64_t end) {
    Multiplier multiplier;
    Scratch scratch[2];
    alignas(double) std::byte zero[sizeof(double)] = {};
    const Matrix buffer = NewMatrix(dtype, depth, width, scratch[0]);
    for (int64_t i = begin; i < end; ++i) {
      const int64_t stack = i / down / across;
      const int64_t group = stack % groups;
      const int64_t first = i / down % across * width;
      const Matrix panel = buffer.Cols(0, result.cols - first);
      for (int64_t tap = 0; tap < taps && depth > 0 && (i == begin || i % down == 0); ++tap) {
        const Matrix to = {panel.At(tap),           dtype,           shape[1], panel.cols,
                           taps * panel.row_stride, panel.col_stride};
        sliding.CopyTap(to, stack / groups, group * shape[1], first, tap / shape[3], tap % shape[3],
                        zero);
      }
      const int64_t row = i % down * height;
      const Matrix c = result.Rows(stack * outputs, outputs).Block(row, first, height, width);
      // The loops are so much quicker on a whole panel that it pays to fill up a wide part of one.
      const bool filled = panel.cols < panel_cols && 2 * panel.cols > panel_cols;
      const Matrix sums = filled ? NewMatrix(dtype, c.rows, panel_cols, scratch[1]) : c;
      const Matrix columns = buffer.Cols(0, sums.cols);
      FillWithZeros(columns.Cols(panel.cols, panel_cols));
      const Matrix bias = args[2].tag == KR_NONE ? Matrix{}
                                                 : RepeatedRow(args[2].as.tensor, sums.cols)
                                                       .Cols(group * outputs + row, c.rows)
                                                       .Transposed();
      multiplier.Run({sums, filters.Rows(group * outputs + row, c.rows), columns, bias});
      FinishOutput(c, sums.Cols(0, c.cols));
    }
  });
}

// Combines the taps in `dtype`, and calls `finish(tile, first position)` before it stores a tile.
template <typename Finish>
void Pool(const KrTensor* in, const KrTensor* out, const Window& rows, const Window& cols,
          Map combine, double neutral, KrDType dtype, const Finish& finish) {
  constexpr int64_t kTileElements = 2048;
  const Sliding sliding(in, out, rows, cols);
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

}  // namespace

void RegisterWindows(const Registrar& registrar) {
  registrar.DeviceKernel("conv2d", kDevice, 7, kKernel<Convolve>, KR_KERNEL_RAW_OPERANDS);
  registrar.DeviceKernel("max_pool2d", kDevice, 6, kKernel<MaxPool>, KR_KERNEL_RAW_OPERANDS);
  registrar.DeviceKernel("avg_pool2d", kDevice, 7, kKernel<AveragePool>, KR_KERNEL_RAW_OPERANDS);
}

}  // namespace keyrail::cpu
