// Whether tensors share elements, with each other or with themselves.
#pragma once

#include "keyrail/keyrail.h"

namespace keyrail::core {

// Errs towards KR_OVERLAP_PARTIAL.
KrOverlap Overlap(const KrTensor* a, const KrTensor* b);

// These two fail if the answer takes too long a search.
// Exact, but for symbolic layouts, where it only sees those that are known to be the same.
bool ShareBytes(const KrTensor* a, const KrTensor* b);

// Exact, but for symbolic layouts, where it only sees strides that are plainly zero.
bool OverlapsItself(const KrTensor* tensor);

}  // namespace keyrail::core
