// Sums and extremes along axes. Tiles are folded in local memory, and a tree joins their results.
#include <bit>

#include "plugins/mtia/kernels.h"

namespace keyrail::mtia {
namespace {

using loops::Fold;
using loops::Partials;

constexpr int64_t kColumnsAtOnce = kTile / loops::kMaxFoldedRows;

struct Reduce {
  Buffer in;
  Buffer out;
  Factors shape;  // The middle is folded.
  Fold fold;

  void Run(Chip& chip) const {
    const Matrix source = in.Read(chip);
    const Matrix target = out.Write(chip);
    if (shape.middle == 0) return loops::FillWithZeros(target);
    const bool by_rows = shape.inner == 1;
    const int64_t depth = std::min(shape.middle, by_rows ? kTile : loops::kMaxFoldedRows);
    const int64_t width = std::min(kColumnsAtOnce, by_rows ? kTile / depth : shape.inner);
    const int64_t leaves = CeilDiv(shape.middle, depth);
    const KrDType dtype = IsInexact(in.dtype)           ? KR_DTYPE_FLOAT32
                          : in.dtype == KR_DTYPE_UINT64 ? KR_DTYPE_UINT64
                                                        : KR_DTYPE_INT64;
    const Tree tree = {
        ActiveLoops().fold(fold, dtype),
        dtype,
        by_rows,
        depth,
        chip.Local<int64_t>(kTile),
        chip.Local<int64_t>(2 * kColumnsAtOnce * (std::bit_width<uint64_t>(leaves) + 1))};
    chip.CountSimd(in.count, CeilDiv(in.count, kProcessingElements));

    // A line holds the elements that fall to one result.
    const int64_t size = ItemSize(in.dtype);
    const int64_t lines = by_rows ? shape.outer : shape.inner;
    for (int64_t slab = 0; slab < (by_rows ? 1 : shape.outer); ++slab) {
      const Matrix all = {source.At(0, slab * shape.middle * shape.inner),
                          in.dtype,
                          lines,
                          shape.middle,
                          by_rows ? shape.middle * size : size,
                          shape.inner * size};
      ForEachPiece(0, lines, width, [&](int64_t first, int64_t count) {
        tree.Fold(all.Rows(first, count), 0, leaves, 0);
        const Partials found = tree.Level(0);
        const bool locates = fold == Fold::kArgMax || fold == Fold::kArgMin;
        CopyMatrix(target.Cols(slab * lines + first, count),
                   locates ? Matrix::Dense(found.positions, KR_DTYPE_INT64, 1, count)
                           : Matrix::Dense(found.values, dtype, 1, count));
      });
    }
  }

 private:
  struct Tree {
    const loops::FoldLoops& folds;
    KrDType dtype;
    bool by_rows;
    int64_t depth;
    int64_t* tile;
    int64_t* levels;

    Partials Level(int level) const {
      int64_t* values = levels + 2 * kColumnsAtOnce * level;
      return {values, values + kColumnsAtOnce};
    }

    // Leaves the result for the leaves from `begin` up to `end` at `level`.
    void Fold(const Matrix& lines, int64_t begin, int64_t end, int level) const {
      if (end - begin == 1) {
        const Matrix leaf = lines.Cols(begin * depth, depth);
        const auto loop = by_rows ? folds.rows : folds.columns;
        return loop(Staged(by_rows ? leaf : leaf.Transposed(), dtype, tile), begin * depth,
                    Level(level));
      }
      const int64_t middle = (begin + end + 1) / 2;
      Fold(lines, begin, middle, level);
      Fold(lines, middle, end, level + 1);
      folds.merge(Level(level), Level(level + 1), lines.rows);
    }
  };
};

// Bit i is set if axis i is folded. `axis` is a list, one axis, or none for all.
uint64_t FoldedAxes(const KrValue& axis, int rank) {
  if (axis.tag == KR_NONE) return ~uint64_t{0};
  uint64_t axes = 0;
  for (const KrValue& item : axis.tag == KR_INT ? std::span(&axis, 1) : ItemsOf(axis)) {
    axes |= uint64_t{1} << (item.as.i < 0 ? item.as.i + rank : item.as.i);
  }
  return axes;
}

template <Fold kFold>
void LaunchReduce(KrCall& call, const KrValue* args, KrValue* results) {
  const KrTensor* x = args[0].as.tensor;
  const Buffer out = Buffer::Of(results[0]);
  const int rank = RankOf(x);
  const uint64_t axes = FoldedAxes(args[1], rank);
  const auto is_folded = [&](int i) { return (axes >> i & 1) != 0; };
  int begin = 0;
  int end = rank;
  while (begin < end && !is_folded(begin)) ++begin;
  while (begin < end && !is_folded(end - 1)) --end;
  const Factors shape = Factors::Of(x, begin, end);
  if (shape.outer * shape.inner == out.count) {
    return Launch(call, Reduce{Buffer::Of(x), out, shape, kFold});
  }
  // The folded axes are not neighbours, so the DMA engine first moves them to the end.
  SizeVector order;
  for (const bool folded : {false, true}) {
    for (int i = 0; i < rank; ++i) {
      if (is_folded(i) == folded) order.push_back(i);
    }
  }
  const Tensor moved = "contiguous"_op("transpose"_op(x, SizeList(order)));
  Launch(call, Reduce{Buffer::Of(moved.get()), out, {out.count, x->numel / out.count, 1}, kFold});
}

}  // namespace

void RegisterReductions(const Registrar& registrar) {
  const auto add = [&](const char* op, int num_args, KrKernel kernel) {
    registrar.DeviceKernel(op, kDevice, num_args, kernel, KR_KERNEL_CONTIGUOUS);
  };
  add("sum", 4, kKernel<LaunchReduce<Fold::kSum>>);
  add("max", 3, kKernel<LaunchReduce<Fold::kMax>>);
  add("min", 3, kKernel<LaunchReduce<Fold::kMin>>);
  add("argmax", 3, kKernel<LaunchReduce<Fold::kArgMax>>);
  add("argmin", 3, kKernel<LaunchReduce<Fold::kArgMin>>);
}

}  // namespace keyrail::mtia
