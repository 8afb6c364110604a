// The parts of table.h's formulas that need more than an expression. Generated kernels use them
// too, so they keep to the kernel language (docs/reference/kernel-language.md).
#pragma once

#include "libs/scalar/arithmetic.h"
#include "libs/scalar/complex.h"

namespace keyrail::pointwise {

// Signed overflow is undefined, so integers add and multiply as unsigned.
template <typename T>
scalar::UnsignedOf<T> Wrapping(T x) {
  return static_cast<scalar::UnsignedOf<T>>(x);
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
  constexpr int kCount = 7;
  constexpr double kTerms[] = {1. / 12,  -691. / 32760, 1. / 132, -1. / 240,
                               1. / 252, -1. / 120,     1. / 12};
  double series = 0;
  for (int i = 0; i < kCount; ++i) series = (series + kTerms[i]) / (x * x);
  return sum + (std::log(x) - 0.5 / x - series);
}

}  // namespace keyrail::pointwise
