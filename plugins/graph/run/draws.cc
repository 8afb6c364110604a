#include "plugins/graph/run/draws.h"

#include <algorithm>
#include <optional>
#include <string_view>

#include "libs/contracts/keys.h"
#include "libs/hash_table/hash_table.h"
#include "plugins/graph/passes/effects.h"

namespace keyrail::graph {
namespace {

bool IsDraw(const Node& node) {
  const std::string_view name = node.op->name;
  return name.starts_with("random_") || name.starts_with("dropout");
}

// Whether it is `[1:]` or `[1:2]`, which picks the number of draws from a state.
bool PicksCount(const KrValue& index) {
  if (index.tag != KR_LIST || index.count != 1 || index.as.items[0].tag != KR_SLICE) return false;
  const KrValue* bounds = index.as.items[0].as.items;
  const auto is = [](const KrValue& x, int64_t n) { return x.tag == KR_INT && x.as.i == n; };
  return is(bounds[0], 1) && (bounds[1].tag == KR_NONE || is(bounds[1], 2)) &&
         (bounds[2].tag == KR_NONE || is(bounds[2], 1));
}

// Follows one source through the nodes.
class Counter {
 public:
  Counter(const Graph& graph, const Source& source)
      : graph_(graph), index_(graph.values[source.value].source) {
    itself_.insert(source.value);
  }

  // None if it needs no copy, or if the graph does more to it than draw.
  std::optional<int64_t> Count() {
    const bool draws = std::ranges::any_of(graph_.nodes, IsDraw);
    for (const Node& node : graph_.nodes) {
      if (FollowDraw(node) || FollowWriteBack(node) || (draws && FollowCount(node))) continue;
      if (Disturbs(node)) return std::nullopt;
    }
    bool is_returned = false;
    ForEachReference(graph_.outputs, [&](ValueId id) { is_returned |= IsOnSource(id); });
    return is_written_back_ && !is_returned ? std::optional(now_) : std::nullopt;
  }

 private:
  static ValueId IdOf(const KrValue& term) {
    return term.tag == kReference ? static_cast<ValueId>(term.as.i) : kNobody;
  }
  bool IsOnSource(ValueId id) const { return graph_.values[id].source == index_; }

  bool FollowDraw(const Node& node) {
    const bool is_pure = node.op->schema->origin == "take_draws_"_op.get();
    if ((!is_pure && node.op != "take_draws_"_op.get()) || node.args[1].tag != KR_INT ||
        node.args[2].tag != KR_NONE) {
      return false;
    }
    const ValueId state = IdOf(node.args[0]);
    const bool is_itself = itself_.contains(state);
    if (!is_itself && !(is_pure && copies_.contains(state))) return false;
    int64_t after = 0;
    if (__builtin_add_overflow(is_itself ? now_ : copies_.at(state), node.args[1].as.i, &after)) {
      return false;
    }
    (is_pure ? copies_[IdOf(node.results[1])] : now_) = after;
    return true;
  }

  bool FollowWriteBack(const Node& node) {
    if (node.op != "copy_"_op.get() || !itself_.contains(IdOf(node.args[0])) ||
        !copies_.contains(IdOf(node.args[1]))) {
      return false;
    }
    now_ = copies_.at(IdOf(node.args[1]));
    itself_.insert(IdOf(node.results[0]));
    is_written_back_ = true;
    return true;
  }

