// Convolutions with 3x3 filters and unit strides, as one product for each of Winograd's points:
// (tiles by inputs) times (inputs by outputs).
//
// Transformed filters are four times as large as the filters. So they are not kept: making a few at
// a time, in the cache, costs no more than reading them all from memory would.
#include <atomic>

#include "plugins/cpu/common/workspaces.h"
#include "plugins/cpu/matmul/multiply.h"
#include "plugins/cpu/network/algorithms.h"
#include "plugins/cpu/network/images.h"
#include "plugins/cpu/network/weight.h"

namespace keyrail::cpu::network {
namespace {

using tiles::kPatchSide;
using tiles::kPoints;
using tiles::kTileSide;
using tiles::Points;

// With these, a task's patches, filters and sums about fit the second-level cache together.
constexpr int64_t kMostTiles = 36;
constexpr int64_t kInputsAtOnce = 32;
// With fewer, transforming the filters costs more than the tiles save.
constexpr int64_t kFewestTiles = 12;

Points NewPoints(int64_t count, Scratch& scratch) {
  const int64_t gap = OddLines(count * kFloatBytes) / kFloatBytes;
  return {NewFloats(kPoints * gap, scratch), gap};
}

class Winograd : public Algorithm {
 public:
  Winograd(const Layouts& layouts, const Layer& layer)
      : input_(layer.input),
        given_(Images::Of(layouts.Of(layer.input))),
        weight_(layouts.graph(), layer),
        direct_(Directly(layouts, layer)),
        top_(layer.rows.before),
        left_(layer.cols.before),
        width_(layer.width),
        height_(layer.grid().rows / layer.width),
        across_(CeilDiv(width_, kTileSide)),
        down_(CeilDiv(height_, kTileSide)),
        tiles_(given_.count * down_ * across_),
        zeros_(given_.channels) {}

  void Run(KrTensor* const* tensors, const BoundTail& tail) const override {
    // The transforms' differences turn an infinity into a NaN, and spread both over a tile.
    if (!TryTiles(tensors, tail)) direct_->Run(tensors, tail);
  }

 private:
  struct Workspace {
    BoundTail::Space tail;
    Scratch patches;
    Scratch filters;
    Scratch sums;
    Scratch results;
    std::vector<const float*> left;
    int64_t held = -1;  // The first of the tiles whose patches it has transformed.
  };

  // The first result of a tile.
  struct Corner {
    int64_t image;
    int64_t y;
    int64_t x;
  };
  Corner CornerOf(int64_t tile) const {
    return {tile / across_ / down_, tile / across_ % down_ * kTileSide, tile % across_ * kTileSide};
  }

  bool TryTiles(KrTensor* const* tensors, const BoundTail& tail) const {
    Storage transposed;
    Storage packed;
    const Images images = WithChannelsLast(given_.At(DataOf<float>(tensors[input_])), transposed);
    const Matrix filters = weight_.FindDense(tensors, packed);
    const int64_t threads = NumThreads();
    int64_t blocks = CeilDiv(tiles_, kMostTiles);
    if (blocks >= threads) blocks = CeilDiv(blocks, threads) * threads;
    const int64_t most = CeilDiv(tiles_, blocks);
    const Strips strips(filters.cols, blocks < threads ? threads : 1);
    std::atomic<bool> is_finite = true;
    const auto task = [&](Workspace& space, int64_t i) {
      const int64_t block = i / strips.count();
      const Span own = {block * tiles_ / blocks, (block + 1) * tiles_ / blocks};
      if (own.size() == 0 || !is_finite.load(std::memory_order_relaxed)) return;
      const Points patches = NewPoints(most * images.channels, space.patches);
      if (std::exchange(space.held, own.begin) != own.begin) {
        TransformPatches(tail.loops(), patches, images, own, space.left);
      }
      const Span cols = strips[i % strips.count()];
      const Points sums = NewPoints(most * kStrip, space.sums);
      Multiply(tail.loops(), sums, patches.gap, filters.Cols(cols.begin, cols.size()), space);
      if (!Produce(tail, sums, own, cols, space)) is_finite = false;
    };
    ParallelForEach<Workspace>(blocks * strips.count(),
                               kPoints * ProductWork(most, images.channels, kStrip), task);
    return is_finite;
  }

  void TransformPatches(const tiles::TileLoops& loops, Points to, const Images& images, Span own,
                        std::vector<const float*>& rows) const {
    rows.clear();
    for (int64_t tile = own.begin; tile < own.end; ++tile, to.first += images.channels) {
      const auto [image, y, x] = CornerOf(tile);
      const float* patch[kPoints];
      ListPixels(images, image, {y - top_, y - top_ + kPatchSide},
                 {x - left_, x - left_ + kPatchSide}, zeros_.data(), patch);
      loops.transform_patch(to, patch, images.channels);
      rows.push_back(to.first);
    }
  }

