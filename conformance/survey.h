// What there is to check. A worker finds out, so that the parent never loads a plugin or a driver.
#pragma once

#include <string>
#include <vector>

#include "conformance/options.h"

namespace keyrail::conformance {

struct Target {
  std::string label;
  std::string type;
  std::string unusable;  // Why it cannot run here, if it cannot.
  // Each comes after those whose kernels it is likely to use.
  std::vector<std::string> operators;
  std::string why_no_graphs;  // Why no graph can be checked on it, if none can.
};

struct Survey {
  std::vector<std::string> plugins;  // The files that loaded, in order.
  std::vector<Target> targets;
};

// Warns of refused plugins. Throws std::runtime_error if one was asked for by name.
Survey TakeSurvey(const Options& options);

}  // namespace keyrail::conformance
