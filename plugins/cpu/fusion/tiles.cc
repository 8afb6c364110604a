#include "plugins/cpu/fusion/tiles.h"

#include <algorithm>
#include <numeric>

namespace keyrail::cpu {
namespace {

// In elements. A few such tiles fit the second-level cache.
constexpr int64_t kLargestTile = 64 << 10;
// Slices save little, so they are not worth leaving the first-level cache for.
constexpr int64_t kLargestSlicedTile = 8 << 10;
// Larger tiles have to be many, or threads would lie idle.
constexpr int64_t kLargestLoneTile = 16 << 10;
constexpr int64_t kManyTiles = 8;
constexpr int64_t kStreamingRun = 512;  // Memory comes slowly in shorter pieces.
constexpr int64_t kCrossedSide = 64;    // Of a tile that has to be transposed.
constexpr int64_t kWidestVector = 16;
constexpr int64_t kLongestLeaf = 4
                                 << 10;  // Which bounds the error of a loop that adds in sequence.

class Cutter {
 public:
  Cutter(const fusion::Group& group, Methods methods, int vector_axis)
      : group_(group), methods_(methods) {
    tiles_.sizes = group.sizes;
    for (int axis = 0; axis < group.num_axes(); ++axis) {
      if (axis != vector_axis) tiles_.order.push_back(axis);
    }
    if (vector_axis != kNoAxis) tiles_.order.push_back(vector_axis);
    tiles_.folds.resize(methods.size());
    int64_t largest = 0;
    for (int index = 0; index < std::ssize(methods); ++index) {
      const fusion::Stage& stage = group.stages[index];
      if (const int64_t size = fusion::CountElements(stage.operation->space()); size >= largest) {
        largest = size;
        main_axes_ = stage.axes;
      }
      if (stage.operation->kind == Operation::Kind::kReduction) ListFoldedAxes(index);
    }
    StartSmallest();
  }

  bool IsGood() {
    if (is_held_whole_) GrowRun(kStreamingRun, INT64_MAX);
    const int64_t area = LargestArea();
    int64_t count = 1;
    for (int axis = 0; axis < group_.num_axes(); ++axis) count *= tiles_.CountAlong(axis);
    return area <= (group_.has_slices ? kLargestSlicedTile : kLargestTile) &&
           (area <= kLargestLoneTile || count >= kManyTiles);
  }

  std::optional<Tiles> Finish(int64_t area) {
    if (LargestArea() > kLargestTile) return {};
    const std::vector<int> crossing = CrossingAxes();
    if (crossing.empty()) {
      GrowRun(kStreamingRun, is_held_whole_ || !split_.empty() ? kLargestLoneTile : area);
      GrowRun(area / 4, area);
    } else {
      GrowRun(kCrossedSide, kLargestTile);
      area = std::max(area, kCrossedSide * kCrossedSide);
      for (const int axis : crossing) Grow(axis, kCrossedSide, area);
      GrowRun(2 * kCrossedSide, area);
    }
    // The more terms a tile adds up, the less there is to merge.
    for (const int index : split_) {
      const std::vector<int>& axes = tiles_.folds[index].axes;
      for (size_t i = axes.size(); i-- > 0;) Grow(axes[i], kCrossedSide, area);
    }
    for (size_t i = tiles_.order.size(); i-- > 0;) Grow(tiles_.order[i], area, area);
    LayGrid();
    for (const int index : reductions_) {
      if (!methods_[index]->order) ChooseLeaves(index);
    }
    return std::move(tiles_);
  }

 private:
  void ListFoldedAxes(int index) {
    const fusion::Stage& stage = group_.stages[index];
    const Method& method = *methods_[index];
    FoldOrder& fold = tiles_.folds[index];
    reductions_.push_back(index);
    if (method.order) {
      fold = {{}, method.order->by_rows, method.order->line, method.order->depth};
      for (const int dim : method.order->axes) {
        for (size_t k = 0; k < stage.along.size(); ++k) {
          if (stage.along_dims[k] == dim) fold.axes.push_back(stage.along[k]);
        }
      }
    } else if (Locates(method.fold)) {
      fold.axes = stage.along;
    } else {
      for (const bool is_whole : {false, true}) {
        for (const int axis : tiles_.order) {
          if (Has(stage.axes & ~stage.result_axes, axis) && Has(group_.whole, axis) == is_whole) {
            fold.axes.push_back(axis);
          }
        }
      }
    }
  }

