// The view of a graph that keyrail/graph.h describes.
#include "plugins/graph/file/mapped_sources.h"
#include "plugins/graph/ir/expression.h"
#include "plugins/graph/ir/fill.h"
#include "plugins/graph/ir/text.h"
#include "plugins/graph/services/services.h"

namespace keyrail::graph {
namespace {

// An object's payload, which starts with the public part.
struct View {
  static constexpr char kTypeName[] = "graph view";

  KrGraphView shown;
  Object graph;
};

bool IsDefined(const ValueInfo& info) { return info.producer != kNobody || info.source != kNobody; }

void ShowNode(const Graph& graph, int32_t index, KrNodeInfo* out) {
  const Node& node = At(graph.nodes, index, "node");
  Fill(out, {.op = node.op,
             .args = node.args.data(),
             .results = node.results.data(),
             .last_uses = node.last_uses.data(),
             .num_last_uses = static_cast<int32_t>(node.last_uses.size())});
}

void ShowValue(const Graph& graph, int32_t index, KrValueInfo* out) {
  const ValueInfo& info = At(graph.values, index, "value");
  if (!IsDefined(info)) return Fill(out, {.producer = kNobody});
  Fill(out,
       {.layout = info.layout,
        .device = info.device,
        .constant = info.producer == kNobody ? HandOut(graph.sources[info.source].tensor) : nullptr,
        .producer = info.producer,
        .flags = graph.FlagsOf(index)});
}

void ShowExpression(const Graph& graph, int32_t index, KrExpressionInfo* out) {
  const auto& [op, a, b] = At(graph.expressions, index, "expression");
  const bool is_variable = op == KR_SYM_VARIABLE;
  Fill(out, {.a = is_variable ? kr_none() : a, .b = is_variable ? kr_none() : b, .op = op});
}

std::string TextFor(const Graph& graph, KrGraphText what, int32_t index) {
  if (what == KR_TEXT_NODE) return FormatCall(graph, At(graph.nodes, index, "node"));
  if (what == KR_TEXT_VALUE) {
    if (IsDefined(At(graph.values, index, "value"))) return NameOf(graph, index);
    Fail(KR_ERROR_INDEX, "nothing defines the value ", index);
  }
  if (what != KR_TEXT_EXPRESSION && what != KR_TEXT_SOURCE) {
    Fail(KR_ERROR_VALUE, what, " is not a kind of text");
  }
  At(graph.expressions, index, "expression");
  return FormatExpression(graph, ExpressionTerm(index),
                          what == KR_TEXT_SOURCE ? &Variable::label : &Variable::name);
}

void ShowText(const Graph& graph, KrGraphText what, int32_t index, KrValue* out) {
  if (out == nullptr) Fail(KR_ERROR_VALUE, "there is no place for the text");
  *out = Text(TextFor(graph, what, index)).Release();
}

template <auto kShow, typename... Args>
KrError* ViewEntry(const KrGraphView* self, Args... args) {
  return Protect([&] {
    const Graph& graph = Unwrap<Graph>(reinterpret_cast<const View*>(self)->graph.get());
    CheckMappedSources(graph);
    kShow(graph, args...);
  });
}

}  // namespace

Object NewGraphView(KrObject* object) {
  const Graph& graph = Unwrap<Graph>(object);
  const auto count = [](const auto& items) { return static_cast<int32_t>(items.size()); };
  const KrGraphView shown = {.size = sizeof(KrGraphView),
                             .inputs = graph.inputs.data(),
                             .outputs = graph.outputs.data(),
                             .num_inputs = count(graph.inputs),
                             .num_outputs = count(graph.outputs),
                             .num_nodes = count(graph.nodes),
                             .num_values = count(graph.values),
                             .num_expressions = count(graph.expressions),
                             .node = ViewEntry<ShowNode>,
                             .value = ViewEntry<ShowValue>,
                             .expression = ViewEntry<ShowExpression>,
                             .text = ViewEntry<ShowText>};
  return MakeObject<View>(View{shown, Object::Share(object)});
}

}  // namespace keyrail::graph
