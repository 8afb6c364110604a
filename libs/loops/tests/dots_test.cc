#include "libs/loops/dots/dots.h"

#include <cmath>
#include <random>
#include <vector>

#include "gtest/gtest.h"
#include "hwy/targets.h"
#include "libs/loops/loops.h"

namespace keyrail::loops::dots {
namespace {

struct alignas(64) Line {
  std::byte bytes[64];
};

// Each matrix has a block of its own, so that a sanitizer sees any read past its end.
class Dots : public testing::Test {
 protected:
  static void SetUpTestSuite() {
    static const std::vector<Loops> all = SupportedLoops();
    active_loops = all.data();
  }
  void TearDown() override { hwy::SetSupportedTargetsForTest(0); }

  Matrix New(KrDType dtype, int64_t rows, int64_t cols) {
    return Matrix::Dense(blocks_.emplace_back(rows * cols * ItemSize(dtype)).data(), dtype, rows,
                         cols);
  }

  // Whole numbers, whose products and sums are exact in any order.
  Matrix Drawn(KrDType dtype, int64_t rows, int64_t cols, int low, int high) {
    const Matrix numbers = New(KR_DTYPE_INT32, rows, cols);
    for (int64_t i = 0; i < rows * cols; ++i) {
      numbers.At<int32_t>(0)[i] = low + static_cast<int>(random_() % (high - low + 1));
    }
    return As(dtype, numbers);
  }

  Matrix As(KrDType dtype, const Matrix& from) {
    const Matrix to = New(dtype, from.rows, from.cols);
    CopyMatrix(to, from);
    return to;
  }

  Matrix Dequantized(const Weights& w) {
    const Matrix scales = As(KR_DTYPE_FLOAT32, w.scales);
    const Matrix values = New(KR_DTYPE_FLOAT32, w.codes.rows, w.depth());
    for (int64_t row = 0; row < values.rows; ++row) {
      for (int64_t k = 0; k < values.cols; ++k) {
        const int code = w.bits == 8 ? *w.codes.At<int8_t>(row, k)
                                     : (*w.codes.At<uint8_t>(row, k / 2) >> (k % 2 * 4) & 15) - 8;
        *values.At<float>(row, k) = code * *scales.At<float>(row, k * scales.cols / values.cols);
      }
    }
    return values;
  }

  // Calls `multiply(c, accumulate)` both ways on every instruction set.
  template <typename Multiply>
  void Expect(const Matrix& a, const Matrix& w, const Multiply& multiply) {
    std::vector<float> expected(a.rows * w.rows);
    for (int64_t i = 0; i < std::ssize(expected); ++i) {
      for (int64_t k = 0; k < a.cols; ++k) {
        expected[i] += *a.At<float>(i / w.rows, k) * *w.At<float>(i % w.rows, k);
      }
    }
    for (const int64_t target : {HWY_AVX3_ZEN4, HWY_AVX3_DL, HWY_AVX3, HWY_AVX2, HWY_SSE2}) {
      hwy::SetSupportedTargetsForTest(0);
      if ((hwy::SupportedTargets() & target) == 0) continue;
      hwy::SetSupportedTargetsForTest(target);
      std::vector<float> found(expected.size(), NAN);
      const Matrix c = Matrix::Dense(found.data(), KR_DTYPE_FLOAT32, a.rows, w.rows);
      multiply(c, false);
      ASSERT_EQ(found, expected) << hwy::TargetName(target);
      multiply(c, true);
      for (float& sum : found) sum /= 2;
      ASSERT_EQ(found, expected) << hwy::TargetName(target);
    }
  }

