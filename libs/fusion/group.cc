#include "libs/fusion/group.h"

#include <bit>

#include "libs/fusion/axis_forest.h"
#include "libs/fusion/in_place.h"

namespace keyrail::fusion {
namespace {

// A dimension that takes steps through memory, and its node in the forest.
struct Dim {
  int node;
  int64_t size;
  int64_t stride;
};

void SortByStride(std::vector<Dim>& dims) {
  std::ranges::sort(dims, std::greater(), [](const Dim& dim) { return std::abs(dim.stride); });
}

// The number of elements if they lie with no gaps, and otherwise 0.
int64_t DenseCount(std::span<const Dim> sorted) {
  int64_t count = 1;
  for (size_t i = sorted.size(); i-- > 0; count *= sorted[i].size) {
    if (sorted[i].stride != count) return 0;
  }
  return count;
}

std::vector<int> NodesOf(std::span<const Dim> dims) {
  std::vector<int> nodes;
  nodes.reserve(dims.size());
  for (const Dim& dim : dims) nodes.push_back(dim.node);
  return nodes;
}

// The order of the stages. A map of inputs alone moves to just before its first reader, if any
// other kind or shape of work lies between them, so that the two can share a loop.
std::vector<const Operation*> Schedule(Operations operations) {
  std::vector<const Operation*> stages(operations.begin(), operations.end());
  std::erase_if(stages, [](const auto* stage) { return stage->kind == Operation::Kind::kView; });
  for (auto own = stages.end(); own != stages.begin();) {
    const Operation& map = **--own;
    const auto is_like = [&](const Operation* other) {
      return other->kind == Operation::Kind::kMap && SameShape(other->layout, map.layout);
    };
    const auto reads = [&](const Operation* other) {
      const auto is_result = [&](const Argument& given) { return given.base == map.result; };
      return std::ranges::any_of(other->operands, is_result) ||
             std::ranges::any_of(other->parameters, is_result);
    };
    const auto is_inside = [&](const Argument& given) { return Makes(operations, given.base); };
    const auto reader = std::find_if(own + 1, stages.end(), reads);
    if (reader != stages.end() && !std::all_of(own + 1, reader, is_like) && is_like(&map) &&
        std::ranges::none_of(map.operands, is_inside)) {
      std::rotate(own, own + 1, reader);
    }
  }
  return stages;
}

// First ties the dimensions of all stages together in a forest, and then numbers its leaves.
class Binder {
 public:
  std::optional<Group> Run(Operations operations) {
    for (const Operation* operation : operations) group_.nodes.push_back(operation->node);
    for (const Operation* operation : Schedule(operations)) {
      if (!AddStage(*operation)) return {};
    }
    if (!TieStrangers() || !NumberAxes()) return {};
    for (int index = 0; index < std::ssize(group_.stages); ++index) {
      if (!Describe(index)) return {};
    }
    FindWholeAxes();
    return std::move(group_);
  }

 private:
  int SourceOf(const Argument& argument) const {
    for (size_t index = roots_.size(); index-- > 0;) {
      if (group_.stages[index].operation->result == argument.base) return static_cast<int>(index);
    }
    return kNoStage;
  }

  // Those of a layout that broadcasts to the stage's space.
  std::vector<Dim> DimsOf(int index, const KrLayout& layout) const {
    const int first = roots_[index] + group_.stages[index].operation->space().ndim - layout.ndim;
    std::vector<Dim> dims;
    for (int i = 0; i < layout.ndim; ++i) {
      if (layout.shape[i] < 2 || layout.strides[i] == 0) continue;
      dims.push_back({first + i, layout.shape[i], layout.strides[i]});
    }
    return dims;
  }

