// What the mode remembers about the program's memory and tensors.
//
// The program's tensors only describe regions of memory, of two kinds. An *own* storage belongs to
// a result computed in the mode; it has no data, and one block stands for all of it. *Outside*
// memory is reached through sources, the inputs and captured tensors, which the mode meets as
// operands. It has no state until it is written; then blocks cover the written parts, by address,
// so that tensors overlap in the mode exactly when they do in memory.
#pragma once

#include <memory>
#include <optional>

#include "plugins/functional/piece.h"
#include "plugins/functional/step.h"
#include "plugins/functional/weak_list.h"

namespace keyrail::functional {

// A tensor from outside, which the keys below know. Its spans count from the start of its storage.
struct Source {
  Tensor tensor;
  Tensor as_found;  // An alias that stays as it is, whatever in-place views do to `tensor`.
  bool is_impersonated = false;  // The keys below take `as_found` for `tensor`.
  bool written = false;
  bool grew_storage = false;
  std::optional<Span> strays{};  // Covers the writes that `copy_` into the tensor cannot carry.
  std::optional<Region> known_region{};
  // From the function's first write on: `Versions::OfOthers` then, and, if the storage has other
  // elements too, a copy of the tensor's.
  std::optional<uint64_t> others_version{};
  Tensor before{};

  KrStorage* storage() const { return as_found->storage; }
  // Where the storage lies among all outside memory.
  int64_t start() const { return static_cast<int64_t>(storage()->address); }
  // Of `as_found`. Specialises its symbols.
  const Region& region();
  // False after an in-place view, this instance's or an inner one's.
  bool is_as_found() const;
  // The bytes that elements of the tensor's dtype can reach.
  Span reach() const;
  void AddStrays(Span span) { strays = Hull(strays.value_or(span), span); }
  // The least flat region that covers a span: in the tensor's dtype if possible.
  Region Covering(Span span) const;
};

// Bytes whose contents are one value.
struct Block {
  static constexpr char kTypeName[] = "functional block";

  Piece piece;
  // Takes the place of the frame, for a symbolic result or source. Outside, such a block spans its
  // whole storage, so that any other way into that memory meets it.
  std::unique_ptr<Layout> symbolic_frame{};
  Span span{};
  Source* source = nullptr;  // Its storage has the bytes in the gaps of the frame.
  bool written = false;
  bool merged = false;           // The frame is no longer the source's elements.
  WeakList<KrObject> readers{};  // The TensorStates that have a value taken from this.

  // Gives the piece its frame.
  void Specialize();
  void ForgetReaders();
};

struct TensorState;

// How a symbolic tensor, or any view of one, was made. Its steps lead back to an *anchor*: a source
// or a result, or a view that has a region.
struct ViewChain {
  Layout layout;
  Step step{};
  Object base{};  // A TensorState. For a strided step it is the anchor.
  int length = 0;
  bool may_leave_anchor = false;
  Tensor value{};
  Tensor base_value{};  // `value` holds while the base has this one.

  TensorState& base_state() const;
};

// Attached to a program's tensor once there is something to remember about it. It describes one
// layout for ever, so tensors can share it, and an in-place view replaces it.
struct TensorState {
  static constexpr char kTypeName[] = "functional tensor state";

  Source* source;  // The tensor is this one or a view of it,
  Block* own;      // or else it is on the storage that this stands for.
  std::optional<Region> known_region{};
  std::unique_ptr<ViewChain> view_chain{};
  int depth = 0;    // How many view operators it took to make.
  Object parent{};  // The state of the view that this is a view of, in a short chain.
  Tensor value{};   // Of the region, until the next write to its block.
  bool value_predates_blocks = false;
  uint64_t others_version = 0;  // If so, and the value is a copy: `Versions::OfOthers` then.

  // Specialises the view chain's symbols.
  const Region& region();
  Layout layout() const { return view_chain ? view_chain->layout : Layout(*known_region); }
  const KrDevice* device() const { return (own ? own->piece.value : source->as_found)->device; }
  bool is_anchor() const { return !view_chain || view_chain->step.kind == Step::kNone; }
  TensorState& anchor() { return is_anchor() ? *this : view_chain->base_state().anchor(); }
};

inline Object Share(TensorState& state) { return Object::Share(ObjectOf(&state)); }
inline TensorState& StateIn(const Object& object) { return Unwrap<TensorState>(object.get()); }

}  // namespace keyrail::functional
