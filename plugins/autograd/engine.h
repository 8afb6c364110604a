// The backward pass.
#pragma once

#include "plugins/autograd/node.h"

namespace keyrail::autograd {

struct Pass {
  std::vector<std::pair<Edge, Tensor>> seeds;
  // With none, every node runs, and leaves add to their `grad`. Otherwise only the nodes on the way
  // to these do.
  std::vector<Edge> targets;
  bool keeps_saved = false;
  bool records = false;
};

// Returns the gradient of each target, or null if none reaches it. It runs on the calling thread,
// under its modes, with no recursion.
std::vector<Tensor> RunBackward(Pass pass);

// For each output, whether anything that it depends on requires a gradient, other than leaves among
// `inputs`. With `stops_at_inputs`, those all count as leaves.
std::vector<bool> DependOnOthers(std::span<const Edge> outputs, std::span<const Edge> inputs,
                                 bool stops_at_inputs = false);
// For each output, whether one of the inputs lies further back in its history.
std::vector<bool> ComputedFrom(std::span<const Edge> outputs, std::span<const Edge> inputs);

}  // namespace keyrail::autograd
