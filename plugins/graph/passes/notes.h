// The operator `proxy::note`, whose nodes let one list of nodes hold both a rewritten graph and its
// original. Such lists exist only in a trace that has not finished, and in files.
#pragma once

#include "plugins/graph/ir/graph.h"

namespace keyrail::graph {

inline constinit const Op kNote("proxy::note");

// A rewritten graph's nodes, a note, and then its original's. That is left out if it would bring
// memory that the graph itself does not hold, as it would after freezing, or would make a file
// need more operators.
Object JoinOriginal(const Graph& graph, bool is_for_file);
// Undoes that, and takes the calls to be on `device` unless it is null. Gives null for a graph with
// no such note, and fails with KR_ERROR_VALUE for a malformed one.
Object SeparateOriginal(const Graph& joined, const KrDevice* device = nullptr);

}  // namespace keyrail::graph
