// Arithmetic on single numbers, where C++'s own differs from what the operators promise. It needs
// nothing of the host, so that any device can compile it. A complex type C is made by
// C(real, imag), and has real() and imag().
#pragma once

#include <cmath>
#include <cstdint>

namespace keyrail::scalar {

// Wraps. The low bits are right for signed bases and narrower types too.
constexpr uint64_t IntegerPower(uint64_t base, uint64_t exponent) {
  uint64_t power = 1;
  for (; exponent != 0; exponent >>= 1, base *= base) {
    if ((exponent & 1) != 0) power *= base;
  }
  return power;
}

// The textbook formula, as in NumPy: C's recovery of infinities is slow and changes results.
template <typename C>
constexpr C ComplexMultiply(C a, C b) {
  return C(a.real() * b.real() - a.imag() * b.imag(), a.real() * b.imag() + a.imag() * b.real());
}

// Smith's method, which does not square the divisor and so does not overflow early.
template <typename C>
C ComplexDivide(C a, C b) {
  const auto real = std::fabs(b.real());
  const auto imag = std::fabs(b.imag());
  if (real == 0 && imag == 0) return C(a.real() / real, a.imag() / real);
  if (real < imag) {  // Turn both by a quarter, so that the ratio is at most 1.
    a = C(a.imag(), -a.real());
    b = C(b.imag(), -b.real());
  }
  const auto ratio = b.imag() / b.real();
  const auto scale = b.real() + b.imag() * ratio;
  return C((a.real() + a.imag() * ratio) / scale, (a.imag() - a.real() * ratio) / scale);
}

// Small whole exponents are multiplied out, so that 1j ** 2 is exactly -1.
template <typename C>
C ComplexPower(C base, C exponent) {
  const auto real = exponent.real();
  if (real == 0 && exponent.imag() == 0) return C(1, 0);
  if (base.real() == 0 && base.imag() == 0) return real > 0 ? C(0, 0) : C(NAN, NAN);
  if (exponent.imag() != 0 || std::fabs(real) >= 100 || real != std::trunc(real)) {
    return exp(exponent * log(base));
  }
  int bits = static_cast<int>(std::fabs(real));
  for (; (bits & 1) == 0; bits >>= 1) base = ComplexMultiply(base, base);
  C power = base;
  while ((bits >>= 1) != 0) {
    base = ComplexMultiply(base, base);
    if ((bits & 1) != 0) power = ComplexMultiply(power, base);
  }
  return real < 0 ? ComplexDivide(C(1, 0), power) : power;
}

}  // namespace keyrail::scalar
