// The classical orthogonal polynomials. Low degrees use their recurrences, which are exact at
// simple points. High ones use closed or asymptotic forms, whose time does not grow.
#include <cmath>

#include "libs/special/special.h"

namespace keyrail::special {
namespace {

constexpr double kLastChebyshevStep = 32;
// Hermite's polynomials have overflowed long before, nearly everywhere.
constexpr double kLastHermiteStep = 512;
// Beyond this, two terms of an asymptotic form err less than the recurrence does.
constexpr double kLastRecurrenceStep = 1 << 15;

// A polynomial's value, and what its recurrence needs besides: the value of the degree before, or
// for Laguerre's the difference from that, in which a small x is not rounded away.
struct RecurrenceTerms {
  double value;
  double other;
};

// From degree k to degree k + 1.
RecurrenceTerms MakeRecurrenceTerms(double value, double other) {
  const RecurrenceTerms terms = {value, other};
  return terms;
}

RecurrenceTerms NextDegree(int family, double x, double k, RecurrenceTerms terms) {
  const double value = terms.value;
  const double other = terms.other;
  switch (family) {
    case kHermiteH:
      return MakeRecurrenceTerms(2 * (x * value - k * other), value);
    case kHermiteHe:
      return MakeRecurrenceTerms(x * value - k * other, value);
    case kLaguerre: {
      const double difference = (k * other - x * value) / (k + 1);
      return MakeRecurrenceTerms(value + difference, difference);
    }
    case kLegendre:
      return MakeRecurrenceTerms(((2 * k + 1) * x * value - k * other) / (k + 1), value);
    default:
      if (k > 0 || family == kChebyshevU) return MakeRecurrenceTerms(2 * x * value - other, value);
      return MakeRecurrenceTerms(
          family == kChebyshevT ? x : 2 * x + (family == kChebyshevV ? -1 : 1), value);
  }
}

// It keeps the exponent apart, so that an overflow has the right sign and is not NaN.
double ByRecurrence(int family, double x, double degree) {
  if (degree > 1) x = std::fmin(std::fmax(x, -0x1p600), 0x1p600);
  RecurrenceTerms terms = {1, 0};
  int exponent = 0;
  for (int k = 0; k < degree; ++k) {
    if (std::fabs(terms.value) > 0x1p300) {
      const int shift = std::ilogb(terms.value);
      terms = MakeRecurrenceTerms(std::ldexp(terms.value, -shift), std::ldexp(terms.other, -shift));
      exponent += shift;
    }
    terms = NextDegree(family, x, k, terms);
  }
  return std::ldexp(terms.value, exponent);
}

double ParityOfDegree(double degree) { return std::fmod(degree, 2.0) == 0 ? 1 : -1; }

double ChebyshevOfPositive(int family, double x, double n) {
  if (x == 1) return family == kChebyshevU ? n + 1 : family == kChebyshevW ? 2 * n + 1 : 1;
  if (x < 1) {
    const double angle = std::acos(x);
    if (family == kChebyshevT) return std::cos(n * angle);
    if (family == kChebyshevU) return std::sin((n + 1) * angle) / std::sin(angle);
    if (family == kChebyshevV) return std::cos((n + 0.5) * angle) / std::cos(angle / 2);
    return std::sin((n + 0.5) * angle) / std::sin(angle / 2);
  }
  const double angle = std::acosh(x);
  if (family == kChebyshevT) return std::cosh(n * angle);
  const double growth = std::exp(n * angle);
  const double decay = -(2 * n + 1) * angle;
  if (family == kChebyshevU) return growth * (std::expm1(decay - angle) / std::expm1(-2 * angle));
  if (family == kChebyshevV) return growth * ((1 + std::exp(decay)) / (1 + std::exp(-angle)));
  return growth * (std::expm1(decay) / std::expm1(-angle));
}

double ChebyshevOfHighDegree(int family, double x, double n) {
  // Reflection exchanges the third and fourth kinds.
  if (x < 0 && family >= kChebyshevV) family = family == kChebyshevV ? kChebyshevW : kChebyshevV;
  return (x < 0 ? ParityOfDegree(n) : 1) * ChebyshevOfPositive(family, std::fabs(x), n);
}

// J0(z) + weight * J1(z) where a polynomial oscillates, and the same of I where it grows.
double BesselPair(bool oscillates, double z, double weight) {
  if (oscillates) return BesselJ(0, z) + weight * BesselJ(1, z);
  const double first = BesselI(0, z);
  return std::isinf(first) ? first : first + weight * BesselI(1, z);
}

// Hilb's formula, with its next term, for an x that is not negative.
double LegendreOfHighDegree(double x, double n) {
  if (x == 1) return 1;
  if (x > 2) return INFINITY;
  const double angle = x < 1 ? std::acos(x) : std::acosh(x);
  const double sine = x < 1 ? std::sin(angle) : std::sinh(angle);
  const double weight = (x / sine - 1 / angle) / 8 / (n + 0.5);
  return std::sqrt(angle / sine) * BesselPair(x < 1, (n + 0.5) * angle, weight);
}

// The expansion in Bessel functions, in terms of x over the end of the oscillations, 4n + 2.
double LaguerreOfHighDegree(double x, double n) {
  const double t = x / 4 / (n + 0.5);
  if (x < -100) return INFINITY;
  if (t > 0.5) return NAN;  // It has overflowed, and the expansion no longer gives the sign.
  const double root = std::sqrt(std::fabs(t));
  const double rest = std::sqrt(1 - t);
  const double arc = root == 0 ? 1 : (t > 0 ? std::asin(root) : std::asinh(root)) / root;
  const double stretch = (rest + arc) / 2;
  const double z = 2 * std::sqrt(std::fabs(x)) * std::sqrt(n + 0.5) * stretch;
  const double odds = t / (1 - t);
  const double bend = (stretch * rest * (1 - 2 * odds - odds * odds * 5 / 3) - 1) / 8;
  const double growth = std::exp(x / 4);  // Its square overflows before the result does.
  return std::sqrt(stretch / rest) * BesselPair(x > 0, z, z == 0 ? 0 : bend / z) * growth * growth;
}

}  // namespace

double OrthogonalPolynomial(int family, double x, double degree) {
  const double n = std::trunc(degree);
  if (n <= 0) return n == 0 ? 1 : 0;
  if (std::isnan(x) || !std::isfinite(n)) return NAN;
  if (family == kHermiteH || family == kHermiteHe) {
    if (n > kLastHermiteStep) return NAN;
  } else if (family == kLaguerre) {
    if (n > kLastRecurrenceStep) return LaguerreOfHighDegree(x, n);
  } else if (family == kLegendre) {
    if (n > kLastRecurrenceStep) {
      return (x < 0 ? ParityOfDegree(n) : 1) * LegendreOfHighDegree(std::fabs(x), n);
    }
  } else if (n > kLastChebyshevStep) {
    return ChebyshevOfHighDegree(family, x, n);
  }
  return ByRecurrence(family, x, n);
}

}  // namespace keyrail::special
