// What happens to each storage in a graph, and who can see it afterwards.
#pragma once

#include <vector>

#include "plugins/graph/ir/graph.h"

namespace keyrail::graph {

// Whether the node does something that its tensors do not show: it binds a variable, checks a
// guard, or may use state that is kept elsewhere.
bool HasHiddenEffects(const Node& node);

// Whether it is one of Keyrail's own operators.
bool IsBuiltIn(const KrOp* op);

// Whether the node may raise for inputs that the guards accept.
bool MayRaise(const Graph& graph, const Node& node);

class Effects {
 public:
  struct OfStorage {
    bool is_source = false;
    bool written = false;
    bool relaid = false;   // An in-place view changes a tensor on it, or moves one to it.
    bool escapes = false;  // The caller may get a tensor on it that the caller did not have.

    bool IsFixed() const { return !written && !relaid; }
  };

  explicit Effects(const Graph& graph);

  // The first value on the same storage. Sources that may overlap one that is written count as one.
  ValueId StorageOf(ValueId id) const { return storage_of_[id]; }
  OfStorage& On(ValueId id) { return storages_[storage_of_[id]]; }

  // Whether the caller gets this very tensor, perhaps after writes to it.
  bool IsReturned(ValueId id) const { return returned_[tensor_of_[id]]; }
  void MarkReturned(ValueId id) { returned_[tensor_of_[id]] = true; }

 private:
  std::vector<ValueId> storage_of_;
  std::vector<ValueId> tensor_of_;
  std::vector<OfStorage> storages_;
  std::vector<bool> returned_;
};

// Calls `visit(ValueId)` on each value that the node writes to, or whose layout it changes.
template <typename Visit>
void ForEachWrittenValue(const Node& node, Visit&& visit) {
  if (!HasTag(node.op, KR_OP_MUTATES)) return;
  for (size_t i = 0; i < node.args.size(); ++i) {
    if (IsWritten(node.op->schema->args[i])) ForEachReference(node.args.subspan(i, 1), visit);
  }
}

}  // namespace keyrail::graph
