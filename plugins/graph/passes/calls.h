// What passes need in order to make a node's call, or to read a constant, outside a run.
#pragma once

#include "absl/functional/function_ref.h"
#include "plugins/graph/ir/graph.h"

namespace keyrail::graph {

// Lets a mode object that holds newer values than the tensor's storage does.
void AnnounceRead(const KrTensor* tensor);

inline bool HasTensorArguments(const Node& node) {
  bool found = false;
  ForEachReference(node.args, [&](ValueId) { found = true; });
  return found;
}

// Fills in the device of a factory that names none. Other calls stay as they are.
void NameDevice(const KrOp* op, std::span<KrValue> args, const KrDevice* device);

// Gives a node's arguments, with `resolve(term)` in place of each reference and expression, and
// with the graph's default device named. False if `resolve` gave none for any.
bool ResolveArguments(const Graph& graph, const Node& node,
                      absl::FunctionRef<Value(const KrValue&)> resolve, Arguments& args);

// Whether a call on the device would reach code that no shortcut or compiler can know of: a kernel
// of the program's, one plugin's kernel over another's, or a rule or a decomposition over the
// operator's own.
bool IsOverridden(const KrOp* op, const KrDevice* device);

// Whether the two put the same elements in the same places. Strides along an axis that is never
// stepped along mean nothing, and neither does the offset of an empty tensor.
bool SameLayout(const KrLayout& a, const KrLayout& b);

}  // namespace keyrail::graph
