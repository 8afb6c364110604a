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
  // It gives the old history, which the caller drops once it has let go of the lock.
  [[nodiscard]] Edge SetHistory(Edge edge);

  Edge history;         // Null unless it requires a gradient.
  Object family;        // Null until it has a view.
  uint64_t writes = 0;  // The family's, when `history` was set.
  bool is_root = true;
  bool retains_grad = false;
  // It got its history while no other tensor was on its storage, and that has had none since.
  bool was_alone = false;
  bool is_hidden_view = false;  // It was taken under `no_grad`, of a tensor with a history.
  Object leaf;  // Its node as a leaf, which keeps its hooks while it requires no gradient.
  Tensor grad;
  WeakRef<KrTensor> tensor;  // Set if passes add to its `grad`.
  // Of a fake: what its original had when they were last copied.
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
// The same for a view that `no_grad` has cut off. A recorded write to it is an error.
void TrackHiddenView(KrTensor* view);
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

void SetRequiresGrad(KrTensor* x, bool requires_grad);
// For a tensor that has a history, and is not a leaf.
void RetainGrad(KrTensor* x);
Tensor GradOf(KrTensor* x);
void AssignGrad(KrTensor* x, Tensor grad);
// Adds to a variable's `grad`. Unless `owned`, the gradient is copied if anything else can see it.
void Accumulate(const Object& variable, Tensor gradient, bool in_place, bool owned = false);

}  // namespace keyrail::autograd