  std::vector<Dim> ResultDims(int index) const {
    const Operation& operation = *group_.stages[index].operation;
    if (operation.kind != Operation::Kind::kReduction) return DimsOf(index, operation.layout);
    std::vector<Dim> dims;
    const KrLayout& space = operation.space();
    for (int i = 0, own = 0; i < space.ndim; ++i) {
      if (space.shape[i] == 1 || Has(operation.dims, i)) continue;
      while (operation.layout.shape[own] == 1) ++own;
      dims.push_back({roots_[index] + i, space.shape[i], operation.layout.strides[own++]});
    }
    return dims;
  }

  // The node along which a join goes, or -1.
  int JoinedNode(int index) const {
    const Operation& operation = *group_.stages[index].operation;
    if (operation.kind != Operation::Kind::kJoin) return -1;
    return roots_[index] + std::countr_zero(operation.dims);
  }

  bool AddStage(const Operation& operation) {
    const auto is_inside = [&](const Argument& given) { return SourceOf(given) != kNoStage; };
    if (std::ranges::any_of(operation.parameters, is_inside)) return false;
    const auto index = static_cast<int>(roots_.size());
    Stage& stage = group_.stages.emplace_back(Stage{&operation});
    roots_.push_back(forest_.num_nodes());
    families_.push_back(index);
    const KrLayout& space = operation.space();
    for (int i = 0; i < space.ndim; ++i) forest_.Add(space.shape[i]);
    int64_t filled = 0;
    for (const Argument& operand : operation.operands) {
      Access& access = stage.operands.emplace_back(Access{operand.value, operand.layout.dtype});
      if (operation.kind == Operation::Kind::kJoin) {
        access.begin = filled;
        access.end = filled += operand.layout.shape[std::countr_zero(operation.dims)];
      }
      access.source = SourceOf(operand);
      if (access.source == kNoStage) continue;
      if (!Tie(index, operand.layout, access)) return false;
      MakeFamily(access.source, index);
    }
    return true;
  }

  void MakeFamily(int a, int b) {
    std::ranges::replace(families_, int{families_[b]}, int{families_[a]});
  }

  // The layouts alone say what a view has done.
  bool Tie(int index, const KrLayout& view, Access& access) {
    const KrLayout& base = group_.stages[access.source].operation->layout;
    if (view.dtype != base.dtype || CountElements(view) == 0) return false;
    std::vector<Dim> theirs = ResultDims(access.source);
    std::vector<Dim> ours = DimsOf(index, view);
    SortByStride(theirs);
    SortByStride(ours);
    const int joined = JoinedNode(index);
    const int64_t count = DenseCount(theirs);
    if (count != 0 && count == DenseCount(ours) && view.offset == base.offset && joined < 0) {
      return forest_.Unify(NodesOf(theirs), NodesOf(ours));
    }
    int64_t offset = view.offset - base.offset;
    auto next = ours.begin();
    for (const Dim& dim : theirs) {
      const int64_t start = offset / dim.stride;
      offset %= dim.stride;
      if (start < 0 || start >= dim.size) return false;
      if (next == ours.end() || std::abs(next->stride) < dim.stride) {
        access.slices.push_back({dim.node, kNoAxis, start, 0});
        continue;
      }
      const Dim& own = *next++;
      const int64_t step = own.stride / dim.stride;
      const int64_t last = start + (own.size - 1) * step;
      if (own.stride % dim.stride != 0 || last < 0 || last >= dim.size) return false;
      if (own.node == joined) {
        access.slices.push_back({dim.node, own.node, start - access.begin * step, step});
      } else if (own.size != dim.size || step != 1) {
        access.slices.push_back({dim.node, own.node, start, step});
      } else if (!forest_.Unify({dim.node}, {own.node})) {
        return false;
      }
    }
    return offset == 0 && next == ours.end();
  }

  // Stages with no value in common can still share the axes of one shape.
  bool TieStrangers() {
    for (int b = 1; b < std::ssize(roots_); ++b) {
      for (int a = 0; a < b; ++a) {
        const KrLayout& space = group_.stages[a].operation->space();
        if (families_[a] == families_[b] ||
            !SameShape(space, group_.stages[b].operation->space())) {
          continue;
        }
        for (int i = 0; i < space.ndim; ++i) {
          if (!forest_.Unify({roots_[a] + i}, {roots_[b] + i})) return false;
        }
        MakeFamily(a, b);
      }
    }
    return true;
  }

