#include "plugins/graph/run/autocast.h"

#include <algorithm>

#include "keyrail/sdk/format.h"
#include "libs/contracts/autocast.h"
#include "libs/hash_table/hash_table.h"
#include "libs/overrides/overrides.h"
#include "plugins/graph/run/guard_text.h"

namespace keyrail::graph {
namespace {

bool RunsInHalf(const KrOp* op) {
  Value policy;
  Check(api->attribute_get(op, "autocast", policy.Out()));
  return Identical(*policy, StringValue("half"));
}

}  // namespace

KrDType CurrentAutocast() {
  if ((api->keys_active() & keys::kAutocast.mask()) == 0) return KR_DTYPE_NONE;
  return contracts::kAutocastDType().value_or(KR_DTYPE_NONE);
}

bool AutocastMatters(const Graph& graph) {
  if (graph.premises.autocast_matters) return *graph.premises.autocast_matters;
  const auto is_half = [](const ValueInfo& info) { return IsHalf(info.layout.dtype); };
  if (std::ranges::any_of(graph.values, is_half)) return true;
  HashSet<const KrOp*> seen;
  HashSet<const KrOp*> seen_in_float32;
  return std::ranges::any_of(graph.nodes, [&](const Node& node) {
    bool has_float32 = false;
    ForEachReference(node.args, [&](ValueId id) {
      has_float32 |= graph.values[id].layout.dtype == KR_DTYPE_FLOAT32;
    });
    return (seen.insert(node.op).second &&
            HasKernel(node.op, KR_ROLE_MODE, keys::kAutocast.get()->name)) ||
           (has_float32 && seen_in_float32.insert(node.op).second && RunsInHalf(node.op));
  });
}

void CheckAutocast(const Graph& graph) {
  const KrDType now = CurrentAutocast();
  if (now == KR_DTYPE_NONE || now == graph.premises.autocast || !AutocastMatters(graph)) return;
  Fail(KR_ERROR_GUARD, "the graph assumes that ", AutocastGuard(graph), ", but it is ",
       DTypeName(now), "; trace the function under the same autocast");
}

}  // namespace keyrail::graph
