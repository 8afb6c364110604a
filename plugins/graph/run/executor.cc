#include "plugins/graph/run/executor.h"

#include <bit>
#include <utility>
#include <vector>

#include "plugins/graph/compile/compiled_plan.h"
#include "plugins/graph/compile/watched_part.h"
#include "plugins/graph/passes/effects.h"
#include "plugins/graph/run/forecast.h"
#include "plugins/graph/run/guards.h"
#include "plugins/graph/run/plan.h"

namespace keyrail::graph {
namespace {

uint64_t KeysOf(const KrTensor* tensor) { return tensor->keys | tensor->storage->keys; }

// With this many nodes a run is long enough for an interpreter to let its other threads work.
constexpr size_t kLongGraph = 256;

// A run asks whether to stop after this much work, in elements. A call costs as much as kCallWork.
constexpr uint64_t kWorkBetweenChecks = 1 << 18;
constexpr uint64_t kCallWork = 256;

// The same elements, laid out as a row-major copy would be. Null if they do not lie that way.
Tensor AsCopy(const KrTensor* base, bool whole_storage) {
  constexpr uint32_t kFlags = KR_TENSOR_CONTIGUOUS | KR_TENSOR_READ_ONLY;
  if ((base->flags & kFlags) != KR_TENSOR_CONTIGUOUS || base->numel == 0 || KeysOf(base) != 0) {
    return nullptr;
  }
  if (whole_storage && base->storage->nbytes != base->numel * base->itemsize) return nullptr;
  return NewView(base, MakeLayout(DTypeOf(base), ShapeOf(base), {}, base->layout.offset));
}

// The guards leave the strides of axes of size 1 free, and views pass those on.
bool HasOtherStrides(const KrTensor* tensor, const ValueInfo& info) {
  for (int i = 0; i < RankOf(tensor) && i < info.layout.ndim; ++i) {
    const KrSize recorded = info.layout.strides[i];
    if (recorded != tensor->layout.strides[i] && !kr_size_is_symbolic(recorded)) return true;
  }
  return false;
}

bool KeepsLayout(const Source& source) { return !source.relaid && source.same_as == kNobody; }

// Adds to a fingerprint.
uint64_t WithLayout(uint64_t print, const KrTensor* tensor) {
  constexpr uint64_t kOdd = 0x9E3779B97F4A7C15;
  const KrLayout& layout = tensor->layout;
  for (int i = 0; i < layout.ndim; ++i) {
    print = (std::rotl(print + layout.shape[i], 29) * kOdd + layout.strides[i]) * kOdd;
  }
  return print + 1;
}

class Frame {
 public:
  Frame(const Graph& graph, std::span<const KrValue> inputs)
      : graph_(graph),
        inputs_(inputs),
        bindings_(graph),
        slots_(graph.values.size()),
        open_items_(graph.max_open_items) {
    CheckGuards(graph, bindings_, inputs);
    for (size_t i = 0; i < inputs.size(); ++i) {
      const KrValue& term = graph.inputs[i];
      if (term.tag == kReference) slots_[term.as.i] = Tensor::Share(inputs[i].as.tensor);
    }
    for (const Source& source : graph.sources) {
      Tensor& tensor = slots_[source.value];
      if (source.tensor) tensor = source.tensor;
      if (!tensor) continue;
      keys_ |= KeysOf(tensor.get());
      is_watched_ |= !HasData(tensor.get());
      has_own_strides_ |= HasOtherStrides(tensor.get(), graph.values[source.value]);
      may_draw_ |= MayBeGeneratorState(source, tensor.get());
      if (KeepsLayout(source)) layouts_ = WithLayout(layouts_, tensor.get());
    }
  }

  Value Run() {
    if (graph_.nodes.size() >= kLongGraph) api->yield();
    is_watched_ |= keys_ != 0 && (keys_ & ~api->keys_exclude(0, 0)) != 0;
    may_draw_ ? RunWithOwnDraws() : RunAll();
    return Outputs();
  }

 private:
  Value Outputs() {
    KrValue* no_items = nullptr;
    return Value::List(running_->outputs.size(),
                       [&](size_t i) { return Value::Copy(Bind(running_->outputs[i], no_items)); });
  }

  KrTensor* TensorAt(const KrValue& reference) const { return slots_[reference.as.i].get(); }

