// The layers that mix no channels: depthwise convolution, pooling, and epilogues by themselves.
#include "plugins/cpu/common/workspaces.h"
#include "plugins/cpu/network/algorithms.h"
#include "plugins/cpu/network/images.h"
#include "plugins/cpu/network/weight.h"

namespace keyrail::cpu::network {
namespace {

class Channelwise : public Algorithm {
 public:
  Channelwise(const Layouts& layouts, const Layer& layer)
      : is_max_(layer.kind == Layer::Kind::kMaxPool),
        input_(layer.input),
        given_(Images::Of(layouts.Of(layer.input))),
        rows_(layer.rows),
        cols_(layer.cols),
        width_(layer.width),
        height_(layer.grid().rows / layer.width),
        padding_(given_.channels, is_max_ ? -std::numeric_limits<float>::infinity() : 0) {
    if (layer.kind == Layer::Kind::kDepthwise) weight_.emplace(layouts.graph(), layer);
    if (layer.kind == Layer::Kind::kMeanPool) {
      shares_.assign(given_.channels, 1 / static_cast<float>(rows_.taps * cols_.taps));
    }
  }

  void Run(KrTensor* const* tensors, const BoundTail& tail) const override {
    constexpr int64_t kWidestTask = 128;
    constexpr int64_t kTallestTask = 8;
    Storage transposed;
    Storage packed;
    const Images images = WithChannelsLast(given_.At(DataOf<float>(tensors[input_])), transposed);
    const tiles::Rows weights =
        weight_ ? RowsOf(weight_->FindDense(tensors, packed)) : tiles::Rows{shares_.data(), 0, 1};
    // A task lists the pixels of a rectangle once, for all the rows of windows on it.
    const int64_t threads = NumThreads();
    const int64_t width = EvenPart(width_, kWidestTask);
    const int64_t across = CeilDiv(width_, width);
    const int64_t enough = CeilDiv(4 * threads, images.count * across);
    const int64_t height =
        rows_.dilation > 1 ? 1 : std::clamp<int64_t>(height_ / enough, 1, kTallestTask);
    const int64_t down = CeilDiv(height_, height);
    const int64_t rectangles = images.count * down * across;
    const bool cuts_channels = rectangles < threads && !tail.tail().needs_whole_rows;
    const Strips strips(images.channels);
    const int64_t piles = cuts_channels ? std::min(threads, strips.count()) : 1;

    const auto task = [&](Workspace& space, int64_t i) {
      const int64_t rectangle = i / piles;
      const int64_t y = rectangle / across % down * height;
      const int64_t x = rectangle % across * width;
      const Span channels = {strips[i % piles * strips.count() / piles].begin,
                             strips[(i % piles + 1) * strips.count() / piles - 1].end};
      Images own = images.At(images.data + channels.begin);
      Slide(own, rectangle / across / down, {y, std::min(y + height, height_)},
            {x, std::min(x + width, width_)}, channels,
            {weights.first + (is_max_ ? 0 : channels.begin), weights.stride}, tail, space);
    };
    const int64_t taps = rows_.taps * cols_.taps;
    ParallelForEach<Workspace>(rectangles * piles, height * width * images.channels * taps / piles,
                               task);
  }

 private:
  struct Workspace {
    BoundTail::Space tail;
    std::vector<const float*> pixels;
  };

  void Slide(const Images& images, int64_t image, Span ys, Span xs, Span channels,
             tiles::Rows weights, const BoundTail& tail, Workspace& space) const {
    const auto under = [](const Window& w, Span outputs) {
      return Span{w.Source(outputs.begin, 0), w.Source(outputs.end - 1, w.taps - 1) + 1};
    };
    const Span rows = under(rows_, ys);
    const Span cols = under(cols_, xs);
    space.pixels.resize(rows.size() * cols.size());
    ListPixels(images, image, rows, cols, padding_.data(), space.pixels.data());
    tiles::Windows windows = {.count = xs.size(),
                              .cols = channels.size(),
                              .taps_down = rows_.taps,
                              .taps_across = cols_.taps,
                              .stride = cols_.stride,
                              .step_down = rows_.dilation * cols.size(),
                              .step_across = cols_.dilation};
    for (int64_t y = ys.begin; y < ys.end; ++y) {
      windows.pixels = &space.pixels[(y - ys.begin) * rows_.stride * cols.size()];
      const int64_t first = (image * height_ + y) * width_ + xs.begin;
      tail.Produce({{first, first + xs.size()}, channels}, space.tail,
                   [&](const tiles::Output& output) {
                     is_max_ ? tail.loops().largest_of_windows(output, windows)
                             : tail.loops().weigh_windows(output, windows, weights);
                   });
    }
  }

  bool is_max_;
  int32_t input_;
  Images given_;
  Window rows_;
  Window cols_;
  int64_t width_;  // Of the result.
  int64_t height_;
  std::vector<float> padding_;  // One pixel of it.
  std::optional<Weight> weight_;
  std::vector<float> shares_;  // The weight of each tap in a mean.
};

class NoHead : public Algorithm {
 public:
  void Run(KrTensor* const* /*tensors*/, const BoundTail& tail) const override {
    const fusion::Grid& grid = tail.tail().grid;
    const int64_t height =
        std::min(grid.rows, CeilDiv(4096, grid.cols * kFewestCols) * kFewestCols);
    const int64_t down = CeilDiv(grid.rows, height);
    const int64_t work = height * grid.cols * std::ssize(tail.tail().stages);
    ParallelForEach<BoundTail::Space>(
        grid.images * down, work, [&](BoundTail::Space& space, int64_t i) {
          const int64_t top = i % down * height;
          const int64_t first = i / down * grid.rows + top;
          const Block block = {{first, first + std::min(height, grid.rows - top)}, {0, grid.cols}};
          const Matrix in =
              StageInput(tail.Find(tail.tail().start, block), kFloat, space.operands[1]);
          tail.Produce(block, space, [&](const tiles::Output& output) {
            tail.loops().finish(output, RowsOf(in), grid.cols);
          });
        });
  }
};

}  // namespace

std::unique_ptr<Algorithm> ChannelByChannel(const Layouts& layouts, const Layer& layer) {
  return std::make_unique<Channelwise>(layouts, layer);
}

std::unique_ptr<Algorithm> WithNoHead() { return std::make_unique<NoHead>(); }

}  // namespace keyrail::cpu::network
