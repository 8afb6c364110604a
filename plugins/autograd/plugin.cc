// Autograd: the key that records calls, and the services around it.
#include "keyrail/sdk/plugin.h"

#include <unordered_set>

#include "keyrail/sdk/format.h"
#include "libs/contracts/autograd.h"
#include "libs/contracts/fake.h"
#include "libs/contracts/proxy.h"
#include "plugins/autograd/captures.h"
#include "plugins/autograd/derivative.h"
#include "plugins/autograd/engine.h"
#include "plugins/autograd/formulas/formula.h"
#include "plugins/autograd/hooks.h"
#include "plugins/autograd/reads.h"
#include "plugins/autograd/record.h"
#include "plugins/autograd/traces.h"
#include "plugins/autograd/twin_histories.h"
#include "plugins/autograd/variable.h"

namespace keyrail::autograd {
namespace {

// The tensor that a service is about to act on, once a trace has been told.
Tensor Announced(const char* event, const KrValue& x) {
  Tensor subject = Subject(x);
  Announce(event, subject.get());
  return subject;
}

Edge RequiredHistory(const KrValue& x, std::string_view role = "the tensor") {
  Edge history = HistoryOf(Subject(x).get());
  if (!history) Fail(KR_ERROR_RUNTIME, role, ", ", FormatValue(x), ", does not require a gradient");
  return history;
}

// The thread's modes during a backward pass.
class BackwardScope {
 public:
  explicit BackwardScope(const KrValue& outputs) : no_autocast_(keys::kAutocast.mask()) {
    // The factories that formulas call have to be fake too.
    ForEachTensor(outputs, [&](const KrTensor* x) { added_ |= x->keys; });
    added_ &= keys::kFakeTwins.mask() | keys::kFake.mask();
    added_ &= ~api->keys_include(added_, 0);
  }
  BackwardScope(const BackwardScope&) = delete;
  BackwardScope& operator=(const BackwardScope&) = delete;
  ~BackwardScope() { api->keys_include(0, added_); }

