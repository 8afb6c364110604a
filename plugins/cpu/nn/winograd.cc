// conv2d with 3x3 filters and unit strides, as one matrix product for each of the 16 points of
// Winograd's transform: (outputs by inputs) times (inputs by tiles).
#include "libs/loops/winograd.h"

#include <atomic>
#include <utility>

#include "plugins/cpu/common/workspaces.h"
#include "plugins/cpu/matmul/multiply.h"
#include "plugins/cpu/nn/convolution.h"
#include "plugins/cpu/nn/layers.h"

namespace keyrail::cpu {
namespace {

using winograd::kPoints;
using winograd::kSlack;

constexpr KrDType kFloat = KR_DTYPE_FLOAT32;
constexpr int64_t kFloatSize = sizeof(float);

// A matrix for each point.
class Stack {
 public:
  Stack() = default;
  Stack(int64_t rows, int64_t cols, int64_t row_stride, Scratch& scratch)
      : gap_(OddLines(rows * row_stride + kSlack * kFloatSize)),
        first_{scratch.Get(kPoints * gap_), kFloat, rows, cols, row_stride, kFloatSize} {}

  Matrix operator[](int point) const { return first_.Shifted(point * gap_); }
  winograd::Runs Row(int64_t row) const { return {first_.At<float>(row), gap_ / kFloatSize}; }
  void Clear() const { std::fill_n(first_.data, kPoints * gap_, std::byte{}); }

 private:
  int64_t gap_ = 0;
  Matrix first_{};
};

// A task takes some of the filters over a patch: a rectangle of tiles in one image.
class Convolver {
 public:
  explicit Convolver(const Convolution& job)
      : job_(job),
        inputs_(job.inputs()),
        outputs_(job.outputs()),
        bias_(static_cast<const float*>(StageVector(Borrow(job.bias), kFloat, bias_scratch_))),
        result_(FirstMatrix(job.out)) {
    // A patch's transform should stay in the second-level cache, and be several panels wide.
    const int64_t tiles = inputs_ <= 48 ? 128 : 64;
    across_ = EvenPart(CeilDiv(result_.cols, 2), tiles, 16);
    down_ = EvenPart(CeilDiv(result_.rows, 2), std::max<int64_t>(1, tiles / across_));
    patches_across_ = CeilDiv(result_.cols, 2 * across_);
    patches_each_ = patches_across_ * CeilDiv(result_.rows, 2 * down_);
    patches_ = patches_each_ * (ChannelsOf(job.out).rows / outputs_);
    height_ = EvenPart(outputs_, inputs_ >= 256 ? 12 : 36, 6);
    blocks_ = CeilDiv(outputs_, height_);
  }

  bool Run() {
    // With one patch, filters are used once, and had better not leave the cache in between.
    if (patches_ > 1) {
      filters_ = Stack(outputs_, inputs_, inputs_ * kFloatSize, filters_scratch_);
      // Whole vectors, so that no piece writes to another's.
      const int64_t count = outputs_ * inputs_;
      ParallelFor(CeilDiv(count, kSlack), 32 * kSlack, [&](int64_t begin, int64_t end) {
        const winograd::Runs all = filters_.Row(0);
        winograd::TransformFilters({all.first + begin * kSlack, all.gap},
                                   job_.filters.At<float>(0) + 9 * begin * kSlack,
                                   std::min(end * kSlack, count) - begin * kSlack);
      });
    }
    ParallelForEach<Workspace>(patches_ * blocks_,
                               kPoints * ProductWork(height_, inputs_, down_ * across_),
                               [&](Workspace& space, int64_t i) { RunTask(space, i); });
    return finite_;
  }

 private:
  struct Workspace {
    Multiplier multiplier;
    Scratch band;
    Scratch filters;
    Scratch inputs;
    Scratch products;
    int64_t patch = -1;  // The one that `inputs` holds.
  };

  struct Patch {
    int64_t image;
    int64_t top;  // In elements of the result.
    int64_t left;
    winograd::Band band;
  };

  Patch PatchAt(int64_t index, Scratch& scratch) const {
    const int64_t top = index % patches_each_ / patches_across_ * 2 * down_;
    const int64_t left = index % patches_across_ * 2 * across_;
    const Matrix band = NewMatrix(kFloat, 2 * down_ + 2, 2 * across_ + 2 + kSlack, scratch);
    return {index / patches_each_,
            top,
            left,
            {band.At<float>(0), band.cols, std::min(down_, CeilDiv(result_.rows - top, 2)),
             std::min(across_, CeilDiv(result_.cols - left, 2))}};
  }

  static Matrix MatrixOf(const winograd::Band& band) {
    return Matrix::Dense(band.first, kFloat, 2 * band.down + 2, band.stride);
  }

