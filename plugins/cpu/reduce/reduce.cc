#include "plugins/cpu/reduce/reduce.h"

#include <bit>

#include "keyrail/sdk/element.h"
#include "plugins/cpu/common/libraries.h"

namespace keyrail::cpu {
namespace {

using Terms = Reduction::Terms;

constexpr int64_t kLeafArea = 8 * 1024;  // In elements.
constexpr int64_t kMaxWidth = 1024;
constexpr int64_t kMaxColumns = 4096;  // Whole rows read faster than pieces of them.
constexpr int64_t kShortAxis = 16;
constexpr int64_t kEnoughTasks = 32;
constexpr int64_t kPageSize = 4096;

bool Locates(Fold fold) { return fold == Fold::kArgMax || fold == Fold::kArgMin; }

// Most narrow integers are widened, so that they need no loops of their own. Sums still wrap.
KrDType FoldDType(Fold fold, KrDType dtype) {
  if (IsInexact(dtype) || dtype == KR_DTYPE_UINT64) return ComputeDType(dtype);
  if (fold == Fold::kSum) return KR_DTYPE_INT64;
  if ((dtype == KR_DTYPE_BOOL || dtype == KR_DTYPE_UINT8) && !Locates(fold)) return KR_DTYPE_UINT8;
  return ItemSize(dtype) < 4 || dtype == KR_DTYPE_INT32 ? KR_DTYPE_INT32 : KR_DTYPE_INT64;
}

// Equal rows of partial results in one block of memory.
class PartialRows {
 public:
  PartialRows(int64_t rows, int64_t width)
      : row_bytes_(CeilDiv(width, 8) * 8 * kBytesEach), data_(scratch_.Get(rows * row_bytes_)) {}

  Partials operator[](int64_t row) const {
    std::byte* start = data_ + row * row_bytes_;
    return {start, reinterpret_cast<int64_t*>(start + row_bytes_ / 2)};
  }

 private:
  static constexpr int64_t kBytesEach = 16;  // A complex128, or a real value and its position.

  Scratch scratch_;
  int64_t row_bytes_;
  std::byte* data_;
};

// Results are made in blocks of up to `width_` neighbours. The elements of a block are cut into
// leaves, rectangles that take `depth_` elements for each result, which a tree then joins.
class Reducer {
 public:
  explicit Reducer(const Reduction& reduction)
      : job_(reduction),
        dtype_(FoldDType(job_.fold, job_.dtype)),
        loops_(job_.loops != nullptr ? *job_.loops : ActiveLoops().fold(job_.fold, dtype_)) {
    SplitAxes();
    by_rows_ = across_.size == 1 || std::abs(along_.strides[0]) <= std::abs(across_.strides[0]);
    // A transposing copy costs less than vectors that are mostly empty.
    if (by_rows_ && along_.size < kShortAxis && across_.size >= kShortAxis) by_rows_ = false;
    const bool narrow = !by_rows_ && across_.size < kShortAxis / 2 && along_.size >= kShortAxis;
    by_rows_ = by_rows_ || narrow;
    // Rows a whole number of pages apart share one set of the nearest cache, which has few ways.
    const bool crowded = along_.strides[0] % kPageSize == 0 && !Locates(job_.fold);
    const int64_t rows = crowded ? kMaxFoldedRows / 2 : kMaxFoldedRows;
    const int64_t area = dtype_ == KR_DTYPE_UINT8 ? 4 * kLeafArea : kLeafArea;
    depth_ = std::min(along_.size, by_rows_ ? area / (narrow ? across_.size : 1) : rows);
    width_ = std::min(across_.size, by_rows_ ? std::min(kMaxWidth, area / depth_) : kMaxColumns);
    blocks_across_ = CeilDiv(across_.size, width_);
    leaves_along_ = CeilDiv(along_.size, depth_);
  }

