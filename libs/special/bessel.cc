// The modified Bessel functions, and Airy's function, which is one of them at order 1/3.
#include <cmath>
#include <complex>
#include <numbers>

#include "libs/special/special.h"

namespace keyrail::special {
namespace {

constexpr double kNegligible = 0x1p-56;
// From here up, the asymptotic series of I has all the digits before it starts to diverge.
constexpr double kAsymptoticI = 20;
// Up to here, the power series of K and of Ai lose at most a digit to cancellation.
constexpr double kSeriesEnd = 1.5;

double SeriesOfI(int order, double x) {
  double term = order == 0 ? 1 : x / 2;
  double sum = term;
  for (int k = 1; std::fabs(term) > kNegligible * std::fabs(sum); ++k) {
    term = term * (x / 2) * (x / 2) / (k * (k + order));
    sum += term;
  }
  return sum;
}

// The second order follows from the Wronskian, I0 K1 + I1 K0 = 1 / x.
double SeriesOfK(int order, double x) {
  double weight = std::numbers::ln2 - std::numbers::egamma - std::log(x);
  double term = 1;
  double k0 = weight;
  for (int k = 1; term > kNegligible; ++k) {
    term *= x * x / (4 * k * k);
    weight += 1.0 / k;
    k0 += term * weight;
  }
  return order == 0 ? k0 : (1 / x - SeriesOfI(1, x) * k0) / SeriesOfI(0, x);
}

// K(z) over its limiting form, sqrt(pi / 2z) exp(-z). This is Miller's backward recurrence for the
// confluent hypergeometric functions U(order + 1/2 + k, 2 order + 1, 2z), with the sum that
// normalizes them. Its terms fall as exp(-sqrt(8kz)), which gives the depth.
template <typename Number>
Number CorrectionOfK(double order, Number z) {
  const auto coefficient = [&](double k) { return (k - 0.5) * (k - 0.5) - order * order; };
  Number ratio = 0;
  Number sum = 1;
  for (int k = 12 + static_cast<int>(400 / (std::abs(z) + std::real(z))); k > 0; --k) {
    ratio = 0.5 / (z + static_cast<double>(k) - coefficient(k + 1) / 2 * ratio);
    sum = 1.0 + coefficient(k) / k * ratio * sum;
  }
  return 1.0 / sum;
}

// The two solutions of y'' = xy, weighted by the value and the slope of Ai at 0.
double SeriesOfAi(double x) {
  double even = 0.3550280538878172;      // 3^(-2/3) / gamma(2/3)
  double odd = -0.2588194037928068 * x;  // -3^(-1/3) / gamma(1/3)
  double sum = even + odd;
  for (int k = 3; std::fabs(even) + std::fabs(odd) > kNegligible / 16; k += 3) {
    even *= x * x * x / (k * (k - 1));
    odd *= x * x * x / (k * (k + 1));
    sum += even + odd;
  }
  return sum;
}

}  // namespace

double ScaledBesselI(int order, double x) {
  const double size = std::fabs(x);
  if (!(size > kAsymptoticI)) return SeriesOfI(order, x) * std::exp(-size);
  double term = 1;
  double sum = 1;
  for (int k = 1; std::fabs(term) > kNegligible; ++k) {
    term *= ((2 * k - 1) * (2 * k - 1) - 4 * order) / (8 * k * size);
    sum += term;
  }
  const double scaled = sum / std::sqrt(2 * std::numbers::pi) / std::sqrt(size);
  return order == 0 ? scaled : std::copysign(scaled, x);
}

double BesselI(int order, double x) {
  if (!(std::fabs(x) > kAsymptoticI)) return SeriesOfI(order, x);
  if (std::isinf(x)) return order == 0 ? INFINITY : x;
  const double root = std::exp(std::fabs(x) / 2);  // Its square overflows before the result does.
  return ScaledBesselI(order, x) * root * root;
}

double ScaledBesselK(int order, double x) {
  if (!(x > kSeriesEnd)) return BesselK(order, x) * std::exp(x);
  return std::sqrt(std::numbers::pi / 2) / std::sqrt(x) * CorrectionOfK(order, x);
}

double BesselK(int order, double x) {
  if (!(x > 0)) return x == 0 ? INFINITY : NAN;
  return x > kSeriesEnd ? ScaledBesselK(order, x) * std::exp(-x) : SeriesOfK(order, x);
}

double AiryAi(double x) {
  if (!(x < -2 * kSeriesEnd || x > kSeriesEnd)) return SeriesOfAi(x);
  const double root = std::sqrt(std::fabs(x));
  const double exponent = 2 * std::fabs(x) * root / 3;
  if (std::isinf(exponent)) return 0;
  const double amplitude = std::numbers::inv_sqrtpi / std::sqrt(root);
  if (x > 0) return amplitude / 2 * CorrectionOfK(1.0 / 3, exponent) * std::exp(-exponent);
  // Ai(-x) is twice the real part of w Ai(wx), where w is exp(i pi / 3).
  const std::complex<double> wave =
      std::polar(amplitude, -exponent) * std::polar(1.0, std::numbers::pi / 4);
  return std::real(wave * CorrectionOfK(1.0 / 3, std::complex(0.0, exponent)));
}

}  // namespace keyrail::special
