// A traced program: operator calls on numbered values, whose sizes may be expressions.
//
// Everything lies in a few flat arrays and one arena, so that a node costs no allocation of its
// own, and dropping a graph is not recursive. Whoever builds a graph (a trace, the loader, a pass)
// fills in all but the fields marked "derived", and calls Seal. After that it is immutable.
#pragma once

#include <atomic>
#include <cstdint>
#include <deque>
#include <memory>
#include <memory_resource>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "keyrail/graph.h"
#include "keyrail/sdk/call.h"
#include "plugins/graph/ir/rewrite.h"

namespace keyrail::graph {

using ValueId = int32_t;
using ExpressionId = int32_t;
inline constexpr int32_t kNobody = -1;

// ---- Terms: borrowed values, in which each tensor has been replaced by a reference and each
// symbol by an expression. keyrail/graph.h shows them to programs as they are.

inline constexpr KrTag kReference = KR_GRAPH_VALUE;        // as.i is a ValueId.
inline constexpr KrTag kExpression = KR_GRAPH_EXPRESSION;  // as.i is an ExpressionId.
inline constexpr KrTag kOpenList = KR_GRAPH_LIST;          // Has one of those two somewhere inside.
inline constexpr KrTag kOpenSlice = KR_GRAPH_SLICE;        // Has an expression inside.

inline KrValue Reference(ValueId id) { return {kReference, 0, {.i = id}}; }
inline KrValue ExpressionTerm(ExpressionId id) { return {kExpression, 0, {.i = id}}; }
inline bool IsPlain(const KrValue& term) { return term.tag < kReference; }
inline bool IsOpen(const KrValue& term) { return term.tag >= kOpenList; }
inline std::span<const KrValue> TermsIn(const KrValue& list) { return {list.as.items, list.count}; }

// Calls `visit(int32_t id)` on each term with this tag, at any depth.
template <KrTag kTag, typename Visit>
void ForEachId(std::span<const KrValue> terms, Visit&& visit) {
  for (const KrValue& term : terms) {
    if (term.tag == kTag) visit(static_cast<int32_t>(term.as.i));
    if (IsOpen(term)) ForEachId<kTag>(TermsIn(term), visit);
  }
}
template <typename Visit>
void ForEachReference(std::span<const KrValue> terms, Visit&& visit) {
  ForEachId<kReference>(terms, visit);
}
template <typename Visit>
void ForEachExpression(std::span<const KrValue> terms, Visit&& visit) {
  ForEachId<kExpression>(terms, visit);
}

// A size in a graph is a number, or else an ExpressionId with the sign bit set. That is not the
// address of a symbol, so it must not be taken for a `Size`.
inline KrSize ExpressionSize(ExpressionId id) { return INT64_MIN + id; }
inline KrValue TermOfSize(KrSize size) { return kr_graph_size(size); }

// ---- Expressions

// `a op b`, each a number, a bool or an earlier expression. For KR_SYM_VARIABLE, `a` is the
// variable's index as a KR_INT.
struct Expression {
  KrSymOp op;
  KrValue a;
  KrValue b;
};

// A run gives it the number that it finds in the first place where the variable stands alone: in
// `Graph::inputs`, in the layouts and storage sizes of the guarded sources, or in the results of a
// node, which includes the shapes of a KR_OP_DYNAMIC_SHAPE operator's. In every other such place
// the run checks that the number is the one that the graph has there.
struct Variable {
  std::string name;   // An identifier: "s0".
  std::string label;  // How guards call it: "x.shape[0]".
  KrValue example;    // Its number in the trace, or none if it depends on data.
};

// ---- Tensors

// Whether its elements are consecutive bytes that the host can read.
inline bool IsHostBlock(const KrTensor* tensor) {
  return HasData(tensor) && IsHost(tensor->device) && IsContiguous(tensor);
}

// A tensor's metadata at the moment when it was made, or written to. A source's offset holds at a
// run only if it `uses_offset`, and so do those of its views.
struct ValueInfo {
  KrLayout layout;
  const KrDevice* device;

  int32_t producer = kNobody;  // Derived: the index of a node.
  int32_t source = kNobody;    // Derived: the index of the source whose storage it shares.

  std::span<const KrSize> shape() const { return {layout.shape, layout.shape + layout.ndim}; }
  std::span<const KrSize> strides() const { return {layout.strides, layout.strides + layout.ndim}; }
};

struct Node {
  const KrOp* op;
  std::span<const KrValue> args;  // One for each in the schema.
  // Each tensor is a new value, even one that was written in place. Anything else was read by the
  // program: it is a variable, or has to come out the same again.
  std::span<const KrValue> results;

  std::span<const ValueId> last_uses;  // Derived: the values that nothing needs after this node.

  // Whether a run has to look at its results, to bind variables or to check guards.
  bool DependsOnData() const;
  // The argument whose storage a result shares, or kNobody.
  ValueId Aliased(int result) const;
};

// For an in-place view that was not derived from a view operator: the argument whose storage the
// first takes on. That is the last tensor, so with no other it keeps its own, which may grow.
int StorageDonor(const KrSchema& schema);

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
  Tensor tensor;      // Null for an input. Seal lets go of one that no node needs, if it can.
  // Takes the place of a captured tensor that Seal has let go of. While that lives it has guards,
  // since the function may have used its shape.
  WeakRef<KrTensor> watched;
  // An earlier source that was this very tensor, and stands for it in every node.
  int32_t same_as = kNobody;
  // Then it also needs a storage of at least `storage_bytes`. Seal sets it too if a node shows it.
  bool uses_offset = false;
  KrSize storage_bytes = 0;
  Placement placement;  // Kept only if the graph depends on it.
  // What the function asked about it.
  bool exact_strides = false;  // Even those of an axis of size 1, or of an empty tensor.
  std::optional<bool> read_only;
  bool is_declared_weight = false;  // Of an input. Only a hint to compilers, which files leave out.
  bool is_cacheable = false;        // Of a captured tensor. The same.

