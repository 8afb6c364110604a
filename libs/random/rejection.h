// Distributions whose elements each have parameters of their own, and take as many random bits as
// they need. docs/random.md defines them. Generated kernels use this file too, so it keeps to the
// kernel language (docs/reference/kernel-language.md).
#pragma once

#include <cmath>
#include <numbers>

#include "libs/random/transforms.h"

namespace keyrail::random {

// The blocks that belong to one element of a draw. At first, `position` is the element's own.
struct ElementBlocks {
  PhiloxState state;
  uint64_t position;
};

struct FractionPair {
  double u;
  double v;
};

inline FractionPair NextFractions(ElementBlocks* blocks) {
  const PhiloxBlock block = Philox(blocks->state, blocks->position);
  blocks->position += kRetryStep;
  const FractionPair pair = {UnitFraction<double>(block, 0, kFloatDigits<double>),
                             UnitFraction<double>(block, 1, kFloatDigits<double>)};
  return pair;
}

// Marsaglia and Tsang's method, which needs a concentration of at least 1.
inline double GammaVariate(ElementBlocks blocks, double concentration) {
  const bool is_raised = concentration < 1;
  const double d = concentration + (is_raised ? 1 : 0) - 1.0 / 3;
  while (true) {
    const FractionPair polar = NextFractions(&blocks);
    const FractionPair test = NextFractions(&blocks);
    double normal[2];
    NormalPair<double>(polar.u, polar.v, normal);
    const double step = normal[0] / (3 * std::sqrt(d));
    if (step <= -1) continue;
    const double growth = step * (3 + step * (3 + step));  // (1 + step)³ - 1.
    if (std::log(1 - test.u) < normal[0] * normal[0] / 2 + d * (3 * std::log1p(step) - growth)) {
      const double drawn = d * (1 + step) * (1 + step) * (1 + step);
      return is_raised ? drawn * std::pow(test.v, 1 / concentration) : drawn;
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

// A binomial distribution, or else Poisson's, which has only a mean.
struct CountLaw {
  bool is_binomial;
  double mean;
  double trials;
  double p;
};

// Up to a constant. A binomial's successes and failures are independent Poisson counts.
inline double LogMassOfCount(CountLaw law, double k) {
  const double successes = LogPoissonMass(k, law.mean);
  if (!law.is_binomial) return successes;
  return successes + LogPoissonMass(law.trials - k, law.trials - law.mean);
}

// Below this mean, counting up from 0 is quick, and Hörmann's hats do not fit.
inline constexpr double kLeastMeanForRejection = 10;

// The first count whose cumulative probability exceeds `u`. `mass` is the probability of 0.
inline double CountUpTo(CountLaw law, double u, double mass) {
  double k = 0;
  while (u >= mass) {
    u -= mass;
    mass *= law.is_binomial ? (law.trials - k) / (k + 1) * law.p / (1 - law.p) : law.mean / (k + 1);
    if (mass < 1e-20) break;  // What is left of `u` is rounding error.
    ++k;
  }
  return k;
}

// The constants of Hörmann's transformed rejection. Masses count from `log_peak`.
struct RejectionHat {
  double a, b, centre, height, squeeze, largest, log_peak;
};

inline double CountUnderHat(CountLaw law, RejectionHat hat, ElementBlocks blocks) {
  while (true) {
    const FractionPair pair = NextFractions(&blocks);
    const double margin = 0.5 - std::fabs(pair.u - 0.5);
    const double k = std::floor((2 * hat.a / margin + hat.b) * (pair.u - 0.5) + hat.centre);
    if (k < 0 || k > hat.largest) continue;
    if (margin >= 0.07 && pair.v <= hat.squeeze) return k;
    const double height = pair.v * hat.height / (hat.a / (margin * margin) + hat.b);
    if (std::log(height) < LogMassOfCount(law, k) - hat.log_peak) return k;
  }
}

// No rate may exceed this, so that every count fits in an int64.
inline constexpr double kLargestRate = 0x1p62;

inline double PoissonVariate(ElementBlocks blocks, double rate) {
  const CountLaw law = {false, rate, 0, 0};
  if (rate < kLeastMeanForRejection) {
    return CountUpTo(law, NextFractions(&blocks).u, std::exp(-rate));
  }
  RejectionHat hat;
  hat.b = 0.931 + 2.53 * std::sqrt(rate);
  hat.a = 0.02483 * hat.b - 0.059;
  hat.centre = rate + 0.43;
  hat.height = 1.1239 + 1.1328 / (hat.b - 3.4);
  hat.squeeze = 0.9277 - 3.6224 / (hat.b - 2);
  hat.largest = 1.5 * kLargestRate;
  hat.log_peak = 0;
  return CountUnderHat(law, hat, blocks);
}

// For a `p` of at most a half.
inline double RareSuccesses(ElementBlocks blocks, double trials, double p) {
  const CountLaw law = {true, trials * p, trials, p};
  if (law.mean < kLeastMeanForRejection) {
    return CountUpTo(law, NextFractions(&blocks).u, std::exp(trials * std::log1p(-p)));
  }
  const double deviation = std::sqrt(law.mean * (1 - p));
  RejectionHat hat;
  hat.b = 1.15 + 2.53 * deviation;
  hat.a = 0.0248 * hat.b + 0.01 * p - 0.0873;
  hat.centre = law.mean + 0.5;
  hat.height = (2.83 + 5.1 / hat.b) * deviation;
  hat.squeeze = 0.92 - 4.2 / hat.b;
  hat.largest = trials;
  hat.log_peak = LogMassOfCount(law, std::floor((trials + 1) * p));
  return CountUnderHat(law, hat, blocks);
}

inline double BinomialVariate(ElementBlocks blocks, double trials, double p) {
  const double rarer = RareSuccesses(blocks, trials, std::fmin(p, 1 - p));
  return p > 0.5 ? trials - rarer : rarer;
}

}  // namespace keyrail::random
