// Products whose left operand is read an element at a time, from wherever it lies. So that operand
// needs no copy to be transposed, or to be the windows of a convolution.
//
// All of these take float32 or float64, and matrices with dense rows unless a comment differs.
#pragma once

#include <span>

#include "libs/loops/matrix.h"

namespace keyrail::loops {

// The rows of b and c need room for a whole number of these, which is read and written.
inline constexpr int64_t kWidestVectorBytes = 64;

// Offsets in bytes: into a, and into c for a row or into b for a term.
struct Places {
  int64_t in_a;
  int64_t in_other;
};

// Each row of c is the sum over the terms of an element of a times a row of b.
struct GatheredProduct {
  KrDType dtype;
  std::byte* c;
  const std::byte* a;
  const std::byte* b;
  std::span<const Places> rows;
  std::span<const Places> terms;
  int64_t cols;
};

void MultiplyGathered(const GatheredProduct& product, bool accumulate);
// c = a b, or c += a b, for an a of any strides.
void MultiplyGathered(const Matrix& c, const Matrix& a, const Matrix& b, bool accumulate);

// Like CopyMatrix(to, from.Transposed()), but quick for short rows and columns too.
void Transpose(const Matrix& to, const Matrix& from);

// Whether every element is finite, and no larger than `limit` in size.
bool IsWithin(const Matrix& matrix, double limit);

}  // namespace keyrail::loops
