#include "plugins/graph/compile/draft.h"

#include <algorithm>
#include <cmath>

#include "libs/overrides/overrides.h"
#include "plugins/graph/passes/calls.h"
#include "plugins/graph/passes/effects.h"
#include "plugins/graph/passes/overrides.h"

namespace keyrail::graph {

double StorageBytes(const KrLayout& layout) {
  if (layout.ndim > 0 && layout.shape == nullptr) return 0;
  double span = 1;
  for (int i = 0; i < layout.ndim; ++i) {
    if (layout.shape[i] == 0) return 0;
    span +=
        static_cast<double>(layout.shape[i] - 1) * std::abs(static_cast<double>(layout.strides[i]));
  }
  return span * ItemSize(layout.dtype);
}

double ElementBytes(const KrLayout& layout) {
  double bytes = ItemSize(layout.dtype);
  for (int i = 0; layout.shape != nullptr && i < layout.ndim; ++i) {
    if (layout.strides[i] != 0) bytes *= static_cast<double>(layout.shape[i]);
  }
  return std::min(bytes, StorageBytes(layout));
}

bool Draft::IsTransparent(int32_t index) {
  const Node& node = graph().nodes[index];
  const KrDevice* device = DeviceOf(graph(), node);
  return device != nullptr && IsBuiltIn(node.op) &&
         (concrete.Describe(index, device).flags & KR_NODE_OFFERED) != 0;
}

bool Draft::CanRedirect(int32_t time) {
  const Step::Kind kind = StepAt(time).kind;
  const Node& node = graph().nodes[time];
  const KrOp* out = node.op->schema->out;
  // An error would name the `out` form.
  if ((kind != Step::Kind::kCall && kind != Step::Kind::kGeneral) || out == nullptr ||
      HasTag(node.op, KR_OP_RANDOM) || !IsTransparent(time) || MayRaise(graph(), node)) {
    return false;
  }
  const KrDevice* device = DeviceOf(graph(), node);
  const auto [entry, is_new] = writes_out_.try_emplace({out, device});
  if (is_new) {
    entry->second = HasKernel(node.op, KR_ROLE_DEVICE, device->type) && !IsOverridden(out, device);
  }
  return entry->second && concrete.AgreesWithRule(time, device);
}

void Draft::Settle(ValueId id, int32_t time, const Home& home) {
  plan.homes.resize(graph().values.size());
  plan.homes[id] = home;
  Step& step = StepAt(time);
  if (step.part != nullptr) return;
  step.kind = Step::Kind::kRedirected;
  step.layout = concrete.LayoutOf(id);
}

}  // namespace keyrail::graph
