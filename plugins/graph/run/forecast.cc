#include "plugins/graph/run/forecast.h"

#include <algorithm>
#include <unordered_set>

#include "libs/contracts/estimate.h"
#include "plugins/graph/compile/draft.h"

namespace keyrail::graph {
namespace {

// Another device's compiler cannot be asked about this graph, so then the plan has no parts.
std::shared_ptr<const CompiledPlan> PlanFor(const Graph& graph, Bindings& bindings,
                                            const KrDevice* device) {
  const ExcludeScope no_modes(~uint64_t{0});
  const Plan& plan = PlanOf(graph);
  const bool is_elsewhere = std::ranges::none_of(graph.values, [&](const ValueInfo& info) {
    return info.producer != kNobody && info.device == device;
  });
  if (is_elsewhere && IsCompilingAllowed())
    return Compile(graph, plan.plain, bindings, Effort::kMemory);
  auto compiled = plan.compiled.Find(graph, plan.plain, bindings, /*insist=*/true);
  return compiled ? compiled : Compile(graph, plan.plain, bindings, Effort::kNone);
}

double BytesAt(ConcreteGraph& concrete, const KrValue& term) {
  if (term.tag != kReference) return 0;
  return ElementBytes(concrete.LayoutOf(static_cast<ValueId>(term.as.i)));
}

}  // namespace

std::unique_ptr<Forecast> Forecast::Begin(const Graph& graph, Bindings& bindings, uint64_t keys) {
  KrObject* mode = keys::kEstimate.top();
  if (mode == nullptr) return nullptr;
  const uint64_t own = keys::kEstimate.mask() | keys::kFake.mask() | keys::kFakeTwins.mask();
  const uint64_t watching = (api->keys_active() | keys) & ~api->keys_exclude(0, 0);
  if ((watching & ~own) != 0 || (watching & keys::kEstimate.mask()) == 0) return nullptr;
  const Value device = contracts::kEstimatedDevice(mode);
  // No plan follows the storages that in-place views move or grow.
  const auto relays = [](const Node& node) { return HasTag(node.op, KR_OP_IN_PLACE_VIEW); };
  if (device->tag != KR_DEVICE || std::ranges::any_of(graph.nodes, relays)) return nullptr;

  auto forecast = std::make_unique<Forecast>(mode, PlanFor(graph, bindings, device->as.device));
  const Object& expansion = forecast->plan_->expansion.graph;
  std::pmr::monotonic_buffer_resource arena;
  ConcreteGraph concrete(expansion ? Unwrap<Graph>(expansion.get()) : graph, bindings, arena);
  forecast->DescribeCalls(concrete);
  return forecast;
}

Forecast::~Forecast() {
  api->error_free(Protect([&] {
    contracts::kPlanCalls(mode_, false, false, kr_float(0));
    Hold(0);
  }));
}

void Forecast::BeforeNode(int32_t index) {
  const Call& call = calls_[index];
  Hold(plan_->held_bytes[index]);
  contracts::kPlanCalls(mode_, call.is_planned, call.is_whole, kr_float(call.unmoved_bytes));
}

void Forecast::End(std::span<const KrValue> outputs) {
  std::vector<KrValue> tensors;
  ForEachTensor(outputs, [&](KrTensor* tensor) { tensors.push_back(kr_tensor(tensor)); });
  Hold(0);
  contracts::kCountResults(mode_, {tensors});
}

void Forecast::Hold(double bytes) {
  if (bytes != held_) contracts::kHoldBytes(mode_, kr_float(bytes - held_));
  held_ = bytes;
}

void Forecast::DescribeCalls(ConcreteGraph& concrete) {
  for (const Node& node : concrete.graph().nodes) {
    const Step& step = plan_->schedule.steps[calls_.size()];
    Call& call = calls_.emplace_back(concrete.HasSizedResults(node));
    if (step.kind != Step::Kind::kInPlace) continue;
    // It does not copy its base. A scatter still writes as much as it reads from its source.
    call.is_whole = true;
    call.unmoved_bytes = 2 * BytesAt(concrete, node.args[step.base]);
    if (HasTag(step.op, KR_OP_VIEW)) call.unmoved_bytes -= BytesAt(concrete, node.args[1]);
  }
  for (const int32_t index : plan_->idle_copies) {
    calls_[index].is_whole = true;
    calls_[index].unmoved_bytes = 2 * BytesAt(concrete, concrete.graph().nodes[index].args[0]);
  }
  for (const Part& part : plan_->parts) DescribePart(concrete, part);
}

// A part is taken to read each input once, and to write only its results.
void Forecast::DescribePart(ConcreteGraph& concrete, const Part& part) {
  std::unordered_set<ValueId> made;
  std::unordered_set<ValueId> read;
  for (const int32_t index : part.nodes) {
    const Node& node = concrete.graph().nodes[index];
    Call& call = calls_[index];
    call.is_whole = true;
    const bool is_view = HasTag(node.op, KR_OP_VIEW);
    std::unordered_set<ValueId> operands;
    ForEachReference(node.args, [&](ValueId id) {
      if (is_view || !operands.insert(id).second) return;
      if (made.contains(concrete.BaseOf(id)) || !read.insert(id).second)
        call.unmoved_bytes += ElementBytes(concrete.LayoutOf(id));
    });
    ForEachReference(node.results, [&](ValueId id) {
      if (concrete.BaseOf(id) != id) return;
      made.insert(id);
      if (concrete.LastUseOfStorage(id) <= part.nodes.back()) {
        call.unmoved_bytes += ElementBytes(concrete.LayoutOf(id));
      }
    });
  }
}

}  // namespace keyrail::graph
