#include "plugins/cpu/map.h"

namespace keyrail::cpu {
namespace {

// The sizes of tiles, in elements.
constexpr int64_t kDirectTile = 16 * 1024;
constexpr int64_t kStagedTile = 2 * 1024;  // Its copies stay in the first-level cache.
constexpr int64_t kTransposedSide = 64;
// Rows shorter than this are not worth a call each.
constexpr int64_t kShortRow = 32;

// Cuts the operands into rectangles. Their rows follow the result's innermost axis, and their
// columns that of an input that lies another way, so that both use whole cache lines.
template <int N>
class Tiling {
 public:
  explicit Tiling(const Operands<N>& operands) : operands_(operands) {
    const DLTensor& result = operands[0].tensor()->dl;
    for (int i = 0; i < result.ndim; ++i) {
      Axis<N> axis{result.shape[i], {}};
      for (int k = 0; k < N; ++k) {
        const KrTensor* tensor = operands[k].tensor();
        if (tensor != nullptr) axis.strides[k] = BroadcastStride(tensor, i, result.ndim);
      }
      outer_.Push(axis);
    }
    outer_.SortBy(0);
    outer_.Coalesce();
    cols_ = outer_.TakeInnermost();
    const int crossing = CrossingAxis();
    rows_ = crossing >= 0 ? outer_.Take(crossing) : TakeRows();

    bool direct = cols_.size >= kShortRow;
    for (int k = 0; k < N; ++k) {
      const int64_t stride = cols_.strides[k];
      direct = direct && operands[k].dtype() == operands[k].wanted() &&
               (stride == 0 || stride == ItemSize(operands[k].dtype()));
    }
    int64_t area = direct ? kDirectTile : kStagedTile;
    int64_t min_height = 1;
    if (crossing >= 0) {
      area = kTransposedSide * kTransposedSide;
      min_height = std::min(rows_.size, kTransposedSide);
    }
    width_ = cols_.size;
    height_ = rows_.size;
    if (width_ * height_ > area) {
      width_ = std::min(width_, area / min_height);
      height_ = std::min(height_, area / width_);
      across_ = CeilDiv(cols_.size, width_);
      down_ = CeilDiv(rows_.size, height_);
    }
  }

  int64_t count() const { return outer_.count() * down_ * across_; }
  int64_t area() const { return width_ * height_; }

  // Calls `visit(tiles)`, with one matrix for each operand, for a range of the tiles.
  template <typename Visit>
  void ForEach(int64_t begin, int64_t end, const Visit& visit) const {
    int64_t x = begin % across_;
    int64_t y = begin / across_ % down_;
    int64_t plane = begin / across_ / down_;
    auto offsets = outer_.OffsetsAt(plane);
    for (int64_t i = begin; i < end; ++i, ++x) {
      if (x == across_) {
        x = 0;
        if (++y == down_) {
          y = 0;
          offsets = outer_.OffsetsAt(++plane);
        }
      }
      std::array<Matrix, N> tiles;
      for (int k = 0; k < N; ++k) {
        const Matrix whole = {operands_[k].data() + offsets[k],
                              operands_[k].dtype(),
                              rows_.size,
                              cols_.size,
                              rows_.strides[k],
                              cols_.strides[k]};
        tiles[k] = whole.Block(y * height_, x * width_, height_, width_);
      }
      visit(tiles);
    }
  }

 private:
  // An outer axis along which some input takes shorter steps than along the rows, or -1.
  int CrossingAxis() const {
    for (int k = 1; k < N; ++k) {
      int best = -1;
      int64_t shortest = std::abs(cols_.strides[k]);
      for (int i = 0; i < outer_.rank(); ++i) {
        const int64_t step = std::abs(outer_[i].strides[k]);
        if (step != 0 && step < shortest) {
          best = i;
          shortest = step;
        }
      }
      if (best >= 0) return best;
    }
    return -1;
  }

  // The next axis out, unless that would make tiles tiny and another is longer.
  Axis<N> TakeRows() {
    int best = outer_.rank() - 1;
    for (int i = best - 1; i >= 0 && outer_[best].size * cols_.size < 2 * kShortRow; --i) {
      if (outer_[i].size > outer_[best].size) best = i;
    }
    return best >= 0 ? outer_.Take(best) : outer_.TakeInnermost();
  }

