#include "libs/fusion/epilogue.h"

#include <numeric>

namespace keyrail::fusion {
namespace {

// These keep compiling linear in the size of the graph.
constexpr size_t kMostEpilogueNodes = 24;
constexpr int32_t kFurthestEpilogueNode = 64;

// The places of the axes of `view`, if it has every element of `base` once.
std::optional<std::vector<int64_t>> PlacesOfView(const KrLayout& view, const KrLayout& base,
                                                 const std::vector<int64_t>& places) {
  if (CountElements(view) != CountElements(base) || view.offset != base.offset) return {};
  struct Run {
    int64_t stride;
    int64_t size;
    int64_t place;
  };
  // Axes that are neighbours both in memory and in the grid may be split anywhere.
  std::vector<Run> axes;
  for (int i = 0; i < base.ndim; ++i) {
    if (base.shape[i] > 1) axes.push_back({base.strides[i], base.shape[i], places[i]});
  }
  std::ranges::sort(axes, {}, &Run::stride);
  std::vector<Run> runs;
  for (const Run& axis : axes) {
    if (!runs.empty() && axis.stride == runs.back().stride * runs.back().size &&
        axis.place == runs.back().place * runs.back().size) {
      runs.back().size *= axis.size;
    } else {
      runs.push_back(axis);
    }
  }
  std::vector<int> order(view.ndim);
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order, {}, [&](int i) { return view.strides[i]; });
  std::vector<int64_t> found(view.ndim);
  auto run = runs.begin();
  for (const int i : order) {
    const int64_t size = view.shape[i];
    if (size == 1) continue;
    if (run == runs.end() || view.strides[i] != run->stride || run->size % size != 0) return {};
    found[i] = run->place;
    *run = {run->stride * size, run->size / size, run->place * size};
    if (run->size == 1) ++run;
  }
  return found;
}

bool CoverAlike(const Arrangement& a, const Arrangement& b) {
  for (size_t i = 0; a.shape == b.shape && i < a.shape.size(); ++i) {
    if (a.shape[i] > 1 && a.places[i] != b.places[i]) return false;
  }
  return a.shape == b.shape;
}

class EpilogueFinder {
 public:
  EpilogueFinder(GraphView graph, const Head& head, const Applies& applies)
      : graph_(graph), head_(head), applies_(applies) {
    inner_.emplace(head.value, Inner{0, head.arrangement});
  }

  Epilogue Run() {
    Epilogue whole = {.result = head_.value, .arrangement = head_.arrangement};
    // The last use of every value so far but the newest, and of the newest.
    int32_t needed_until = -1;
    int32_t newest_until = head_.is_operand ? head_.node : graph_.ValueAt(head_.value).last_use;
    const int32_t end = std::min(graph_.num_nodes(), head_.node + kFurthestEpilogueNode);
    for (int32_t index = head_.node + (head_.is_operand ? 0 : 1);
         index < end && index <= std::max(needed_until, newest_until) &&
         nodes_.size() < kMostEpilogueNodes;
         ++index) {
      const KrGraphNode node = graph_.NodeAt(index);
      if ((node.flags & KR_NODE_OFFERED) == 0 || HasTag(node.op, KR_OP_MUTATES)) break;
      const std::span<const KrValue> args(node.args, node.op->schema->num_args);
      const auto is_read = [&](const auto& entry) { return Mentions(args, entry.first); };
      if (std::ranges::none_of(inner_, is_read)) continue;
      if (!graph_.IsFree(index, node) || node.op->schema->num_results != 1 ||
          node.results[0].tag != KR_GRAPH_VALUE) {
        break;
      }
      const bool is_view = HasTag(node.op, KR_OP_VIEW);
      if (!(is_view ? AddView(node) : AddCall(index, node))) break;
      nodes_.push_back(index);
      if (is_view) continue;
      if (head_.is_operand) inner_.erase(head_.value);
      const Epilogue::Call& call = calls_.back();
      const KrGraphValue result = graph_.ValueAt(call.result);
      needed_until = std::max(needed_until, std::exchange(newest_until, result.last_use));
      if (needed_until <= index && call.arrangement.StridesOf(result.layout)) {
        whole = {nodes_, calls_, call.result, call.arrangement};
      }
    }
    return whole;
  }

 private:
  struct Inner {
    int call;
    Arrangement arrangement;
  };

