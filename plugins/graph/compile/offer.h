// Shows a graph to the compilers of its devices, and checks what they take.
#pragma once

#include <deque>

#include "plugins/graph/compile/concrete_graph.h"
#include "plugins/graph/compile/part.h"

namespace keyrail::graph {

// In the order in which they were taken. No result has a donor yet.
std::deque<Part> OfferToDevices(ConcreteGraph& concrete);

}  // namespace keyrail::graph
