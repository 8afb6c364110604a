#include "libs/loops/two_sided.h"

#include <random>
#include <vector>

#include "gtest/gtest.h"
#include "hwy/targets.h"

namespace keyrail::loops {
namespace {

// Small whole numbers, whose sums are exact in any order.
template <typename T>
std::vector<T> Numbers(int64_t count, std::mt19937& random) {
  std::vector<T> numbers(count);
  for (T& number : numbers) number = static_cast<int>(random() % 7) - 3;
  return numbers;
}

template <typename T>
void CheckBothLoops(int64_t rows, int64_t cols) {
  std::mt19937 random(rows * cols);
  const int64_t leading = rows + 1;
  const std::vector<T> a = Numbers<T>(leading * cols - 1, random);
  const std::vector<T> x = Numbers<T>(rows, random);
  std::vector<T> z = Numbers<T>(rows, random);
  std::vector<T> expected_z = z;
  for (int64_t j = 0; j < cols; ++j) {
    for (int64_t i = j; i < rows; ++i) {
      expected_z[i] += a[j * leading + i] * x[j];
      if (i > j) expected_z[j] += a[j * leading + i] * x[i];
    }
  }
  AddSymmetricProduct(z.data(), a.data(), leading, rows, cols, x.data());
  EXPECT_EQ(z, expected_z);

  std::vector<T> y = Numbers<T>(cols, random);
  std::vector<T> row = Numbers<T>(cols, random);
  std::vector<T> expected_y = y;
  std::vector<T> expected_row = row;
  for (int64_t j = 0; j < cols; ++j) {
    for (int64_t i = 0; i < rows; ++i) expected_y[j] += a[j * leading + i] * x[i];
    expected_y[j] *= 2;
    expected_row[j] -= expected_y[j];
    for (int64_t i = 0; i < rows; ++i) expected_z[i] += a[j * leading + i] * expected_row[j];
  }
  RunChainedProducts<T>({x.data(), 2, y.data(), row.data(), z.data()}, a.data(), leading, rows,
                        cols);
  EXPECT_EQ(y, expected_y);
  EXPECT_EQ(row, expected_row);
  EXPECT_EQ(z, expected_z);
}

TEST(TwoSided, MatchesPlainLoopsOnEveryInstructionSet) {
  for (const int64_t target : hwy::SupportedAndGeneratedTargets()) {
    hwy::SetSupportedTargetsForTest(target);
    for (int64_t rows = 1; rows <= 40; ++rows) {
      for (int64_t cols = 1; cols <= std::min<int64_t>(rows, 13); ++cols) {
        SCOPED_TRACE(testing::Message()
                     << hwy::TargetName(target) << ", " << rows << " by " << cols);
        CheckBothLoops<float>(rows, cols);
        CheckBothLoops<double>(rows, cols);
      }
    }
  }
  hwy::SetSupportedTargetsForTest(0);
}

}  // namespace
}  // namespace keyrail::loops
