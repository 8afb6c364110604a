#include "plugins/graph/compile/loans.h"

#include <algorithm>

#include "plugins/graph/passes/calls.h"
#include "plugins/graph/passes/effects.h"

namespace keyrail::graph {
namespace {

class LoanPlanner {
 public:
  explicit LoanPlanner(Draft& draft)
      : draft_(draft),
        concrete_(draft.concrete),
        graph_(draft.graph()),
        made_at_(graph_.values.size(), kNobody),
        accessed_at_(graph_.values.size(), kNobody) {}

  void Run() {
    for (int32_t time = 0; time < draft_.num_steps(); ++time) {
      draft_.ForEachNodeAt(time, [&](int32_t index) {
        if (!draft_.IsTransparent(index) || MayRaise(graph_, graph_.nodes[index])) barrier_ = time;
      });
      if (draft_.StepAt(time).kind == Step::Kind::kCopy) TryToSpare(time);
      draft_.ForEachNodeAt(time, [&](int32_t index) {
        const Node& node = graph_.nodes[index];
        if (HasTag(node.op, KR_OP_VIEW)) return;
        ForEachReference(node.args, [&](ValueId id) { accessed_at_[concrete_.BaseOf(id)] = time; });
        ForEachReference(node.results, [&](ValueId id) { made_at_[id] = time; });
      });
    }
  }

 private:
  void TryToSpare(int32_t time) {
    Step& copy = draft_.StepAt(time);
    const auto to = static_cast<ValueId>(copy.args[0].as.i);
    const auto from = static_cast<ValueId>(copy.args[1].as.i);
    const ValueId result = concrete_.BaseOf(from);
    const int32_t birth = made_at_[result];
    if (birth <= barrier_ || !MayLend(to) || accessed_at_[to] > birth ||
        concrete_.LastUseOfStorage(result) > time) {
      return;
    }
    const KrLayout layout = concrete_.LayoutOf(result);
    const double bytes = StorageBytes(layout);
    if (bytes == 0 || bytes != ElementBytes(layout) || !LiesLike(to, layout) ||
        !SameLayout(concrete_.LayoutOf(from), layout) ||
        graph_.values[to].device != graph_.values[result].device) {
      return;
    }
    const Part* part = draft_.StepAt(birth).part;
    if (part != nullptr ? !MayWriteOver(*part, to, layout) : !draft_.CanRedirect(birth)) return;
    draft_.Settle(result, birth, {.lender = to});
    copy.kind = Step::Kind::kWriteBack;
  }

  // A copy to a source that overlaps another is not transparent, so that is ruled out already.
  bool MayLend(ValueId id) const {
    const ValueInfo& info = graph_.values[id];
    if (info.producer != kNobody) return false;
    const Source& source = graph_.sources[info.source];
    return source.IsGuarded() && !source.uses_offset;
  }

  bool LiesLike(ValueId id, const KrLayout& result) {
    KrLayout layout = concrete_.LayoutOf(id);
    layout.offset = result.offset;
    return layout.ndim == result.ndim && SameLayout(layout, result);
  }

  // A view that has the source's own shape and strides is the very same elements.
  bool MayWriteOver(const Part& part, ValueId source, const KrLayout& result) {
    int readings = 0;
    for (const Part::Port& input : part.inputs) {
      if (concrete_.BaseOf(input.id) != source) continue;
      if (++readings > 1 || !LiesLike(input.id, result)) return false;
    }
    return part.in_place && !part.writes;
  }

  Draft& draft_;
  ConcreteGraph& concrete_;
  const Graph& graph_;
  std::vector<int32_t> made_at_;
  std::vector<int32_t> accessed_at_;  // By base.
  // The last step that may fail for its data or look at a source. No write may move before it.
  int32_t barrier_ = kNobody;
};

}  // namespace

void PlanLoans(Draft& draft) {
  if (std::ranges::any_of(draft.graph().sources, &Source::written)) LoanPlanner(draft).Run();
}

}  // namespace keyrail::graph
