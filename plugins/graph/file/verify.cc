#include "plugins/graph/file/verify.h"

#include <algorithm>
#include <cstdlib>

#include "keyrail/sdk/format.h"
#include "plugins/graph/file/example_sizes.h"
#include "plugins/graph/passes/calls.h"

namespace keyrail::graph {
namespace {

// For a storage whose size the graph does not rely on.
constexpr KrSize kRoomyBytes = -(KR_SIZE_MIN + 1);

// Answers a rule that asks for a data-dependent size, and notes the bounds that it gave.
struct SizeOracle {
  static KrError* Answer(KrObject* owner, KrSize min, KrSize max, KrSize* out) {
    auto& self = *reinterpret_cast<SizeOracle*>(owner);
    self.bounds = {std::max(self.bounds.min, min), std::min(self.bounds.max, max)};
    *out = min < max ? min + self.above_min : min;
    return nullptr;
  }
  static constexpr KrSymTable kTable = {.size = sizeof(KrSymTable), .fresh = Answer};

  KrObject head = {1, 1, nullptr};
  int64_t above_min = 0;
  ExampleSizes::Bounds bounds;
};

// Whether the host's exact test for a view that overlaps itself would be a long search.
bool IsTangled(const KrTensor* tensor) {
  if (tensor->numel <= 256) return false;
  std::vector<std::pair<int64_t, int64_t>> axes;
  for (int i = 0; i < RankOf(tensor); ++i) {
    const int64_t size = tensor->layout.shape[i];
    if (size > 1) axes.emplace_back(std::abs(tensor->layout.strides[i]), size - 1);
  }
  std::ranges::sort(axes);
  int64_t reach = 0;
  for (const auto& [stride, last] : axes) {
    if (stride <= reach) return stride != 0;
    reach += stride * last;
  }
  return false;
}

std::string Describe(const KrTensor* tensor) {
  return Concat(FormatValue(Borrow(tensor)), " with strides ", StridesOf(tensor), " and offset ",
                tensor->layout.offset, " on ", tensor->device->label);
}

class Verifier {
 public:
  explicit Verifier(const Graph& graph)
      : graph_(graph), sizes_(graph), slots_(graph.values.size()) {}

  void Run() {
    const ExcludeScope no_modes(~uint64_t{0});
    sizes_.Advance(kNobody, {});
    for (const Source& source : graph_.sources) {
      Blaming(source.name, [&] { CheckSource(source); });
    }
    int32_t index = 0;
    for (const Node& node : graph_.nodes) {
      Blaming(Concat("node ", index, " (", node.op->name, ")"), [&] { CheckNode(index, node); });
      for (const ValueId id : node.last_uses) slots_[id] = nullptr;
      ++index;
    }
  }

 private:
  static void Blaming(const std::string& what, absl::FunctionRef<void()> check) {
    try {
      check();
    } catch (const Error& error) {
      if (error.code() == KR_ERROR_MEMORY) throw;
      Fail(KR_ERROR_VALUE, what, " is not valid: ", error.what());
    }
  }

  // False if it is unknown.
  bool Evaluate(KrSize size, KrSize& number) const {
    const KrValue value = sizes_.Evaluate(TermOfSize(size));
    if (value.tag == KR_NONE) return false;
    if (value.tag == KR_FLOAT || kr_size_is_symbolic(value.as.i)) {
      Fail(KR_ERROR_VALUE, FormatValue(value), " is not a size");
    }
    number = value.as.i;
    return true;
  }

  // A tensor with no data that is as the graph says. Null if one of its sizes is unknown.
  Tensor Recorded(ValueId id, KrSize storage_bytes = kRoomyBytes) const {
    const ValueInfo& info = graph_.values[id];
    KrSize sizes[2 * KR_MAX_RANK];
    const int ndim = info.layout.ndim;
    KrLayout layout = {ndim, info.layout.dtype, sizes, sizes + ndim, 0};
    bool known =
        Evaluate(info.layout.offset, layout.offset) && Evaluate(storage_bytes, storage_bytes);
    for (int i = 0; known && i < ndim; ++i) {
      known = Evaluate(info.shape()[i], sizes[i]) && Evaluate(info.strides()[i], sizes[ndim + i]);
    }
    if (!known) return nullptr;
    // A symbolic offset need only be right for a tensor that has elements.
    if (std::count(sizes, sizes + ndim, 0) > 0) layout.offset = std::max<KrSize>(layout.offset, 0);
    Storage storage;
    Check(api->storage_new(info.device, storage_bytes, KR_STORAGE_NO_DATA, storage.Out()));
    Tensor tensor;
    Check(api->tensor_view(storage.get(), &layout, 0, tensor.Out()));
    return tensor;
  }

  void CheckSource(const Source& source) {
    Tensor& slot = slots_[source.value];
    slot = Recorded(source.value, source.uses_offset ? source.storage_bytes : kRoomyBytes);
    if (source.kind != Source::Kind::kLiteral || !source.tensor) return;
    // No guard protects a literal. Its offset may have changed when it was saved.
    KrLayout layout = source.tensor->layout;
    layout.offset = graph_.values[source.value].layout.offset;
    if (!slot || !SameLayout(layout, slot->layout) || !IsHost(slot->device) || source.written ||
        source.relaid) {
      Fail(KR_ERROR_VALUE, "the literal is ", Describe(source.tensor.get()));
    }
  }

