#include "plugins/autograd/traces.h"

#include "libs/contracts/proxy.h"
#include "plugins/autograd/engine.h"
#include "plugins/autograd/hooks.h"
#include "plugins/autograd/variable.h"

namespace keyrail::autograd {
namespace {

struct Listener {
  static constexpr char kTypeName[] = "autograd listener";

  const KrObject* trace;  // Only to be compared.
  const KrOp* function;
  Object state;
};

// The caller holds the lock.
std::vector<WeakRef<KrObject>>& Listeners() {
  static auto* const listeners = new std::vector<WeakRef<KrObject>>();
  return *listeners;
}

}  // namespace

Object Listen(const KrObject* trace, const KrOp* function, Object state) {
  Object listener = MakeObject<Listener>(Listener{trace, function, std::move(state)});
  const Lock lock = LockGraph();
  std::erase_if(Listeners(), [](const WeakRef<KrObject>& each) { return each.expired(); });
  Listeners().emplace_back(listener.get());
  return listener;
}

void Announce(const char* event, KrTensor* x) {
  const KrObject* trace = keys::kProxy.top();
  if (trace == nullptr) return;
  std::vector<Object> listeners;
  {
    const Lock lock = LockGraph();
    for (const WeakRef<KrObject>& each : Listeners()) listeners.push_back(each.Lock());
  }
  for (const Object& object : listeners) {
    const Listener* listener = object ? &Unwrap<Listener>(object.get()) : nullptr;
    if (listener == nullptr || listener->trace != trace) continue;
    const KrValue details[] = {StringValue(event), Borrow(x)};
    const KrValue request[] = {Borrow(listener->state), ListValue(details)};
    Results unused(KR_MAX_RESULTS);
    Check(api->call(listener->function, request, std::size(request), unused.data()));
  }
}

void NoteSteering() {
  if (KrObject* trace = keys::kProxy.top()) contracts::kSetOpaque(trace, true);
}

std::vector<int64_t> StatesOf(std::span<const Tensor> tensors, std::span<const KrValue> targets) {
  constexpr int kFlagBits = 5;
  std::vector<int64_t> states(tensors.size());
  std::vector<Edge> histories(tensors.size());
  for (size_t i = 0; i < tensors.size(); ++i) {
    const Object object = FindVariable(tensors[i].get());
    if (!object) continue;
    const Lock lock = LockGraph();
    const Variable& variable = Variable::Of(object);
    states[i] = variable.grad ? kHasGrad : 0;
    if (!variable.history) continue;
    histories[i] = variable.history;
    states[i] |= kRequiresGrad | (histories[i].node().is_leaf() ? 0 : kIsResult) |
                 (variable.retains_grad ? kRetainsGrad : 0);
    uint64_t print = 0;
    for (const Hook& hook : HooksOn(histories[i])) print = (print + hook.id) * 0x9E3779B97F4A7C15;
    states[i] |= static_cast<int64_t>(print >> (kFlagBits + 1) << kFlagBits);
  }

  std::vector<Edge> ends;
  std::vector<bool> is_target(tensors.size());
  for (const KrValue& place : targets) {
    if (place.as.i < 0 || place.as.i >= std::ssize(tensors)) {
      Fail(KR_ERROR_INDEX, "there is no tensor ", place.as.i, " among ", tensors.size());
    }
    if (histories[place.as.i] && !is_target[place.as.i]) ends.push_back(histories[place.as.i]);
    is_target[place.as.i] = true;
  }
  if (ends.empty()) return states;
  const std::vector<bool> computed = ComputedFrom(histories, ends);
  const auto key = [](const Edge& edge) { return std::pair(edge.object.get(), edge.output); };
  std::ranges::sort(ends, {}, key);
  for (size_t i = 0; i < tensors.size(); ++i) {
    const size_t same = std::ranges::equal_range(ends, key(histories[i]), {}, key).size();
    if (computed[i] || same > (is_target[i] ? 1 : 0)) states[i] |= kFollowsTarget;
  }
  return states;
}

}  // namespace keyrail::autograd
