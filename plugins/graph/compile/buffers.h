// The pieces of memory that a run needs, and when. Values that take each other's place, as the
// result of a write in place does, share one.
#pragma once

#include <utility>
#include <vector>

#include "plugins/graph/compile/draft.h"

namespace keyrail::graph {

struct Buffer {
  const KrDevice* device;
  double bytes;
  // The first and the last step that need it. If the caller does, `death` is the number of steps.
  int32_t birth;
  int32_t death;
  // The values that are given its memory, and their steps: the first, and those that have donors.
  std::vector<std::pair<ValueId, int32_t>> holders;
};

struct Buffers {
  std::vector<Buffer> all;
  std::vector<int32_t> of_base;  // An index, or kNobody for a source's memory or a part's insides.
};

// Also chooses the donors of the parts' results, gives up the writes in place that the layouts rule
// out, and notes in the plan which copies will have nothing to do. `deaths` is by value.
Buffers FindBuffers(Draft& draft, const std::vector<int32_t>& deaths);

}  // namespace keyrail::graph
