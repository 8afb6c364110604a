// An operator with the attribute `recorded_in_parts`, such as einsum, is one node of a graph. Where
// no device runs it whole, a compiled plan has the calls of its decomposition instead. They are
// then worked out once, and may be fused with their neighbours.
#pragma once

#include <deque>
#include <vector>

#include "plugins/graph/compile/concrete_graph.h"
#include "plugins/graph/compile/part.h"

namespace keyrail::graph {

struct Expansion {
  Object graph;                  // Has the same sources and symbols, but suits only these sizes.
  std::vector<int32_t> origins;  // By node: the one that it came from.
};

// With no graph if there is nothing to expand. Leaves the nodes that `parts` have.
Expansion Expand(ConcreteGraph& concrete, const std::deque<Part>& parts);

}  // namespace keyrail::graph
