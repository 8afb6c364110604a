// Loops that multiply a matrix by vectors on both of its sides, and read it only once to do so. Its
// columns are dense, and `leading` elements apart. T is float or double.
#pragma once

#include <cstdint>

namespace keyrail::loops {

// y += a x, for the part of a symmetric matrix of order `rows` that lies in its first `cols`
// columns or rows. It reads those columns from the diagonal down.
template <typename T>
void AddSymmetricProduct(T* y, const T* a, int64_t leading, int64_t rows, int64_t cols, const T* x);

// In turn: y = scale (y + a^T u), row -= y, and z += a row.
template <typename T>
struct ChainedProducts {
  const T* u;
  T scale;
  T* y;
  T* row;
  T* z;
};
template <typename T>
void RunChainedProducts(const ChainedProducts<T>& chain, const T* a, int64_t leading, int64_t rows,
                        int64_t cols);

}  // namespace keyrail::loops
