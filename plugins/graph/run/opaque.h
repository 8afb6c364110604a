// Protects opaque graphs from differentiation. Their functions steered gradients, as `detach` does,
// and their nodes do not show how. So autograd records no node, whatever might have had a history
// in eager still requires a gradient, and a gradient that has to pass through is an error.
#pragma once

#include "plugins/graph/ir/graph.h"

namespace keyrail::graph {

// Like `Execute`, with that protection.
Value ExecuteOpaque(const Graph& graph, std::span<const KrValue> inputs);

// Whether a run on these inputs has to be hidden from autograd.
bool RefusesGradients(const Graph& graph, std::span<const KrValue> inputs);

// The tensors around a run that was hidden from autograd. Only Python has the last two kinds.
struct HiddenRun {
  std::span<const KrValue> inputs;
  std::span<const KrValue> results;          // Only tensors.
  const std::vector<bool>& had_history;      // For each result, in the trace.
  std::span<const KrValue> wrappers = {};    // Sources that require a gradient, beside the graph's.
  std::span<const KrValue> new_leaves = {};  // Results that the function made require one.
};

// Gives histories that refuse gradients to what the run made and wrote.
void RefuseGradients(const Graph& graph, const HiddenRun& run);

}  // namespace keyrail::graph
