#include "plugins/graph/passes/effects.h"
#include "plugins/graph/passes/overrides.h"
#include "plugins/graph/passes/passes.h"
#include "plugins/graph/passes/rewriter.h"

namespace keyrail::graph {

Object RemoveDeadNodes(const Graph& graph, std::span<const int32_t> pinned) {
  CustomCalls custom;
  Effects effects(graph);
  std::vector<bool> needed(graph.values.size());
  std::vector<bool> seen_later(graph.values.size());  // By storage.
  const auto need = [&](ValueId id) {
    needed[id] = true;
    seen_later[effects.StorageOf(id)] = true;
  };
  ForEachReference(graph.outputs, need);

  std::vector<bool> kept(graph.nodes.size());
  for (const int32_t index : pinned) kept[index] = true;
  for (size_t i = kept.size(); i-- > 0;) {
    const Node& node = graph.nodes[i];
    bool keep = kept[i] || HasHiddenEffects(node);
    ForEachReference(node.results, [&](ValueId id) { keep |= needed[id]; });
    ForEachWrittenValue(node, [&](ValueId id) {
      const Effects::OfStorage& storage = effects.On(id);
      keep |= storage.is_source || storage.escapes || seen_later[effects.StorageOf(id)];
    });
    keep = keep || MayRaise(graph, node) || custom.Has(graph, node);
    if (keep) ForEachReference(node.args, need);
    kept[i] = keep;
  }

  Rewriter rewriter(graph);
  for (size_t i = 0; i < kept.size(); ++i) {
    kept[i] ? rewriter.Add(graph.nodes[i]) : rewriter.NoteChanged(graph.nodes[i]);
  }
  return rewriter.Finish();
}

}  // namespace keyrail::graph
