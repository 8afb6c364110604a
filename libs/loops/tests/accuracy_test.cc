// Measures the elementary functions and the conversions of every instruction set that runs here.
#include <bit>
#include <cmath>
#include <cstring>
#include <iostream>
#include <random>
#include <vector>

#include "gtest/gtest.h"
#include "keyrail/sdk/element.h"
#include "libs/loops/loops.h"
#include "libs/pointwise/operators.h"

namespace keyrail::loops {
namespace {

using Exact = long double;

// Special values, every magnitude, and many from the ranges in which the functions turn.
template <typename T>
std::vector<T> Arguments(uint64_t seed) {
  using Limits = std::numeric_limits<T>;
  std::vector<T> all;
  for (const T x : {T(0), T(0.5), T(1), T(2), T(3), Limits::denorm_min(), Limits::min(),
                    Limits::max(), std::log(Limits::max()), std::acosh(Limits::max()) - T(0.01),
                    Limits::infinity(), Limits::quiet_NaN()}) {
    all.insert(all.end(), {x, -x, std::nextafter(x, T(0))});
  }
  std::mt19937_64 random(seed);
  for (int i = 0; i < 10000; ++i) {
    all.push_back(std::bit_cast<T>(
        static_cast<std::conditional_t<sizeof(T) == 4, uint32_t, uint64_t>>(random())));
    for (const T range : {0.3, 2.0, 6.0, 110.0, 750.0}) {
      all.push_back(std::uniform_real_distribution<T>(-range, range)(random));
    }
  }
  return all;
}

template <typename T>
void AddEveryPairOfSpecialValues(std::vector<T>& x, std::vector<T>& y) {
  constexpr int kSpecial = 36;  // With which Arguments starts.
  for (int i = 0; i < kSpecial * kSpecial; ++i) {
    x.push_back(x[i / kSpecial]);
    y.push_back(y[i % kSpecial]);
  }
}

// In units in the last place. A wrong NaN, infinity or sign of zero is infinitely wrong.
template <typename T>
double ErrorOf(T actual, Exact exact) {
  using Limits = std::numeric_limits<T>;
  const auto rounded = static_cast<T>(exact);
  if (std::isnan(rounded) || std::isnan(actual))
    return std::isnan(rounded) == std::isnan(actual) ? 0 : INFINITY;
  if (std::signbit(actual) != std::signbit(rounded)) return INFINITY;
  if (exact == 0 || std::isinf(rounded)) return actual == rounded ? 0 : INFINITY;
  const int exponent = std::max(std::ilogb(exact) + 1, Limits::min_exponent);
  return std::ldexp(std::abs(actual - exact), Limits::digits - exponent);
}

template <typename T>
void ExpectAccurate(const char* name, Map op, Exact (*exact)(Exact, Exact), const std::vector<T>& x,
                    const std::vector<T>& y, double ulps = 4) {
  const KrDType dtype = sizeof(T) == 4 ? KR_DTYPE_FLOAT32 : KR_DTYPE_FLOAT64;
  std::vector<Exact> expected(x.size());
  for (size_t i = 0; i < x.size(); ++i) expected[i] = exact(x[i], y[i % y.size()]);
  for (const Loops& loops : SupportedLoops()) {
    std::vector<T> out(x.size());
    const void* in[] = {x.data(), y.data()};
    loops.map(op, dtype)(out.data(), in, y.size() == 1 ? 0b10 : 0, x.size());
    double worst = 0;
    size_t at = 0;
    for (size_t i = 0; i < x.size(); ++i) {
      const double error = ErrorOf(out[i], expected[i]);
      if (error > worst) std::tie(worst, at) = std::pair(error, i);
    }
    std::cout << name << " " << DTypeName(dtype) << " " << loops.target << ": " << worst
              << " ULP\n";
    EXPECT_LE(worst, ulps) << name << "(" << x[at] << ", " << y[at % y.size()] << ") gave "
                           << out[at];
  }
}

template <typename T>
class Elementary : public testing::Test {};
using Floats = testing::Types<float, double>;
TYPED_TEST_SUITE(Elementary, Floats);

TYPED_TEST(Elementary, IsWithinFourUlp) {
  const auto x = Arguments<TypeParam>(1);
  const auto check = [&](const char* name, Map op, Exact (*exact)(Exact, Exact)) {
    ExpectAccurate<TypeParam>(name, op, exact, x, {0});
  };
  check("exp", Map::kExp, [](Exact a, Exact) { return std::exp(a); });
  check("log", Map::kLog, [](Exact a, Exact) { return std::log(a); });
  check("sqrt", Map::kSqrt, [](Exact a, Exact) { return std::sqrt(a); });
  check("tanh", Map::kTanh, [](Exact a, Exact) { return std::tanh(a); });
  check("sin", Map::kSin, [](Exact a, Exact) { return std::sin(a); });
  check("cos", Map::kCos, [](Exact a, Exact) { return std::cos(a); });
  check("tan", Map::kTan, [](Exact a, Exact) { return std::tan(a); });
  check("asin", Map::kAsin, [](Exact a, Exact) { return std::asin(a); });
  check("acos", Map::kAcos, [](Exact a, Exact) { return std::acos(a); });
  check("atan", Map::kAtan, [](Exact a, Exact) { return std::atan(a); });
  check("sinh", Map::kSinh, [](Exact a, Exact) { return std::sinh(a); });
  check("cosh", Map::kCosh, [](Exact a, Exact) { return std::cosh(a); });
  check("asinh", Map::kAsinh, [](Exact a, Exact) { return std::asinh(a); });
  check("acosh", Map::kAcosh, [](Exact a, Exact) { return std::acosh(a); });
  check("atanh", Map::kAtanh, [](Exact a, Exact) { return std::atanh(a); });
  check("expm1", Map::kExpm1, [](Exact a, Exact) { return std::expm1(a); });
  check("log1p", Map::kLog1p, [](Exact a, Exact) { return std::log1p(a); });
  check("log2", Map::kLog2, [](Exact a, Exact) { return std::log2(a); });
  check("log10", Map::kLog10, [](Exact a, Exact) { return std::log10(a); });
  check("erf", Map::kErf, [](Exact a, Exact) { return std::erf(a); });
  check("sigmoid", Map::kSigmoid, [](Exact a, Exact) { return 1 / (1 + std::exp(-a)); });
}

// By bisection. The result is between 0.88 and 6 times the argument.
Exact InverseErf(Exact x, Exact /*unused*/) {
  const Exact size = std::abs(x);
  if (!(size < 1)) return size == 1 ? x * INFINITY : NAN;
  Exact low = 0.8 * size;
  Exact high = 6 * size;
  for (int i = 0; i < 66; ++i) {
    const Exact middle = (low + high) / 2;
    const bool is_low = size < 0.5 ? std::erf(middle) < size : std::erfc(middle) > 1 - size;
    (is_low ? low : high) = middle;
  }
  return std::copysign(high, x);
}

TYPED_TEST(Elementary, InverseErfIsWithinFourUlpRightUpToOne) {
  std::vector<TypeParam> x = Arguments<TypeParam>(8);
  for (int i = 0; i < 5500; ++i) x.push_back(1 - std::exp2(-0.01 * i));
  ExpectAccurate<TypeParam>("erfinv", Map::kErfinv, InverseErf, x, {0});
}

TYPED_TEST(Elementary, PowerIsWithinFourUlp) {
  const auto power = [](Exact a, Exact b) { return std::pow(a, b); };
  std::vector<TypeParam> bases = Arguments<TypeParam>(2);
  std::vector<TypeParam> exponents = Arguments<TypeParam>(3);
  for (const TypeParam exponent : {2.0, 3.0, -1.0, 0.5})
    ExpectAccurate<TypeParam>("pow", Map::kPow, power, bases, {exponent});
  AddEveryPairOfSpecialValues(bases, exponents);
  // An error in the logarithm counts most in a power that is about to overflow or vanish.
  const double top = 0.999 * std::log(std::numeric_limits<TypeParam>::max());
  for (int i = 0; i < 4000; ++i) {
    bases.push_back(0.5001 + i / 2000.0);
    exponents.push_back((i % 2 == 0 ? top : -0.96 * top) / std::log(bases.back()));
  }
  ExpectAccurate<TypeParam>("pow", Map::kPow, power, bases, exponents);
}

TYPED_TEST(Elementary, WholePowersAreExact) {
  std::vector<TypeParam> bases;
  std::vector<TypeParam> exponents;
  for (int base = 2; base < 3000; ++base) {
    for (int n = 0; std::pow(base, n) < 1 / std::numeric_limits<TypeParam>::epsilon(); ++n) {
      bases.push_back(base);
      exponents.push_back(n);
    }
  }
  const auto power = [](Exact a, Exact b) { return std::round(std::pow(a, b)); };
  ExpectAccurate<TypeParam>("whole pow", Map::kPow, power, bases, exponents, /*ulps=*/0);
}

TYPED_TEST(Elementary, FunctionsOfAPointAreWithinFourUlp) {
  std::vector<TypeParam> x = Arguments<TypeParam>(6);
  std::vector<TypeParam> y = Arguments<TypeParam>(7);
  AddEveryPairOfSpecialValues(x, y);
  ExpectAccurate<TypeParam>(
      "atan2", Map::kAtan2, [](Exact a, Exact b) { return std::atan2(a, b); }, x, y);
  ExpectAccurate<TypeParam>(
      "hypot", Map::kHypot, [](Exact a, Exact b) { return std::hypot(a, b); }, x, y);
}

TYPED_TEST(Elementary, RoundingIsExact) {
  std::vector<TypeParam> x = Arguments<TypeParam>(8);
  for (int i = 0; i < 64; ++i)
    x.insert(x.end(), {i - TypeParam(31.5), std::ldexp(TypeParam(1), i) - TypeParam(0.5)});
  const auto check = [&](const char* name, Map op, Exact (*exact)(Exact, Exact)) {
    ExpectAccurate<TypeParam>(name, op, exact, x, {0}, /*ulps=*/0);
  };
  check("floor", Map::kFloor, [](Exact a, Exact) { return std::floor(a); });
  check("ceil", Map::kCeil, [](Exact a, Exact) { return std::ceil(a); });
  check("trunc", Map::kTrunc, [](Exact a, Exact) { return std::trunc(a); });
  check("round", Map::kRound, [](Exact a, Exact) { return std::rint(a); });
}

// Its tail is too small to matter, so the error counts against x itself.
TEST(Gelu, IsAsCloseAsFloatsNearItsArgumentAre) {
  const std::vector<float> x = Arguments<float>(5);
  for (const Loops& loops : SupportedLoops()) {
    std::vector<float> out(x.size());
    const void* in[] = {x.data()};
    loops.map(Map::kGelu, KR_DTYPE_FLOAT32)(out.data(), in, 0, x.size());
    for (size_t i = 0; i < x.size(); ++i) {
      if (!std::isnormal(x[i])) continue;
      ASSERT_NEAR(out[i], std::erfc(-x[i] * M_SQRT1_2) / 2 * x[i], std::abs(x[i]) * 0x1p-23)
          << x[i];
    }
  }
}

// Every 16-bit pattern, small numbers, halfway cases, and random bits.
std::vector<std::byte> Patterns(KrDType dtype, int64_t count) {
  std::vector<std::byte> bytes(count * ItemSize(dtype));
  std::mt19937_64 random(4);
  for (std::byte& byte : bytes) byte = static_cast<std::byte>(random());
  for (int64_t i = 0; i < count / 2; ++i) {
    const double number = std::ldexp(static_cast<int>(random() % 8192) - 4096, i / 256 % 96 - 40);
    StoreElement(kr_float(number), dtype, &bytes[i * ItemSize(dtype)]);
  }
  for (int64_t i = 0; i < count && IsHalf(dtype); ++i) std::memcpy(&bytes[i * 2], &i, 2);
  return bytes;
}

TEST(Convert, AgreesWithTheSdkOnEveryPairOfDTypes) {
  constexpr int64_t kCount = 65536 + 3;
  for (KrDType from = 1; from < kNumDTypes; ++from) {
    const std::vector<std::byte> in = Patterns(from, kCount);
    for (KrDType to = 1; to < kNumDTypes; ++to) {
      if (to == from) continue;
      std::vector<std::byte> expected(kCount * ItemSize(to));
      VisitStoredDType(from, [&]<typename From>() {
        VisitStoredDType(to, [&]<typename To>() {
          for (int64_t i = 0; i < kCount; ++i) {
            From element{};
            if constexpr (std::is_same_v<From, bool>) {
              element = in[i] != std::byte{0};
            } else {
              element = reinterpret_cast<const From*>(in.data())[i];
            }
            reinterpret_cast<To*>(expected.data())[i] = ConvertElement<To>(element);
          }
        });
      });
      for (const Loops& loops : SupportedLoops()) {
        std::vector<std::byte> out(expected.size());
        loops.convert[to][from](out.data(), in.data(), kCount);
        for (int64_t i = 0; i < kCount && IsHalf(to); ++i) {  // NaNs may differ in their payloads.
          const auto is_nan = [&](const std::vector<std::byte>& halves) {
            return (reinterpret_cast<const uint16_t*>(halves.data())[i] & 0x7FFF) >
                   (to == KR_DTYPE_FLOAT16 ? 0x7C00 : 0x7F80);
          };
          if (is_nan(out) && is_nan(expected)) std::memcpy(&out[2 * i], &expected[2 * i], 2);
        }
        for (int64_t i = 0; i < kCount && to == KR_DTYPE_FLOAT32; ++i) {
          float& actual = reinterpret_cast<float*>(out.data())[i];
          const float wanted = reinterpret_cast<const float*>(expected.data())[i];
          if (std::isnan(actual) && std::isnan(wanted)) actual = wanted;
        }
        EXPECT_TRUE(out == expected)
            << DTypeName(from) << " to " << DTypeName(to) << " on " << loops.target;
      }
    }
  }
}

}  // namespace
}  // namespace keyrail::loops
