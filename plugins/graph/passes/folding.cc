#include <algorithm>

#include "plugins/graph/passes/calls.h"
#include "plugins/graph/passes/effects.h"
#include "plugins/graph/passes/overrides.h"
#include "plugins/graph/passes/passes.h"
#include "plugins/graph/passes/rewriter.h"
#include "plugins/graph/run/guards.h"

namespace keyrail::graph {
namespace {

// A constant may be this large even if what it is made from is smaller.
constexpr double kFreeBytes = 1 << 20;

double BytesOf(const KrLayout& layout) {
  double bytes = ItemSize(layout.dtype);
  for (int i = 0; i < layout.ndim; ++i) bytes *= static_cast<double>(layout.shape[i]);
  return bytes;
}

bool HasOnlyNumbers(const ValueInfo& info) {
  return std::ranges::none_of(info.shape(), kr_size_is_symbolic) &&
         std::ranges::none_of(info.strides(), kr_size_is_symbolic) &&
         !kr_size_is_symbolic(info.layout.offset);
}

bool HasStridesOfCopy(const KrTensor* tensor) {
  const Tensor copy =
      NewTensor(tensor->device, MakeLayout(DTypeOf(tensor), ShapeOf(tensor)), KR_STORAGE_NO_DATA);
  return Known(Equal(StridesOf(tensor), StridesOf(copy.get())));
}

// Whether it turns quantized weights into floats, whole or as the decomposition does. A model has
// many that are small, so even those must stay packed.
bool Unpacks(const Graph& graph, const Node& node) {
  if (node.op == "dequantize"_op.get()) return true;
  if (node.op != "cast"_op.get() || node.args[0].tag != kReference) return false;
  const KrDType from = graph.values[node.args[0].as.i].layout.dtype;
  if (IsFloat8(from)) return true;
  return IsInteger(from) && ItemSize(from) == 1 && node.args[1].as.i == KR_DTYPE_FLOAT32;
}

class Folder {
 public:
  Folder(const Graph& graph, bool freeze)
      : graph_(graph),
        effects_(graph),
        rewriter_(graph),
        bindings_(graph),
        known_(graph.values.size()) {
    for (const Source& source : graph.sources) {
      if (source.kind == Source::Kind::kLiteral || (freeze && CanFreeze(source))) {
        known_[source.value] = source.tensor;
      }
    }
  }

  Object Run() {
    const ExcludeScope no_modes(~uint64_t{0});
    int32_t index = 0;
    for (const Node& node : graph_.nodes) {
      if (!IsCandidate(node) || custom_.Has(graph_, node) || !TryCompute(index, node)) {
        Keep(node);
      } else {
        rewriter_.NoteChanged(node);
        if (!StaysInside(node)) MakeAfresh(node);
      }
      ForEachReference(node.results, [&](ValueId id) {
        if (!effects_.On(id).IsFixed()) known_[id] = nullptr;
      });
      for (const ValueId id : node.last_uses) known_[id] = nullptr;
      ++index;
    }
    return rewriter_.Finish();
  }

 private:
  bool CanFreeze(const Source& source) {
    const KrTensor* tensor = source.tensor.get();
    const ValueInfo& info = graph_.values[source.value];
    // A mode that has a key on it has to see its calls.
    if (tensor == nullptr || (tensor->keys | tensor->storage->keys) != 0 || !HasData(tensor) ||
        !effects_.On(source.value).IsFixed() || source.placement.leader != kNobody ||
        tensor->device != info.device) {
      return false;
    }
    // One that has changed since the trace is left for its guards to report.
    KrLayout layout = tensor->layout;
    if (!source.uses_offset) layout.offset = info.layout.offset;
    if (!SameLayout(layout, info.layout)) return false;
    AnnounceRead(tensor);
    return true;
  }

