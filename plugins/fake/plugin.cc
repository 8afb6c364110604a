// Fake mode: runs each operator's shape rule and nothing else.
//
// It has two keys. The outermost of all, `fake_twins`, swaps real operands for their twins, so that
// no other mode can alter a real tensor. The innermost, `fake`, takes the place of the device.
#include "keyrail/sdk/plugin.h"

#include "keyrail/sdk/format.h"
#include "plugins/fake/fake_mode.h"
#include "plugins/fake/known_values.h"

namespace keyrail::fake {
namespace {

// A literal's data stays real: it is an argument's value, not an operand.
int FirstOperand(const KrOp* op) { return HasTag(op, KR_OP_LITERAL) ? 1 : 0; }

void AdoptResults(FakeMode& mode, const KrCall& call, const KrValue* results) {
  ForEachTensor(std::span(results, call.num_results), [&](KrTensor* result) {
    if (!HasData(result)) mode.Adopt(result);
  });
}

// Calls `run(args)` with a twin in place of each operand that the mode does not own.
template <typename Run>
void WithTwins(FakeMode& mode, const KrCall& call, const KrValue* args, KrValue* results,
               Run&& run) {
  const int first = FirstOperand(call.op);
  bool all_owned = true;
  ForEachTensor(ArgsOf(call, args).subspan(first),
                [&](KrTensor* tensor) { all_owned = all_owned && mode.Owns(tensor); });
  if (all_owned) {
    run(args);
    AdoptResults(mode, call, results);
    return;
  }

  if (HasTag(call.op, KR_OP_IN_PLACE_VIEW) && !mode.Owns(args[0].as.tensor)) {
    Fail(KR_ERROR_RUNTIME, "cannot change the layout of ", FormatValue(args[0]),
         ", a tensor from outside fake mode; use the form that returns a view");
  }
  Arguments twins;
  for (int i = 0; i < call.num_args; ++i) {
    twins.Append(i < first ? Value::Copy(args[i])
                           : MapTensors(args[i], [&](KrTensor* real) { return mode.Twin(real); }));
  }
  run(twins.data());
  AdoptResults(mode, call, results);
  // `total += x` must leave `total` bound to the program's tensor, not to its twin.
  const KrSchema& schema = *call.op->schema;
  for (int i = 0; i < call.num_results; ++i) {
    const int alias = schema.results[i].alias;
    if (alias >= 0 && (schema.args[alias].flags & KR_PARAM_MUTATED) != 0) {
      const Value twin = Value::Adopt(results[i]);
      results[i] = kr_none();
      results[i] = Value::Copy(args[alias]).Release();
    }
  }
}

[[noreturn]] void RefuseRead(const KrCall& call, const KrValue* args) {
  Fail(KR_ERROR_DATA_DEPENDENT, "the values of the fake tensor ",
       call.num_args > 0 ? FormatValue(args[0]) : "",
       " are not known; only small literals keep theirs in fake mode");
}

void Read(const KrCall& call, const KrValue* args, KrValue* results) {
  // Eager's errors come first.
  Results unused(call.num_results);
  if (KrError* error = api->infer(call.op, args, nullptr, unused.data())) {
    if (error->code != KR_ERROR_NOT_IMPLEMENTED) Throw(error);
    api->error_free(error);
  }
  if (!ReadKnownValues(call, args, results)) RefuseRead(call, args);
}

// What the device would do, without the arithmetic.
void Pretend(const KrCall& call, const KrValue* args, KrValue* results) {
  if (HasTag(call.op, KR_OP_VIEW | KR_OP_IN_PLACE_VIEW)) {
    // The host makes views without data or device.
    const ExcludeScope no_modes(~uint64_t{0});
    const KrTensor* first = TensorOf(args[0]);
    if (first == nullptr || !HasTag(call.op, KR_OP_IN_PLACE_VIEW)) {
      return Continue(call, args, results);
    }
    const Storage storage = Storage::Share(first->storage);
    const KrSize nbytes = storage->nbytes;
    Continue(call, args, results);
    if (storage->nbytes != nbytes) ForgetKnownValues(storage.get());  // They do not grow with it.
    return;
  }
  if (HasTag(call.op, KR_OP_SHARES_DATA)) {
    Fail(KR_ERROR_DATA_DEPENDENT, "the fake tensor ", FormatValue(args[0]),
         " has no memory to share");
  }
  if (HasTag(call.op, KR_OP_READS_DATA)) return Read(call, args, results);

  Check(api->infer(call.op, args, nullptr, results));
  for (int i = 0; i < call.num_results; ++i) {
    // A rule gives only tensors. Any other result comes from data.
    if (call.op->schema->results[i].type != KR_TYPE_TENSOR) RefuseRead(call, args);
  }
  const bool known = ComputeKnownValues(call, args, results);
  if (!HasTag(call.op, KR_OP_MUTATES)) return;
  for (int i = 0; i < call.num_args; ++i) {
    if ((call.op->schema->args[i].flags & KR_PARAM_MUTATED) == 0) continue;
    ForEachTensor(args[i], [&](KrTensor* written) {
      if (!known) ForgetKnownValues(written->storage);
      __atomic_fetch_add(&written->storage->version, 1, __ATOMIC_RELAXED);
    });
  }
}

// A fake that has left its mode brings the keys but no instance.
Object ModeOf(const KrCall& call) {
  return call.instance != nullptr ? Object::Share(call.instance) : MakeObject<FakeMode>(false);
}

void SwapTwins(KrCall& call, const KrValue* args, KrValue* results) {
  const Object mode = ModeOf(call);
  WithTwins(Unwrap<FakeMode>(mode.get()), call, args, results, [&](const KrValue* twins) {
    if (call.instance != nullptr) return Continue(call, twins, results);
    // The modes in between may call factories, which have to be fake too.
    const ModeScope for_this_call(fake_key, mode.get());
    Continue(call, twins, results);
  });
}

void RunRule(KrCall& call, const KrValue* args, KrValue* results) {
  const Object mode = ModeOf(call);
  // The modes in between may have brought real tensors of their own.
  WithTwins(Unwrap<FakeMode>(mode.get()), call, args, results,
            [&](const KrValue* twins) { Pretend(call, twins, results); });
}

void NewMode(KrCall& /*call*/, const KrValue* args, KrValue* results) {
  results[0] = kr_object(MakeObject<FakeMode>(args[0].as.i != 0).Release());
}

template <Tensor (FakeMode::*Convert)(KrTensor*)>
void Conversion(KrCall& /*call*/, const KrValue* args, KrValue* results) {
  results[0] = Value((Unwrap<FakeMode>(args[0].as.object).*Convert)(args[1].as.tensor)).Release();
}

}  // namespace
}  // namespace keyrail::fake

