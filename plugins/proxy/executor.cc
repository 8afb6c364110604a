#include "plugins/proxy/executor.h"

#include <utility>
#include <vector>

#include "plugins/proxy/guards.h"

namespace keyrail::proxy {
namespace {

// With this many nodes a run is long enough for an interpreter to let its other threads work.
constexpr size_t kLongGraph = 256;

class Frame {
 public:
  Frame(const Graph& graph, std::span<const KrValue> inputs)
      : graph_(graph), slots_(graph.values.size()), list_items_(graph.max_list_items) {
    for (size_t i = 0; i < graph.sources.size(); ++i) {
      const Source& source = graph.sources[i];
      slots_[source.value] = i < inputs.size() ? Tensor::Share(inputs[i].as.tensor) : source.tensor;
    }
  }

  void Run(const Node& node) {
    KrValue args[KR_MAX_ARGS];
    KrValue* spare = list_items_.data();
    for (size_t i = 0; i < node.args.size(); ++i) args[i] = Bind(node.args[i], spare);
    Results results(static_cast<int>(node.results.size()));
    Check(api->call(node.op, args, static_cast<int32_t>(node.args.size()), results.data()));
    for (int i = 0; i < results.size(); ++i) {
      const KrValue& term = node.results[i];
      if (term.tag != kReference || HasTag(node.op, KR_OP_DYNAMIC_SHAPE)) [[unlikely]] {
        CheckResult(graph_, node, term, results[i]);
      }
      Store(term, results.Take(i));
    }
    for (const ValueId id : node.last_uses) slots_[id] = nullptr;
  }

  Value Outputs() const {
    return Value::List(graph_.outputs.size(), [&](size_t i) { return slots_[graph_.outputs[i]]; });
  }

 private:
  // The value of a term, borrowed. Its lists take their items from `spare`.
  KrValue Bind(const KrValue& term, KrValue*& spare) const {
    if (term.tag == kReference) return kr_tensor(slots_[term.as.i].get());
    return term.tag == kOpenList ? BindList(term, spare) : term;
  }

  KrValue BindList(const KrValue& list, KrValue*& spare) const {
    KrValue* items = std::exchange(spare, spare + list.count);
    for (uint32_t i = 0; i < list.count; ++i) items[i] = Bind(list.as.items[i], spare);
    return kr_list(items, list.count);
  }

  void Store(const KrValue& term, Value result) {
    if (term.tag == kReference) {
      slots_[term.as.i] = result.TakeTensor();
    } else if (term.tag == kOpenList) {
      for (uint32_t i = 0; i < term.count; ++i) {
        Store(term.as.items[i], Value::Copy(result->as.items[i]));
      }
    }
  }

  const Graph& graph_;
  std::vector<Tensor> slots_;
  std::vector<KrValue> list_items_;
};

}  // namespace

Value Execute(const Graph& graph, std::span<const KrValue> inputs) {
  CheckGuards(graph, inputs);
  if (graph.nodes.size() >= kLongGraph) api->yield();
  Frame frame(graph, inputs);
  for (const Node& node : graph.nodes) frame.Run(node);
  return frame.Outputs();
}

}  // namespace keyrail::proxy
