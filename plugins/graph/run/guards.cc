#include "plugins/graph/run/guards.h"

#include <algorithm>
#include <cstring>

#include "keyrail/sdk/format.h"
#include "libs/contracts/fake.h"
#include "plugins/graph/ir/placement.h"
#include "plugins/graph/ir/text.h"
#include "plugins/graph/run/guard_text.h"

namespace keyrail::graph {
namespace {

// An estimate takes every tensor to be on its own device, whichever one the graph names.
bool IsEstimating() { return keys::kEstimate.top() != nullptr; }

template <typename... Parts>
[[noreturn]] void Violated(const std::string& guard, const Parts&... found) {
  Fail(KR_ERROR_GUARD, "the graph assumes that ", guard, ", but ", found...);
}

// Binds a variable that stands alone in a place that no guard is about.
void BindIfNew(const Graph& graph, Bindings& bindings, KrSize recorded, KrSize found) {
  if (!kr_size_is_symbolic(recorded)) return;
  const auto id = static_cast<ExpressionId>(TermOfSize(recorded).as.i);
  if (graph.expressions[id].op == KR_SYM_VARIABLE && !bindings.IsBound(id)) {
    bindings.Bind(id, Size(found).AsValue());
  }
}

[[gnu::always_inline]] inline void CheckLayout(const Graph& graph, Bindings& bindings,
                                               const Source& source, const ValueInfo& info,
                                               const KrTensor* tensor) {
  const KrLayout& layout = tensor->layout;
  if (layout.ndim != info.layout.ndim) {
    Violated(ShapeGuard(graph, source, info), "it is ",
             HasExpressions(info.shape()) ? Concat(layout.ndim) : ToString(ShapeOf(tensor)));
  }
  for (int i = 0; i < layout.ndim; ++i) {
    if (bindings.MatchSize(info.layout.shape[i], layout.shape[i])) continue;
    Violated(
        AxisGuard(graph, source, info, i), "it is ",
        HasExpressions(info.shape()) ? ToString(ShapeOf(tensor)[i]) : ToString(ShapeOf(tensor)));
  }
  // One stride may be an expression of a later one.
  for (int i = 0; i < layout.ndim; ++i) {
    BindIfNew(graph, bindings, info.layout.strides[i], layout.strides[i]);
  }
  for (int i = 0; i < layout.ndim && tensor->numel != 0; ++i) {
    // A stride means nothing on an axis that is never stepped along.
    if (layout.shape[i] != 1 && !bindings.MatchSize(info.layout.strides[i], layout.strides[i])) {
      Violated(StridesGuard(graph, source, info), "it is ", StridesOf(tensor));
    }
  }
}

[[gnu::always_inline]] inline void CheckStorage(const Graph& graph, Bindings& bindings,
                                                const Source& source, const ValueInfo& info,
                                                const KrTensor* tensor) {
  const Size nbytes = tensor->storage->nbytes;
  BindIfNew(graph, bindings, info.layout.offset, tensor->layout.offset);
  BindIfNew(graph, bindings, source.storage_bytes, nbytes.raw());
  if (!source.uses_offset) return;
  if (!bindings.MatchSize(info.layout.offset, tensor->layout.offset)) {
    Violated(OffsetGuard(graph, source, info), "it is ", Size(tensor->layout.offset));
  }
  const Size needed = Size::Of(bindings.Evaluate(TermOfSize(source.storage_bytes)));
  if (!Require(source.resized ? nbytes == needed : nbytes >= needed)) {
    Violated(StorageGuard(graph, source), "it has ", nbytes);
  }
  // A trace that records this call inherits the assumption.
  if (api->keys_active() != 0) "note_offset"_op.Invoke(tensor);
}

[[gnu::always_inline]] inline void CheckMetadata(const Graph& graph, Bindings& bindings,
                                                 const Source& source, const KrTensor* tensor) {
  const ValueInfo& info = graph.values[source.value];
  if (DTypeOf(tensor) != info.layout.dtype) {
    Violated(DTypeGuard(source, info), "it is ", DTypeName(DTypeOf(tensor)));
  }
  if (tensor->device != info.device && !IsEstimating()) {
    Violated(DeviceGuard(source, info), "it is '", tensor->device->label, "'");
  }
  CheckLayout(graph, bindings, source, info, tensor);
  CheckStorage(graph, bindings, source, info, tensor);
  if (source.written && (tensor->flags & KR_TENSOR_READ_ONLY) != 0) {
    Violated(ReadOnlyGuard(source), "it is read-only");
  }
}

void CheckConditions(const Graph& graph, Bindings& bindings, int32_t after) {
  for (const Checkpoint& checkpoint :
       std::ranges::equal_range(graph.checkpoints, after, {}, &Checkpoint::after)) {
    if (bindings.Holds(checkpoint.condition)) continue;
    std::string found = bindings.Describe(ExpressionTerm(checkpoint.condition));
    if (after != kNobody) found += ", after " + FormatCall(graph, graph.nodes[after]);
    Violated(ConditionGuard(graph, checkpoint.condition), found);
  }
}

// One tensor for each source; null for those that have no guards of their own.
using Bound = PerSource<KrTensor*>;

// Binds the ints, and gives the tensors of the inputs.
Bound SortInputs(const Graph& graph, Bindings& bindings, std::span<const KrValue> inputs) {
  if (inputs.size() != graph.inputs.size()) {
    Violated(Concat("there are ", graph.inputs.size(), " inputs"), "there are ", inputs.size());
  }
  Bound bound(graph.sources.size());
  size_t next = 0;
  for (size_t i = 0; i < inputs.size(); ++i) {
    const KrValue& input = inputs[i];
    if (graph.inputs[i].tag == kReference) {
      if (input.tag != KR_TENSOR) {
        Violated(graph.sources[next].label + " is a tensor", "it is ", FormatValue(input));
      }
      bound[next++] = input.as.tensor;
    } else if ((input.tag != KR_INT && input.tag != KR_SYM_INT) ||
               !bindings.Match(graph.inputs[i], input)) {
      Violated(IntegerGuard(graph, graph.inputs[i]), "it is ", FormatValue(input));
    }
  }
  return bound;
}

void CheckDistinct(const Graph& graph, const Bound& bound) {
  for (size_t i = 0; i < bound.size(); ++i) {
    if (!graph.sources[i].relaid) continue;
    for (size_t other = 0; other < bound.size(); ++other) {
      if (other != i && bound[other] == bound[i]) {
        Violated(DistinctGuard(graph.sources[i]), "it is ", graph.sources[other].label);
      }
    }
  }
}

// Under another trace, where the sources lie may depend on that trace's symbols.
void GuardSymbolicPlacements(const Graph& graph, std::span<const Tensor> seen) {
  const auto is_symbolic = [&](size_t i) { return (seen[i]->flags & KR_TENSOR_SYMBOLIC) != 0; };
  for (size_t i = 0; i < seen.size(); ++i) {
    const Source& source = graph.sources[i];
    if (!seen[i] || (!source.written && source.placement.leader == kNobody)) continue;
    for (size_t j = 0; j < seen.size(); ++j) {
      if (j == i || !seen[j] || (!is_symbolic(i) && !is_symbolic(j))) continue;
      GuardPlacement(seen[i].get(), source.uses_offset, seen[j].get(),
                     graph.sources[j].uses_offset);
    }
  }
}

PerSource<Placement> FindPlacements(const Graph& graph, Bound bound) {
  // In fake mode an input may be a view of a captured tensor's twin.
  KrObject* fake_mode = keys::kFake.top();
  std::vector<Tensor> twins;
  if (fake_mode || std::ranges::any_of(bound, [](KrTensor* x) { return x && !HasData(x); })) {
    for (KrTensor*& tensor : bound) {
      twins.push_back(tensor && fake_mode ? contracts::kTwin(fake_mode, tensor)
                                          : Tensor::Share(tensor));
      tensor = twins.back().get();
    }
    GuardSymbolicPlacements(graph, twins);
  }
  PerSource<Footprint> footprints(bound.size());
  for (size_t i = 0; i < bound.size(); ++i) {
    if (bound[i] != nullptr) footprints[i] = Footprint(bound[i], graph.sources[i].uses_offset);
  }
  return Place(footprints);
}

void CheckPlacements(const Graph& graph, const Bound& bound) {
  const PerSource<Placement> placements = FindPlacements(graph, bound);
  PerSource<bool> group_is_written(bound.size());
  for (size_t i = 0; i < bound.size(); ++i) {
    if (graph.sources[i].written && placements[i].leader != kNobody) {
      group_is_written[placements[i].leader] = true;
    }
  }
  // Backwards, since a follower's placement says more than its leader's.
  for (auto i = static_cast<int32_t>(bound.size()); i-- > 0;) {
    const Placement assumed = graph.sources[i].placement;
    const Placement found = placements[i];
    const bool matters =
        assumed.leader != kNobody || (found.leader != kNobody && group_is_written[found.leader]);
    if (matters && found != assumed) {
      Violated(PlacementText(graph, i, assumed), PlacementText(graph, i, found));
    }
  }
}

void CheckAnswers(const Graph& graph, Bindings& bindings, const Source& source,
                  const KrTensor* tensor) {
  const ValueInfo& info = graph.values[source.value];
  for (int i = 0; source.exact_strides && i < RankOf(tensor); ++i) {
    if (bindings.MatchSize(info.layout.strides[i], tensor->layout.strides[i])) continue;
    Violated(StridesGuard(graph, source, info), "it is ", StridesOf(tensor));
  }
  const bool read_only = (tensor->flags & KR_TENSOR_READ_ONLY) != 0;
  if (source.read_only.value_or(read_only) != read_only) {
    Violated(ReadOnlyGuard(source), read_only ? "it is read-only" : "it is writable");
  }
}

// The guards on what the function asked without calling an operator.
[[gnu::noinline]] void CheckAnswers(const Graph& graph, Bindings& bindings, const Bound& bound) {
  for (size_t i = 0; i < bound.size(); ++i) {
    const Source& source = graph.sources[i];
    if (bound[i] != nullptr) {
      CheckAnswers(graph, bindings, source, bound[i]);
    } else if (const Tensor watched = source.watched.Lock()) {
      CheckMetadata(graph, bindings, source, watched.get());
      CheckAnswers(graph, bindings, source, watched.get());
    }
  }
  for (const Sharing& sharing : graph.premises.sharings) {
    if (SharesStorage(bound[sharing.first], bound[sharing.second]) == sharing.shared) continue;
    Violated(SharingGuard(graph, sharing), sharing.shared ? "they do not" : "they do");
  }
}

bool SameBytes(const KrTensor* seen, const KrTensor* now) {
  return Guard(Equal(ShapeOf(seen), ShapeOf(now))) && DTypeOf(seen) == DTypeOf(now) &&
         (seen->numel == 0 || std::memcmp(kr_tensor_data(seen), kr_tensor_data(now),
                                          seen->numel * seen->itemsize) == 0);
}

void CheckResult(const Graph& graph, Bindings& bindings, const Node& node, const KrValue& term,
                 const KrValue& result) {
  if (term.tag == kOpenList) {
    if (result.tag != KR_LIST || result.count != term.count) {
      Violated(Concat(FormatCall(graph, node), " gives a list of ", term.count), "it gave ",
               FormatValue(result));
    }
    for (uint32_t i = 0; i < term.count; ++i) {
      CheckResult(graph, bindings, node, term.as.items[i], result.as.items[i]);
    }
  } else if (term.tag == kReference) {
    if (!HasTag(node.op, KR_OP_DYNAMIC_SHAPE)) return;
    const std::span<const KrSize> shape = graph.values[term.as.i].shape();
    const KrTensor* made = TensorOf(result);
    const auto match = [&](KrSize size, Size found) {
      return bindings.MatchSize(size, found.raw());
    };
    if (made == nullptr || !std::ranges::equal(shape, ShapeOf(made), match)) {
      Violated(Concat(FormatCall(graph, node), ".shape == ", TupleText(graph, shape)), "it gave ",
               FormatValue(result));
    }
  } else if (term.tag == KR_TENSOR) {
    const KrTensor* now = TensorOf(result);
    if (now == nullptr || !IsHostBlock(now) || !SameBytes(term.as.tensor, now)) {
      Violated(FormatRead(graph, node), "it gave other values");
    }
  } else if (!bindings.Match(term, result)) {
    Violated(FormatRead(graph, node), "it gave ", FormatValue(result));
  }
}

}  // namespace

bool SharesStorage(KrTensor* a, KrTensor* b) {
  KrObject* fake_mode = keys::kFake.top();
  if (!fake_mode) return StoragesMeet(a->storage, b->storage);
  return StoragesMeet(contracts::kTwin(fake_mode, a)->storage,
                      contracts::kTwin(fake_mode, b)->storage);
}

void CheckGuards(const Graph& graph, Bindings& bindings, std::span<const KrValue> inputs) {
  Bound bound = SortInputs(graph, bindings, inputs);
  if (graph.default_device != nullptr && graph.default_device != api->device_default() &&
      !IsEstimating()) {
    const KrDevice* device = api->device_default();
    Violated(DefaultDeviceGuard(graph), "it is '", device != nullptr ? device->label : "", "'");
  }
  bool aliasing_matters = false;
  for (size_t i = 0; i < bound.size(); ++i) {
    const Source& source = graph.sources[i];
    if (!source.IsGuarded()) continue;
    if (source.tensor) bound[i] = source.tensor.get();
    if (source.same_as == kNobody) {
      CheckMetadata(graph, bindings, source, bound[i]);
      aliasing_matters |= source.written || source.relaid || source.placement.leader != kNobody;
    } else if (std::exchange(bound[i], nullptr) != bound[source.same_as]) {
      Violated(IdentityGuard(graph, source), "they are two tensors",
               source.tensor ? "; a trace with mode='fake' can tell them apart" : "");
    }
  }
  if (!graph.checkpoints.empty()) CheckConditions(graph, bindings, kNobody);
  if (graph.has_answers) CheckAnswers(graph, bindings, bound);
  if (aliasing_matters && bound.size() > 1) {
    CheckDistinct(graph, bound);
    CheckPlacements(graph, bound);
  }
}

void CheckResults(const Graph& graph, Bindings& bindings, int32_t index,
                  std::span<const KrValue> results) {
  const Node& node = graph.nodes[index];
  for (size_t i = 0; i < results.size(); ++i) {
    CheckResult(graph, bindings, node, node.results[i], results[i]);
  }
  CheckConditions(graph, bindings, index);
}

}  // namespace keyrail::graph
