// Sums of terms that are each made of two elements, in one loop that stores no term. They round
// otherwise than a map and a fold would.
#pragma once

#include "libs/loops/loops.h"

namespace keyrail::loops {

enum class PairTerm : uint8_t {
  kProduct,     // a * b
  kSquaredGap,  // (a - b)^2
};

// One sum for each row, or for each column, of two matrices of one shape that are not empty. `a`
// has dense rows. So has `b`, or else it has one element for each row, and a `col_stride` of 0.
using PairSumLoop = void (*)(const Matrix& a, const Matrix& b, void* sums);

// For the instruction set of `loops`, and float32 or float64.
PairSumLoop FindPairSumLoop(const Loops& loops, KrDType dtype, PairTerm term, bool by_rows);

}  // namespace keyrail::loops
