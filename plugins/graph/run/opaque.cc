#include "plugins/graph/run/opaque.h"

#include "plugins/graph/run/executor.h"
#include "plugins/graph/run/original.h"

namespace keyrail::graph {

Value ExecuteOpaque(const Graph& graph, std::span<const KrValue> inputs) {
  static const KrKey* const autograd = GetKey("autograd");
  const auto execute = graph.rewrite.changed.empty() ? Execute : ExecuteRewritten;
  if ((autograd->mask & ~api->keys_exclude(0, 0)) == 0) return execute(graph, inputs);
  Value outputs;
  {
    const ExcludeScope unrecorded(autograd->mask);
    outputs = execute(graph, inputs);
  }

  std::vector<KrValue> recorded;
  std::vector<KrValue> written;
  const KrValue* input = inputs.data();
  for (const Source& source : graph.sources) {
    KrTensor* x = source.tensor.get();
    while (source.kind == Source::Kind::kInput && x == nullptr) x = TensorOf(*input++);
    if (x == nullptr) continue;
    if (IsRecorded(x)) recorded.push_back(kr_tensor(x));
    if (source.written || source.relaid) written.push_back(kr_tensor(x));
  }
  if (recorded.empty()) return outputs;
  std::vector<KrValue> made;
  ForEachTensor(*outputs, [&](KrTensor* x) { made.push_back(kr_tensor(x)); });
  RefuseGradients(made, written, recorded,
                  "cannot differentiate through this graph: its function steered gradients, "
                  "and a graph holds operators alone; trace the gradient too");
  return outputs;
}

}  // namespace keyrail::graph
