// Functional mode: turns each call into pure calls on values, by its schema, tags and form alone.
#include "keyrail/sdk/plugin.h"

#include "keyrail/sdk/format.h"
#include "libs/contracts/fake.h"
#include "libs/contracts/proxy.h"
#include "plugins/functional/mode.h"
#include "plugins/functional/views.h"

namespace keyrail::functional {
namespace {

// The arguments of a call, with the value of each tensor in its place.
class Lowered {
 public:
  Lowered(Mode& mode, const KrOp* op, const KrValue* args) : op_(op) {
    bool in_place = HasTag(op, KR_OP_USES_OFFSET);
    const auto read = [&](KrTensor* tensor) {
      Tensor value = in_place ? mode.ReadInPlace(tensor) : mode.Read(tensor);
      same_strides_ = same_strides_ && (value.get() == tensor ||
                                        Known(Equal(StridesOf(value.get()), StridesOf(tensor))));
      return value;
    };
    for (int i = 0; i < op->schema->num_args; ++i) {
      bool has_tensors = false;
      ForEachTensor(args[i], [&](KrTensor* /*tensor*/) { has_tensors = true; });
      if (has_tensors) owned_.Append(MapTensors(args[i], read));
      args_[i] = has_tensors ? owned_[owned_.size() - 1] : args[i];
      in_place = false;
    }
  }

  void Call(Results& results) const {
    Check(api->call(op_, args_, op_->schema->num_args, results.data()));
  }
  // If so, the results have eager's strides too.
  bool same_strides() const { return same_strides_; }

