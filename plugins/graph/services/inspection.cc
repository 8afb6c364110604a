// The services through which a program looks inside a graph. Those that give lists repeat what the
// view shows, for a language that cannot read C structs, such as Python.
#include <functional>
#include <utility>
#include <vector>

#include "plugins/graph/file/mapped_sources.h"
#include "plugins/graph/ir/expression.h"
#include "plugins/graph/ir/text.h"
#include "plugins/graph/run/guard_text.h"
#include "plugins/graph/services/services.h"

namespace keyrail::graph {
namespace {

Value DescribeTerm(const KrValue& term) {
  if (IsPlain(term)) return Fields({Text("plain"), Value::Copy(term)});
  if (IsOpen(term)) {
    return Fields(
        {Text(term.tag == kOpenList ? "list" : "slice"), ListOf(TermsIn(term), DescribeTerm)});
  }
  return Fields({Text(term.tag == kReference ? "value" : "expression"), Number(term.as.i)});
}

Value DescribeSize(KrSize size) { return DescribeTerm(TermOfSize(size)); }

template <Value (*kDescribe)(const KrGraphView& view, int32_t index)>
void ThroughView(KrCall& /*call*/, const KrValue* args, KrValue* results) {
  const int64_t index = args[1].as.i;
  if (!std::in_range<int32_t>(index)) Fail(KR_ERROR_INDEX, "no graph has an index ", index);
  const Object view = NewGraphView(args[0].as.object);
  results[0] = kDescribe(*kr_graph_view(view.get()), static_cast<int32_t>(index)).Release();
}

template <typename Info>
Info InfoAt(const KrGraphView& view, KrError* (*entry)(const KrGraphView*, int32_t, Info*),
            int32_t index) {
  Info info = {.size = sizeof(Info)};
  Check(entry(&view, index, &info));
  return info;
}

Value TextAt(const KrGraphView& view, KrGraphText what, int32_t index) {
  Value text;
  Check(view.text(&view, what, index, text.Out()));
  return text;
}

Value DescribeTerms(const KrValue* terms, int32_t count) {
  return ListOf(std::span(terms, count), DescribeTerm);
}

void Outline(KrCall& /*call*/, const KrValue* args, KrValue* results) {
  const Object owner = NewGraphView(args[0].as.object);
  const KrGraphView& view = *kr_graph_view(owner.get());
  std::vector<Value> constants;
  for (int32_t i = 0; args[1].as.i != 0 && i < view.num_values; ++i) {
    if (const KrTensor* constant = InfoAt(view, view.value, i).constant) {
      constants.push_back(Fields({Number(i), Value::Copy(Borrow(constant))}));
    }
  }
  results[0] =
      Fields({Number(view.num_nodes), DescribeTerms(view.inputs, view.num_inputs),
              ListOf(constants, std::identity()), DescribeTerms(view.outputs, view.num_outputs)})
          .Release();
}

Value DescribeNode(const KrGraphView& view, int32_t index) {
  const KrNodeInfo node = InfoAt(view, view.node, index);
  return Fields({Value::Adopt(kr_op(node.op)), DescribeTerms(node.args, node.op->schema->num_args),
                 DescribeTerms(node.results, node.op->schema->num_results),
                 ListOf(std::span(node.last_uses, node.num_last_uses), Number),
                 TextAt(view, KR_TEXT_NODE, index)});
}

Value DescribeValue(const KrGraphView& view, int32_t index) {
  const KrValueInfo info = InfoAt(view, view.value, index);
  const auto& [ndim, dtype, shape, strides, offset] = info.layout;
  return Fields({TextAt(view, KR_TEXT_VALUE, index), Value::Adopt(kr_dtype(dtype)),
                 Value::Adopt(kr_device(info.device)), ListOf(std::span(shape, ndim), DescribeSize),
                 ListOf(std::span(strides, ndim), DescribeSize), DescribeSize(offset),
                 Number(info.flags)});
}

Value DescribeExpression(const KrGraphView& view, int32_t index) {
  const KrExpressionInfo info = InfoAt(view, view.expression, index);
  const KrValue operands[] = {info.a, info.b};
  return Fields({Text(SignOf(info.op)), DescribeTerms(operands, info.op == KR_SYM_VARIABLE ? 0 : 2),
                 TextAt(view, KR_TEXT_EXPRESSION, index), TextAt(view, KR_TEXT_SOURCE, index)});
}

void NewViewOf(KrCall& /*call*/, const KrValue* args, KrValue* results) {
  results[0] = kr_object(NewGraphView(args[0].as.object).Release());
}

Value Sources(const Graph& graph, const KrValue* /*args*/) {
  std::vector<const Source*> sources;
  for (const Source& source : graph.sources) {
    if (source.IsGuarded()) sources.push_back(&source);
  }
  // A run that autograd records takes the original, which also has the tensors that were frozen.
  if (const Graph* original = TryUnwrap<Graph>(graph.rewrite.original.get())) {
    for (size_t i = 0; i < original->sources.size(); ++i) {
      const Source& source = original->sources[i];
      if (source.IsGuarded() && !graph.sources[i].IsGuarded()) sources.push_back(&source);
    }
  }
  return ListOf(sources, [](const Source* source) {
    HandOut(source->tensor);
    return Fields({source->tensor, Value::Adopt(kr_bool(source->written || source->relaid))});
  });
}

Value Guards(const Graph& graph, const KrValue* /*args*/) {
  return ListOf(DescribeGuards(graph), Text);
}

Value Print(const Graph& graph, const KrValue* /*args*/) { return Text(FormatGraph(graph)); }

}  // namespace

void RegisterInspection(const Registrar& registrar) {
  registrar.Service("proxy::view(Object graph) -> Object", kKernel<NewViewOf>,
                    "What a C program gives to kr_graph_view, of keyrail/graph.h.");
  registrar.Service("proxy::outline(Object graph, bool constants=True) -> Any", kKernel<Outline>,
                    "[number of nodes, inputs, [[constant, its tensor], ...], outputs]. An input "
                    "or an output is a term: ['value', number], ['expression', number], "
                    "['list', terms], ['slice', terms] or ['plain', itself]. Listing the constants "
                    "reads those that are mapped.");
  registrar.Service("proxy::sources(Object graph) -> Any", kOnGraph<Sources>,
                    "[none, whether a run changes it] for each tensor among the inputs, and then "
                    "[tensor, the same] for each that was captured.");
  registrar.Service("proxy::node(Object graph, int index) -> Any",
                    kKernel<ThroughView<DescribeNode>>,
                    "[operator, terms of the arguments, of the results, values last used, text]");
  registrar.Service("proxy::value(Object graph, int number) -> Any",
                    kKernel<ThroughView<DescribeValue>>,
                    "[name, dtype, device, shape, strides, offset, flags]. Each size is a term.");
  registrar.Service("proxy::expression(Object graph, int number) -> Any",
                    kKernel<ThroughView<DescribeExpression>>,
                    "[sign, terms of the operands, text, text in terms of the arguments]");
  registrar.Service("proxy::guards(Object graph) -> str[]", kOnGraph<Guards>,
                    "What the graph assumes.");
  registrar.Service("proxy::text(Object graph) -> str", kOnGraph<Print>, "The graph as text.");
}

}  // namespace keyrail::graph