  bool written = false;  // Derived.
  bool relaid = false;   // Derived: by an in-place view operator.
  bool resized = false;  // Derived: its storage may grow, and has to have just `storage_bytes`.
};

// When a condition is checked.
struct Checkpoint {
  int32_t after;  // The index of a node, or kNobody for the start of the run.
  ExpressionId condition;
};

// What `shares_storage` said of two sources.
struct Sharing {
  int32_t first;
  int32_t second;
  bool shared;
};

// Which tensors required a gradient when an opaque graph was traced. With nothing here, all that a
// run makes or writes requires one as soon as any source does.
struct Histories {
  std::vector<bool> sources;
  std::vector<bool> outputs;  // One for each tensor among them.
  bool writes = false;        // Whether a source that was written ended up with a history.
};

// What a graph assumes beyond its sources and conditions. A pass hands it on as it is.
struct Premises {
  std::vector<Sharing> sharings;
  KrDType autocast = KR_DTYPE_NONE;  // The half type around the trace.
  // Empty while the nodes are as they were traced, and so can tell. See AutocastMatters.
  std::optional<bool> autocast_matters;
  bool is_opaque = false;  // Gradients do not simply follow its nodes.
  Histories histories;
};

class MappedFile;
struct Plan;

struct Graph {
  static constexpr char kTypeName[] = "graph";

  // Uninitialised room that lasts as long as the graph.
  template <typename T>
  std::span<T> Allocate(size_t count) {
    if (count == 0) return {};
    return {static_cast<T*>(arena.allocate(count * sizeof(T), alignof(T))), count};
  }

  // A copy of a value or a term that lasts as long as the graph. `replace(const KrValue&)` gives
  // the term for each tensor, symbol, reference and expression in it.
  template <typename Replace>
  KrValue CopyTerm(const KrValue& term, Replace&& replace) {
    if (term.tag < KR_FIRST_OWNING_TAG) return term;
    if (!HasItems(term) && !IsOpen(term)) {
      if (term.tag == KR_TENSOR || !IsPlain(term) || IsSymbolic(term)) return replace(term);
      return Hold(Value::Copy(term));
    }
    const std::span<KrValue> items = Allocate<KrValue>(term.count);
    bool open = false;
    for (uint32_t i = 0; i < term.count; ++i) {
      items[i] = CopyTerm(term.as.items[i], replace);
      open |= !IsPlain(items[i]);
    }
    const bool list = term.tag == KR_LIST || term.tag == kOpenList;
    const KrTag plain_tag = list ? KR_LIST : KR_SLICE;
    return {
        open ? (list ? kOpenList : kOpenSlice) : plain_tag, term.count, {.items = items.data()}};
  }
  KrValue Hold(Value value) { return *held.emplace_back(std::move(value)); }
  // Copies the shape and the strides, which must not be null.
  ValueId AddValue(KrLayout layout, const KrDevice* device);

  // What keyrail/compile.h calls its flags. The graph has to be sealed.
  uint32_t FlagsOf(ValueId id) const;

  // Fills in all that is derived. The caller answers for the structure: ids in range, each value
  // defined once and before its uses, and as many arguments and results as the schemas have. Fails
  // with KR_ERROR_VALUE if an expression is used before its variables are bound.
  void Seal();
  void Visit(KrVisitor visitor, void* context) const;

  std::pmr::monotonic_buffer_resource arena;
  std::vector<Value> held;  // What terms borrow from outside the arena.

  std::vector<Variable> variables;
  std::vector<Expression> expressions;
  // What has to be true. Each is checked as soon as its variables are bound.
  std::vector<ExpressionId> conditions;
  std::deque<ValueInfo> values;
  std::vector<Source> sources;  // The inputs come first.
  std::deque<Node> nodes;
  // In the order of a call: a reference to each input source in turn, and a variable for each int.
  std::vector<KrValue> inputs;
  std::vector<KrValue> outputs;              // References, expressions and numbers.
  const KrDevice* default_device = nullptr;  // If the function relied on it.
  Premises premises;
  Rewrite rewrite;

  int32_t num_inputs = 0;               // Derived: how many of the sources are inputs.
  std::vector<Checkpoint> checkpoints;  // Derived, in order.
  bool has_answers =
      false;  // Derived: it has sharings, or a source that is watched or asked about.
  size_t max_open_items = 0;  // Derived: in the open terms of any one node's arguments.

  // The executor's shortcuts, which the first run works out.
  mutable std::atomic<const Plan*> plan = nullptr;
  mutable std::shared_ptr<const Plan> plan_owner;

  // Set if loading left that file's checksum for the first use.
  std::shared_ptr<MappedFile> loaded_from;
  // That file, and those from which its tensors and its original's are mapped. The first use finds
  // them.
  mutable std::atomic<bool> knows_files = false;
  mutable std::vector<std::shared_ptr<MappedFile>> files;
};

// For each expression, the node after which all its variables are bound; kNobody for the start.
std::vector<int32_t> FindBindings(const Graph& graph);

}  // namespace keyrail::graph
