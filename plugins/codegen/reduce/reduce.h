// The reductions, the scans, softmax and the norms.
#pragma once

#include "plugins/codegen/runtime/launch.h"
#include "plugins/codegen/runtime/operators.h"

namespace keyrail::codegen {

// The `work` of a Launch over those elements. Common dtypes get kernels of their own sooner.
int64_t WorkOfFold(const KrTensor* operand);

void AddRowOperators(const Operators& operators);
void AddBatchNorm(const Operators& operators);
void AddScans(const Operators& operators);

}  // namespace keyrail::codegen
