#include "libs/fusion/reduced_broadcast.h"

#include <ranges>

namespace keyrail::fusion {
namespace {

// Storing a smaller broadcast costs less than computing it again.
constexpr int64_t kSmallestBroadcast = 64 << 10;
constexpr int64_t kLeastGrowth = 4;
// These two keep compiling linear in the size of the graph.
constexpr size_t kMostMembers = 64;
constexpr int32_t kLongestSpan = 256;

// A result is large if it has more elements than this.
int64_t SmallSizeFor(const Operation& map) {
  int64_t most = 1;
  for (const Argument& operand : map.operands) {
    int64_t distinct = CountElements(operand.layout);
    for (int i = 0; i < operand.layout.ndim; ++i) {
      if (operand.layout.strides[i] == 0) distinct /= operand.layout.shape[i];
    }
    most = std::max(most, distinct);
  }
  return most * kLeastGrowth;
}

bool IsLargeBroadcast(const Operation& operation) {
  const int64_t size = CountElements(operation.layout);
  return operation.kind == Operation::Kind::kMap && size >= kSmallestBroadcast &&
         size > SmallSizeFor(operation);
}

const Operation* MakerOf(std::span<const Operation> operations, int64_t value) {
  const auto found = std::ranges::find(operations, value, &Operation::result);
  return found != operations.end() ? &*found : nullptr;
}

bool AreReadBy(std::span<const Operation> operations, std::span<const KrValue> terms) {
  return std::ranges::any_of(terms, [&](const KrValue& term) {
    return term.tag == KR_GRAPH_VALUE ? MakerOf(operations, term.as.i) != nullptr
                                      : AreReadBy(operations, ItemsOf(term));
  });
}

bool Reads(const Operation& reader, int32_t base) {
  return std::ranges::count(reader.operands, base, &Argument::base) > 0 ||
         std::ranges::count(reader.parameters, base, &Argument::base) > 0;
}

}  // namespace

std::vector<const Operation*> ReducedBroadcast::SourcesOf(const Operation& reader) const {
  std::vector<const Operation*> needed = {&reader};
  for (const Operation& operation : std::views::reverse(operations)) {
    const auto reads_it = [&](const Operation* other) { return Reads(*other, operation.result); };
    if (IsRecomputed(operation.result) && std::ranges::any_of(needed, reads_it)) {
      needed.push_back(&operation);
    }
  }
  return {needed.rbegin(), needed.rend() - 1};
}

std::optional<ReducedBroadcast> FindReducedBroadcast(
    GraphView graph, int32_t first,
    const std::function<bool(const Operation&, const KrGraphNode&)>& knows) {
  const KrGraphNode start = graph.NodeAt(first);
  if (HasTag(start.op, KR_OP_VIEW)) return {};
  const std::optional<Operation> broadcast = OperationOf(graph, first, start);
  if (!broadcast || !IsLargeBroadcast(*broadcast)) return {};
  const int64_t small = SmallSizeFor(*broadcast);
  const auto may_recompute = [&](const Operation& operation, int32_t end) {
    return operation.kind != Operation::Kind::kView && !operation.is_spread &&
           operation.last_use < end && CountElements(operation.layout) > small;
  };
  const int32_t horizon = std::min(first + kLongestSpan, graph.num_nodes());
  if (!may_recompute(*broadcast, horizon) || !knows(*broadcast, start)) return {};

  // Goes on while a large value lives, and takes in other broadcasts of the same shape.
  ReducedBroadcast found = {{*broadcast}};
  std::vector<Operation>& operations = found.operations;
  int32_t end = first + 1;
  for (int32_t last = broadcast->last_use; end <= last; ++end) {
    const KrGraphNode node = graph.NodeAt(end);
    if ((node.flags & KR_NODE_OFFERED) == 0 || HasTag(node.op, KR_OP_MUTATES)) break;
    const bool is_reader = AreReadBy(operations, std::span(node.args, node.op->schema->num_args));
    std::optional<Operation> next = OperationOf(graph, end, node);
    bool joins = next && operations.size() < kMostMembers;
    if (joins && next->kind == Operation::Kind::kView) {
      const Operation* base = MakerOf(operations, next->base);
      joins = base != nullptr && base->layout.dtype == next->layout.dtype;
    } else if (joins) {
      joins = (is_reader || (SameShape(next->layout, broadcast->layout) &&
                             IsLargeBroadcast(*next) && may_recompute(*next, horizon))) &&
              knows(*next, node);
    }
    if (!joins && is_reader) break;
    if (!joins) continue;
    if (may_recompute(*next, horizon)) last = std::max(last, next->last_use);
    operations.push_back(std::move(*next));
  }

  int32_t last = first;
  for (const Operation& operation : std::views::reverse(operations)) {
    const auto needs_it_stored = [&](const Operation& reader) {
      return reader.kind != Operation::Kind::kView && reader.kind != Operation::Kind::kReduction &&
             Reads(reader, operation.result) && !found.IsRecomputed(reader.result);
    };
    if (!may_recompute(operation, end) || std::ranges::any_of(operations, needs_it_stored))
      continue;
    found.recomputed.push_back(operation.result);
    last = std::max(last, operation.last_use);
  }
  if (!found.IsRecomputed(broadcast->result)) return {};
  std::erase_if(operations, [&](const Operation& operation) { return operation.node > last; });
  return found;
}

}  // namespace keyrail::fusion
