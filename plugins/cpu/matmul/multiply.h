// Matrix products of any layouts and dtypes. The result's dtype decides the arithmetic. The order
// of every sum depends only on the shapes and layouts.
#pragma once

#include "plugins/cpu/common/staging.h"

namespace keyrail::cpu {

// With so few rows in a, the time goes into reading b, and a copy of it would not pay.
inline constexpr int64_t kFewRows = 4;

// c = a b + bias. The bias has the shape of c, or no data.
struct Product {
  Matrix c;
  Matrix a;
  Matrix b;
  Matrix bias{};
};

// Multiplies on the calling thread, and keeps its working memory from one product to the next.
class Multiplier {
 public:
  // `next_b` is a hint: the b of the product that will follow.
  void Run(const Product& product, const Matrix& next_b = {});
  // For a b from NewPanels that has just been filled, so that it is the a that has to be fetched.
  // `next_a` is a hint too. a and b have the dtype of the arithmetic, and dense rows.
  void RunOnPanels(const Product& product, const Matrix& next_a = {});
  // Unlike those, it shares the work among threads. For few rows, and a b with dense columns.
  void ShareBands(const Product& product);

 private:
  template <typename Add>
  void WithStagedResult(const Product& product, const Add& add);
  void AddProduct(const Matrix& c, const Matrix& a, const Matrix& b, bool accumulate,
                  const Matrix& next_b);

  Scratch a_;
  Scratch b_;
  Scratch c_;
};

// An uninitialised matrix whose panels spread evenly over the cache, and so need no packing.
Matrix NewPanels(KrDType dtype, int64_t rows, int64_t cols, Scratch& scratch);

// Shares the work among threads. `batch` steps through c, a and b; all have the same bias.
void MultiplyBatch(const Product& first, const Nest<3>& batch);

// The work of a product, for ParallelFor.
int64_t ProductWork(int64_t rows, int64_t depth, int64_t cols);

}  // namespace keyrail::cpu
