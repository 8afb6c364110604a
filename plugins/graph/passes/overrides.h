// Finds the code that others have put behind an operator, which a rewrite must not bypass.
#pragma once

#include <map>

#include "libs/overrides/overrides.h"
#include "plugins/graph/ir/graph.h"

namespace keyrail::graph {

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