 private:
  ExcludeScope no_autocast_;
  uint64_t added_ = 0;
};

Tensor SeedFor(const KrTensor* output, const KrValue& given) {
  const Type type(output);
  if (KindOf(type.dtype()) == Kind::kComplex) {
    Fail(KR_ERROR_NOT_IMPLEMENTED, "complex gradients are not supported");
  }
  if (given.tag == KR_NONE) {
    if (Require(Size(output->numel) == 1)) return Filled(type, 1);
    Fail(KR_ERROR_RUNTIME, "an output of shape ", type.shape(),
         " needs a gradient to start from; only a scalar implies one");
  }
  KrTensor* x = TensorOf(given);
  if (x == nullptr || KindOf(DTypeOf(x)) == Kind::kComplex) {
    Fail(KR_ERROR_TYPE, "a gradient must be a real tensor, not ", FormatValue(given));
  }
  if (!Require(Equal(ShapeOf(x), type.shape()))) {
    Fail(KR_ERROR_RUNTIME, "an output of shape ", type.shape(), " cannot have a gradient of shape ",
         ShapeOf(x));
  }
  return Converted(Tensor::Share(x), type.dtype(), type.device());
}

// From (outputs, gradients, inputs, retain_graph, create_graph).
Pass PassOf(const KrValue* args) {
  const std::span<const KrValue> outputs = ItemsOf(args[0]);
  if (args[1].tag != KR_NONE && (args[1].tag != KR_LIST || args[1].count != outputs.size())) {
    Fail(KR_ERROR_VALUE, outputs.size(), " outputs cannot have the gradients ",
         FormatValue(args[1]));
  }
  if (args[2].tag == KR_LIST && args[2].count == 0) Fail(KR_ERROR_VALUE, "no inputs");
  Pass pass;
  pass.records = args[4].as.i != 0;
  pass.keeps_saved = args[3].tag == KR_NONE ? pass.records : args[3].as.i != 0;
  const RecordingScope recording(pass.records);
  for (size_t i = 0; i < outputs.size(); ++i) {
    Edge history = RequiredHistory(outputs[i], "an output");
    const KrValue given = args[1].tag == KR_LIST ? args[1].as.items[i] : kr_none();
    pass.seeds.emplace_back(std::move(history), SeedFor(outputs[i].as.tensor, given));
  }
  for (const KrValue& input : ItemsOf(args[2])) {
    pass.targets.push_back(RequiredHistory(Borrow(Announced("reach", input)), "an input"));
  }
  if (pass.targets.empty()) Announce("backward");
  if (!pass.records) NoteSteering();
  CheckTraceable(pass);
  return pass;
}

void Backward(KrCall& /*call*/, const KrValue* args, KrValue* /*results*/) {
  const BackwardScope scope(args[0]);
  const bool records = args[4].as.i != 0;
  const RecordingScope recording(records);
  std::vector<Tensor> reached = RunBackward(PassOf(args));
  std::unordered_set<const KrObject*> done;
  for (size_t i = 0; i < reached.size(); ++i) {
    const Object variable = VariableOf(Subject(args[2].as.items[i]).get());
    Lock lock = LockGraph();
    const bool has_it = Variable::Of(variable).retains_grad || !done.insert(variable.get()).second;
    lock.unlock();
    if (!reached[i] || has_it) continue;
    Announced("add", args[2].as.items[i]);
    Accumulate(variable, std::move(reached[i]), !records);
  }
}

void Grad(KrCall& /*call*/, const KrValue* args, KrValue* results) {
  const BackwardScope scope(args[0]);
  const RecordingScope recording(args[4].as.i != 0);
  std::vector<Tensor> reached = RunBackward(PassOf(args));
  results[0] = Value::List(reached.size(), [&](size_t i) {
                 return reached[i] ? Owned(std::move(reached[i])) : nullptr;
               }).Release();
}

Value HaveOtherLeaves(const KrValue* args) {
  std::vector<Edge> outputs;
  std::vector<Edge> inputs;
  for (const KrValue& x : ItemsOf(args[0])) outputs.push_back(HistoryOf(Subject(x).get()));
  for (const KrValue& x : ItemsOf(args[1])) inputs.push_back(RequiredHistory(x));
  const std::vector<bool> answers = DependOnOthers(outputs, inputs);
  return Value::List(answers.size(), [&](size_t i) { return Value::Adopt(kr_bool(answers[i])); });
}

Value Differentiating(const KrValue* args) {
  std::vector<Edge> inputs;
  for (const KrValue& x : ItemsOf(args[0])) inputs.push_back(RequiredHistory(x));
  return BeginDifferentiating(std::move(inputs));
}

Value Differentiated(const KrValue* args) {
  return Value::Adopt(kr_bool(IsDifferentiated(args[0].as.tensor)));
}

void Exporting(KrTensor* x) { NoteExport(x->storage); }

bool RequiresGrad(const KrTensor* x) {
  return static_cast<bool>(HistoryOf(Subject(Borrow(x)).get()));
}

Value GradFn(const KrValue* args) {
  const Edge history = HistoryOf(Subject(args[0]).get());
  return history && !history.node().is_leaf() ? history.object : nullptr;
}

bool IsLeaf(const KrTensor* x) {
  const KrValue argument = Borrow(x);
  return GradFn(&argument)->tag == KR_NONE;
}

void SetFlag(const KrValue* args) {
  const Tensor x = Announced("require", args[0]);
  // Where `contiguous` makes no copy, its argument and its result share this flag.
  if (KrObject* trace = keys::kProxy.top()) contracts::kNoteExposed(trace, x.get());
  SetRequiresGrad(x.get(), args[1].as.i != 0);
}

Value GetGrad(const KrValue* args) { return GradOf(Announced("read", args[0]).get()); }

void SetGrad(const KrValue* args) {
  const Tensor x = Subject(args[0]);
  KrTensor* grad = TensorOf(args[1]);
  if (grad == args[0].as.tensor) Fail(KR_ERROR_RUNTIME, "a tensor cannot be its own gradient");
  if (grad != nullptr && !Type(x.get()).Describes(grad)) {
    Fail(KR_ERROR_RUNTIME, Type(x.get()), " cannot have a gradient of ", Type(grad));
  }
  Announce("assign", x.get());
  AssignGrad(x.get(), Tensor::Share(grad));
}

void AddGrad(const KrValue* args) {
  const Tensor x = Announced("add", args[0]);
  KrTensor* grad = args[1].as.tensor;
  if (!Type(x.get()).Describes(grad)) {
    Fail(KR_ERROR_RUNTIME, Type(x.get()), " cannot have a gradient of ", Type(grad));
  }
  const bool records = static_cast<bool>(HistoryOf(grad));
  const RecordingScope recording(records);
  Accumulate(VariableOf(x.get()), Tensor::Share(grad), !records, /*owned=*/true);
}

Value Detach(const KrValue* args) {
  NoteSteering();
  Tensor alias = Alias(args[0].as.tensor);
  if (IsInexact(DTypeOf(alias.get()))) Track(alias.get(), {});
  return alias;
}

void Retain(const KrValue* args) {
  const Tensor x = Announced("retain", args[0]);
  if (!RequiredHistory(args[0]).node().is_leaf()) RetainGrad(x.get());
}

Value RetainsGrad(const KrValue* args) {
  const Object variable = FindVariable(Subject(args[0]).get());
  const Lock lock = LockGraph();
  return Value::Adopt(kr_bool(variable && Variable::Of(variable).retains_grad));
}

void NoteOpaque(contracts::TensorList results, contracts::TensorList written,
                contracts::TensorList inputs, std::string_view reason) {
  const auto subjects = [](contracts::TensorList list) {
    std::vector<Tensor> tensors(list.items.size());
    std::ranges::transform(list.items, tensors.begin(), Subject);
    return tensors;
  };
  if (RecordingScope::IsOn())
    RecordOpaque(subjects(results), subjects(written), subjects(inputs), reason);
}

Value HookTensor(const KrValue* args) {
  Announced("hook", args[0]);
  NoteSteering();
  return AddHook(RequiredHistory(args[0]), Hook::kOnTensor, args[1].as.op,
                 Object::Share(args[2].as.object));
}

template <Hook::Kind kKind>
Value HookNode(const KrValue* args) {
  NoteSteering();
  return AddHook({Object::Share(args[0].as.object)}, kKind, args[1].as.op,
                 Object::Share(args[2].as.object));
}

void Unhook(const KrValue* args) { RemoveHook(args[0].as.object); }

Value ListHooks(const KrValue* args) {
  const Edge history = HistoryOf(Subject(args[0]).get());
  const std::vector<Hook> hooks = history ? HooksOn(history) : std::vector<Hook>();
  return Value::List(hooks.size(), [&](size_t i) {
    const Hook& hook = hooks[i];
    return Value::Copy(Borrow({Borrow(hook.id), kr_op(hook.function), Borrow(hook.state)}));
  });
}

Value ListenToTrace(const KrValue* args) {
  return Listen(args[0].as.object, args[1].as.op, Object::Share(args[2].as.object));
}

void AnnounceEvent(const KrValue* args) {
  const Tensor x = args[1].tag == KR_TENSOR ? Subject(args[1]) : nullptr;
  Announce(std::string(StringOf(args[0])).c_str(), x.get());
}

Value States(const KrValue* args) {
  std::vector<Tensor> tensors;
  tensors.reserve(args[0].count);
  for (const KrValue& x : ItemsOf(args[0])) tensors.push_back(Subject(x));
  const std::vector<int64_t> states = StatesOf(tensors, ItemsOf(args[1]));
  return Value::List(states.size(), [&](size_t i) { return Value::Adopt(kr_int(states[i])); });
}

void DescribeNode(KrCall& /*call*/, const KrValue* args, KrValue* results) {
  const Node& node = Node::Of(args[0].as.object);
  results[0] = node.is_leaf() ? kr_none() : kr_op(node.op);
  results[1] = Borrow(node.sequence);
  results[2] =
      Value::List(node.inputs.size(), [&](size_t i) {
        const Edge& edge = node.inputs[i].edge;
        return Value::Copy(Borrow({edge ? Borrow(edge.object) : kr_none(), kr_int(edge.output)}));
      }).Release();
}

Value SetEnabled(const KrValue* args) {
  if (args[0].as.i == 0) NoteSteering();
  return Value::Adopt(kr_bool(RecordingScope::Switch(args[0].as.i != 0)));
}

Value IsEnabled(const KrValue* /*args*/) { return Value::Adopt(kr_bool(RecordingScope::IsOn())); }

// For a function of the arguments alone, which returns a Value or nothing.
template <auto kFunction>
void Serve(KrCall& /*call*/, const KrValue* args, [[maybe_unused]] KrValue* results) {
  if constexpr (std::is_void_v<decltype(kFunction(args))>) {
    kFunction(args);
  } else {
    results[0] = kFunction(args).Release();
  }
}
template <auto kFunction>
constexpr KrKernel kServes = kKernel<Serve<kFunction>>;

void RegisterServices(const Registrar& registrar) {
  const auto serve = [&](std::string_view schema, KrKernel kernel, const char* doc) {
    registrar.Service(Concat("autograd::", schema).c_str(), kernel, doc);
  };
  contracts::kRequiresGrad.Provide<RequiresGrad>(registrar);
  contracts::kIsLeaf.Provide<IsLeaf>(registrar);
  contracts::kRecordOpaque.Provide<NoteOpaque>(registrar);
  contracts::kNoteExport.Provide<Exporting>(registrar);
  contracts::ProvideFakeHook<CopyFlags>(
      registrar, keys::kAutograd, "autograd::copy_flags",
      "Gives a fake the requires_grad, is_leaf and grad of its original, and its hooks. "
      "Another call copies what has changed. No gradient passes from it to the original.");
  serve("set_requires_grad(Tensor x, bool requires_grad) -> ()", kServes<SetFlag>,
        "Makes x a leaf that collects its gradient, or stops that.");
  serve("get_grad(Tensor x) -> Tensor?", kServes<GetGrad>, "What backward passes have added up.");
  serve("set_grad(Tensor x, Tensor? grad) -> ()", kServes<SetGrad>, "Replaces that sum.");
  serve("add_grad(Tensor x, Tensor grad) -> ()", kServes<AddGrad>,
        "Adds to that sum, as a pass would. If there is none, the tensor becomes it.");
  serve("retain_grad(Tensor x) -> ()", kServes<Retain>, "Keeps such a sum for a non-leaf.");
  serve("retains_grad(Tensor x) -> bool", kServes<RetainsGrad>, "Whether it does.");
  serve("detach(Tensor x) -> Tensor", kServes<Detach>, "A view of x that has no history.");
  serve("differentiating(Tensor[] inputs) -> Object", kServes<Differentiating>,
        "While the result lives, a recording thread may not read or share the values of a tensor "
        "whose history leads to one of the inputs.");
  serve("is_differentiated(Tensor x) -> bool", kServes<Differentiated>, "Whether x is such a one.");
  serve("set_enabled(bool enabled) -> bool", kServes<SetEnabled>,
        "Whether this thread records calls. Returns the previous setting.");
  serve("is_enabled() -> bool", kServes<IsEnabled>, "The present setting.");

  const char* options = ", bool? retain_graph=None, bool create_graph=False)";
  serve(Concat("backward(Tensor[] outputs, Any gradients=None, Tensor[]? inputs=None", options,
               " -> ()"),
        kKernel<Backward>, "Adds to the grad of each leaf, or of each of the inputs.");
  serve(Concat("grad(Tensor[] outputs, Any gradients, Tensor[] inputs", options, " -> Any"),
        kKernel<Grad>, "A list of the inputs' gradients, with none for an input that is not used.");
  serve("have_other_leaves(Tensor[] outputs, Tensor[] leaves) -> Any", kServes<HaveOtherLeaves>,
        "For each output, whether its history leads to any leaf but these.");
  contracts::kBuiltInDerivative.Provide<BuiltInDerivative>(registrar);

  serve("grad_fn(Tensor x) -> Object?", kServes<GradFn>,
        "The node of the call that gave x its value.");
  serve("describe_node(Object node) -> (Op? op, int number, Any next)", kKernel<DescribeNode>,
        "Its operator, a number of its own, and [node or none, output] for each tensor argument.");
  serve("hook_tensor(Tensor x, Op function, Object state) -> Object", kServes<HookTensor>,
        "Calls function(state, [gradient]) with x's gradient, which its result replaces.");
  serve("hook_before(Object node, Op function, Object state) -> Object",
        kServes<HookNode<Hook::kBeforeNode>>,
        "Calls function(state, [outputs' gradients]), which its result replaces, before the node.");
  serve("hook_after(Object node, Op function, Object state) -> Object",
        kServes<HookNode<Hook::kAfterNode>>,
        "Calls function(state, [inputs' gradients, outputs' gradients]) after the node. Its result "
        "replaces the first.");
  serve("remove_hook(Object handle) -> ()", kServes<Unhook>, "Takes what one of those returned.");
  serve("hooks(Tensor x) -> Any", kServes<ListHooks>,
        "[number, function, state] for each hook that runs when a pass ends at x.");

  serve("listen(Object trace, Op function, Object state) -> Object", kServes<ListenToTrace>,
        "While the result lives, calls function(state, [event, tensor or none]) before each thing "
        "that is done under the trace and that no operator shows. To a tensor: read, assign or add "
        "for its grad, reach as an input of a pass, require, retain or hook. To none: backward, "
        "for a pass to every leaf.");
  serve("announce(str event, Tensor? x=None) -> ()", kServes<AnnounceEvent>,
        "Tells the present trace's listeners of such an event.");
  serve(
      "states(Tensor[] tensors, int[] targets) -> Any", kServes<States>,
      "A number for each tensor: 1 if it requires a gradient, 2 if it is no leaf, 4 if it retains "
      "its grad, 8 if it has one, 16 if it is or was computed from a tensor at another of the "
      "places in targets, and a multiple of 32 that changes with its hooks.");
}

}  // namespace
}  // namespace keyrail::autograd

KEYRAIL_PLUGIN("autograd", registrar) {
  using namespace keyrail;
  using namespace keyrail::autograd;
  StartVariables();
  autograd_key =
      registrar.Mode("autograd", "python_modes python_subclasses decompose functional proxy fake",
                     "fake_twins autocast", kKernel<Record>);
  views_key =
      registrar.Mode("autograd_views", "autograd", "fake_twins autocast", kKernel<CutOffViews>);
  captures_key = registrar.Mode("autograd_captures", "fake_twins autocast autograd_views autograd",
                                nullptr, kKernel<WatchCaptures>);
  RegisterServices(registrar);
  const KrValue built_in = kr_op(contracts::kBuiltInDerivative.op());
  for (const auto& [op, formula] : AllFormulas())
    registrar.Attribute(op.c_str(), "derivative", built_in);
}
