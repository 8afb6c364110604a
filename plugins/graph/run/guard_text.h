// The words of each guard, which serve both in the list of guards and in the error when one fails.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "plugins/graph/ir/graph.h"

namespace keyrail::graph {

// One line for each assumption.
std::vector<std::string> DescribeGuards(const Graph& graph);

std::string DTypeGuard(const Source& source, const ValueInfo& info);
std::string DeviceGuard(const Source& source, const ValueInfo& info);
std::string TupleText(const Graph& graph, std::span<const KrSize> sizes);
bool HasExpressions(std::span<const KrSize> sizes);
std::string ShapeGuard(const Graph& graph, const Source& source, const ValueInfo& info);
std::string AxisGuard(const Graph& graph, const Source& source, const ValueInfo& info, int axis);
std::string StridesGuard(const Graph& graph, const Source& source, const ValueInfo& info);
std::string OffsetGuard(const Graph& graph, const Source& source, const ValueInfo& info);
std::string StorageGuard(const Graph& graph, const Source& source);
std::string ConditionGuard(const Graph& graph, ExpressionId condition);
std::string IntegerGuard(const Graph& graph, const KrValue& input);
std::string ReadOnlyGuard(const Source& source);
std::string SharingGuard(const Graph& graph, const Sharing& sharing);
std::string AutocastGuard(const Graph& graph);
std::string IdentityGuard(const Graph& graph, const Source& source);
std::string DistinctGuard(const Source& source);
std::string DefaultDeviceGuard(const Graph& graph);
std::string PlacementText(const Graph& graph, int32_t index, Placement placement);

}  // namespace keyrail::graph
