#include "plugins/autograd/twin_histories.h"

#include <mutex>
#include <unordered_map>
#include <unordered_set>

#include "libs/contracts/fake.h"
#include "plugins/autograd/hooks.h"
#include "plugins/autograd/variable.h"

namespace keyrail::autograd {
namespace {

bool Retains(KrTensor* x) {
  const Object variable = FindVariable(x);
  const Lock lock = LockGraph();
  return variable && Variable::Of(variable).retains_grad;
}

void CopyHistory(KrTensor* to, const Edge& history) {
  const Object object = VariableOf(to);
  Variable& variable = Variable::Of(object);
  Lock lock = LockGraph();
  variable.family = variable.leaf = nullptr;
  variable.is_root = true;
  variable.history = history && !history.node().is_leaf() ? NewRelay(Type(to), {}) : Edge();
  lock.unlock();
  if (history && history.node().is_leaf()) SetRequiresGrad(to, true);
  if (history) CopyHooks(history, HistoryOf(to).node());
  lock.lock();
  variable.copied_history = WeakRef(history.object.get());
  if (history) variable.history.node().Observed().original = variable.copied_history;
}

WeakRef<KrObject> OriginalOf(const Node& node) {
  const Lock lock = LockGraph();
  return node.observers ? node.observers->original : WeakRef<KrObject>();
}

// Follows a pass to where the traced function's history ends, and on through the originals'.
class Boundary {
 public:
  Boundary(const Pass& pass, const KrObject* trace)
      : trace_(trace), has_targets_(!pass.targets.empty()) {
    for (const Edge& target : pass.targets) AddTarget(target.object);
    for (const auto& [edge, gradient] : pass.seeds) inside_.Add(edge.object);
  }

  void Check() {
    while (const Object node = inside_.Next()) VisitInside(node);
    while (const Object node = outside_.Next()) {
      if (PrecedesTargets(node)) continue;
      if (target_of_.contains(node.get())) Refuse();
      AddInputs(node, outside_);
      outside_.Add(OriginalOf(Node::Of(node.get())).Lock());
    }
  }

 private:
  class Frontier {
   public:
    void Add(const Object& node) {
      if (node && seen_.insert(node.get()).second) nodes_.push_back(node);
    }
    Object Next() { return next_ < nodes_.size() ? nodes_[next_++] : nullptr; }

   private:
    std::vector<Object> nodes_;
    std::unordered_set<const KrObject*> seen_;
    size_t next_ = 0;
  };

  [[noreturn]] static void Refuse() {
    Fail(KR_ERROR_RUNTIME,
         "cannot trace a gradient that passes through what was computed before the trace; compute "
         "that inside the function, or detach it");
  }

  static void AddInputs(const Object& node, Frontier& frontier) {
    for (const Input& input : Node::Of(node.get()).inputs) frontier.Add(input.edge.object);
  }

  // The node, its original, that one's original and so on.
  static std::vector<Object> LineOf(Object node) {
    std::vector<Object> line;
    for (; node; node = OriginalOf(Node::Of(node.get())).Lock()) line.push_back(node);
    return line;
  }

  void AddTarget(const Object& target) {
    for (const Object& node : LineOf(target)) {
      target_of_.try_emplace(node.get(), target.get());
      oldest_target_ = std::min(oldest_target_, Node::Of(node.get()).sequence);
    }
  }

  // Neither it nor its original leads to a target, then.
  bool PrecedesTargets(const Object& node) const {
    return has_targets_ && Node::Of(node.get()).sequence < oldest_target_;
  }

  void VisitInside(const Object& object) {
    if (PrecedesTargets(object)) return;
    const Node& node = Node::Of(object.get());
    if (!node.is_leaf() && node.trace == trace_ && OriginalOf(node).address() == nullptr) {
      return AddInputs(object, inside_);
    }
    if (!has_targets_ && !node.is_leaf()) Refuse();
    if (!has_targets_) AddTarget(object);
    for (const Object& each : LineOf(object)) {
      const auto found = target_of_.find(each.get());
      if (node.is_leaf() && found != target_of_.end() && found->second != object.get()) {
        Fail(KR_ERROR_RUNTIME,
             "cannot trace the gradient of a tensor that the function both takes and captures; "
             "let it reach the tensor in one way");
      }
      if (found != target_of_.end() && found->second != object.get()) Refuse();
      AddInputs(each, outside_);
    }
  }

  const KrObject* const trace_;
  const bool has_targets_;
  std::unordered_map<const KrObject*, const KrObject*> target_of_;
  uint64_t oldest_target_ = UINT64_MAX;
  Frontier inside_;
  Frontier outside_;
};

}  // namespace

Tensor Subject(const KrValue& x) {
  KrObject* fake_mode = keys::kFakeTwins.top();
  return fake_mode != nullptr ? contracts::kTwin(fake_mode, x.as.tensor)
                              : Tensor::Share(x.as.tensor);
}

void CopyFlags(KrTensor* to, KrTensor* original, std::optional<KrObject*> /*mode*/) {
  // Threads that share a fake mode must not each give one twin a history of its own.
  static constinit std::mutex mutex;
  const std::lock_guard one_at_a_time(mutex);
  const Edge history = HistoryOf(original);
  const Tensor grad = GradOf(original);
  const Object known = FindVariable(to);
  Lock lock = LockGraph();
  const Variable* copied = known ? &Variable::Of(known) : nullptr;
  const bool has_history =
      history.object.get() == (copied ? copied->copied_history.address() : nullptr);
  const bool has_grad = grad.get() == (copied ? copied->copied_grad.address() : nullptr);
  lock.unlock();
  if (!has_history) CopyHistory(to, history);
  if (!has_history && history && Retains(original)) RetainGrad(to);
  if (has_grad) return;
  const Object variable = VariableOf(to);
  AssignGrad(to, grad);
  lock.lock();
  Variable::Of(variable).copied_grad = WeakRef(grad.get());
}

void CheckTraceable(const Pass& pass) {
  if (const KrObject* trace = keys::kProxy.top()) Boundary(pass, trace).Check();
}

}  // namespace keyrail::autograd
