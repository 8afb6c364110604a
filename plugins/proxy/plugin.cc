// The proxy key, and the services through which programs trace, run and inspect graphs.
#include "keyrail/sdk/plugin.h"

#include <string>
#include <vector>

#include "plugins/proxy/executor.h"
#include "plugins/proxy/guards.h"
#include "plugins/proxy/text.h"
#include "plugins/proxy/trace.h"

namespace keyrail::proxy {
namespace {

// A kernel from a function of the object in the first argument and the arguments after it.
template <typename Self, Value (*Function)(Self&, const KrValue*)>
void Method(KrCall& call, const KrValue* args, KrValue* results) {
  Value result = Function(Unwrap<std::remove_const_t<Self>>(args[0].as.object), args + 1);
  if (call.num_results > 0) results[0] = result.Release();
}
template <Value (*Function)(Trace&, const KrValue*)>
constexpr KrKernel kOnTrace = kKernel<Method<Trace, Function>>;
template <Value (*Function)(const Graph&, const KrValue*)>
constexpr KrKernel kOnGraph = kKernel<Method<const Graph, Function>>;

// ---- Tracing

void Record(KrCall& call, const KrValue* args, KrValue* results) {
  Unwrap<Trace>(call.instance).Record(call, args, results);
}

void NewTrace(KrCall& /*call*/, const KrValue* args, KrValue* results) {
  results[0] = kr_object(MakeObject<Trace>(ItemsOf(args[0])).Release());
}

Value AddInput(Trace& trace, const KrValue* args) {
  trace.AddInput(args[0].as.tensor, args[1].as.tensor, StringOf(args[2]));
  return {};
}

Value Tie(Trace& trace, const KrValue* args) {
  trace.Tie(args[0].as.tensor);
  return {};
}

Value SetOutputs(Trace& trace, const KrValue* args) {
  trace.SetOutputs(ItemsOf(args[0]));
  return {};
}

Value Finish(Trace& trace, const KrValue* /*args*/) { return trace.Finish(); }

// ---- Running

template <typename Items>
const auto& At(const Items& items, const KrValue& index, const char* what) {
  if (index.as.i < 0 || index.as.i >= std::ssize(items)) {
    Fail(KR_ERROR_INDEX, "there is no ", what, " ", index.as.i, " among ", items.size());
  }
  return items[index.as.i];
}

Value Run(const Graph& graph, const KrValue* args) { return Execute(graph, ItemsOf(args[0])); }

Value CheckInputs(const Graph& graph, const KrValue* args) {
  CheckGuards(graph, ItemsOf(args[0]));
  return {};
}

Value CheckResults(const Graph& graph, const KrValue* args) {
  const Node& node = At(graph.nodes, args[0], "node");
  const std::span<const KrValue> results = ItemsOf(args[1]);
  if (results.size() != node.results.size()) {
    Fail(KR_ERROR_VALUE, node.op->name, " has ", node.results.size(), " results, not ",
         results.size());
  }
  for (size_t i = 0; i < results.size(); ++i) CheckResult(graph, node, node.results[i], results[i]);
  return {};
}

// ---- Inspecting

Value Number(int64_t number) { return Value::Adopt(kr_int(number)); }
Value Text(const std::string& text) { return Value::Copy(StringValue(text)); }
Value Fields(std::initializer_list<Value> fields) {
  return Value::List(fields.size(), [&](size_t i) { return fields.begin()[i]; });
}
template <typename Items, typename Make>
Value ListOf(const Items& items, Make&& make) {
  return Value::List(items.size(), [&](size_t i) { return make(items[static_cast<int>(i)]); });
}

// A term as [kind, payload]: a value's number, a list of such pairs, or anything else as it is.
Value DescribeTerm(const KrValue& term) {
  if (term.tag == kReference) return Fields({Text("value"), Number(term.as.i)});
  if (term.tag == kOpenList) return Fields({Text("list"), ListOf(TermsIn(term), DescribeTerm)});
  return Fields({Text("plain"), Value::Copy(term)});
}

Value Outline(const Graph& graph, const KrValue* /*args*/) {
  std::vector<const Source*> constants;
  for (const Source& source : graph.sources) {
    if (source.tensor) constants.push_back(&source);
  }
  return Fields({
      Number(std::ssize(graph.nodes)),
      Value::List(graph.num_inputs, [&](size_t i) { return Number(graph.sources[i].value); }),
      ListOf(constants,
             [](const Source* constant) {
               return Fields({Number(constant->value), constant->tensor});
             }),
      ListOf(graph.outputs, Number),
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
  return Fields({Text(NameOf(graph, static_cast<ValueId>(args[0].as.i))),
                 Value::Adopt(kr_dtype(info.layout.dtype)), Value::Adopt(kr_device(info.device)),
                 Value::Copy(SizeList(info.shape())), Value::Copy(SizeList(info.strides())),
                 Value::Copy(Size(info.layout.offset).AsValue())});
}

Value Guards(const Graph& graph, const KrValue* /*args*/) {
  return ListOf(DescribeGuards(graph), Text);
}

Value Print(const Graph& graph, const KrValue* /*args*/) { return Text(FormatGraph(graph)); }

void Register(const Registrar& registrar) {
  registrar.Mode("proxy", "fake", "functional", kKernel<Record>);

  registrar.Service("proxy::new_trace(Object[] hidden_from) -> Object", kKernel<NewTrace>,
                    "An instance to push on the key proxy. Make it inside the fake mode, if any. "
                    "hidden_from lists the suspended modes that would miss its real effects.");
  registrar.Service("proxy::add_input(Object trace, Tensor x, Tensor stand_in, str label) -> ()",
                    kOnTrace<AddInput>,
                    "Declares the next input. The function gets stand_in: x, or a fake of it.");
  registrar.Service("proxy::tie(Object trace, Tensor input) -> ()", kOnTrace<Tie>,
                    "Says that the function may also have captured this input.");
  registrar.Service("proxy::set_outputs(Object trace, Tensor[] outputs) -> ()",
                    kOnTrace<SetOutputs>, "Declares what the function returned.");
  registrar.Service("proxy::finish(Object trace) -> Object", kOnTrace<Finish>,
                    "Ends the trace and gives its graph.");

  registrar.Service("proxy::run(Object graph, Tensor[] inputs) -> Tensor[]", kOnGraph<Run>,
                    "Checks the guards and replays the graph.");
  registrar.Service("proxy::check_inputs(Object graph, Tensor[] inputs) -> ()",
                    kOnGraph<CheckInputs>, "Checks the guards alone.");
  registrar.Service("proxy::check_results(Object graph, int node, Any results) -> ()",
                    kOnGraph<CheckResults>,
                    "Checks the guards of one node on its list of results.");

  registrar.Service("proxy::outline(Object graph) -> Any", kOnGraph<Outline>,
                    "[number of nodes, inputs, [[constant, its tensor], ...], outputs]");
  registrar.Service("proxy::node(Object graph, int index) -> Any", kOnGraph<DescribeNode>,
                    "[operator, arguments, results, values last used, text]. An argument or a "
                    "result is ['value', number], ['list', such pairs] or ['plain', itself].");
  registrar.Service("proxy::value(Object graph, int number) -> Any", kOnGraph<DescribeValue>,
                    "[name, dtype, device, shape, strides, offset]");
  registrar.Service("proxy::guards(Object graph) -> str[]", kOnGraph<Guards>,
                    "What the graph assumes.");
  registrar.Service("proxy::text(Object graph) -> str", kOnGraph<Print>, "The graph as text.");
}

}  // namespace
}  // namespace keyrail::proxy

KEYRAIL_PLUGIN("proxy", registrar) { keyrail::proxy::Register(registrar); }
