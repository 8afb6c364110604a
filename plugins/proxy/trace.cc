#include "plugins/proxy/trace.h"

#include <algorithm>
#include <cstring>

#include "absl/strings/ascii.h"
#include "keyrail/sdk/format.h"
#include "plugins/proxy/placement.h"

namespace keyrail::proxy {
namespace {

constinit const Op kOriginal("fake::original");
constinit const Op kTwin("fake::twin");
constinit const Op kAsStrided("as_strided");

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

size_t CountListItems(std::span<const KrValue> terms) {
  size_t count = 0;
  for (const KrValue& term : terms) {
    if (term.tag == kOpenList) count += term.count + CountListItems(TermsIn(term));
  }
  return count;
}

bool NamesDevice(std::span<const KrValue> args) {
  return std::ranges::any_of(args, [](const KrValue& arg) { return arg.tag == KR_DEVICE; });
}

// Whether the call might have succeeded on other data. Fake mode's refusal to read does not count:
// printing a tensor catches that.
bool DependsOnData(const Error& error, const KrCall& call, const KrValue* args) {
  if (error.code() == KR_ERROR_DATA_DEPENDENT) return false;
  Results unused(call.num_results);
  KrError* by_rule = api->infer(call.op, args, nullptr, unused.data());
  return by_rule == nullptr || Error(by_rule).code() != error.code();
}

// A captured tensor that only the graph still holds was not simply there before the call.
void RefuseTemporaries(const Graph& graph) {
  std::vector<bool> returned(graph.sources.size());
  for (const ValueId output : graph.outputs) {
    if (graph.values[output].source != kNobody) returned[graph.values[output].source] = true;
  }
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
    : graph_(MakeObject<Graph>()), fake_mode_(Object::Share(api->mode_top(GetKey("fake")))) {
  for (const KrValue& instance : hidden_from) hidden_from_.push_back(Value::Copy(instance));
}

Trace::~Trace() { Detach(); }

Graph& Trace::graph() {
  if (!graph_) Fail(KR_ERROR_RUNTIME, "this trace has finished");
  return Unwrap<Graph>(graph_.get());
}

// ---- Values

ValueId Trace::AddValue(const KrTensor* tensor, int32_t producer, int32_t source) {
  Graph& g = graph();
  KrLayout layout = tensor->layout;
  KrSize* sizes = g.Allocate<KrSize>(2 * static_cast<size_t>(layout.ndim)).data();
  std::copy_n(layout.shape, layout.ndim, sizes);
  std::copy_n(layout.strides, layout.ndim, sizes + layout.ndim);
  layout.shape = sizes;
  layout.strides = sizes + layout.ndim;
  g.values.push_back({layout, tensor->device, producer, source});
  return static_cast<ValueId>(g.values.size() - 1);
}

Source& Trace::AddSource(Source::Kind kind, KrTensor* original, const KrTensor* seen) {
  Graph& g = graph();
  const auto index = static_cast<int32_t>(g.sources.size());
  Source source{};
  source.kind = kind;
  source.storage_bytes = original->storage->nbytes;
  source.value = AddValue(original, kNobody, index);
  if (kind != Source::Kind::kInput) {
    source.name = source.label = Concat("c", index - g.num_inputs);
    source.tensor = Tensor::Share(original);
  }
  // With room for both, neither push can fail and leave them out of step.
  if (origins_.size() == origins_.capacity()) origins_.reserve(2 * origins_.size() + 8);
  g.sources.push_back(std::move(source));
  origins_.push_back({Tensor::Share(original), Storage::Share(seen->storage)});
  return g.sources.back();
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
  // Constants are c0, c1, ... and results v0, v1, ...
  const bool reserved = name.size() > 1 && (name[0] == 'c' || name[0] == 'v') &&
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
  Source& input = AddSource(Source::Kind::kInput, tensor, seen.get());
  ++g.num_inputs;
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

void Trace::Tie(KrTensor* input) {
  const std::lock_guard lock(mutex_);
  const int32_t index = graph().values[Resolve(input)].source;
  Source& captured = AddSource(Source::Kind::kCaptured, input, input);
  captured.label = "the tensor that the function can also reach without its arguments";
  captured.same_as = index;
}

ValueId Trace::Resolve(KrTensor* tensor) {
  const ValueId id = AttachedValue(tensor, self());
  if (id == kNobody) return ResolveStranger(tensor);
  const ValueInfo& info = graph().values[id];
  if (Known(Equal(info.shape(), ShapeOf(tensor))) && info.StridesAgree(tensor) &&
      (info.layout.offset == tensor->layout.offset || tensor->numel == 0)) {
    return id;
  }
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
  AddNode(kAsStrided.get(), MakeArguments(kAsStrided.get(), args), &result);
  return static_cast<ValueId>(g.values.size() - 1);
}

ValueId Trace::AddResult(KrTensor* result, int32_t source) {
  const ValueId id = AddValue(result, static_cast<int32_t>(graph().nodes.size()), source);
  SetAttachment(result, self(), kr_int(id));
  return id;
}

// ---- Nodes

// `term_of(KrTensor*)` gives what stands for a tensor.
template <typename TermOf>
KrValue Trace::MakeTerm(const KrValue& value, TermOf& term_of) {
  if (value.tag == KR_TENSOR) return term_of(value.as.tensor);
  if (value.tag < KR_FIRST_OWNING_TAG || value.tag == kReference) return value;
  if (!HasItems(value)) return *graph().held.emplace_back(Value::Copy(value));
  const std::span<KrValue> items = graph().Allocate<KrValue>(value.count);
  KrValue term = value;
  term.as.items = items.data();
  for (uint32_t i = 0; i < value.count; ++i) {
    items[i] = MakeTerm(value.as.items[i], term_of);
    if (items[i].tag == kReference || items[i].tag == kOpenList) term.tag = kOpenList;
  }
  return term;
}

std::span<const KrValue> Trace::MakeArguments(const KrOp* op, std::span<const KrValue> args) {
  auto operand = [&](KrTensor* tensor) { return Reference(Resolve(tensor)); };
  const std::span<KrValue> terms = graph().Allocate<KrValue>(args.size());
  for (size_t i = 0; i < args.size(); ++i) {
    KrTensor* data = i == 0 && HasTag(op, KR_OP_LITERAL) ? args[0].as.tensor : nullptr;
    terms[i] = data != nullptr ? Reference(AddSource(Source::Kind::kLiteral, data, data).value)
                               : MakeTerm(args[i], operand);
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

template <typename Visit>
void Trace::ForEachWrittenSource(const KrOp* op, std::span<const KrValue> args, Visit&& visit) {
  if (!HasTag(op, KR_OP_MUTATES)) return;
  for (size_t i = 0; i < args.size(); ++i) {
    if ((op->schema->args[i].flags & KR_PARAM_MUTATED) != 0) ForEachSource(args[i], visit);
  }
}

void Trace::AddNode(const KrOp* op, std::span<const KrValue> args, const KrValue* results) {
  Graph& g = graph();
  const KrSchema& schema = *op->schema;
  if (HasTag(op, KR_OP_USES_OFFSET)) {
    ForEachSource(args[schema.form == KR_FORM_OUT ? 1 : 0],
                  [](Source& source) { source.uses_offset = true; });
    // With no effect of its own, it has only announced that.
    if (schema.num_results == 0 && !HasTag(op, KR_OP_MUTATES)) return;
  }
  ForEachWrittenSource(op, args, [&](Source& source) {
    (HasTag(op, KR_OP_IN_PLACE_VIEW) ? source.relaid : source.written) = true;
  });
  if (HasTag(op, KR_OP_FACTORY) && !NamesDevice(args)) g.default_device = api->device_default();
  g.max_list_items = std::max(g.max_list_items, CountListItems(args));

  const std::span<KrValue> terms = g.Allocate<KrValue>(schema.num_results);
  for (int i = 0; i < schema.num_results; ++i) {
    const int alias = schema.results[i].alias;
    auto result = [&](KrTensor* tensor) {
      if (HasTag(op, KR_OP_READS_DATA)) return *g.held.emplace_back(PrivateCopy(tensor));
      const bool aliases = alias >= 0 && args[alias].tag == kReference;
      const ValueId id = AddResult(tensor, aliases ? g.values[args[alias].as.i].source : kNobody);
      if (alias < 0) MarkStorage(tensor->storage, id);
      return Reference(id);
    };
    terms[i] = MakeTerm(results[i], result);
  }
  g.nodes.push_back({op, args, terms, {}});
}

void Trace::MarkStorage(KrStorage* storage, ValueId id) {
  SetAttachment(storage, self(), kr_int(id));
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
  if (HasTag(call.op, KR_OP_IN_PLACE_VIEW) && call.op->schema->origin == nullptr) {
    // It may swap or grow a storage, which no guard would follow.
    Fail(KR_ERROR_NOT_IMPLEMENTED,
         "cannot trace an in-place view that was not derived from a view operator");
  }
  std::unique_lock lock(mutex_);
  // Before the call, which may change their layouts.
  const std::span<const KrValue> terms = MakeArguments(call.op, ArgsOf(call, args));
  if (!hidden_from_.empty()) {
    ForEachWrittenSource(call.op, terms, [](const Source& source) {
      Fail(KR_ERROR_RUNTIME, "cannot really write to ", source.label,
           " in a trace inside another trace or a functionalized function; use mode='fake'");
    });
  }
  lock.unlock();
  KrError* failure = api->call(call.op, args, call.num_args, results);
  if (failure != nullptr) {
    Error error(failure);
    if (DependsOnData(error, call, args)) {
      lock.lock();
      data_error_ = error.Text();
    }
    Throw(error.Release());
  }
  lock.lock();
  AddNode(call.op, terms, results);
}

// ---- Finishing

void Trace::SetOutputs(std::span<const KrValue> outputs) {
  const std::lock_guard lock(mutex_);
  std::vector<ValueId> ids;
  for (const KrValue& output : outputs) ids.push_back(Resolve(output.as.tensor));
  graph().outputs = std::move(ids);
}

void Trace::RecordPlacements() {
  Graph& g = graph();
  std::vector<Footprint> footprints(g.sources.size());
  for (size_t i = 0; i < g.sources.size(); ++i) {
    const Source& source = g.sources[i];
    if (!source.IsGuarded() || source.same_as != kNobody) continue;
    footprints[i] =
        Footprint(origins_[i].storage.get(), g.values[source.value].layout, source.uses_offset);
  }
  const std::vector<Placement> placements = Place(footprints);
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
  fake_mode_ = nullptr;
}

Object Trace::Finish() {
  const std::lock_guard lock(mutex_);
  Graph& g = graph();
  if (!data_error_.empty()) {
    Fail(KR_ERROR_DATA_DEPENDENT, "the function caught an error that depends on data, so a graph ",
         "would be wrong for other data: ", data_error_);
  }
  g.PlanLifetimes();
  RecordPlacements();
  RefuseSplitLayouts();
  Detach();
  RefuseTemporaries(g);
  return std::move(graph_);
}

}  // namespace keyrail::proxy
