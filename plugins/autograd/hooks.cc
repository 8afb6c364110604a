#include "plugins/autograd/hooks.h"

#include "keyrail/sdk/format.h"

namespace keyrail::autograd {
namespace {

struct Handle {
  static constexpr char kTypeName[] = "autograd hook";

  WeakRef<KrObject> node;
  uint64_t id;
};

uint64_t next_id = 0;

Value Call(const Hook& hook, std::initializer_list<KrValue> args) {
  const KrValue request[] = {Borrow(hook.state), ListValue(args)};
  Results answer(KR_MAX_RESULTS);
  Check(api->call(hook.function, request, std::size(request), answer.data()));
  return answer.Take(0);
}

// One gradient often serves several tensors, none of which may see what a hook writes.
void OwnAll(Gradients& gradients) {
  for (Tensor& gradient : gradients) {
    if (gradient) gradient = Owned(std::move(gradient));
  }
}

Value ListOf(const Gradients& gradients) {
  return Value::List(gradients.size(), [&](size_t i) { return gradients[i]; });
}

Tensor Replacement(const Node& node, const KrValue& given, const Type& type) {
  KrTensor* x = TensorOf(given);
  if (x == nullptr || !type.Describes(x)) {
    Fail(x == nullptr ? KR_ERROR_TYPE : KR_ERROR_RUNTIME, "a hook at ", node.name(), " gave ",
         x != nullptr ? ToString(Type(x)) : FormatValue(given), " for a gradient of ", type);
  }
  return Tensor::Share(x);
}

// `places` are the node's inputs or its outputs.
template <typename Places>
void ReplaceAll(const Node& node, const Value& given, const Places& places, Gradients& gradients) {
  if (given->tag == KR_NONE) return;
  if (given->tag != KR_LIST || given->count != gradients.size()) {
    Fail(given->tag != KR_LIST ? KR_ERROR_TYPE : KR_ERROR_RUNTIME, "a hook at ", node.name(),
         " gave ", FormatValue(*given), ", not None or a sequence of ", gradients.size(),
         " gradients");
  }
  for (size_t i = 0; i < gradients.size(); ++i) {
    const KrValue& item = given->as.items[i];
    // A leaf's layout may have changed since its node was made.
    const Type type = gradients[i] ? Type(gradients[i].get()) : places[i].type;
    gradients[i] = item.tag == KR_NONE ? nullptr : Replacement(node, item, type);
  }
}

}  // namespace

Object AddHook(const Edge& place, Hook::Kind kind, const KrOp* function, Object state) {
  const Lock lock = LockGraph();
  Object handle = MakeObject<Handle>(Handle{WeakRef(place.object.get()), ++next_id});
  place.node().Observed().hooks.push_back(
      {kind, place.output, function, std::move(state), next_id});
  return handle;
}

void RemoveHook(KrObject* object) {
  const Handle& handle = Unwrap<Handle>(object);
  const Object node = handle.node.Lock();
  if (!node) return;
  Object state;  // Its destructor is foreign code, so it follows the lock.
  const Lock lock = LockGraph();
  std::vector<Hook>& hooks = Node::Of(node.get()).Observed().hooks;
  if (const auto hook = std::ranges::find(hooks, handle.id, &Hook::id); hook != hooks.end()) {
    state = std::move(hook->state);
    hooks.erase(hook);
  }
}

std::vector<Hook> HooksOn(const Edge& history) {
  const Node& node = history.node();
  std::vector<Hook> found;
  const Lock lock = LockGraph();
  if (!node.observers) return found;
  for (const Hook& hook : node.observers->hooks) {
    const bool on_tensor = hook.kind == Hook::kOnTensor && hook.output == history.output;
    if (on_tensor || node.is_leaf()) found.push_back(hook);
  }
  return found;
}

void CopyHooks(const Edge& from, Node& to) {
  std::vector<Hook> hooks = HooksOn(from);
  for (Hook& hook : hooks) hook.output = 0;
  const Lock lock = LockGraph();
  to.Observed().hooks = std::move(hooks);
}

void RunTensorHooks(std::span<const Hook> hooks, const Node& node, Gradients& outputs) {
  for (const Hook& hook : hooks) {
    if (hook.kind != Hook::kOnTensor || !outputs[hook.output]) continue;
    Tensor& gradient = outputs[hook.output];
    gradient = Owned(std::move(gradient));
    const Value given = Call(hook, {Borrow(gradient)});
    if (given->tag != KR_NONE) gradient = Replacement(node, *given, Type(gradient.get()));
  }
}

void RunPreHooks(std::span<const Hook> hooks, const Node& node, Gradients& outputs) {
  for (const Hook& hook : hooks) {
    if (hook.kind != Hook::kBeforeNode) continue;
    OwnAll(outputs);
    ReplaceAll(node, Call(hook, {*ListOf(outputs)}), node.outputs, outputs);
  }
}

void RunPostHooks(std::span<const Hook> hooks, const Node& node, Gradients& inputs,
                  const Gradients& outputs) {
  for (const Hook& hook : hooks) {
    if (hook.kind != Hook::kAfterNode) continue;
    OwnAll(inputs);
    ReplaceAll(node, Call(hook, {*ListOf(inputs), *ListOf(outputs)}), node.inputs, inputs);
  }
}

}  // namespace keyrail::autograd