  bool IsCandidate(const Node& node) const {
    if (HasTag(node.op, KR_OP_MUTATES | KR_OP_RANDOM) || node.op == "empty"_op.get() ||
        Unpacks(graph_, node) || (HasHiddenEffects(node) && !node.DependsOnData())) {
      return false;
    }
    bool suitable = true;
    ForEachExpression(node.results, [&](ExpressionId) { suitable = false; });
    double limit = kFreeBytes;
    double largest = 0;
    ForEachReference(node.args, [&](ValueId id) {
      const KrTensor* tensor = known_[id].get();
      // Another device may report bad data late, to whoever waits for it next.
      suitable =
          suitable && tensor != nullptr && (IsHost(tensor->device) || !MayRaise(graph_, node));
      if (!suitable) return;
      limit += std::min(BytesOf(tensor->layout), static_cast<double>(tensor->storage->nbytes));
      largest = std::max(largest, BytesOf(tensor->layout));
    });
    ForEachReference(node.results, [&](ValueId id) {
      suitable &= HasOnlyNumbers(graph_.values[id]);
      largest = std::max(largest, BytesOf(graph_.values[id].layout));
    });
    // Numbers alone are computed on whatever is the default device at the time.
    suitable &= HasTag(node.op, KR_OP_FACTORY) || HasTensorArguments(node);
    return suitable && (largest <= limit || HasTag(node.op, KR_OP_VIEW));
  }

  // False if it fails, which it is left to do when the graph runs, or if its device is not here.
  bool TryCompute(int32_t index, const Node& node) {
    Arguments args;
    const auto resolve = [&](const KrValue& term) {
      return term.tag == kReference ? Value(known_[term.as.i]) : Value();
    };
    if (!ResolveArguments(graph_, node, resolve, args)) return false;
    Results results(static_cast<int>(node.results.size()));
    Check(api->interrupt_check());
    try {
      Check(api->call(node.op, args.data(), args.size(), results.data()));
      if (node.DependsOnData()) CheckResults(graph_, bindings_, index, results.span());
    } catch (const Error& error) {
      if (error.code() == KR_ERROR_INTERRUPTED) throw;
      return false;
    }
    std::vector<ValueId> ids;
    std::vector<Tensor> tensors;
    ForEachReference(node.results, [&](ValueId id) { ids.push_back(id); });
    ForEachTensor(results.span(), [&](KrTensor* made) { tensors.push_back(Tensor::Share(made)); });
    if (!ids.empty() && ids.size() != tensors.size()) return false;
    for (size_t i = 0; i < ids.size(); ++i) known_[ids[i]] = std::move(tensors[i]);
    return true;
  }

  // Whether every call can use the same results, since nobody will change them.
  bool StaysInside(const Node& node) {
    bool inside = true;
    ForEachReference(node.results, [&](ValueId id) {
      inside &= effects_.On(id).IsFixed() && !effects_.On(id).escapes;
    });
    return inside;
  }

  void Keep(const Node& node) {
    ForEachReference(node.args, [&](ValueId id) {
      if (!rewriter_.Has(id)) rewriter_.ReplaceByConstant(id, known_[id]);
    });
    rewriter_.Add(node);
  }

  // By copying the answer, unless the node itself is no more work than that.
  void MakeAfresh(const Node& node) {
    const bool is_one = node.results.size() == 1 && node.results[0].tag == kReference;
    const auto id = static_cast<ValueId>(is_one ? node.results[0].as.i : kNobody);
    if (!is_one || HasTag(node.op, KR_OP_VIEW | KR_OP_FACTORY) || node.op == "copy"_op.get() ||
        !HasStridesOfCopy(known_[id].get()) || custom_.Has("copy"_op.get(), known_[id]->device)) {
      return Keep(node);
    }
    rewriter_.ReplaceByConstant(id, known_[id]);
    rewriter_.AddCall("copy"_op.get(), node.results, id, graph_.values[id]);
  }

  const Graph& graph_;
  CustomCalls custom_;
  Effects effects_;
  Rewriter rewriter_;
  Bindings bindings_;
  std::vector<Tensor> known_;
};

}  // namespace

Object FoldConstants(const Graph& graph, bool freeze) { return Folder(graph, freeze).Run(); }

}  // namespace keyrail::graph
