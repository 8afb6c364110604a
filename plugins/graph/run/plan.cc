#include "plugins/graph/run/plan.h"

#include <algorithm>
#include <climits>

#include "libs/hash_table/hash_table.h"
#include "plugins/graph/passes/calls.h"

namespace keyrail::graph {
namespace {

using Kind = Step::Kind;

constexpr int32_t kForever = INT32_MAX;

ValueId IdOf(const KrValue& term) {
  return term.tag == kReference ? static_cast<ValueId>(term.as.i) : kNobody;
}

bool IsFixedAndFilled(const ValueInfo& info) {
  return std::ranges::all_of(info.shape(), [](KrSize size) { return size > 0; }) &&
         std::ranges::none_of(info.strides(), kr_size_is_symbolic) &&
         !kr_size_is_symbolic(info.layout.offset);
}

// Only the rule knows whether a view is read-only, so it runs once here.
Step PlanView(const Graph& graph, const Node& node) {
  const int alias = node.op->schema->results[0].alias;
  if (node.results.size() != 1 || node.results[0].tag != kReference || node.Aliased(0) == kNobody ||
      HasTag(node.op, KR_OP_USES_OFFSET) || std::ranges::count(node.args, false, IsPlain) != 1) {
    return {};
  }
  const ValueInfo& from = graph.values[node.Aliased(0)];
  const ValueInfo& to = graph.values[IdOf(node.results[0])];
  if (!IsFixedAndFilled(from) || !IsFixedAndFilled(to) || from.layout.dtype != to.layout.dtype) {
    return {};
  }
  Storage room;
  Check(api->storage_new(from.device, -KR_SIZE_MIN - 1, KR_STORAGE_NO_DATA, room.Out()));
  Tensor base;
  Value result;
  KrValue args[KR_MAX_ARGS];
  std::ranges::copy(node.args, args);
  KrError* error = api->tensor_view(room.get(), &from.layout, 0, base.Out());
  args[alias] = Borrow(base);
  if (error == nullptr) error = api->infer(node.op, args, nullptr, result.Out());
  api->error_free(error);
  const KrTensor* view = TensorOf(*result);
  if (view == nullptr) return {};
  const bool unused = std::ranges::count(node.last_uses, IdOf(node.results[0])) > 0;
  KrLayout layout = to.layout;
  layout.offset -= from.layout.offset;
  return {.kind = unused ? Kind::kSkip : Kind::kView,
          .base = static_cast<uint8_t>(alias),
          .read_only = (view->flags & KR_TENSOR_READ_ONLY) != 0,
          .layout = layout};
}

// How the operator would work in place, if it copies one tensor only to write to the copy.
Step InPlaceForm(const KrOp* op) {
  const KrSchema& schema = *op->schema;
  Value part;
  Check(api->attribute_get(op, "scatters_into", part.Out()));
  if (part->tag == KR_OP && part->as.op->schema != nullptr && schema.num_results == 1) {
    return {.kind = Kind::kInPlace,
            .needs_storage = HasTag(part->as.op, KR_OP_USES_OFFSET),
            .op = part->as.op};
  }
  if (schema.form != KR_FORM_PURE || HasTag(op, KR_OP_USES_OFFSET | KR_OP_DYNAMIC_SHAPE)) return {};
  const std::span<const KrParam> params(schema.origin->schema->args, schema.num_args);
  if (std::ranges::count_if(params, IsWritten) != 1) return {};
  const auto written = std::ranges::find_if(params, IsWritten) - params.begin();
  return {.kind = Kind::kInPlace, .base = static_cast<uint8_t>(written), .op = schema.origin};
}

void Complete(Step& step, const Node& node) {
  step.num_args = static_cast<int32_t>(node.args.size());
  step.num_dying = static_cast<int32_t>(node.last_uses.size());
  step.result = node.results.empty() ? kNobody : IdOf(node.results.back());
  step.args = node.args.data();
  if (step.kind != Kind::kInPlace) step.op = node.op;
  const auto is_simple = [](const KrValue& term) { return term.tag <= kReference; };
  if (step.kind == Kind::kGeneral && node.results.size() == 1 && step.result != kNobody &&
      !node.DependsOnData() && std::ranges::all_of(node.args, is_simple)) {
    step.kind = Kind::kCall;
  }
}

// Goes through the nodes backwards, so that at each it knows the future of every storage.
class Planner {
 public:
  explicit Planner(const Graph& graph)
      : graph_(graph), roots_(graph.values.size()), futures_(graph.values.size()) {
    FindRoots();
    ForEachReference(graph.outputs, [&](ValueId id) { Escape(id); });
  }

  Schedule Finish() {
    plan_.steps.resize(graph_.nodes.size());
    for (auto index = static_cast<int32_t>(graph_.nodes.size()); index-- > 0;) Visit(index);
    auto step = plan_.steps.begin();
    for (const Node& node : graph_.nodes) {
      Complete(*step++, node);
      plan_.dying.insert(plan_.dying.end(), node.last_uses.begin(), node.last_uses.end());
    }
    return std::move(plan_);
  }

 private:
  // What the nodes that have been visited do with one storage.
  struct Future {
    int32_t last_access = kNobody;  // By way of whatever takes the storage over, too.
    // The next access, if it replaces every element of the source that the storage belongs to.
    int32_t overwrite = kNobody;
    bool is_seen_whole = false;  // Where its values lie in it matters.
  };

  Future& FutureOf(ValueId id) { return futures_[roots_[id]]; }
  void Escape(ValueId id) { FutureOf(id) = {kForever, kNobody, true}; }