  // Calls `visit(leaf, stride)` for each leaf of a dimension.
  template <typename Visit>
  void ForEachStep(const Dim& dim, const Visit& visit) const {
    int64_t inner = forest_.SizeOf(dim.node);
    forest_.ForEachLeaf(dim.node, [&](int leaf) {
      inner /= forest_.SizeOf(leaf);
      visit(leaf, inner * dim.stride);
    });
  }

  // Each axis goes by its stride in the largest space that has it, and in the last among equals.
  bool NumberAxes() {
    struct Rank {
      int64_t elements = 0;
      int64_t stride = 0;
    };
    std::vector<Rank> ranks(forest_.num_nodes());
    std::vector<int> leaves;
    for (size_t index = 0; index < roots_.size(); ++index) {
      const KrLayout& space = group_.stages[index].operation->space();
      const int64_t elements = CountElements(space);
      for (int i = 0; i < space.ndim; ++i) {
        ForEachStep({roots_[index] + i, 0, space.strides[i]}, [&](int leaf, int64_t stride) {
          if (ranks[leaf].elements == 0) leaves.push_back(leaf);
          if (ranks[leaf].elements > elements) return;
          ranks[leaf] = {elements, stride == 0 ? INT64_MAX : std::abs(stride)};
        });
      }
    }
    if (leaves.size() > kMostAxes) return false;
    std::ranges::sort(leaves, std::greater(),
                      [&](int leaf) { return std::pair(ranks[leaf].stride, -leaf); });
    axis_of_.resize(forest_.num_nodes());
    for (const int leaf : leaves) {
      axis_of_[leaf] = group_.num_axes();
      group_.sizes.push_back(forest_.SizeOf(leaf));
    }
    return true;
  }

  std::vector<int64_t> StridesOf(std::span<const Dim> dims) const {
    std::vector<int64_t> strides(group_.num_axes());
    for (const Dim& dim : dims) {
      ForEachStep(dim, [&](int leaf, int64_t stride) { strides[axis_of_[leaf]] = stride; });
    }
    return strides;
  }

  // Replaces a node by its axis. False if it has several.
  bool Resolve(int& node) const {
    if (node == kNoAxis) return true;
    int count = 0;
    forest_.ForEachLeaf(node, [&](int leaf) {
      node = axis_of_[leaf];
      ++count;
    });
    return count == 1;
  }

  bool Describe(int index) {
    Stage& stage = group_.stages[index];
    const Operation& operation = *stage.operation;
    bool is_sound = true;
    for (int i = 0; i < operation.space().ndim; ++i) {
      forest_.ForEachLeaf(roots_[index] + i, [&](int leaf) {
        const int axis = axis_of_[leaf];
        is_sound = is_sound && !Has(stage.axes, axis);
        stage.axes |= Only(axis);
        const bool is_along = Has(operation.dims, i);
        if (!is_along || operation.kind != Operation::Kind::kReduction) {
          stage.result_axes |= Only(axis);
        }
        if (!is_along) return;
        stage.along.push_back(axis);
        stage.along_dims.push_back(i);
      });
    }
    const bool is_join = operation.kind == Operation::Kind::kJoin;
    if (!is_sound || (is_join && stage.along.size() != 1)) return false;
    for (size_t k = 0; k < stage.operands.size(); ++k) {
      Access& access = stage.operands[k];
      for (Access::Slice& slice : access.slices) {
        if (!Resolve(slice.source_axis) || !Resolve(slice.axis)) return false;
      }
      if (access.source != kNoStage) continue;
      access.strides = StridesOf(DimsOf(index, operation.operands[k].layout));
      if (is_join) access.offset = -access.begin * access.strides[stage.along[0]];
    }
    if (!operation.parameters.empty()) {
      std::vector<Dim> channels;
      if (operation.dims != 0) {
        channels.push_back({roots_[index] + std::countr_zero(operation.dims), 0, 1});
      }
      stage.parameter_strides = StridesOf(channels);
    }
    stage.is_stored = operation.last_use > group_.nodes.back();
    if (stage.is_stored) stage.strides = StridesOf(ResultDims(index));
    return true;
  }

