// Fake mode: runs each operator's shape rule and nothing else.
//
// It has two keys. The outermost of all, `fake_twins`, swaps real operands for their twins, so that
// no other mode can alter a real tensor. The innermost, `fake`, takes the place of the device.
#include "keyrail/sdk/plugin.h"

#include "keyrail/sdk/format.h"
#include "libs/contracts/fake.h"
#include "plugins/fake/fake_mode.h"
#include "plugins/fake/known_values.h"

namespace keyrail::fake {
namespace {

// A literal's data stays real: it is an argument's value, not an operand.
int FirstOperand(const KrOp* op, const KrValue* args) { return IsLiteral(op, args) ? 1 : 0; }

void AdoptResults(FakeMode& mode, const KrCall& call, const KrValue* results) {
  ForEachTensor(std::span(results, call.num_results), [&](KrTensor* result) {
    if (!HasData(result)) mode.Adopt(result);
  });
}

// Calls `run(args)` with a twin in place of each operand that the mode does not own.
template <typename Run>
void WithTwins(FakeMode& mode, const KrCall& call, const KrValue* args, KrValue* results,
               Run&& run) {
  const int first = FirstOperand(call.op, args);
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

// A new symbol for the element, if the operator just hands over that of an integer tensor.
std::optional<KrValue> UnknownElement(FakeMode& mode, const KrCall& call, const KrValue* args) {
  Value gives_element;
  Check(api->attribute_get(call.op, "gives_element", gives_element.Out()));
  const KrTensor* x = gives_element->tag != KR_NONE ? TensorOf(args[0]) : nullptr;
  if (x == nullptr || !IsInteger(DTypeOf(x))) return std::nullopt;
  const bool is_signed = KindOf(DTypeOf(x)) == Kind::kSigned;
  const int bits = std::min(8 * ItemSize(DTypeOf(x)) - (is_signed ? 1 : 0), 63);
  const int64_t most = INT64_MAX >> (63 - bits);
  Symbols& symbols = mode.SymbolsFor(ArgsOf(call, args));
  const KrValue element = symbols.NewUnknown(kr_int(is_signed ? -most - 1 : 0), kr_int(most));
  symbols.NoteOrigin(element, call.op);
  return element;
}

void Read(FakeMode& mode, const KrCall& call, const KrValue* args, KrValue* results) {
  // Eager's errors come first.
  Results unused(call.num_results);
  if (KrError* error = api->infer(call.op, args, nullptr, unused.data())) {
    if (error->code != KR_ERROR_NOT_IMPLEMENTED) Throw(error);
    api->error_free(error);
  }
  if (ReadKnownValues(call, args, results)) return;
  const std::optional<KrValue> element = UnknownElement(mode, call, args);
  if (!element) RefuseRead(call, args);
  results[0] = Value::Copy(*element).Release();
}

void InferUnknownSizes(Symbols& symbols, const KrCall& call, const KrValue* args,
                       KrValue* results) {
  Check(api->infer(call.op, args, symbols.anchor(), results));
  ForEachTensor(std::span(results, call.num_results), [&](const KrTensor* result) {
    for (const Size size : ShapeOf(result)) symbols.NoteOrigin(size.AsValue(), call.op);
  });
}

// What the device would do, without the arithmetic.
void Pretend(FakeMode& mode, const KrCall& call, const KrValue* args, KrValue* results) {
  if (HasTag(call.op, KR_OP_VIEW | KR_OP_IN_PLACE_VIEW)) {
    if (!HasTag(call.op, KR_OP_IN_PLACE_VIEW)) {
      return Check(api->infer(call.op, args, nullptr, results));
    }
    // The host changes layouts without data or device.
    const ExcludeScope no_modes(~uint64_t{0});
    const KrTensor* first = TensorOf(args[0]);
    if (first == nullptr) return Continue(call, args, results);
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
  if (HasTag(call.op, KR_OP_READS_DATA)) return Read(mode, call, args, results);

  if (HasTag(call.op, KR_OP_DYNAMIC_SHAPE)) {
    InferUnknownSizes(mode.SymbolsFor(ArgsOf(call, args)), call, args, results);
  } else {
    Check(api->infer(call.op, args, nullptr, results));
  }
  for (int i = 0; i < call.num_results; ++i) {
    // A result that the rule leaves out comes from data.
    const bool is_tensor = call.op->schema->results[i].type == KR_TYPE_TENSOR;
    if (!is_tensor && results[i].tag == KR_NONE) RefuseRead(call, args);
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
  FakeMode& fake = Unwrap<FakeMode>(mode.get());
  // The modes in between may have brought real tensors of their own.
  WithTwins(fake, call, args, results,
            [&](const KrValue* twins) { Pretend(fake, call, twins, results); });
}

Object NewMode(bool isolated) { return MakeObject<FakeMode>(isolated); }

Tensor TwinIn(KrObject* mode, KrTensor* x) { return Unwrap<FakeMode>(mode).Twin(x); }

std::optional<Tensor> OriginalIn(KrObject* mode, KrTensor* twin) {
  Tensor original = Unwrap<FakeMode>(mode).Original(twin);
  return original ? std::optional(std::move(original)) : std::nullopt;
}

void Adopt(KrObject* mode, KrTensor* x) {
  if (!HasData(x)) Unwrap<FakeMode>(mode).Adopt(x);
}

Value Guards(KrObject* mode, int64_t start) {
  if (start < 0) Fail(KR_ERROR_VALUE, "guards start from 0, not ", start);
  Symbols* symbols = Unwrap<FakeMode>(mode).symbols();
  return symbols ? symbols->Guards(start) : Value::Copy(ListValue({}));
}

FakeMode& ModeIn(const KrValue* args) { return Unwrap<FakeMode>(args[0].as.object); }

void Alias(KrCall& /*call*/, const KrValue* args, KrValue* results) {
  results[0] = kr_tensor(ModeIn(args).Alias(args[1].as.tensor).Release());
}

void Originals(KrCall& /*call*/, const KrValue* args, KrValue* results) {
  results[0] = ModeIn(args).Originals().Release();
}

void Symbolic(KrCall& /*call*/, const KrValue* args, KrValue* results) {
  results[0] =
      Value(ModeIn(args).Symbolic(args[1].as.tensor, StringOf(args[2]), args[3], args[4].as.i))
          .Release();
}

void Symbol(KrCall& /*call*/, const KrValue* args, KrValue* results) {
  results[0] = Value::Copy(ModeIn(args).Symbol(args[1], StringOf(args[2])).AsValue()).Release();
}

void GuardCount(KrCall& /*call*/, const KrValue* args, KrValue* results) {
  const Symbols* symbols = ModeIn(args).symbols();
  results[0] = Borrow(symbols != nullptr ? symbols->guard_count() : 0);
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
  contracts::kNewFakeMode.Provide<NewMode>(registrar);
  contracts::kTwin.Provide<TwinIn>(registrar);
  contracts::kOriginal.Provide<OriginalIn>(registrar);
  contracts::kAdoptFake.Provide<Adopt>(registrar);
  contracts::kSymbolGuards.Provide<Guards>(registrar);
  registrar.Service("fake::alias(Object mode, Tensor x) -> Tensor", kKernel<Alias>,
                    "A new fake with the layout and the storage of x's twin.");
  registrar.Service("fake::originals(Object mode) -> Tensor[]", kKernel<Originals>,
                    "Every tensor that an isolated mode has replaced, in no order.");
  registrar.Service(
      "fake::symbolic(Object mode, Tensor x, str source, int[]? axes=None, int min_size=2) -> "
      "Tensor",
      kKernel<Symbolic>,
      "Like alias, but each size from 2 up along those axes, or all, is a variable of its own, "
      "which is assumed to be at least min_size.");
  registrar.Service("fake::symbol(Object mode, SymInt value, str source) -> SymInt",
                    kKernel<Symbol>, "A variable of any sign that has this value for now.");
  registrar.Service("fake::guard_count(Object mode) -> int", kKernel<GuardCount>,
                    "How many guards there are so far.");
}
