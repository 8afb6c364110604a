// What the plugin keeps on a tensor.
#pragma once

#include "plugins/autograd/family.h"

namespace keyrail::autograd {

struct Variable {
  static constexpr char kTypeName[] = "autograd variable";

  static Variable& Of(const Object& object) { return Unwrap<Variable>(object.get()); }
  void Visit(KrVisitor visitor, void* context) const;

  // The caller of these holds the lock.
  bool IsCurrent() const { return !family || Family::Of(family).writes == writes; }
  void SetHistory(Edge edge);
  void RetainGrad();

  Edge history;         // Null unless it requires a gradient.
  Object family;        // Null until it has a view.
  uint64_t writes = 0;  // The family's, when `history` was set.
  bool is_root = true;
  bool retains_grad = false;
  Object leaf;  // Its node as a leaf, which keeps its hooks while it requires no gradient.
  Tensor grad;
  // Of a stand-in: what its original had when they were last copied.
  WeakRef<KrObject> copied_history;
  WeakRef<KrTensor> copied_grad;
};

// Call once, when the plugin loads.
void StartVariables();

// Whether the storage holds a history for the tensors on it that have no variable.
bool HasFamily(const KrStorage* storage);
// Null if the tensor has none. Its history is up to date.
Object FindVariable(KrTensor* x);
Object VariableOf(KrTensor* x);
Edge HistoryOf(KrTensor* x);

// Gives a new tensor a history, which may be null, that it shares with no other.
void Track(KrTensor* x, Edge history);
// The same for a view, which follows the writes to its base and the base's other views.
void TrackView(KrTensor* view, KrTensor* base, Edge history);
// The history of any elements of `base`'s storage.
Edge HistoryByPlace(KrTensor* base, const KrLayout& layout);

// Around an in-place view operator.
void PrepareToRelay(KrTensor* x);
void FinishRelay(KrTensor* x, Edge history);
void LeaveFamily(KrTensor* x);

// Fails if the write would change a leaf. Returns whether the storage will hold the new history, so
// that the node must not hold the storage.
bool PrepareToWrite(KrTensor* x);
void FinishWrite(KrTensor* x, Edge history);
bool IsView(KrTensor* x);
// Whether it is a leaf that requires a gradient, or a view of one.
bool LiesInLeaf(KrTensor* x);
// Says that a node has saved an alias of x, which could come to form a cycle through x's storage.
void NoteSaved(KrTensor* x, KrObject* node);

void SetRequiresGrad(KrTensor* x, bool requires_grad);
Tensor GradOf(KrTensor* x);
void AssignGrad(KrTensor* x, Tensor grad);
// Adds to a variable's `grad`.
void Accumulate(const Object& variable, Tensor gradient, bool in_place);

}  // namespace keyrail::autograd