  void RunAll() {
    is_watched_ ? RunNodes() : RunPlan();
    CheckSourcesKeptLayouts();
  }

  [[gnu::noinline]] void RunWithOwnDraws() {
    TakenDraws draws;
    draws.Take(PlanOf(graph_).draws, slots_);
    RunAll();
    draws.Keep();
  }

  // A kernel in Python, a mode or a signal handler can break what the guards have checked.
  void CheckSourcesKeptLayouts() const {
    uint64_t now = 0;
    const KrValue* input = inputs_.data();
    for (const Source& source : graph_.sources) {
      const KrTensor* tensor = source.tensor.get();
      if (source.kind == Source::Kind::kInput) {
        while (input->tag != KR_TENSOR) ++input;
        tensor = input++->as.tensor;
      }
      if (tensor != nullptr && KeepsLayout(source)) now = WithLayout(now, tensor);
    }
    if (now == layouts_) return;
    Fail(KR_ERROR_RUNTIME,
         "an in-place view, such as set_ or resize_, changed an input or a captured tensor while "
         "the graph ran");
  }

  // A mode has to see each call as the graph has it.
  [[gnu::noinline]] void RunNodes() {
    const std::unique_ptr<Forecast> forecast = Forecast::Begin(graph_, bindings_, keys_);
    if (forecast) compiled_ = forecast->plan();
    if (compiled_ && compiled_->expansion.graph) EnterExpansion();
    for (int32_t index = 0; index < std::ssize(running_->nodes); ++index) {
      CheckForInterrupt();
      if (forecast) forecast->BeforeNode(index);
      RunNode(index);
      for (const ValueId id : running_->nodes[index].last_uses) slots_[id] = nullptr;
    }
    if (forecast) forecast->End(ItemsOf(*Outputs()));
  }

  void RunPlan() {
    const Plan& plan = PlanOf(graph_);
    compiled_ = plan.compiled.Find(graph_, plan.plain, bindings_);
    const bool is_expanded = compiled_ && compiled_->expansion.graph;
    may_skip_copies_ = (is_expanded ? EnterExpansion() : plan).MaySkipCopies();
    if (compiled_ && !has_own_strides_) homes_ = Homes(compiled_->homes);
    if (!compiled_) return RunSteps(plan.plain);
    RunInside(compiled_->brackets, [&] { RunSteps(compiled_->schedule); });
  }

  void RunSteps(const Schedule& schedule) {
    const ValueId* dying = schedule.dying.data();
    int32_t index = 0;
    for (const Step& step : schedule.steps) {
      CheckForInterrupt();
      if (!Take(step, index)) RunNode(index);
      for (const ValueId* end = dying + step.num_dying; dying != end; ++dying) {
        slots_[*dying] = nullptr;
      }
      ++index;
    }
  }

  [[gnu::noinline]] const Plan& EnterExpansion() {
    running_ = &Unwrap<Graph>(compiled_->expansion.graph.get());
    std::vector<Tensor> slots(running_->values.size());
    for (size_t i = 0; i < graph_.sources.size(); ++i) {
      slots[running_->sources[i].value] = std::move(slots_[graph_.sources[i].value]);
    }
    slots_ = std::move(slots);
    open_items_.resize(running_->max_open_items);
    return PlanOf(*running_);
  }

  [[gnu::always_inline]] void CheckForInterrupt() {
    work_ += kCallWork;
    if (work_ < kWorkBetweenChecks) [[likely]] {
      return;
    }
    work_ = 0;
    Check(api->interrupt_check());
  }

  void CountWork(std::span<const KrValue> values) {
    ForEachTensor(values, [&](const KrTensor* tensor) { work_ += tensor->numel; });
  }

  [[gnu::noinline]] void RunPart(const Part& part) {
    if ((part.uses_kept && has_restored_) ||
        !part.Run(slots_, homes_, {*running_, bindings_, compiled_->kept})) {
      return Dispatch(part);
    }
    work_ += part.elements;
    for (const Part::Port& input : part.inputs) work_ += slots_[input.id]->numel;
    for (const int32_t index : part.aliasing_nodes) {
      const Node& node = running_->nodes[index];
      HasTag(node.op, KR_OP_VIEW) ? RunNode(index) : NoteWrite(node);
    }
  }