KEYRAIL_PLUGIN("fake", registrar) {
  using namespace keyrail;
  using namespace keyrail::fake;
  twins_key = registrar.Mode(
      "fake_twins", "autocast autograd python_modes python_subclasses functional proxy fake",
      nullptr, kKernel<SwapTwins>, KR_KEY_SPREADS);
  fake_key = registrar.Mode("fake", nullptr,
                            "autocast autograd python_modes python_subclasses functional proxy",
                            kKernel<RunRule>, KR_KEY_SPREADS);
  registrar.Service("fake::new_mode(bool isolated=False) -> Object", kKernel<NewMode>,
                    "An instance to push on the keys fake_twins and fake. An isolated one treats "
                    "other modes' fakes as real.");
  registrar.Service("fake::twin(Object mode, Tensor x) -> Tensor",
                    kKernel<Conversion<&FakeMode::Twin>>,
                    "The fake that operators see in place of x.");
  registrar.Service("fake::alias(Object mode, Tensor x) -> Tensor",
                    kKernel<Conversion<&FakeMode::Alias>>,
                    "A new fake with the layout and the storage of x's twin.");
  registrar.Service("fake::original(Object mode, Tensor twin) -> Tensor?",
                    kKernel<Conversion<&FakeMode::Original>>,
                    "The tensor that an isolated mode replaced by this twin, if any.");
}