  void Run() const {
    const int64_t blocks = kept_.count() * blocks_across_;
    const int64_t leaves = folded_.count() * leaves_along_;
    const int64_t work = leaves * depth_ * width_;
    const int64_t levels = std::bit_width<uint64_t>(leaves) + 1;
    // With few blocks, threads share out the branches of each tree.
    const int64_t branches = std::bit_floor<uint64_t>(
        std::max<int64_t>(1, std::min({leaves, kEnoughTasks / blocks, work / kWorkPerThread})));
    if (branches == 1) {
      return ParallelFor(blocks, work, [&](int64_t begin, int64_t end) {
        Workspace space{{levels, width_}};
        for (int64_t i = begin; i < end; ++i) {
          const Block block = BlockAt(i);
          FoldTree(block, 0, leaves, space.levels[0], 1, space);
          Finish(block, space.levels[0]);
        }
      });
    }
    const PartialRows tips(blocks * branches, width_);
    ParallelFor(blocks * branches, work / branches, [&](int64_t begin, int64_t end) {
      Workspace space{{levels, width_}};
      for (int64_t i = begin; i < end; ++i) {
        const int64_t branch = i % branches;
        FoldTree(BlockAt(i / branches), leaves * branch / branches,
                 leaves * (branch + 1) / branches, tips[i], 0, space);
      }
    });
    for (int64_t i = 0; i < blocks; ++i) {
      const Block block = BlockAt(i);
      for (int64_t gap = 1; gap < branches; gap *= 2) {
        for (int64_t k = i * branches; k < (i + 1) * branches; k += 2 * gap) {
          loops_.merge(tips[k], tips[k + gap], block.width);
        }
      }
      Finish(block, tips[i * branches]);
    }
  }

 private:
  struct Block {
    std::byte* in;
    std::byte* out;
    int64_t width;
  };

  struct Workspace {
    PartialRows levels;
    Scratch cast;
    Scratch staged;
    Scratch centers;
    Scratch deviations;
  };

  void SplitAxes() {
    const DLTensor& in = job_.in->dl;
    int64_t out_stride = ItemSize(job_.out_dtype);
    for (int i = in.ndim - 1; i >= 0; --i) {
      if ((job_.axes >> i & 1) != 0) continue;
      kept_.Push({in.shape[i], {ByteStride(job_.in, i), out_stride}});
      out_stride *= in.shape[i];
    }
    kept_.SortBy(0);
    kept_.Coalesce();
    across_ = kept_.TakeInnermost();

    for (int i = 0; i < in.ndim; ++i) {
      if ((job_.axes >> i & 1) != 0) folded_.Push({in.shape[i], {ByteStride(job_.in, i)}});
    }
    const bool any_order = !Locates(job_.fold);
    if (any_order) folded_.SortBy(0);
    folded_.Coalesce();
    int best = folded_.rank() - 1;
    for (int i = best - 1; any_order && i >= 0 && folded_[best].size < kShortAxis; --i) {
      if (folded_[i].size > folded_[best].size) best = i;
    }
    along_ = best >= 0 ? folded_.Take(best) : folded_.TakeInnermost();
  }

  Block BlockAt(int64_t index) const {
    const auto [in, out] = kept_.OffsetsAt(index / blocks_across_);
    const int64_t first = index % blocks_across_ * width_;
    return {DataOf<std::byte>(job_.in) + (in + first * across_.strides[0]),
            job_.out + (out + first * across_.strides[1]), std::min(width_, across_.size - first)};
  }

  void FoldLeaf(const Block& block, int64_t index, Partials out, Workspace& space) const {
    const int64_t line = folded_.rank() == 0 ? 0 : index / leaves_along_;
    const int64_t first = (index - line * leaves_along_) * depth_;
    const Matrix lines = {block.in + folded_.OffsetsAt(line)[0],
                          DTypeOf(job_.in),
                          block.width,
                          along_.size,
                          across_.strides[0],
                          along_.strides[0]};
    Matrix leaf = lines.Cols(first, depth_);
    if (!by_rows_) leaf = leaf.Transposed();
    if (leaf.dtype != job_.dtype) leaf = DenseCopy(leaf, job_.dtype, space.cast);
    const auto loop = by_rows_ ? loops_.rows : loops_.columns;
    leaf = StageInput(leaf, dtype_, space.staged);
    if (job_.terms != Terms::kElements) leaf = Deviations(block, leaf, space);
    loop(leaf, line * along_.size + first, out);
  }

