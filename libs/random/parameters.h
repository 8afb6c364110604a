// What the parameters of the draws in rejection.h may be, worded alike by every device's kernel.
#pragma once

#include <limits>
#include <string>

#include "keyrail/sdk/format.h"
#include "libs/random/rejection.h"

namespace keyrail::random {

// From 0 to `most`, which `range` says in words.
struct ParameterRange {
  const char* name;
  double most;
  const char* range;

  std::string Complaint(double value) const {
    return Concat("the ", name, " must be ", range, ", not ", FormatFloat(value));
  }
};

inline constexpr ParameterRange kConcentrations = {
    "concentration", std::numeric_limits<double>::max(), "finite and not negative"};
inline constexpr ParameterRange kRates = {"rate", kLargestRate, "from 0 to 2**62"};
inline constexpr ParameterRange kTrials = {"count", 0x1p53, "from 0 to 2**53"};
inline constexpr ParameterRange kProbabilities = {"probability", 1, "from 0 to 1"};

}  // namespace keyrail::random
