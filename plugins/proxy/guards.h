// What a graph assumes of its inputs and its captured tensors.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "plugins/proxy/graph.h"

namespace keyrail::proxy {

// Fails with KR_ERROR_GUARD unless the graph is right for these tensors.
void CheckGuards(const Graph& graph, std::span<const KrValue> inputs);

// One line for each assumption.
std::vector<std::string> DescribeGuards(const Graph& graph);

// Fails with KR_ERROR_GUARD unless what a node just gave agrees with what the program saw.
void CheckResult(const Graph& graph, const Node& node, const KrValue& term, const KrValue& result);

}  // namespace keyrail::proxy
