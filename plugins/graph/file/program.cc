#include "plugins/graph/file/program.h"

#include <algorithm>
#include <optional>

#include "absl/strings/ascii.h"
#include "plugins/graph/file/coding.h"
#include "plugins/graph/file/verify.h"

namespace keyrail::graph {
namespace {

// The host remembers each device's name for ever.
constexpr size_t kMaxDevices = 1024;
constexpr size_t kLongestLabel = 256;

// Sets of codes: what may stand in each place.
template <typename... Codes>
constexpr uint32_t SetOf(Codes... codes) {
  return ((1U << static_cast<int>(codes)) | ...);
}
constexpr uint32_t kReals = SetOf(Code::kFalse, Code::kTrue, Code::kInt, Code::kFloat);
constexpr uint32_t kSizes = SetOf(Code::kInt, Code::kSymbolic);
constexpr uint32_t kPlain =
    kReals | SetOf(Code::kNone, Code::kUnsigned, Code::kComplex, Code::kString, Code::kDType,
                   Code::kDevice, Code::kEllipsis, Code::kList, Code::kSlice);
constexpr uint32_t kArguments = kPlain | SetOf(Code::kOperator, Code::kValue, Code::kSymbolic);

// An operator, and how the schema that the file was written for differs from today's.
struct Operator {
  const KrOp* op;
  int num_args;
  // The names and defaults of the arguments that today's schema does not have yet.
  std::vector<std::pair<std::string_view, std::optional<KrValue>>> newer;
};

bool Accepts(uint32_t tags, uint32_t item_tags, const KrValue& term) {
  const auto has = [&](KrTag tag) { return ((tags >> tag) & 1) != 0; };
  if (term.tag == kReference) return has(KR_TENSOR);
  if (term.tag == kExpression) return has(KR_INT) || has(KR_FLOAT) || has(KR_BOOL);
  if (term.tag == kOpenSlice) return has(KR_SLICE);
  if (term.tag != KR_LIST && term.tag != kOpenList) return has(term.tag);
  return has(KR_LIST) && std::ranges::all_of(TermsIn(term), [&](const KrValue& item) {
           return Accepts(item_tags, item_tags, item);
         });
}

class Parser {
 public:
  Parser(std::string_view bytes, const ReadOptions& options)
      : in_(bytes), options_(options), graph_(Unwrap<Graph>(result_.loaded.graph.get())) {}

  Program Parse(uint32_t version, uint64_t data_start, uint64_t data_end, MapBlock map) {
    result_.loaded.interface = in_.String();
    Repeat([&] { ParseDevice(); });
    Repeat([&] { ParseOperator(); });
    ParseBlocks(data_start, data_end, map);
    Repeat([&] { ParseTensor(); });
    Repeat([&] { ParseVariable(); });
    Repeat([&] { ParseExpression(); });
    Repeat([&] { graph_.conditions.push_back(ExpressionIndex()); });
    ParseSources();
    Repeat([&] { ParseNode(); });
    ParseInputs();
    Repeat([&] { graph_.outputs.push_back(Term(kReals | SetOf(Code::kValue, Code::kSymbolic))); });
    const KrValue device = Term(SetOf(Code::kNone, Code::kDevice));
    if (device.tag == KR_DEVICE) graph_.default_device = device.as.device;
    if (version >= 2) ParsePremises();
    if (!in_.done()) Corrupted("bytes follow the end of its program");
    return std::move(result_);
  }

 private:
  void Repeat(absl::FunctionRef<void()> parse) {
    for (uint32_t count = in_.Length(); count > 0; --count) parse();
  }

  ExpressionId ExpressionIndex() { return in_.Index(graph_.expressions.size(), "expression"); }
  const KrDevice* Device() { return devices_[in_.Index(devices_.size(), "device")]; }
  // kNobody, or a number below `count`.
  int32_t OptionalIndex(size_t count, const char* what) { return in_.Index(count + 1, what) - 1; }

  KrDType DType() {
    const int32_t dtype = in_.Index(INT32_MAX, "dtype");
    if (!IsDType(dtype)) Corrupted(Concat("there is no dtype ", dtype));
    return dtype;
  }

  // Code generators paste these into source.
  std::string Identifier() {
    const std::string_view name = in_.String();
    const auto is_allowed = [](char c) {
      return absl::ascii_isalnum(c) || c == '_' || !absl::ascii_isascii(c);
    };
    if (name.empty() || !std::ranges::all_of(name, is_allowed)) {
      Corrupted(Concat("'", Printable(name), "' is not an identifier"));
    }
    return std::string(name);
  }

  // ---- Terms

