// Finds the nodes around a broadcast that is only reduced. Where one nest of loops cannot hold all
// its reductions, a device can make a pass for each, which computes the large values anew.
#pragma once

#include <functional>
#include <optional>
#include <vector>

#include "libs/fusion/operation.h"

namespace keyrail::fusion {

struct ReducedBroadcast {
  bool IsRecomputed(int32_t base) const { return std::ranges::count(recomputed, base) > 0; }
  // The operations that make the recomputed values which `reader` needs, in order.
  std::vector<const Operation*> SourcesOf(const Operation& reader) const;

  // They can be one part. So they have every node that reads their values before the last.
  std::vector<Operation> operations;
  // The large results, which only reductions and the makers of other such results read.
  std::vector<int32_t> recomputed;
};

// Nothing unless the node at `first` makes such a broadcast. `knows` is as Emitter::Knows.
std::optional<ReducedBroadcast> FindReducedBroadcast(
    GraphView graph, int32_t first,
    const std::function<bool(const Operation&, const KrGraphNode&)>& knows);

}  // namespace keyrail::fusion
