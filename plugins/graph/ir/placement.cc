#include "plugins/graph/ir/placement.h"

#include <algorithm>
#include <optional>
#include <tuple>

namespace keyrail::graph {

namespace {

const void* SpaceOf(const KrStorage* storage) {
  return storage->address != 0 ? static_cast<const void*>(storage->device) : storage;
}

// Bytes from the start of the storage.
struct Extent {
  Size begin;
  Size end;
  Size first;
};

Extent ExtentOf(const KrTensor* tensor, bool whole_storage) {
  const Size itemsize = tensor->itemsize;
  const Size first = itemsize * tensor->layout.offset;
  if (whole_storage) return {0, tensor->storage->nbytes, first};
  if (tensor->numel == 0) return {0, 0, 0};
  Extent extent = {first, first + itemsize, first};
  for (int i = 0; i < RankOf(tensor); ++i) {
    const Size stride = StridesOf(tensor)[i];
    const bool backwards = stride.Hint().value_or(0) < 0;
    (backwards ? extent.begin : extent.end) += (ShapeOf(tensor)[i] - 1) * stride * itemsize;
  }
  return extent;
}

}  // namespace

bool StoragesMeet(const KrStorage* a, const KrStorage* b) {
  const auto end = [](const KrStorage* storage) {
    return storage->address + Size(storage->nbytes).Hint().value_or(0);
  };
  return a == b ||
         (SpaceOf(a) == SpaceOf(b) && std::max(a->address, b->address) < std::min(end(a), end(b)));
}

Footprint::Footprint(const KrTensor* tensor, bool whole_storage) : space(SpaceOf(tensor->storage)) {
  const Extent extent = ExtentOf(tensor, whole_storage);
  const std::optional<int64_t> hints[] = {extent.begin.Hint(), extent.end.Hint(),
                                          extent.first.Hint()};
  if (!hints[0] || !hints[1] || !hints[2]) return;
  if (!whole_storage && Size(tensor->numel).Hint() == 0) return;
  const auto start = static_cast<int64_t>(tensor->storage->address);
  begin = start + *hints[0];
  end = start + *hints[1];
  first = start + *hints[2];
}

void GuardPlacement(const KrTensor* a, bool whole_a, const KrTensor* b, bool whole_b) {
  if (!StoragesMeet(a->storage, b->storage)) return;
  const auto shift = static_cast<int64_t>(b->storage->address - a->storage->address);
  const Extent of_a = ExtentOf(a, whole_a);
  const Extent of_b = ExtentOf(b, whole_b);
  for (const KrTensor* tensor : {a, b}) {
    for (const Size stride : StridesOf(tensor)) Guard(stride < 0);
  }
  const Condition meet = (of_a.begin < of_b.end + shift) & (of_b.begin + shift < of_a.end) &
                         (whole_a | (Size(a->numel) != 0)) & (whole_b | (Size(b->numel) != 0));
  if (!Guard(meet)) return;
  (of_a.first - of_b.first).Specialize();
  // Place cannot see such an overlap, so this raises the owner's error.
  for (const Size bound : {of_a.begin, of_a.end, of_b.begin, of_b.end}) {
    if (!bound.Hint()) bound.Specialize();
  }
}

PerSource<Placement> Place(std::span<const Footprint> footprints) {
  PerSource<int32_t> order;
  order.reserve(footprints.size());
  for (size_t i = 0; i < footprints.size(); ++i) {
    if (footprints[i].begin < footprints[i].end) order.push_back(static_cast<int32_t>(i));
  }
  std::ranges::sort(order, {}, [&](int32_t i) {
    return std::tuple(reinterpret_cast<uintptr_t>(footprints[i].space), footprints[i].begin);
  });

  PerSource<Placement> placements(footprints.size());
  for (auto group = order.begin(); group != order.end();) {
    const void* space = footprints[*group].space;
    int64_t end = footprints[*group].end;
    auto next = group + 1;
    for (; next != order.end() && footprints[*next].space == space && footprints[*next].begin < end;
         ++next) {
      end = std::max(end, footprints[*next].end);
    }
    if (next - group > 1) {
      const int32_t leader = *std::min_element(group, next);
      for (const int32_t i : std::span(group, next)) {
        placements[i] = {leader, footprints[i].first - footprints[leader].first};
      }
    }
    group = next;
  }
  return placements;
}

}  // namespace keyrail::graph