  // Files of format 1 count a draw by `state[1:] += 1`, or by its functional form.
  bool FollowCount(const Node& node) {
    if (node.args.size() < 2 || node.results.size() != 1) return false;
    const KrSchema& schema = *node.op->schema;
    const KrOp* origin = schema.form == KR_FORM_PLAIN ? node.op : schema.origin;
    const ValueId first = IdOf(node.args[0]);
    const ValueId result = IdOf(node.results[0]);
    const bool is_state = itself_.contains(first) || copies_.contains(first);
    if (origin == "slice"_op.get() && is_state && PicksCount(node.args[1])) {
      if (node.op == "slice"_op.get() && itself_.contains(first)) {
        own_counts_.insert(result);
      } else {
        counts_[result] = itself_.contains(first) ? now_ : copies_.at(first);
      }
      return true;
    }
    if (node.op == "slice_scatter"_op.get() && is_state && counts_.contains(IdOf(node.args[1])) &&
        PicksCount(node.args[2])) {
      copies_[result] = counts_.at(IdOf(node.args[1]));
      return true;
    }
    const bool is_own = own_counts_.contains(first);
    if (origin != "add"_op.get() || node.args[1].tag != KR_INT || node.args[1].as.i != 1)
      return false;
    if (node.op == "add"_op.get() && (is_own || counts_.contains(first))) {
      const int64_t after = (is_own ? now_ : counts_.at(first)) + 1;
      counts_[result] = after;
      return true;
    }
    if (schema.form != KR_FORM_IN_PLACE || !is_own) return false;
    ++now_;
    own_counts_.insert(result);
    is_written_back_ = true;
    return true;
  }

  // Whether it may change the source or a copy in some other way. It notes views of the copies.
  bool Disturbs(const Node& node) {
    const auto is_on_copy = [&](ValueId id) {
      return copies_.contains(id) || counts_.contains(id) || views_.contains(id);
    };
    bool found = false;
    const auto note = [&](ValueId id) { found |= IsOnSource(id) || is_on_copy(id); };
    ForEachWrittenValue(node, note);
    if (HasTag(node.op, KR_OP_IN_PLACE_VIEW)) ForEachReference(node.args, note);
    if (HasTag(node.op, KR_OP_VIEW)) {
      bool views_copy = false;
      ForEachReference(node.args, [&](ValueId id) { views_copy |= is_on_copy(id); });
      if (views_copy) ForEachReference(node.results, [&](ValueId id) { views_.insert(id); });
    }
    return found;
  }

  const Graph& graph_;
  const int32_t index_;
  HashSet<ValueId> itself_;           // The values that are the source.
  HashMap<ValueId, int64_t> copies_;  // With the draws that each is ahead of the run's start.
  int64_t now_ = 0;                   // The same for the source.
  HashSet<ValueId> views_;            // Of the copies.
  HashSet<ValueId> own_counts_;       // Views of the source's count.
  HashMap<ValueId, int64_t> counts_;  // Copies of that count, with how far each is ahead.
  bool is_written_back_ = false;
};

// Only a functionalized function around the run has to know, since it may hold a newer state.
uint64_t KeysThatSeeNothing() { return ~keys::kFunctional.mask(); }

}  // namespace

std::vector<DrawCount> CountDraws(const Graph& graph) {
  std::vector<DrawCount> counts;
  for (const Source& source : graph.sources) {
    const ValueInfo& info = graph.values[source.value];
    if (!source.written || source.relaid || source.uses_offset ||
        source.placement.leader != kNobody || info.layout.dtype != KR_DTYPE_INT64 ||
        info.layout.ndim != 1 || info.shape()[0] != 2 || info.strides()[0] != 1) {
      continue;
    }
    if (const auto count = Counter(graph, source).Count()) counts.push_back({source.value, *count});
  }
  return counts;
}

void TakenDraws::Take(std::span<const DrawCount> counts, std::span<Tensor> slots) {
  // A trace records the nodes as they are, and fake mode changes no real tensor.
  if (counts.empty() || (api->keys_active() & (keys::kProxy.mask() | keys::kFake.mask())) != 0) {
    return;
  }
  const ExcludeScope unseen(KeysThatSeeNothing());
  taken_.reserve(counts.size());
  for (const auto& [state, count] : counts) {
    Tensor& slot = slots[state];
    if (!HasData(slot.get()) || slot->keys != 0) continue;
    taken_.push_back({slot, count, "take_draws_"_op(slot, count)});
    slot = taken_.back().copy;
    slot->storage->version = 0;
  }
}

TakenDraws::~TakenDraws() {
  for (const Taken& taken : taken_) {
    if (taken.copy->storage->version != 0) continue;
    api->error_free(Protect([&] {
      const ExcludeScope unseen(KeysThatSeeNothing());
      "take_draws_"_op(taken.state, taken.count, taken.copy);
    }));
  }
}

}  // namespace keyrail::graph
