// What the kernels' tests share: tensors of random layouts, and plain arrays to compare them with.
#pragma once

#include <complex>
#include <functional>
#include <random>
#include <string>
#include <vector>

#include "gtest/gtest.h"
#include "keyrail/sdk/call.h"

namespace keyrail::cpu {

inline constexpr KrDType kLastArithmeticDType = KR_DTYPE_COMPLEX128;

using Number = std::complex<long double>;  // It holds every element of every dtype exactly.
using Shape = std::vector<int64_t>;

// Row-major.
struct Array {
  Shape shape;
  std::vector<Number> values;
};

int64_t CountOf(const Shape& shape);
Array Tabulate(const Shape& shape, const std::function<Number(int64_t)>& element);
// Reads `tensor`, broadcast to `shape`.
Array Read(const Tensor& tensor, const Shape& shape);
Array Read(const Tensor& tensor);
// As `astype` does, for numbers that the dtype can hold or wrap.
Number Cast(Number number, KrDType dtype);
double Epsilon(KrDType dtype);  // 0 for the exact ones.

// Within `ulps` times the dtype's epsilon of the expected value, or of `scale` if that is larger.
testing::AssertionResult Matches(const Tensor& actual, const Array& expected, double ulps = 0,
                                 double scale = 0);
testing::AssertionResult Fails(KrErrorCode code, const std::string& text,
                               const std::function<void()>& call);

// Runs a test on each instruction set that this processor has.
class KernelTest : public testing::TestWithParam<std::string> {
 public:
  static std::vector<std::string> Targets();

 protected:
  void SetUp() override;

  int64_t Pick(int64_t low, int64_t high) {
    return std::uniform_int_distribution(low, high)(random_);
  }
  template <typename T>
  T OneOf(const std::vector<T>& choices) {
    return choices[Pick(0, static_cast<int64_t>(choices.size()) - 1)];
  }
  KrDType AnyDType() { return static_cast<KrDType>(Pick(1, kLastArithmeticDType)); }
  KrDType AnyFloat() { return static_cast<KrDType>(Pick(KR_DTYPE_FLOAT16, KR_DTYPE_FLOAT64)); }
  // Its sizes lie around those at which vectors and tiles end.
  Shape AnyShape(int min_rank, int max_rank, int64_t max_count);
  // One that broadcasts to `shape`.
  Shape Narrowed(Shape shape);

  static Tensor Dense(KrDType dtype, const Array& array);
  // Often permuted, stepped or reversed. A true bool is any byte but 0.
  Tensor Scattered(KrDType dtype, const Array& array);
  // Scattered multiples of 1/4 within `range`, or whole numbers, so that small sums are exact.
  Tensor Random(KrDType dtype, const Shape& shape, int range = 4);

  // Expects the very same bits from `compute` on one thread and on three.
  static Tensor OnAnyThreads(const std::function<Tensor()>& compute);

 private:
  std::mt19937_64 random_{1};
};

#define KEYRAIL_KERNEL_SUITE(name)                                           \
  using name = KernelTest;                                                   \
  INSTANTIATE_TEST_SUITE_P(, name, testing::ValuesIn(KernelTest::Targets()), \
                           [](const auto& test) { return test.param; })

}  // namespace keyrail::cpu
