#include "plugins/graph/ir/graph.h"

#include <algorithm>
#include <climits>

namespace keyrail::graph {
namespace {

bool HasOnlyReferences(std::span<const KrValue> terms) {
  return std::ranges::all_of(terms, [](const KrValue& term) {
    if (term.tag == kOpenList || term.tag == KR_LIST) return HasOnlyReferences(TermsIn(term));
    return term.tag == kReference || term.tag == KR_NONE;
  });
}

bool IsUnderivedInPlaceView(const KrOp* op) {
  return HasTag(op, KR_OP_IN_PLACE_VIEW) && op->schema->origin == nullptr;
}

size_t CountOpenItems(std::span<const KrValue> terms) {
  size_t count = 0;
  for (const KrValue& term : terms) {
    if (IsOpen(term)) count += term.count + CountOpenItems(TermsIn(term));
  }
  return count;
}

void NoteEffects(Graph& graph, const Node& node) {
  const KrSchema& schema = *node.op->schema;
  const auto for_each_source = [&](int arg, auto&& visit) {
    ForEachReference(node.args.subspan(arg, 1), [&](ValueId id) {
      if (graph.values[id].source != kNobody) visit(graph.sources[graph.values[id].source]);
    });
  };
  if (HasTag(node.op, KR_OP_USES_OFFSET)) {
    for_each_source(schema.form == KR_FORM_OUT ? 1 : 0,
                    [](Source& source) { source.uses_offset = true; });
  }
  if (!HasTag(node.op, KR_OP_MUTATES)) return;
  if (IsUnderivedInPlaceView(node.op) && StorageDonor(schema) == 0) {
    for_each_source(0, [](Source& source) { source.resized = source.uses_offset = true; });
  }
  for (int i = 0; i < schema.num_args; ++i) {
    if (!IsWritten(schema.args[i])) continue;
    for_each_source(i, [&](Source& source) {
      (HasTag(node.op, KR_OP_IN_PLACE_VIEW) ? source.relaid : source.written) = true;
    });
  }
}

void FollowStorages(Graph& graph) {
  graph.num_inputs = 0;
  for (int32_t i = 0; i < std::ssize(graph.sources); ++i) {
    Source& source = graph.sources[i];
    source.written = source.relaid = source.resized = false;
    graph.values[source.value].producer = kNobody;
    graph.values[source.value].source = i;
    graph.num_inputs += source.kind == Source::Kind::kInput ? 1 : 0;
  }
  int32_t index = 0;
  for (const Node& node : graph.nodes) {
    NoteEffects(graph, node);
    graph.max_open_items = std::max(graph.max_open_items, CountOpenItems(node.args));
    for (int i = 0; i < std::ssize(node.results); ++i) {
      const ValueId aliased = node.Aliased(i);
      ForEachReference(node.results.subspan(i, 1), [&](ValueId id) {
        graph.values[id].producer = index;
        graph.values[id].source = aliased != kNobody ? graph.values[aliased].source : kNobody;
      });
    }
    ++index;
  }
}

void PlanLifetimes(Graph& graph) {
  std::vector<bool> needed(graph.values.size());
  ForEachReference(graph.outputs, [&](ValueId id) { needed[id] = true; });
  std::vector<ValueId> dying;
  const auto note = [&](ValueId id) {
    if (!needed[id]) dying.push_back(id);
    needed[id] = true;
  };
  for (auto node = graph.nodes.rbegin(); node != graph.nodes.rend(); ++node) {
    dying.clear();
    ForEachReference(node->results, note);
    ForEachReference(node->args, note);
    const std::span<ValueId> last_uses = graph.Allocate<ValueId>(dying.size());
    std::ranges::copy(dying, last_uses.begin());
    node->last_uses = last_uses;
  }
  for (const Sharing& sharing : graph.premises.sharings) {
    for (const int32_t i : {sharing.first, sharing.second}) needed[graph.sources[i].value] = true;
  }
  graph.has_answers = !graph.premises.sharings.empty();
  for (Source& source : graph.sources) {
    const bool has_guards =
        source.uses_offset || source.same_as != kNobody || source.placement.leader != kNobody;
    if (source.tensor && !needed[source.value] && !has_guards) {
      if (source.kind == Source::Kind::kCaptured) source.watched = WeakRef(source.tensor.get());
      source.tensor = nullptr;
    }
    graph.has_answers |= !source.watched.expired() || source.exact_strides || source.read_only;
  }
}

void ScheduleConditions(Graph& graph) {
  graph.checkpoints.clear();
  if (graph.expressions.empty()) return;
  const std::vector<int32_t> ready = FindBindings(graph);
  int32_t now = 0;
  const auto require_bound = [&](ExpressionId id) {
    if (ready[id] < now) return;
    Fail(KR_ERROR_VALUE, "expression ", id, " is used before its variables are bound");
  };
  for (const Node& node : graph.nodes) {
    ForEachExpression(node.args, require_bound);
    ++now;
  }
  ForEachExpression(graph.outputs, require_bound);
  for (const ExpressionId condition : graph.conditions) {
    require_bound(condition);
    graph.checkpoints.push_back({ready[condition], condition});
  }
  std::ranges::stable_sort(graph.checkpoints, {}, &Checkpoint::after);
}

}  // namespace

std::vector<int32_t> FindBindings(const Graph& graph) {
  std::vector<int32_t> ready(graph.expressions.size(), INT32_MAX);
  int32_t now = kNobody;
  const auto bind = [&](ExpressionId id) {
    if (graph.expressions[id].op == KR_SYM_VARIABLE) ready[id] = std::min(ready[id], now);
  };
  const auto bind_sizes = [&](std::span<const KrSize> sizes) {
    for (const KrSize size : sizes) {
      if (kr_size_is_symbolic(size)) bind(static_cast<ExpressionId>(TermOfSize(size).as.i));
    }
  };
  ForEachExpression(graph.inputs, bind);
  for (const Source& source : graph.sources) {
    if (!source.IsGuarded() || source.same_as != kNobody) continue;
    const ValueInfo& info = graph.values[source.value];
    bind_sizes(info.shape());
    bind_sizes(info.strides());
    bind_sizes({{info.layout.offset, source.storage_bytes}});
  }
  for (const Node& node : graph.nodes) {
    ++now;
    ForEachExpression(node.results, bind);
    if (!HasTag(node.op, KR_OP_DYNAMIC_SHAPE)) continue;
    ForEachReference(node.results, [&](ValueId id) { bind_sizes(graph.values[id].shape()); });
  }
  for (size_t id = 0; id < ready.size(); ++id) {
    const Expression& expression = graph.expressions[id];
    if (expression.op == KR_SYM_VARIABLE) continue;
    ready[id] = kNobody;
    ForEachExpression({{expression.a, expression.b}},
                      [&](ExpressionId part) { ready[id] = std::max(ready[id], ready[part]); });
  }
  return ready;
}

int StorageDonor(const KrSchema& schema) {
  int donor = schema.num_args - 1;
  while (donor > 0 && schema.args[donor].type != KR_TYPE_TENSOR) --donor;
  return donor;
}

bool Node::DependsOnData() const {
  return HasTag(op, KR_OP_DYNAMIC_SHAPE) || !HasOnlyReferences(results);
}

ValueId Node::Aliased(int result) const {
  int arg = op->schema->results[result].alias;
  if (arg == 0 && IsUnderivedInPlaceView(op)) arg = StorageDonor(*op->schema);
  return arg >= 0 && args[arg].tag == kReference ? static_cast<ValueId>(args[arg].as.i) : kNobody;
}

uint32_t Graph::FlagsOf(ValueId id) const {
  if (values[id].source == kNobody) return 0;
  const Source& source = sources[values[id].source];
  if (source.is_declared_weight || source.is_cacheable) return KR_VALUE_WEIGHT | KR_VALUE_CACHEABLE;
  return source.kind != Source::Kind::kInput ? KR_VALUE_WEIGHT : 0;
}

ValueId Graph::AddValue(KrLayout layout, const KrDevice* device) {
  KrSize* sizes = Allocate<KrSize>(2 * static_cast<size_t>(layout.ndim)).data();
  std::copy_n(layout.shape, layout.ndim, sizes);
  std::copy_n(layout.strides, layout.ndim, sizes + layout.ndim);
  layout.shape = sizes;
  layout.strides = sizes + layout.ndim;
  values.push_back({layout, device});
  return static_cast<ValueId>(values.size() - 1);
}

void Graph::Seal() {
  FollowStorages(*this);
  PlanLifetimes(*this);
  ScheduleConditions(*this);
}

void Graph::Visit(KrVisitor visitor, void* context) const {
  if (rewrite.original) visitor(rewrite.original.get(), context);
  for (const Source& source : sources) {
    if (source.tensor) visitor(AsObject(source.tensor.get()), context);
  }
  for (const Value& value : held) {
    if (value->tag == KR_OBJECT) visitor(value->as.object, context);
  }
}

}  // namespace keyrail::graph
