#include "libs/fusion/operation.h"

#include <string_view>

namespace keyrail::fusion {
namespace {

constexpr std::pair<std::string_view, Operation::Kind> kKindsByName[] = {
    {"cast", Operation::Kind::kMap},         {"copy", Operation::Kind::kMap},
    {"restride", Operation::Kind::kMap},     {"batch_norm", Operation::Kind::kMap},
    {"sum", Operation::Kind::kReduction},    {"mean", Operation::Kind::kReduction},
    {"prod", Operation::Kind::kReduction},   {"var", Operation::Kind::kReduction},
    {"std", Operation::Kind::kReduction},    {"max", Operation::Kind::kReduction},
    {"min", Operation::Kind::kReduction},    {"argmax", Operation::Kind::kReduction},
    {"argmin", Operation::Kind::kReduction}, {"all", Operation::Kind::kReduction},
    {"any", Operation::Kind::kReduction},    {"count_nonzero", Operation::Kind::kReduction},
    {"softmax", Operation::Kind::kRow},      {"log_softmax", Operation::Kind::kRow},
    {"layer_norm", Operation::Kind::kRow},   {"rms_norm", Operation::Kind::kRow},
    {"concat", Operation::Kind::kJoin},
};

std::optional<Operation::Kind> KindOfOperator(const KrOp* op) {
  if (HasTag(op, KR_OP_MUTATES) || op->schema->num_results != 1) return {};
  if (HasTag(op, KR_OP_VIEW)) return Operation::Kind::kView;
  if (HasTag(op, KR_OP_POINTWISE)) return Operation::Kind::kMap;
  const std::string_view wanted = op->name;
  for (const auto& [name, kind] : kKindsByName) {
    if (name == wanted) return kind;
  }
  return {};
}

// `axis` is a list, one axis, or none for all. Those of size 1 are left out.
uint64_t DimsOf(const KrValue& axis, const KrLayout& layout) {
  uint64_t dims = 0;
  const auto add = [&](int64_t given) {
    const int64_t dim = given < 0 ? given + layout.ndim : given;
    if (dim >= 0 && dim < layout.ndim && layout.shape[dim] > 1) dims |= uint64_t{1} << dim;
  };
  for (int dim = 0; axis.tag == KR_NONE && dim < layout.ndim; ++dim) add(dim);
  if (axis.tag == KR_INT) add(axis.as.i);
  for (const KrValue& item : ItemsOf(axis)) add(item.as.i);
  return dims;
}

void AddArguments(GraphView graph, std::span<const KrValue> terms, std::vector<Argument>& to) {
  for (const KrValue& term : terms) {
    if (term.tag == KR_GRAPH_VALUE) {
      const KrGraphValue value = graph.ValueAt(term.as.i);
      to.push_back({static_cast<int32_t>(term.as.i), value.base, value.layout});
    } else {
      AddArguments(graph, ItemsOf(term), to);
    }
  }
}

}  // namespace

std::optional<Operation> OperationOf(GraphView graph, int32_t index, const KrGraphNode& node) {
  using enum Operation::Kind;
  if (!graph.IsFree(index, node)) return {};
  const std::optional<Operation::Kind> kind = KindOfOperator(node.op);
  if (!kind || node.results[0].tag != KR_GRAPH_VALUE) return {};
  const auto result = static_cast<int32_t>(node.results[0].as.i);
  const KrGraphValue value = graph.ValueAt(result);
  Operation operation = {*kind, index, result, value.base, value.last_use, value.layout};
  const std::span<const KrValue> args(node.args, node.op->schema->num_args);
  const std::string_view name = node.op->name;
  operation.is_spread = name == "var" || name == "std";
  if (name == "batch_norm") {
    AddArguments(graph, args.first(1), operation.operands);
    AddArguments(graph, args.subspan(1), operation.parameters);
    operation.dims = DimsOf(kr_int(1), value.layout);
  } else {
    AddArguments(graph, args, operation.operands);
  }
  if (CountElements(operation.space()) == 0) return {};
  if (kind == kMap || kind == kView) return operation;
  if (kind == kJoin && args[1].tag == KR_NONE) return {};
  operation.dims = DimsOf(name.ends_with("_norm") ? kr_int(-1) : args[1], operation.space());
  if (operation.dims == 0) return {};
  return operation;
}

}  // namespace keyrail::fusion
