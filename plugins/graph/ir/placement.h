// Which of a graph's sources share memory, and how.
#pragma once

#include <span>

#include "absl/container/inlined_vector.h"
#include "plugins/graph/ir/graph.h"

namespace keyrail::graph {

// So that a call of a small graph allocates nothing for its guards.
template <typename T>
using PerSource = absl::InlinedVector<T, 8>;

// The bytes of a source, in an address space of its device or else in its own storage.
struct Footprint {
  // Meets nothing.
  Footprint() = default;
  // A source whose offset is used can reach every byte of its storage. Symbolic sizes count with
  // their present values, and a tensor whose sizes depend on data meets nothing.
  Footprint(const KrTensor* tensor, bool whole_storage);

  const void* space = nullptr;
  int64_t begin = 0;
  int64_t end = 0;
  int64_t first = 0;  // Where the first element lies.
};

// Whether they are one storage, or imports that overlap.
bool StoragesMeet(const KrStorage* a, const KrStorage* b);

// Takes time n log n, however many of them meet.
PerSource<Placement> Place(std::span<const Footprint> footprints);

// Has the owner of their symbols guard that two tensors stay apart, or stay at their distance.
void GuardPlacement(const KrTensor* a, bool whole_a, const KrTensor* b, bool whole_b);

}  // namespace keyrail::graph
