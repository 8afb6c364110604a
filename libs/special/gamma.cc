// Hurwitz's zeta function and the incomplete gamma functions.
#include <cmath>
#include <numbers>

#include "libs/special/special.h"
#include "libs/special/traits.h"

namespace keyrail::special {
namespace {

constexpr double kLastPlace = 0x1p-55;
// B2, B4, and so on to B16.
constexpr int kBernoulliCount = 8;
constexpr double kBernoulli[] = {1. / 6,  -1. / 30,     1. / 42, -1. / 30,
                                 5. / 66, -691. / 2730, 7. / 6,  -3617. / 510};

// Adds terms until they vanish, or until Euler and Maclaurin's formula has all the digits of the
// rest. One or the other happens within about 60 terms.
double ZetaOfPositive(double s, double q) {
  double sum = 0;
  double base = q;
  for (int k = 1; base < 1.5 * s + 10; ++k) {
    const double term = std::pow(base, -s);
    sum += term;
    if (term * (1 + base / (s - 1)) <= kLastPlace * sum) return sum;
    base = q + k;
  }
  const double power = std::pow(base, 1 - s);
  if (power == 0) return sum;
  double rest = 0.5 / base;
  double factor = s / (2 * base * base);
  for (int k = 2; k <= 2 * kBernoulliCount; k += 2) {
    rest += kBernoulli[k / 2 - 1] * factor;
    factor *= (s + k - 1) / base * (s + k) / base / ((k + 1) * (k + 2));
  }
  return sum + power * (1 / (s - 1) + rest);
}

// From here up, Stirling's series and Temme's expansion have all the digits.
constexpr double kLargeShape = 20;

bool IsNearPeak(double a, double x) { return x > a / 2 && x / 2 < a; }

// r - 1 - log(r) for r = x / a, without its cancellation near 1.
double Deviance(double a, double x) {
  const double excess = (x - a) / a;
  if (!IsNearPeak(a, x)) return excess - std::log(x / a);
  const double s = excess / (2 + excess);  // log(r) is 2 atanh(s).
  double series = 0;
  for (int k = 37; k > 1; k -= 2) series = (series + 1.0 / k) * s * s;
  return s * (excess - 2 * series);
}

// x^a exp(-x) / gamma(a + 1), whose factors may each overflow.
double PoissonTerm(double a, double x) {
  if (a < kLargeShape) {
    const double root = std::exp(-x / 2);
    const double factorial = a < 1 ? std::tgamma(a + 1) : a * std::tgamma(a);
    return root == 0 ? 0 : std::pow(x, a) * root / factorial * root;
  }
  double stirling = 0;
  double power = 1 / a;
  for (int k = 2; k <= 2 * kBernoulliCount; k += 2) {
    stirling += kBernoulli[k / 2 - 1] / (k * (k - 1)) * power;
    power /= a * a;
  }
  return std::exp(-a * Deviance(a, x) - stirling) / std::sqrt(2 * std::numbers::pi) / std::sqrt(a);
}

// Taylor's coefficients of eta / m, where eta^2 / 2 = m - log(1 + m). Those of m itself follow from
// its differential equation, m m' = eta (1 + m).
constexpr int kTemmeTerms = 30;
// clang-format off
constexpr double kTemme[] = {
    1.0, -0.3333333333333333, 0.08333333333333333,
    -0.014814814814814814, 0.0011574074074074065, 0.00035273368606701964,
    -0.0001787551440329219, 3.9192631785224404e-05, -2.1854485106799983e-06,
    -1.8540622107151587e-06, 8.296711340953083e-07, -1.7665952736826076e-07,
    6.7078535434015e-09, 1.0261809784240307e-08, -4.382036018453352e-09,
    9.147699582236788e-10, -2.551419399494625e-11, -5.830772132550423e-11,
    2.4361948020667405e-11, -5.027669280114171e-12, 1.1004392031956012e-13,
    3.3717632624009867e-13, -1.3923887224181618e-13, 2.8534893807047426e-14,
    -5.139111834242519e-16, -1.9752288294349446e-15, 8.099521156704557e-16,
    -1.6522531216398145e-16, 2.5305430097478567e-18, 1.1686939738559576e-17,
    -4.770037049820483e-18,
};
// clang-format on

// Temme's uniform expansion: a normal tail, and a power series for the difference. Near the peak
// the other methods would take about sqrt(a) steps.
double GammaNearPeak(double a, double x, bool upper) {
  const double eta = std::copysign(std::sqrt(2 * Deviance(a, x)), x - a);
  double terms[kTemmeTerms + 2] = {0};
  double series = 0;
  for (int k = kTemmeTerms; k > 0; --k) {
    terms[k - 1] = kTemme[k] + (k + 1) * terms[k + 1] / a;
    series = series * eta + terms[k - 1];
  }
  const double side = upper ? 1 : -1;
  return std::erfc(side * eta * std::sqrt(a / 2)) / 2 + side * PoissonTerm(a, x) * series;
}

double LowerBySeries(double a, double x) {
  double term = 1;
  double sum = 1;
  for (int k = 1; term > kLastPlace * sum; ++k) {
    term *= x / (a + k);
    sum += term;
  }
  return std::fmin(PoissonTerm(a, x) * sum, 1.0);
}

// Legendre's continued fraction.
double UpperByFraction(double a, double x) {
  double rest = 0;
  for (int k = 40 + static_cast<int>(100 / x); k > 0; --k) {
    rest = k * ((a - k) / (x - a + (2 * k + 1) + rest));
  }
  return PoissonTerm(a, x) * (a / (x - a + 1 + rest));
}

// For a small shape the lower function is so near 1 that its complement has no digits.
double UpperOfSmallShape(double a, double x) {
  const double rounded = (1 + a) - 1;
  const double slope =
      rounded == 0 ? -std::numbers::egamma : LogGamma<double>(1 + rounded) / rounded;
  const double exponent = a * (std::log(x) - slope);  // Of x^a / gamma(a + 1).
  double term = 1;
  double sum = 0;
  for (int k = 1; std::fabs(term) > kLastPlace; ++k) {
    term *= -x / k;
    sum += term / (a + k);
  }
  return -std::expm1(exponent) - std::exp(exponent) * a * sum;
}

double IncompleteGamma(double a, double x, bool upper) {
  if (!(a >= 0 && x >= 0) || (a == x && (a == 0 || std::isinf(a)))) return NAN;
  if (x == 0 || std::isinf(a)) return upper ? 1 : 0;
  if (a == 0 || std::isinf(x)) return upper ? 0 : 1;
  if (a >= kLargeShape && IsNearPeak(a, x)) return GammaNearPeak(a, x, upper);
  if (x > std::fmax(a, 1.0)) return upper ? UpperByFraction(a, x) : 1 - UpperByFraction(a, x);
  if (!upper) return LowerBySeries(a, x);
  return a < 1 ? UpperOfSmallShape(a, x) : 1 - LowerBySeries(a, x);
}

}  // namespace

double Zeta(double s, double q) {
  if (s <= 1) return s == 1 ? INFINITY : NAN;
  if (q <= 0 && q == std::floor(q)) return INFINITY;
  if (std::isnan(s) || std::isnan(q) || (q < 0 && s != std::floor(s))) return NAN;
  if (q > 0) return ZetaOfPositive(s, q);
  // The terms with negative bases are the difference of two sums with positive ones.
  const double sign = std::pow(-1.0, s);
  const double above = q - std::floor(q);
  const double below = std::ceil(q) - q;
  const bool cancels = sign < 0 && above == below;  // Even if both overflow.
  const double both = cancels ? 0 : ZetaOfPositive(s, above) + sign * ZetaOfPositive(s, below);
  return both - sign * ZetaOfPositive(s, 1 - q);
}

double LowerGamma(double a, double x) { return IncompleteGamma(a, x, /*upper=*/false); }
double UpperGamma(double a, double x) { return IncompleteGamma(a, x, /*upper=*/true); }

}  // namespace keyrail::special
