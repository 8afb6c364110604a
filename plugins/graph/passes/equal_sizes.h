// Which of a graph's expressions its guards make equal.
#pragma once

#include <vector>

#include "plugins/graph/ir/graph.h"

namespace keyrail::graph {

// For each expression, one size that stands for all that are known to equal it from the start of a
// run: a number if there is one. Each input has variables of its own, which only guards relate.
std::vector<KrSize> FindEqualSizes(const Graph& graph);

}  // namespace keyrail::graph
