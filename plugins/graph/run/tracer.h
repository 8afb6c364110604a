// What a run asks of the tracer. Whoever records graphs sets all of it, once.
#pragma once

#include <span>

#include "plugins/graph/ir/graph.h"

namespace keyrail::graph {

struct Tracer {
  // The graph is about to run under some mode, so a trace has to assume all that it does.
  void (*before_run)(const Graph& graph, std::span<const KrValue> inputs);
  // The run will use the nodes of a rewritten graph, and not those of its original.
  void (*before_rewritten_nodes)(const Graph& graph);
  // The graph of one call's decomposition, with an input for each tensor. Null if there is none.
  Object (*trace_decomposition)(const KrOp* op, std::span<const KrValue> args);
};

inline Tracer tracer = {[](const Graph&, std::span<const KrValue>) {}, [](const Graph&) {},
                        [](const KrOp*, std::span<const KrValue>) { return Object(); }};

}  // namespace keyrail::graph
