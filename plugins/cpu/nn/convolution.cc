// The kernel of conv2d.
#include "plugins/cpu/nn/convolution.h"

#include <utility>
#include <vector>

#include "plugins/cpu/common/libraries.h"
#include "plugins/cpu/common/workspaces.h"
#include "plugins/cpu/matmul/multiply.h"
#include "plugins/cpu/nn/gathering.h"
#include "plugins/cpu/nn/layers.h"
#include "plugins/cpu/nn/sliding.h"
#include "plugins/cpu/pointwise/map.h"

namespace keyrail::cpu {
namespace {

// For each image and group, the filters times a matrix with a row for each tap in each channel.
void ConvolveByProducts(const Convolution& job) {
  constexpr int64_t kTileElements = 16 * 1024;
  constexpr int64_t kFiltersAtOnce = 96;
  const Matrix& filters = job.filters;
  const KrDType dtype = filters.dtype;
  const int64_t outputs = job.outputs();
  const int64_t taps = job.taps();
  const int64_t depth = filters.cols;
  const Matrix result = ChannelsOf(job.out);
  const Sliding sliding(job.in, FirstMatrix(job.out).cols, job.rows, job.cols);

  // Copies are cheaper in long runs, so a tile is several panels wide if it still fits the cache.
  const int64_t panel_cols = ActiveLoops().product[dtype].panel_cols;
  // With few channels it has to be wider still, for each tap's copy to be worth setting up.
  const int64_t elements = job.inputs() <= 8 && taps > 1 ? 4 * kTileElements : kTileElements;
  const int64_t widest = std::max(elements / (depth + 1), int64_t{112});
  const int64_t width = EvenPart(result.cols, widest, panel_cols);
  const int64_t across = CeilDiv(result.cols, width);
  // A thread's consecutive tasks share a tile. It has to copy one again only if they are few.
  const int64_t stacks = result.rows / outputs;
  const int64_t height = EvenPart(outputs, stacks * across < 8 ? 48 : kFiltersAtOnce, 6);
  const int64_t down = CeilDiv(outputs, height);

  struct Workspace {
    Multiplier multiplier;
    Scratch tile;
    int64_t held = -1;  // Which tile.
  };
  const auto task = [&](Workspace& space, int64_t i) {
    const int64_t stack = i / down / across;
    const int64_t group = stack % job.groups;
    const int64_t first = i / down % across * width;
    const Matrix tile = NewPanels(dtype, depth, width, space.tile).Cols(0, result.cols - first);
    if (std::exchange(space.held, i / down) != i / down && depth > 0) {
      alignas(double) std::byte zero[sizeof(double)] = {};
      for (int64_t tap = 0; tap < taps; ++tap) {
        const Matrix to = {tile.At(tap),           dtype,          job.inputs(), tile.cols,
                           taps * tile.row_stride, tile.col_stride};
        sliding.CopyTap(to, stack / job.groups, group * job.inputs(), first, tap / job.cols.taps,
                        tap % job.cols.taps, zero);
      }
    }
    const int64_t row = i % down * height;
    const Matrix c = result.Rows(stack * outputs, outputs).Block(row, first, height, width);
    const Matrix bias =
        job.bias == nullptr
            ? Matrix{}
            : RepeatedRow(job.bias, c.cols).Cols(group * outputs + row, c.rows).Transposed();
    const Matrix own = filters.Rows(group * outputs, outputs);
    space.multiplier.RunOnPanels({c, own.Rows(row, height), tile, bias},
                                 down > 1 ? own.Rows((i + 1) % down * height, height) : Matrix{});
  };
  ParallelForEach<Workspace>(stacks * across * down, ProductWork(height, depth, width), task);
}

// How many more elements than outputs a phase has along one axis. See below.
int64_t Margin(const Window& w) { return (w.Extent() - 1) / w.stride; }

// For groups of one input, where there is no product to speak of. A band of the padded image is
// dealt out into one plane for each phase of the strides. What a tap reads is then one run of a
// plane, in which the results that straddle two rows are computed and dropped.
void ConvolveEachChannel(const Convolution& job) {
  constexpr int64_t kBandElements = 4096;
  const KrDType dtype = job.filters.dtype;
  const Matrix result = ChannelsOf(job.out);
  const Matrix shape = FirstMatrix(job.out);
  const int64_t width = shape.cols + Margin(job.cols);
  const int64_t height = std::clamp<int64_t>(kBandElements / width, 1, shape.rows);
  const int64_t area = (height + Margin(job.rows)) * width;
  const int64_t phases = job.rows.stride * job.cols.stride;
  const int64_t bands = CeilDiv(shape.rows, height);
  // Small images go several channels at a time, since each copy has a cost of its own.
  const int64_t depth = std::clamp<int64_t>(kBandElements / area, 1, job.groups);
  const int64_t piles = CeilDiv(job.groups, depth);
  const auto undilated = [](Window w) { return Window{w.stride, w.stride, 1, w.before, w.after}; };
  const Sliding sliding(job.in, width, undilated(job.rows), undilated(job.cols));
  Scratch bias_scratch;
  const auto* bias =
      static_cast<const std::byte*>(StageVector(Borrow(job.bias), dtype, bias_scratch));
  const auto weighted_sum = ActiveLoops().layer[dtype].weighted_sum;

  const int64_t tasks = result.rows / job.filters.rows * piles * bands;
  ParallelFor(tasks, depth * area * job.outputs() * job.taps(), [&](int64_t begin, int64_t end) {
    Scratch scratch[2];
    alignas(double) std::byte zero[sizeof(double)] = {};
    const Matrix planes = NewMatrix(dtype, phases * depth, area, scratch[0]);
    const Matrix sums = NewMatrix(dtype, height, width, scratch[1]);
    std::vector<const void*> runs;  // For each channel of a pile, for each tap.
    for (int64_t channel = 0; channel < depth; ++channel) {
      for (int64_t tap = 0; tap < job.taps(); ++tap) {
        const int64_t y = tap / job.cols.taps * job.rows.dilation;
        const int64_t x = tap % job.cols.taps * job.cols.dilation;
        const int64_t phase = y % job.rows.stride * job.cols.stride + x % job.cols.stride;
        runs.push_back(
            planes.At(phase * depth + channel, y / job.rows.stride * width + x / job.cols.stride));
      }
    }
    for (int64_t i = begin; i < end; ++i) {
      const int64_t image = i / bands / piles;
      const int64_t group = i / bands % piles * depth;
      const int64_t top = i % bands * height;
      const int64_t channels = std::min(depth, job.groups - group);
      const int64_t rows = std::min(height, shape.rows - top);
      for (int64_t phase = 0; phase < phases; ++phase) {
        sliding.CopyTap(planes.Block(phase * depth, 0, channels, (rows + Margin(job.rows)) * width),
                        image, group, top * width, phase / job.cols.stride, phase % job.cols.stride,
                        zero);
      }
      for (int64_t k = 0; k < channels * job.outputs(); ++k) {
        const int64_t output = group * job.outputs() + k;
        weighted_sum(sums.data, bias != nullptr ? bias + output * ItemSize(dtype) : zero,
                     &runs[k / job.outputs() * job.taps()], job.filters.At(output), job.taps(),
                     (rows - 1) * width + shape.cols);
        std::byte* to = result.At(image * job.filters.rows + output, top * shape.cols);
        CopyMatrix(Matrix::Dense(to, result.dtype, rows, shape.cols),
                   sums.Block(0, 0, rows, shape.cols));
      }
    }
  });
}

bool SuitsEachChannel(const Convolution& job) {
  const Matrix shape = FirstMatrix(job.out);
  // Taps are added one after another, and phases and margins must not dwarf the work.
  return job.inputs() == 1 && job.outputs() <= 4 && job.taps() <= 128 &&
         job.rows.stride <= job.rows.taps && job.cols.stride <= job.cols.taps &&
         Margin(job.rows) <= 16 && Margin(job.cols) <= std::max<int64_t>(16, shape.cols);
}

void Convolve(KrCall& /*call*/, const KrValue* args, KrValue* results) {
  if (TryToConvolveByGathering(args, results[0])) return;
  const KrTensor* out = results[0].as.tensor;
  const Tensor weight = RowMajor(args[1].as.tensor, LayerDType(out));
  const int64_t* shape = weight->dl.shape;
  const Convolution job = {args[0].as.tensor,
                           TensorOf(args[2]),
                           out,
                           Matrix::Dense(kr_tensor_data(weight.get()), DTypeOf(weight.get()),
                                         shape[0], shape[1] * shape[2] * shape[3]),
                           Window::Of(0, shape[2], args[3], args[4], args[5]),
                           Window::Of(1, shape[3], args[3], args[4], args[5]),
                           args[6].as.i};
  if (SuitsWinograd(job) && ConvolveByWinograd(job)) return;
  (SuitsEachChannel(job) ? ConvolveEachChannel : ConvolveByProducts)(job);
}

}  // namespace

void RegisterConvolution(const Registrar& registrar) {
  registrar.DeviceKernel("conv2d", kDevice, 7, kKernel<Convolve>, KR_KERNEL_RAW_OPERANDS);
}

}  // namespace keyrail::cpu
