// The proxy key, and the services through which programs trace graphs.
#include "libs/contracts/proxy.h"
#include "plugins/graph/run/guards.h"
#include "plugins/graph/run/tracer.h"
#include "plugins/graph/services/services.h"
#include "plugins/proxy/decompose.h"
#include "plugins/proxy/trace.h"

namespace keyrail::proxy {
namespace {

template <Value (*Function)(Trace&, const KrValue*)>
constexpr KrKernel kOnTrace = kKernel<Method<Trace, Function>>;

void Record(KrCall& call, const KrValue* args, KrValue* results) {
  Unwrap<Trace>(call.instance).Record(call, args, results);
}

void NewTrace(KrCall& /*call*/, const KrValue* args, KrValue* results) {
  results[0] = kr_object(MakeObject<Trace>(ItemsOf(args[0])).Release());
}

Value AddInput(Trace& trace, const KrValue* args) {
  trace.AddInput(args[0].as.tensor, args[1].as.tensor, StringOf(args[2]), args[3].as.i != 0);
  return {};
}

Value AddInteger(Trace& trace, const KrValue* args) {
  trace.AddInteger(args[0], StringOf(args[1]));
  return {};
}

Value Tie(Trace& trace, const KrValue* args) {
  trace.Tie(args[0].as.tensor);
  return {};
}

Value WatchWrites(Trace& trace, const KrValue* args) {
  return Value::Adopt(kr_bool(trace.WatchWrites(args[0].as.i != 0)));
}

void NoteVersion(KrObject* trace, KrObject* storage, int64_t change) {
  Unwrap<Trace>(trace).NoteVersion(reinterpret_cast<const KrStorage*>(storage), change);
}

void SetOpaque(KrObject* trace, bool is_opaque) { Unwrap<Trace>(trace).SetOpaque(is_opaque); }

Value SetOutputs(Trace& trace, const KrValue* args) {
  trace.SetOutputs(ListArgument(args[0], "outputs"));
  return {};
}

Value Finish(Trace& trace, const KrValue* /*args*/) {
  Object object = trace.Finish();
  const Graph& graph = Unwrap<Graph>(object.get());
  return graph.rewrite.notes.empty() ? std::move(object) : SeparateDecomposed(graph);
}

template <void (Trace::*Note)(KrTensor*)>
void NoteQuestion(KrObject* trace, KrTensor* x) {
  (Unwrap<Trace>(trace).*Note)(x);
}

bool AskSharing(KrObject* trace, KrTensor* a, KrTensor* b) {
  Unwrap<Trace>(trace).NoteSharing(a, b);
  return SharesStorage(a, b);
}

void NoteOptionalCopy(KrObject* trace, KrTensor* x, KrTensor* copy) {
  Unwrap<Trace>(trace).NoteOptionalCopy(x, copy);
}

void NoteDefaultDevice(KrObject* trace) { Unwrap<Trace>(trace).NoteDefaultDevice(); }

Value IsComputed(Trace& trace, const KrValue* args) {
  KrTensor* x = args[0].as.tensor;
  const bool is_known = GetAttachment(x->storage, ObjectOf(&trace))->tag != KR_NONE;
  return Value::Adopt(kr_bool(is_known || !HasData(x)));
}

Value IsResult(Trace& trace, const KrValue* args) {
  return Value::Adopt(kr_bool(trace.IsResult(args[0].as.tensor)));
}

void NoteMapped(const KrTensor* x) { MarkAsMapped(x->storage); }

Trace* CurrentTrace() { return TryUnwrap<Trace>(keys::kProxy.top()); }

void InheritGuards(const Graph& inner, std::span<const KrValue> inputs) {
  if (Trace* trace = CurrentTrace()) trace->Inherit(inner, inputs);
}

void InheritRewrite(const Graph& inner) {
  if (Trace* trace = CurrentTrace()) {
    trace->Amend([&](Graph& traced) {
      for (const ChangedCall& call : inner.rewrite.changed) AddOnce(traced.rewrite.changed, call);
    });
  }
}

void Register(const Registrar& registrar) {
  registrar.Mode("proxy", "fake", "functional", kKernel<Record>);
  tracer = {InheritGuards, InheritRewrite, TraceDecomposition};

  registrar.Service("proxy::new_trace(Object[] hidden_from) -> Object", kKernel<NewTrace>,
                    "An instance to push on the key proxy. Make it inside the fake mode, if any. "
                    "hidden_from lists the suspended modes that would miss its real effects.");
  registrar.Service(
      "proxy::add_input(Object trace, Tensor x, Tensor stand_in, str label, "
      "bool is_weight=False) -> ()",
      kOnTrace<AddInput>,
      "Declares the next input. The function gets stand_in: x, or a fake of it, "
      "whose sizes may be new variables. A weight gets the flag KR_VALUE_WEIGHT.");
  registrar.Service("proxy::add_integer(Object trace, SymInt variable, str label) -> ()",
                    kOnTrace<AddInteger>, "Declares the next input, a new integer variable.");
  registrar.Service("proxy::tie(Object trace, Tensor input) -> ()", kOnTrace<Tie>,
                    "Says that the function may also have captured this input.");
  registrar.Service("proxy::watch_writes(Object trace, bool on) -> bool", kOnTrace<WatchWrites>,
                    "Whether a write that no traced call made is an error; at first it is not. "
                    "Gives the earlier setting.");
  contracts::kNoteLayout.Provide<NoteQuestion<&Trace::NoteLayout>>(registrar);
  contracts::kNoteStrides.Provide<NoteQuestion<&Trace::NoteStrides>>(registrar);
  contracts::kNoteReadOnly.Provide<NoteQuestion<&Trace::NoteReadOnly>>(registrar);
  contracts::kNoteOptionalCopy.Provide<NoteOptionalCopy>(registrar);
  contracts::kNoteExposed.Provide<NoteQuestion<&Trace::NoteExposed>>(registrar);
  contracts::kNoteDefaultDevice.Provide<NoteDefaultDevice>(registrar);
  contracts::kSharesStorage.Provide<AskSharing>(registrar);
  contracts::kNoteMapped.Provide<NoteMapped>(registrar);
  contracts::kNoteVersion.Provide<NoteVersion>(registrar);
  contracts::kSetOpaque.Provide<SetOpaque>(registrar);
  registrar.Service("proxy::is_computed(Object trace, Tensor x) -> bool", kOnTrace<IsComputed>,
                    "Whether x has no data, or a storage that a traced call made.");
  registrar.Service("proxy::is_result(Object trace, Tensor x) -> bool", kOnTrace<IsResult>,
                    "Whether the trace has a value for x, and did not get x from outside.");
  registrar.Service("proxy::set_outputs(Object trace, Any outputs) -> ()", kOnTrace<SetOutputs>,
                    "Declares the list of tensors and symbols that the function returned.");
  registrar.Service("proxy::finish(Object trace) -> Object", kOnTrace<Finish>,
                    "Ends the trace and gives its graph.");

  RegisterRunning(registrar);
  RegisterGraphTools(registrar);
  RegisterInspection(registrar);
  RegisterDecomposition(registrar);
}

}  // namespace

}  // namespace keyrail::proxy

KEYRAIL_PLUGIN("proxy", registrar) { keyrail::proxy::Register(registrar); }