  Matrix Results(const Block& block) const {
    return {block.out, job_.out_dtype, 1, block.width, 0, across_.strides[1]};
  }

  Matrix Deviations(const Block& block, const Matrix& leaf, Workspace& space) const {
    const Matrix centers = StageInput(Results(block), dtype_, space.centers);
    const Matrix deviations = NewMatrix(dtype_, leaf.rows, leaf.cols, space.deviations);
    const MapLoop subtract = ActiveLoops().map(Map::kSubtract, dtype_);
    for (int64_t row = 0; row < leaf.rows; ++row) {
      const void* in[] = {leaf.At(row), centers.At(0, by_rows_ ? row : 0)};
      subtract(deviations.At(row), in, by_rows_ ? 0b10 : 0, leaf.cols);
    }
    if (job_.terms == Terms::kSquaredDeviations) {
      const void* in[] = {deviations.data, deviations.data};
      ActiveLoops().map(Map::kMultiply, dtype_)(deviations.data, in, 0, leaf.rows * leaf.cols);
    }
    return deviations;
  }

  // It may use the workspace's levels from `level` on.
  void FoldTree(const Block& block, int64_t begin, int64_t end, Partials out, int level,
                Workspace& space) const {
    if (end - begin == 1) return FoldLeaf(block, begin, out, space);
    const int64_t middle = begin + (end - begin + 1) / 2;
    FoldTree(block, begin, middle, out, level, space);
    FoldTree(block, middle, end, space.levels[level], level + 1, space);
    loops_.merge(out, space.levels[level], block.width);
  }

  void Finish(const Block& block, Partials partials) const {
    if (job_.average) {
      alignas(16) std::byte terms[16];
      StoreElement(kr_int(folded_.count() * along_.size), dtype_, terms);
      const void* in[] = {partials.values, terms};
      ActiveLoops().map(Map::kDivide, dtype_)(partials.values, in, 0b10, block.width);
    }
    CopyMatrix(Results(block),
               Locates(job_.fold)
                   ? Matrix::Dense(partials.positions, KR_DTYPE_INT64, 1, block.width)
                   : Matrix::Dense(partials.values, dtype_, 1, block.width));
  }

  const Reduction& job_;
  KrDType dtype_;
  const FoldLoops& loops_;
  Nest<2> kept_;  // The input and the results, without `across_`.
  Axis<2> across_;
  Nest<1> folded_;  // Without `along_`.
  Axis<1> along_;
  bool by_rows_;  // Whether a leaf has a row for each result, or a column.
  int64_t width_;
  int64_t depth_;
  int64_t blocks_across_;
  int64_t leaves_along_;
};

[[gnu::noinline]] void ReduceInTree(const Reduction& reduction) { Reducer(reduction).Run(); }

}  // namespace

void Reduce(const Reduction& reduction) {
  const auto& [fold, in, axes, dtype, average, out, out_dtype, loops, terms] = reduction;
  const bool one_leaf = axes == kAllAxes && in->numel <= kLeafArea && IsContiguous(in) &&
                        DTypeOf(in) == dtype && FoldDType(fold, dtype) == dtype && !average &&
                        loops == nullptr && terms == Terms::kElements &&
                        (Locates(fold) || out_dtype == dtype);
  if (!one_leaf) return ReduceInTree(reduction);
  uint64_t unused_value = 0;
  const Partials partials = Locates(fold) ? Partials{&unused_value, reinterpret_cast<int64_t*>(out)}
                                          : Partials{out, nullptr};
  ActiveLoops()
      .fold(fold, dtype)
      .rows(Matrix::Dense(DataOf<void>(in), dtype, 1, in->numel), 0, partials);
}

}  // namespace keyrail::cpu
