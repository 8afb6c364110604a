// Takes the gradients of one node's outputs to those of its inputs.
#pragma once

#include "plugins/autograd/node.h"
#include "plugins/autograd/picks.h"

namespace keyrail::autograd {

// `wanted` and the result have an entry for each input, and `gradients` one for each output. A null
// gradient is zero. With `records`, the result has a history. One input's gradient may go to
// `pick` instead.
Gradients Differentiate(KrObject* node, const Gradients& gradients, std::span<const bool> wanted,
                        bool records, Pick* pick = nullptr);
// An argument whose tensors the node has saved, with no history.
Value SavedArgument(const Node& node, int index);

// The service that is the attribute `derivative` of each operator that has a formula.
Value BuiltInDerivative(const KrOp* op, KrValue args, KrValue results, KrValue grads,
                        KrValue flags);

}  // namespace keyrail::autograd
