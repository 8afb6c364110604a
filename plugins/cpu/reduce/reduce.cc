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
// leaves, rectangles that take up to `depth_` elements for each result.
class Leaves {
 public:
  Leaves(Fold fold, const KrLayout& in, uint64_t axes, KrDType dtype, int64_t out_itemsize)
      : dtype_(FoldDType(fold, dtype)) {
    FindKeptAxes(in, axes, out_itemsize);
    FindFoldedAxes(in, axes, /*any_order=*/!Locates(fold));
    by_rows_ = across_.size == 1 || std::abs(along_.strides[0]) <= std::abs(across_.strides[0]);
    // A transposing copy costs less than vectors that are mostly empty.
    if (by_rows_ && along_.size < kShortAxis && across_.size >= kShortAxis) by_rows_ = false;
    const bool narrow = !by_rows_ && across_.size < kShortAxis / 2 && along_.size >= kShortAxis;
    by_rows_ = by_rows_ || narrow;
    // Rows a whole number of pages apart share one set of the nearest cache, which has few ways.
    const bool crowded = along_.strides[0] % kPageSize == 0 && !Locates(fold);
    const int64_t rows = crowded ? kMaxFoldedRows / 2 : kMaxFoldedRows;
    const int64_t area = dtype_ == KR_DTYPE_UINT8 ? 4 * kLeafArea : kLeafArea;
    const int64_t usual = by_rows_ ? area / (narrow ? across_.size : 1) : rows;
    CutLines(in, usual, /*deepest=*/by_rows_ && !narrow ? usual + usual / 8 : usual);
    const int64_t widest =
        by_rows_ ? std::clamp<int64_t>(area / depth_, 1, kMaxWidth) : kMaxColumns;
    width_ = std::min(across_.size, widest);
    blocks_across_ = CeilDiv(across_.size, width_);
    leaves_per_line_ = CeilDiv(line_, depth_);
    leaves_along_ = along_.size / line_ * leaves_per_line_;
  }

  FoldOrder order() const { return {{order_, order_ + num_folded_}, by_rows_, line_, depth_}; }

 protected:
  KrDType dtype_;
  Nest<2> kept_;  // The input and the results, without `across_`.
  Axis<2> across_;
  Nest<1> folded_;  // Without `along_`.
  Axis<1> along_;
  bool by_rows_;  // Whether a leaf has a row for each result, or a column.
  int64_t width_;
  int64_t depth_;
  int64_t line_;  // It divides `along_`.
  int64_t blocks_across_;
  int64_t leaves_per_line_;
  int64_t leaves_along_;

 private:
  void FindKeptAxes(const KrLayout& in, uint64_t axes, int64_t out_stride) {
    for (int i = in.ndim - 1; i >= 0; --i) {
      if ((axes >> i & 1) != 0) continue;
      kept_.Push({in.shape[i], {in.strides[i] * ItemSize(in.dtype), out_stride}});
      out_stride *= in.shape[i];
    }
    kept_.SortBy(0);
    kept_.Coalesce();
    across_ = kept_.TakeInnermost();
  }

  void FindFoldedAxes(const KrLayout& in, uint64_t axes, bool any_order) {
    const auto step = [&](int k) { return std::abs(in.strides[order_[k]]); };
    for (int i = 0; i < in.ndim; ++i) {
      if ((axes >> i & 1) == 0 || in.shape[i] == 1) continue;
      order_[num_folded_] = static_cast<int8_t>(i);
      for (int k = num_folded_++; any_order && k > 0 && step(k - 1) < step(k); --k) {
        std::swap(order_[k - 1], order_[k]);
      }
    }
    for (const int i : std::span(order_, num_folded_)) {
      folded_.Push({in.shape[i], {in.strides[i] * ItemSize(in.dtype)}});
    }
    folded_.Coalesce();
    int best = folded_.rank() - 1;
    for (int i = best - 1; any_order && i >= 0 && folded_[best].size < kShortAxis; --i) {
      if (folded_[i].size > folded_[best].size) best = i;
    }
    // The axes that make up that one go last.
    int8_t* begin = order_;
    int8_t* end = order_;
    for (int i = 0; i <= best; ++i) {
      begin = end;
      for (int64_t size = 1; size < folded_[i].size;) size *= in.shape[*end++];
    }
    std::rotate(begin, end, order_ + num_folded_);
    along_ = best >= 0 ? folded_.Take(best) : folded_.TakeInnermost();
  }

  // A leaf has all of the innermost axes that fit, and as much as it can of the next. It may pass
  // the usual depth for them, or rows just over a power of two would leave leaves half empty.
  void CutLines(const KrLayout& in, int64_t usual, int64_t deepest) {
    line_ = depth_ = along_.size;
    if (along_.size <= deepest) return;
    line_ = 1;
    for (int k = num_folded_ - 1; line_ <= deepest; --k) {
      depth_ = std::min(CeilDiv(usual, line_), deepest / line_) * line_;
      line_ *= in.shape[order_[k]];
    }
  }

