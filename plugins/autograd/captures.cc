#include "plugins/autograd/captures.h"

#include "libs/contracts/fake.h"
#include "libs/hash_table/hash_table.h"
#include "libs/op_cache/op_cache.h"
#include "libs/overrides/overrides.h"
#include "plugins/autograd/twin_histories.h"
#include "plugins/autograd/variable.h"

namespace keyrail::autograd {
namespace {

// The instance of the key while one call's composite runs.
struct Watch {
  static constexpr char kTypeName[] = "autograd captures";

  void See(KrTensor* x) {
    if (is_recorded && Meets(x)) {
      const Lock lock = LockGraph();
      constants.push_back(Tensor::Share(x));
    }
    if (!HistoryOf(x) || std::ranges::binary_search(arguments, x)) return;
    const Lock lock = LockGraph();
    captured.push_back(Tensor::Share(x));
  }

  // Whether its storage is new to the call.
  bool Meets(const KrTensor* x) {
    const Lock lock = LockGraph();
    return storages.insert(x->storage).second;
  }

  std::vector<const KrTensor*> arguments;  // Sorted.
  std::vector<Tensor> captured;            // Those with a history.
  bool is_recorded = false;
  HashSet<const KrStorage*> storages;
  std::vector<Tensor> constants;
  Object node;  // The call's, if a pass will run the composite again.
};

bool BringsKey(const KrOp* op) {
  Value key;
  Check(api->attribute_get(PlainForm(op), "brings_key", key.Out()));
  return key->tag == KR_STRING && StringOf(*key) == captures_key->name;
}

// The key stays off until the composite itself runs.
void ContinueWatched(const KrCall& call, KrObject* watch, const KrValue* args, KrValue* results) {
  const ModeScope watching(captures_key, watch);
  const ExcludeScope until_the_composite(captures_key->mask);
  Continue(call, args, results);
}

// False if the composite fails, as one that reads data does under some modes.
bool Decomposes(const KrOp* op, const KrValue* args, KrValue* results) {
  KrError* error = api->decompose(op, args, results);
  if (error == nullptr) return true;
  if (error->code == KR_ERROR_MEMORY || error->code == KR_ERROR_INTERRUPTED) Throw(error);
  api->error_free(error);
  return false;
}

// With numbers for its symbols, and with new tensors that have no data.
Value ExampleOf(const KrValue& value) {
  if (const KrTensor* x = TensorOf(value)) {
    SizeVector shape;
    for (const Size size : ShapeOf(x)) shape.push_back(size.Hint().value_or(2));
    return NewTensor(x->device, MakeLayout(DTypeOf(x), shape), KR_STORAGE_NO_DATA);
  }
  if (value.tag == KR_LIST) {
    return Value::List(value.count, [&](size_t i) { return ExampleOf(value.as.items[i]); });
  }
  if (!IsSymbolic(value)) return Value::Copy(value);
  KrValue hint = kr_none();
  Check(value.as.sym->table->hint(value.as.sym, &hint));
  return Value::Adopt(hint.tag != KR_NONE ? hint : kr_int(2));
}

// Fake mode runs no composite, so this runs it out of every mode's sight.
bool Rehearses(const KrCall& call, const KrValue* args, KrObject* watch) {
  const KrOp* op = PlainForm(call.op);
  Arguments examples;
  for (const KrValue& arg : ArgsOf(call, args).last(op->schema->num_args)) {
    examples.Append(ExampleOf(arg));
  }
  const Object mode = contracts::kNewFakeMode(false);
  const ExcludeScope no_modes(~uint64_t{0});
  const ModeScope fake(keys::kFake.get(), mode.get());
  const ModeScope watching(captures_key, watch);
  Results unused(op->schema->num_results);
  return Decomposes(op, examples.data(), unused.data());
}

bool IsFake(const KrCall& call, const KrValue* args) {
  uint64_t keys = api->keys_active();
  ForEachTensor(ArgsOf(call, args), [&](const KrTensor* x) { keys |= x->keys; });
  return (keys & keys::kFake.mask()) != 0;
}

// Runs the composite as if the program had made its calls.
bool Inlines(const KrCall& call, const KrValue* args, Results& results) {
  api->keys_exclude(0, captures_key->mask);  // The host undoes this when the handler returns.
  if (!Decomposes(call.op, args, results.data())) return false;
  // The schema promises new, row-major tensors.
  for (int i = 0; i < results.size(); ++i) {
    results.Set(i, MapTensors(results[i], [](KrTensor* x) { return "copy"_op(x); }));
  }
  return true;
}

// The histories through which the results depend on other things than the arguments.
std::optional<std::vector<Edge>> OtherHistories(const KrCall& call, const KrValue* args) {
  Arguments constants;
  for (const KrValue& arg : ArgsOf(call, args)) {
    constants.Append(MapTensors(arg, [](KrTensor* x) {
      Tensor alias = Alias(x);
      Track(alias.get(), {});
      return alias;
    }));
  }
  Results results(call.num_results);
  if (!Inlines(call, constants.data(), results)) return std::nullopt;
  std::vector<Edge> histories;
  ForEachTensor(results.span(), [&](KrTensor* x) { histories.push_back(HistoryOf(x)); });
  return histories;
}

// The results keep their way back to the arguments, and get one to `captured` that is an error.
void RefuseGradients(const KrCall& call, const KrValue* args, const KrValue* results,
                     std::span<const Edge> captured) {
  if (std::ranges::none_of(captured, &Edge::operator bool)) return;
  const Opaque opaque(captured, Concat("cannot differentiate ", PlainForm(call.op)->name,
                                       " for a tensor that its composite captures; make that "
                                       "tensor an argument, or detach it"));
  const auto extended = [&](KrTensor* x) {
    Edge refusal = opaque.Add(Type(x));
    Edge both = NewRelay(Type(x), HistoryOf(x));
    both.node().inputs.push_back({0, Type(x), std::move(refusal), {}});
    return both;
  };
  for (int i = 0; i < call.num_results; ++i) {
    if (call.op->schema->results[i].alias >= 0) continue;
    ForEachTensor(results[i], [&](KrTensor* x) {
      if (IsInexact(DTypeOf(x))) Track(x, extended(x));
    });
  }
  ForEachWrittenTensor(*call.op->schema, args, [&](KrTensor* written) {
    const Tensor x = Subject(kr_tensor(written));
    if (!IsInexact(DTypeOf(written))) return;
    PrepareToWrite(x.get());
    FinishWrite(x.get(), extended(x.get()));
  });
}

}  // namespace

bool MayCapture(const KrOp* op) { return CachedFor<BringsKey>(op); }

void NoteDecomposedNode(KrObject* node) {
  if (Watch* watch = TryUnwrap<Watch>(api->mode_top(captures_key)))
    watch->node = Object::Share(node);
}

void WatchCaptures(KrCall& call, const KrValue* args, KrValue* results) {
  if (call.instance != nullptr) {
    Watch& watch = Unwrap<Watch>(call.instance);
    ForEachTensor(ArgsOf(call, args), [&](KrTensor* x) { watch.See(x); });
    if (MayCapture(call.op)) {
      if (IsFake(call, args)) Rehearses(call, args, call.instance);
      ContinueWatched(call, call.instance, args, results);
    } else {
      Continue(call, args, results);
    }
    return ForEachTensor(std::span(results, call.num_results),
                         [&](KrTensor* x) { watch.Meets(x); });
  }
  if (!RecordingScope::IsOn() || HasTag(call.op, KR_OP_VIEW)) return Continue(call, args, results);

  const Object object = MakeObject<Watch>();
  Watch& watch = Unwrap<Watch>(object.get());
  ForEachTensor(ArgsOf(call, args), [&](KrTensor* x) {
    watch.arguments.push_back(x);
    watch.Meets(x);
    watch.is_recorded |= static_cast<bool>(HistoryOf(x));
  });
  std::ranges::sort(watch.arguments);
  const bool is_fake = IsFake(call, args);
  if (!is_fake) ContinueWatched(call, object.get(), args, results);
  const bool runs = !is_fake || Rehearses(call, args, object.get());
  if (watch.captured.empty()) {
    if (is_fake) ContinueWatched(call, object.get(), args, results);
    for (size_t i = 0; watch.node && i < watch.constants.size(); ++i) {
      const Tensor x = Subject(Borrow(watch.constants[i]));
      Saved saved = Saved::Of(NewView(x.get(), x->layout));  // Only checked, so no trace needs it.
      const Lock lock = LockGraph();
      Node::Of(watch.node.get()).Observed().captured.push_back(std::move(saved));
    }
    return;
  }

  const bool may_repeat =
      runs && call.op->schema->origin == nullptr && !HasTag(call.op, KR_OP_MUTATES | KR_OP_RANDOM);
  const bool has_derivative = RuleFor(PlainForm(call.op), args).kind != Rule::kDecomposition;
  if (Results recorded(call.num_results);
      may_repeat && !has_derivative && Inlines(call, args, recorded)) {
    for (int i = 0; i < call.num_results; ++i) {
      const Value unrecorded = Value::Adopt(std::exchange(results[i], recorded.Take(i).Release()));
    }
    return;
  }
  api->keys_exclude(captures_key->mask, 0);
  if (is_fake) Continue(call, args, results);
  auto histories = may_repeat && has_derivative ? OtherHistories(call, args) : std::nullopt;
  if (!histories) {
    histories.emplace();
    for (const Tensor& x : watch.captured)
      histories->push_back(HistoryOf(Subject(Borrow(x)).get()));
  }
  RefuseGradients(call, args, results, *histories);
}

}  // namespace keyrail::autograd
