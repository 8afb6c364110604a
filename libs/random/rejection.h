// Distributions whose elements each have parameters of their own, and take as many random bits as
// they need. docs/random.md defines them.
#pragma once

#include <cmath>
#include <numbers>

#include "libs/random/distributions.h"

namespace keyrail::random {

// The fractions that belong to one element of a draw.
class Fractions {
 public:
  struct Pair {
    double u, v;
  };

  Fractions(State state, uint64_t element) : state_(state), position_(element) {}

  Pair Next() {
    const Block block = Philox(state_, position_);
    position_ += Integers::kRetryStep;
    return {Unit<double>(block, 0), Unit<double>(block, 1)};
  }

 private:
  State state_;
  uint64_t position_;
};

// Marsaglia and Tsang's method, which needs a concentration of at least 1.
inline double Gamma(Fractions fractions, double concentration) {
  const bool is_raised = concentration < 1;
  const double d = concentration + (is_raised ? 1 : 0) - 1.0 / 3;
  while (true) {
    const auto [radial, angular] = fractions.Next();
    const auto [chance, shrink] = fractions.Next();
    double normal[2];
    NormalPair(radial, angular, normal);
    const double step = normal[0] / (3 * std::sqrt(d));
    if (step <= -1) continue;
    const double growth = step * (3 + step * (3 + step));  // (1 + step)³ - 1.
    if (std::log(1 - chance) < normal[0] * normal[0] / 2 + d * (3 * std::log1p(step) - growth)) {
      const double drawn = d * (1 + step) * (1 + step) * (1 + step);
      return is_raised ? drawn * std::pow(shrink, 1 / concentration) : drawn;
    }
  }
}

// The logarithm of Poisson's probability of `k`. Stirling's series keeps large terms from
// cancelling.
inline double LogPoissonMass(double k, double rate) {
  if (k < 20) {
    double factorial = 1;
    for (int i = 2; i <= k; ++i) factorial *= i;
    return k * std::log(rate) - rate - std::log(factorial);
  }
  const double series = (1.0 / 12 - (1.0 / 360 - 1 / (1260 * k * k)) / (k * k)) / k;
  return (k - rate) - k * std::log1p((k - rate) / rate) - std::log(2 * std::numbers::pi * k) / 2 -
         series;
}

// Below this mean, counting up from 0 is quick, and Hörmann's hats do not fit.
inline constexpr double kLeastMeanForRejection = 10;

// The first count whose cumulative probability exceeds `u`. `ratio(k)` leads from k's to the next.
template <typename Ratio>
double CountUp(double u, double mass, const Ratio& ratio) {
  double k = 0;
  while (u >= mass) {
    u -= mass;
    mass *= ratio(k);
    if (mass < 1e-20) break;  // What is left of `u` is rounding error.
    ++k;
  }
  return k;
}

// The constants of Hörmann's transformed rejection.
struct Hat {
  double a, b, centre, height, squeeze, largest;
};

template <typename LogMass>
double DrawUnder(const Hat& hat, Fractions fractions, const LogMass& log_mass) {
  while (true) {
    const auto [u, v] = fractions.Next();
    const double margin = 0.5 - std::abs(u - 0.5);
    const double k = std::floor((2 * hat.a / margin + hat.b) * (u - 0.5) + hat.centre);
    if (k < 0 || k > hat.largest) continue;
    if (margin >= 0.07 && v <= hat.squeeze) return k;
    if (std::log(v * hat.height / (hat.a / (margin * margin) + hat.b)) < log_mass(k)) return k;
  }
}

// No rate may exceed this, so that every count fits in an int64.
inline constexpr double kLargestRate = 0x1p62;

inline double Poisson(Fractions fractions, double rate) {
  if (rate < kLeastMeanForRejection) {
    return CountUp(fractions.Next().u, std::exp(-rate), [&](double k) { return rate / (k + 1); });
  }
  const double b = 0.931 + 2.53 * std::sqrt(rate);
  const Hat hat = {.a = 0.02483 * b - 0.059,
                   .b = b,
                   .centre = rate + 0.43,
                   .height = 1.1239 + 1.1328 / (b - 3.4),
                   .squeeze = 0.9277 - 3.6224 / (b - 2),
                   .largest = 1.5 * kLargestRate};
  return DrawUnder(hat, fractions, [&](double k) { return LogPoissonMass(k, rate); });
}

// For a `p` of at most a half.
inline double Binomial(Fractions fractions, double trials, double p) {
  const double mean = trials * p;
  if (mean < kLeastMeanForRejection) {
    return CountUp(fractions.Next().u, std::exp(trials * std::log1p(-p)),
                   [&](double k) { return (trials - k) / (k + 1) * p / (1 - p); });
  }
  const double deviation = std::sqrt(mean * (1 - p));
  const double b = 1.15 + 2.53 * deviation;
  const Hat hat = {.a = 0.0248 * b + 0.01 * p - 0.0873,
                   .b = b,
                   .centre = mean + 0.5,
                   .height = (2.83 + 5.1 / b) * deviation,
                   .squeeze = 0.92 - 4.2 / b,
                   .largest = trials};
  // Up to a factor, successes and failures are independent Poisson counts.
  const auto log_mass = [&](double k) {
    return LogPoissonMass(k, mean) + LogPoissonMass(trials - k, trials - mean);
  };
  const double mode = std::floor((trials + 1) * p);
  return DrawUnder(hat, fractions, [&](double k) { return log_mass(k) - log_mass(mode); });
}

}  // namespace keyrail::random
