// What a graph assumes of its inputs, its captured tensors and their data.
#pragma once

#include <span>

#include "plugins/graph/ir/expression.h"
#include "plugins/graph/ir/graph.h"

namespace keyrail::graph {

// What eager would say. In fake mode a tensor shares storage with its twin.
bool SharesStorage(KrTensor* a, KrTensor* b);

// Binds the inputs' variables, and fails with KR_ERROR_GUARD unless the graph is right for them.
void CheckGuards(const Graph& graph, Bindings& bindings, std::span<const KrValue> inputs);

// The same for the results of the node with this index, if it depends on data.
void CheckResults(const Graph& graph, Bindings& bindings, int32_t index,
                  std::span<const KrValue> results);

}  // namespace keyrail::graph
