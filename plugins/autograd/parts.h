// The gradients of parts of one tensor, kept apart so that none needs zeros for all the rest.
#pragma once

#include <list>

#include "plugins/autograd/node.h"
#include "plugins/autograd/picks.h"

namespace keyrail::autograd {

// A tree: the tensor's picks and views, each view with a gradient and with parts of its own. It is
// laid out flat, so that no chain of views causes recursion.
class Parts {
 public:
  bool empty() const { return entries_.empty(); }
  // How many would need a whole tensor of their own, and how many elements they hold.
  int64_t count() const { return count_; }
  int64_t elements() const { return elements_; }
  // False if a subclass, or a view that repeats elements, rules out `AddTo`.
  bool may_write() const { return may_write_; }

  // `gradient` is that of the node's whole result, and may be null.
  void AddView(Node& view, Tensor gradient, Parts of_view);
  void AddPick(Pick pick);
  void Add(Parts others);

  // Their sum, for a tensor of this type. The first takes linear time, and gives null unless all
  // are picks along the same axes, or slices along one axis that are equal or do not meet.
  Tensor Joined(const Type& type) const;
  Tensor ByFormulas(const Type& type) const;
  // In linear time, whatever they are. It needs an index for each element, so it is the last
  // resort.
  Tensor Scattered(const Type& type) const;
  // Adds them to a tensor in place, in linear time.
  void AddTo(const Tensor& whole, PickWriter& writer) const;

 private:
  struct Entry {
    enum Kind : uint8_t { kStartOfView, kEndOfView, kPick };

    Kind kind;
    Node* view = nullptr;
    Pick pick = {};  // A view has only `values`.
  };

  Tensor Keep(Tensor gradient);
  Tensor JoinedPicks(const Type& type) const;
  Tensor JoinedSlices(const Type& type) const;

  std::list<Entry> entries_;
  int64_t count_ = 0;
  int64_t elements_ = 0;
  bool may_write_ = true;
};

// The gradient of a view's base, by the view's formula.
Tensor ThroughView(Node& view, Tensor gradient);
// What a node of a view, of `strided_gather` or of a scatter takes from its first argument, as a
// view of `base`. Null if no such view can be written to.
Tensor RegionIn(const Tensor& base, const Node& node);
// A tensor's class decides what a write to it does, and what it does to another.
bool IsOfSubclass(const Tensor& x);

}  // namespace keyrail::autograd
