#include "plugins/graph/compile/compiled_plan.h"

#include <algorithm>
#include <numeric>

#include "plugins/graph/compile/loans.h"
#include "plugins/graph/compile/offer.h"
#include "plugins/graph/compile/packing.h"

namespace keyrail::graph {
namespace {

using Kind = Step::Kind;

// By value: the step after which it is released, or the number of steps. A part needs its inputs
// until it runs, which may be after the last node that used to.
std::vector<int32_t> FindDeaths(const ConcreteGraph& concrete, const std::deque<Part>& parts) {
  const Graph& graph = concrete.graph();
  std::vector<int32_t> deaths(graph.values.size());
  for (ValueId id = 0; id < std::ssize(deaths); ++id) deaths[id] = concrete.LastUseOf(id);
  for (const Part& part : parts) {
    const auto keep = [&](ValueId id) { deaths[id] = std::max(deaths[id], part.nodes.back()); };
    for (const int32_t index : part.nodes) {
      ForEachReference(graph.nodes[index].args, keep);
      ForEachReference(graph.nodes[index].results, keep);
    }
  }
  return deaths;
}

// A kept value is restored by way of its base, which so has to last as long as its views.
void ProlongKept(const ConcreteGraph& concrete, const std::vector<KeptValue>& kept,
                 std::vector<int32_t>& deaths) {
  std::vector<bool> is_kept(deaths.size());
  for (const KeptValue& value : kept) is_kept[value.id] = true;
  for (ValueId id = 0; id < std::ssize(deaths); ++id) {
    const ValueId base = concrete.BaseOf(id);
    if (is_kept[base]) deaths[base] = std::max(deaths[base], deaths[id]);
  }
}

void ScheduleDeaths(const std::vector<int32_t>& deaths, Schedule& schedule) {
  std::vector<int32_t> starts(schedule.steps.size() + 2);
  for (const int32_t death : deaths) ++starts[death + 1];
  for (size_t i = 0; i < schedule.steps.size(); ++i) schedule.steps[i].num_dying = starts[i + 1];
  std::partial_sum(starts.begin(), starts.end(), starts.begin());
  schedule.dying.resize(deaths.size());
  for (ValueId id = 0; id < std::ssize(deaths); ++id) schedule.dying[starts[deaths[id]]++] = id;
}

// The plain plan writes some pure results over their bases, which no device was told. That must not
// happen to what a part has yet to read, or to a source that a part may write to.
void WithdrawWritesInPlace(const ConcreteGraph& concrete, const std::deque<Part>& parts,
                           std::vector<Step>& steps) {
  const auto base_of = [&](const Step& step) {
    return concrete.BaseOf(static_cast<ValueId>(step.args[step.base].as.i));
  };
  for (const Part& part : parts) {
    for (int32_t index = part.nodes.front(); index < part.nodes.back(); ++index) {
      Step& step = steps[index];
      if (step.kind != Kind::kInPlace) continue;
      const auto is_base = [&](const Part::Port& input) {
        return concrete.BaseOf(input.id) == base_of(step);
      };
      if (std::ranges::any_of(part.inputs, is_base)) step.kind = Kind::kGeneral;
    }
  }
  if (std::ranges::none_of(parts, &Part::writes)) return;
  for (Step& step : steps) {
    if (step.kind == Kind::kInPlace && concrete.graph().values[base_of(step)].producer == kNobody) {
      step.kind = Kind::kGeneral;
    }
  }
}

std::shared_ptr<CompiledPlan> CompileExpansion(Expansion expansion, Bindings& bindings) {
  Graph& graph = Unwrap<Graph>(expansion.graph.get());
  const Schedule& plain = PlanOf(graph).plain;
  std::shared_ptr<CompiledPlan> plan = Compile(graph, plain, bindings);
  if (plan->expansion.graph) {
    for (int32_t& origin : plan->expansion.origins) origin = expansion.origins[origin];
    return plan;
  }
  // The whole graph holds these, and shows them to a collector of cycles.
  for (Source& source : graph.sources) source.tensor = nullptr;
  std::erase_if(graph.held, [](const Value& value) { return value->tag == KR_OBJECT; });
  plan->expansion = std::move(expansion);
  return plan;
}

}  // namespace

std::shared_ptr<CompiledPlan> Compile(const Graph& graph, const Schedule& plain, Bindings& bindings,
                                      Effort effort) {
  auto plan = std::make_shared<CompiledPlan>();
  ConcreteGraph concrete(graph, bindings, plan->arena);
  if (effort == Effort::kAll) {
    Taken taken = OfferToDevices(concrete);
    plan->parts = std::move(taken.parts);
    plan->kept = std::move(taken.kept);
    if (Expansion expansion = Expand(concrete, plan->parts); expansion.graph) {
      return CompileExpansion(std::move(expansion), bindings);
    }
    plan->brackets = FindBrackets(graph);
  }
  std::vector<Step>& steps = plan->schedule.steps = plain.steps;
  for (const Part& part : plan->parts) {
    for (const int32_t index : part.nodes) steps[index] = {.kind = Kind::kSkip};
    steps[part.nodes.back()] = {.kind = Kind::kPart, .part = &part};
  }
  WithdrawWritesInPlace(concrete, plan->parts, steps);
  std::vector<int32_t> deaths = FindDeaths(concrete, plan->parts);
  ProlongKept(concrete, plan->kept, deaths);
  ScheduleDeaths(deaths, plan->schedule);

  Draft draft(concrete, *plan);
  if (effort != Effort::kNone) PlanLoans(draft);
  const Buffers buffers = FindBuffers(draft, deaths);
  plan->held_bytes = CountLiveBytes(buffers.all, draft.num_steps());
  if (effort != Effort::kNone) PackBuffers(draft, buffers);
  return plan;
}

}  // namespace keyrail::graph
