#pragma once

#include "keyrail/sdk/call.h"

namespace keyrail::cpu {

// How many of the operator's kernels for the CPU are this plugin's, or -1 if another has one.
int CountOwnKernels(const KrOp* op);

}  // namespace keyrail::cpu
