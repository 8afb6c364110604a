#pragma once

#include <algorithm>
#include <span>

#include "keyrail/sdk/tensor.h"

namespace keyrail::strided {

// The shape to which real tensors broadcast. A shape rule has to have checked that they do.
inline SizeVector CommonShape(std::span<const KrValue> tensors) {
  int rank = 0;
  for (const KrValue& x : tensors) rank = std::max(rank, RankOf(x.as.tensor));
  SizeVector common = SizeVector::Filled(rank, 1);
  for (const KrValue& x : tensors) {
    const Sizes shape = ShapeOf(x.as.tensor);
    for (int i = 0; i < shape.size(); ++i) {
      if (shape[i].raw() != 1) common[rank - shape.size() + i] = shape[i];
    }
  }
  return common;
}

}  // namespace keyrail::strided
