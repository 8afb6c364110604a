#include "plugins/proxy/trace.h"

#include <algorithm>
#include <cstring>

#include "keyrail/sdk/format.h"
#include "libs/contracts/fake.h"
#include "libs/contracts/proxy.h"
#include "plugins/graph/passes/calls.h"
#include "plugins/graph/run/autocast.h"

namespace keyrail::proxy {
namespace {

// On a storage, in place of a value: an inner trace made it, out of this one's sight.
constexpr ValueId kUnseen = -2;

// The program may write to what it was handed.
Tensor PrivateCopy(const KrTensor* read) {
  if (!IsHostBlock(read)) Fail(KR_ERROR_RUNTIME, "a read must give a row-major tensor on the host");
  Tensor copy = NewTensor(read->device, MakeLayout(DTypeOf(read), ShapeOf(read)));
  if (read->numel > 0) {
    std::memcpy(kr_tensor_data(copy.get()), kr_tensor_data(read), read->numel * read->itemsize);
  }
  return copy;
}

bool NamesDevice(std::span<const KrValue> args) {
  return std::ranges::any_of(args, [](const KrValue& arg) { return arg.tag == KR_DEVICE; });
}

// Whether the call might have succeeded on other data. Fake mode's refusal to read does not count:
// printing a tensor catches that.
bool DependsOnData(const Error& error, const KrCall& call, const KrValue* args) {
  if (error.code() == KR_ERROR_DATA_DEPENDENT) return false;
  // Asking a rule that recurses once more at each level would double the work at each.
  if (error.code() == KR_ERROR_RECURSION) return false;
  Results unused(call.num_results);
  KrError* by_rule = api->infer(call.op, args, nullptr, unused.data());
  return by_rule == nullptr || Error(by_rule).code() != error.code();
}

}  // namespace

Trace::Trace(std::span<const KrValue> hidden_from)
    : graph_(MakeObject<Graph>()),
      symbols_(Unwrap<Graph>(graph_.get())),
      fake_mode_(Object::Share(keys::kFake.top())) {
  for (const KrValue& instance : hidden_from) hidden_from_.push_back(Value::Copy(instance));
  graph().premises.autocast = CurrentAutocast();
}

Trace::~Trace() { Detach(); }

Graph& Trace::graph() {
  if (!graph_) Fail(KR_ERROR_RUNTIME, "this trace has finished");
  return Unwrap<Graph>(graph_.get());
}

// ---- Values

ValueId Trace::AddValue(const KrTensor* tensor, int32_t source) {
  Graph& g = graph();
  KrLayout layout = tensor->layout;
  KrSize shape[KR_MAX_RANK];
  KrSize strides[KR_MAX_RANK];
  if ((tensor->flags & KR_TENSOR_SYMBOLIC) != 0) {
    for (int i = 0; i < layout.ndim; ++i) {
      shape[i] = symbols_.SizeOf(layout.shape[i]);
      strides[i] = symbols_.SizeOf(layout.strides[i]);
    }
    layout = {layout.ndim, layout.dtype, shape, strides, symbols_.SizeOf(layout.offset)};
  }
  const ValueId id = g.AddValue(layout, tensor->device);
  g.values.back().source = source;
  return id;
}

Source& Trace::AddSource(Source::Kind kind, KrTensor* original, KrTensor* seen) {
  Graph& g = graph();
  const auto index = static_cast<int32_t>(g.sources.size());
  // An input's stand-in has the variables. A twin's storage may have them too, by sharing it.
  const KrTensor* model = kind == Source::Kind::kInput ? seen : original;
  Source source{};
  source.kind = kind;
  source.storage_bytes = symbols_.SizeOf(model->storage->nbytes);
  source.value = AddValue(model, index);
  if (kind != Source::Kind::kInput) {
    source.name = source.label = Concat("c", index - g.num_inputs);
    source.tensor = Tensor::Share(original);
  }
  Origin origin = {Tensor::Share(original), NewView(seen, seen->layout),
                   Size(original->storage->nbytes).Hint().value_or(0), WeakRef(seen)};
  if (source.kind != Source::Kind::kLiteral) {
    watch_.AddSource(original);
    watch_.Add(seen->storage);
  }
  // With room for both, neither push can fail and leave them out of step.
  if (origins_.size() == origins_.capacity()) origins_.reserve(2 * origins_.size() + 8);
  g.sources.push_back(std::move(source));
  origins_.push_back(std::move(origin));
  return g.sources.back();
}

void Trace::DeclareIfUnknown(const KrValue& value) {
  if (symbols_.IsNewVariable(value)) symbols_.Declare(value, Concat("u", num_unknowns_++));
}

bool Trace::WatchWrites(bool on) {
  const std::lock_guard lock(mutex_);
  return watch_.CompareVersions(on);
}

void Trace::NoteVersion(const KrStorage* storage, int64_t change) {
  const std::lock_guard lock(mutex_);
  watch_.Expect(storage, change);
}

bool Trace::HasLayout(const KrTensor* tensor, const ValueInfo& info) {
  const KrLayout& layout = tensor->layout;
  if (layout.ndim != info.layout.ndim || layout.dtype != info.layout.dtype) return false;
  const bool empty = tensor->numel == 0;
  for (int i = 0; i < layout.ndim; ++i) {
    if (!symbols_.Same(info.layout.shape[i], layout.shape[i])) return false;
    if (empty || layout.shape[i] == 1) continue;
    if (!symbols_.Same(info.layout.strides[i], layout.strides[i])) return false;
  }
  return empty || symbols_.Same(info.layout.offset, layout.offset);
}

ValueId Trace::Resolve(KrTensor* tensor) {
  const ValueId id = AttachedValue(tensor, self());
  if (id == kNobody) return ResolveStranger(tensor);
  if (HasLayout(tensor, graph().values[id])) return id;
  // A mode above changed its layout with no call.
  const ValueId base = AttachedValue(tensor->storage, self());
  return RecordAlias(tensor, base >= 0 ? base : id);
}

ValueId Trace::ResolveStranger(KrTensor* tensor) {
  Tensor original = Tensor::Share(tensor);
  Tensor seen = original;
  bool is_twin = false;
  if (fake_mode_) {
    std::optional<Tensor> found = contracts::kOriginal(fake_mode_.get(), tensor);
    is_twin = found.has_value();
    if (is_twin) original = std::move(*found);
    seen = contracts::kTwin(fake_mode_.get(), tensor);
    is_twin |= seen.get() != tensor;
  }
  ValueId id = AttachedValue(seen.get(), self());
  if (id != kNobody) return id;

  const ValueId base = AttachedValue(tensor->storage, self());
  if (base == kUnseen) {
    Fail(KR_ERROR_RUNTIME, "cannot trace ", FormatValue(kr_tensor(tensor)),
         ", which an inner trace computed; call the inner graph to get it");
  }
  if (base != kNobody && !is_twin) return RecordAlias(tensor, base);
  Source& captured = AddSource(Source::Kind::kCaptured, original.get(), seen.get());
  captured.label = "the captured tensor " + captured.name;
  SetAttachment(seen.get(), self(), kr_int(captured.value));
  return captured.value;
}

// For a view that was made with no call, of a storage that the trace knows.
ValueId Trace::RecordAlias(KrTensor* alias, ValueId base) {
  Graph& g = graph();
  if (g.values[base].layout.dtype != DTypeOf(alias)) {
    Fail(KR_ERROR_NOT_IMPLEMENTED, "cannot trace ", FormatValue(kr_tensor(alias)),
         ", a view with another dtype that no operator made");
  }
  const SizeList shape(ShapeOf(alias));
  const SizeList strides(StridesOf(alias));
  const KrValue args[] = {Reference(base), shape, strides, Size(alias->layout.offset).AsValue()};
  const KrValue result = kr_tensor(alias);
  AddNode("as_strided"_op.get(), MakeArguments("as_strided"_op.get(), args), &result);
  return static_cast<ValueId>(g.values.size() - 1);
}

// ---- Nodes

KrValue Trace::OperandTerm(const KrOp* op, const KrValue& value) {
  return graph().CopyTerm(value, [&](const KrValue& leaf) {
    if (leaf.tag != KR_TENSOR) return IsSymbolic(leaf) ? symbols_.TermOf(leaf) : leaf;
    const ValueId id = Resolve(leaf.as.tensor);
    watch_.Use(leaf.as.tensor->storage, op, leaf.as.tensor);
    // A twin has no contents to compare.
    if (const int32_t source = graph().values[id].source; source != kNobody) {
      const KrStorage* original = origins_[source].original->storage;
      if (original != leaf.as.tensor->storage) watch_.Use(original, op, leaf.as.tensor);
    }
    return Reference(id);
  });
}

std::span<const KrValue> Trace::MakeArguments(const KrOp* op, std::span<const KrValue> args) {
  const std::span<KrValue> terms = graph().Allocate<KrValue>(args.size());
  for (size_t i = 0; i < args.size(); ++i) {
    KrTensor* data = i == 0 && HasTag(op, KR_OP_LITERAL) ? args[0].as.tensor : nullptr;
    // One that the trace follows is not spelled out, so the call is an ordinary copy.
    const bool is_literal = data != nullptr && HasData(data) &&
                            AttachedValue(data, self()) == kNobody &&
                            AttachedValue(data->storage, self()) == kNobody;
    terms[i] = is_literal ? Reference(AddSource(Source::Kind::kLiteral, data, data).value)
                          : OperandTerm(op, args[i]);
  }
  return terms;
}

template <typename Visit>
void Trace::ForEachSource(const KrValue& term, Visit&& visit) {
  Graph& g = graph();
  ForEachReference({&term, 1}, [&](ValueId id) {
    if (g.values[id].source != kNobody) visit(g.sources[g.values[id].source]);
  });
}

void Trace::RefuseHiddenWrites(const KrOp* op, std::span<const KrValue> args) {
  for (size_t i = 0; i < args.size(); ++i) {
    if (!IsWritten(op->schema->args[i])) continue;
    ForEachSource(args[i], [](const Source& source) {
      Fail(KR_ERROR_RUNTIME, "cannot really write to ", source.label,
           " in a trace inside another trace or a functionalized function; use mode='fake'");
    });
  }
}

void Trace::NoteWrites(const KrOp* op, const KrValue* args) {
  ForEachWrittenTensor(*op->schema, args, [&](KrTensor* tensor) {
    watch_.AfterWrite(op, tensor);
    // A mode above may have brought a real tensor, whose twin took the write.
    if (fake_mode_) watch_.AfterWrite(op, contracts::kTwin(fake_mode_.get(), tensor).get());
  });
}

KrValue Trace::ResultTerm(const Node& node, int index, const KrValue& result) {
  Graph& g = graph();
  const auto term_of = [&](const KrValue& leaf) {
    if (leaf.tag != KR_TENSOR) {
      DeclareIfUnknown(leaf);
      return symbols_.TermOf(leaf);
    }
    KrTensor* tensor = leaf.as.tensor;
    if (HasTag(node.op, KR_OP_READS_DATA)) return g.Hold(PrivateCopy(tensor));
    if (HasTag(node.op, KR_OP_DYNAMIC_SHAPE)) {
      for (const Size size : ShapeOf(tensor)) DeclareIfUnknown(size.AsValue());
    }
    const ValueId aliased = node.Aliased(index);
    const ValueId id = AddValue(tensor, aliased != kNobody ? g.values[aliased].source : kNobody);
    SetAttachment(tensor, self(), kr_int(id));
    if (node.op->schema->results[index].alias < 0) MarkStorage(tensor->storage, id);
    return Reference(id);
  };
  return g.CopyTerm(result, term_of);
}

// A replay does not repeat the function's own changes to the default device.
std::span<const KrValue> Trace::SettleDevice(const KrOp* op, std::span<const KrValue> args) {
  NoteDefaultDevice();
  if (api->device_default() == default_device_) return args;
  const std::span<KrValue> named = graph().Allocate<KrValue>(args.size());
  std::ranges::copy(args, named.begin());
  NameDevice(op, named, api->device_default());
  return named;
}

void Trace::AddNode(const KrOp* op, std::span<const KrValue> args, const KrValue* results) {
  Graph& g = graph();
  const KrSchema& schema = *op->schema;
  if (HasTag(op, KR_OP_USES_OFFSET) && schema.num_results == 0 && !HasTag(op, KR_OP_MUTATES)) {
    // With no effect of its own, it has only announced that.
    return ForEachSource(args[0], [](Source& source) { source.uses_offset = true; });
  }
  if (HasTag(op, KR_OP_FACTORY) && !NamesDevice(args)) args = SettleDevice(op, args);
  const std::span<KrValue> terms = g.Allocate<KrValue>(schema.num_results);
  const Node node = {op, args, terms, {}};
  for (int i = 0; i < schema.num_results; ++i) terms[i] = ResultTerm(node, i, results[i]);
  g.nodes.push_back(node);
}

void Trace::MarkStorage(KrStorage* storage, ValueId id) {
  SetAttachment(storage, self(), kr_int(id));
  watch_.Add(storage);
  for (const Value& outer : hidden_from_) {
    if (TryUnwrap<Trace>(outer->as.object) != nullptr) {
      SetAttachment(storage, outer->as.object, kr_int(kUnseen));
    }
  }
}

void Trace::Record(const KrCall& call, const KrValue* args, KrValue* results) {
  if (HasTag(call.op, KR_OP_SHARES_DATA)) {
    Fail(KR_ERROR_DATA_DEPENDENT, "cannot share the memory of ", FormatValue(args[0]),
         " while tracing, since the graph would miss what is read or written there; "
         "item() and tolist() can be traced");
  }
  contracts::ForEachExposed(call, args, [&](KrTensor* tensor) { NoteExposed(tensor); });
  std::unique_lock lock(mutex_);
  // Before the call, which may change their layouts.
  const std::span<const KrValue> terms = MakeArguments(call.op, ArgsOf(call, args));
  if (!hidden_from_.empty()) RefuseHiddenWrites(call.op, terms);
  ForEachWrittenTensor(*call.op->schema, args,
                       [&](const KrTensor* tensor) { watch_.BeforeWrite(call.op, tensor); });
  lock.unlock();
  KrError* failure = api->call(call.op, args, call.num_args, results);
  if (failure != nullptr) {
    Error error(failure);
    const bool depends_on_data = DependsOnData(error, call, args);
    lock.lock();
    if (depends_on_data) data_error_ = error.Text();
    NoteWrites(call.op, args);
    Throw(error.Release());
  }
  lock.lock();
  NoteWrites(call.op, args);
  AddNode(call.op, terms, results);
}

}  // namespace keyrail::proxy
