#include "plugins/graph/run/guard_text.h"

#include <algorithm>

#include "absl/strings/str_join.h"
#include "plugins/graph/ir/expression.h"
#include "plugins/graph/ir/text.h"
#include "plugins/graph/run/autocast.h"

namespace keyrail::graph {
namespace {

std::string SizeText(const Graph& graph, KrSize size) {
  return FormatExpression(graph, TermOfSize(size), &Variable::label);
}

void DescribeSource(const Graph& graph, int32_t index, std::vector<std::string>& lines) {
  const Source& source = graph.sources[index];
  const ValueInfo& info = graph.values[source.value];
  lines.push_back(DTypeGuard(source, info));
  lines.push_back(DeviceGuard(source, info));
  lines.push_back(ShapeGuard(graph, source, info));
  for (int i = 0; i < info.layout.ndim && HasExpressions(info.shape()); ++i) {
    if (SizeText(graph, info.shape()[i]) == Concat(source.label, ".shape[", i, "]")) continue;
    lines.push_back(AxisGuard(graph, source, info, i));
  }
  if (info.layout.ndim > 0) lines.push_back(StridesGuard(graph, source, info));
  if (source.uses_offset) {
    lines.push_back(OffsetGuard(graph, source, info));
    lines.push_back(StorageGuard(graph, source));
  }
  if (source.written || source.read_only) lines.push_back(ReadOnlyGuard(source));
  if (graph.sources.size() == 1) return;
  if (source.relaid) lines.push_back(DistinctGuard(source));
  if (source.placement.leader == kNobody ? source.written : source.placement.leader != index) {
    lines.push_back(PlacementText(graph, index, source.placement));
  }
}

}  // namespace

std::string DTypeGuard(const Source& source, const ValueInfo& info) {
  return Concat(source.label, ".dtype == ", DTypeName(info.layout.dtype));
}
std::string DeviceGuard(const Source& source, const ValueInfo& info) {
  return Concat(source.label, ".device == '", info.device->label, "'");
}
std::string TupleText(const Graph& graph, std::span<const KrSize> sizes) {
  const std::string items = absl::StrJoin(
      sizes, ", ", [&](std::string* text, KrSize size) { *text += SizeText(graph, size); });
  return Concat("(", items, sizes.size() == 1 ? ",)" : ")");
}
bool HasExpressions(std::span<const KrSize> sizes) {
  return std::ranges::any_of(sizes, kr_size_is_symbolic);
}
std::string ShapeGuard(const Graph& graph, const Source& source, const ValueInfo& info) {
  if (HasExpressions(info.shape())) return Concat(source.label, ".ndim == ", info.layout.ndim);
  return Concat(source.label, ".shape == ", TupleText(graph, info.shape()));
}
std::string AxisGuard(const Graph& graph, const Source& source, const ValueInfo& info, int axis) {
  if (!HasExpressions(info.shape())) return ShapeGuard(graph, source, info);
  return Concat(source.label, ".shape[", axis, "] == ", SizeText(graph, info.shape()[axis]));
}
std::string StridesGuard(const Graph& graph, const Source& source, const ValueInfo& info) {
  return Concat(source.label, ".stride() == ", TupleText(graph, info.strides()),
                source.exact_strides ? ", even along axes of size 1" : "");
}
std::string OffsetGuard(const Graph& graph, const Source& source, const ValueInfo& info) {
  return Concat(source.label, ".storage_offset() == ", SizeText(graph, info.layout.offset));
}
std::string StorageGuard(const Graph& graph, const Source& source) {
  return Concat("the storage of ", source.label, source.resized ? " has " : " has at least ",
                SizeText(graph, source.storage_bytes), " bytes");
}
std::string ConditionGuard(const Graph& graph, ExpressionId condition) {
  return FormatExpression(graph, ExpressionTerm(condition), &Variable::label);
}
std::string IntegerGuard(const Graph& graph, const KrValue& input) {
  return FormatExpression(graph, input, &Variable::label) + " is an int of 64 bits";
}
std::string ReadOnlyGuard(const Source& source) {
  return Concat(source.read_only.value_or(false) ? "" : "not ", source.label, ".readonly");
}
std::string SharingGuard(const Graph& graph, const Sharing& sharing) {
  return Concat(sharing.shared ? "" : "not ", "shares_storage(", graph.sources[sharing.first].label,
                ", ", graph.sources[sharing.second].label, ")");
}
std::string AutocastGuard(const Graph& graph) {
  const KrDType half = graph.premises.autocast;
  return Concat("autocast is off", half != KR_DTYPE_NONE ? Concat(" or ", DTypeName(half)) : "");
}
std::string IdentityGuard(const Graph& graph, const Source& source) {
  return Concat(source.label, " is ", graph.sources[source.same_as].label);
}
std::string DistinctGuard(const Source& source) {
  return Concat(source.label, ", whose layout changes, is no other input or captured tensor");
}
std::string DefaultDeviceGuard(const Graph& graph) {
  return Concat("the default device is '", graph.default_device->label, "'");
}
std::string PlacementText(const Graph& graph, int32_t index, Placement placement) {
  const std::string& label = graph.sources[index].label;
  if (placement.leader == kNobody) return label + " overlaps no other input or captured tensor";
  if (placement.leader == index) return label + " overlaps a later input or captured tensor";
  return Concat(label, " overlaps ", graph.sources[placement.leader].label, " at a distance of ",
                placement.distance, " bytes");
}

std::vector<std::string> DescribeGuards(const Graph& graph) {
  std::vector<std::string> lines;
  for (const KrValue& input : graph.inputs) {
    if (input.tag != kReference) lines.push_back(IntegerGuard(graph, input));
  }
  for (int32_t i = 0; i < std::ssize(graph.sources); ++i) {
    const Source& source = graph.sources[i];
    if (!source.IsGuarded() && source.watched.expired()) continue;
    if (source.same_as != kNobody) {
      lines.push_back(IdentityGuard(graph, source));
    } else {
      DescribeSource(graph, i, lines);
    }
  }
  for (const Sharing& sharing : graph.premises.sharings) {
    lines.push_back(SharingGuard(graph, sharing));
  }
  if (AutocastMatters(graph)) lines.push_back(AutocastGuard(graph));
  if (graph.default_device != nullptr) lines.push_back(DefaultDeviceGuard(graph));
  for (const Checkpoint& checkpoint : graph.checkpoints) {
    lines.push_back(ConditionGuard(graph, checkpoint.condition));
  }
  for (const Node& node : graph.nodes) {
    if (ReadsValues(node)) lines.push_back(FormatRead(graph, node));
    if (!HasTag(node.op, KR_OP_DYNAMIC_SHAPE)) continue;
    ForEachReference(node.results, [&](ValueId id) {
      const std::span<const KrSize> shape = graph.values[id].shape();
      if (HasExpressions(shape)) return;
      lines.push_back(Concat(NameOf(graph, id), ".shape == ", TupleText(graph, shape)));
    });
  }
  return lines;
}

}  // namespace keyrail::graph
