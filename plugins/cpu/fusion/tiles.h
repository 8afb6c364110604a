// Cuts a group's axes into tiles: boxes that are small enough for the cache, and that hold whole
// leaves of each reduction.
#pragma once

#include <optional>
#include <vector>

#include "plugins/cpu/fusion/method.h"

namespace keyrail::cpu {

struct Tiles {
  std::vector<int64_t> sizes;    // Of the group's axes.
  std::vector<int64_t> extents;  // Of a tile, except at the edges.
  std::vector<int> order;        // Of the axes within a tile. Vectors lie along the last.
  std::vector<int> grid;         // The axes that are cut, from the slowest to the fastest.
  int64_t count = 1;
  // The tiles come in runs of this many, which add up the same results of some reductions.
  int64_t per_result = 1;
  std::vector<FoldOrder> folds;  // By stage, in the group's axes.

  bool IsWhole(int axis) const { return extents[axis] == sizes[axis]; }
  int64_t CountAlong(int axis) const { return CeilDiv(sizes[axis], extents[axis]); }
  // The elements that a tile has on these axes.
  int64_t Area(AxisSet axes) const;
};

// Whether its tiles can be small and many enough for fusion to pay.
bool HasGoodTiles(const fusion::Group& group, Methods methods);

// Tiles of about `area` elements, if the group lets them be that small. With a `vector_axis` that
// is not the group's last, there may be none.
std::optional<Tiles> CutIntoTiles(const fusion::Group& group, Methods methods, int vector_axis,
                                  int64_t area);

}  // namespace keyrail::cpu
