#include "plugins/proxy/trace.h"

#include <algorithm>
#include <cstring>

#include "absl/strings/ascii.h"
#include "keyrail/sdk/format.h"
#include "plugins/graph/ir/placement.h"
#include "plugins/graph/passes/calls.h"
#include "plugins/graph/run/autocast.h"

namespace keyrail::proxy {
namespace {

constinit const Op kGuards("fake::guards");
constinit const Op kOriginal("fake::original");
constinit const Op kTwin("fake::twin");

// On a storage, in place of a value: an inner trace made it, out of this one's sight.
constexpr ValueId kUnseen = -2;

template <typename Target>
ValueId AttachedValue(Target* target, const KrObject* trace) {
  const Value id = GetAttachment(target, trace);
  return id->tag == KR_INT ? static_cast<ValueId>(id->as.i) : kNobody;
}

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

// A captured tensor that only the graph still holds was not simply there before the call.
void RefuseTemporaries(const Graph& graph) {
  std::vector<bool> returned(graph.sources.size());
  ForEachReference(graph.outputs, [&](ValueId output) {
    if (graph.values[output].source != kNobody) returned[graph.values[output].source] = true;
  });
  for (size_t i = 0; i < graph.sources.size(); ++i) {
    const Source& source = graph.sources[i];
    const KrTensor* tensor = source.kind == Source::Kind::kCaptured ? source.tensor.get() : nullptr;
    if (tensor == nullptr || kr_use_count(&tensor->object) > 1 ||
        kr_use_count(&tensor->storage->object) > 1) {
      continue;
    }
    if ((tensor->storage->flags & KR_STORAGE_IMPORTED) == 0) {
      Fail(KR_ERROR_RUNTIME, "the function used ", FormatValue(Borrow(tensor)),
           ", which no traced call made and nothing holds now: it came from another thread, or "
           "from Python state that the function replaced; update such state in place");
    }
    // Nothing here can tell whether each call would import new memory or the same.
    if (source.written || returned[i]) {
      Fail(KR_ERROR_RUNTIME, "the function ", source.written ? "wrote to " : "returned ",
           FormatValue(Borrow(tensor)),
           ", whose memory it imported itself; import it outside the function, or use a copy");
    }
  }
}

}  // namespace

Trace::Trace(std::span<const KrValue> hidden_from)
    : graph_(MakeObject<Graph>()),
      symbols_(Unwrap<Graph>(graph_.get())),
      fake_mode_(Object::Share(api->mode_top(GetKey("fake")))) {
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

Source& Trace::AddSource(Source::Kind kind, KrTensor* original, const KrTensor* seen) {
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
                   Size(original->storage->nbytes).Hint().value_or(0)};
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

// A symbol that the example has too belongs to an outer trace.
void Trace::DeclareSizes(const KrTensor* example, const KrTensor* stand_in) {
  if (RankOf(example) != RankOf(stand_in)) {
    Fail(KR_ERROR_VALUE, FormatValue(Borrow(stand_in)), " cannot stand for ",
         FormatValue(Borrow(example)));
  }
  const auto declare = [&](Size was, Size is) {
    if (was.raw() == is.raw() || !symbols_.IsNewVariable(is.AsValue())) return;
    symbols_.Declare(is.AsValue(), Concat("s", num_sizes_++));
  };
  for (int i = 0; i < RankOf(example); ++i) declare(ShapeOf(example)[i], ShapeOf(stand_in)[i]);
  for (int i = 0; i < RankOf(example); ++i) declare(StridesOf(example)[i], StridesOf(stand_in)[i]);
  declare(example->layout.offset, stand_in->layout.offset);
  declare(example->storage->nbytes, stand_in->storage->nbytes);
}

void Trace::DeclareIfUnknown(const KrValue& value) {
  if (symbols_.IsNewVariable(value)) symbols_.Declare(value, Concat("u", num_unknowns_++));
}

std::string Trace::UniqueName(std::string_view label) {
  std::string name;
  for (const char c : label) {
    if (absl::ascii_isalnum(c) || c == '_' || !absl::ascii_isascii(c)) {
      name += c;
    } else if (!name.ends_with('_')) {
      name += '_';
    }
  }
  if (name.ends_with('_') && !label.ends_with('_')) name.pop_back();
  // Constants are c0, c1, ..., sizes s0, unknowns u0, and results v0.
  const bool reserved = name.size() > 1 && name.find_first_of("csuv") == 0 &&
                        name.find_first_not_of("0123456789_", 1) == std::string::npos &&
                        name[1] != '_';
  if (reserved || name.empty() || absl::ascii_isdigit(name[0])) name = "in_" + name;
  while (!names_.insert(name).second) name += '_';
  return name;
}

void Trace::AddInput(KrTensor* tensor, KrTensor* stand_in, std::string_view label) {
  const std::lock_guard lock(mutex_);
  Graph& g = graph();
  if (std::ssize(g.values) != g.num_inputs) Fail(KR_ERROR_RUNTIME, "inputs have to come first");
  const ValueId earlier = AttachedValue(stand_in, self());
  const Tensor seen = fake_mode_ ? kTwin(fake_mode_, stand_in) : Tensor::Share(stand_in);
  DeclareSizes(tensor, seen.get());
  Source& input = AddSource(Source::Kind::kInput, tensor, seen.get());
  ++g.num_inputs;
  g.inputs.push_back(Reference(input.value));
  input.name = UniqueName(label);
  input.label = label;
  if (earlier != kNobody) {
    input.same_as = g.values[earlier].source;
    return;
  }
  SetAttachment(seen.get(), self(), kr_int(input.value));
  SetAttachment(stand_in, self(), kr_int(input.value));
  // Another tensor on a real input's storage was captured. One on a stand-in's has an original.
  if (stand_in != tensor) SetAttachment(stand_in->storage, self(), kr_int(input.value));
}

void Trace::AddInteger(const KrValue& variable, std::string_view label) {
  const std::lock_guard lock(mutex_);
  Graph& g = graph();
  if (!symbols_.IsNewVariable(variable)) {
    Fail(KR_ERROR_VALUE, label, " has to be a new variable, not ", FormatValue(variable));
  }
  symbols_.Declare(variable, UniqueName(label));
  g.inputs.push_back(symbols_.TermOf(variable));
}

void Trace::Tie(KrTensor* input) {
  const std::lock_guard lock(mutex_);
  const int32_t index = graph().values[Resolve(input)].source;
  Source& captured = AddSource(Source::Kind::kCaptured, input, input);
  captured.label = "the tensor that the function can also reach without its arguments";
  captured.same_as = index;
}

bool Trace::WatchWrites(bool on) {
  const std::lock_guard lock(mutex_);
  return watch_.CompareVersions(on);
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
    Value found = kOriginal.Invoke(fake_mode_, tensor);
    is_twin = found->tag == KR_TENSOR;
    if (is_twin) original = found.TakeTensor();
    seen = kTwin(fake_mode_, tensor);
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
    if (fake_mode_) watch_.AfterWrite(op, kTwin(fake_mode_, tensor).get());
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

// ---- Questions

void Trace::NoteLayout(KrTensor* tensor) {
  questions_.NoteLayout(self(), fake_mode_.get(), tensor);
}

void Trace::NoteStrides(KrTensor* tensor) {
  NoteLayout(tensor);
  questions_.NoteStrides(self(), tensor);
  // With the lock taken, it is a subclass that answers the trace, and not the function, that asks.
  const std::unique_lock lock(mutex_, std::try_to_lock);
  if (!lock || !graph_ || HasData(tensor)) return;
  free_strides_.Settle(graph(), symbols_, tensor, AttachedValue(tensor, self()));
}

void Trace::NoteReadOnly(KrTensor* tensor) {
  NoteLayout(tensor);
  questions_.NoteReadOnly(self(), tensor);
}

void Trace::NoteSharing(KrTensor* a, KrTensor* b) {
  NoteLayout(a);
  NoteLayout(b);
  questions_.NoteSharing(self(), a, b);
}

void Trace::NoteDefaultDevice() {
  if (api->device_default() == default_device_) uses_default_device_ = true;
}

void Trace::Inherit(const Graph& inner, std::span<const KrValue> inputs) {
  if (inputs.size() != inner.inputs.size()) return;  // The guards will say so.
  std::vector<Tensor> tensors;
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (inner.inputs[i].tag != kReference) continue;
    if (inputs[i].tag != KR_TENSOR) return;
    tensors.push_back(Tensor::Share(inputs[i].as.tensor));
  }
  for (size_t i = 0; i < inner.sources.size(); ++i) {
    const Source& source = inner.sources[i];
    if (i == tensors.size())
      tensors.push_back(source.tensor ? source.tensor : source.watched.Lock());
    if (!tensors[i] || source.kind == Source::Kind::kLiteral) continue;
    NoteLayout(tensors[i].get());
    if (source.exact_strides) NoteStrides(tensors[i].get());
    if (source.read_only) NoteReadOnly(tensors[i].get());
  }
  for (const Sharing& sharing : inner.premises.sharings) {
    NoteSharing(tensors[sharing.first].get(), tensors[sharing.second].get());
  }
  if (inner.default_device != nullptr) NoteDefaultDevice();
  if (inner.premises.is_opaque) is_opaque_ = true;
  if (inner.premises.autocast_matters.value_or(false)) autocast_matters_ = true;
}

// ---- Finishing

bool Trace::IsResult(KrTensor* tensor) {
  const std::lock_guard lock(mutex_);
  const ValueId id = AttachedValue(tensor, self());
  if (id == kNobody) return false;
  const int32_t source = graph().values[id].source;
  return source == kNobody || origins_[source].original.get() != tensor;
}

void Trace::SetOutputs(std::span<const KrValue> outputs) {
  const std::lock_guard lock(mutex_);
  std::vector<KrValue> terms;
  for (const KrValue& output : outputs) {
    if (output.tag != KR_TENSOR && !IsSymbolic(output) &&
        (output.tag < KR_BOOL || output.tag > KR_FLOAT)) {
      Fail(KR_ERROR_TYPE, "an output is a tensor or a real number, not ", FormatValue(output));
    }
    terms.push_back(OperandTerm(nullptr, output));
  }
  graph().outputs = std::move(terms);
  // The pieces of an operator do not show whether autocast would have cast it.
  static const KrKey* const decompose_key = GetKey("decompose");
  const auto is_float32 = [](const ValueInfo& x) { return x.layout.dtype == KR_DTYPE_FLOAT32; };
  if (api->mode_top(decompose_key) != nullptr && std::ranges::any_of(graph().values, is_float32)) {
    autocast_matters_ = true;
  }
}

void Trace::AssumeGuards() {
  if (graph().variables.empty()) return;
  if (!fake_mode_) Fail(KR_ERROR_RUNTIME, "a trace with symbols has to begin in their fake mode");
  const Value guards = kGuards.Invoke(fake_mode_);
  for (const KrValue& guard : ItemsOf(*guards)) symbols_.Assume(guard);
}

void Trace::RecordPlacements() {
  Graph& g = graph();
  std::vector<Footprint> footprints(g.sources.size());
  // Of the tensors that the function only asked about, a run looks at these like any other.
  for (const Sharing& sharing : g.premises.sharings) {
    for (const size_t i : {sharing.first, sharing.second}) {
      if (i < origins_.size()) continue;
      const Tensor& tensor = g.sources[i].tensor;
      footprints[i] = Footprint((fake_mode_ ? kTwin(fake_mode_, tensor) : tensor).get(), false);
    }
  }
  for (size_t i = 0; i < origins_.size(); ++i) {
    const Source& source = g.sources[i];
    if (!source.IsGuarded() || source.same_as != kNobody) continue;
    footprints[i] = Footprint(origins_[i].as_found.get(), source.uses_offset);
    // The storage may have grown since.
    if (source.uses_offset) footprints[i].end = footprints[i].begin + origins_[i].storage_bytes;
  }
  const PerSource<Placement> placements = Place(footprints);
  // Sharing memory that nobody writes to makes no difference, unless one is read through another.
  std::vector<bool> group_matters(g.sources.size());
  for (size_t i = 0; i < g.sources.size(); ++i) {
    if (placements[i].leader != kNobody && (g.sources[i].written || g.sources[i].uses_offset)) {
      group_matters[placements[i].leader] = true;
    }
  }
  for (size_t i = 0; i < g.sources.size(); ++i) {
    const int32_t leader = placements[i].leader;
    if (leader != kNobody && group_matters[leader]) g.sources[i].placement = placements[i];
  }
}

// A stand-in and a twin of one tensor are two fakes, so only one of them took the new layout.
void Trace::RefuseSplitLayouts() {
  const Graph& g = graph();
  for (int32_t input = 0; input < g.num_inputs; ++input) {
    if (!g.sources[input].relaid) continue;
    for (const Source& captured : g.sources) {
      if (captured.tensor.get() == origins_[input].original.get() && captured.same_as == kNobody) {
        Fail(KR_ERROR_RUNTIME, "cannot trace a change to the layout of ", g.sources[input].label,
             ", which the function has also captured");
      }
    }
  }
}

void Trace::Detach() {
  for (const Origin& origin : origins_) {
    const KrValue none = kr_none();
    api->error_free(api->attachment_set(AsObject(origin.original.get()), self(), &none));
  }
  origins_.clear();
  watch_ = {};
  fake_mode_ = nullptr;
}

Object Trace::Finish() {
  const std::lock_guard lock(mutex_);
  Graph& g = graph();
  if (!data_error_.empty()) {
    Fail(KR_ERROR_DATA_DEPENDENT, "the function caught an error that depends on data, so a graph ",
         "would be wrong for other data: ", data_error_);
  }
  watch_.Finish();
  AssumeGuards();
  questions_.Answer(self(), g, origins_);
  if (uses_default_device_) g.default_device = default_device_;
  g.premises.is_opaque = is_opaque_;
  if (autocast_matters_) g.premises.autocast_matters = true;
  g.Seal();
  RecordPlacements();
  RefuseSplitLayouts();
  Detach();
  RefuseTemporaries(g);
  return std::move(graph_);
}

}  // namespace keyrail::proxy
