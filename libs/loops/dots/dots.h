// Products by the instructions that multiply pairs of 16-bit numbers and add them up: those with
// quantized weights, whose other operand is rounded to 16-bit integers, and those of bfloat16.
//
// Each computes c = a w^T, or adds that to c, for a float32 c. Matrices have dense rows, and none
// is empty.
#pragma once

#include "libs/loops/matrix.h"

namespace keyrail::loops::dots {

// So many neighbouring inputs share a scale. A group of weights is a whole number of runs.
inline constexpr int64_t kRun = 32;

// As quantized_linear takes them, with a row for each output. Both matrices are dense.
struct Weights {
  Matrix codes;
  Matrix scales;
  int bits;

  int64_t depth() const { return codes.cols * 8 / bits; }
  Weights Rows(int64_t row, int64_t max_rows) const {
    return {codes.Rows(row, max_rows), scales.Rows(row, max_rows), bits};
  }
};

// Each input is an int16 times its run's float32 scale, which is a power of two.
struct Inputs {
  Matrix numbers;
  Matrix scales;

  Inputs Rows(int64_t row, int64_t max_rows) const {
    return {numbers.Rows(row, max_rows), scales.Rows(row, max_rows)};
  }
};

// Rounds float32 to within 2^-15 of the largest in each run. False if a run has a number that is
// not finite, or has only numbers below 2^-80 that are not all zeros.
bool RoundInputs(const Inputs& to, const Matrix& from);

// A few rows of inputs are *spread* into the order of the codes, in aligned memory of this size.
int64_t SpreadBytes(int64_t rows, const Weights& w);
void Spread(void* to, const Inputs& a, const Weights& w);

// Reads the weights from memory just once, as several long bands side by side. It takes the places
// from `begin` to `end` of each band, so that neighbouring calls continue the same streams.
void StreamWeights(const Matrix& c, const void* spread, const Weights& w, bool accumulate,
                   int64_t begin, int64_t end);
int64_t PlacesOf(const Weights& w);

// For many rows. These lay the weights out anew, a panel at a time, in aligned working memory.
inline constexpr int64_t kPanelBytes = 64 * 1024;
void MultiplyQuantized(const Matrix& c, const Inputs& a, const Weights& w, bool accumulate,
                       void* panel);
// The depth is even. Where the instruction exists, it takes subnormal numbers for zeros.
void MultiplyBfloat16(const Matrix& c, const Matrix& a, const Matrix& w, bool accumulate,
                      void* panel);
// Whether it does, so that the loop above is faster than one in float32.
bool HasBfloat16Dots();

}  // namespace keyrail::loops::dots
