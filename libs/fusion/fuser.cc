#include "libs/fusion/fuser.h"

#include <deque>
#include <list>

#include "libs/fusion/memory_budget.h"

namespace keyrail::fusion {
namespace {

// What starts a part, unless the emitter saves launches, and what becomes one only to save memory.
constexpr int64_t kFewestElements = 4096;
constexpr size_t kMostOperations = 64;
// These two keep compiling linear in the size of the graph.
constexpr size_t kMostOpenDrafts = 8;
constexpr int32_t kLongestGap = 256;
// Storing a value that is this much smaller than its reader costs little, and leaves the reader
// free to be cut along the axes that the value lacks.
constexpr int64_t kWidestBroadcast = 4;

// Operations, in order, whose values no other node has read so far.
using Draft = std::vector<const Operation*>;

bool IsView(const Operation* operation) { return operation->kind == Operation::Kind::kView; }

bool IsReadBy(const Draft& draft, std::span<const KrValue> terms) {
  return std::ranges::any_of(terms, [&](const KrValue& term) {
    return term.tag == KR_GRAPH_VALUE ? Makes(draft, term.as.i) : IsReadBy(draft, ItemsOf(term));
  });
}

int64_t LargestSpace(const Draft& draft) {
  int64_t largest = 0;
  for (const Operation* operation : draft) {
    if (!IsView(operation)) largest = std::max(largest, CountElements(operation->space()));
  }
  return largest;
}

Draft Merged(const Draft& a, const Draft& b) {
  Draft both;
  std::ranges::merge(a, b, std::back_inserter(both), {}, &Operation::node, &Operation::node);
  return both;
}

// Without the views of other parts' values, and those that no operation follows.
Draft Trimmed(Operations operations) {
  Draft draft;
  for (const Operation* operation : operations) {
    if (!IsView(operation) || Makes(draft, operation->base)) draft.push_back(operation);
  }
  while (!draft.empty() && IsView(draft.back())) draft.pop_back();
  return draft;
}

int64_t StoredElements(Operations operations) {
  int64_t count = 0;
  for (const Operation* operation : operations) {
    if (IsView(operation) || operation->last_use <= operations.back()->node) continue;
    count += CountElements(operation->layout);
  }
  return count;
}

// Whether one pass for both would read much less than a pass for each.
bool ShareAnInput(const Draft& a, const Draft& b) {
  const int64_t size = LargestSpace(a);
  if (size != LargestSpace(b)) return false;
  const auto is_read_by_b = [&](const Argument& input) {
    return CountElements(input.layout) == size && std::ranges::any_of(b, [&](const auto* other) {
             return std::ranges::count(other->operands, input.value, &Argument::value) > 0;
           });
  };
  return std::ranges::any_of(
      a, [&](const auto* own) { return std::ranges::any_of(own->operands, is_read_by_b); });
}

// Goes through the nodes in order. An operation joins the drafts that it reads from. Any other
// reader closes a draft, since a part runs at the place of its last node.
class Fuser {
 public:
  Fuser(GraphView graph, const KrDevice* device, Emitter& emitter)
      : graph_(graph),
        device_(device),
        emitter_(emitter),
        fewest_elements_(emitter.SavesLaunches() ? 1 : kFewestElements) {}

  void Run() {
    for (int32_t index = 0; index < graph_.num_nodes(); ++index) {
      const KrGraphNode node = graph_.NodeAt(index);
      const bool is_barrier = (node.flags & KR_NODE_OFFERED) == 0 || HasTag(node.op, KR_OP_MUTATES);
      const std::span<const KrValue> args(node.args, is_barrier ? 0 : node.op->schema->num_args);
      const bool is_lean = !is_barrier && Consider(index, node, args);
      if (open_.empty()) continue;
      if (is_lean || HasTag(node.op, KR_OP_VIEW)) budget().MarkLean(index);
      CloseIf([&](const Draft& draft) {
        const int32_t gap = index - draft.back()->node;
        return gap > 0 && (is_barrier || gap > kLongestGap || open_.size() > kMostOpenDrafts ||
                           IsReadBy(draft, args));
      });
    }
    CloseIf([](const Draft&) { return true; });
  }

 private:
  MemoryBudget& budget() { return budget_ ? *budget_ : budget_.emplace(graph_, device_); }

  // Whether the node is now in a draft.
  bool Consider(int32_t index, const KrGraphNode& node, std::span<const KrValue> args) {
    std::vector<std::list<Draft>::iterator> sources;
    for (auto draft = open_.begin(); draft != open_.end(); ++draft) {
      if (IsReadBy(*draft, args)) sources.push_back(draft);
    }
    if (sources.empty() && HasTag(node.op, KR_OP_VIEW)) return false;
    std::optional<Operation> found = OperationOf(graph_, index, node);
    if (!found) return false;
    const int64_t size = CountElements(found->space());
    if (sources.empty() && size < fewest_elements_) return false;
    if (!IsView(&*found) && !emitter_.Knows(*found, node)) return false;
    const Operation* operation = &operations_.emplace_back(std::move(*found));
    if (IsView(operation)) {
      if (sources[0]->size() >= kMostOperations) return false;
      sources[0]->push_back(operation);
      return true;
    }
    std::ranges::sort(sources, std::greater(), [](auto draft) {
      return std::pair(LargestSpace(*draft), draft->back()->node);
    });
    Draft joined = {operation};
    // A join repeats nothing, however small an operand is.
    const bool takes_any_size =
        operation->kind == Operation::Kind::kJoin && emitter_.SavesLaunches();
    for (const auto source : sources) {
      if (!takes_any_size && LargestSpace(*source) * kWidestBroadcast < size) break;
      Draft both = Merged(*source, joined);
      if (Fits(both)) {
        joined = std::move(both);
        open_.erase(source);
      } else if (joined.size() == 1) {
        joined = CutBefore(both, *source);
      }
    }
    if (joined.size() == 1 && size < fewest_elements_) return false;
    open_.push_back(std::move(joined));
    return true;
  }

