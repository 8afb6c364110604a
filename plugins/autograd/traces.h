// What a trace cannot learn from operators: how its function steers gradients, and what it does
// with the `grad`, the hooks and the flags of tensors.
#pragma once

#include "plugins/autograd/node.h"

namespace keyrail::autograd {

// While the result lives, `function(state, [event, tensor or none])` is called before each event
// under this trace. The service `autograd::listen` lists the events.
Object Listen(const KrObject* trace, const KrOp* function, Object state);
void Announce(const char* event, KrTensor* x = nullptr);
// Tells the present trace, if any, that gradients will not simply follow its calls.
void NoteSteering();

// For each tensor, the flags below and above them a number that changes with its hooks.
// `targets` are the places of those that a traced pass took the gradient of.
std::vector<int64_t> StatesOf(std::span<const Tensor> tensors, std::span<const KrValue> targets);

enum StateFlag : uint8_t {
  kRequiresGrad = 1,
  kIsResult = 2,
  kRetainsGrad = 4,
  kHasGrad = 8,
  kFollowsTarget = 16,  // It is, or was computed from, a target in another place.
};

}  // namespace keyrail::autograd
