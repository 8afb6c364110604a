#include "plugins/graph/passes/overrides.h"

#include "libs/contracts/autograd.h"

namespace keyrail::graph {

Derivative DerivativeOf(const KrOp* op) {
  Value service;
  Check(api->attribute_get(PlainForm(op), "derivative", service.Out()));
  if (service->tag == KR_NONE) return Derivative::kNone;
  return Identical(*service, kr_op(contracts::kBuiltInDerivative.op())) ? Derivative::kBuiltIn
                                                                        : Derivative::kForeign;
}

const KrDevice* DeviceOf(const Graph& graph, const Node& node) {
  const KrDevice* device = nullptr;
  const auto see = [&](ValueId id) { device = device ? device : graph.values[id].device; };
  ForEachReference(node.results, see);
  if (device == nullptr) ForEachReference(node.args, see);
  return device;
}

bool CustomCalls::Has(const KrOp* op, const KrDevice* device) {
  if (const auto found = known_.find({op, device}); found != known_.end()) return found->second;
  const Overrides overrides = FindOverrides(op, device);
  const bool has_foreign_code = op->schema->plugin == nullptr
                                    ? includes_own_ || HasOtherKernel(op, overrides)
                                    : overrides.count() > 0;
  const bool is_custom =
      has_foreign_code || overrides.mode_keys != 0 || DerivativeOf(op) == Derivative::kForeign;
  known_[{op, device}] = is_custom;
  return is_custom;
}

}  // namespace keyrail::graph
