// Which of a graph's sources share memory, and how.
#pragma once

#include <span>
#include <vector>

#include "plugins/proxy/graph.h"

namespace keyrail::proxy {

// The bytes of a source, in an address space of its device or else in its own storage.
struct Footprint {
  // Meets nothing.
  Footprint() = default;
  // A source whose offset is used can reach every byte of its storage.
  Footprint(const KrStorage* storage, const KrLayout& layout, bool whole_storage);

  const void* space = nullptr;
  int64_t begin = 0;
  int64_t end = 0;
  int64_t first = 0;  // Where the first element lies.
};

// Takes time n log n, however many of them meet.
std::vector<Placement> Place(std::span<const Footprint> footprints);

}  // namespace keyrail::proxy
