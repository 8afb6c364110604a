#include "plugins/graph/compile/brackets.h"

#include <algorithm>

#include "plugins/graph/passes/effects.h"
#include "plugins/graph/passes/overrides.h"

namespace keyrail::graph {
namespace {

const KrOp* ServiceOf(const KrDevice* device, const char* name) {
  const KrOp* op = api->op_find(Concat(device->type, "::", name).c_str());
  return op != nullptr && op->schema != nullptr && op->schema->num_results == 0 ? op : nullptr;
}

void Tell(const KrOp* service, const KrDevice* device) {
  const KrValue argument = kr_device(device);
  Value nothing;
  Check(api->call(service, &argument, 1, nothing.Out()));
}

}  // namespace

std::vector<Bracket> FindBrackets(const Graph& graph) {
  std::vector<const KrDevice*> seen;
  std::vector<Bracket> brackets;
  for (const ValueInfo& info : graph.values) {
    const KrDevice* device = info.device;
    if (IsHost(device) || std::ranges::find(seen, device) != seen.end()) continue;
    seen.push_back(device);
    const Bracket bracket = {device, ServiceOf(device, "enter_graph"),
                             ServiceOf(device, "leave_graph")};
    if (bracket.enter == nullptr || bracket.leave == nullptr) continue;
    // The first node on a device that is not here will say why.
    KrError* absent = api->device_check(device);
    absent != nullptr ? api->error_free(absent) : brackets.push_back(bracket);
  }
  if (brackets.empty()) return {};
  CustomCalls custom;
  const auto is_foreign = [&](const Node& node) {
    return !IsBuiltIn(node.op) || custom.Has(graph, node);
  };
  return std::ranges::any_of(graph.nodes, is_foreign) ? std::vector<Bracket>() : brackets;
}

void RunInside(std::span<const Bracket> brackets, absl::FunctionRef<void()> run) {
  if (brackets.empty() || api->is_watched() != 0) return run();
  const Bracket& outer = brackets.front();
  Tell(outer.enter, outer.device);
  try {
    RunInside(brackets.subspan(1), run);
  } catch (...) {
    // Work that was held back came first, so its failure is the one to report.
    Tell(outer.leave, outer.device);
    throw;
  }
  Tell(outer.leave, outer.device);
}

}  // namespace keyrail::graph
