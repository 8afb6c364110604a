#include "plugins/graph/passes/rewriter.h"

#include "plugins/graph/passes/overrides.h"
#include "plugins/graph/run/autocast.h"

namespace keyrail::graph {

Rewriter::Rewriter(const Graph& old)
    : old_(&old),
      object_(MakeObject<Graph>()),
      graph_(Unwrap<Graph>(object_.get())),
      new_ids_(old.values.size(), kNobody) {
  graph_.variables = old.variables;
  graph_.expressions = old.expressions;
  graph_.conditions = old.conditions;
  graph_.default_device = old.default_device;
  graph_.premises = old.premises;
  graph_.premises.autocast_matters = AutocastMatters(old);
  graph_.rewrite.changed = old.rewrite.changed;
  graph_.rewrite.may_round = old.rewrite.may_round;
  graph_.rewrite.moved = old.rewrite.moved;
  graph_.sources = old.sources;
  for (Source& source : graph_.sources) {
    const ValueInfo& info = old.values[source.value];
    source.value = new_ids_[source.value] = graph_.AddValue(info.layout, info.device);
  }
  for (const KrValue& input : old.inputs) graph_.inputs.push_back(Translate(input));
}

KrValue Rewriter::Translate(const KrValue& term) {
  return graph_.CopyTerm(term, [&](const KrValue& leaf) {
    if (leaf.tag == KR_TENSOR) return graph_.Hold(Value::Copy(leaf));
    if (leaf.tag != kReference) return leaf;
    // Only the two halves of a damaged file can get here.
    if (new_ids_[leaf.as.i] == kNobody) Fail(KR_ERROR_VALUE, "a value is used but never made");
    return Reference(new_ids_[leaf.as.i]);
  });
}

std::span<const KrValue> Rewriter::Translate(std::span<const KrValue> terms) {
  const std::span<KrValue> copies = graph_.Allocate<KrValue>(terms.size());
  for (size_t i = 0; i < terms.size(); ++i) copies[i] = Translate(terms[i]);
  return copies;
}

void Rewriter::Add(const Node& node, const KrDevice* device) {
  const std::span<const KrValue> args = Translate(node.args);
  ForEachReference(node.results, [&](ValueId id) {
    const ValueInfo& info = old_->values[id];
    new_ids_[id] = graph_.AddValue(info.layout, device != nullptr ? device : info.device);
  });
  graph_.nodes.push_back({node.op, args, Translate(node.results), {}});
}

void Rewriter::Inline(const Node& node, const Graph& body) {
  std::vector<ValueId> ids(body.values.size(), kNobody);
  const Source* source = body.sources.data();
  ForEachReference(node.args, [&](ValueId id) { ids[source++->value] = new_ids_[id]; });
  const Graph* outer = std::exchange(old_, &body);
  new_ids_.swap(ids);
  for (const Node& inner : body.nodes) Add(inner);
  new_ids_.swap(ids);
  old_ = outer;
  const KrValue* output = body.outputs.data();
  ForEachReference(node.results, [&](ValueId id) { new_ids_[id] = ids[output++->as.i]; });
}

void Rewriter::AddCall(const KrOp* op, std::span<const KrValue> args, ValueId result,
                       const ValueInfo& info) {
  const std::span<const KrValue> new_args = Translate(args);
  if (result >= std::ssize(new_ids_)) new_ids_.resize(result + 1, kNobody);
  new_ids_[result] = graph_.AddValue(info.layout, info.device);
  const KrValue results[] = {Reference(result)};
  graph_.nodes.push_back({op, new_args, Translate(results), {}});
  AddOnce(graph_.rewrite.changed, {op, info.device});
}

void Rewriter::NoteChanged(const Node& node) {
  ChangedCall call = {node.op, DeviceOf(*old_, node)};
  if (node.op->schema->plugin == nullptr)
    call.overrides = FindOverrides(call.op, call.device).count();
  AddOnce(graph_.rewrite.changed, call);
}

void Rewriter::SwitchTo(const Graph& other) {
  old_ = &other;
  new_ids_.assign(other.values.size(), kNobody);
  for (size_t i = 0; i < other.sources.size(); ++i) {
    Source& source = graph_.sources[i];
    new_ids_[other.sources[i].value] = source.value;
    if (!source.tensor) source.tensor = other.sources[i].tensor;
  }
}

void Rewriter::ReplaceByConstant(ValueId id, Tensor tensor) {
  const ValueInfo& info = old_->values[id];
  Source source = {Source::Kind::kCaptured, graph_.AddValue(info.layout, info.device)};
  source.name = Concat("c", std::ssize(graph_.sources) - old_->num_inputs);
  source.label = "the folded constant " + source.name;
  source.storage_bytes = tensor->storage->nbytes;
  source.tensor = std::move(tensor);
  new_ids_[id] = source.value;
  graph_.sources.push_back(std::move(source));
}

Object Rewriter::Finish(std::span<const KrValue> outputs) {
  for (const KrValue& output : outputs) graph_.outputs.push_back(Translate(output));
  graph_.Seal();
  return std::move(object_);
}

}  // namespace keyrail::graph