  void Multiply(const tiles::TileLoops& loops, Points sums, int64_t patch_gap,
                const Matrix& filters, Workspace& space) const {
    constexpr int kTaps = 9;
    const int64_t inputs = given_.channels;
    const int64_t depth = EvenPart(inputs, kInputsAtOnce);
    const Points transformed = NewPoints(depth * kStrip, space.filters);
    for (int64_t input = 0; input < inputs; input += depth) {
      const auto of_tap = [&](int64_t tap, int64_t first) {
        return filters.Rows(tap * inputs + first, std::min(depth, inputs - first));
      };
      const tiles::Rows first = RowsOf(of_tap(0, input));
      loops.transform_filters(transformed, first, inputs * first.stride, filters.cols);
      for (int point = 0; point < kPoints; ++point) {
        const tiles::Terms terms = {point * patch_gap + input, static_cast<int32_t>(first.count),
                                    true};
        // Each tap's next rows are fetched a quarter at a time.
        Matrix upcoming = {};
        if (input + depth < inputs) {
          constexpr int kShares = kPoints / kTaps;
          const Matrix next = of_tap(point / kShares, input + depth);
          const int64_t skipped = next.rows * (point % kShares) / kShares;
          upcoming = next.Rows(skipped, next.rows * (point % kShares + 1) / kShares - skipped);
        }
        loops.multiply(
            {.left = space.left,
             .terms = {&terms, 1},
             .weights = {transformed.first + point * transformed.gap, kStrip, first.count},
             .cols = filters.cols,
             .partial = sums.first + point * sums.gap,
             .resumes = input > 0,
             .upcoming = upcoming});
      }
    }
  }

  // Tiles that lie side by side go out together, a row of pixels at a time.
  bool Produce(const BoundTail& tail, Points sums, Span own, Span cols, Workspace& space) const {
    constexpr int64_t kSideBySide = 8;
    constexpr int64_t kRowStride = kSideBySide * kTileSide * kStrip + kFewestCols;
    float* const results = NewFloats(kTileSide * kRowStride, space.results);
    for (int64_t tile = own.begin; tile < own.end;) {
      const auto [image, y, x] = CornerOf(tile);
      const int64_t count = std::min({kSideBySide, own.end - tile, across_ - x / kTileSide});
      for (int64_t i = 0; i < count; ++i, ++tile, sums.first += kStrip) {
        float* const to = results + i * kTileSide * kStrip;
        if (!tail.loops().transform_sums(to, kRowStride, sums, cols.size())) return false;
      }
      const int64_t pixels = std::min(count * kTileSide, width_ - x);
      for (int64_t i = 0; i < std::min<int64_t>(kTileSide, height_ - y); ++i) {
        const int64_t first = (image * height_ + y + i) * width_ + x;
        tail.Produce({{first, first + pixels}, cols}, space.tail, [&](const tiles::Output& output) {
          tail.loops().finish(output, {results + i * kRowStride, kStrip, pixels}, cols.size());
        });
      }
    }
    return true;
  }

  int32_t input_;
  Images given_;
  Weight weight_;
  std::unique_ptr<Algorithm> direct_;
  int64_t top_;  // The padding.
  int64_t left_;
  int64_t width_;  // Of the result.
  int64_t height_;
  int64_t across_;  // Tiles.
  int64_t down_;
  int64_t tiles_;
  std::vector<float> zeros_;
};

}  // namespace

bool SuitsWinograd(const Layer& layer, int64_t inputs) {
  const auto is_plain = [](const Window& w) {
    return w.taps == 3 && w.stride == 1 && w.dilation == 1;
  };
  const fusion::Grid& grid = layer.grid();
  const int64_t tiles =
      CeilDiv(grid.rows / layer.width, kTileSide) * CeilDiv(layer.width, kTileSide);
  // The tiles have to lie mostly inside the image.
  return layer.kind == Layer::Kind::kConvolution && layer.groups == 1 && is_plain(layer.rows) &&
         is_plain(layer.cols) && inputs >= kFewestCols && grid.images * tiles >= kFewestTiles &&
         grid.rows >= 9 * tiles;
}

std::unique_ptr<Algorithm> ByWinograd(const Layouts& layouts, const Layer& layer) {
  return std::make_unique<Winograd>(layouts, layer);
}

}  // namespace keyrail::cpu::network