  // Its inputs have to last until its step ends, but its own values need not.
  void Dispatch(const Part& part) {
    if (part.uses_kept && !std::exchange(has_restored_, true)) {
      for (const KeptValue& kept : compiled_->kept) {
        if (slots_[kept.id]) kept.Restore(slots_[kept.id].get());
      }
    }
    for (const int32_t index : part.nodes) {
      CheckForInterrupt();
      RunNode(index);
      for (const ValueId id : running_->nodes[index].last_uses) {
        if (std::ranges::binary_search(part.nodes, running_->values[id].producer)) {
          slots_[id] = nullptr;
        }
      }
    }
  }

  // What the dispatcher would have done about a write that a part made.
  void NoteWrite(const Node& node) {
    ForEachWrittenValue(node, [&](ValueId id) {
      if (slots_[id]) __atomic_fetch_add(&slots_[id]->storage->version, 1, __ATOMIC_RELAXED);
    });
    for (int i = 0; i < std::ssize(node.results); ++i) {
      const ValueId written = node.Aliased(i);
      if (written == kNobody) continue;
      ForEachReference(node.results.subspan(i, 1),
                       [&](ValueId id) { slots_[id] = slots_[written]; });
    }
  }

  [[gnu::noinline]] void RunNode(int32_t index) {
    const Node& node = running_->nodes[index];
    KrValue args[KR_MAX_ARGS];
    BindAll(node.args, args);
    Results results(static_cast<int>(node.results.size()));
    Check(api->call(node.op, args, static_cast<int32_t>(node.args.size()), results.data()));
    CountWork({args, node.args.size()});
    CountWork(results.span());
    if (results.size() == 1 && node.results[0].tag == kReference &&
        !HasTag(node.op, KR_OP_DYNAMIC_SHAPE)) {
      slots_[node.results[0].as.i] = results.Take(0).TakeTensor();
      return;
    }
    CheckResults(*running_, bindings_, index, results.span());
    for (int i = 0; i < results.size(); ++i) Store(node.results[i], results[i]);
  }

  // False if the node is still to be run.
  bool Take(const Step& step, int32_t index) {
    using enum Step::Kind;
    if (step.kind == kCall) return Call(step);
    if (step.kind == kView) return TakeView(step);
    if (step.kind == kCopy || step.kind == kWriteBack) {
      return (may_skip_copies_ && SkipCopy(step)) || Call(step);
    }
    if (step.kind == kInPlace)
      return may_skip_copies_ && WriteInPlace(step, running_->nodes[index]);
    if (step.kind == kRedirected) return homes_.Has(step.result) && CallIntoHome(step);
    if (step.kind == kPart) RunPart(*step.part);
    return step.kind != kGeneral;
  }

  [[gnu::always_inline]] bool Call(const Step& step) {
    KrValue args[KR_MAX_ARGS];
    for (int i = 0; i < step.num_args; ++i) {
      const KrValue& term = step.args[i];
      args[i] = term.tag == kReference ? kr_tensor(TensorAt(term)) : term;
      if (term.tag == kReference) work_ += args[i].as.tensor->numel;
    }
    Value result;
    Check(api->call(step.op, args, step.num_args, result.Out()));
    slots_[step.result] = result.TakeTensor();
    work_ += slots_[step.result]->numel;
    return true;
  }

  [[gnu::noinline]] bool CallIntoHome(const Step& step) {
    const KrDevice* device = running_->values[step.result].device;
    const Tensor home = homes_.Place(step.result, device, step.layout, slots_);
    KrValue args[KR_MAX_ARGS];
    args[0] = Borrow(home);
    BindAll({step.args, static_cast<size_t>(step.num_args)}, args + 1);
    CountWork({args, static_cast<size_t>(step.num_args + 1)});
    Value result;
    Check(api->call(step.op->schema->out, args, step.num_args + 1, result.Out()));
    slots_[step.result] = result.TakeTensor();
    return true;
  }

  bool TakeView(const Step& step) {
    const KrTensor* base = TensorAt(step.args[step.base]);
    if (has_own_strides_ || KeysOf(base) != 0) return false;
    const KrLayout& known = step.layout;
    const KrLayout layout = {known.ndim, known.dtype, known.shape, known.strides,
                             known.offset + base->layout.offset};
    slots_[step.result] = NewView(base, layout, step.read_only ? KR_TENSOR_READ_ONLY : 0);
    return true;
  }

