// Products of submatrices, on the calling thread. They never throw.
#pragma once

#include "plugins/cpu/linalg/routines.h"

namespace keyrail::cpu {

// c = alpha a b + beta c, where a and b may be transposed first.
template <typename T>
void MultiplyBlocks(Submatrix<T> c, T alpha, Submatrix<T> a, CBLAS_TRANSPOSE a_form, Submatrix<T> b,
                    CBLAS_TRANSPOSE b_form, T beta);

// y = alpha a x + beta y, where a may be transposed first. An empty a leaves y as it is.
template <typename T>
void MultiplyVector(T* y, int64_t y_step, T alpha, Submatrix<T> a, CBLAS_TRANSPOSE form, const T* x,
                    int64_t x_step, T beta) {
  KEYRAIL_BLAS(gemv)(CblasColMajor, form, a.rows, a.cols, BlasFactor(alpha), a.data, a.leading, x,
                     x_step, BlasFactor(beta), y, y_step);
}

}  // namespace keyrail::cpu
