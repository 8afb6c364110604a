// Calls of the BLAS and LAPACK in our private OpenBLAS, for any of their four types T.
#pragma once

#include <algorithm>
#include <complex>
#include <tuple>

#define lapack_complex_float std::complex<float>
#define lapack_complex_double std::complex<double>
#include "cblas.h"
#include "keyrail/sdk/element.h"
#include "lapacke.h"

// The routine for T, where the real and the complex ones may have different names.
#define KEYRAIL_ROUTINE(prefix, real, complex) \
  std::get<kPrecision<T>>(                     \
      std::tuple(&prefix##s##real, &prefix##d##real, &prefix##c##complex, &prefix##z##complex))
#define KEYRAIL_LAPACK_PAIR(real, complex) KEYRAIL_ROUTINE(LAPACKE_, real, complex)
#define KEYRAIL_LAPACK(name) KEYRAIL_ROUTINE(LAPACKE_, name, name)
#define KEYRAIL_BLAS_PAIR(real, complex) KEYRAIL_ROUTINE(cblas_, real, complex)
#define KEYRAIL_BLAS(name) KEYRAIL_ROUTINE(cblas_, name, name)

namespace keyrail::cpu {

template <typename T>
using RealOf = decltype(std::abs(T()));
template <typename T>
constexpr int kPrecision = (kIsComplex<T> ? 2 : 0) + (sizeof(RealOf<T>) == 8 ? 1 : 0);

// The BLAS takes real factors by value, and complex ones by address.
template <typename T>
auto BlasFactor(const T& factor) {
  if constexpr (kIsComplex<T>) {
    return &factor;
  } else {
    return factor;
  }
}

// A borrowed part of a column-major matrix.
template <typename T>
struct Submatrix {
  T* At(int64_t row, int64_t col = 0) const { return data + row + col * leading; }
  // Stops at the edges.
  Submatrix Part(int64_t row, int64_t col, int64_t max_rows, int64_t max_cols) const {
    return {At(row, col), static_cast<lapack_int>(std::min(max_rows, rows - row)),
            static_cast<lapack_int>(std::min(max_cols, cols - col)), leading};
  }
  Submatrix Rows(int64_t row, int64_t max_rows) const { return Part(row, 0, max_rows, cols); }
  Submatrix Cols(int64_t col, int64_t max_cols) const { return Part(0, col, rows, max_cols); }
  Submatrix Below(int64_t row) const { return Rows(row, rows); }

  T* data;
  lapack_int rows;
  lapack_int cols;
  lapack_int leading;
};

}  // namespace keyrail::cpu
