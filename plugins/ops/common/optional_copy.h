// Copies that are made only of a tensor that is not row-major, which symbolic sizes may leave open.
#pragma once

#include "keyrail/sdk/call.h"

namespace keyrail::ops {

// Whether the example is not row-major, other sizes would be, and a trace is there to find out if
// that matters. If so, OptionalCopy serves all those sizes, at first with no guard.
bool MayCopyOptionally(const KrTensor* x);
Tensor OptionalCopy(KrTensor* x);

}  // namespace keyrail::ops
