#pragma once

#include "keyrail/keyrail.h"

namespace keyrail::ops {

// For generic kernels: writes a number, or a tensor from any device, that passed CheckAssignable.
void Assign(KrTensor* to, const KrValue& source);

// For rules of operators that write to a view of their own making: fails if it overlaps itself.
void CheckDistinctElements(KrTensor* view);

}  // namespace keyrail::ops
