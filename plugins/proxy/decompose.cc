// The key `decompose`, which replaces each operator by primitives before a trace sees it.
//
// It lies above `functional`, since decompositions write and take views like any program. It
// notes each call that it replaces, so that the graph can keep its original: see rewrite.h.
#include "plugins/proxy/decompose.h"

#include <algorithm>
#include <mutex>
#include <vector>

#include "keyrail/sdk/format.h"
#include "libs/contracts/fake.h"
#include "libs/hash_table/hash_table.h"
#include "plugins/graph/passes/overrides.h"
#include "plugins/proxy/trace.h"

namespace keyrail::proxy {
namespace {

bool IsPrimitive(const KrOp* op) {
  return !HasTag(op, KR_OP_SERVICE) && !HasKernel(PlainForm(op), KR_ROLE_DECOMPOSITION);
}

class Decomposer {
 public:
  static constexpr char kTypeName[] = "decomposer";

  explicit Decomposer(std::span<const KrValue> keep, bool is_inner = false) {
    if (!is_inner) inner_ = MakeObject<Decomposer>(keep, true);
    for (const KrValue& kept : keep) {
      const KrOp* op = kept.as.op;
      if (op->schema == nullptr) Fail(KR_ERROR_VALUE, "cannot keep the undefined ", op->name);
      if (!IsPrimitive(op) && !HasKernel(PlainForm(op), KR_ROLE_RULE)) {
        Fail(KR_ERROR_VALUE, "cannot keep ", op->name,
             ", which is a composite: it expands before any mode sees it");
      }
      spared_[PlainForm(op)] = true;
    }
  }

  bool Spares(const KrOp* op) {
    const std::lock_guard lock(mutex_);
    const auto [entry, is_new] = spared_.try_emplace(PlainForm(op));
    if (is_new) entry->second = IsPrimitive(op);
    return entry->second;
  }

  // The instance for the calls within a noted one, which need no notes. Null for that instance.
  KrObject* inner() const { return inner_.get(); }

 private:
  Object inner_;
  std::mutex mutex_;
  HashMap<const KrOp*, bool> spared_;
};

// Gives a decomposition's results the rule's strides, and storages of their own.
class Fitter {
 public:
  explicit Fitter(std::span<const KrValue> args) {
    ForEachTensor(args, [&](const KrTensor* tensor) { taken_.push_back(tensor->storage); });
  }

  // With no plan, as for a size that depends on data, the result is row-major.
  Value Fit(const KrValue& made, const KrValue& planned) {
    const bool has_plan = planned.tag != KR_NONE;
    if (has_plan && !Resembles(made, planned)) {
      Fail(KR_ERROR_VALUE, "the decomposition gave ", FormatValue(made),
           " where the shape rule says ", FormatValue(planned));
    }
    if (made.tag == KR_LIST) {
      return Value::List(made.count, [&](size_t i) {
        return Fit(made.as.items[i], has_plan ? planned.as.items[i] : planned);
      });
    }
    KrTensor* tensor = TensorOf(made);
    if (tensor == nullptr) return Value::Copy(made);
    const Tensor plan =
        has_plan ? Tensor::Share(planned.as.tensor)
                 : NewTensor(tensor->device, MakeLayout(DTypeOf(tensor), ShapeOf(tensor)),
                             KR_STORAGE_NO_DATA);
    if (!CanStandFor(tensor, plan.get()))
      return "restride"_op(tensor, SizeList(StridesOf(plan.get())));
    taken_.push_back(tensor->storage);
    return Tensor::Share(tensor);
  }

 private:
  static bool Resembles(const KrValue& made, const KrValue& planned) {
    if (made.tag != planned.tag) return false;
    if (made.tag != KR_TENSOR) return made.count == planned.count;
    const KrTensor* a = made.as.tensor;
    const KrTensor* b = planned.as.tensor;
    return DTypeOf(a) == DTypeOf(b) && a->device == b->device &&
           Require(Equal(ShapeOf(a), ShapeOf(b)));
  }

  bool CanStandFor(const KrTensor* made, const KrTensor* plan) const {
    return (made->flags & KR_TENSOR_READ_ONLY) == 0 && made->layout.offset == 0 &&
           std::ranges::find(taken_, made->storage) == taken_.end() &&
           Known(Equal(StridesOf(made), StridesOf(plan))) &&
           Known(Size(made->storage->nbytes) == plan->storage->nbytes);
  }

