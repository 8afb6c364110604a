// Sorting, and searching in what is sorted. Both take real dtypes.
#pragma once

#include "plugins/codegen/kernels/indexing_interface.h"
#include "plugins/codegen/runtime/launch.h"

namespace keyrail::codegen {

// A stable sort. The results are row-major, and one of them may be null. If they are shorter along
// the axis than `x`, they get what comes first.
void SortAlong(const Queue& queue, const KrTensor* x, int axis, SortOrder order,
               const KrTensor* values, const KrTensor* indices);

// Every tensor is contiguous, and `sought` has the dtype of `sorted`. If it is null, each element
// of `out` answers for its own position. `is_mixed` is as for the kernel `SearchSortedKeys`.
void Search(const Queue& queue, const KrTensor* sorted, const KrTensor* sought,
            SearchQuestion question, const KrTensor* out, bool is_mixed = false);

}  // namespace keyrail::codegen
