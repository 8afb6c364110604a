// A compiled plan while its memory is being planned, and the questions that the planners share.
#pragma once

#include <map>
#include <span>
#include <utility>
#include <vector>

#include "plugins/graph/compile/compiled_plan.h"
#include "plugins/graph/compile/concrete_graph.h"

namespace keyrail::graph {

// The size of the storage that a new tensor would get, or 0 if data decides it. A double, since a
// graph may name sizes that no integer holds.
double StorageBytes(const KrLayout& layout);
// The same for the elements that a kernel would read: one that is broadcast counts once.
double ElementBytes(const KrLayout& layout);

// Time is counted in steps, so all the nodes of a part happen at once.
class Draft {
 public:
  Draft(ConcreteGraph& concrete, CompiledPlan& plan) : concrete(concrete), plan(plan) {}

  const Graph& graph() const { return concrete.graph(); }
  int32_t num_steps() const { return static_cast<int32_t>(plan.schedule.steps.size()); }
  Step& StepAt(int32_t time) { return plan.schedule.steps[time]; }

  // Calls `visit(int32_t index)` on each node that runs at that time.
  template <typename Visit>
  void ForEachNodeAt(int32_t time, const Visit& visit) {
    const Step& step = StepAt(time);
    if (step.part != nullptr) {
      for (const int32_t index : step.part->nodes) visit(index);
    } else if (step.kind != Step::Kind::kSkip) {
      visit(time);
    }
  }

  // Whether the node does only what its arguments show, wherever they lie, and keeps none of them.
  bool IsTransparent(int32_t index);
  // Whether the step is a single call that can write its result to a given tensor, at no cost.
  bool CanRedirect(int32_t time);

  ValueId LenderOf(ValueId id) const {
    return plan.homes.empty() ? kNobody : plan.homes[id].lender;
  }
  // `id` is made at `time`, by a part or by a call that can be redirected.
  void Settle(ValueId id, int32_t time, const Home& home);

  ConcreteGraph& concrete;
  CompiledPlan& plan;

 private:
  std::map<std::pair<const KrOp*, const KrDevice*>, bool> writes_out_;
};

}  // namespace keyrail::graph
