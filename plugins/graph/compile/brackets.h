// Tells devices when a plan starts and stops queueing work, so that they can hand it to their
// drivers in batches. A kind of device asks for that by defining the services `TYPE::enter_graph`
// and `TYPE::leave_graph`.
#pragma once

#include <span>
#include <vector>

#include "absl/functional/function_ref.h"
#include "plugins/graph/ir/graph.h"

namespace keyrail::graph {

struct Bracket {
  const KrDevice* device;
  const KrOp* enter;
  const KrOp* leave;
};

// There are none if the graph calls others' code, which may expect that all earlier work is queued.
std::vector<Bracket> FindBrackets(const Graph& graph);

// Each device that was entered is left, also if `run` throws. None is entered under a watcher,
// which times or checks each activity's work by itself.
void RunInside(std::span<const Bracket> brackets, absl::FunctionRef<void()> run);

}  // namespace keyrail::graph
