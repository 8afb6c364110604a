// Lays out a frozen graph's weights as their device reads them best, so that a run needs no packed
// copy of them. The device says how through its service `weight_strides`.
//
// The graph then holds only the new memory. So does its original, which turns each weight back
// before it uses it, and remembers the program's own tensor only for as long as that lives.
#pragma once

#include "plugins/graph/ir/graph.h"

namespace keyrail::graph {

// `frozen` has been optimized from `original`, which has no original itself. Null if no weight is
// to move.
Object LayOutWeights(const Graph& frozen, const Graph& original);

// The graph's original, on the program's own tensors in place of weights that have moved, if a mode
// has marked one of those since. Otherwise null.
Object OriginalOnMarkedWeights(const Graph& graph);

}  // namespace keyrail::graph
