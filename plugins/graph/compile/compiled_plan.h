// A graph's plan for one set of sizes, with the parts that its devices took and the places of its
// results.
#pragma once

#include <deque>
#include <memory>
#include <memory_resource>

#include "plugins/graph/compile/brackets.h"
#include "plugins/graph/compile/expansion.h"
#include "plugins/graph/compile/homes.h"
#include "plugins/graph/compile/kept.h"
#include "plugins/graph/ir/expression.h"
#include "plugins/graph/run/plan.h"

namespace keyrail::graph {

struct CompiledPlan {
  // Otherwise the plain schedule would do as well.
  bool Gains() const {
    return expansion.graph || !parts.empty() || !homes.empty() || !brackets.empty();
  }

  Expansion expansion;  // If it has a graph, the parts and the schedule are for that one.
  std::pmr::monotonic_buffer_resource arena;  // For the layouts in the parts.
  std::deque<Part> parts;
  std::vector<KeptValue> kept;
  Schedule schedule;
  std::vector<Home> homes;  // By value, or empty.
  std::vector<Bracket> brackets;

  // What an estimate asks.
  std::vector<double> held_bytes;    // By step: those of temporaries and results, on all devices.
  std::vector<int32_t> idle_copies;  // The steps that will find the elements in place.
};

enum class Effort : uint8_t {
  kNone,    // Only describes the plain schedule.
  kMemory,  // Finds homes for results.
  kAll,     // First offers the graph to its devices.
};

// `bindings` has passed the guards.
std::shared_ptr<CompiledPlan> Compile(const Graph& graph, const Schedule& plain, Bindings& bindings,
                                      Effort effort = Effort::kAll);

}  // namespace keyrail::graph
