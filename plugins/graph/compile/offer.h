// Shows a graph to the compilers of its devices, and checks what they take.
#pragma once

#include <deque>
#include <vector>

#include "plugins/graph/compile/concrete_graph.h"
#include "plugins/graph/compile/kept.h"
#include "plugins/graph/compile/part.h"

namespace keyrail::graph {

struct Taken {
  std::deque<Part> parts;  // In the order in which they were taken. No result has a donor yet.
  std::vector<KeptValue> kept;
};

Taken OfferToDevices(ConcreteGraph& concrete);

}  // namespace keyrail::graph
