// What has to happen before the tensors of a graph are used, since a file may hold their bytes.
#pragma once

#include "plugins/graph/ir/graph.h"

namespace keyrail::graph {

void FindAndCheckFiles(const Graph& graph);

// Fails unless the tensors that came from a mapped file hold what was saved. Whoever reads their
// elements calls it before, and again before giving out what was computed from them.
inline void CheckMappedSources(const Graph& graph) {
  if (!graph.knows_files.load(std::memory_order_acquire) || !graph.files.empty()) [[unlikely]] {
    FindAndCheckFiles(graph);
  }
}

// A graph's tensor, or null, made fit for a program that may keep it and write to it.
KrTensor* HandOut(const Tensor& tensor);

}  // namespace keyrail::graph
