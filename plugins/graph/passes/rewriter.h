// Builds a new graph from the pieces of an old one.
#pragma once

#include <vector>

#include "plugins/graph/ir/graph.h"

namespace keyrail::graph {

// Terms and ids that are passed in are the old graph's. Sources and expressions keep their numbers.
class Rewriter {
 public:
  // Starts with the old graph's sources and symbols, and no node.
  explicit Rewriter(const Graph& old);

  Graph& graph() { return graph_; }
  bool Has(ValueId id) const { return new_ids_[id] != kNobody; }

  // From now on `id` means the node's result. Its device is `device`, unless that is null.
  void Add(const Node& node, const KrDevice* device = nullptr);
  // The same, by the nodes of `body`, whose sources are the node's tensors in turn.
  void Inline(const Node& node, const Graph& body);
  // A call that the old graph does not have. `result` may be an id beyond that graph's.
  void AddCall(const KrOp* op, std::span<const KrValue> args, ValueId result,
               const ValueInfo& info);
  // From now on `id` means what `earlier` does.
  void Replace(ValueId id, ValueId earlier) { new_ids_[id] = new_ids_[earlier]; }
  // From now on `id` means this tensor, which the graph captures.
  void ReplaceByConstant(ValueId id, Tensor tensor);
  // Records that the new graph leaves out the node's call, or relies on what it does.
  void NoteChanged(const Node& node);
  // From now on terms are those of `other`, whose sources are the first of the new graph's.
  void SwitchTo(const Graph& other);

  Object Finish() { return Finish(old_->outputs); }
  Object Finish(std::span<const KrValue> outputs);

 private:
  KrValue Translate(const KrValue& term);
  std::span<const KrValue> Translate(std::span<const KrValue> terms);

  const Graph* old_;
  Object object_;
  Graph& graph_;
  std::vector<ValueId> new_ids_;
};

}  // namespace keyrail::graph