  std::vector<const KrStorage*> taken_;
};

// Eager execution does not run a decomposition that has nothing to compute.
bool AllEmpty(const KrOp* op, const Results& planned) {
  bool empty = planned.size() > 0 && !HasTag(op, KR_OP_MUTATES | KR_OP_CHECKS_DATA);
  for (const KrValue& result : planned.span()) {
    empty = empty && result.tag == KR_TENSOR && Known(Size(result.as.tensor->numel) == 0);
  }
  return empty;
}

// Nor does it let one see an input that overlaps what it writes.
Value Unshared(const KrCall& call, const KrValue* args, int index) {
  const KrSchema& schema = *call.op->schema;
  return MapTensors(args[index], [&](KrTensor* input) {
    bool overlaps = false;
    ForEachWrittenTensor(schema, args, [&](const KrTensor* written) {
      overlaps |= api->tensor_overlap(written, input) != KR_OVERLAP_NONE;
    });
    return overlaps && !IsWritten(schema.args[index]) ? "copy"_op(input) : Tensor::Share(input);
  });
}

void ExpandPlain(const KrCall& call, const KrValue* args, const Results& planned,
                 KrValue* results) {
  Results made(call.num_results);
  if (AllEmpty(call.op, planned)) {
    for (int i = 0; i < call.num_results; ++i) {
      const KrTensor* plan = planned[i].as.tensor;
      made.Set(i, "empty"_op(SizeList(ShapeOf(plan)), kr_dtype(DTypeOf(plan)), plan->device));
    }
  } else {
    Arguments unshared;
    for (int i = 0; i < call.num_args; ++i) unshared.Append(Unshared(call, args, i));
    Check(api->decompose(call.op, unshared.data(), made.data()));
  }
  Fitter fitter(ArgsOf(call, args));
  for (int i = 0; i < call.num_results; ++i) {
    const int alias = call.op->schema->results[i].alias;
    const bool is_view = alias >= 0 && !IsWritten(call.op->schema->args[alias]);
    results[i] = (is_view      ? made.Take(i)
                  : alias >= 0 ? Value::Copy(args[alias])
                               : fitter.Fit(made[i], planned[i]))
                     .Release();
  }
}

bool IsFunctional() { return (api->keys_active() & keys::kFunctional.mask()) != 0; }

// The in-place and out= forms: the origin computes, and its result is written. The call that is
// noted is this one if `inner` is given, and otherwise the origin's.
void ExpandWriting(const KrCall& call, const KrValue* args, KrObject* inner, KrValue* results) {
  const KrSchema& schema = *call.op->schema;
  const int skipped = schema.form == KR_FORM_OUT ? 1 : 0;
  Value result;
  {
    const ModeScope again(keys::kDecompose.get(), inner != nullptr ? inner : call.instance);
    Check(api->call(schema.origin, args + skipped, call.num_args - skipped, result.Out()));
  }
  if (inner != nullptr) NoteDecomposed(call.op, ArgsOf(call, args), {&*result, 1}, false);
  results[0] = "copy_"_op.Invoke(args[0], result).Release();
}

void ExpandPure(const KrCall& call, const KrValue* args, KrValue* results) {
  const KrSchema& origin = *call.op->schema->origin->schema;
  const auto copy = [](KrTensor* tensor) { return "copy"_op(tensor); };
  Arguments copies;
  for (int i = 0; i < call.num_args; ++i) {
    copies.Append(IsWritten(origin.args[i]) ? MapTensors(args[i], copy) : Value::Copy(args[i]));
  }
  Results made(origin.num_results);
  Check(api->call(call.op->schema->origin, copies.data(), call.num_args, made.data()));
  for (int i = 0; i < origin.num_results; ++i) {
    const int alias = origin.results[i].alias;
    if (alias >= 0 && IsWritten(origin.args[alias])) continue;
    *results++ = (alias >= 0 ? MapTensors(made[i], copy) : made.Take(i)).Release();
  }
  for (int i = 0; i < call.num_args; ++i) {
    if (IsWritten(origin.args[i])) *results++ = copies.Take(i).Release();
  }
}

void Note(const KrCall& call, const KrValue* args, KrValue* results) {
  // Later nodes have to depend on the results alone. But functional mode may derive a view from
  // its base, and a program's composite may return a tensor that was there before.
  const bool copies = IsFunctional() || call.op->schema->plugin == nullptr;
  for (int i = 0; copies && i < call.num_results; ++i) {
    const Tensor made = Tensor::Adopt(std::exchange(results[i], kr_none()).as.tensor);
    results[i] = kr_tensor("restride"_op(made, SizeList(StridesOf(made.get()))).Release());
  }
  NoteDecomposed(call.op, ArgsOf(call, args), {results, results + call.num_results}, copies);
}

// A tensor on the host may be a scalar that joins another device's call.
const KrDevice* DeviceOfCall(const KrCall& call, const KrValue* args, const Results& planned) {
  const KrDevice* device = nullptr;
  const auto see = [&](const KrTensor* tensor) {
    if (device == nullptr || IsHost(device)) device = tensor->device;
  };
  ForEachTensor(planned.span(), see);
  if (device == nullptr) ForEachTensor(ArgsOf(call, args), see);
  return device;
}

void Handle(KrCall& call, const KrValue* args, KrValue* results) {
  Decomposer& decomposer = Unwrap<Decomposer>(call.instance);
  if (HasTag(call.op, KR_OP_IN_PLACE_VIEW) || decomposer.Spares(call.op)) {
    return Continue(call, args, results);
  }
  // Eager's errors come first.
  Results planned(call.num_results);
  if (KrError* error = api->infer(call.op, args, nullptr, planned.data())) {
    if (error->code != KR_ERROR_DATA_DEPENDENT || !HasTag(call.op, KR_OP_DYNAMIC_SHAPE)) {
      Throw(error);
    }
    api->error_free(error);
  }
  const KrDevice* device = DeviceOfCall(call, args, planned);
  const Overrides overrides = FindOverrides(call.op, device);
  if (HasOtherKernel(call.op, overrides) || (overrides.mode_keys & api->keys_active()) != 0) {
    return Continue(call, args, results);
  }
  Trace* trace = TryUnwrap<Trace>(keys::kProxy.top());
  KrObject* inner = trace != nullptr && CanNote(call.op) ? decomposer.inner() : nullptr;
  const KrForm form = call.op->schema->form;
  if (form == KR_FORM_IN_PLACE || form == KR_FORM_OUT) {
    return ExpandWriting(call, args, IsFunctional() ? nullptr : inner, results);
  }
  {
    const ModeScope again(keys::kDecompose.get(), inner != nullptr ? inner : call.instance);
    form == KR_FORM_PURE ? ExpandPure(call, args, results)
                         : ExpandPlain(call, args, planned, results);
  }
  if (inner != nullptr) Note(call, args, results);
  if (trace == nullptr) return;
  const bool is_noted = inner != nullptr || decomposer.inner() == nullptr;
  trace->Amend([&](Graph& graph) {
    AddOnce(is_noted ? graph.rewrite.noted : graph.rewrite.changed,
            {call.op, device, /*is_decomposed=*/true, overrides.count()});
  });
}

void NewDecomposer(KrCall& /*call*/, const KrValue* args, KrValue* results) {
  results[0] = kr_object(MakeObject<Decomposer>(ItemsOf(args[0])).Release());
}

void Primitives(KrCall& /*call*/, const KrValue* /*args*/, KrValue* results) {
  Value ops;
  Check(api->op_list(ops.Out()));
  std::vector<KrValue> primitives;
  std::ranges::copy_if(ItemsOf(*ops), std::back_inserter(primitives),
                       [](const KrValue& op) { return IsPrimitive(op.as.op); });
  results[0] = Value::Copy(ListValue(primitives)).Release();
}

}  // namespace

Object TraceDecomposition(const KrOp* op, std::span<const KrValue> args) try {
  // A trace that is suspended would get the calls too.
  if (!CanNote(op) || keys::kProxy.top() != nullptr) return nullptr;
  const ExcludeScope no_modes(~uint64_t{0});
  const Object fake = contracts::kNewFakeMode(true);
  const ModeScope no_data(keys::kFake.get(), fake.get());
  const Object instance = MakeObject<Trace>(std::span<const KrValue>());
  Trace& trace = Unwrap<Trace>(instance.get());
  Arguments fakes;
  for (const KrValue& arg : args) {
    fakes.Append(MapTensors(arg, [&](KrTensor* x) {
      Tensor twin = contracts::kTwin(fake.get(), x);
      trace.AddInput(x, twin.get(), "x");
      return twin;
    }));
  }
  Results planned(op->schema->num_results);
  Check(api->infer(op, fakes.data(), nullptr, planned.data()));
  if (AllEmpty(op, planned)) return nullptr;
  Results made(planned.size());
  {
    const ModeScope recorded(keys::kProxy.get(), instance.get());
    Check(api->decompose(op, fakes.data(), made.data()));
    Fitter fitter(fakes.span());
    for (int i = 0; i < made.size(); ++i) made.Set(i, fitter.Fit(made[i], planned[i]));
    trace.SetOutputs(made.span());
  }
  Object body = trace.Finish();
  const Graph& graph = Unwrap<Graph>(body.get());
  return std::ssize(graph.sources) == graph.num_inputs && graph.expressions.empty() ? body
                                                                                    : nullptr;
} catch (const Error& error) {
  if (error.code() == KR_ERROR_MEMORY || error.code() == KR_ERROR_INTERRUPTED) throw;
  return nullptr;  // The run will make the whole call, which may read data or report the error.
}

void RegisterDecomposition(const Registrar& registrar) {
  registrar.Mode("decompose", "functional proxy fake",
                 "fake_twins autocast autograd python_modes python_subclasses", kKernel<Handle>);
  RegisterNotes(registrar);
  registrar.Service("proxy::new_decomposer(Op[] keep) -> Object", kKernel<NewDecomposer>,
                    "An instance to push on the key decompose. It spares the operators in keep.");
  registrar.Service("proxy::primitives() -> Op[]", kKernel<Primitives>,
                    "The operators that have no decomposition, with their derived forms.");
}

}  // namespace keyrail::proxy
