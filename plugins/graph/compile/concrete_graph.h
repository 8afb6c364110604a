// A graph as a compiler sees it: with numbers for its symbols, and with the life of each storage.
#pragma once

#include <memory_resource>
#include <unordered_map>
#include <vector>

#include "keyrail/compile.h"
#include "plugins/graph/ir/expression.h"

namespace keyrail::graph {

// It works out only what it is asked for, since a device looks no further at most nodes.
class ConcreteGraph {
 public:
  // `bindings` has passed the guards. Layouts last as long as `arena` and the graph.
  ConcreteGraph(const Graph& graph, Bindings& bindings, std::pmr::memory_resource& arena);

  const Graph& graph() const { return graph_; }
  ValueId BaseOf(ValueId id) const { return bases_[id]; }
  // The last node that needs this very value, or any on its storage; the number of nodes if the
  // caller does.
  int32_t LastUseOf(ValueId id) const { return last_uses_[id]; }
  int32_t LastUseOfStorage(ValueId id) const { return storage_last_uses_[bases_[id]]; }

  // Whether the graph has nodes after which `BaseOf` may not tell what shares a storage.
  bool has_hidden_aliases() const { return has_hidden_aliases_; }

  // False if data decides its layout.
  bool IsSized(ValueId id) { return layouts_.empty() || LayoutOf(id).shape != nullptr; }
  bool HasSizedResults(const Node& node);
  // With no shape and no strides if data decides them.
  KrLayout LayoutOf(ValueId id);
  KrGraphValue DescribeValue(ValueId id, const KrDevice* device);
  // Not offered if `device` may not take it.
  KrGraphNode Describe(int32_t index, const KrDevice* device);
  // Whether an offered node's rule gives what the graph records. With symbols it may instead find
  // that a number does not fit a dtype, or that a file was wrong about other sizes than its own.
  // `stand_ins`, unless null, gets the node's arguments, whose tensors have no data.
  bool AgreesWithRule(int32_t index, const KrDevice* device, Arguments* stand_ins = nullptr);

 private:
  bool Evaluate(const KrValue& term, KrValue& number);
  // Null if an expression has no value yet. Valid as long as this is.
  const KrValue* Publish(std::span<const KrValue> terms);
  bool CanOffer(const Node& node, const KrDevice* device);
  // Forgets what it knew of another device.
  void TurnTo(const KrDevice* device);
  // Whether the device's compiler may never have heard of the dtype.
  bool IsHidden(KrDType dtype) const { return (KR_DTYPE_BIT(dtype) & hidden_dtypes_) != 0; }

  const Graph& graph_;
  Bindings& bindings_;
  std::pmr::memory_resource& arena_;
  std::pmr::monotonic_buffer_resource scratch_;
  std::vector<int32_t> ready_;  // By expression.
  std::vector<ValueId> bases_;
  std::vector<int32_t> last_uses_;
  std::vector<int32_t> storage_last_uses_;  // By base.
  std::vector<bool> overlapped_;            // By base: a source whose memory another meets.
  bool has_hidden_aliases_ = false;
  std::vector<KrLayout> layouts_;  // Of a symbolic graph; with no dtype until it is asked for.
  const KrDevice* last_device_ = nullptr;
  std::unordered_map<const KrOp*, bool> overridden_;  // On that device.
  uint64_t hidden_dtypes_ = 0;                        // From that device.
};

}  // namespace keyrail::graph
