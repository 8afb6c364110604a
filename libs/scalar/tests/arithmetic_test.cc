#include "libs/scalar/arithmetic.h"

#include <complex>

#include "gtest/gtest.h"

namespace keyrail::scalar {
namespace {

using C = std::complex<double>;

TEST(IntegerPower, Wraps) {
  EXPECT_EQ(IntegerPower(0, 0), 1U);
  EXPECT_EQ(IntegerPower(3, 40), 12157665459056928801U);
  EXPECT_EQ(IntegerPower(2, 64), 0U);
  EXPECT_EQ(static_cast<int8_t>(IntegerPower(-3, 5)), 13);  // -243 + 256
}

TEST(FloorDivide, NeverTraps) {
  const volatile int64_t lowest = INT64_MIN;
  for (const volatile int64_t divisor : {0, -1}) {
    EXPECT_EQ(FloorDivide<int64_t>(lowest, divisor), divisor == 0 ? 0 : INT64_MIN);
    EXPECT_EQ(Remainder<int64_t>(lowest, divisor), 0);
  }
  EXPECT_EQ(FloorDivide<uint8_t>(254, 255), 0);
}

TEST(FloorDivide, AgreesWithTheRemainder) {
  EXPECT_EQ(FloorDivide(-7, 2), -4);
  EXPECT_EQ(Remainder(-7, 2), 1);
  EXPECT_EQ(FloorDivide(1.0, 0.1), 9);
  EXPECT_EQ(Remainder(1.0, 0.1), std::fma(-9, 0.1, 1));
}

TEST(ComplexDivide, NeitherOverflowsNorUnderflowsEarly) {
  EXPECT_EQ(ComplexDivide(C(-5, 10), C(3, 4)), C(1, 2));
  EXPECT_EQ(ComplexDivide(C(-2, 11), C(4, 3)), C(1, 2));
  EXPECT_EQ(ComplexDivide(C(1e300, 1e300), C(1e300, 1e300)), C(1, 0));
  EXPECT_EQ(ComplexDivide(C(1e-310, 0), C(0, 1e-310)), C(0, -1));
  EXPECT_EQ(ComplexDivide(C(0x1p1023, 0x1p1023), C(0x1p1023, 0x1p1023)), C(1, 0));
  EXPECT_EQ(ComplexDivide(C(1, 0), C(0x1p1023, 0x1p1023)), C(0x1p-1024, -0x1p-1024));
  EXPECT_EQ(ComplexDivide(C(0x1p1023, 0x1p1023), C(1, 1)), C(0x1p1023, 0));
  EXPECT_EQ(ComplexDivide(C(0x1p-1074, 0x3p-1074), C(0x2p-1074, 0x1p-1074)), C(1, 1));
  EXPECT_EQ(ComplexDivide(C(1, -1), C(0, 0)), C(INFINITY, -INFINITY));
}

TEST(ComplexPower, IsExactForSmallWholeExponents) {
  EXPECT_EQ(ComplexPower(C(0, 1), C(2)), C(-1, 0));
  EXPECT_EQ(ComplexPower(C(1, 1), C(11)), C(-32, 32));
  EXPECT_EQ(ComplexPower(C(1, 1), C(-2)), C(0, -0.5));
  EXPECT_EQ(ComplexPower(C(0), C(0)), C(1));
  EXPECT_EQ(ComplexPower(C(0), C(0.5, 1)), C(0));
  EXPECT_TRUE(std::isnan(ComplexPower(C(0), C(-1)).real()));
  EXPECT_NEAR(ComplexPower(C(0, 1), C(0, 1)).real(), std::exp(-M_PI_2), 1e-15);
}

TEST(ComplexPower, KeepsItsDigitsFarFromOne) {
  EXPECT_EQ(ComplexPower(C(-0x3p1000, 0x4p1000), C(0.5)), C(0x1p500, 0x2p500));
  const C power = ComplexPower(C(-0x3p600, 0x4p600), C(1.5)) * 0x1p-900;
  EXPECT_LT(std::abs(power - C(-11, -2)), 8e-15);
}

}  // namespace
}  // namespace keyrail::scalar