  KrValue Term(uint32_t allowed, int depth = 0) {
    const int32_t code = in_.Index(32, "kind of term");
    if (((allowed >> code) & 1) == 0) Corrupted(Concat("a term of kind ", code, " is misplaced"));
    switch (static_cast<Code>(code)) {
      case Code::kNone:
        return kr_none();
      case Code::kFalse:
        return kr_bool(0);
      case Code::kTrue:
        return kr_bool(1);
      case Code::kInt:
        return kr_int(in_.Signed());
      case Code::kUnsigned:
        return kr_uint(in_.Number());
      case Code::kFloat:
        return kr_float(in_.Float());
      case Code::kComplex: {
        const std::span<double> parts = graph_.Allocate<double>(2);
        for (double& part : parts) part = in_.Float();
        return kr_complex(parts.data());
      }
      case Code::kString:
        return graph_.Hold(Value::Copy(StringValue(in_.String())));
      case Code::kDType:
        return kr_dtype(DType());
      case Code::kDevice:
        return kr_device(Device());
      case Code::kOperator:
        return kr_op(operators_[in_.Index(operators_.size(), "operator")].op);
      case Code::kEllipsis:
        return kr_ellipsis();
      case Code::kList:
        return Items(KR_LIST, in_.Length(), allowed, depth);
      case Code::kSlice:
        return Items(KR_SLICE, 3, allowed & (kSizes | SetOf(Code::kNone)), depth);
      case Code::kValue:
        return Reference(ValueIndex());
      case Code::kSymbolic:
        return ExpressionTerm(ExpressionIndex());
      case Code::kNewValue:
        return Reference(NewValue());
      case Code::kTensor:
        return graph_.Hold(HostTensor(in_.Index(tensors_.size(), "tensor"), /*row_major=*/true));
    }
    __builtin_unreachable();
  }

  KrValue Items(KrTag tag, uint32_t count, uint32_t allowed, int depth) {
    if (depth == kMaxTermDepth) Corrupted("its lists are nested too deeply");
    const std::span<KrValue> items = graph_.Allocate<KrValue>(count);
    for (KrValue& item : items) item = Term(allowed, depth + 1);
    if (!std::ranges::all_of(items, IsPlain)) tag = tag == KR_LIST ? kOpenList : kOpenSlice;
    return {tag, count, {.items = items.data()}};
  }

  KrSize SizeTerm() {
    const KrValue term = Term(kSizes);
    if (term.tag == kExpression) return ExpressionSize(static_cast<ExpressionId>(term.as.i));
    if (kr_size_is_symbolic(term.as.i)) Corrupted(Concat(term.as.i, " is not a size"));
    return term.as.i;
  }

  // Lasts until the next call.
  KrLayout Layout() {
    const KrDType dtype = DType();
    const int32_t ndim = in_.Index(KR_MAX_RANK + 1, "rank");
    for (int i = 0; i < 2 * ndim; ++i) sizes_[i] = SizeTerm();
    return {ndim, dtype, sizes_, sizes_ + ndim, SizeTerm()};
  }

  ValueId NewValue() {
    const KrDevice* device = Device();
    return graph_.AddValue(Layout(), device);
  }

  // The sources' values come first.
  ValueId ValueIndex() {
    const ValueId id = in_.Index(graph_.values.size(), "value");
    if (id < std::ssize(graph_.sources)) {
      const Source& source = graph_.sources[id];
      if (source.kind != Source::Kind::kInput && !source.tensor) {
        Corrupted(Concat("the constant ", source.name, " has no data"));
      }
    }
    return id;
  }

  // ---- Tables

  void ParseDevice() {
    const std::string label(in_.String());
    if (devices_.size() == kMaxDevices) Corrupted("it names too many devices");
    const std::string type = label.substr(0, label.find(':'));
    const auto is_allowed = [](char c) { return absl::ascii_isalnum(c) || c == '_' || c == ':'; };
    if (label.size() > kLongestLabel || !std::ranges::all_of(label, is_allowed)) {
      Corrupted(Concat("'", Printable(label), "' is not a device"));
    }
    if (options_.captured && options_.device == nullptr && !api->device_def(type.c_str())) {
      Fail(KR_ERROR_PLUGIN, "the graph file needs the device '", type, "', whose plugin is not ",
           "loaded; load the plugin first, or name another device to load the graph on");
    }
    if (KrError* error = api->device_get(label.c_str(), &devices_.emplace_back())) {
      Corrupted(Error(error).what());
    }
  }