  void FindRoots() {
    is_source_.resize(roots_.size());
    for (const Source& source : graph_.sources) {
      roots_[source.value] = source.value;
      is_source_[source.value] = true;
    }
    for (const Node& node : graph_.nodes) {
      // `set_` can hand a storage to a tensor that outlives the run.
      if (HasTag(node.op, KR_OP_IN_PLACE_VIEW) && node.op->schema->origin == nullptr) {
        ForEachReference(node.args, [&](ValueId id) { Escape(id); });
      }
      for (int i = 0; i < std::ssize(node.results); ++i) {
        const ValueId aliased = node.Aliased(i);
        // Of a list of views, or views of a list, the schema does not say which goes with which.
        const int alias = node.op->schema->results[i].alias;
        const bool untraceable = alias >= 0 && aliased == kNobody;
        ForEachReference(node.results.subspan(i, 1), [&](ValueId id) {
          roots_[id] = aliased != kNobody ? roots_[aliased] : id;
          is_source_[id] =
              aliased != kNobody && is_source_[aliased] && !HasTag(node.op, KR_OP_VIEW);
        });
        gave_up_ |= untraceable && node.args[alias].tag != KR_NONE;
      }
    }
  }

  void Visit(int32_t index) {
    const Node& node = graph_.nodes[index];
    Step& step = plan_.steps[index];
    const bool is_copy = node.op == "copy_"_op.get();
    if (node.DependsOnData()) next_check_ = index;
    if (HasTag(node.op, KR_OP_VIEW)) {
      step = PlanView(graph_, node);
    } else if (is_copy) {
      if (node.args[1].tag == kReference) step.kind = Kind::kCopy;
    } else if (!gave_up_) {
      step = PlanInPlace(node);
    }

    ForEachReference(node.args, [&](ValueId id) {
      Future& future = FutureOf(id);
      future.is_seen_whole |= HasTag(node.op, KR_OP_USES_OFFSET);
      if (HasTag(node.op, KR_OP_VIEW)) return;
      future.last_access = std::max(future.last_access, index);
      future.overwrite = kNobody;
    });
    if (is_copy && is_source_[IdOf(node.args[0])]) {
      const ValueId from = IdOf(node.args[1]);
      const ValueId to = IdOf(node.args[0]);
      if (from == kNobody || roots_[from] != roots_[to]) FutureOf(to).overwrite = index;
    }
  }

  Step PlanInPlace(const Node& node) {
    const auto [entry, is_new] = forms_.try_emplace(node.op);
    if (is_new) entry->second = InPlaceForm(node.op);
    Step step = entry->second;
    if (step.kind == Kind::kGeneral) return {};
    const ValueId base = IdOf(node.args[step.base]);
    if (base == kNobody || node.results.back().tag != kReference || node.DependsOnData()) return {};

    const Future result = FutureOf(IdOf(node.results.back()));
    Future& future = FutureOf(base);
    step.needs_storage |= result.is_seen_whole;
    if (const int32_t source = graph_.values[base].source; source != kNobody) {
      if (!CanLend(graph_.sources[source], future.overwrite, result)) return {};
      Step& copy = plan_.steps[future.overwrite];
      if (copy.kind == Kind::kCopy) copy.kind = Kind::kWriteBack;
      return step;
    }
    if (future.last_access != kNobody) return {};
    future.last_access = result.last_access;
    future.is_seen_whole |= step.needs_storage;
    return step;
  }

  // A source's memory is free from its last read until it is overwritten, if the guards keep the
  // other sources away from it, and none of them can fail in between.
  bool CanLend(const Source& source, int32_t overwrite, const Future& borrower) const {
    return overwrite != kNobody && borrower.last_access <= overwrite && next_check_ > overwrite &&
           source.IsGuarded() && source.placement.leader == kNobody && !source.uses_offset &&
           !source.relaid;
  }

  const Graph& graph_;
  Schedule plan_;
  std::vector<ValueId> roots_;   // For each value, the first on its storage.
  std::vector<bool> is_source_;  // Whether it is a source itself, and not just a view of one.
  std::vector<Future> futures_;  // By root.
  HashMap<const KrOp*, Step> forms_;
  int32_t next_check_ = kForever;
  bool gave_up_ = false;
};

}  // namespace

Plan::Plan(const Graph& graph)
    : plain(Planner(graph).Finish()), compiled(graph), draws(CountDraws(graph)) {
  for (size_t i = 0; i < plain.steps.size(); ++i) {
    const Step& step = plain.steps[i];
    const bool scatters = step.kind == Kind::kInPlace && HasTag(step.op, KR_OP_VIEW);
    if (!scatters && step.kind != Kind::kCopy && step.kind != Kind::kWriteBack) continue;
    const std::pair call(graph.nodes[i].op, graph.values[step.result].device);
    if (std::ranges::count(skipped_, call) == 0) skipped_.push_back(call);
  }
}

bool Plan::MaySkipCopies() const {
  if (skipped_.empty()) return true;
  const uint64_t version = api->registry_version();
  if (clear_at_.load(std::memory_order_relaxed) == version) return true;
  for (const auto& [op, device] : skipped_) {
    if (IsOverridden(op, device)) return false;
  }
  clear_at_.store(version, std::memory_order_relaxed);
  return true;
}

const Plan& PlanOf(const Graph& graph) {
  const Plan* plan = graph.plan.load(std::memory_order_acquire);
  if (plan != nullptr) return *plan;
  // No thread waits for another's plan, since a rule may need an interpreter's lock.
  auto made = std::make_shared<const Plan>(graph);
  if (!graph.plan.compare_exchange_strong(plan, made.get())) return *plan;
  graph.plan_owner = std::move(made);
  return *graph.plan_owner;
}

}  // namespace keyrail::graph
