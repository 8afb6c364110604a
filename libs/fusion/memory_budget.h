// Keeps fusion from raising a graph's peak of memory. A part saves its inner values, but it holds
// its inputs until its last node, and needs all its results at once.
#pragma once

#include <span>
#include <unordered_map>
#include <vector>

#include "libs/fusion/group.h"

namespace keyrail::fusion {

class MemoryBudget {
 public:
  MemoryBudget(GraphView graph, const KrDevice* device);

  // Says that a node needs no working memory, so that it can run at the peak.
  void MarkLean(int32_t node) { ceilings_[node] = peak_; }

  // Books the group as a part, unless it would need more than the plain graph did, or is one
  // map that cannot write over its input. `wanted` are values that other parts may read later.
  // The part allocates `working_bytes` for itself.
  bool Admit(const Group& group, std::span<const int32_t> wanted, int64_t working_bytes = 0);

 private:
  int64_t BytesOf(int32_t number) const;
  int32_t DeathOf(const KrGraphValue& value) const;

  GraphView graph_;
  std::vector<int64_t> in_use_;  // While each node runs.
  std::vector<int64_t> ceilings_;
  int64_t peak_ = 0;
  std::unordered_map<int32_t, int32_t> held_until_;  // By base, if a part outlasts its last use.
};

}  // namespace keyrail::fusion