  void FindWholeAxes() {
    AxisSet& whole = group_.whole;
    for (const Stage& stage : group_.stages) {
      whole |= (Only(group_.num_axes()) - 1) & ~stage.axes;
      if (stage.operation->kind == Operation::Kind::kRow) {
        for (const int axis : stage.along) whole |= Only(axis);
      }
      for (const Access& access : stage.operands) {
        if (access.source == kNoStage) continue;
        const Stage& source = group_.stages[access.source];
        whole |= source.axes & ~source.result_axes;
        for (const Access::Slice& slice : access.slices) {
          whole |= Only(slice.source_axis) | (slice.axis != kNoAxis ? Only(slice.axis) : 0);
          group_.has_slices = true;
        }
      }
    }
  }

  Group group_;
  AxisForest forest_;
  std::vector<int> roots_;     // By stage: the node of its first dimension. The others follow.
  std::vector<int> families_;  // By stage: the same for all that values connect.
  std::vector<int> axis_of_;   // By leaf.
};

// Whether everything steps through an axis and the next as it would through one. Those of a
// reduction stay apart, since a device's order of adding may depend on them.
bool CanMerge(const Group& group, int outer) {
  const int inner = outer + 1;
  const auto is_either = [&](int axis) { return axis == outer || axis == inner; };
  const auto follows = [&](const std::vector<int64_t>& strides) {
    return strides.empty() || strides[outer] == strides[inner] * group.sizes[inner];
  };
  for (const Stage& stage : group.stages) {
    if (Has(stage.axes, outer) != Has(stage.axes, inner) || !follows(stage.strides) ||
        !follows(stage.parameter_strides)) {
      return false;
    }
    if (stage.operation->kind != Operation::Kind::kMap &&
        std::ranges::any_of(stage.along, is_either)) {
      return false;
    }
    for (const Access& access : stage.operands) {
      if (!follows(access.strides)) return false;
      for (const Access::Slice& slice : access.slices) {
        if (is_either(slice.axis) || is_either(slice.source_axis)) return false;
      }
    }
  }
  return true;
}

void Merge(Group& group, int outer) {
  const auto drop = [&](std::vector<int64_t>& by_axis) {
    if (!by_axis.empty()) by_axis.erase(by_axis.begin() + outer);
  };
  const auto squeeze = [&](AxisSet& axes) {
    axes = (axes & (Only(outer) - 1)) | (axes >> (outer + 1) << outer);
  };
  const auto renumber = [&](int& axis) { axis -= axis > outer ? 1 : 0; };
  group.sizes[outer + 1] *= group.sizes[outer];
  drop(group.sizes);
  squeeze(group.whole);
  for (Stage& stage : group.stages) {
    squeeze(stage.axes);
    squeeze(stage.result_axes);
    std::ranges::for_each(stage.along, renumber);
    drop(stage.strides);
    drop(stage.parameter_strides);
    for (Access& access : stage.operands) {
      drop(access.strides);
      for (Access::Slice& slice : access.slices) {
        renumber(slice.axis);
        renumber(slice.source_axis);
      }
    }
  }
}

}  // namespace

std::optional<Group> FormGroup(Operations operations) {
  std::optional<Group> group = Binder().Run(operations);
  if (!group) return {};
  for (int outer = group->num_axes() - 2; outer >= 0; --outer) {
    if (CanMerge(*group, outer)) Merge(*group, outer);
  }
  FindHazards(*group);
  return group;
}

}  // namespace keyrail::fusion
