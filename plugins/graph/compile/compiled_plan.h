// A graph's plan for one set of sizes, with the parts that its devices took.
#pragma once

#include <deque>
#include <memory>
#include <memory_resource>

#include "plugins/graph/compile/part.h"
#include "plugins/graph/ir/expression.h"
#include "plugins/graph/run/plan.h"

namespace keyrail::graph {

struct CompiledPlan {
  std::pmr::monotonic_buffer_resource arena;  // For the layouts in the parts.
  std::deque<Part> parts;
  Schedule schedule;
};

// Null if no device takes anything. `bindings` has passed the guards.
std::shared_ptr<const CompiledPlan> Compile(const Graph& graph, const Schedule& plain,
                                            Bindings& bindings);

}  // namespace keyrail::graph
