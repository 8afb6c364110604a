// Stand-ins for the products in which LAPACK's reductions spend their time.
#include <cmath>

#include "libs/loops/two_sided.h"
#include "plugins/cpu/linalg/stand_ins/parts.h"
#include "plugins/cpu/linalg/stand_ins/stand_in.h"

namespace keyrail::cpu {
namespace {

CBLAS_TRANSPOSE FormOf(char letter) {
  return IsLetter(letter, 'N') ? CblasNoTrans : IsLetter(letter, 'T') ? CblasTrans : CblasConjTrans;
}

CBLAS_UPLO TriangleOf(char letter) { return IsLetter(letter, 'L') ? CblasLower : CblasUpper; }

// Where a part starts, if the columns of a lower triangle are cut into parts of equal areas.
int64_t TriangleCut(int64_t order, int64_t part, int64_t parts) {
  if (part == parts) return order;
  const double left = std::sqrt(1 - static_cast<double>(part) / parts);
  return std::lround(order * (1 - left)) / 4 * 4;
}

// y = alpha (the sum of the parts) + beta y
template <typename T, typename Start>
void FinishParts(T* y, int64_t y_step, T alpha, Submatrix<T> sums, T beta, const Start& start) {
  AddUpParts(sums, start);
  for (int64_t i = 0; i < sums.rows; ++i, y += y_step) {
    *y = beta == T(0) ? alpha * *sums.At(i) : alpha * *sums.At(i) + beta * *y;
  }
}

template <typename T>
void Gemv(CBLAS_TRANSPOSE form, T alpha, Submatrix<T> a, const T* x, int64_t x_step, T beta, T* y,
          int64_t y_step) {
  const int64_t parts = x_step > 0 && y_step > 0 ? PartsFor<T>(int64_t{a.rows} * a.cols) : 1;
  if (parts == 1) return MultiplyVector(y, y_step, alpha, a, form, x, x_step, beta);
  const auto cut = [&](int64_t count, int64_t part) { return EvenCut(count, part, parts); };
  const auto columns = [&](int64_t i) {
    return a.Cols(cut(a.cols, i), cut(a.cols, i + 1) - cut(a.cols, i));
  };
  if (form != CblasNoTrans) {
    return ShareParts(parts, /*backwards=*/false, [&](int64_t i) {
      MultiplyVector(y + cut(a.cols, i) * y_step, y_step, alpha, columns(i), form, x, x_step, beta);
    });
  }
  if (a.cols >= 16 * parts) {  // Threads then keep the columns that they have for the other form.
    if (const SpareMatrix<T> sums(a.rows, parts); sums) {
      ShareParts(parts, /*backwards=*/true, [&](int64_t i) {
        std::fill_n(sums.At(0, i), a.rows, 0);
        MultiplyVector<T>(sums.At(0, i), 1, 1, columns(i), form, x + cut(a.cols, i) * x_step,
                          x_step, 1);
      });
      return FinishParts<T>(y, y_step, alpha, sums, beta, [](int64_t) { return 0; });
    }
  }
  ShareTasks(parts, [&](int64_t i) {
    const int64_t row = cut(a.rows, i);
    MultiplyVector(y + row * y_step, y_step, alpha, a.Rows(row, cut(a.rows, i + 1) - row), form, x,
                   x_step, beta);
  });
}

// y += a x for the part of a Hermitian matrix that these columns hold, from the diagonal down.
template <typename T>
void AddHermitianProduct(T* y, Submatrix<T> a, const T* x) {
  if constexpr (kIsComplex<T>) {
    const T one = 1;
    KEYRAIL_BLAS_PAIR(symv, hemv)(CblasColMajor, CblasLower, a.cols, &one, a.data, a.leading, x, 1,
                                  &one, y, 1);
    MultiplyVector(y + a.cols, 1, one, a.Below(a.cols), CblasNoTrans, x, 1, one);
    MultiplyVector(y, 1, one, a.Below(a.cols), CblasConjTrans, x + a.cols, 1, one);
  } else {
    AddSymmetricProduct(y, a.data, a.leading, a.rows, a.cols, x);
  }
}

template <typename T>
void Hemv(CBLAS_UPLO triangle, T alpha, Submatrix<T> a, const T* x, int64_t x_step, T beta, T* y,
          int64_t y_step) {
  const int64_t parts = PartsFor<T>(int64_t{a.rows} * a.rows / 2);
  if (triangle == CblasLower && x_step == 1 && y_step > 0 && a.rows >= 64) {
    if (const SpareMatrix<T> sums(a.rows, parts); sums) {
      const auto start = [&](int64_t i) { return TriangleCut(a.rows, i, parts); };
      ShareParts(parts, /*backwards=*/a.rows % 2 == 0, [&](int64_t i) {
        const int64_t first = start(i);
        T* sum = sums.At(first, i);
        std::fill_n(sum, a.rows - first, 0);
        AddHermitianProduct(sum, a.Part(first, first, a.rows, start(i + 1) - first), x + first);
      });
      return FinishParts<T>(y, y_step, alpha, sums, beta, start);
    }
  }
  KEYRAIL_BLAS_PAIR(symv, hemv)(CblasColMajor, triangle, a.rows, BlasFactor(alpha), a.data,
                                a.leading, x, x_step, BlasFactor(beta), y, y_step);
}

template <typename T>
void Her2k(CBLAS_UPLO triangle, CBLAS_TRANSPOSE form, T alpha, Submatrix<T> a, Submatrix<T> b,
           RealOf<T> beta, Submatrix<T> c) {
  const auto on_diagonal = [&](int64_t first, int64_t order) {
    KEYRAIL_BLAS_PAIR(syr2k, her2k)(CblasColMajor, triangle, form, order, a.cols, BlasFactor(alpha),
                                    a.At(first), a.leading, b.At(first), b.leading, beta,
                                    c.At(first, first), c.leading);
  };
  constexpr int64_t kWidth = 96;
  if (triangle != CblasLower || form != CblasNoTrans || c.rows <= 2 * kWidth) {
    return on_diagonal(0, c.rows);
  }
  T conjugate = alpha;
  if constexpr (kIsComplex<T>) conjugate = std::conj(alpha);
  ShareTasks(CeilDiv(c.rows, kWidth), [&](int64_t i) {
    const int64_t first = i * kWidth;
    const int64_t width = std::min(kWidth, c.rows - first);
    const int64_t end = first + width;
    on_diagonal(first, width);
    const Submatrix<T> below = c.Part(end, first, c.rows, width);
    MultiplyBlocks<T>(below, alpha, a.Below(end), form, b.Rows(first, width), CblasConjTrans, beta);
    MultiplyBlocks<T>(below, conjugate, b.Below(end), form, a.Rows(first, width), CblasConjTrans,
                      1);
  });
}

// A matrix that has these sizes once it is in the given form.
template <typename T>
Submatrix<T> StoredAs(T* data, lapack_int rows, lapack_int cols, lapack_int leading, char form) {
  if (!IsLetter(form, 'N')) std::swap(rows, cols);
  return {data, rows, cols, leading};
}

}  // namespace

#define KEYRAIL_GEMM(name, T)                                                                 \
  extern "C" void __wrap_##name##_(Letter a_form, Letter b_form, Count m, Count n, Count k,   \
                                   const T& alpha, T* a, Count lda, T* b, Count ldb,          \
                                   const T& beta, T* c, Count ldc) {                          \
    MultiplyInTiles<T>({c, m, n, ldc}, alpha, StoredAs(a, m, k, lda, a_form), FormOf(a_form), \
                       StoredAs(b, k, n, ldb, b_form), FormOf(b_form), beta);                 \
  }
