// The Bessel functions, and Airy's function, which is one of them at order 1/3.
#include <cmath>
#include <numbers>

#include "libs/special/special.h"

namespace keyrail::special {
namespace {

constexpr double kNegligibleTerm = 0x1p-56;
// From here up, the asymptotic series of I has all the digits before it starts to diverge.
constexpr double kAsymptoticI = 20;
// Up to here, the power series of K and of Ai lose at most a digit to cancellation.
constexpr double kBesselSeriesEnd = 1.5;

// The series of I if `side` is 1, and of J if it is -1.
double SeriesOfI(int order, double x, double side) {
  double term = order == 0 ? 1 : x / 2;
  double sum = term;
  for (int k = 1; std::fabs(term) > kNegligibleTerm * std::fabs(sum); ++k) {
    term = side * term * (x / 2) * (x / 2) / (k * (k + order));
    sum += term;
  }
  return sum;
}

// The series of K if `side` is 1, and of -Y pi / 2 if it is -1. The second order follows from the
// Wronskian, I0 K1 + I1 K0 = 1 / x.
double SeriesOfK(int order, double x, double side) {
  if (!(x > 0)) return x == 0 ? INFINITY : NAN;
  double weight = std::numbers::ln2 - std::numbers::egamma - std::log(x);
  double term = 1;
  double k0 = weight;
  for (int k = 1; std::fabs(term) > kNegligibleTerm; ++k) {
    term *= side * x * x / (4 * k * k);
    weight += 1.0 / k;
    k0 += term * weight;
  }
  return order == 0 ? k0 : (1 / x - side * SeriesOfI(1, x, side) * k0) / SeriesOfI(0, x, side);
}

double MillerCoefficient(double order, double k) { return (k - 0.5) * (k - 0.5) - order * order; }

// K(z) over its limiting form, sqrt(pi / 2z) exp(-z). This is Miller's backward recurrence for the
// confluent hypergeometric functions U(order + 1/2 + k, 2 order + 1, 2z), with the sum that
// normalizes them. Its terms fall as exp(-sqrt(8kz)), which gives the depth.
double CorrectionOfK(double order, double z) {
  double ratio = 0;
  double sum = 1;
  for (int k = 12 + static_cast<int>(200 / z); k > 0; --k) {
    ratio = 0.5 / (z + k - MillerCoefficient(order, k + 1) / 2 * ratio);
    sum = 1 + MillerCoefficient(order, k) / k * ratio * sum;
  }
  return 1 / sum;
}

struct Phasor {
  double real;
  double imag;
};

Phasor PhasorOver(double real, double imag, Phasor divisor) {
  const double norm = divisor.real * divisor.real + divisor.imag * divisor.imag;
  const Phasor quotient = {(real * divisor.real + imag * divisor.imag) / norm,
                           (imag * divisor.real - real * divisor.imag) / norm};
  return quotient;
}

// That correction at z = -ix, times exp(i (x - pi / 4)). Apart from its amplitude and whole quarter
// turns, this is Hankel's function, J + iY.
Phasor HankelWave(double order, double x) {
  Phasor ratio = {0, 0};
  Phasor sum = {1, 0};
  for (int k = 12 + static_cast<int>(400 / x); k > 0; --k) {
    const double later = MillerCoefficient(order, k + 1) / 2;
    const Phasor divisor = {k - later * ratio.real, -x - later * ratio.imag};
    ratio = PhasorOver(0.5, 0, divisor);
    const double weight = MillerCoefficient(order, k) / k;
    const Phasor next = {1 + weight * (ratio.real * sum.real - ratio.imag * sum.imag),
                         weight * (ratio.real * sum.imag + ratio.imag * sum.real)};
    sum = next;
  }
  const double cosine = std::cos(x) / std::numbers::sqrt2;
  const double sine = std::sin(x) / std::numbers::sqrt2;
  return PhasorOver(cosine + sine, sine - cosine, sum);
}

// Y, or else J, for an x beyond the series.
double OscillatingBessel(int order, double x, bool is_y) {
  if (std::isinf(x)) return 0;
  const Phasor wave = HankelWave(order, x);
  const double part = order == 0 ? (is_y ? wave.imag : wave.real) : (is_y ? -wave.real : wave.imag);
  return std::numbers::sqrt2 * std::numbers::inv_sqrtpi / std::sqrt(x) * part;
}

// The two solutions of y'' = xy, weighted by the value and the slope of Ai at 0.
double SeriesOfAi(double x) {
  double even = 0.3550280538878172;      // 3^(-2/3) / gamma(2/3)
  double odd = -0.2588194037928068 * x;  // -3^(-1/3) / gamma(1/3)
  double sum = even + odd;
  for (int k = 3; std::fabs(even) + std::fabs(odd) > kNegligibleTerm / 16; k += 3) {
    even *= x * x * x / (k * (k - 1));
    odd *= x * x * x / (k * (k + 1));
    sum += even + odd;
  }
  return sum;
}

}  // namespace

double BesselJ(int order, double x) {
  if (!(std::fabs(x) > kBesselSeriesEnd)) return SeriesOfI(order, x, -1);
  return (order == 1 && x < 0 ? -1 : 1) * OscillatingBessel(order, std::fabs(x), /*is_y=*/false);
}

double BesselY(int order, double x) {
  if (x > kBesselSeriesEnd) return OscillatingBessel(order, x, /*is_y=*/true);
  return -2 / std::numbers::pi * SeriesOfK(order, x, -1);
}

double ScaledBesselI(int order, double x) {
  const double size = std::fabs(x);
  if (!(size > kAsymptoticI)) return SeriesOfI(order, x, 1) * std::exp(-size);
  double term = 1;
  double sum = 1;
  for (int k = 1; std::fabs(term) > kNegligibleTerm; ++k) {
    term *= ((2 * k - 1) * (2 * k - 1) - 4 * order) / (8 * k * size);
    sum += term;
  }
  const double scaled = sum / std::sqrt(2 * std::numbers::pi) / std::sqrt(size);
  return order == 0 ? scaled : std::copysign(scaled, x);
}

double BesselI(int order, double x) {
  if (!(std::fabs(x) > kAsymptoticI)) return SeriesOfI(order, x, 1);
  if (std::isinf(x)) return order == 0 ? INFINITY : x;
  const double root = std::exp(std::fabs(x) / 2);  // Its square overflows before the result does.
  return ScaledBesselI(order, x) * root * root;
}

double ScaledBesselK(int order, double x) {
  if (!(x > kBesselSeriesEnd)) return SeriesOfK(order, x, 1) * std::exp(x);
  return std::sqrt(std::numbers::pi / 2) / std::sqrt(x) * CorrectionOfK(order, x);
}

double BesselK(int order, double x) {
  return x > kBesselSeriesEnd ? ScaledBesselK(order, x) * std::exp(-x) : SeriesOfK(order, x, 1);
}

double AiryAi(double x) {
  if (!(x < -2 * kBesselSeriesEnd || x > kBesselSeriesEnd)) return SeriesOfAi(x);
  const double root = std::sqrt(std::fabs(x));
  const double exponent = 2 * std::fabs(x) * root / 3;
  if (std::isinf(exponent)) return 0;
  const double amplitude = std::numbers::inv_sqrtpi / std::sqrt(root);
  if (x > 0) return amplitude / 2 * CorrectionOfK(1.0 / 3, exponent) * std::exp(-exponent);
  // Ai(-x) is twice the real part of w Ai(wx), where w is exp(i pi / 3).
  return amplitude * HankelWave(1.0 / 3, exponent).real;
}

}  // namespace keyrail::special
