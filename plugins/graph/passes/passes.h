// Passes. Each gives a new graph that takes the same inputs and has the same outputs, and shares
// the captured tensors that it does not replace. Each leaves CustomCalls alone, and lists the calls
// that it has changed in the graph's `rewrite`.
#pragma once

#include "plugins/graph/ir/graph.h"

namespace keyrail::graph {

// Keeps what the outputs need, what changes a source, and what may raise, and the nodes in
// `pinned`.
Object RemoveDeadNodes(const Graph& graph, std::span<const int32_t> pinned = {});

// Computes once what is computed twice from the same values, where no one can tell.
Object MergeRepeatedNodes(const Graph& graph);

// Computes now what depends only on literals and factories, and with `freeze` on the captured
// tensors that the graph does not change.
Object FoldConstants(const Graph& graph, bool freeze);

// Puts one operator in place of each linear layer, attention, softmax, norm and GELU that is
// spelled out. Rounding may change. Null if there is none. The graph has no dead nodes.
Object RecognizeLayers(const Graph& graph);

// Puts every tensor on one device. Captured tensors that are elsewhere are copied there, and a
// gradient that reaches a copy goes on to the tensor that was copied.
Object Relocate(const Graph& graph, const KrDevice* device);

}  // namespace keyrail::graph