KEYRAIL_FOR_EACH_TYPE(KEYRAIL_GEMM, gemm, gemm)

#define KEYRAIL_GEMV(name, T)                                                                      \
  extern "C" void __wrap_##name##_(Letter form, Count m, Count n, const T& alpha, T* a, Count lda, \
                                   const T* x, Count incx, const T& beta, T* y, Count incy) {      \
    Gemv<T>(FormOf(form), alpha, {a, m, n, lda}, x, incx, beta, y, incy);                          \
  }
KEYRAIL_FOR_EACH_TYPE(KEYRAIL_GEMV, gemv, gemv)

#define KEYRAIL_HEMV(name, T)                                                                 \
  extern "C" void __wrap_##name##_(Letter triangle, Count n, const T& alpha, T* a, Count lda, \
                                   const T* x, Count incx, const T& beta, T* y, Count incy) { \
    Hemv<T>(TriangleOf(triangle), alpha, {a, n, n, lda}, x, incx, beta, y, incy);             \
  }
KEYRAIL_FOR_EACH_TYPE(KEYRAIL_HEMV, symv, hemv)

#define KEYRAIL_HER2K(name, T)                                                                     \
  extern "C" void __wrap_##name##_(Letter triangle, Letter form, Count n, Count k, const T& alpha, \
                                   T* a, Count lda, T* b, Count ldb, const RealOf<T>& beta, T* c,  \
                                   Count ldc) {                                                    \
    Her2k<T>(TriangleOf(triangle), FormOf(form), alpha, {a, n, k, lda}, {b, n, k, ldb}, beta,      \
             {c, n, n, ldc});                                                                      \
  }
KEYRAIL_FOR_EACH_TYPE(KEYRAIL_HER2K, syr2k, her2k)

}  // namespace keyrail::cpu
