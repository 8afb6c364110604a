// Arithmetic on single numbers, where C++'s own differs from what the operators promise. Generated
// kernels use it too, so it keeps to the kernel language (docs/reference/kernel-language.md). A
// complex type C is made by C(real, imag), and has real() and imag().
#pragma once

#include <cmath>
#include <cstdint>
#include <type_traits>

#include "libs/scalar/traits.h"

namespace keyrail::scalar {

// Wraps. The low bits are right for signed bases and narrower types too.
constexpr uint64_t IntegerPower(uint64_t base, uint64_t exponent) {
  uint64_t power = 1;
  for (; exponent != 0; exponent >>= 1, base *= base) {
    if ((exponent & 1) != 0) power *= base;
  }
  return power;
}

// Python's `a % b`, which has the sign of b. An integer modulo zero is 0.
template <typename T>
T Remainder(T a, T b) {
  T rest;
  if constexpr (std::is_integral_v<T>) {
    // The lowest integer modulo -1 would trap as well.
    if (b == 0 || (std::is_signed_v<T> && b == T(-1))) return 0;
    rest = a % b;
  } else {
    rest = std::fmod(a, b);
    if (rest == 0) return std::copysign(rest, b);
  }
  return rest != 0 && (rest > 0) != (b > 0) ? rest + b : rest;
}

// Python's `a // b`. An integer divided by zero is 0, and the lowest by -1 wraps to itself. With an
// infinity it is a / b, as the array API standard prefers.
template <typename T>
T FloorDivide(T a, T b) {
  if constexpr (std::is_integral_v<T>) {
    if (b == 0) return 0;
    if (std::is_signed_v<T> && b == T(-1)) return static_cast<T>(0 - static_cast<uint64_t>(a));
    return a / b - (a % b != 0 && (a > 0) != (b > 0));
  } else {
    if (b == 0 || !std::isfinite(a) || !std::isfinite(b)) return a / b;
    // a / b may round up to a whole number that b does not go into a. The remainder is exact.
    const T rest = std::fmod(a, b);
    const T quotient = (a - rest) / b - (rest != 0 && (rest > 0) != (b > 0));
    const T below = std::floor(quotient);
    return std::copysign(quotient - below > T(0.5) ? below + 1 : below, a / b);
  }
}

// The neighbour of one float in the direction of another, on their bits, so that it serves any
// format.
template <typename Bits>
constexpr Bits NextAfter(Bits from, Bits to, Bits infinity) {
  constexpr Bits kSign = Bits(1) << (8 * sizeof(Bits) - 1);
  const Bits here = from & ~kSign;
  const Bits there = to & ~kSign;
  if (here > infinity) return from;
  if (there > infinity || from == to || (here | there) == 0) return to;
  if (here == 0) return (to & kSign) | 1;
  return ((from ^ to) & kSign) == 0 && there > here ? from + 1 : from - 1;
}

// The textbook formula, as in NumPy: C's recovery of infinities is slow and changes results.
template <typename C>
constexpr C ComplexMultiply(C a, C b) {
  return C(a.real() * b.real() - a.imag() * b.imag(), a.real() * b.imag() + a.imag() * b.real());
}

template <typename C>
constexpr C ComplexTimesReal(C z, PartOf<C> factor) {
  return C(z.real() * factor, z.imag() * factor);
}

template <typename C>
constexpr C ComplexOverReal(C z, PartOf<C> divisor) {
  return C(z.real() / divisor, z.imag() / divisor);
}

// A factor that moves a number away from both ends of the range.
template <typename C>
PartOf<C> FactorIntoRange(C z) {
  using T = PartOf<C>;
  const T size = std::fabs(z.real()) + std::fabs(z.imag());
  const T up = 1 / (Epsilon<T>() * Epsilon<T>());
  return size > Largest<T>() / 2 ? T(0.5) : (size < SmallestNormal<T>() * up ? up : 1);
}

// Smith's method, which does not square the divisor and so does not overflow early.
template <typename C>
C ComplexDivide(C a, C b) {
  using T = PartOf<C>;
  const T real = std::fabs(b.real());
  const T imag = std::fabs(b.imag());
  if (real == 0 && imag == 0) return ComplexOverReal(a, real);
  if (real < imag) {  // Turn both by a quarter, so that the ratio is at most 1.
    a = C(a.imag(), -a.real());
    b = C(b.imag(), -b.real());
  }
  // Near the top of the range the sums below would overflow, and near the bottom lose digits.
  const T undo = FactorIntoRange(b) / FactorIntoRange(a);
  a = ComplexTimesReal(a, FactorIntoRange(a));
  b = ComplexTimesReal(b, FactorIntoRange(b));
  const T ratio = b.imag() / b.real();
  const T scale = b.real() + b.imag() * ratio;
  return C((a.real() + a.imag() * ratio) / scale * undo,
           (a.imag() - a.real() * ratio) / scale * undo);
}

// Small whole exponents are multiplied out, so that 1j ** 2 is exactly -1.
template <typename C>
C ComplexPower(C base, C exponent) {
  using T = PartOf<C>;
  const T real = exponent.real();
  if (real == 0 && exponent.imag() == 0) return C(1, 0);
  if (base.real() == 0 && base.imag() == 0) return real > 0 ? C(0, 0) : C(NAN, NAN);
  if (exponent.imag() != 0 || std::fabs(real) >= 100 || real != std::trunc(real)) {
    if (exponent.imag() == 0 && real == 0.5F) return sqrt(base);
    // exp and log would turn the rounding of a large logarithm into an error of many digits.
    const T length = std::pow(std::hypot(base.real(), base.imag()), real);
    if (exponent.imag() != 0 || !std::isnormal(length)) {
      return exp(LibraryProduct(exponent, log(base)));
    }
    const T angle = real * std::atan2(base.imag(), base.real());
    return C(length * std::cos(angle), length * std::sin(angle));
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
