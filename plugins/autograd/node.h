// The recorded graph: a node for each call, and one for each leaf.
#pragma once

#include <memory>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "plugins/autograd/exports.h"
#include "plugins/autograd/lock.h"
#include "plugins/autograd/rule.h"
#include "plugins/autograd/tensors.h"

namespace keyrail::autograd {

struct Node;

// Where a gradient goes. Null if it is not wanted.
struct Edge {
  Object object;
  int output = 0;

  explicit operator bool() const { return static_cast<bool>(object); }
  bool operator==(const Edge& other) const {
    return object.get() == other.object.get() && output == other.output;
  }
  Node& node() const;
};

// A tensor that is kept for the backward pass. An alias stands for it, since the tensor itself may
// come to hold the node.
struct Saved {
  enum State : uint8_t { kAbsent, kKept, kFreed, kOverwritten };

  Tensor alias;
  uint64_t version = 0;
  State state = kAbsent;
  uint64_t checksum = 0;  // Set once another library can write its memory.

  static Saved Of(Tensor alias);
};

// One for each tensor among the arguments.
struct Input {
  int arg;
  Type type;
  Edge edge;
  Saved saved;
};

// One for each tensor among the results.
struct Output {
  Type type;
  Saved saved;
};

using Gradients = absl::InlinedVector<Tensor, 2>;

struct Hook {
  enum Kind : uint8_t { kOnTensor, kBeforeNode, kAfterNode };

  Kind kind;
  int output;  // Of a hook on a tensor.
  const KrOp* function;
  Object state;
  uint64_t id;
};

// What few nodes have.
struct Observers {
  std::vector<Hook> hooks;
  // The variables whose `grad` may receive an output's gradient.
  std::vector<WeakRef<KrObject>> receivers;
  // For the history of a fake: the node of its original.
  WeakRef<KrObject> original;
  // What the operator's composite used beside its arguments, and will use again in the pass.
  std::vector<Saved> captured;
};

struct Node {
  static constexpr char kTypeName[] = "autograd node";

  // Make it after the nodes that it will lead to. A leaf's has no operator.
  Node(const KrOp* plain, Rule how);
  static Node& Of(KrObject* object) { return Unwrap<Node>(object); }

  bool is_leaf() const { return op == nullptr; }
  const char* name() const { return is_leaf() ? "leaf" : op->name; }
  // The caller holds the lock.
  Observers& Observed();
  // Lets go of the saved tensors that lie in a storage, or of all.
  void Drop(Saved::State why, const KrStorage* storage = nullptr);
  void Visit(KrVisitor visitor, void* context) const;

  const KrOp* const op;
  const Rule rule;
  const uint64_t sequence;             // Greater than that of every node that it leads to.
  const KrObject* const trace;         // The one that saw the call, if any. Only to be compared.
  absl::InlinedVector<Value, 3> args;  // With holes.
  absl::InlinedVector<Input, 2> inputs;
  absl::InlinedVector<Output, 1> outputs;
  Value results;  // A list with holes, for a service.
  std::unique_ptr<Observers> observers;
  bool savers_noted = false;  // The storages of what it saved know of it.
  bool writes_view = false;   // Its result goes only to the node that puts it in the view's root.
  RecentSaver as_saver;
};

inline Node& Edge::node() const { return Node::Of(object.get()); }

// A hole marks the place of a tensor. No argument can have this value.
inline KrValue Hole() { return kr_dtype(KR_DTYPE_NONE); }

// A copy of `value` with the Value `next()` in each hole.
template <typename Next>
Value FillHoles(const KrValue& value, Next&& next) {
  if (Identical(value, Hole())) return next();
  if (value.tag != KR_LIST) return Value::Copy(value);
  return Value::List(value.count, [&](size_t i) { return FillHoles(value.as.items[i], next); });
}

// A node for a call, whose tensors have these edges in turn. It has saved nothing, and no outputs.
Object NewNode(const KrOp* op, Rule rule, const KrValue* args, std::span<Edge> edges);
// A node that passes a gradient on as it is, or ends its way if `next` is null.
Edge NewRelay(const Type& type, Edge next);

// Values that depend on others in an unknown way. A gradient that has to pass is an error.
class Opaque {
 public:
  Opaque(std::span<const Edge> from, std::string_view reason);
  // The history of one more such value. Null if none of the others had one.
  Edge Add(const Type& type) const;
  // Fails if it is such a node.
  static void Refuse(const Node& node);

 private:
  Object object_;
};

}  // namespace keyrail::autograd
