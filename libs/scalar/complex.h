// Functions of complex numbers that C lacks, or whose special values the array API standard sets
// otherwise. It keeps to the kernel language. The type C is as in arithmetic.h, and has its own
// exp, log, tanh and acosh.
#pragma once

#include <cmath>
#include <numbers>

#include "libs/scalar/traits.h"

namespace keyrail::scalar {

template <typename C>
C ComplexExpm1(C z) {
  const PartOf<C> a = z.real();
  const PartOf<C> b = z.imag();
  // Adding b * b makes a zero positive.
  if (b == 0) return C(std::expm1(a) + b * b, b);
  if (!(std::fabs(a) < 1)) {
    const C power = exp(z);
    return C(power.real() - 1, power.imag());
  }
  // cos(b) - 1 is -2 sin(b / 2)^2, which does not cancel.
  const PartOf<C> sine = std::sin(b / 2);
  return C(std::expm1(a) * std::cos(b) - 2 * sine * sine, std::exp(a) * std::sin(b));
}

template <typename C>
C ComplexLog1p(C z) {
  const PartOf<C> a = z.real();
  const PartOf<C> b = z.imag();
  if (!(std::fabs(a) < 0.5F && std::fabs(b) < 1)) return log(C(1 + a, b));
  // |1 + z|^2 - 1, without forming 1 + z.
  return C(std::log1p(std::fma(b, b, std::fma(a, a, 2 * a))) / 2, std::atan2(b, 1 + a));
}

template <typename C>
C ComplexTanh(C z) {
  const PartOf<C> a = z.real();
  const PartOf<C> b = z.imag();
  if (std::isinf(a)) return C(a > 0 ? 1 : -1, std::signbit(b) ? -0.0F : 0.0F);
  return a == 0 ? C(a, std::tan(b)) : tanh(z);
}

// -i tanh(iz), which is how the standard gives its special values.
template <typename C>
C ComplexTan(C z) {
  const C turned = ComplexTanh(C(-z.imag(), z.real()));
  return C(turned.imag(), -turned.real());
}

template <typename C>
C ComplexAcosh(C z) {
  // Only newer C libraries know this one.
  if (z.real() == 0 && std::isnan(z.imag())) return C(z.imag(), std::numbers::pi / 2);
  return acosh(z);
}

// z / |z|, or 0.
template <typename C>
C ComplexSign(C z) {
  if (z.real() == 0 && z.imag() == 0) return C(0, 0);
  // Scaled first, since |z| may overflow, or be too small to have all its digits.
  const PartOf<C> scale = std::fmax(std::fabs(z.real()), std::fabs(z.imag()));
  const PartOf<C> a =
      std::isinf(z.real()) ? std::copysign(PartOf<C>(1), z.real()) : z.real() / scale;
  const PartOf<C> b =
      std::isinf(z.imag()) ? std::copysign(PartOf<C>(1), z.imag()) : z.imag() / scale;
  const PartOf<C> length = std::hypot(a, b);
  return C(a / length, b / length);
}

}  // namespace keyrail::scalar