  void CheckNode(int32_t index, const Node& node) {
    Arguments args;
    const auto resolve = [&](const KrValue& term) {
      return term.tag == kReference ? Value(slots_[term.as.i])
                                    : Value::Adopt(sizes_.Evaluate(term));
    };
    bool checkable = ResolveArguments(graph_, node, resolve, args);
    if (checkable && !HasTag(node.op, KR_OP_IN_PLACE_VIEW)) {
      ForEachWrittenTensor(*node.op->schema, args.data(),
                           [&](const KrTensor* written) { checkable &= !IsTangled(written); });
    }
    SizeOracle oracle;
    Results least(static_cast<int>(node.results.size()));
    const bool inferred = checkable && Infer(node, args, oracle, least);
    sizes_.Advance(index, checkable ? oracle.bounds : ExampleSizes::kNoNumber);
    if (!inferred || HasTag(node.op, KR_OP_DYNAMIC_SHAPE)) {
      ForEachReference(node.results, [&](ValueId id) { slots_[id] = Recorded(id); });
    }
    if (!inferred || HasTag(node.op, KR_OP_READS_DATA)) return;

    // The sizes that change with the oracle's answer are those that depend on data.
    Results more(least.size());
    oracle.above_min = 1;
    const bool dynamic = HasTag(node.op, KR_OP_DYNAMIC_SHAPE) && Infer(node, args, oracle, more);
    for (int i = 0; i < least.size(); ++i) {
      if (node.op->schema->results[i].type != KR_TYPE_TENSOR) continue;
      CheckResult(node, node.results[i], least[i], dynamic ? &more[i] : nullptr);
    }
  }

  // False if there is no rule to ask.
  static bool Infer(const Node& node, Arguments& args, SizeOracle& oracle, Results& results) {
    const KrSym symbols = {&SizeOracle::kTable, &oracle.head};
    KrError* failure = nullptr;
    if (HasTag(node.op, KR_OP_IN_PLACE_VIEW) && args[0].tag == KR_TENSOR) {
      // Its rule does not give the new layout, but running it needs neither data nor a device.
      args.Set(0, NewView(args[0].as.tensor, args[0].as.tensor->layout));
      failure = api->call(node.op, args.data(), args.size(), results.data());
    } else {
      failure = api->infer(node.op, args.data(), &symbols, results.data());
    }
    if (failure == nullptr) return true;
    Error error(failure);
    bool has_symbols = false;
    ForEachExpression(node.args, [&](ExpressionId) { has_symbols = true; });
    // No condition records that a number fits a dtype.
    const bool by_chance = has_symbols && (error.code() == KR_ERROR_OVERFLOW ||
                                           error.code() == KR_ERROR_ZERO_DIVISION);
    const bool has_no_rule = error.code() == KR_ERROR_NOT_IMPLEMENTED;
    if (by_chance || has_no_rule) return false;
    Throw(error.Release());
  }

  void CheckResult(const Node& node, const KrValue& term, const KrValue& found,
                   const KrValue* found_again) {
    if (term.tag == kReference && found.tag == KR_TENSOR) {
      const auto id = static_cast<ValueId>(term.as.i);
      return CheckTensor(node, id, found.as.tensor, found_again ? TensorOf(*found_again) : nullptr);
    }
    const bool is_list = term.tag == kOpenList || term.tag == KR_LIST;
    if (found.tag != (is_list ? KrTag{KR_LIST} : term.tag) ||
        (is_list && found.count != term.count)) {
      Fail(KR_ERROR_VALUE, "its shape rule gives other results: ", FormatValue(found));
    }
    for (uint32_t i = 0; is_list && i < term.count; ++i) {
      const bool has_again = found_again != nullptr && i < ItemsOf(*found_again).size();
      CheckResult(node, term.as.items[i], found.as.items[i],
                  has_again ? &found_again->as.items[i] : nullptr);
    }
  }

  void CheckTensor(const Node& node, ValueId id, KrTensor* found, const KrTensor* found_again) {
    const Tensor recorded = Recorded(id);
    if (!recorded) return;
    bool agrees =
        DTypeOf(found) == DTypeOf(recorded.get()) && RankOf(found) == RankOf(recorded.get());
    if (found_again == nullptr) {
      agrees = agrees && SameLayout(found->layout, recorded->layout);
      slots_[id] = Tensor::Share(found);
    }
    for (int i = 0; agrees && found_again != nullptr && i < RankOf(found); ++i) {
      const KrSize size = found->layout.shape[i];
      agrees = size == recorded->layout.shape[i] || size != found_again->layout.shape[i];
    }
    if (found->device != recorded->device) {
      // Numbers alone are computed on whatever is the default device at the time.
      agrees = agrees && !HasTag(node.op, KR_OP_FACTORY) && !HasTensorArguments(node);
      slots_[id] = recorded;
    }
    if (agrees) return;
    Fail(KR_ERROR_VALUE, "its shape rule gives ", Describe(found), ", not ",
         Describe(recorded.get()));
  }

  const Graph& graph_;
  ExampleSizes sizes_;
  std::vector<Tensor> slots_;  // Null where sizes are unknown.
};

}  // namespace

void Verify(const Graph& graph) { Verifier(graph).Run(); }

}  // namespace keyrail::graph
