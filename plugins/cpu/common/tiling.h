// Cuts the elements that several operands step through together into rectangles.
#pragma once

#include "plugins/cpu/common/staging.h"

namespace keyrail::cpu {

// Rows shorter than this are not worth a call of a loop each.
inline constexpr int64_t kShortRow = 32;

// The two axes along which tiles lie. Their rows follow the first operand's innermost axis, and
// their columns that of an operand that lies another way, so that both use whole cache lines.
template <int N>
class Plane {
 public:
  // Takes its axes out of `nest`, which is left with the outer ones.
  explicit Plane(Nest<N>& nest) {
    nest.SortBy(0);
    nest.Coalesce();
    cols = nest.TakeInnermost();
    const int crossing = CrossingAxis(nest);
    is_crossed_ = crossing >= 0;
    rows = is_crossed_ ? nest.Take(crossing) : TakeRows(nest);
  }

  // Into tiles of at most `area` elements, or into squares if the operands lie across each other.
  void Cut(int64_t area) {
    constexpr int64_t kTransposedSide = 64;
    int64_t min_height = 1;
    if (is_crossed_) {
      area = kTransposedSide * kTransposedSide;
      min_height = std::min(rows.size, kTransposedSide);
    }
    width = cols.size;
    height = rows.size;
    if (width * height <= area) return;
    width = std::min(width, area / min_height);
    height = std::min(height, area / width);
    across = CeilDiv(cols.size, width);
    down = CeilDiv(rows.size, height);
  }

  // Calls `visit(outer offsets, first row, first column)` for a range of the tiles of all planes.
  template <typename Visit>
  void ForEachTile(const Nest<N>& outer, int64_t begin, int64_t end, const Visit& visit) const {
    int64_t x = begin % across;
    int64_t y = begin / across % down;
    int64_t plane = begin / across / down;
    auto offsets = outer.OffsetsAt(plane);
    for (int64_t i = begin; i < end; ++i, ++x) {
      if (x == across) {
        x = 0;
        if (++y == down) {
          y = 0;
          offsets = outer.OffsetsAt(++plane);
        }
      }
      visit(offsets, y * height, x * width);
    }
  }

  Axis<N> rows;
  Axis<N> cols;
  int64_t width = 0;  // Of a tile, except at the edges.
  int64_t height = 0;
  int64_t across = 1;  // The numbers of tiles.
  int64_t down = 1;

 private:
  // An outer axis along which some operand takes shorter steps than along the rows, or -1.
  int CrossingAxis(const Nest<N>& outer) const {
    for (int k = 1; k < N; ++k) {
      int best = -1;
      int64_t shortest = std::abs(cols.strides[k]);
      for (int i = 0; i < outer.rank(); ++i) {
        const int64_t step = std::abs(outer[i].strides[k]);
        if (step != 0 && step < shortest) {
          best = i;
          shortest = step;
        }
      }
      if (best >= 0) return best;
    }
    return -1;
  }

  // The next axis out, unless that would make tiles tiny and another is longer.
  Axis<N> TakeRows(Nest<N>& outer) const {
    int best = outer.rank() - 1;
    for (int i = best - 1; i >= 0 && outer[best].size * cols.size < 2 * kShortRow; --i) {
      if (outer[i].size > outer[best].size) best = i;
    }
    return best >= 0 ? outer.Take(best) : outer.TakeInnermost();
  }

  bool is_crossed_;
};

}  // namespace keyrail::cpu