 private:
  const KrOp* op_;
  bool same_strides_ = true;
  Arguments owned_;
  KrValue args_[KR_MAX_ARGS];
};

// Raises eager's errors. False if only running the operator can tell what its results are like.
bool TryInfer(const KrOp* op, const KrValue* args, Results& results) {
  KrError* error = api->infer(op, args, nullptr, results.data());
  if (error == nullptr) return true;
  if (error->code != KR_ERROR_NOT_IMPLEMENTED && error->code != KR_ERROR_DATA_DEPENDENT) {
    Throw(error);
  }
  api->error_free(error);
  return false;
}

// Calls `visit(a's tensor, b's)` along two values of the same structure.
template <typename Visit>
void ForEachPair(const KrValue& a, const KrValue& b, const Visit& visit) {
  if (a.tag == KR_TENSOR) return visit(a.as.tensor, b.as.tensor);
  if (a.tag != KR_LIST) return;
  for (uint32_t i = 0; i < a.count; ++i) ForEachPair(a.as.items[i], b.as.items[i], visit);
}

// What the program gets for a result from below. `inferred` has eager's layouts, unless it is none.
Value Present(Mode& mode, const KrValue& computed, Value inferred) {
  if (inferred->tag == KR_NONE) {
    inferred = MapTensors(computed, [](KrTensor* value) {
      const bool keeps_strides =
          HasSymbols(value) || IsContiguous(value) || IsForwards(Region::Of(value));
      const Sizes strides = keeps_strides ? StridesOf(value) : Sizes();
      return NewTensor(value->device, MakeLayout(DTypeOf(value), ShapeOf(value), strides),
                       KR_STORAGE_NO_DATA);
    });
  }
  ForEachPair(*inferred, computed, [&](KrTensor* tensor, KrTensor* value) {
    mode.AddResult(tensor, Tensor::Share(value));
  });
  return inferred;
}

void Compute(Mode& mode, const KrCall& call, const KrValue* args, KrValue* results) {
  const Lowered lowered(mode, call.op, args);
  Results computed(call.num_results);
  lowered.Call(computed);
  const bool for_host = HasTag(call.op, KR_OP_READS_DATA);
  Results inferred(call.num_results);
  if (!for_host && !lowered.same_strides()) TryInfer(call.op, args, inferred);
  for (int i = 0; i < call.num_results; ++i) {
    results[i] =
        (for_host ? computed.Take(i) : Present(mode, computed[i], inferred.Take(i))).Release();
  }
}

// The pure form of a view may reach beyond its operand, so the operand's value will not do.
void CopyViews(Mode& mode, const KrCall& call, const KrValue* args, KrValue* results) {
  Results views(call.num_results);
  InferViews(mode, call.op->schema->origin, args, views.data());
  Results inferred(call.num_results);
  TryInfer(call.op, args, inferred);
  for (int i = 0; i < call.num_results; ++i) {
    const Value copies = MapTensors(views[i], [&](KrTensor* view) { return mode.ReadCopy(view); });
    results[i] = Present(mode, *copies, inferred.Take(i)).Release();
  }
}

// With no rule to ask, eager too finds this out only once it has the result.
void CheckFits(const KrOp* op, KrTensor* destination, KrTensor* result) {
  const bool casts = CanCastSameKind(DTypeOf(result), DTypeOf(destination));
  if (casts &&
      (HasTag(op, KR_OP_POINTWISE) ? BroadcastsTo(ShapeOf(result), ShapeOf(destination))
                                   : Guard(Equal(ShapeOf(result), ShapeOf(destination))))) {
    return;
  }
  Fail(casts ? KR_ERROR_VALUE : KR_ERROR_TYPE, "cannot write ", FormatValue(kr_tensor(result)),
       " to ", FormatValue(kr_tensor(destination)));
}

// The in-place and out= forms: the origin computes, and its result is written.
void WriteResult(Mode& mode, const KrCall& call, const KrValue* args, KrValue* results) {
  const KrSchema& schema = *call.op->schema;
  Results inferred(1);
  const bool checked = TryInfer(call.op, args, inferred);
  Results computed(1);
  Lowered(mode, schema.origin, schema.form == KR_FORM_OUT ? args + 1 : args).Call(computed);
  if (!checked) CheckFits(call.op, args[0].as.tensor, computed[0].as.tensor);
  mode.Write(args[0].as.tensor, computed[0], /*spare=*/true);
  results[0] = Value::Copy(args[0]).Release();
}

// Any other operator that writes: its pure form returns the new contents after its other results.
void WriteThroughPureForm(Mode& mode, const KrCall& call, const KrValue* args, KrValue* results) {
  const KrSchema& schema = *call.op->schema;
  Results inferred(call.num_results);
  TryInfer(call.op, args, inferred);
  Results computed(schema.pure->schema->num_results);
  Lowered(mode, schema.pure, args).Call(computed);

  int next = 0;
  for (int i = 0; i < call.num_results; ++i) {
    const int alias = schema.results[i].alias;
    results[i] =
        (alias >= 0 ? Value::Copy(args[alias]) : Present(mode, computed[next++], inferred.Take(i)))
            .Release();
  }
  for (int i = 0; i < call.num_args; ++i) {
    if (!IsWritten(schema.args[i])) continue;
    ForEachPair(args[i], computed[next++], [&](KrTensor* tensor, KrTensor* value) {
      mode.Write(tensor, kr_tensor(value), /*spare=*/true);
    });
  }
}

void AnyOperator(Mode& mode, const KrCall& call, const KrValue* args, KrValue* results) {
  const KrSchema& schema = *call.op->schema;
  if (HasTag(call.op, KR_OP_IN_PLACE_VIEW)) return ViewInPlace(mode, call, args, results);
  if (HasTag(call.op, KR_OP_VIEW)) return InferViews(mode, call.op, args, results);
  if (schema.form == KR_FORM_PURE && HasTag(schema.origin, KR_OP_VIEW)) {
    return CopyViews(mode, call, args, results);
  }
  if (HasTag(call.op, KR_OP_SHARES_DATA)) {
    Fail(KR_ERROR_BUFFER, "cannot share the memory of ", FormatValue(args[0]),
         " inside a functionalized function, which does not keep it up to date; read the values "
         "with item(), tolist() or np.array(), or return the tensor");
  }
  if (HasTag(call.op, KR_OP_USES_OFFSET) && call.num_results == 0 &&
      !HasTag(call.op, KR_OP_MUTATES)) {
    return mode.NoteOffset(args[0].as.tensor);
  }
  if (!HasTag(call.op, KR_OP_MUTATES)) return Compute(mode, call, args, results);
  (schema.form == KR_FORM_PLAIN ? WriteThroughPureForm : WriteResult)(mode, call, args, results);
}

// `copy_` has a pure form too, but that would read the destination only to overwrite it.
void CopyInto(Mode& mode, const KrCall& call, const KrValue* args, KrValue* results) {
  Check(api->infer(call.op, args, nullptr, results));
  KrTensor* destination = args[0].as.tensor;
  KrTensor* source = TensorOf(args[1]);
  if (source == nullptr) return mode.Write(destination, args[1], /*spare=*/false);
  // Python ends `x[i] += y` by assigning x[i] to itself.
  if (mode.AreSame(destination, source)) return;
  mode.Write(destination, Borrow(mode.Read(source)), /*spare=*/false);
}

// If it waited for the function's end, other threads would draw the same numbers meanwhile.
void TakeDraws(Mode& mode, const KrCall& call, const KrValue* args, KrValue* results) {
  const bool is_watched = (api->keys_active() & ~functional_key->mask) != 0;
  (!is_watched && mode.IsAsOutside(args[0].as.tensor) ? Compute : AnyOperator)(mode, call, args,
                                                                               results);
}

// Fake mode's outer key sees only what reaches the program, and would take a result that a mode in
// between has kept for a real tensor.
void AdoptIfFake(const KrCall& call, const KrValue* results) {
  KrObject* fake_mode = keys::kFake.top();
  for (int i = 0; i < call.num_results && fake_mode != nullptr; ++i) {
    if (IsWritten(call.op->schema->results[i])) continue;
    ForEachTensor(results[i], [&](KrTensor* made) { contracts::kAdoptFake(fake_mode, made); });
  }
}

template <void (*Handler)(Mode&, const KrCall&, const KrValue*, KrValue*)>
void Handle(KrCall& call, const KrValue* args, KrValue* results) {
  Mode& mode = Unwrap<Mode>(call.instance);
  const std::unique_lock lock = mode.Lock();
  ForEachTensor(ArgsOf(call, args), [&](KrTensor* tensor) { mode.FollowStreams(tensor); });
  contracts::ForEachExposed(call, args, NoteExposed);
  Vector<std::pair<KrStorage*, uint64_t>> versions;
  if (!HasTag(call.op, KR_OP_IN_PLACE_VIEW)) {
    ForEachWrittenTensor(*call.op->schema, args, [&](KrTensor* tensor) {
      versions.emplace_back(tensor->storage, Versions::Of(tensor->storage));
    });
  }
  Handler(mode, call, args, results);
  for (const auto& [storage, version] : versions) mode.versions().Set(storage, version + 1);
  AdoptIfFake(call, results);
}

void NewMode(KrCall& /*call*/, const KrValue* args, KrValue* results) {
  results[0] = kr_object(MakeObject<Mode>(args[0].as.i != 0).Release());
}

void Finish(KrCall& /*call*/, const KrValue* args, KrValue* /*results*/) {
  Mode& mode = Unwrap<Mode>(args[0].as.object);
  if (api->mode_top(functional_key) == args[0].as.object) {
    Fail(KR_ERROR_RUNTIME, "pop the mode before finishing it");
  }
  const std::unique_lock lock = mode.Lock();
  mode.Finish();
}

}  // namespace
}  // namespace keyrail::functional

KEYRAIL_PLUGIN("functional", registrar) {
  using namespace keyrail;
  using namespace keyrail::functional;
  functional_key = registrar.Mode("functional", "proxy fake",
                                  "fake_twins autocast autograd python_modes python_subclasses",
                                  kKernel<Handle<AnyOperator>>);
  registrar.Register(KR_ROLE_MODE, "copy_", "functional", kKernel<Handle<CopyInto>>);
  registrar.Register(KR_ROLE_MODE, "take_draws_", "functional", kKernel<Handle<TakeDraws>>);
  registrar.Service("functional::new_mode(bool remove_views=False) -> Object", kKernel<NewMode>,
                    "An instance to push on the key functional, for one call of a function.");
  registrar.Service("functional::finish(Object mode) -> ()", kKernel<Finish>,
                    "After the pop: writes back, and makes the mode's tensors ordinary ones.");
}
