// The linker sends LAPACK's calls of some routines, which BUILD.bazel lists, to the stand-ins in
// this folder. They do the same work on our threads. So LAPACK's drivers, with their scaling and
// their care for special cases, use every core.
//
// A stand-in never throws. It leaves to the original whatever is small or of an unusual form, and a
// call for which it finds no memory.
#pragma once

#include "plugins/cpu/linalg/sharing.h"
#include "plugins/cpu/linalg/submatrix_products.h"

// Calls `define(name, T)` for a routine's four types.
#define KEYRAIL_FOR_EACH_TYPE(define, real, complex_name)                                     \
  define(s##real, float) define(d##real, double) define(c##complex_name, std::complex<float>) \
      define(z##complex_name, std::complex<double>)

namespace keyrail::cpu {

// Fortran passes everything by address, as a reference does.
using Count = const lapack_int&;
using Letter = const char&;

inline bool IsLetter(char given, char capital) { return (given & ~' ') == capital; }

// LAPACK's callers read the size of the workspace back, and ask for it with a `size` of -1.
template <typename T>
void ReportDone(T* work, lapack_int size, lapack_int& status) {
  work[0] = size;
  status = 0;
}

// c = alpha a b + beta c on threads, where a and b may be transposed first.
template <typename T>
void MultiplyInTiles(Submatrix<T> c, T alpha, Submatrix<T> a, CBLAS_TRANSPOSE a_form,
                     Submatrix<T> b, CBLAS_TRANSPOSE b_form, T beta) {
  constexpr double kWorthHalving = 1 << 21;
  const double depth = a_form == CblasNoTrans ? a.cols : a.rows;
  int64_t height = c.rows;
  int64_t width = c.cols;
  // Each tile packs its operands again, which a small one would not repay.
  for (int tiles = 1; std::max(height, width) > (tiles == 1   ? 128
                                                 : tiles < 16 ? 256
                                                              : 512) &&
                      depth * height * width >= kWorthHalving;
       tiles *= 2) {
    int64_t& longer = height > width ? height : width;
    longer = CeilDiv(longer, 32) * 16;
  }
  if (height == c.rows && width == c.cols) {
    return MultiplyBlocks(c, alpha, a, a_form, b, b_form, beta);
  }
  const int64_t down = CeilDiv(c.rows, height);
  ShareTasks(down * CeilDiv(c.cols, width), [&](int64_t i) {
    const int64_t row = i % down * height;
    const int64_t col = i / down * width;
    MultiplyBlocks(c.Part(row, col, height, width), alpha,
                   a_form == CblasNoTrans ? a.Rows(row, height) : a.Cols(row, height), a_form,
                   b_form == CblasNoTrans ? b.Cols(col, width) : b.Rows(col, width), b_form, beta);
  });
}

}  // namespace keyrail::cpu
