// Keeps a run of a rewritten graph true to the function that was traced. See rewrite.h.
#pragma once

#include <span>

#include "plugins/graph/ir/graph.h"

namespace keyrail::graph {

// Runs the graph's own nodes if nothing can tell them from the original's, and else the original.
Value ExecuteRewritten(const Graph& graph, std::span<const KrValue> inputs);

// These two go around a run that has to use the graph's own nodes.

// Fails if the nodes would bypass an override. A trace that records them inherits that check.
void BeginOwnNodes(const Graph& graph, std::span<const KrValue> inputs);
// If the nodes' gradient may not be the function's, makes it an error to ask for it.
void EndOwnNodes(const Graph& graph, std::span<const KrValue> inputs,
                 std::span<const KrValue> outputs);

}  // namespace keyrail::graph