  const Operands<N>& operands_;
  Nest<N> outer_;
  Axis<N> rows_;
  Axis<N> cols_;
  int64_t width_;
  int64_t height_;
  int64_t across_ = 1;
  int64_t down_ = 1;
};

// Long rows get a call of the loop each. Short ones are gathered into one run.
template <int N>
void MapTile(MapLoop loop, const Operands<N>& operands, const std::array<Matrix, N>& tiles,
             std::array<Scratch, N>& scratch) {
  const int64_t rows = tiles[0].rows;
  const int64_t cols = tiles[0].cols;
  const bool by_row = cols >= kShortRow || rows == 1;
  std::array<Matrix, N> staged;
  uint32_t repeated = 0;
  for (int k = 0; k < N; ++k) {
    Matrix tile = tiles[k];
    if (k > 0 && tile.col_stride == 0 && (by_row || tile.row_stride == 0)) {
      repeated |= 1U << (k - 1);
      tile.cols = 1;
    }
    const bool same_rows = tile.row_stride == 0 && (by_row || tile.cols < cols);
    if (same_rows) tile.rows = 1;
    const KrDType wanted = operands[k].wanted();
    if (tile.dtype == wanted && (by_row ? tile.HasDenseRows() : tile.IsDense())) {
      staged[k] = tile;
    } else {
      staged[k] = NewMatrix(wanted, tile.rows, tile.cols, scratch[k]);
      if (k > 0) CopyMatrix(staged[k], tile);
      if (same_rows) staged[k].row_stride = 0;
    }
  }
  for (int64_t row = 0; row < (by_row ? rows : 1); ++row) {
    const void* in[N - 1];
    for (int k = 1; k < N; ++k) in[k - 1] = staged[k].At(row);
    loop(staged[0].At(row), in, repeated, by_row ? cols : rows * cols);
  }
  FinishOutput(tiles[0], staged[0]);
}

}  // namespace

void Operand::StoreNumber(const KrValue& value) { StoreElement(value, dtype_, number_); }

template <int N>
void MapInTiles(MapLoop loop, int cost, const Operands<N>& operands) {
  const Tiling<N> tiling(operands);
  ParallelFor(tiling.count(), tiling.area() * cost, [&](int64_t begin, int64_t end) {
    std::array<Scratch, N> scratch;
    tiling.ForEach(begin, end,
                   [&](const auto& tiles) { MapTile<N>(loop, operands, tiles, scratch); });
  });
}

template void MapInTiles<2>(MapLoop, int, const Operands<2>&);
template void MapInTiles<3>(MapLoop, int, const Operands<3>&);
template void MapInTiles<4>(MapLoop, int, const Operands<4>&);

void CopyTensor(const KrTensor* to, const KrValue& from) {
  const KrDType dtype = DTypeOf(to);
  const KrTensor* source = TensorOf(from);
  const int64_t count = to->numel;
  if (count == 0) return;
  // CopyMatrix converts as it goes, so neither operand needs staging.
  const Operands<2> operands = {Operand(to, dtype),
                                Operand(from, dtype, source != nullptr ? DTypeOf(source) : dtype)};
  if (count < 2 * kWorkPerThread && operands[0].IsRun(count) && operands[1].IsRun(count)) {
    Matrix run = Matrix::Dense(operands[1].data(), operands[1].dtype(), 1, count);
    if (operands[1].count() < count) run.col_stride = 0;
    return CopyMatrix(Matrix::Dense(operands[0].data(), dtype, 1, count), run);
  }
  const Tiling<2> tiling(operands);
  ParallelFor(tiling.count(), tiling.area(), [&](int64_t begin, int64_t end) {
    tiling.ForEach(begin, end, [](const auto& tiles) { CopyMatrix(tiles[0], tiles[1]); });
  });
}

Tensor RowMajor(KrTensor* tensor, KrDType dtype) {
  if (DTypeOf(tensor) == dtype && IsContiguous(tensor)) return Tensor::Share(tensor);
  Tensor copy = NewTensor(tensor->device, MakeLayout(dtype, ShapeOf(tensor)));
  CopyTensor(copy.get(), kr_tensor(tensor));
  return copy;
}

}  // namespace keyrail::cpu