  std::mt19937 random_{1};
  std::vector<std::vector<std::byte>> blocks_;
  std::vector<Line> panel_{kPanelBytes / sizeof(Line)};
};

TEST_F(Dots, QuantizedProductsOfWholeNumbersAreExact) {
  constexpr KrDType kScaleTypes[] = {KR_DTYPE_FLOAT16, KR_DTYPE_BFLOAT16, KR_DTYPE_FLOAT32};
  for (int trial = 0; trial < 90; ++trial) {
    const int bits = trial % 2 == 0 ? 4 : 8;
    const int64_t group = kRun * (trial % 5 == 4 ? 1 + random_() % 30 : 1 + trial % 5 / 3);
    const int64_t groups = 1 + random_() % (1280 / group);
    const int64_t rows = 1 + random_() % 13;
    const int64_t outputs = 1 + random_() % 90;
    const int64_t depth = groups * group;
    SCOPED_TRACE(testing::Message() << rows << " by " << outputs << " of " << bits << " bits, in "
                                    << groups << " groups of " << group);
    const Weights w = {bits == 4 ? Drawn(KR_DTYPE_UINT8, outputs, depth / 2, 0, 255)
                                 : Drawn(KR_DTYPE_INT8, outputs, depth, -128, 127),
                       Drawn(kScaleTypes[trial % 3], outputs, groups, -3, 3), bits};
    const Matrix x = Drawn(KR_DTYPE_FLOAT32, rows, depth, -3, 3);
    for (int64_t i = 0; i < rows * depth; ++i) x.At<float>(0)[i] *= 1 << (i / kRun % 3);
    const Inputs a = {New(KR_DTYPE_INT16, rows, depth), New(KR_DTYPE_FLOAT32, rows, depth / kRun)};
    const Matrix values = Dequantized(w);
    Expect(x, values, [&](const Matrix& c, bool accumulate) {
      EXPECT_TRUE(RoundInputs(a, x));
      MultiplyQuantized(c, a, w, accumulate, panel_.data());
    });
    Expect(x, values, [&](const Matrix& c, bool accumulate) {
      std::vector<Line> spread(SpreadBytes(rows, w) / sizeof(Line) + 1);
      Spread(spread.data(), a, w);
      const int64_t places = PlacesOf(w);
      StreamWeights(c, spread.data(), w, accumulate, 0, places / 2);
      StreamWeights(c, spread.data(), w, accumulate, places / 2, places);
    });
    blocks_.clear();
  }
}

TEST_F(Dots, Bfloat16ProductsOfWholeNumbersAreExact) {
  for (int trial = 0; trial < 30; ++trial) {
    const int64_t depth = 2 + 2 * (random_() % 600);
    const Matrix a = Drawn(KR_DTYPE_BFLOAT16, 1 + random_() % 13, depth, -50, 50);
    const Matrix w = Drawn(KR_DTYPE_BFLOAT16, 1 + random_() % 90, depth, -50, 50);
    Expect(As(KR_DTYPE_FLOAT32, a), As(KR_DTYPE_FLOAT32, w), [&](const Matrix& c, bool accumulate) {
      MultiplyBfloat16(c, a, w, accumulate, panel_.data());
    });
  }
}

TEST_F(Dots, RoundingKeepsFifteenBitsOfEachRunsLargestNumber) {
  const Matrix x = New(KR_DTYPE_FLOAT32, 1, kRun);
  const Inputs a = {New(KR_DTYPE_INT16, 1, kRun), New(KR_DTYPE_FLOAT32, 1, 1)};
  for (int exponent = -79; exponent <= 128; ++exponent) {
    const float largest = std::ldexp(std::nextafter(1.0F, 0.0F), exponent);
    std::uniform_real_distribution<float> fraction(-1, 1);
    for (int64_t i = 0; i < kRun; ++i) *x.At<float>(0, i) = largest * fraction(random_);
    *x.At<float>(0, random_() % kRun) = exponent % 2 == 0 ? largest : -largest;
    ASSERT_TRUE(RoundInputs(a, x)) << exponent;
    for (int64_t i = 0; i < kRun; ++i) {
      const double rounded = *a.numbers.At<int16_t>(0, i) * double{*a.scales.At<float>(0)};
      ASSERT_NEAR(rounded, *x.At<float>(0, i), largest * 0x1p-15) << exponent;
    }
  }
  FillWithZeros(x);
  EXPECT_TRUE(RoundInputs(a, x));
  for (const float unusual : {NAN, INFINITY, -INFINITY, 0x1p-81F, 0x1p-149F}) {
    *x.At<float>(0, 17) = unusual;
    EXPECT_FALSE(RoundInputs(a, x)) << unusual;
  }
}

}  // namespace
}  // namespace keyrail::loops::dots
