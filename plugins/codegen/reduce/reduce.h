// The reductions, the scans, softmax and the norms.
#pragma once

#include "plugins/codegen/runtime/launch.h"
#include "plugins/codegen/runtime/operators.h"

namespace keyrail::codegen {

// Writes the running sum of each line of `in` along its middle axis, were its shape
// `(slabs, length, inner)`. Both tensors are contiguous, and have that many elements. Terms are
// read in the type in which `out`'s dtype computes, so a bool counts as 0 or 1.
void RunningSum(const Queue& queue, const KrTensor* out, const KrTensor* in, int64_t length,
                int64_t inner = 1);

// The `work` of a Launch over those elements. Common dtypes get kernels of their own sooner.
int64_t WorkOfFold(const KrTensor* operand);

void AddRowOperators(const Operators& operators);
void AddBatchNorm(const Operators& operators);
void AddScans(const Operators& operators);

}  // namespace keyrail::codegen
