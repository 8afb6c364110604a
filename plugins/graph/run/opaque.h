// Graphs whose function steered gradients, as `detach` does. Their nodes do not show how.
#pragma once

#include "plugins/graph/ir/graph.h"

namespace keyrail::graph {

// Like `Execute`, but autograd records no node, and refuses a gradient that has to pass through.
Value ExecuteOpaque(const Graph& graph, std::span<const KrValue> inputs);

}  // namespace keyrail::graph
