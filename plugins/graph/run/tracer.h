// How a run reaches a trace that is recording it. Whoever records graphs sets both, once.
#pragma once

#include <span>

#include "plugins/graph/ir/graph.h"

namespace keyrail::graph {

struct Tracer {
  // The graph is about to run under some mode, so a trace has to assume all that it does.
  void (*before_run)(const Graph& graph, std::span<const KrValue> inputs);
  // The run will use the nodes of a rewritten graph, and not those of its original.
  void (*before_rewritten_nodes)(const Graph& graph);
};

inline Tracer tracer = {[](const Graph&, std::span<const KrValue>) {}, [](const Graph&) {}};

}  // namespace keyrail::graph
