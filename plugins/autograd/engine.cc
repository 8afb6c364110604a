#include "plugins/autograd/engine.h"

#include <queue>

#include "libs/hash_table/hash_table.h"
#include "plugins/autograd/derivative.h"
#include "plugins/autograd/hooks.h"
#include "plugins/autograd/variable.h"

namespace keyrail::autograd {
namespace {

constinit const Op kAdd("add");
constexpr uint64_t kNodesBetweenChecks = 16;

// Every node from `oldest` on that the roots lead to.
std::vector<Node*> Reachable(std::span<const Edge> roots, uint64_t oldest) {
  std::vector<Node*> nodes;
  HashSet<Node*> seen;
  const auto reach = [&](const Edge& edge) {
    if (edge && edge.node().sequence >= oldest && seen.insert(&edge.node()).second) {
      nodes.push_back(&edge.node());
    }
  };
  std::ranges::for_each(roots, reach);
  for (size_t i = 0; i < nodes.size(); ++i) {  // NOLINT(modernize-loop-convert): it grows.
    for (const Input& input : nodes[i]->inputs) reach(input.edge);
  }
  return nodes;
}

// A node is newer than all that it leads to, so the newest that waits has all of its gradients.
class Engine {
 public:
  explicit Engine(Pass pass) : pass_(std::move(pass)), reached_(pass_.targets.size()) {
    if (!pass_.targets.empty()) FindRoutes();
  }

  std::vector<Tensor> Run() {
    for (auto& [edge, gradient] : pass_.seeds) {
      if (IsWanted(edge)) Send(edge, std::move(gradient));
    }
    for (uint64_t count = 1; !queue_.empty(); ++count) {
      if (count % kNodesBetweenChecks == 0) Check(api->interrupt_check());
      Node& node = *queue_.top().second;
      queue_.pop();
      Visit(node, std::move(waiting_.extract(&node).mapped()));
    }
    return std::move(reached_);
  }

 private:
  void FindRoutes() {
    uint64_t oldest = UINT64_MAX;
    for (size_t i = 0; i < pass_.targets.size(); ++i) {
      Node& node = pass_.targets[i].node();
      targets_[&node].push_back(i);
      oldest = std::min(oldest, node.sequence);
    }
    std::vector<Edge> roots;
    // NOLINTNEXTLINE(performance-inefficient-vector-operation): there is usually one.
    for (const auto& [edge, gradient] : pass_.seeds) roots.push_back(edge);
    std::vector<Node*> nodes = Reachable(roots, oldest);
    std::ranges::sort(nodes, {}, &Node::sequence);
    for (Node* node : nodes) {
      const auto leads_on = [&](const Input& input) { return IsWanted(input.edge); };
      if (std::ranges::any_of(node->inputs, leads_on)) on_route_.insert(node);
    }
  }

  bool Runs(Node& node) const { return targets_.empty() || on_route_.contains(&node); }
  bool IsWanted(const Edge& edge) const {
    return edge && (Runs(edge.node()) || targets_.contains(&edge.node()));
  }

  void Send(const Edge& edge, Tensor gradient) {
    Node& node = edge.node();
    // A leaf has no formula that relies on its shape.
    if (!node.is_leaf() && !node.outputs[edge.output].type.Describes(gradient.get())) {
      Fail(KR_ERROR_RUNTIME, "a result of ", node.name(), " was ", node.outputs[edge.output].type,
           ", and has become ", Type(gradient.get()), " under no_grad()");
    }
    const auto [entry, is_first] = waiting_.try_emplace(&node, node.outputs.size());
    if (is_first) queue_.emplace(node.sequence, &node);
    Tensor& sum = entry->second[edge.output];
    sum = sum ? kAdd(sum, gradient) : std::move(gradient);
  }

  void Visit(Node& node, Gradients outputs) {
    const Observers observers = ObserversOf(node);
    RunTensorHooks(observers.hooks, node, outputs);
    if (!node.is_leaf()) Deliver(observers, node, outputs, /*takes=*/false);
    if (const auto found = targets_.find(&node); found != targets_.end()) {
      for (const size_t i : found->second) reached_[i] = outputs[pass_.targets[i].output];
    }
    if (!Runs(node)) return;

    RunPreHooks(observers.hooks, node, outputs);
    Gradients inputs;
    if (node.is_leaf()) {
      Deliver(observers, node, outputs, /*takes=*/observers.hooks.empty());
    } else {
      absl::InlinedVector<bool, 8> wanted;
      for (const Input& input : node.inputs) wanted.push_back(IsWanted(input.edge));
      inputs = Differentiate(ObjectOf(&node), outputs, wanted, pass_.records);
      if (!pass_.keeps_saved) node.Drop(Saved::kFreed);
    }
    RunPostHooks(observers.hooks, node, inputs, outputs);
    outputs.clear();
    for (size_t i = 0; i < inputs.size(); ++i) {
      const Edge& edge = node.inputs[i].edge;
      if (inputs[i] && IsWanted(edge)) Send(edge, std::move(inputs[i]));
    }
  }

  // A copy, since a hook may add or remove others.
  static Observers ObserversOf(const Node& node) {
    const Lock lock = LockGraph();
    return node.observers ? *node.observers : Observers();
  }

  // To the `grad` of each tensor whose newest history this is.
  void Deliver(const Observers& observers, Node& node, Gradients& outputs, bool takes) const {
    for (const WeakRef<KrObject>& receiver : observers.receivers) {
      const Object object = receiver.Lock();
      if (!object) continue;
      Lock lock = LockGraph();
      const Variable& variable = Variable::Of(object);
      if (!variable.IsCurrent() || variable.history.object.get() != ObjectOf(&node)) continue;
      Tensor& gradient = outputs[variable.history.output];
      lock.unlock();
      if (!gradient) continue;
      Accumulate(object, takes ? std::move(gradient) : gradient, !pass_.records && node.is_leaf());
    }
  }

  Pass pass_;  // Its seeds keep every node alive.
  std::vector<Tensor> reached_;
  HashMap<Node*, absl::InlinedVector<size_t, 1>> targets_;
  HashSet<Node*> on_route_;
  HashMap<Node*, Gradients> waiting_;
  std::priority_queue<std::pair<uint64_t, Node*>> queue_;
};

}  // namespace

std::vector<Tensor> RunBackward(Pass pass) {
  const RecordingScope recording(pass.records);
  return Engine(std::move(pass)).Run();
}

bool DependsOnOthers(std::span<const Edge> outputs, std::span<const Edge> inputs) {
  HashSet<Node*> own;
  for (const Edge& input : inputs) own.insert(&input.node());
  // The history of a fake twin ends at a node that is not a leaf's.
  const auto is_other = [&](Node* node) {
    return !own.contains(node) &&
           std::ranges::none_of(node->inputs, &Edge::operator bool, & Input::edge);
  };
  return std::ranges::any_of(Reachable(outputs, 0), is_other);
}

}  // namespace keyrail::autograd