  bool SkipCopy(const Step& step) {
    KrTensor* to = TensorAt(step.args[0]);
    const KrTensor* from = TensorAt(step.args[1]);
    if (to->storage != from->storage || (to->flags & KR_TENSOR_READ_ONLY) != 0 ||
        api->tensor_overlap(to, from) != KR_OVERLAP_SAME) {
      return false;
    }
    if (step.kind == Step::Kind::kCopy) {
      __atomic_fetch_add(&to->storage->version, 1, __ATOMIC_RELAXED);
    }
    slots_[step.result] = Tensor::Share(to);
    return true;
  }

  [[gnu::noinline]] bool WriteInPlace(const Step& step, const Node& node) {
    Tensor target = AsCopy(TensorAt(step.args[step.base]), step.needs_storage);
    if (!target) return false;
    KrValue args[KR_MAX_ARGS];
    BindAll(node.args, args);
    CountWork({args, node.args.size()});
    args[step.base] = Borrow(target);
    if (HasTag(step.op, KR_OP_VIEW)) {
      // The view takes the scatter's arguments, less the source.
      const KrValue source = std::exchange(args[1], args[0]);
      Value part;
      Check(api->call(step.op, args + 1, step.num_args - 1, part.Out()));
      "copy_"_op.Invoke(part, source);
    } else {
      Results results(step.op->schema->num_results);
      Check(api->call(step.op, args, step.num_args, results.data()));
      const KrValue* term = node.results.data();
      for (int i = 0; i < results.size(); ++i) {
        if (step.op->schema->results[i].alias < 0) Store(*term++, results[i]);
      }
    }
    slots_[step.result] = std::move(target);
    return true;
  }

  void BindAll(std::span<const KrValue> terms, KrValue* args) {
    KrValue* spare = open_items_.data();
    for (const KrValue& term : terms) *args++ = Bind(term, spare);
  }

  // The value of a term, borrowed. Its lists and slices take their items from `spare`.
  KrValue Bind(const KrValue& term, KrValue*& spare) {
    if (term.tag == kReference) return kr_tensor(TensorAt(term));
    return IsPlain(term) ? term : BindOpen(term, spare);
  }

  [[gnu::noinline]] KrValue BindOpen(const KrValue& term, KrValue*& spare) {
    if (term.tag == kExpression) return bindings_.Evaluate(term);
    KrValue* items = std::exchange(spare, spare + term.count);
    for (uint32_t i = 0; i < term.count; ++i) items[i] = Bind(term.as.items[i], spare);
    return term.tag == kOpenList ? kr_list(items, term.count) : kr_slice(items);
  }

  void Store(const KrValue& term, const KrValue& result) {
    if (term.tag == kReference) {
      slots_[term.as.i] = Value::Copy(result).TakeTensor();
    } else if (term.tag == kOpenList) {
      if (result.tag != KR_LIST || result.count != term.count) {
        Fail(KR_ERROR_GUARD, "the graph assumes a list of ", term.count, " results");
      }
      for (uint32_t i = 0; i < term.count; ++i) Store(term.as.items[i], result.as.items[i]);
    }
  }

  const Graph& graph_;
  const Graph* running_ = &graph_;  // Or the expansion that `compiled_` has.
  std::shared_ptr<const CompiledPlan> compiled_;
  const std::span<const KrValue> inputs_;
  Bindings bindings_;
  std::vector<Tensor> slots_;
  Homes homes_;
  std::vector<KrValue> open_items_;
  uint64_t work_ = 0;     // Since the last check for an interrupt.
  uint64_t keys_ = 0;     // Of the sources.
  uint64_t layouts_ = 0;  // A fingerprint of theirs.
  bool may_draw_ = false;
  bool is_watched_ = api->keys_active() != 0;
  bool has_own_strides_ = false;
  bool may_skip_copies_ = false;
  bool has_restored_ = false;  // From then on no value is in a device's own form.
};

}  // namespace

Value Execute(const Graph& graph, std::span<const KrValue> inputs) {
  return Frame(graph, inputs).Run();
}

}  // namespace keyrail::graph