  const Inner* Find(const KrValue& term) const {
    if (term.tag != KR_GRAPH_VALUE) return nullptr;
    const auto entry = inner_.find(static_cast<int32_t>(term.as.i));
    return entry != inner_.end() ? &entry->second : nullptr;
  }

  bool AddView(const KrGraphNode& node) {
    const Inner* from = Find(node.args[0]);
    if (from == nullptr) return false;
    const KrLayout base = graph_.ValueAt(node.args[0].as.i).layout;
    const KrLayout view = graph_.ValueAt(node.results[0].as.i).layout;
    auto places = PlacesOfView(view, base, from->arrangement.places);
    if (!places || view.dtype != base.dtype) return false;
    Arrangement arrangement = {
        from->arrangement.grid, {view.shape, view.shape + view.ndim}, std::move(*places)};
    inner_.emplace(node.results[0].as.i, Inner{from->call, std::move(arrangement)});
    return true;
  }

  bool AddCall(int32_t index, const KrGraphNode& node) {
    if (!applies_(index, node)) return false;
    Epilogue::Call call = {index, static_cast<int32_t>(node.results[0].as.i)};
    const int num_args = node.op->schema->num_args;
    for (int i = 0; i < num_args; ++i) {
      const Inner* inner = Find(node.args[i]);
      if (inner == nullptr) continue;
      if (call.inner.empty()) call.arrangement = inner->arrangement;
      if (!CoverAlike(call.arrangement, inner->arrangement)) return false;
      call.inner[i] = inner->call;
    }
    const KrLayout result = graph_.ValueAt(call.result).layout;
    const Arrangement& arrangement = call.arrangement;
    if (call.inner.empty() ||
        !std::ranges::equal(arrangement.shape, std::span(result.shape, result.ndim))) {
      return false;
    }
    const bool is_batch_norm = node.op == "batch_norm"_op.get();
    if (is_batch_norm || node.op == "layer_norm"_op.get()) {
      if (call.inner.rbegin()->first != 0) return false;
      if (!arrangement.HasColsAt(is_batch_norm ? 1 : result.ndim - 1)) return false;
    } else {
      for (int i = 0; i < num_args; ++i) {
        if (node.args[i].tag != KR_GRAPH_VALUE || call.inner.contains(i)) continue;
        if (!arrangement.StridesOf(graph_.ValueAt(node.args[i].as.i).layout)) return false;
      }
    }
    inner_.emplace(call.result, Inner{static_cast<int>(calls_.size()) + 1, arrangement});
    calls_.push_back(std::move(call));
    return true;
  }

  GraphView graph_;
  const Head& head_;
  const Applies& applies_;
  std::map<int32_t, Inner> inner_;  // By value.
  std::vector<int32_t> nodes_;
  std::vector<Epilogue::Call> calls_;
};

}  // namespace

std::optional<GridStrides> Arrangement::StridesOf(const KrLayout& layout) const {
  const int64_t bounds[] = {1, grid.cols, grid.cols * grid.rows,
                            grid.cols * grid.rows * grid.images};
  const int added = static_cast<int>(shape.size()) - layout.ndim;
  const auto stride_of = [&](int axis) {
    return axis < added || layout.shape[axis - added] == 1 ? 0 : layout.strides[axis - added];
  };
  int64_t strides[3] = {};
  for (int level = 0; level < 3; ++level) {
    const int64_t unit = bounds[level];
    // The axis in which one step of this level lies gives its stride, and the others have to agree.
    for (const bool decides : {true, false}) {
      for (int axis = 0; axis < std::ssize(shape); ++axis) {
        const int64_t place = places[axis];
        const int64_t step = std::max(place, unit);
        if (step >= std::min(place * shape[axis], bounds[level + 1])) continue;
        if (step % place != 0 || step % unit != 0) return {};
        const int64_t stride = stride_of(axis) * (step / place);
        if (decides && step == unit) strides[level] = stride;
        if (!decides && stride != strides[level] * (step / unit)) return {};
      }
    }
  }
  return GridStrides{strides[2], strides[1], strides[0]};
}

Epilogue FindEpilogue(GraphView graph, const Head& head, const Applies& applies) {
  return EpilogueFinder(graph, head, applies).Run();
}

bool Mentions(std::span<const KrValue> terms, int32_t value) {
  return std::ranges::any_of(terms, [&](const KrValue& term) {
    return term.tag == KR_GRAPH_VALUE ? term.as.i == value : Mentions(ItemsOf(term), value);
  });
}

}  // namespace keyrail::fusion