  void ParseOperator() {
    const std::string name(in_.String());
    const std::string_view plugin = in_.String();
    const std::string_view text = in_.String();
    const KrOp* op = name.find('\0') == name.npos ? api->op_find(name.c_str()) : nullptr;
    if (op == nullptr) FailUndefined(name, plugin);
    if (HasTag(op, kTagsNotInFiles)) Corrupted(Concat("a graph cannot call ", op->name));
    const KrSchema& schema = *op->schema;

    Operator entry = {op, in_.Index(KR_MAX_ARGS + 1, "number of arguments")};
    bool agrees = true;
    for (int i = 0; i < entry.num_args; ++i) {
      const std::string_view arg = in_.String();
      const bool is_written = in_.Flag();
      const auto fallback = in_.Flag() ? std::optional(Term(kPlain)) : std::nullopt;
      if (i < schema.num_args) {
        agrees &= arg == schema.args[i].name && is_written == IsWritten(schema.args[i]);
      } else {
        entry.newer.emplace_back(arg, fallback);
      }
    }
    for (int i = entry.num_args; i < schema.num_args; ++i) {
      agrees &= (schema.args[i].flags & KR_PARAM_DEFAULT) != 0;
    }
    agrees &= in_.Index(KR_MAX_RESULTS + 1, "number of results") == schema.num_results;
    for (int i = 0; agrees && i < schema.num_results; ++i) {
      agrees = OptionalIndex(KR_MAX_ARGS, "argument") == schema.results[i].alias;
    }
    if (!agrees) {
      Fail(KR_ERROR_PLUGIN, "the graph file was written for the operator ", Printable(text),
           ", but here it is ", schema.text);
    }
    operators_.push_back(std::move(entry));
  }

  [[noreturn]] static void FailUndefined(std::string_view name, std::string_view plugin) {
    std::string why = Concat(" from the plugin '", Printable(plugin), "', which is not loaded");
    if (plugin.empty()) why = ", which the program that saved it had defined; define it first";
    for (int32_t i = 0; const KrPluginInfo* info = api->plugin_at(i); ++i) {
      if (info->error != nullptr || plugin != info->name) continue;
      why = Concat(", which needs a newer version of the plugin '", plugin, "'");
    }
    Fail(KR_ERROR_PLUGIN, "the graph file calls the operator ", Printable(name), why);
  }

  void ParseBlocks(uint64_t position, uint64_t data_end, MapBlock map) {
    Repeat([&] {
      const int32_t index = OptionalIndex(devices_.size(), "device");
      const uint64_t nbytes = in_.Number();
      position += PaddingAt(position);
      if (position > data_end || nbytes > data_end - position) {
        Corrupted("its constants are larger than itself");
      }
      const bool stays = index == kNobody;
      const KrDevice* device = stays             ? api->device_host()
                               : options_.device ? options_.device
                                                 : devices_[index];
      const bool may_map = device == api->device_host();
      Storage& block = result_.blocks.emplace_back(may_map ? map(position, nbytes) : nullptr);
      position += nbytes;
      if (block) return;
      Check(api->storage_new(device, static_cast<KrSize>(nbytes),
                             stays || options_.captured ? 0 : KR_STORAGE_NO_DATA, block.Out()));
    });
    if (position != data_end) Corrupted("bytes follow the end of its constants");
  }

  // There are no expressions yet, so its sizes are numbers.
  void ParseTensor() {
    KrStorage* storage = result_.blocks[in_.Index(result_.blocks.size(), "block")].get();
    const KrLayout layout = Layout();
    const uint32_t flags = in_.Flag() ? KR_TENSOR_READ_ONLY : 0;
    if (KrError* error = api->tensor_view(storage, &layout, flags, tensors_.emplace_back().Out())) {
      Corrupted(Error(error).what());
    }
  }

  Tensor HostTensor(int32_t index, bool row_major) const {
    const KrTensor* tensor = tensors_[index].get();
    if (!HasData(tensor) || !IsHost(tensor->device) || (row_major && !IsContiguous(tensor))) {
      Corrupted(Concat("the host cannot read tensor ", index));
    }
    return tensors_[index];
  }

  // ---- The graph

  void ParseVariable() {
    Variable& variable = graph_.variables.emplace_back();
    variable.name = Identifier();
    variable.label = in_.String();
    variable.example = Term(kReals | SetOf(Code::kNone));
  }

  void ParseExpression() {
    Expression expression = {in_.Index(KR_SYM_POWER + 1, "operation"), kr_none(), kr_none()};
    if (expression.op == KR_SYM_VARIABLE) {
      expression.a = kr_int(in_.Index(graph_.variables.size(), "variable"));
    } else {
      expression.a = Term(kReals | kSizes);
      expression.b = Term(kReals | kSizes);
    }
    graph_.expressions.push_back(expression);
  }