  void TransformPatch(const Stack& to, const Patch& patch) const {
    const Matrix band = MatrixOf(patch.band);
    FillWithZeros(band);  // The padding stays as it is from one channel to the next.
    const Matrix image = FirstMatrix(job_.in).Shifted(patch.image * BroadcastStride(job_.in, 0, 4));
    const Span ys = job_.rows.Inside({patch.top, patch.top + band.rows}, 0, image.rows);
    const Span xs =
        job_.cols.Inside({patch.left, patch.left + 2 * patch.band.across + 2}, 0, image.cols);
    const int64_t channel_stride = ByteStride(job_.in, RankOf(job_.in) - 3);
    for (int64_t channel = 0; channel < inputs_; ++channel) {
      if (ys.size() > 0 && xs.size() > 0) {
        CopyMatrix(band.Block(ys.begin - patch.top, xs.begin - patch.left, ys.size(), xs.size()),
                   image.Shifted(channel * channel_stride)
                       .Block(job_.rows.Source(ys.begin, 0), job_.cols.Source(xs.begin, 0),
                              ys.size(), xs.size()));
      }
      winograd::TransformInputs(to.Row(channel), patch.band);
    }
  }

  void RunTask(Workspace& space, int64_t index) {
    if (!finite_.load(std::memory_order_relaxed)) return;
    const Patch patch = PatchAt(index / blocks_, space.band);
    const int64_t tiles = patch.band.down * patch.band.across;
    const int64_t row_stride = OddLines(down_ * across_ * kFloatSize);
    const Stack inputs(inputs_, tiles, row_stride, space.inputs);
    const Stack products(height_, tiles, row_stride, space.products);
    if (space.patch < 0) products.Clear();  // What lies beside the tiles has to be finite too.
    if (std::exchange(space.patch, index / blocks_) != index / blocks_) {
      TransformPatch(inputs, patch);
    }

    const int64_t first = index % blocks_ * height_;
    const int64_t count = std::min(height_, outputs_ - first);
    Stack filters = filters_;
    if (patches_ == 1) {
      filters = Stack(height_, inputs_, inputs_ * kFloatSize, space.filters);
      winograd::TransformFilters(filters.Row(0), job_.filters.At<float>(first), count * inputs_);
    }
    const auto block = [&](int point) {
      return filters[point].Rows(patches_ == 1 ? 0 : first, count);
    };
    for (int point = 0; point < kPoints; ++point) {
      space.multiplier.RunOnPanels({products[point].Rows(0, count), block(point), inputs[point]},
                                   point + 1 < kPoints ? block(point + 1) : Matrix{});
    }

    const int64_t channel_stride = result_.rows * result_.cols * ItemSize(result_.dtype);
    for (int64_t k = 0; k < count; ++k) {
      const float bias = bias_ != nullptr ? bias_[first + k] : 0;
      if (!winograd::TransformOutputs(patch.band, products.Row(k), bias)) finite_ = false;
      const Matrix to = result_.Shifted((patch.image * outputs_ + first + k) * channel_stride)
                            .Block(patch.top, patch.left, 2 * down_, 2 * across_);
      CopyMatrix(to, MatrixOf(patch.band).Block(0, 0, to.rows, to.cols));
    }
  }

  const Convolution& job_;
  const int64_t inputs_;
  const int64_t outputs_;
  Scratch bias_scratch_;
  const float* bias_;    // Or null.
  const Matrix result_;  // Its first channel.
  int64_t down_;         // Tiles in a patch.
  int64_t across_;
  int64_t patches_across_;
  int64_t patches_each_;  // In an image.
  int64_t patches_;
  int64_t height_;  // Filters in a task.
  int64_t blocks_;
  Scratch filters_scratch_;
  Stack filters_;
  std::atomic<bool> finite_ = true;
};

}  // namespace

bool SuitsWinograd(const Convolution& job) {
  const auto is_plain = [](const Window& w) {
    return w.taps == 3 && w.stride == 1 && w.dilation == 1;
  };
  const Matrix result = FirstMatrix(job.out);
  const int64_t images = ChannelsOf(job.out).rows / job.filters.rows;
  // The transforms have to be small beside the products.
  return job.filters.dtype == kFloat && job.groups == 1 && is_plain(job.rows) &&
         is_plain(job.cols) && std::min(job.inputs(), job.outputs()) >= 16 &&
         std::min(result.rows, result.cols) >= 7 && images * result.rows * result.cols >= 128;
}

bool ConvolveByWinograd(const Convolution& job) { return Convolver(job).Run(); }

}  // namespace keyrail::cpu
