// Copies between matrices of any strides and dtypes, with the loops in use.
#include <algorithm>

#include "libs/loops/loops.h"

namespace keyrail::loops {
namespace {

constexpr int64_t kShortRow = 16;
constexpr int64_t kShortColumn = 4;

// For matrices with dense rows.
void ConvertRows(ConvertLoop convert, const Matrix& to, const Matrix& from) {
  if (to.IsDense() && from.IsDense()) return convert(to.data, from.data, to.rows * to.cols);
  for (int64_t row = 0; row < to.rows; ++row) convert(to.At(row), from.At(row), to.cols);
}

// Only the loops that copy take misaligned elements.
bool SuitsConversion(const Matrix& m) {
  return (m.IsDense() || (m.HasDenseRows() && m.cols >= kShortRow)) &&
         (reinterpret_cast<uintptr_t>(m.data) & (ItemSize(m.dtype) - 1)) == 0;
}

// Gathers, converts and scatters, a small piece at a time.
[[gnu::noinline]] void ConvertStrided(const Loops& loops, const Matrix& to, const Matrix& from) {
  constexpr int64_t kPiece = 256;
  alignas(64) std::byte buffers[2][kPiece * ItemSize(KR_DTYPE_COMPLEX128)];
  const int64_t width = std::min(to.cols, kPiece / std::min(to.rows, kShortRow));
  const int64_t height = kPiece / width;
  for (int64_t row = 0; row < to.rows; row += height) {
    for (int64_t col = 0; col < to.cols; col += width) {
      const Matrix target = to.Block(row, col, height, width);
      const Matrix source = from.Block(row, col, height, width);
      const auto staged = [&](const Matrix& m, std::byte* buffer) {
        return SuitsConversion(m) ? m : Matrix::Dense(buffer, m.dtype, m.rows, m.cols);
      };
      const Matrix in = staged(source, buffers[0]);
      const Matrix out = staged(target, buffers[1]);
      if (in.data != source.data) loops.copy[in.dtype](in, source);
      ConvertRows(loops.convert[to.dtype][from.dtype], out, in);
      if (out.data != target.data) loops.copy[out.dtype](target, out);
    }
  }
}

// `from` has dense columns. It is converted as it lies, and then turned.
[[gnu::noinline]] void ConvertAcross(const Loops& loops, const Matrix& to, const Matrix& from) {
  alignas(64) std::byte buffer[8192];
  const int64_t height = int64_t{sizeof(buffer)} / kShortRow / ItemSize(to.dtype);
  for (int64_t col = 0; col < to.cols; col += kShortRow) {
    for (int64_t row = 0; row < to.rows; row += height) {
      const Matrix source = from.Block(row, col, height, kShortRow).Transposed();
      const Matrix staged = Matrix::Dense(buffer, to.dtype, source.rows, source.cols);
      ConvertRows(loops.convert[to.dtype][from.dtype], staged, source);
      loops.copy[to.dtype](to.Block(row, col, height, kShortRow), staged.Transposed());
    }
  }
}

}  // namespace

void CopyMatrix(const Matrix& to, const Matrix& from) {
  const Loops& loops = ActiveLoops();
  if (to.rows == 0 || to.cols == 0) return;
  if (to.dtype == from.dtype) {
    loops.copy[to.dtype](to, from);
  } else if (SuitsConversion(to) && SuitsConversion(from)) {
    ConvertRows(loops.convert[to.dtype][from.dtype], to, from);
  } else if (from.rows >= kShortColumn && !from.HasDenseRows() && to.HasDenseRows() &&
             SuitsConversion(from.Transposed())) {
    ConvertAcross(loops, to, from);
  } else {
    ConvertStrided(loops, to, from);
  }
}

void FillWithZeros(const Matrix& to) {
  std::byte zero[ItemSize(KR_DTYPE_COMPLEX128)] = {};
  CopyMatrix(to, {zero, to.dtype, to.rows, to.cols, 0, 0});
}

}  // namespace keyrail::loops
