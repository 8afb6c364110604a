#include "plugins/cpu/linalg/submatrix_products.h"

#include "plugins/cpu/linalg/sharing.h"

namespace keyrail::cpu {
namespace {

// The transpose of the submatrix in the given form.
template <typename T>
Matrix TransposeOf(Submatrix<T> a, CBLAS_TRANSPOSE form = CblasNoTrans) {
  const Matrix columns =
      Matrix::Dense(a.data, KR_DTYPE_FLOAT32 + kPrecision<T>, a.cols, a.leading).Cols(0, a.rows);
  return form == CblasNoTrans ? columns : columns.Transposed();
}

// c = alpha a b, or c += alpha a b, with our own loops. Gives false if it has done nothing.
template <typename T>
bool MultiplyByPanels(const Matrix& c, T alpha, const Matrix& a, const Matrix& b, bool accumulate) {
  const ProductLoops& loops = ActiveLoops().product[c.dtype];
  if (loops.general != nullptr || std::min({c.rows, c.cols, a.cols}) < 16) return false;
  const int64_t width = loops.panel_cols;
  const int64_t depth = EvenPart(a.cols, 128, 16);
  const int64_t height = EvenPart(a.rows, 384, 6);
  const bool copies_a = alpha != 1 || !a.HasDenseRows();
  const Spare<T> memory(depth * (width + (copies_a ? height : 0)));
  if (!memory) return false;
  const auto copy = [&](const Matrix& from, T* to) {
    const Matrix dense = Matrix::Dense(to, c.dtype, from.rows, from.cols);
    CopyMatrix(dense, from);
    return dense;
  };
  for (int64_t row = 0; row < c.rows; row += height) {
    for (int64_t k = 0; k < a.cols; k += depth) {
      Matrix left = a.Block(row, k, height, depth);
      if (copies_a) left = copy(left, memory.get() + depth * width);
      if (alpha != 1) KEYRAIL_BLAS(scal)(left.rows * left.cols, alpha, left.At<T>(0), 1);
      for (int64_t col = 0; col < c.cols; col += width) {
        const Matrix upcoming = col + width < c.cols ? b.Block(k, col + width, depth, width)
                                : k + depth < b.rows ? b.Block(k + depth, 0, depth, width)
                                                     : Matrix{};
        loops.panel(c.Block(row, col, height, width), left,
                    copy(b.Block(k, col, depth, width), memory.get()), accumulate || k > 0,
                    upcoming);
      }
    }
  }
  return true;
}

}  // namespace

template <typename T>
void MultiplyBlocks(Submatrix<T> c, T alpha, Submatrix<T> a, CBLAS_TRANSPOSE a_form, Submatrix<T> b,
                    CBLAS_TRANSPOSE b_form, T beta) {
  if constexpr (!kIsComplex<T>) {
    if (alpha != 0 && (beta == 0 || beta == 1) &&
        MultiplyByPanels(TransposeOf(c), alpha, TransposeOf(b, b_form), TransposeOf(a, a_form),
                         beta == 1)) {
      return;
    }
  }
  KEYRAIL_BLAS(gemm)(CblasColMajor, a_form, b_form, c.rows, c.cols,
                     a_form == CblasNoTrans ? a.cols : a.rows, BlasFactor(alpha), a.data, a.leading,
                     b.data, b.leading, BlasFactor(beta), c.data, c.leading);
}

#define KEYRAIL_INSTANTIATE(T)                                                               \
  template void MultiplyBlocks(Submatrix<T>, T, Submatrix<T>, CBLAS_TRANSPOSE, Submatrix<T>, \
                               CBLAS_TRANSPOSE, T);
KEYRAIL_INSTANTIATE(float)
KEYRAIL_INSTANTIATE(double)
KEYRAIL_INSTANTIATE(std::complex<float>)
KEYRAIL_INSTANTIATE(std::complex<double>)
#undef KEYRAIL_INSTANTIATE

}  // namespace keyrail::cpu
