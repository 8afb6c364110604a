#include "plugins/autograd/node.h"

#include <atomic>

#include "libs/contracts/autograd.h"
#include "plugins/autograd/captures.h"
#include "plugins/autograd/formulas/formula.h"

namespace keyrail::autograd {
namespace {

std::atomic<uint64_t> next_sequence = 0;

void VisitValue(const KrValue& value, KrVisitor visitor, void* context) {
  if (value.tag == KR_OBJECT) visitor(value.as.object, context);
  for (const KrValue& item : ItemsOf(value)) VisitValue(item, visitor, context);
}

}  // namespace

Saved Saved::Of(Tensor alias) {
  const uint64_t version = __atomic_load_n(&alias->storage->version, __ATOMIC_RELAXED);
  const uint64_t checksum = ChecksumIfExported(alias.get());
  return {std::move(alias), version, kKept, checksum};
}

Node::Node(const KrOp* plain, Rule how)
    : op(plain),
      rule(how),
      sequence(next_sequence.fetch_add(1, std::memory_order_relaxed)),
      trace(keys::kProxy.top()) {}

Observers& Node::Observed() {
  if (!observers) observers = std::make_unique<Observers>();
  return *observers;
}

void Node::Drop(Saved::State why, const KrStorage* storage) {
  absl::InlinedVector<Tensor, 4> dropped;  // Freeing may wait for a device, so it follows the lock.
  const Lock lock = LockGraph();
  const auto drop = [&](Saved& saved) {
    if (!saved.alias || (storage != nullptr && saved.alias->storage != storage)) return;
    dropped.push_back(std::move(saved.alias));
    saved.state = why;
  };
  for (Input& input : inputs) drop(input.saved);
  for (Output& output : outputs) drop(output.saved);
}

void Node::Visit(KrVisitor visitor, void* context) const {
  const Lock lock = LockGraph();
  const auto visit = [&](const auto& held) {
    if (held) visitor(AsObject(held.get()), context);
  };
  for (const Value& arg : args) VisitValue(*arg, visitor, context);
  for (const Input& input : inputs) {
    visit(input.edge.object);
    visit(input.saved.alias);
  }
  for (const Output& output : outputs) visit(output.saved.alias);
  VisitValue(*results, visitor, context);
  if (!observers) return;
  for (const Hook& hook : observers->hooks) visit(hook.state);
}

Object NewNode(const KrOp* op, Rule rule, const KrValue* args, std::span<Edge> edges) {
  Object object = MakeObject<Node>(op, rule);
  Node& node = Node::Of(object.get());
  if (rule.kind == Rule::kDecomposition) NoteDecomposedNode(object.get());
  for (int i = 0; i < op->schema->num_args; ++i) {
    node.args.push_back(MapTensors(args[i], [&](const KrTensor* x) {
      node.inputs.push_back({i, Type(x), std::move(edges[node.inputs.size()]), {}});
      return Value::Adopt(Hole());
    }));
  }
  return object;
}

Edge NewRelay(const Type& type, Edge next) {
  Edge edge = {MakeObject<Node>("copy"_op.get(), Rule{Rule::kFormula, 0, FindFormula("copy")})};
  edge.node().args = {Value::Adopt(Hole())};
  edge.node().inputs.push_back({0, type, std::move(next), {}});
  edge.node().outputs.push_back({type, {}});
  return edge;
}

Opaque::Opaque(std::span<const Edge> from, std::string_view reason) {
  if (std::ranges::none_of(from, &Edge::operator bool)) return;
  object_ = MakeObject<Node>(contracts::kRecordOpaque.op(), Rule());
  Node& node = Node::Of(object_.get());
  node.args = {Value::Copy(StringValue(reason))};
  for (const Edge& edge : from) {
    if (edge) node.inputs.push_back({0, edge.node().outputs[edge.output].type, edge, {}});
  }
}

Edge Opaque::Add(const Type& type) const {
  if (!object_) return {};
  Node& node = Node::Of(object_.get());
  const Lock lock = LockGraph();
  node.outputs.push_back({type, {}});
  return {object_, static_cast<int>(node.outputs.size()) - 1};
}

void Opaque::Refuse(const Node& node) {
  if (node.op == contracts::kRecordOpaque.op())
    Fail(KR_ERROR_NOT_IMPLEMENTED, StringOf(*node.args[0]));
}

}  // namespace keyrail::autograd
