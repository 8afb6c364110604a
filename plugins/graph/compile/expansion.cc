#include "plugins/graph/compile/expansion.h"

#include <algorithm>
#include <map>

#include "libs/hash_table/hash_table.h"
#include "plugins/graph/passes/overrides.h"
#include "plugins/graph/passes/rewriter.h"
#include "plugins/graph/run/tracer.h"

namespace keyrail::graph {
namespace {

// A program's composite may do more than its calls show.
bool MayExpand(const KrOp* op) {
  Value asks;
  Check(api->attribute_get(op, "recorded_in_parts", asks.Out()));
  return Identical(*asks, kr_bool(true)) && op->schema->plugin != nullptr;
}

// Null if the node has to stay whole.
Object BodyOf(ConcreteGraph& concrete, int32_t index) {
  const Node& node = concrete.graph().nodes[index];
  const KrDevice* device = DeviceOf(concrete.graph(), node);
  if (device == nullptr || HasKernel(node.op, KR_ROLE_DEVICE, device->type) ||
      (concrete.Describe(index, device).flags & KR_NODE_OFFERED) == 0) {
    return nullptr;
  }
  Arguments args;
  if (!concrete.AgreesWithRule(index, device, &args)) return nullptr;
  return tracer.trace_decomposition(node.op, args.span());
}

}  // namespace

Expansion Expand(ConcreteGraph& concrete, const std::deque<Part>& parts) {
  const Graph& graph = concrete.graph();
  std::vector<bool> taken(graph.nodes.size());
  for (const Part& part : parts) {
    for (const int32_t index : part.nodes) taken[index] = true;
  }
  HashMap<const KrOp*, bool> may_expand;
  std::map<int32_t, Object> bodies;
  for (int32_t index = 0; index < std::ssize(taken); ++index) {
    const auto [entry, is_new] = may_expand.try_emplace(graph.nodes[index].op);
    if (is_new) entry->second = MayExpand(entry->first);
    if (taken[index] || !entry->second) continue;
    if (Object body = BodyOf(concrete, index)) bodies[index] = std::move(body);
  }
  if (bodies.empty()) return {};

  Rewriter rewriter(graph);
  std::vector<int32_t> origins;
  for (int32_t index = 0; index < std::ssize(taken); ++index) {
    const auto body = bodies.find(index);
    body == bodies.end() ? rewriter.Add(graph.nodes[index])
                         : rewriter.Inline(graph.nodes[index], Unwrap<Graph>(body->second.get()));
    origins.resize(rewriter.graph().nodes.size(), index);
  }
  return {rewriter.Finish(), std::move(origins)};
}

}  // namespace keyrail::graph
