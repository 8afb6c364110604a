// Lets fusion learn from the pointwise kernels themselves which loops they would run, and how.
#pragma once

#include <span>
#include <vector>

#include "keyrail/sdk/plugin.h"
#include "plugins/cpu/pointwise/map.h"

namespace keyrail::cpu {

// A kernel that finds one of these in `KrCall.data` fills it in, and computes nothing. Only an
// integer `pow` still reads data then.
struct Recipe {
  MapLoop loop = nullptr;  // Null for a copy, which converts.
  int cost = 1;
  std::vector<Operand> operands;  // The result, then the inputs.
};

struct PointwiseKernel {
  const pointwise::Row& row;
  KrKernel kernel;
};

std::span<const PointwiseKernel> PointwiseKernels();

// In special.cc. Those kernels give no recipes.
void RegisterSpecial(const Registrar& registrar);

}  // namespace keyrail::cpu
