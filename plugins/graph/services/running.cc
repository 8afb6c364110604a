// The services that run a graph, whole or node by node.
#include <mutex>

#include "libs/contracts/autograd.h"
#include "plugins/graph/file/mapped_sources.h"
#include "plugins/graph/run/autocast.h"
#include "plugins/graph/run/draws.h"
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
  const ExcludeScope cast_already(keys::kAutocast.mask());
  return execute(graph, inputs);
}

// For a service that does not check the guards.
std::span<const KrValue> InputsOf(const Graph& graph, const KrValue& list) {
  const std::span<const KrValue> inputs = ListArgument(list, "inputs");
  if (std::ranges::count(inputs, KR_TENSOR, &KrValue::tag) != graph.num_inputs) {
    Fail(KR_ERROR_VALUE, "the inputs are not those that the run began with");
  }
  return inputs;
}

Value HasToBeHidden(const Graph& graph, const KrValue* args) {
  return Value::Adopt(kr_bool(RefusesGradients(graph, InputsOf(graph, args[0]))));
}

Value EndHidden(const Graph& graph, const KrValue* args) {
  std::vector<bool> given;
  for (const KrValue& flag : ItemsOf(args[2])) given.push_back(Identical(flag, kr_bool(true)));
  RefuseGradients(graph, {InputsOf(graph, args[0]), ItemsOf(args[1]),
                          given.empty() ? graph.premises.histories.outputs : given,
                          ItemsOf(args[3]), ItemsOf(args[4])});
  return {};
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
  TakenDraws draws;
};

void Begin(KrCall& /*call*/, const KrValue* args, KrValue* results) {
  Object object = MakeObject<Interpretation>(args[0].as.object);
  auto& run = Unwrap<Interpretation>(object.get());
  const std::span<const KrValue> inputs = ListArgument(args[1], "inputs");
  CheckMappedSources(run.graph);
  MeetModes(run.graph, inputs);
  CheckGuards(run.graph, run.bindings, inputs);
  BeginOwnNodes(run.graph, inputs);
  results[0] = kr_object(object.Release());
}

Value End(Interpretation& run, const KrValue* args) {
  const std::span<const KrValue> inputs = InputsOf(run.graph, args[0]);
  const std::span<const KrValue> outputs = ItemsOf(args[1]);
  if (!run.graph.premises.is_opaque) {
    EndOwnNodes(run.graph, inputs, outputs);
    return {};
  }
  // A caller that has let autograd record the nodes must not get a gradient through them.
  std::vector<bool> had_history = run.graph.premises.histories.outputs;
  for (size_t i = 0; i < std::min(had_history.size(), outputs.size()); ++i) {
    if (contracts::IsRecorded(outputs[i].as.tensor)) had_history[i] = true;
  }
  RefuseGradients(run.graph, {inputs, outputs, had_history});
  return {};
}

Value TakeOwnDraws(Interpretation& run, const KrValue* args) {
  const std::span<const KrValue> inputs = InputsOf(run.graph, args[0]);
  const KrValue* input = inputs.data();
  std::vector<Tensor> slots(run.graph.values.size());
  for (const Source& source : run.graph.sources) {
    while (source.kind == Source::Kind::kInput && input->tag != KR_TENSOR) ++input;
    slots[source.value] =
        source.kind == Source::Kind::kInput ? Tensor::Share(input++->as.tensor) : source.tensor;
  }
  const std::vector<Tensor> states = slots;
  const std::vector<DrawCount> counts = CountDraws(run.graph);
  const std::lock_guard lock(run.mutex);
  run.draws.Take(counts, slots);
  return Value::List(counts.size(), [&](size_t i) {
    return Value::Copy(Borrow({Borrow(states[counts[i].state]), Borrow(slots[counts[i].state])}));
  });
}

Value Evaluate(Interpretation& run, const KrValue* args) {
  At(run.graph.expressions, args[0].as.i, "expression");
  const std::lock_guard lock(run.mutex);
  return Value::Copy(
      run.bindings.Evaluate(ExpressionTerm(static_cast<ExpressionId>(args[0].as.i))));
}

Value CheckNode(Interpretation& run, const KrValue* args) {
  const Node& node = At(run.graph.nodes, args[0].as.i, "node");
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
  registrar.Service("proxy::take_draws(Object run, Any inputs) -> Any",
                    kKernel<Method<Interpretation, TakeOwnDraws>>,
                    "Takes the run's draws at once, so that no other thread repeats them. Gives "
                    "[a generator's state, the copy for the nodes to use] for each generator.");
  registrar.Service("proxy::end(Object run, Any inputs, Tensor[] outputs) -> ()",
                    kKernel<Method<Interpretation, End>>,
                    "Ends the run. If the graph is opaque, or its nodes are a decomposition whose "
                    "gradient may differ, a gradient that reaches these outputs is then an error.");
  registrar.Service(
      "proxy::refuses_gradients(Object graph, Any inputs) -> bool", kOnGraph<HasToBeHidden>,
      "Whether the graph is opaque, and autograd would record it. Then turn recording "
      "off after begin, and on again before end.");
  registrar.Service(
      "proxy::end_hidden(Object graph, Any inputs, Tensor[] results, Any had_history, "
      "Tensor[] wrappers, Tensor[] new_leaves) -> ()",
      kOnGraph<EndHidden>,
      "Treats a run with recording off as that of an opaque graph, with more sources. "
      "Unless the results are the outputs, had_history has a bool for each.");
  registrar.Service("proxy::evaluate(Object run, int expression) -> Any",
                    kKernel<Method<Interpretation, Evaluate>>,
                    "The number that an expression stands for in the run.");
  registrar.Service("proxy::check_results(Object run, int node, Any results) -> ()",
                    kKernel<Method<Interpretation, CheckNode>>,
                    "Binds the variables in a node's list of results, and checks its guards.");
}

}  // namespace keyrail::graph
