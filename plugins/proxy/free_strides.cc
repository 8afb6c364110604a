#include "plugins/proxy/free_strides.h"

#include <algorithm>

#include "keyrail/sdk/format.h"
#include "plugins/graph/ir/expression.h"
#include "plugins/graph/passes/calls.h"

namespace keyrail::proxy {
namespace {

// False if the example has a smaller one.
bool RequireSeveral(Size size) { return !size.is_symbolic() || Require(size > 1); }

// The nodes that the value comes from, last first, as far back as values that `is_done` accepts.
template <typename IsDone>
std::vector<const Node*> Ancestors(const Graph& graph, ValueId id, const IsDone& is_done) {
  std::vector<const Node*> found;
  HashSet<ValueId> wanted;
  const auto want = [&](ValueId each) {
    if (!is_done(each)) wanted.insert(each);
  };
  want(id);
  for (auto node = graph.nodes.rbegin(); node != graph.nodes.rend() && !wanted.empty(); ++node) {
    bool is_wanted = false;
    ForEachReference(node->results, [&](ValueId result) {
      is_wanted |= wanted.contains(result);
      wanted.erase(result);
    });
    if (!is_wanted) continue;
    found.push_back(&*node);
    ForEachReference(node->args, want);
  }
  return found;
}

bool IsSource(const Graph& graph, ValueId id) {
  const int32_t source = graph.values[id].source;
  return source != kNobody && graph.sources[source].value == id;
}

// Runs the shape rules on the example's numbers, as eager would, and guards those numbers.
class Rehearsal {
 public:
  Rehearsal(const Graph& graph, const SymbolTable& symbols)
      : graph_(graph), symbols_(symbols), examples_(graph) {
    examples_.BindExamples();
  }

  bool Gives(ValueId id, const KrTensor* tensor) {
    const ExcludeScope no_modes(~uint64_t{0});
    auto nodes = Ancestors(graph_, id, [&](ValueId each) { return IsSource(graph_, each); });
    std::ranges::reverse(nodes);
    if (!std::ranges::all_of(nodes, [&](const Node* node) { return Run(*node); })) return false;
    const Tensor eager = Find(id);
    for (int i = 0; i < RankOf(tensor); ++i) {
      if (StridesOf(tensor)[i].Specialize() != eager->layout.strides[i]) return false;
    }
    return Size(tensor->layout.offset).Specialize() == eager->layout.offset;
  }

 private:
  Tensor Find(ValueId id) {
    if (const auto found = made_.find(id); found != made_.end()) return found->second;
    const ValueInfo& info = graph_.values[id];
    const auto number = [&](KrSize size) { return symbols_.Recall(size).Specialize(); };
    KrSize shape[KR_MAX_RANK];
    KrSize strides[KR_MAX_RANK];
    std::ranges::transform(info.shape(), shape, number);
    std::ranges::transform(info.strides(), strides, number);
    const KrLayout layout = {info.layout.ndim, info.layout.dtype, shape, strides,
                             number(info.layout.offset)};
    Storage storage;
    Check(api->storage_new(info.device, -(KR_SIZE_MIN + 1), KR_STORAGE_NO_DATA, storage.Out()));
    Tensor tensor;
    Check(api->tensor_view(storage.get(), &layout, 0, tensor.Out()));
    return tensor;
  }

  bool Run(const Node& node) {
    if (HasTag(node.op, KR_OP_IN_PLACE_VIEW | KR_OP_DYNAMIC_SHAPE)) return false;
    const auto resolve = [&](const KrValue& term) {
      return term.tag == kReference ? Value(Find(static_cast<ValueId>(term.as.i)))
                                    : Value::Copy(examples_.Evaluate(term));
    };
    Arguments args;
    if (!ResolveArguments(graph_, node, resolve, args)) return false;
    Results results(static_cast<int>(node.results.size()));
    Check(api->infer(node.op, args.data(), nullptr, results.data()));
    std::vector<KrTensor*> tensors;
    ForEachTensor(results.span(), [&](KrTensor* tensor) { tensors.push_back(tensor); });
    size_t next = 0;
    ForEachReference(node.results, [&](ValueId id) {
      for (const KrSize size : graph_.values[id].shape()) symbols_.Recall(size).Specialize();
      made_[id] = Tensor::Share(tensors.at(next++));
    });
    return true;
  }

  const Graph& graph_;
  const SymbolTable& symbols_;
  Bindings examples_;
  HashMap<ValueId, Tensor> made_;
};

}  // namespace

bool MayHaveFreeStrides(const KrTensor* tensor) {
  return !std::ranges::all_of(ShapeOf(tensor), [](Size size) { return Known(size > 1); });
}

void FreeStrides::Settle(const Graph& graph, const SymbolTable& symbols, const KrTensor* tensor,
                         ValueId id) {
  if (graph.variables.empty() || !MayHaveFreeStrides(tensor)) return;
  if (id == kNobody ? (tensor->flags & KR_TENSOR_SYMBOLIC) == 0 : IsSource(graph, id)) return;
  is_settled_.resize(graph.values.size());
  const auto is_done = [&](ValueId each) { return is_settled_[each] || IsSource(graph, each); };
  std::vector<ValueId> values;
  if (id == kNobody) {
    for (ValueId each = 0; each < std::ssize(graph.values); ++each) {
      if (!is_done(each)) values.push_back(each);
    }
  } else {
    for (const Node* node : Ancestors(graph, id, is_done)) {
      ForEachReference(node->results, [&](ValueId result) { values.push_back(result); });
    }
  }
  const auto is_large = [&](ValueId each) {
    return std::ranges::all_of(graph.values[each].shape(),
                               [&](KrSize size) { return RequireSeveral(symbols.Recall(size)); });
  };
  if (std::ranges::all_of(ShapeOf(tensor), RequireSeveral) &&
      std::ranges::all_of(values, is_large)) {
    for (const ValueId each : values) is_settled_[each] = true;
  } else if (id == kNobody || !Rehearsal(graph, symbols).Gives(id, tensor)) {
    Fail(KR_ERROR_RUNTIME, "cannot tell eager's strides for ", FormatValue(Borrow(tensor)),
         ", since they follow from a symbolic size that is 0 or 1 for this example; trace with a "
         "larger example, or leave that axis out of dynamic=");
  }
}

}  // namespace keyrail::proxy
