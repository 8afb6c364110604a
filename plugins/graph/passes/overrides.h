// Finds the code that others have put behind an operator, which a rewrite must not bypass.
#pragma once

#include <map>

#include "plugins/graph/ir/graph.h"

namespace keyrail::graph {

// How many of each kind a call on one device may reach.
struct Overrides {
  int32_t kernels = 0;     // The program's, and one plugin's over another's.
  int32_t composites = 0;  // Over the operator's own, where the device has no kernel.
  int32_t rules = 0;
  uint64_t mode_keys = 0;  // The keys that have a kernel for this operator alone.

  int32_t count() const { return kernels + composites + rules; }
};

// A derived form has those of its origin too.
Overrides FindOverrides(const KrOp* op, const KrDevice* device);

inline const KrOp* PlainForm(const KrOp* op) {
  return op->schema->origin != nullptr ? op->schema->origin : op;
}

enum class Derivative : uint8_t { kNone, kBuiltIn, kForeign };
Derivative DerivativeOf(const KrOp* op);

// The first kernel of a program's operator is its own, and has to agree with its composite.
inline bool HasOtherKernel(const KrOp* op, const Overrides& overrides) {
  return overrides.kernels > (op->schema->plugin == nullptr ? 1 : 0);
}

// Where the node runs. Null if it has no tensors.
const KrDevice* DeviceOf(const Graph& graph, const Node& node);

// Says which calls a pass has to leave as they are: those of the program's own operators, and those
// that reach an override, a mode's kernel for that operator, or a derivative that is not built in.
class CustomCalls {
 public:
  // Unless `includes_own`, the program's operators count only if they are overridden in turn.
  explicit CustomCalls(bool includes_own = true) : includes_own_(includes_own) {}

  bool Has(const KrOp* op, const KrDevice* device);
  bool Has(const Graph& graph, const Node& node) { return Has(node.op, DeviceOf(graph, node)); }

 private:
  bool includes_own_;
  std::map<std::pair<const KrOp*, const KrDevice*>, bool> known_;
};

}  // namespace keyrail::graph
