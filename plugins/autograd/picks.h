// Gradients that belong to the slices which integer arrays pick from a tensor.
#pragma once

#include "plugins/autograd/tensors.h"

namespace keyrail::autograd {

// Some consecutive axes of a tensor, taken as one, and places along that.
struct Places {
  // What `index(x, indices, axis)` picks from an x of this shape.
  static Places Of(Sizes shape, const KrValue& indices, int axis);

  // The tensor's shape with those axes as one, or with `count` slices in their stead.
  SizeVector Merged(Sizes shape) const;
  SizeVector Merged(Sizes shape, Size count) const;
  // The slices of x at these places.
  Tensor In(const Tensor& x) const;

  Tensor indices;
  int axis = 0;
  int num_axes = 1;
  Value along_each = {};  // With several axes: the list of indices that they were given as.
};

// A gradient that is zero but for `values`, which add up at their places.
struct Pick {
  Tensor Spread(Sizes shape) const;

  Places places;
  Tensor values;
  int input = 0;  // Which of its node's it is for.
};

// One pick that stands for several along the same axes of a tensor of this shape.
Pick JoinPicks(std::span<const Pick* const> picks, Sizes shape);

// Changes picked slices of a tensor in place, at a cost that does not depend on its size.
class PickWriter {
 public:
  void Add(const Tensor& x, const Pick& pick);
  // The slices, with zeros for each one whose place comes again later.
  Tensor ReadLast(const Tensor& x, const Places& places);
  static void Clear(const Tensor& x, const Places& places);

 private:
  // For each place, the row-major number of the last that is the same.
  Tensor LastOfSame(const Tensor& x, const Places& places);

  Tensor table_;  // Only what the latest call wrote is read.
};

}  // namespace keyrail::autograd
