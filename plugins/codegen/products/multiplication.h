// Chooses how to multiply two factors, and launches that.
#pragma once

#include "plugins/codegen/products/factor.h"

namespace keyrail::codegen {

// A tensor that has an element for each result of a product.
struct Side {
  Place place;
  KrDType dtype = KR_DTYPE_NONE;
  // In bytes: along the batches' outer and inner numbers, the rows and the columns.
  std::array<int64_t, 4> strides = {};
};

// Whether a kernel's flags are worth making hints. A lone thread tests them outside its inner
// loops.
bool FoldsFlags(const Dialect& dialect, double multiplications);

struct Multiplication {
  // Call it once.
  void Run(const Queue& queue);

  KrDType dtype = KR_DTYPE_NONE;  // Sums are rounded to it.
  int64_t rows = 1;
  int64_t cols = 1;
  int64_t depth = 1;
  Factor a;
  Factor b;
  Nest<2> batches;     // With the strides of both factors.
  int64_t inners = 1;  // A batch's inner number is its place in the nest, modulo this.
  // The result, the bias, and what the epilogue reads.
  absl::InlinedVector<Side, 8> sides;
  bool has_bias = false;
  std::string_view epilogue;  // The kernel's `ApplyEpilogue`, if it has its own.
  std::span<const int64_t> numbers;
};

}  // namespace keyrail::codegen
