// Tensors that share a history because they are views of one root.
//
// A write through any of them gives the root a new history. The others then derive theirs from it,
// when they are next used, by where they lie in the storage. So no view needs an inverse.
#pragma once

#include "plugins/autograd/node.h"

namespace keyrail::autograd {

// Where a tensor lay in its storage.
class Region {
 public:
  Region(const KrTensor* x, const KrLayout& layout);
  explicit Region(const KrTensor* x) : Region(x, x->layout) {}
  // All of x's storage, flat.
  static Region StorageOf(const KrTensor* x);

  const Type& type() const { return type_; }
  // Whether it is sure to be all of the storage.
  bool IsAll() const { return is_storage_ || order_->tag != KR_NONE; }

  // In each of these, `whole` is the history of this region. No gradient can pass to or from a part
  // of another dtype.

  // The history of a part of it.
  Edge Read(const Edge& whole, const Region& part) const;
  // Its history once a part has been replaced.
  Edge Write(const Edge& whole, const Region& part, const Edge& written) const;

 private:
  Edge Flattened(const Edge& whole) const;
  Edge Unflattened(Edge flat) const;
  Edge Reshaped(Edge flat, const Region& other) const;
  Edge Gather(Edge flat, const Region& part) const;
  Edge Scatter(Edge flat, const Region& part, const Edge& source) const;

  Type type_;
  Value strides_;
  Value offset_;
  bool is_storage_;  // Then it needs no flattening, since it is all of it and row-major.
  Value order_;      // Or else the transposition that makes it so, if one does.
  Type flat_type_;
};

struct Family {
  static constexpr char kTypeName[] = "autograd family";

  static Family& Of(const Object& object) { return Unwrap<Family>(object.get()); }
  void Visit(KrVisitor visitor, void* context) const;

  const Region root;
  const bool of_storage;  // It takes in every tensor on the storage that has no other.
  Edge history;           // Of the root.
  uint64_t writes = 0;
  WeakRef<KrObject> root_variable = {};
  bool was_alone = false;  // As its first variable says.
};

}  // namespace keyrail::autograd
