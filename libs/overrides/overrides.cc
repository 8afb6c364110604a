#include "libs/overrides/overrides.h"

#include <algorithm>

namespace keyrail {
namespace {

// Calls `visit(role, target, plugin)` for each kernel in force. A name is empty if there is none.
template <typename Visit>
void ForEachKernel(const KrOp* op, const Visit& visit) {
  const auto name = [](const KrValue& x) { return x.tag == KR_STRING ? StringOf(x) : ""; };
  Value kernels;
  Check(api->op_kernels(op, kernels.Out()));
  for (const KrValue& kernel : ItemsOf(*kernels)) {
    const KrValue* fields = kernel.as.items;
    visit(static_cast<KrRole>(fields[0].as.i), name(fields[1]), name(fields[2]));
  }
}

}  // namespace

bool HasKernel(const KrOp* op, KrRole role, std::string_view target) {
  bool found = false;
  ForEachKernel(op, [&](KrRole its_role, std::string_view its_target, std::string_view) {
    found |= its_role == role && (target.empty() || its_target == target);
  });
  return found;
}

Overrides FindOverrides(const KrOp* op, const KrDevice* device) {
  Overrides found;
  if (op->schema->origin != nullptr) found = FindOverrides(op->schema->origin, device);
  found.owner.clear();
  found.generic = 0;
  int rules = 0;
  int decompositions = 0;
  ForEachKernel(op, [&](KrRole role, std::string_view target, std::string_view plugin) {
    rules += role == KR_ROLE_RULE ? 1 : 0;
    decompositions += role == KR_ROLE_DECOMPOSITION ? 1 : 0;
    // Functional mode's kernel for copy_ is part of the mode, and changes no result.
    if (role == KR_ROLE_MODE && plugin != "functional") {
      found.mode_keys |= GetKey(std::string(target).c_str())->mask;
    }
    if (role != KR_ROLE_DEVICE) return;
    found.generic += target.empty() ? 1 : 0;
    if (device == nullptr || target != device->type) return;
    if (found.owner.empty()) found.owner = plugin;
    if (plugin.empty() || plugin != found.owner) ++found.kernels;
  });
  found.rules += std::max(rules - 1, 0);
  if (found.owner.empty()) found.composites += std::max(decompositions - 1, 0);
  return found;
}

}  // namespace keyrail
