#include "plugins/graph/compile/concrete_graph.h"

#include <algorithm>
#include <numeric>

#include "plugins/graph/passes/calls.h"
#include "plugins/graph/passes/effects.h"

namespace keyrail::graph {
namespace {

// Whether it says nothing about the graph.
bool IsPassing(const Error& error) {
  return error.code() == KR_ERROR_MEMORY || error.code() == KR_ERROR_INTERRUPTED;
}

template <typename T>
T* Allocate(std::pmr::memory_resource& arena, size_t count) {
  return static_cast<T*>(arena.allocate(std::max<size_t>(count, 1) * sizeof(T), alignof(T)));
}

}  // namespace

ConcreteGraph::ConcreteGraph(const Graph& graph, Bindings& bindings,
                             std::pmr::memory_resource& arena)
    : graph_(graph),
      bindings_(bindings),
      arena_(arena),
      bases_(graph.values.size()),
      last_uses_(graph.values.size(), static_cast<int32_t>(graph.nodes.size())),
      overlapped_(graph.values.size()) {
  if (!graph.expressions.empty()) {
    ready_ = FindBindings(graph);
    layouts_.resize(graph.values.size());
  }
  std::iota(bases_.begin(), bases_.end(), 0);
  int32_t index = 0;
  for (const Node& node : graph.nodes) {
    for (const ValueId id : node.last_uses) last_uses_[id] = index;
    ++index;
    if (!HasTag(node.op, KR_OP_VIEW | KR_OP_MUTATES)) continue;
    has_hidden_aliases_ |= HasTag(node.op, KR_OP_IN_PLACE_VIEW);
    for (int i = 0; i < std::ssize(node.results); ++i) {
      const ValueId aliased = node.Aliased(i);
      has_hidden_aliases_ |= aliased == kNobody && node.op->schema->results[i].alias >= 0;
      if (aliased == kNobody) continue;
      ForEachReference(node.results.subspan(i, 1),
                       [&](ValueId id) { bases_[id] = bases_[aliased]; });
    }
  }
  storage_last_uses_ = last_uses_;
  for (size_t id = 0; id < bases_.size(); ++id) {
    int32_t& last = storage_last_uses_[bases_[id]];
    last = std::max(last, last_uses_[id]);
  }
  for (const Source& source : graph.sources) {
    storage_last_uses_[source.value] = index;
    if (source.placement.leader == kNobody) continue;
    overlapped_[source.value] = overlapped_[graph.sources[source.placement.leader].value] = true;
  }
}

bool ConcreteGraph::Evaluate(const KrValue& term, KrValue& number) {
  if (term.tag == kExpression && ready_[term.as.i] != kNobody) return false;
  try {
    number = bindings_.Evaluate(term);
  } catch (const Error& error) {
    // The run will get there and report it, unless a guard stops it sooner.
    if (IsPassing(error)) throw;
    return false;
  }
  return true;
}

KrLayout ConcreteGraph::LayoutOf(ValueId id) {
  const KrLayout& recorded = graph_.values[id].layout;
  if (layouts_.empty()) return recorded;
  if (layouts_[id].dtype != KR_DTYPE_NONE) return layouts_[id];
  const int ndim = recorded.ndim;
  auto* sizes = Allocate<KrSize>(arena_, 2 * static_cast<size_t>(ndim));
  KrLayout layout = {ndim, recorded.dtype, sizes, sizes + ndim, 0};
  const auto evaluate = [&](KrSize size, KrSize& out) {
    KrValue number = kr_none();
    const bool known = Evaluate(TermOfSize(size), number) && number.tag == KR_INT;
    out = number.as.i;
    return known && !kr_size_is_symbolic(out);
  };
  bool known = evaluate(recorded.offset, layout.offset);
  for (int i = 0; known && i < ndim; ++i) {
    known = evaluate(recorded.shape[i], sizes[i]) && sizes[i] >= 0 &&
            evaluate(recorded.strides[i], sizes[ndim + i]);
  }
  return layouts_[id] = known ? layout : KrLayout{ndim, recorded.dtype, nullptr, nullptr, 0};
}

bool ConcreteGraph::HasSizedResults(const Node& node) {
  bool is_sized = true;
  ForEachReference(node.results, [&](ValueId id) { is_sized = is_sized && IsSized(id); });
  return is_sized;
}

void ConcreteGraph::TurnTo(const KrDevice* device) {
  if (std::exchange(last_device_, device) == device) return;
  overridden_.clear();
  const KrDeviceDef* def = api->device_def(device->type);
  hidden_dtypes_ = kFloat8DTypes & ~(def != nullptr ? def->dtypes : 0);
}

KrGraphValue ConcreteGraph::DescribeValue(ValueId id, const KrDevice* device) {
  static constexpr KrSize kNoSizes[1] = {};
  const ValueInfo& info = graph_.values[id];
  KrLayout layout = LayoutOf(id);
  if (layouts_.empty() && layout.ndim == 0) layout.shape = layout.strides = kNoSizes;
  const KrTensor* held =
      info.producer == kNobody ? graph_.sources[info.source].tensor.get() : nullptr;
  TurnTo(device);
  if (IsHidden(layout.dtype)) {
    layout.dtype = KR_DTYPE_UINT8;
    held = nullptr;
  }
  return {.layout = layout,
          .device = info.device,
          .constant = held != nullptr && HasData(held) ? held : nullptr,
          .producer = info.producer,
          .base = BaseOf(id),
          .last_use = LastUseOfStorage(id),
          .flags = graph_.FlagsOf(id)};
}

const KrValue* ConcreteGraph::Publish(std::span<const KrValue> terms) {
  const auto is_public = [](const KrValue& term) { return term.tag <= kReference; };
  if (!terms.empty() && std::ranges::all_of(terms, is_public)) return terms.data();
  auto* values = Allocate<KrValue>(scratch_, terms.size());
  for (size_t i = 0; i < terms.size(); ++i) {
    const KrValue& term = terms[i];
    if (IsOpen(term)) {
      const KrValue* items = Publish(TermsIn(term));
      if (items == nullptr) return nullptr;
      values[i] = term.tag == kOpenList ? kr_list(items, term.count) : kr_slice(items);
    } else if (!Evaluate(term, values[i])) {
      return nullptr;
    }
  }
  return values;
}

bool ConcreteGraph::CanOffer(const Node& node, const KrDevice* device) {
  if (HasTag(node.op, KR_OP_IN_PLACE_VIEW | KR_OP_USES_OFFSET) || HasHiddenEffects(node)) {
    return false;
  }
  TurnTo(device);
  bool suits = std::ranges::none_of(node.args, [&](const KrValue& term) {
    return term.tag == KR_DTYPE && IsHidden(static_cast<KrDType>(term.as.i));
  });
  const auto can_show = [&](ValueId id) {
    return IsSized(id) && !IsHidden(graph_.values[id].layout.dtype);
  };
  ForEachReference(node.results, [&](ValueId id) {
    suits = suits && graph_.values[id].device == device && can_show(id);
  });
  int num_tensors = 0;
  ForEachReference(node.args, [&](ValueId id) {
    const KrDevice* place = graph_.values[id].device;
    suits = suits && (place == device || IsHost(place)) && can_show(id);
    ++num_tensors;
  });
  ForEachWrittenValue(node, [&](ValueId id) {
    suits = suits && graph_.values[id].device == device && !overlapped_[BaseOf(id)] &&
            !has_hidden_aliases_;
  });
  if (!suits || (HasTag(node.op, KR_OP_VIEW) && (num_tensors != 1 || node.Aliased(0) == kNobody))) {
    return false;
  }
  auto entry = overridden_.find(node.op);
  if (entry == overridden_.end()) {
    entry = overridden_.emplace(node.op, IsOverridden(node.op, device)).first;
  }
  return !entry->second;
}

KrGraphNode ConcreteGraph::Describe(int32_t index, const KrDevice* device) {
  const Node& node = graph_.nodes[index];
  const KrValue* args = CanOffer(node, device) ? Publish(node.args) : nullptr;
  if (args == nullptr) return {.op = node.op};
  return {.op = node.op, .args = args, .results = Publish(node.results), .flags = KR_NODE_OFFERED};
}

bool ConcreteGraph::AgreesWithRule(int32_t index, const KrDevice* device, Arguments* stand_ins) {
  if (layouts_.empty() && stand_ins == nullptr) return true;
  const Node& node = graph_.nodes[index];
  const auto without_data = [&](const KrValue& term) {
    if (term.tag != kReference) return Value::Adopt(bindings_.Evaluate(term));
    const auto id = static_cast<ValueId>(term.as.i);
    Storage room;
    Check(api->storage_new(graph_.values[id].device, -KR_SIZE_MIN - 1, KR_STORAGE_NO_DATA,
                           room.Out()));
    const KrLayout layout = LayoutOf(id);
    Tensor tensor;
    Check(api->tensor_view(room.get(), &layout, 0, tensor.Out()));
    return Value(std::move(tensor));
  };
  Results results(static_cast<int>(node.results.size()));
  try {
    Arguments own;
    Arguments& args = stand_ins != nullptr ? *stand_ins : own;
    ResolveArguments(graph_, node, without_data, args);
    Check(api->infer(node.op, args.data(), nullptr, results.data()));
  } catch (const Error& error) {
    if (IsPassing(error)) throw;
    return false;
  }
  std::vector<const KrTensor*> found;
  ForEachTensor(results.span(), [&](const KrTensor* tensor) { found.push_back(tensor); });
  size_t count = 0;
  bool agrees = true;
  ForEachReference(node.results, [&](ValueId id) {
    agrees = agrees && count < found.size() && found[count]->device == device &&
             SameLayout(found[count]->layout, LayoutOf(id));
    ++count;
  });
  return agrees && count == found.size();
}

}  // namespace keyrail::graph
