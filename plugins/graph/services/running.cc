// The services that run a graph, whole or node by node.
#include <mutex>

#include "plugins/graph/run/autocast.h"
#include "plugins/graph/run/executor.h"
#include "plugins/graph/run/guards.h"
#include "plugins/graph/run/opaque.h"
#include "plugins/graph/run/original.h"
#include "plugins/graph/run/tracer.h"
#include "plugins/graph/services/services.h"

namespace keyrail::graph {
namespace {

void MeetModes(const Graph& graph, std::span<const KrValue> inputs) {
  CheckAutocast(graph);
  tracer.before_run(graph, inputs);
}

Value Run(const Graph& graph, const KrValue* args) {
  const std::span<const KrValue> inputs = ListArgument(args[0], "inputs");
  const auto execute = graph.premises.is_opaque        ? ExecuteOpaque
                       : graph.rewrite.changed.empty() ? Execute
                                                       : ExecuteRewritten;
  if (api->keys_active() == 0) return execute(graph, inputs);
  MeetModes(graph, inputs);
  const ExcludeScope cast_already(AutocastKey());
  return execute(graph, inputs);
}

// A run whose calls the program makes itself.
struct Interpretation {
  static constexpr char kTypeName[] = "interpretation";

  explicit Interpretation(KrObject* object)
      : handle(Object::Share(object)), graph(Unwrap<Graph>(object)), bindings(graph) {}

  const Object handle;
  const Graph& graph;
  std::mutex mutex;
  Bindings bindings;
};

void Begin(KrCall& /*call*/, const KrValue* args, KrValue* results) {
  Object object = MakeObject<Interpretation>(args[0].as.object);
  auto& run = Unwrap<Interpretation>(object.get());
  const std::span<const KrValue> inputs = ListArgument(args[1], "inputs");
  MeetModes(run.graph, inputs);
  CheckGuards(run.graph, run.bindings, inputs);
  BeginOwnNodes(run.graph, inputs);
  results[0] = kr_object(object.Release());
}

Value End(Interpretation& run, const KrValue* args) {
  const std::span<const KrValue> inputs = ListArgument(args[0], "inputs");
  if (std::ranges::count(inputs, KR_TENSOR, &KrValue::tag) != run.graph.num_inputs) {
    Fail(KR_ERROR_VALUE, "the inputs are not those that the run began with");
  }
  EndOwnNodes(run.graph, inputs, ItemsOf(args[1]));
  return {};
}

Value Evaluate(Interpretation& run, const KrValue* args) {
  At(run.graph.expressions, args[0], "expression");
  const std::lock_guard lock(run.mutex);
  return Value::Copy(
      run.bindings.Evaluate(ExpressionTerm(static_cast<ExpressionId>(args[0].as.i))));
}

Value CheckNode(Interpretation& run, const KrValue* args) {
  const Node& node = At(run.graph.nodes, args[0], "node");
  const std::span<const KrValue> results = ListArgument(args[1], "results");
  if (results.size() != node.results.size()) {
    Fail(KR_ERROR_VALUE, node.op->name, " has ", node.results.size(), " results, not ",
         results.size());
  }
  const std::lock_guard lock(run.mutex);
  CheckResults(run.graph, run.bindings, static_cast<int32_t>(args[0].as.i), results);
  return {};
}

}  // namespace

void RegisterRunning(const Registrar& registrar) {
  registrar.Service("proxy::run(Object graph, Any inputs) -> Any", kOnGraph<Run>,
                    "Checks the guards on a list of tensors and ints, replays the graph, and "
                    "gives the list of its outputs.");
  registrar.Service("proxy::begin(Object graph, Any inputs) -> Object", kKernel<Begin>,
                    "Checks the guards, and starts a run whose calls the caller makes.");
  registrar.Service("proxy::end(Object run, Any inputs, Tensor[] outputs) -> ()",
                    kKernel<Method<Interpretation, End>>,
                    "Ends the run. If the nodes are a decomposition whose gradient may not be the "
                    "function's, a gradient that reaches these outputs is then an error.");
  registrar.Service("proxy::evaluate(Object run, int expression) -> Any",
                    kKernel<Method<Interpretation, Evaluate>>,
                    "The number that an expression stands for in the run.");
  registrar.Service("proxy::check_results(Object run, int node, Any results) -> ()",
                    kKernel<Method<Interpretation, CheckNode>>,
                    "Binds the variables in a node's list of results, and checks its guards.");
}

}  // namespace keyrail::graph
