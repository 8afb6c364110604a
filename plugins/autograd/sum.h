// The gradient of one tensor while a pass adds it up.
//
// A loop over n rows gives n gradients that are each zero but for one row, and a loop that writes
// rows clears one row of a gradient n times. By their formulas each would cost the whole tensor.
// Here the parts wait until the sum is needed, and many writes share one buffer.
#pragma once

#include "plugins/autograd/parts.h"

namespace keyrail::autograd {

class Sum {
 public:
  Sum() = default;
  explicit Sum(Tensor gradient) : whole_(std::move(gradient)) {}
  Sum(const Type& type, Pick pick) { StateFor(type).parts.AddPick(std::move(pick)); }

  // Whether it is just a tensor, or nothing.
  bool is_plain() const { return !state_; }
  bool empty() const { return !whole_ && (!state_ || state_->parts.empty()); }

  void Add(Tensor gradient);
  void Add(Sum&& other);
  // Null if nothing was added.
  Tensor Take() { return state_ ? TakeWithParts() : std::move(whole_); }

  // Comes before a write is passed, and says whether to pass it in place.
  bool BeginWrite(const Node& write);

  // Each of these turns the gradient of a node's result into that of its first argument. The last
  // two also give those of its other inputs.
  void PassView(Node& view);
  Gradients PassWrite(Node& write, std::span<const bool> wanted);
  // `inner` is `write`, or an `index_put_` in the region that `write` replaces. The flags and the
  // results are for its inputs.
  Gradients PassWriteInPlace(const Node& write, const Node& inner, std::span<const bool> wanted);

 private:
  struct State {
    Type type;
    Parts parts = {};
    bool owns_whole = false;  // It is a buffer that nothing else can see.
    int writes = 0;
    PickWriter writer = {};
  };

  State& StateFor(const Type& type);
  Tensor TakeWithParts();
  void AddParts();
  void AddPartsIfLarge();
  void OwnWhole(bool row_major);

  Tensor whole_;
  std::unique_ptr<State> state_;
};

// Whether they are sure to be, whatever their symbols stand for.
bool AreSame(const Type& a, const Type& b);

}  // namespace keyrail::autograd
