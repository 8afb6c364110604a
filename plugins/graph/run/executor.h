// Replays a graph through the dispatcher, so that every device and every mode can take part.
#pragma once

#include <span>

#include "plugins/graph/ir/graph.h"

namespace keyrail::graph {

// Checks the guards, runs the nodes or the parts that devices make of them, and gives the list of
// outputs. Each value is released after its last use. All state belongs to the call, so several
// threads can run one graph.
Value Execute(const Graph& graph, std::span<const KrValue> inputs);

}  // namespace keyrail::graph
