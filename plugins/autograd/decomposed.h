// Operators with the attribute `recorded_in_parts`, such as einsum. Unless the device has a kernel
// for the whole call, autograd records the calls of the decomposition. The backward pass then
// repeats nothing, and only what those calls need is saved.
#pragma once

#include "keyrail/sdk/call.h"

namespace keyrail::autograd {

// The attribute also promises that the arguments decide any random numbers.
bool IsRecordedInParts(const KrOp* op);

// From the key's handler. False, with nothing done, if the call has to stay whole.
bool RecordParts(const KrCall& call, const KrValue* args, KrValue* results);

}  // namespace keyrail::autograd
