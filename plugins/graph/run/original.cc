#include "plugins/graph/run/original.h"

#include <algorithm>

#include "libs/contracts/autograd.h"
#include "plugins/graph/passes/notes.h"
#include "plugins/graph/passes/overrides.h"
#include "plugins/graph/passes/weight_layouts.h"
#include "plugins/graph/run/executor.h"
#include "plugins/graph/run/tracer.h"

namespace keyrail::graph {
namespace {

const Graph* OriginalOf(const Graph& graph) {
  return graph.rewrite.original ? &Unwrap<Graph>(graph.rewrite.original.get()) : nullptr;
}

// The original also has the captured tensors that were frozen.
template <typename Visit>
void ForEachSource(const Graph& graph, std::span<const KrValue> inputs, const Visit& visit) {
  for (const KrValue& input : inputs) {
    if (input.tag == KR_TENSOR) visit(input.as.tensor);
  }
  for (const Graph* holder : {&graph, OriginalOf(graph)}) {
    if (holder == nullptr) continue;
    for (const Source& source : std::span(holder->sources).subspan(holder->num_inputs)) {
      if (source.tensor) visit(source.tensor.get());
    }
  }
  for (const MovedWeight& weight : graph.rewrite.moved) {
    if (const Tensor given = weight.given.expired() ? nullptr : weight.given.Lock())
      visit(given.get());
  }
}

[[gnu::noinline]] uint64_t KeysOfSources(const Graph& graph, std::span<const KrValue> inputs) {
  uint64_t keys = 0;
  ForEachSource(graph, inputs, [&](const KrTensor* x) { keys |= x->keys | x->storage->keys; });
  return keys;
}

bool HasRecordedSource(const Graph& graph, std::span<const KrValue> inputs) {
  bool found = false;
  ForEachSource(graph, inputs,
                [&](const KrTensor* x) { found = found || contracts::IsRecorded(x); });
  return found;
}

const ChangedCall* FindOverridden(const Graph& graph, std::span<const KrValue> inputs) {
  const uint64_t version = api->registry_version();
  if (graph.rewrite.clear_at.load(std::memory_order_relaxed) == version) return nullptr;
  const uint64_t keys =
      (api->keys_active() | KeysOfSources(graph, inputs)) & ~api->keys_exclude(0, 0);
  bool depends_on_modes = false;
  for (const ChangedCall& call : graph.rewrite.changed) {
    const Overrides found = FindOverrides(call.op, call.device);
    if (found.count() > call.overrides || (found.mode_keys & keys) != 0) return &call;
    depends_on_modes |= found.mode_keys != 0;
  }
  if (!depends_on_modes) graph.rewrite.clear_at.store(version, std::memory_order_relaxed);
  return nullptr;
}

bool HidesDerivative(const ChangedCall& call) {
  if (call.had_own_derivative) return true;
  const Derivative derivative = DerivativeOf(call.op);
  if (derivative != Derivative::kBuiltIn) return derivative == Derivative::kForeign;
  Value keeps_gradient;
  Check(api->attribute_get(call.op, "decomposition_keeps_gradient", keeps_gradient.Out()));
  return call.is_decomposed && keeps_gradient->tag == KR_NONE;
}

[[gnu::noinline]] Value ChooseAndExecute(const Graph& graph, std::span<const KrValue> inputs) {
  if (const Graph* original = OriginalOf(graph);
      original != nullptr && (HasRecordedSource(graph, inputs) || FindOverridden(graph, inputs))) {
    const Object marked = OriginalOnMarkedWeights(graph);
    return ExecuteRewritten(marked ? Unwrap<Graph>(marked.get()) : *original, inputs);
  }
  BeginOwnNodes(graph, inputs);
  Value outputs = Execute(graph, inputs);
  EndOwnNodes(graph, inputs, ItemsOf(*outputs));
  return outputs;
}

}  // namespace

void BeginOwnNodes(const Graph& graph, std::span<const KrValue> inputs) {
  if (graph.rewrite.changed.empty()) return;
  if (const ChangedCall* call = FindOverridden(graph, inputs)) {
    Fail(KR_ERROR_GUARD, "the graph assumes that ", call->op->name, " is not overridden, since it ",
         "was optimized or decomposed, but it is; make the graph again with the override in place");
  }
  tracer.before_rewritten_nodes(graph);
}

void EndOwnNodes(const Graph& graph, std::span<const KrValue> inputs,
                 std::span<const KrValue> outputs) {
  if (graph.rewrite.changed.empty() || !HasRecordedSource(graph, inputs)) return;
  const auto hider = std::ranges::find_if(graph.rewrite.changed, HidesDerivative);
  if (hider == graph.rewrite.changed.end()) return;

  std::vector<KrValue> sources;
  std::vector<KrValue> written;
  std::vector<KrValue> results;
  ForEachSource(graph, inputs, [&](KrTensor* x) { sources.push_back(kr_tensor(x)); });
  for (size_t i = 0; i < graph.sources.size(); ++i) {
    const Source& source = graph.sources[i];
    if (!source.written) continue;
    const KrTensor* x = source.tensor ? source.tensor.get() : sources[i].as.tensor;
    if (contracts::IsRecorded(x)) written.push_back(Borrow(x));
  }
  ForEachTensor(outputs, [&](KrTensor* x) {
    if (contracts::IsRecorded(x)) results.push_back(kr_tensor(x));
  });
  contracts::kRecordOpaque(
      {results}, {written}, {sources},
      Concat("cannot differentiate through this graph: its calls of ",
             hider->op != kNote.get() ? hider->op->name : "an operator",
             " were replaced by others, whose gradient may differ; trace the gradient ",
             "too, or call the graph that make_graph gave"));
}

Value ExecuteRewritten(const Graph& graph, std::span<const KrValue> inputs) {
  uint64_t keys = api->keys_active();
  if (std::ssize(graph.sources) > graph.num_inputs) keys |= KeysOfSources(graph, {});
  for (const KrValue& input : inputs) {
    if (input.tag == KR_TENSOR) keys |= input.as.tensor->keys | input.as.tensor->storage->keys;
  }
  const bool is_plain = keys == 0 && graph.rewrite.clear_at.load(std::memory_order_relaxed) ==
                                         api->registry_version();
  return is_plain ? Execute(graph, inputs) : ChooseAndExecute(graph, inputs);
}

}  // namespace keyrail::graph
