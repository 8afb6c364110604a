#include "plugins/graph/run/opaque.h"

#include "libs/contracts/autograd.h"
#include "plugins/graph/run/executor.h"
#include "plugins/graph/run/original.h"

namespace keyrail::graph {
namespace {

// Calls `visit(index, tensor, requires_grad)` for each source. The original has the frozen ones.
template <typename Visit>
void ForEachSourceState(const Graph& graph, std::span<const KrValue> inputs, const Visit& visit) {
  const Graph* original = TryUnwrap<Graph>(graph.rewrite.original.get());
  // In fake mode, a real tensor's twin may have a history that the tensor shows no sign of.
  const bool has_twins = keys::kFakeTwins.top() != nullptr;
  const KrValue* input = inputs.data();
  for (size_t i = 0; i < graph.sources.size(); ++i) {
    const Source* source = &graph.sources[i];
    if (!source->IsGuarded() && original != nullptr && i < original->sources.size()) {
      source = &original->sources[i];
    }
    if (!source->IsGuarded()) continue;
    KrTensor* x = source->tensor.get();
    while (x == nullptr) x = TensorOf(*input++);
    visit(i, x, has_twins ? contracts::kRequiresGrad(x) : contracts::IsRecorded(x));
  }
}

}  // namespace

bool RefusesGradients(const Graph& graph, std::span<const KrValue> inputs) {
  if (!graph.premises.is_opaque || contracts::RecordingKey() == 0) return false;
  bool found = false;
  ForEachSourceState(graph, inputs,
                     [&](size_t, KrTensor*, bool is_recorded) { found |= is_recorded; });
  return found;
}

void RefuseGradients(const Graph& graph, const HiddenRun& run) {
  if (contracts::RecordingKey() == 0) return;
  const Histories& traced = graph.premises.histories;
  std::vector<KrValue> sources(run.wrappers.begin(), run.wrappers.end());
  sources.insert(sources.end(), run.new_leaves.begin(), run.new_leaves.end());
  bool has_history = !sources.empty();
  // The trace tells what gets a history, unless more requires a gradient now than did then.
  bool is_news = !run.wrappers.empty();
  std::vector<KrValue> written;
  std::vector<KrValue> written_with_history;
  ForEachSourceState(graph, run.inputs, [&](size_t i, KrTensor* x, bool is_recorded) {
    sources.push_back(kr_tensor(x));
    has_history |= is_recorded;
    is_news |= is_recorded && (i >= traced.sources.size() || !traced.sources[i]);
    if (!graph.sources[i].written && !graph.sources[i].relaid) return;
    written.push_back(kr_tensor(x));
    if (is_recorded) written_with_history.push_back(kr_tensor(x));
  });
  if (!has_history) return;
  is_news |= run.had_history.size() != run.results.size();
  std::vector<KrValue> made;
  for (size_t i = 0; i < run.results.size(); ++i) {
    if (is_news || run.had_history[i]) made.push_back(run.results[i]);
  }
  contracts::kRecordOpaque(
      {made}, {is_news || traced.writes ? written : written_with_history}, {sources},
      "cannot differentiate through this graph: its function used no_grad, detach, a hook, a "
      "backward pass or a wrapper, and a graph holds operators alone; trace the gradient too");
}

Value ExecuteOpaque(const Graph& graph, std::span<const KrValue> inputs) {
  Value outputs;
  {
    const ExcludeScope unrecorded(keys::kAutograd.mask());
    outputs = (graph.rewrite.changed.empty() ? Execute : ExecuteRewritten)(graph, inputs);
  }
  std::vector<KrValue> results;
  ForEachTensor(*outputs, [&](KrTensor* x) { results.push_back(kr_tensor(x)); });
  RefuseGradients(graph, {inputs, results, graph.premises.histories.outputs});
  return outputs;
}

}  // namespace keyrail::graph
