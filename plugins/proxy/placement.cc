#include "plugins/proxy/placement.h"

#include <algorithm>
#include <tuple>

namespace keyrail::proxy {

Footprint::Footprint(const KrStorage* storage, const KrLayout& layout, bool whole_storage)
    : space(storage->address != 0 ? static_cast<const void*>(storage->device) : storage) {
  const int64_t itemsize = ItemSize(layout.dtype);
  const auto start = static_cast<int64_t>(storage->address);
  if (whole_storage) {
    begin = start;
    end = start + storage->nbytes;
  } else if (std::find(layout.shape, layout.shape + layout.ndim, 0) != layout.shape + layout.ndim) {
    return;
  }
  first = start + layout.offset * itemsize;
  if (whole_storage) return;
  begin = first;
  end = first + itemsize;
  for (int i = 0; i < layout.ndim; ++i) {
    const int64_t extent = (layout.shape[i] - 1) * layout.strides[i] * itemsize;
    (extent < 0 ? begin : end) += extent;
  }
}

std::vector<Placement> Place(std::span<const Footprint> footprints) {
  std::vector<int32_t> order;
  order.reserve(footprints.size());
  for (size_t i = 0; i < footprints.size(); ++i) {
    if (footprints[i].begin < footprints[i].end) order.push_back(static_cast<int32_t>(i));
  }
  std::ranges::sort(order, {}, [&](int32_t i) {
    return std::tuple(reinterpret_cast<uintptr_t>(footprints[i].space), footprints[i].begin);
  });

  std::vector<Placement> placements(footprints.size());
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

}  // namespace keyrail::proxy
