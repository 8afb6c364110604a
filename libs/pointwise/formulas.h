// The formulas of table.h as functions of single numbers: `Hypot::Of(3.0, 4.0)`. NVRTC compiles
// this too, so of C++'s library it can use only what plugins/cuda/kernels/standard.h has.
//
// A formula has a clause for each kind of number, as in `FLOAT(tan(x)) COMPLEX(ComplexTan(x))`. The
// operands are x, y and z, of type T, and the caller converts the result. Half types compute in
// float. What needs more than an expression is a function in this file.
#pragma once

#include <bit>

#include "libs/scalar/arithmetic.h"
#include "libs/scalar/complex.h"

namespace keyrail::pointwise {

// Signed overflow is undefined, so integers add and multiply as unsigned.
template <typename T>
auto Wrapping(T x) {
  using Unsigned = std::conditional_t<sizeof(T) <= 4, uint32_t, uint64_t>;
  return static_cast<std::conditional_t<std::is_integral_v<T>, Unsigned, T>>(x);
}

template <typename T>
bool IsNegative(T integer) {
  return std::is_signed_v<T> && static_cast<int64_t>(integer) < 0;
}

template <typename T>
bool ShiftsOut(T count) {
  return Wrapping(count) >= 8 * sizeof(T);
}

template <typename T>
T NextFloat(T from, T to) {
  using Bits = std::conditional_t<sizeof(T) == 4, uint32_t, uint64_t>;
  constexpr Bits kInfinity = sizeof(T) == 4 ? 0x7F80'0000 : 0x7FF0'0000'0000'0000;
  return std::bit_cast<T>(
      scalar::NextAfter<Bits, kInfinity>(std::bit_cast<Bits>(from), std::bit_cast<Bits>(to)));
}

template <typename T>
T Logistic(T x) {
  const T small = std::exp(-std::fabs(x));  // It cannot overflow.
  return (x < 0 ? small : T(1)) / (1 + small);
}

template <typename T>
T GeluByTanh(T x) {
  constexpr T kScale = -1.5957691216057308;  // -2 sqrt(2 / pi)
  return x / (1 + std::exp(x * std::fma(x * x, kScale * T(0.044715), kScale)));
}

// Winitzki's closed form, which has three digits, and then Halley's steps, which each triple them.
template <typename T>
T InverseErf(T x) {
  const T size = std::fabs(x);
  if (!(size < 1)) return size == 1 ? x * T(INFINITY) : T(NAN);
  const T log = -std::log1p(-size * size);
  const T middle = T(4.33) - log / 2;
  T root = std::sqrt(T(6.8) * log / (std::sqrt(middle * middle + T(6.8) * log) + middle));
  for (int step = 0; step < (sizeof(T) == 4 ? 2 : 3); ++step) {
    // Near 1, only the complements have enough digits.
    const T excess = size < T(0.5) ? std::erf(root) - size : (1 - size) - std::erfc(root);
    const T newton = excess * T(0.886226925452758) * std::exp(root * root);  // sqrt(pi) / 2
    root -= newton / (1 + root * newton);
  }
  return std::copysign(root, x);
}

// In double, since float would lose its digits near the zeros at negative arguments.
template <typename T>
T LogGamma(T x) {
#ifdef __CUDACC_RTC__
  return static_cast<T>(lgamma(double{x}));
#else
  int sign = 0;  // std::lgamma would put it in a global variable, on which threads race.
  return static_cast<T>(lgamma_r(x, &sign));
#endif
}

// By reflection and recurrence, up to where Stirling's series has all the digits.
inline double LogGammaSlope(double x) {
  if (x == 0) return -1 / x;
  double sum = 0;
  if (x < 0) {
    const double offset = x - std::rint(x);
    if (offset == 0) return NAN;
    sum = -std::numbers::pi / std::tan(std::numbers::pi * offset);
    x = 1 - x;
  }
  while (x < 10) sum -= 1 / x++;
  // The Bernoulli numbers from B14 down to B2, each over its index.
  constexpr double kTerms[] = {1. / 12,  -691. / 32760, 1. / 132, -1. / 240,
                               1. / 252, -1. / 120,     1. / 12};
  double series = 0;
  for (const double term : kTerms) series = (series + term) / (x * x);
  return sum + (std::log(x) - 0.5 / x - series);
}

// clang-format off
#define KEYRAIL_CLAUSE(condition, ...) if constexpr (condition) { return __VA_ARGS__; }
#define INTEGER(...) KEYRAIL_CLAUSE(is_integral_v<T>, __VA_ARGS__)
#define FLOAT(...) KEYRAIL_CLAUSE(is_floating_point_v<T>, __VA_ARGS__)
#define COMPLEX(...) KEYRAIL_CLAUSE(!is_integral_v<T> && !is_floating_point_v<T>, __VA_ARGS__)
#define REAL(...) INTEGER(__VA_ARGS__) FLOAT(__VA_ARGS__)
#define INEXACT(...) FLOAT(__VA_ARGS__) COMPLEX(__VA_ARGS__)
#define ANY(...) return __VA_ARGS__;
// clang-format on

// `Of` returns void for a kind of number that the formula has no clause for.
#define KEYRAIL_ROW(Name, name, arity, kinds, typing, cost, python, doc, ...)                    \
  struct Name {                                                                                  \
    template <typename T>                                                                        \
    static auto Of([[maybe_unused]] T x, [[maybe_unused]] T y = {}, [[maybe_unused]] T z = {}) { \
      using namespace std;                                                                       \
      using namespace scalar;                                                                    \
      __VA_ARGS__                                                                                \
    }                                                                                            \
  };
#include "libs/pointwise/table.h"

#undef KEYRAIL_CLAUSE
#undef INTEGER
#undef FLOAT
#undef COMPLEX
#undef REAL
#undef INEXACT
#undef ANY

template <typename Formula, typename T>
inline constexpr bool kHasClause = !std::is_same_v<decltype(Formula::Of(T())), void>;

}  // namespace keyrail::pointwise
