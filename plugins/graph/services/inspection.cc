// The services through which a program looks inside a graph.
#include <vector>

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

Value Outline(const Graph& graph, const KrValue* /*args*/) {
  std::vector<const Source*> constants;
  for (const Source& source : graph.sources) {
    if (source.tensor) constants.push_back(&source);
  }
  const auto describe = [](const Source* constant) {
    return Fields({Number(constant->value), constant->tensor});
  };
  return Fields({Number(std::ssize(graph.nodes)), ListOf(graph.inputs, DescribeTerm),
                 ListOf(constants, describe), ListOf(graph.outputs, DescribeTerm)});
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
    return Fields({source->tensor, Value::Adopt(kr_bool(source->written || source->relaid))});
  });
}

Value DescribeNode(const Graph& graph, const KrValue* args) {
  const Node& node = At(graph.nodes, args[0], "node");
  return Fields({Value::Adopt(kr_op(node.op)), ListOf(node.args, DescribeTerm),
                 ListOf(node.results, DescribeTerm), ListOf(node.last_uses, Number),
                 Text(FormatCall(graph, node))});
}

Value DescribeValue(const Graph& graph, const KrValue* args) {
  const ValueInfo& info = At(graph.values, args[0], "value");
  if (info.producer == kNobody && info.source == kNobody) {
    Fail(KR_ERROR_INDEX, "nothing defines the value ", args[0].as.i);
  }
  return Fields({Text(NameOf(graph, static_cast<ValueId>(args[0].as.i))),
                 Value::Adopt(kr_dtype(info.layout.dtype)), Value::Adopt(kr_device(info.device)),
                 ListOf(info.shape(), DescribeSize), ListOf(info.strides(), DescribeSize),
                 DescribeSize(info.layout.offset)});
}

Value DescribeExpression(const Graph& graph, const KrValue* args) {
  const auto& [op, a, b] = At(graph.expressions, args[0], "expression");
  const KrValue term = ExpressionTerm(static_cast<ExpressionId>(args[0].as.i));
  const bool is_variable = op == KR_SYM_VARIABLE;
  return Fields(
      {Text(SignOf(op)), is_variable ? Fields({}) : Fields({DescribeTerm(a), DescribeTerm(b)}),
       Text(FormatExpression(graph, term)), Text(FormatExpression(graph, term, &Variable::label))});
}

Value Guards(const Graph& graph, const KrValue* /*args*/) {
  return ListOf(DescribeGuards(graph), Text);
}

Value Print(const Graph& graph, const KrValue* /*args*/) { return Text(FormatGraph(graph)); }

}  // namespace

void RegisterInspection(const Registrar& registrar) {
  registrar.Service("proxy::outline(Object graph) -> Any", kOnGraph<Outline>,
                    "[number of nodes, inputs, [[constant, its tensor], ...], outputs]. An input "
                    "or an output is a term: ['value', number], ['expression', number], "
                    "['list', terms], ['slice', terms] or ['plain', itself].");
  registrar.Service("proxy::sources(Object graph) -> Any", kOnGraph<Sources>,
                    "[none, whether a run changes it] for each tensor among the inputs, and then "
                    "[tensor, the same] for each that was captured.");
  registrar.Service("proxy::node(Object graph, int index) -> Any", kOnGraph<DescribeNode>,
                    "[operator, terms of the arguments, of the results, values last used, text]");
  registrar.Service("proxy::value(Object graph, int number) -> Any", kOnGraph<DescribeValue>,
                    "[name, dtype, device, shape, strides, offset], with a term for each size.");
  registrar.Service("proxy::expression(Object graph, int number) -> Any",
                    kOnGraph<DescribeExpression>,
                    "[sign, terms of the operands, text, text in terms of the arguments]");
  registrar.Service("proxy::guards(Object graph) -> str[]", kOnGraph<Guards>,
                    "What the graph assumes.");
  registrar.Service("proxy::text(Object graph) -> str", kOnGraph<Print>, "The graph as text.");
}

}  // namespace keyrail::graph
