// Complex numbers, and the functions that the CPU takes from C's library. Each computes in double,
// and has the special values of C's annex G.
#pragma once

#include <cmath>
#include <numbers>

#include "libs/scalar/arithmetic.h"

namespace keyrail::cuda {

template <typename Real>
class Complex {
 public:
  using Part = Real;
  using value_type = Real;

  Complex() = default;
  constexpr Complex(Real real, Real imag = 0) : real_(real), imag_(imag) {}
  template <typename Other>
  explicit constexpr Complex(Complex<Other> z) : Complex(Real(z.real()), Real(z.imag())) {}

  constexpr Real real() const { return real_; }
  constexpr Real imag() const { return imag_; }

  friend Complex operator+(Complex a, Complex b) { return {a.real_ + b.real_, a.imag_ + b.imag_}; }
  friend Complex operator-(Complex a, Complex b) { return {a.real_ - b.real_, a.imag_ - b.imag_}; }
  friend Complex operator*(Complex a, Complex b) { return scalar::ComplexMultiply(a, b); }
  friend Complex operator/(Complex a, Real b) { return {a.real_ / b, a.imag_ / b}; }
  friend bool operator==(Complex a, Complex b) { return a.real_ == b.real_ && a.imag_ == b.imag_; }

 private:
  Real real_;
  Real imag_;
};

template <typename T>
inline constexpr bool kIsComplexNumber = false;
template <typename Real>
inline constexpr bool kIsComplexNumber<Complex<Real>> = true;

namespace of_parts {

using Wide = Complex<double>;

inline constexpr double kExpOverflows = 709;
inline constexpr double kSquareOverflows = 1e150;

inline Wide Swapped(Wide z) { return {z.imag(), z.real()}; }

// scale * e^a * (x, y), even where e^a alone would overflow.
inline Wide TimesExp(double a, double x, double y, double scale = 1) {
  const double factor = std::exp(a > kExpOverflows ? a / 2 : a);
  const double rest = a > kExpOverflows ? factor * scale : scale;
  return {factor * x * rest, factor * y * rest};
}

inline Wide Exp(double a, double b) {
  if (b == 0) return {std::exp(a), b};
  if (std::isinf(a) && !std::isfinite(b)) return a < 0 ? Wide(0, 0) : Wide(a, NAN);
  return TimesExp(a, std::cos(b), std::sin(b));
}

inline double LogOfLength(double a, double b) {
  const double large = std::fmax(std::fabs(a), std::fabs(b));
  const double small = std::fmin(std::fabs(a), std::fabs(b));
  if (large > 0.5 && large < 2 && !std::isnan(a + b)) {
    return std::log1p(std::fma(small, small, (large - 1) * (large + 1))) / 2;
  }
  const int shift = large > 1e300 ? -1 : (large < 1e-300 ? 54 : 0);
  const double scale = shift < 0 ? 0.5 : (shift > 0 ? 0x1p54 : 1);
  return std::log(std::hypot(a * scale, b * scale)) - shift * std::numbers::ln2;
}

inline Wide Log(double a, double b) { return {LogOfLength(a, b), std::atan2(b, a)}; }

inline Wide Sqrt(double a, double b) {
  if (std::isinf(b)) return {INFINITY, b};
  if (a == 0 && b == 0) return {0, b};
  const double large = std::fmax(std::fabs(a), std::fabs(b));
  const double root = large > 1e300 ? 0.5 : (large < 1e-300 ? 0x1p54 : 1);
  const double x = a * root * root;
  const double longer = std::sqrt((std::fabs(x) + std::hypot(x, b * root * root)) / 2) / root;
  const double shorter = std::fabs(b) / (2 * longer);
  return a >= 0 ? Wide(longer, std::copysign(shorter, b)) : Wide(shorter, std::copysign(longer, b));
}

inline Wide Cosh(double a, double b) {
  const double sign = std::copysign(1.0, a);
  if (b == 0) return {std::cosh(a), sign * b};
  if (!std::isfinite(b) && a == 0) return {NAN, 0};
  if (!std::isfinite(b) && std::isinf(a)) return {INFINITY, NAN};
  if (std::fabs(a) > 22) return TimesExp(std::fabs(a), std::cos(b), sign * std::sin(b), 0.5);
  return {std::cosh(a) * std::cos(b), std::sinh(a) * std::sin(b)};
}

inline Wide Sinh(double a, double b) {
  const double sign = std::copysign(1.0, a);
  if (b == 0) return {std::sinh(a), b};
  if (!std::isfinite(b) && (a == 0 || std::isinf(a))) return {a, NAN};
  if (std::fabs(a) > 22) return TimesExp(std::fabs(a), sign * std::cos(b), std::sin(b), 0.5);
  return {std::sinh(a) * std::cos(b), std::cosh(a) * std::sin(b)};
}

// This and the inverse functions follow Kahan, "Branch cuts for complex elementary functions".
inline Wide Tanh(double a, double b) {
  if (b == 0) return {std::tanh(a), b};
  if (std::fabs(a) > 22 && std::isfinite(b)) {
    return {std::copysign(1.0, a), 4 * std::sin(b) * std::cos(b) * std::exp(-2 * std::fabs(a))};
  }
  const double tangent = std::tan(b);
  const double secant_squared = 1 + tangent * tangent;
  const double sine = std::sinh(a);
  const double divisor = 1 + secant_squared * sine * sine;
  return {secant_squared * std::cosh(a) * sine / divisor, tangent / divisor};
}

inline bool IsFar(double a, double b) {
  return std::fabs(a) > kSquareOverflows || std::fabs(b) > kSquareOverflows;
}

inline Wide Asin(double a, double b) {
  if (IsFar(a, b)) {
    return {std::atan2(a, std::fabs(b)), std::copysign(LogOfLength(a, b) + std::numbers::ln2, b)};
  }
  if (a == 0) return {a, std::asinh(b)};
  const Wide u = Sqrt(1 - a, -b);
  const Wide v = Sqrt(1 + a, b);
  return {std::atan2(a, u.real() * v.real() - u.imag() * v.imag()),
          std::asinh(u.real() * v.imag() - u.imag() * v.real())};
}

inline Wide Acos(double a, double b) {
  const double imag = -Asin(a, b).imag();
  if (IsFar(a, b)) return {std::atan2(std::fabs(b), a), imag};
  if (a == 0) return {std::numbers::pi / 2, imag};
  return {2 * std::atan2(Sqrt(1 - a, -b).real(), Sqrt(1 + a, b).real()), imag};
}

inline Wide Atanh(double a, double b) {
  if (IsFar(a, b) && (!std::isnan(a) || std::isinf(b))) {
    const double length = std::hypot(a / 2, b / 2);
    return {std::copysign(std::isinf(length) ? 0 : a / 4 / length / length, a),
            std::isnan(b) ? b : std::copysign(std::numbers::pi / 2, b)};
  }
  if (a == 0) return {a, std::atan(b)};
  const double x = std::fabs(a);
  const double real = x == 1 && std::fabs(b) < 1 / kSquareOverflows
                          ? (std::numbers::ln2 - std::log(std::fabs(b))) / 2
                          : std::log1p(4 * x / ((1 - x) * (1 - x) + b * b)) / 4;
  return {std::copysign(real, a), std::atan2(2 * b, (1 - x) * (1 + x) - b * b) / 2};
}

inline Wide Sin(double a, double b) { return Swapped(Sinh(b, a)); }
inline Wide Cos(double a, double b) { return Cosh(-b, a); }
inline Wide Asinh(double a, double b) { return Swapped(Asin(b, a)); }
inline Wide Atan(double a, double b) { return Swapped(Atanh(b, a)); }
inline Wide Acosh(double a, double b) {
  const Wide angle = Acos(a, b);
  return {std::fabs(angle.imag()), std::copysign(angle.real(), b)};
}

}  // namespace of_parts

// The shared scalar math finds these by their standard names.
#define KEYRAIL_COMPLEX_FUNCTION(name, Name)                  \
  template <typename Real>                                    \
  Complex<Real> name(Complex<Real> z) {                       \
    return Complex<Real>(of_parts::Name(z.real(), z.imag())); \
  }
KEYRAIL_COMPLEX_FUNCTION(exp, Exp)
KEYRAIL_COMPLEX_FUNCTION(log, Log)
KEYRAIL_COMPLEX_FUNCTION(sqrt, Sqrt)
KEYRAIL_COMPLEX_FUNCTION(sin, Sin)
KEYRAIL_COMPLEX_FUNCTION(cos, Cos)
KEYRAIL_COMPLEX_FUNCTION(asin, Asin)
KEYRAIL_COMPLEX_FUNCTION(acos, Acos)
KEYRAIL_COMPLEX_FUNCTION(atan, Atan)
KEYRAIL_COMPLEX_FUNCTION(sinh, Sinh)
KEYRAIL_COMPLEX_FUNCTION(cosh, Cosh)
KEYRAIL_COMPLEX_FUNCTION(tanh, Tanh)
KEYRAIL_COMPLEX_FUNCTION(asinh, Asinh)
KEYRAIL_COMPLEX_FUNCTION(acosh, Acosh)
KEYRAIL_COMPLEX_FUNCTION(atanh, Atanh)
#undef KEYRAIL_COMPLEX_FUNCTION

template <typename Real>
Real abs(Complex<Real> z) {
  return std::hypot(z.real(), z.imag());
}

}  // namespace keyrail::cuda
