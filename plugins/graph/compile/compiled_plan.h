// A graph's plan for one set of sizes, with the parts that its devices took.
#pragma once

#include <deque>
#include <memory>
#include <memory_resource>

#include "plugins/graph/compile/expansion.h"
#include "plugins/graph/compile/kept.h"
#include "plugins/graph/ir/expression.h"
#include "plugins/graph/run/plan.h"

namespace keyrail::graph {

struct CompiledPlan {
  Expansion expansion;  // If it has a graph, the parts and the schedule are for that one.
  std::pmr::monotonic_buffer_resource arena;  // For the layouts in the parts.
  std::deque<Part> parts;
  std::vector<KeptValue> kept;
  Schedule schedule;
};

// Null if no device takes anything, and no node is expanded. `bindings` has passed the guards.
std::shared_ptr<CompiledPlan> Compile(const Graph& graph, const Schedule& plain,
                                      Bindings& bindings);

}  // namespace keyrail::graph
