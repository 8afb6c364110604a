// Checks a graph's nodes against their operators' shape rules.
#pragma once

#include "plugins/graph/ir/graph.h"

namespace keyrail::graph {

// No trace records such an operator, and through a service a file could do anything.
inline constexpr uint64_t kTagsNotInFiles = KR_OP_SERVICE | KR_OP_SHARES_DATA;

// Fails with KR_ERROR_VALUE unless each node's rule accepts its arguments and gives the results
// that the graph records. Each symbol stands for the number that `ExampleSizes` gives it. Nothing
// is computed, and no data is allocated.
void Verify(const Graph& graph);

}  // namespace keyrail::graph