  int num_folded_ = 0;
  int8_t order_[KR_MAX_RANK];  // The input's folded axes.
};

class Reducer : Leaves {
 public:
  explicit Reducer(const Reduction& job)
      : Leaves(job.fold, job.in->layout, job.axes, job.dtype, ItemSize(job.out_dtype)),
        job_(job),
        loops_(job.loops != nullptr ? *job.loops : ActiveLoops().fold(job.fold, dtype_)) {}

  void Run() const {
    const int64_t blocks = kept_.count() * blocks_across_;
    const int64_t leaves = folded_.count() * leaves_along_;
    const int64_t work = leaves * depth_ * width_;
    const int64_t levels = std::bit_width<uint64_t>(leaves) + 1;
    // With few blocks, threads share out the branches of each tree.
    const int64_t most = std::min({leaves, kEnoughTasks / blocks, work / kWorkPerThread});
    if (most < 2) {
      return ParallelFor(blocks, work, [&](int64_t begin, int64_t end) {
        Workspace space{{levels, width_}};
        for (int64_t i = begin; i < end; ++i) {
          const Block block = BlockAt(i);
          FoldTree(block, 0, leaves, space.levels[0], 1, space);
          Finish(block, space.levels[0]);
        }
      });
    }
    // Up to twice as many, so that a short last one leaves the threads evenly loaded.
    const auto span = static_cast<int64_t>(std::bit_floor<uint64_t>(leaves / most));
    const int64_t branches = CeilDiv(leaves, span);
    const PartialRows tips(blocks * branches, width_);
    ParallelFor(blocks * branches, work / branches, [&](int64_t begin, int64_t end) {
      Workspace space{{levels, width_}};
      for (int64_t i = begin; i < end; ++i) {
        const int64_t first = i % branches * span;
        FoldTree(BlockAt(i / branches), first, std::min(first + span, leaves), tips[i], 0, space);
      }
    });
    for (int64_t i = 0; i < blocks; ++i) {
      const Block block = BlockAt(i);
      for (int64_t gap = 1; gap < branches; gap *= 2) {
        for (int64_t k = i * branches; k + gap < (i + 1) * branches; k += 2 * gap) {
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

  Block BlockAt(int64_t index) const {
    const auto [in, out] = kept_.OffsetsAt(index / blocks_across_);
    const int64_t first = index % blocks_across_ * width_;
    return {DataOf<std::byte>(job_.in) + (in + first * across_.strides[0]),
            job_.out + (out + first * across_.strides[1]), std::min(width_, across_.size - first)};
  }

  void FoldLeaf(const Block& block, int64_t index, Partials out, Workspace& space) const {
    const int64_t outer = folded_.rank() == 0 ? 0 : index / leaves_along_;
    index -= outer * leaves_along_;
    const int64_t line = line_ == along_.size ? 0 : index / leaves_per_line_;
    const int64_t first = line * line_ + (index - line * leaves_per_line_) * depth_;
    const Matrix lines = {block.in + folded_.OffsetsAt(outer)[0],
                          DTypeOf(job_.in),
                          block.width,
                          along_.size,
                          across_.strides[0],
                          along_.strides[0]};
    Matrix leaf = lines.Cols(first, std::min(depth_, (line + 1) * line_ - first));
    if (!by_rows_) leaf = leaf.Transposed();
    if (leaf.dtype != job_.dtype) leaf = DenseCopy(leaf, job_.dtype, space.cast);
    const auto loop = by_rows_ ? loops_.rows : loops_.columns;
    leaf = StageInput(leaf, dtype_, space.staged);
    if (job_.terms != Terms::kElements) leaf = Deviations(block, leaf, space);
    loop(leaf, outer * along_.size + first, out);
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
    const int64_t middle = begin + static_cast<int64_t>(std::bit_floor<uint64_t>(end - begin - 1));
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
  const FoldLoops& loops_;
};

[[gnu::noinline]] void ReduceInTree(const Reduction& reduction) { Reducer(reduction).Run(); }

}  // namespace

// Most narrow integers are widened, so that they need no loops of their own. Sums still wrap.
KrDType FoldDType(Fold fold, KrDType dtype) {
  if (IsInexact(dtype) || dtype == KR_DTYPE_UINT64) return ComputeDType(dtype);
  if (fold == Fold::kSum) return KR_DTYPE_INT64;
  if ((dtype == KR_DTYPE_BOOL || dtype == KR_DTYPE_UINT8) && !Locates(fold)) return KR_DTYPE_UINT8;
  return ItemSize(dtype) < 4 || dtype == KR_DTYPE_INT32 ? KR_DTYPE_INT32 : KR_DTYPE_INT64;
}

FoldOrder OrderOfReduce(Fold fold, const KrLayout& in, uint64_t axes, KrDType dtype) {
  return Leaves(fold, in, axes, dtype, /*out_itemsize=*/1).order();
}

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
