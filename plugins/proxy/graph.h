// A traced program: operator calls on numbered values.
//
// Everything lies in a few flat arrays and one arena, so that a node costs no allocation of its
// own, and dropping a graph is not recursive. A finished graph is immutable.
#pragma once

#include <cstdint>
#include <deque>
#include <memory_resource>
#include <span>
#include <string>
#include <vector>

#include "keyrail/sdk/call.h"

namespace keyrail::proxy {

using ValueId = int32_t;
inline constexpr int32_t kNobody = -1;

// A node's arguments and results are terms: borrowed values, in which each tensor has been replaced
// by a reference. These two tags never leave the plugin.
inline constexpr KrTag kReference = 1000;  // as.i is a ValueId.
inline constexpr KrTag kOpenList = 1001;   // A list that has a reference somewhere inside.

inline KrValue Reference(ValueId id) { return {kReference, 0, {.i = id}}; }
inline std::span<const KrValue> TermsIn(const KrValue& list) { return {list.as.items, list.count}; }

// Calls `visit(ValueId)` on each reference.
template <typename Visit>
void ForEachReference(std::span<const KrValue> terms, Visit&& visit) {
  for (const KrValue& term : terms) {
    if (term.tag == kReference) visit(static_cast<ValueId>(term.as.i));
    if (term.tag == kOpenList) ForEachReference(TermsIn(term), visit);
  }
}

// Whether its elements are consecutive bytes that the host can read.
inline bool IsHostBlock(const KrTensor* tensor) {
  return HasData(tensor) && IsHost(tensor->device) && IsContiguous(tensor);
}

// A tensor's metadata at the moment when it was made, or written to.
struct ValueInfo {
  KrLayout layout;
  const KrDevice* device;
  int32_t producer = kNobody;  // The index of a node.
  int32_t source = kNobody;    // The index of the source whose storage it shares.

  Sizes shape() const { return {layout.shape, layout.ndim}; }
  Sizes strides() const { return {layout.strides, layout.ndim}; }

  // For a tensor of this shape. A stride means nothing on an axis that is never stepped along.
  bool StridesAgree(const KrTensor* tensor) const {
    for (int i = 0; i < layout.ndim; ++i) {
      if (layout.shape[i] != 1 && tensor->layout.strides[i] != layout.strides[i]) {
        return tensor->numel == 0;
      }
    }
    return true;
  }
};

struct Node {
  const KrOp* op;
  std::span<const KrValue> args;
  // What is not a reference here was read by the program, and has to come out the same again.
  std::span<const KrValue> results;
  std::span<const ValueId> last_uses;  // The values that nothing needs after this node.
};

// Where a source lies among those whose memory it meets, directly or through others.
struct Placement {
  int32_t leader = kNobody;  // The first of them; none if it meets no other.
  int64_t distance = 0;      // In bytes, from the leader's first element to its own.

  bool operator==(const Placement&) const = default;
};

// A tensor that no node makes.
struct Source {
  enum class Kind : uint8_t { kInput, kCaptured, kLiteral };

  // Nobody else holds a literal's data.
  bool IsGuarded() const { return kind == Kind::kInput || (kind == Kind::kCaptured && tensor); }

  Kind kind;
  ValueId value;
  std::string name;   // An identifier.
  std::string label;  // How messages call it: "cache[0]".
  Tensor tensor;      // Null for an input.
  // An earlier source that was this very tensor, and stands for it in every node.
  int32_t same_as = kNobody;
  bool written = false;
  bool relaid = false;       // By an in-place view operator.
  bool uses_offset = false;  // Then it also needs a storage of at least `storage_bytes`.
  KrSize storage_bytes = 0;
  Placement placement;  // Kept only if the graph depends on it.
};

struct Graph {
  static constexpr char kTypeName[] = "graph";

  // Uninitialised room that lasts as long as the graph.
  template <typename T>
  std::span<T> Allocate(size_t count) {
    if (count == 0) return {};
    return {static_cast<T*>(arena.allocate(count * sizeof(T), alignof(T))), count};
  }

  // Fills in each node's last uses, and lets go of the constants that nothing uses.
  void PlanLifetimes();
  void Visit(KrVisitor visitor, void* context) const;

  std::pmr::monotonic_buffer_resource arena;
  std::deque<ValueInfo> values;
  std::deque<Node> nodes;
  std::vector<Source> sources;  // The inputs come first.
  int32_t num_inputs = 0;
  std::vector<ValueId> outputs;
  std::vector<Value> held;                   // What terms borrow from outside the arena.
  const KrDevice* default_device = nullptr;  // If a factory relied on it.
  size_t max_list_items = 0;                 // In the open lists of any one node's arguments.
};

}  // namespace keyrail::proxy