  std::vector<int> CuttableAxes(int index) const {
    std::vector<int> axes = tiles_.folds[index].axes;
    std::erase_if(axes, [&](int axis) { return Has(group_.whole, axis); });
    return axes;
  }

  // Only reductions of the same axes can be spread over the tiles together. Tries each kind.
  void StartSmallest() {
    std::vector<int> best;
    int64_t smallest = INT64_MAX;
    for (const int index : reductions_) {
      std::vector<int> axes = CuttableAxes(index);
      if (axes.empty() || axes == best) continue;
      Start(axes);
      if (LargestArea() >= smallest) continue;
      smallest = LargestArea();
      best = std::move(axes);
    }
    Start(best);
  }

  void Start(const std::vector<int>& split_axes) {
    AxisSet whole = group_.whole;
    units_.assign(group_.num_axes(), 1);
    split_.clear();
    for (const int index : reductions_) {
      const std::vector<int> axes = CuttableAxes(index);
      if (axes.empty()) continue;
      if (axes == split_axes) {
        split_.push_back(index);
      } else {
        for (const int axis : axes) whole |= Only(axis);
      }
    }
    is_held_whole_ = whole != 0;
    for (const int index : split_) {
      if (methods_[index]->order) KeepLeavesWhole(tiles_.folds[index], whole);
    }
    // A tile's terms have to be consecutive.
    for (AxisSet before = 0; before != whole;) {
      before = whole;
      for (const int index : split_) {
        const std::vector<int>& axes = tiles_.folds[index].axes;
        for (size_t i = 1; i < axes.size(); ++i) {
          if (Has(whole, axes[i - 1])) whole |= Only(axes[i]);
        }
      }
    }
    tiles_.extents = units_;
    for (int axis = 0; axis < group_.num_axes(); ++axis) {
      if (Has(whole, axis)) tiles_.extents[axis] = group_.sizes[axis];
    }
  }

  void KeepLeavesWhole(const FoldOrder& fold, AxisSet& whole) {
    int64_t inner = 1;
    for (size_t i = fold.axes.size(); i-- > 0 && inner < fold.line;) {
      const int axis = fold.axes[i];
      const int64_t size = group_.sizes[axis];
      units_[axis] = std::lcm(units_[axis], fold.depth / std::gcd(fold.depth, inner));
      inner *= size;
      if (units_[axis] >= size || (inner != fold.line && inner % fold.depth != 0)) {
        whole |= Only(axis);
        units_[axis] = 1;
      }
    }
  }

  int64_t LargestArea(AxisSet having = 0) const {
    int64_t largest = 1;
    for (const fusion::Stage& stage : group_.stages) {
      if ((stage.axes & having) == having) largest = std::max(largest, tiles_.Area(stage.axes));
    }
    return largest;
  }

  // Whether a tile may have more of a split reduction's terms along an axis.
  bool MayGrow(int index, int axis) const {
    const std::vector<int>& axes = tiles_.folds[index].axes;
    const auto own = std::ranges::find(axes, axis);
    if (own == axes.end() || own + 1 == axes.end()) return true;
    int64_t inner = 1;
    for (auto later = own + 1; later != axes.end(); ++later) {
      if (!tiles_.IsWhole(*later)) return false;
      inner *= group_.sizes[*later];
    }
    // Terms with other results between them would have to be gathered.
    AxisSet between = 0;
    for (int other = axis + 1; other < own[1]; ++other) between |= Only(other);
    return inner < kCrossedSide || (between & group_.stages[index].result_axes) == 0;
  }

  // To at most `wanted`, and as far as a tile of `area` allows.
  void Grow(int axis, int64_t wanted, int64_t area) {
    const auto may_grow = [&](int index) { return MayGrow(index, axis); };
    if (tiles_.IsWhole(axis) || !std::ranges::all_of(split_, may_grow)) return;
    int64_t& extent = tiles_.extents[axis];
    wanted = std::min(wanted, area / (LargestArea(Only(axis)) / extent));
    if (wanted <= extent) return;
    const int64_t size = group_.sizes[axis];
    const int64_t unit =
        units_[axis] == 1 && wanted >= kWidestVector ? kWidestVector : units_[axis];
    if (wanted < size) wanted = wanted / unit * unit;
    extent = std::max(extent, std::min(size, EvenPart(size, wanted, unit)));
  }

