// A graph as text that reads like the program.
#pragma once

#include <string>

#include "plugins/graph/ir/graph.h"

namespace keyrail::graph {

std::string NameOf(const Graph& graph, ValueId id);

// "sum(v0, axis=[1])"
std::string FormatCall(const Graph& graph, const Node& node);

// Whether the node handed values to the program, and "item(v1) == 3.0" if so.
bool ReadsValues(const Node& node);
std::string FormatRead(const Graph& graph, const Node& node);

std::string FormatGraph(const Graph& graph);

}  // namespace keyrail::graph
