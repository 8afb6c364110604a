// What a graph remembers of having been optimized or decomposed.
//
// Its nodes give the function's values only while the operators that it no longer calls, or calls
// anew, mean what they did. Their derivatives need not be the function's at all: the decomposition
// of relu has another gradient at 0. So the graph keeps the original, and a run takes that instead
// when one of those operators is overridden, or when autograd records it.
#pragma once

#include <algorithm>
#include <atomic>
#include <vector>

#include "keyrail/sdk/call.h"

namespace keyrail::graph {

// Calls that a rewrite has removed or added.
struct ChangedCall {
  const KrOp* op;
  const KrDevice* device;
  bool is_decomposed = false;
  int32_t overrides = 0;            // How many the rewrite has allowed for.
  bool had_own_derivative = false;  // When the graph was saved, perhaps by another program.

  bool operator==(const ChangedCall&) const = default;
};

inline void AddOnce(std::vector<ChangedCall>& calls, const ChangedCall& call) {
  if (std::ranges::find(calls, call) == calls.end()) calls.push_back(call);
}

// A captured tensor whose place a copy with another layout has taken, in the original too.
struct MovedWeight {
  int32_t source;
  WeakRef<KrTensor> given;  // If the program still has it, it may yet ask for its gradient.
};

struct Rewrite {
  bool IsEmpty() const { return changed.empty() && !may_round; }

  std::vector<ChangedCall> changed;
  bool may_round = false;  // What compilers see as KR_COMPILE_MAY_ROUND.
  // A graph that has no original itself. Its sources and expressions are the first of this one's.
  // Where it is null, a run that needs it refuses.
  Object original;
  std::vector<MovedWeight> moved;
  // The version of the registry at which none of `changed` was overridden.
  mutable std::atomic<uint64_t> clear_at = UINT64_MAX;

  // Until a trace finishes: the nodes that note a decomposed call, and all that those calls
  // changed.
  std::vector<int32_t> notes;
  std::vector<ChangedCall> noted;
};

}  // namespace keyrail::graph
