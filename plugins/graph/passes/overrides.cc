#include "plugins/graph/passes/overrides.h"

#include <algorithm>
#include <string>
#include <tuple>

namespace keyrail::graph {
namespace {

constinit const Op kBuiltInDerivative("autograd::derivative");

}  // namespace

Overrides FindOverrides(const KrOp* op, const KrDevice* device) {
  Overrides found;
  if (op->schema->origin != nullptr) found = FindOverrides(op->schema->origin, device);
  Value kernels;
  Check(api->op_kernels(op, kernels.Out()));
  const KrValue* owner = nullptr;
  int rules = 0;
  int decompositions = 0;
  for (const KrValue& kernel : ItemsOf(*kernels)) {
    const KrValue* fields = kernel.as.items;
    const auto& [role, target, plugin] = std::tie(fields[0].as.i, fields[1], fields[2]);
    rules += role == KR_ROLE_RULE ? 1 : 0;
    decompositions += role == KR_ROLE_DECOMPOSITION ? 1 : 0;
    // Functional mode's kernel for copy_ is part of the mode, and changes no result.
    if (role == KR_ROLE_MODE && !Identical(plugin, StringValue("functional"))) {
      found.mode_keys |= GetKey(std::string(StringOf(target)).c_str())->mask;
    }
    if (role != KR_ROLE_DEVICE || device == nullptr ||
        !Identical(target, StringValue(device->type))) {
      continue;
    }
    if (plugin.tag == KR_NONE || (owner != nullptr && !Identical(*owner, plugin))) {
      ++found.kernels;
    } else {
      owner = &plugin;
    }
  }
  found.rules += std::max(rules - 1, 0);
  if (owner == nullptr) found.composites += std::max(decompositions - 1, 0);
  return found;
}

Derivative DerivativeOf(const KrOp* op) {
  Value service;
  Check(api->attribute_get(PlainForm(op), "derivative", service.Out()));
  if (service->tag == KR_NONE) return Derivative::kNone;
  return Identical(*service, kr_op(kBuiltInDerivative.get())) ? Derivative::kBuiltIn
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