  void ParseSources() {
    using Kind = Source::Kind;
    constexpr Kind kKinds[] = {Kind::kInput, Kind::kCaptured, Kind::kLiteral};
    std::vector<Source>& sources = graph_.sources;
    const uint32_t count = in_.Length();
    while (sources.size() < count) {
      Source source = {kKinds[in_.Index(std::size(kKinds), "kind of source")]};
      source.name = Identifier();
      source.label = in_.String();
      source.value = NewValue();
      const bool is_input = source.kind == Kind::kInput;
      if (is_input) {
        if (std::ssize(sources) != num_inputs_) Corrupted("an input follows a constant");
        ++num_inputs_;
      }
      if (const int32_t index = OptionalIndex(is_input ? 0 : tensors_.size(), "tensor");
          index >= 0) {
        source.tensor = source.kind == Kind::kLiteral ? HostTensor(index, false) : tensors_[index];
      }
      source.same_as = OptionalIndex(sources.size(), "source");
      source.uses_offset = in_.Flag();
      source.storage_bytes = SizeTerm();
      source.placement.leader = OptionalIndex(sources.size() + 1, "source");
      source.placement.distance = in_.Signed();
      sources.push_back(std::move(source));
    }
  }

  void ParseNode() {
    const Operator& entry = operators_[in_.Index(operators_.size(), "operator")];
    const KrSchema& schema = *entry.op->schema;
    const auto checked = [&](const KrParam& param, const KrValue& term) {
      if (Accepts(param.tags, param.item_tags, term)) return term;
      Corrupted(Concat("the types in node ", graph_.nodes.size(), " do not fit ", schema.text));
    };
    const std::span<KrValue> args = graph_.Allocate<KrValue>(schema.num_args);
    for (int i = 0; i < schema.num_args; ++i) {
      const KrParam& param = schema.args[i];
      args[i] = i < entry.num_args ? checked(param, Term(kArguments)) : param.default_value;
    }
    for (const auto& [name, fallback] : entry.newer) {
      const KrValue given = Term(kArguments);
      if (fallback && Identical(*fallback, given)) continue;
      Fail(KR_ERROR_PLUGIN, "the graph file sets the argument '", Printable(name), "' of ",
           entry.op->name, ", which needs a newer version of that operator");
    }
    const Code tensor = HasTag(entry.op, KR_OP_READS_DATA) ? Code::kTensor : Code::kNewValue;
    const std::span<KrValue> results = graph_.Allocate<KrValue>(schema.num_results);
    for (int i = 0; i < schema.num_results; ++i) {
      results[i] = checked(schema.results[i],
                           Term(kPlain | SetOf(tensor, Code::kSymbolic, Code::kOperator)));
    }
    graph_.nodes.push_back({entry.op, args, results, {}});
  }

  void ParseInputs() {
    int32_t next = 0;
    Repeat([&] {
      const KrValue input = Term(kSizes | SetOf(Code::kValue));
      if (input.tag == kReference) {
        if (input.as.i != next || next == num_inputs_) Corrupted("its inputs are out of order");
        ++next;
      }
      graph_.inputs.push_back(input);
    });
    if (next != num_inputs_) Corrupted("an input is missing");
  }

  int32_t GuardedSourceIndex() {
    const int32_t index = in_.Index(graph_.sources.size(), "source");
    const Source& source = graph_.sources[index];
    if (!source.IsGuarded() || source.same_as != kNobody) {
      Corrupted(Concat(source.name, " cannot have guards"));
    }
    return index;
  }

  void ParsePremises() {
    Repeat([&] { graph_.sources[GuardedSourceIndex()].exact_strides = true; });
    Repeat([&] {
      Source& source = graph_.sources[GuardedSourceIndex()];
      source.read_only = in_.Flag();
    });
    Premises& premises = graph_.premises;
    Repeat([&] {
      premises.sharings.push_back({GuardedSourceIndex(), GuardedSourceIndex(), in_.Flag()});
    });
    const KrValue half = Term(SetOf(Code::kNone, Code::kDType));
    if (half.tag == KR_DTYPE) premises.autocast = static_cast<KrDType>(half.as.i);
    const int32_t flags = in_.Index(8, "set of flags");
    premises.autocast_matters = (flags & 1) != 0;
    premises.is_opaque = (flags & 2) != 0;
    if ((flags & 4) == 0) return;
    Repeat([&] { premises.histories.sources.push_back(in_.Flag()); });
    Repeat([&] { premises.histories.outputs.push_back(in_.Flag()); });
    premises.histories.writes = in_.Flag();
  }

  Decoder in_;
  const ReadOptions& options_;
  Program result_ = {{MakeObject<Graph>()}};
  Graph& graph_;
  std::vector<const KrDevice*> devices_;
  std::vector<Operator> operators_;
  std::vector<Tensor> tensors_;
  int32_t num_inputs_ = 0;
  KrSize sizes_[2 * KR_MAX_RANK] = {};
};

}  // namespace

Program ParseProgram(std::string_view bytes, uint32_t version, uint64_t data_start,
                     uint64_t data_end, const ReadOptions& options, MapBlock map) {
  return Parser(bytes, options).Parse(version, data_start, data_end, map);
}

}  // namespace keyrail::graph
