// The places that a compiled plan has chosen for some results, instead of storages of their own.
#pragma once

#include <span>
#include <vector>

#include "plugins/graph/ir/graph.h"

namespace keyrail::graph {

struct Home {
  bool IsSet() const { return lender != kNobody || block != kNobody; }

  ValueId lender = kNobody;  // The source to which the result would be copied.
  int32_t block = kNobody;   // Or else a block that temporaries share.
  int64_t block_bytes = 0;
  int64_t offset = 0;  // In bytes.
};

// Gives one run its tensors in those places. A block is allocated only while a tensor lies on it.
// In between it waits in the allocator's cache, where any other allocation can have it.
class Homes {
 public:
  Homes() = default;
  explicit Homes(std::span<const Home> by_value) : by_value_(by_value) {}

  bool Has(ValueId id) const { return !by_value_.empty() && by_value_[id].IsSet(); }
  Tensor Place(ValueId id, const KrDevice* device, KrLayout layout, std::span<const Tensor> slots);

 private:
  std::span<const Home> by_value_;
  std::vector<WeakRef<KrStorage>> blocks_;
};

}  // namespace keyrail::graph