  bool Fits(const Draft& draft) const {
    if (draft.size() > kMostOperations) return false;
    // The commonest case needs no group. If the device refuses it in the end, it is split.
    const auto is_plain = [&](const Operation* operation) {
      return operation->kind == Operation::Kind::kMap && operation->parameters.empty() &&
             SameShape(operation->layout, draft[0]->layout);
    };
    if (std::ranges::all_of(draft, is_plain)) return true;
    const std::optional<Group> group = FormGroup(draft);
    return group && emitter_.CanRun(*group);
  }

  // `both` is `source` and a reader that does not fit it. Moves the end of `source` to the reader
  // if less is then stored, as when that end has a broadcast. Gives what the reader is in.
  Draft CutBefore(Operations both, Draft& source) {
    int64_t least = StoredElements(source) + StoredElements(both.last(1));
    size_t best = source.size();
    for (size_t cut = 1; cut < source.size(); ++cut) {
      const int64_t stored = StoredElements(both.first(cut)) + StoredElements(both.subspan(cut));
      if (stored >= least || !Fits(Trimmed(both.subspan(cut)))) continue;
      least = stored;
      best = cut;
    }
    // What is left of it has to close now, as the nodes that were cut off have read it.
    if (best < source.size()) cut_short_ = &source;
    source.resize(best);
    return Trimmed(both.subspan(best));
  }

  template <typename Condition>
  void CloseIf(const Condition& condition) {
    std::list<Draft> closed;
    for (auto next = open_.begin(); next != open_.end();) {
      const auto draft = next++;
      if (&*draft == cut_short_ || condition(*draft)) closed.splice(closed.end(), open_, draft);
    }
    const Draft* const cut_short = std::exchange(cut_short_, nullptr);
    while (!closed.empty()) {
      Draft draft = std::move(closed.front());
      closed.pop_front();
      for (auto next = closed.begin(); cut_short == nullptr && next != closed.end();) {
        const auto other = next++;
        if (!ShareAnInput(draft, *other)) continue;
        Draft both = Merged(draft, *other);
        if (!Fits(Trimmed(both))) continue;
        draft = std::move(both);
        closed.erase(other);
      }
      std::vector<int32_t> wanted;
      for (const std::list<Draft>* others : {&open_, &closed}) {
        for (const Draft& other : *others) {
          for (const Operation* operation : other) {
            for (const Argument& input : operation->operands) wanted.push_back(input.value);
            for (const Argument& input : operation->parameters) wanted.push_back(input.value);
          }
        }
      }
      EmitOrSplit(Trimmed(draft), wanted);
    }
  }

  bool MayStandAlone(const Operation& operation) const {
    if (operation.kind == Operation::Kind::kJoin) {
      return emitter_.SavesLaunches() && operation.operands.size() > 1;
    }
    return operation.kind == Operation::Kind::kMap &&
           CountElements(operation.layout) >= kFewestElements;
  }

  void EmitOrSplit(Operations operations, std::span<const int32_t> wanted) {
    if (operations.empty() || StoredElements(operations) == 0) return;
    const bool is_single = operations.size() == 1;
    if (is_single && !MayStandAlone(*operations[0])) return;
    if (std::optional<Group> group = FormGroup(operations); group && emitter_.CanRun(*group)) {
      group->is_in_place = group->is_in_place && emitter_.RunsInPlace(*group);
      if (budget().Admit(*group, wanted)) return emitter_.Emit(*group);
    }
    if (is_single) return;
    // At the widest gap, or else in the middle.
    const auto gap = [&](size_t i) { return operations[i]->node - operations[i - 1]->node; };
    size_t cut = operations.size() / 2;
    for (size_t i = 1; i < operations.size(); ++i) cut = gap(i) > gap(cut) ? i : cut;
    EmitOrSplit(Trimmed(operations.first(cut)), wanted);
    EmitOrSplit(Trimmed(operations.subspan(cut)), wanted);
  }

  GraphView graph_;
  const KrDevice* device_;
  Emitter& emitter_;
  int64_t fewest_elements_;
  std::optional<MemoryBudget> budget_;
  std::deque<Operation> operations_;
  std::list<Draft> open_;
  const Draft* cut_short_ = nullptr;
};

}  // namespace

void Fuse(GraphView graph, const KrDevice* device, Emitter& emitter) {
  Fuser(graph, device, emitter).Run();
}

}  // namespace keyrail::fusion
