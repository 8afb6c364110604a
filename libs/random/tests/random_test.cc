#include <array>
#include <bit>
#include <limits>
#include <numbers>

#include "gtest/gtest.h"
#include "libs/random/distributions.h"

namespace keyrail::random {
namespace {

using Words = std::array<uint32_t, 4>;

// The known answers that are published with Random123.
TEST(Philox, GivesThePublishedAnswers) {
  EXPECT_EQ(std::bit_cast<Words>(Philox({0, 0}, 0)),
            (Words{0x6627e8d5, 0xe169c58d, 0xbc57ac4c, 0x9b00dbd8}));
  EXPECT_EQ(std::bit_cast<Words>(Philox({UINT64_MAX, UINT64_MAX}, UINT64_MAX)),
            (Words{0x408f276d, 0x41c83b0e, 0xa20bc7c6, 0x6d5451fd}));
  EXPECT_EQ(
      std::bit_cast<Words>(Philox({0x299f31d0a4093822, 0x0370734413198a2e}, 0x85a308d3243f6a88)),
      (Words{0xd16cfe09, 0x94fdcceb, 0x5001e420, 0x24126ea1}));
}

template <typename T>
void ExpectAccuratePair(T u, T v) {
  T pair[2];
  NormalPair(u, v, pair);
  const long double radius = std::sqrt(-2 * std::log(1.0L - u));
  const long double angle = 2 * std::numbers::pi_v<long double> * v;
  const long double allowed = 3 * std::numeric_limits<T>::epsilon() * radius;
  EXPECT_LE(std::abs(pair[0] - radius * std::cos(angle)), allowed) << u << " " << v;
  EXPECT_LE(std::abs(pair[1] - radius * std::sin(angle)), allowed) << u << " " << v;
}

template <typename T>
void ExpectAccurateNormals() {
  const T step = std::numeric_limits<T>::epsilon() / 2;
  const T edges[] = {0, step, 0.125, 0.25, 0.5, 0.75, 0.875, 1 - step};
  for (const T u : edges) {
    for (const T v : edges) ExpectAccuratePair(u, v);
  }
  for (uint64_t position = 0; position < 20000; ++position) {
    const PhiloxBlock block = Philox({1, 2}, position);
    ExpectAccuratePair(UnitFraction<T>(block, 0, kFloatDigits<T>),
                       UnitFraction<T>(block, 1, kFloatDigits<T>));
  }
}

TEST(Distributions, NormalsAreAccurate) {
  ExpectAccurateNormals<float>();
  ExpectAccurateNormals<double>();
}

TEST(Distributions, UnitsStayBelowOne) {
  const PhiloxBlock ones = {{UINT32_MAX, UINT32_MAX, UINT32_MAX, UINT32_MAX}};
  EXPECT_EQ(UnitFraction<float>(ones, 3, 24), 1 - 0x1p-24F);
  EXPECT_EQ(UnitFraction<float>(ones, 0, 8), 1 - 0x1p-8F);
  EXPECT_EQ(UnitFraction<double>(ones, 1, 53), 1 - 0x1p-53);
}

// Without rejection, half of these would be multiples of three.
TEST(Distributions, IntegersOfAWideRangeAreUnbiased) {
  const Integers integers = {0, uint64_t{3} << 62};
  int multiples = 0;
  for (uint64_t position = 0; position < 15000; ++position) {
    uint64_t pair[2];
    integers.Convert(Philox({7, 0}, position), {7, 0}, position, pair);
    for (const uint64_t value : pair) multiples += value % 3 == 0 ? 1 : 0;
  }
  EXPECT_NEAR(multiples, 10000, 400);
}

}  // namespace
}  // namespace keyrail::random
