#include "libs/fourier/plan.h"

#include <limits>
#include <numbers>
#include <random>

#include "gtest/gtest.h"

namespace keyrail::fourier {
namespace {

// Against the definition, at a few frequencies, in units of the precision.
template <typename T>
double Error(int64_t length) {
  std::mt19937 random(length);
  std::normal_distribution<T> normal;
  std::vector<std::complex<T>> signal(length);
  for (std::complex<T>& point : signal) point = {normal(random), normal(random)};
  const Plan<T> plan(length);
  std::vector<std::complex<T>> spectrum = signal;
  std::vector<std::complex<T>> work(plan.work_length());
  plan.Forward(spectrum.data(), work.data());

  long double worst = 0;
  for (int64_t k = length - 1; k >= 0; k -= 1 + length / 12) {
    std::complex<long double> sum = -std::complex<long double>(spectrum[k]);
    for (int64_t j = 0; j < length; ++j) {
      const long double angle = -2 * std::numbers::pi_v<long double> * (j * k % length) / length;
      sum += std::complex<long double>(signal[j]) * std::polar(1.0L, angle);
    }
    worst = std::max(worst, std::abs(sum));
  }
  return static_cast<double>(worst / std::sqrt(length) / std::numeric_limits<T>::epsilon());
}

TEST(Plan, MatchesTheDefinitionAtEveryKindOfLength) {
  std::vector<int64_t> lengths = {961, 1000, 1024, 2310, 2 * 1009, 10007};
  for (int64_t length = 1; length <= 80; ++length) lengths.push_back(length);
  for (const int64_t length : lengths) {
    EXPECT_LT(Error<float>(length), 16) << length;
    EXPECT_LT(Error<double>(length), 16) << length;
  }
}

TEST(Plan, GivesEachLineOfABundleItsOwnBits) {
  std::mt19937 random(1);
  std::normal_distribution<float> normal;
  for (const int64_t length : {1, 2 * 4 * 3 * 5 * 7, 37}) {
    const Plan<float> plan(length);
    std::vector<Bundle<float>> bundles(length + plan.work_length());
    std::vector<std::vector<std::complex<float>>> lines(Bundle<float>::kLines);
    for (int i = 0; i < Bundle<float>::kLines; ++i) {
      for (int64_t k = 0; k < length; ++k) {
        lines[i].emplace_back(bundles[k].re[i] = normal(random), bundles[k].im[i] = normal(random));
      }
      lines[i].resize(bundles.size());
      plan.Forward(lines[i].data(), &lines[i][length]);
    }
    plan.Forward(bundles.data(), &bundles[length]);
    for (int i = 0; i < Bundle<float>::kLines; ++i) {
      for (int64_t k = 0; k < length; ++k) {
        ASSERT_EQ(lines[i][k], std::complex(bundles[k].re[i], bundles[k].im[i])) << length;
      }
    }
  }
}

}  // namespace
}  // namespace keyrail::fourier
