// Checking indices, and moving the elements that they pick.
#pragma once

#include "plugins/codegen/runtime/launch.h"

namespace keyrail::codegen {

// The indices that are allowed, and the error for any other: "`subject` 7 `complaint`".
struct IndexRange {
  // From `-size` up to `size`.
  static IndexRange OfAxis(const KrTensor* x, int axis);

  Describe ErrorFor(KrDType dtype) const;

  int64_t bound;
  bool wraps;  // Whether a negative index counts from the end.
  const char* subject;
  std::function<std::string()> complaint;
};

// The indices as an int64 vector, counted from the start. One that is reported becomes 0.
Tensor CheckedIndices(const Queue& queue, const KrTensor* indices, const IndexRange& range);

// `x[indices] = values` for vectors, where no index repeats.
void PutDistinct(const Queue& queue, const KrTensor* x, const KrTensor* indices,
                 const KrTensor* values);

}  // namespace keyrail::codegen
