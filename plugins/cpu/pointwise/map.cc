#include "plugins/cpu/pointwise/map.h"

#include "plugins/cpu/common/tiling.h"

namespace keyrail::cpu {
namespace {

// The sizes of tiles, in elements.
constexpr int64_t kDirectTile = 16 * 1024;
constexpr int64_t kStagedTile = 2 * 1024;  // Its copies stay in the first-level cache.

template <int N>
class Tiling {
 public:
  explicit Tiling(const Operands<N>& operands) : operands_(operands), plane_(PushAxes()) {
    bool direct = plane_.cols.size >= kShortRow;
    for (int k = 0; k < N; ++k) {
      const int64_t stride = plane_.cols.strides[k];
      direct = direct && operands[k].dtype() == operands[k].wanted() &&
               (stride == 0 || stride == ItemSize(operands[k].dtype()));
    }
    plane_.Cut(direct ? kDirectTile : kStagedTile);
  }

  int64_t count() const { return outer_.count() * plane_.down * plane_.across; }
  int64_t area() const { return plane_.width * plane_.height; }

  // Calls `visit(tiles)`, with one matrix for each operand, for a range of the tiles.
  template <typename Visit>
  void ForEach(int64_t begin, int64_t end, const Visit& visit) const {
    plane_.ForEachTile(outer_, begin, end, [&](const auto& offsets, int64_t row, int64_t col) {
      std::array<Matrix, N> tiles;
      for (int k = 0; k < N; ++k) {
        const Matrix whole = {operands_[k].data() + offsets[k],
                              operands_[k].dtype(),
                              plane_.rows.size,
                              plane_.cols.size,
                              plane_.rows.strides[k],
                              plane_.cols.strides[k]};
        tiles[k] = whole.Block(row, col, plane_.height, plane_.width);
      }
      visit(tiles);
    });
  }

 private:
  Nest<N>& PushAxes() {
    const DLTensor& result = operands_[0].tensor()->dl;
    for (int i = 0; i < result.ndim; ++i) {
      Axis<N> axis{result.shape[i], {}};
      for (int k = 0; k < N; ++k) {
        const KrTensor* tensor = operands_[k].tensor();
        if (tensor != nullptr) axis.strides[k] = BroadcastStride(tensor, i, result.ndim);
      }
      outer_.Push(axis);
    }
    return outer_;
  }

  const Operands<N>& operands_;
  Nest<N> outer_;
  Plane<N> plane_;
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