  // Until the innermost axes have that many elements together.
  void GrowRun(int64_t wanted, int64_t area) {
    for (size_t i = tiles_.order.size(); i-- > 0;) {
      const int axis = tiles_.order[i];
      if (!Has(main_axes_, axis)) continue;
      Grow(axis, wanted, area);
      if (!tiles_.IsWhole(axis)) return;
      wanted /= group_.sizes[axis];
    }
  }

  // Those along which some tensor takes shorter steps than along the vectors.
  std::vector<int> CrossingAxes() const {
    std::vector<int> crossing;
    const auto look_at = [&](const std::vector<int64_t>& strides) {
      if (strides.empty()) return;
      int best = tiles_.order.back();
      for (int axis = 0; axis < group_.num_axes(); ++axis) {
        if (strides[axis] != 0 && std::abs(strides[axis]) < std::abs(strides[best])) best = axis;
      }
      if (best != tiles_.order.back()) crossing.push_back(best);
    };
    for (const fusion::Stage& stage : group_.stages) {
      look_at(stage.strides);
      for (const fusion::Access& access : stage.operands) look_at(access.strides);
    }
    return crossing;
  }

  void LayGrid() {
    const std::vector<int> folded = split_.empty() ? std::vector<int>() : CuttableAxes(split_[0]);
    const auto add = [&](int axis) {
      if (tiles_.IsWhole(axis)) return;
      tiles_.grid.push_back(axis);
      tiles_.count *= tiles_.CountAlong(axis);
    };
    for (int axis = 0; axis < group_.num_axes(); ++axis) {
      if (std::ranges::count(folded, axis) == 0) add(axis);
    }
    for (const int axis : folded) {
      add(axis);
      tiles_.per_result *= tiles_.CountAlong(axis);
    }
  }

  // For a reduction that may add in any order.
  void ChooseLeaves(int index) {
    const fusion::Stage& stage = group_.stages[index];
    FoldOrder& fold = tiles_.folds[index];
    const int64_t terms = tiles_.Area(stage.axes & ~stage.result_axes);
    const int64_t results = tiles_.Area(stage.result_axes);
    bool lies_along = false;
    for (const int axis : tiles_.order) {
      if (Has(stage.axes, axis) && tiles_.extents[axis] > 1) {
        lies_along = !Has(stage.result_axes, axis);
      }
    }
    fold.by_rows = lies_along ? terms >= kWidestVector || results < kWidestVector
                              : terms >= kWidestVector && results < kWidestVector / 2;
    fold.line = 1;
    for (size_t i = fold.axes.size(); i-- > 0;) {
      fold.line *= group_.sizes[fold.axes[i]];
      if (!tiles_.IsWhole(fold.axes[i])) break;
    }
    const int64_t longest_row = terms == fold.line ? kLongestLeaf : terms;
    fold.depth = std::min(terms, fold.by_rows ? longest_row : kMaxFoldedRows);
    while (terms != fold.line && terms % fold.depth != 0) --fold.depth;
  }

  const fusion::Group& group_;
  Methods methods_;
  Tiles tiles_;
  AxisSet main_axes_ = 0;  // Of the largest stage.
  std::vector<int> reductions_;
  std::vector<int> split_;      // Those whose terms may be in several tiles.
  std::vector<int64_t> units_;  // An extent is a multiple of this, or else the whole axis.
  bool is_held_whole_ = false;  // Whether the group's form keeps some axis from being cut.
};

}  // namespace

int64_t Tiles::Area(AxisSet axes) const {
  int64_t area = 1;
  for (int axis = 0; axis < std::ssize(extents); ++axis)
    area *= Has(axes, axis) ? extents[axis] : 1;
  return area;
}

bool HasGoodTiles(const fusion::Group& group, Methods methods) {
  return Cutter(group, methods, group.num_axes() - 1).IsGood();
}

std::optional<Tiles> CutIntoTiles(const fusion::Group& group, Methods methods, int vector_axis,
                                  int64_t area) {
  return Cutter(group, methods, vector_axis).Finish(area);
}

}  // namespace keyrail::cpu
