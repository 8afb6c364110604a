// Operators whose composite uses a tensor that is not among its arguments, such as a weight.
//
// An operator with a shape rule is one step to autograd, and its composite runs below every key. So
// an operator that may capture brings a key of its own, which the composite leaves on.
#pragma once

#include "keyrail/sdk/call.h"

namespace keyrail::autograd {

bool MayCapture(const KrOp* op);
// Has the node of the call under way save the other tensors that its composite uses.
void NoteDecomposedNode(KrObject* node);

// The key's handler. If the composite uses a tensor that requires a gradient, the results come from
// running it as ordinary recorded calls. Where that cannot be, a gradient for that tensor is
// refused.
void WatchCaptures(KrCall& call, const KrValue* args, KrValue* results);

}  // namespace keyrail::autograd
