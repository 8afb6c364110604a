#include "plugins/autograd/engine.h"

#include <queue>

#include "libs/contracts/keys.h"
#include "libs/hash_table/hash_table.h"
#include "plugins/autograd/derivative.h"
#include "plugins/autograd/formulas/formula.h"
#include "plugins/autograd/hooks.h"
#include "plugins/autograd/sum.h"
#include "plugins/autograd/traces.h"
#include "plugins/autograd/variable.h"

namespace keyrail::autograd {
namespace {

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

std::vector<Node*> OldestFirst(std::vector<Node*> nodes) {
  std::ranges::sort(nodes, {}, &Node::sequence);
  return nodes;
}

uint64_t OldestOf(std::span<const Edge> edges) {
  uint64_t oldest = UINT64_MAX;
  for (const Edge& edge : edges) oldest = std::min(oldest, edge.node().sequence);
  return oldest;
}

Reach ReachOf(const Node& node) {
  return node.rule.kind == Rule::kFormula ? node.rule.formula->reach : Reach::kOther;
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
      Visit(node, waiting_.extract(&node).mapped());
    }
    return std::move(reached_);
  }

 private:
  using Sums = absl::InlinedVector<Sum, 1>;
  using Wanted = absl::InlinedVector<bool, 8>;

  void FindRoutes() {
    for (size_t i = 0; i < pass_.targets.size(); ++i) {
      targets_[&pass_.targets[i].node()].push_back(i);
    }
    std::vector<Edge> roots;
    // NOLINTNEXTLINE(performance-inefficient-vector-operation): there is usually one.
    for (const auto& [edge, gradient] : pass_.seeds) roots.push_back(edge);
    for (Node* node : OldestFirst(Reachable(roots, OldestOf(pass_.targets)))) {
      const auto leads_on = [&](const Input& input) { return IsWanted(input.edge); };
      if (std::ranges::any_of(node->inputs, leads_on)) on_route_.insert(node);
    }
  }

  bool Runs(Node& node) const { return targets_.empty() || on_route_.contains(&node); }
  bool IsWanted(const Edge& edge) const {
    return edge && (Runs(edge.node()) || targets_.contains(&edge.node()));
  }

  Wanted WantedInputs(const Node& node) const {
    Wanted wanted;
    for (const Input& input : node.inputs) wanted.push_back(IsWanted(input.edge));
    return wanted;
  }

  Sum& SumAt(const Edge& edge) {
    Node& node = edge.node();
    const auto [entry, is_first] = waiting_.try_emplace(&node, node.outputs.size());
    if (is_first) queue_.emplace(node.sequence, &node);
    return entry->second[edge.output];
  }

  void Send(const Edge& edge, Tensor gradient) {
    const Node& node = edge.node();
    // A leaf has no formula that relies on its shape.
    if (!node.is_leaf() && !node.outputs[edge.output].type.Describes(gradient.get())) {
      Fail(KR_ERROR_RUNTIME, "a result of ", node.name(), " was ", node.outputs[edge.output].type,
           ", and has become ", Type(gradient.get()), " under no_grad()");
    }
    SumAt(edge).Add(std::move(gradient));
  }

  void Send(const Input& input, Sum&& sum) {
    if (sum.empty()) return;
    const Node& node = input.edge.node();
    if (node.is_leaf() || AreSame(node.outputs[input.edge.output].type, input.type)) {
      SumAt(input.edge).Add(std::move(sum));
    } else {
      Send(input.edge, sum.Take());
    }
  }

  void SendAll(const Node& node, Gradients& inputs) {
    for (size_t i = 0; i < inputs.size(); ++i) {
      const Edge& edge = node.inputs[i].edge;
      if (inputs[i] && IsWanted(edge)) Send(edge, std::move(inputs[i]));
    }
  }

  // Formulas rely on them, and a hook or another thread may have had a gradient in its hands.
  static void CheckShapes(const Node& node, const Gradients& gradients) {
    for (size_t i = 0; i < gradients.size(); ++i) {
      if (!gradients[i] || node.outputs[i].type.Describes(gradients[i].get())) continue;
      Fail(KR_ERROR_RUNTIME, "the gradient of a result of ", node.name(), " must be ",
           node.outputs[i].type, ", but has become ", Type(gradients[i].get()));
    }
  }

  static void CheckUnchanged(const Node& node, const Saved& captured) {
    const uint64_t version = __atomic_load_n(&captured.alias->storage->version, __ATOMIC_RELAXED);
    if (version == captured.version && !ChangedThroughExport(captured)) return;
    Fail(KR_ERROR_RUNTIME, "the gradient of ", node.name(), " needs its captured tensor, ",
         Type(captured.alias.get()),
         ", which has since been modified in place or through an array");
  }

  void Visit(Node& node, Sums& sums) {
    const Observers observers = ObserversOf(node);
    const Reach reach = ReachOf(node);
    if (reach != Reach::kOther && (reach != Reach::kAll || !sums[0].is_plain()) &&
        !IsObserved(observers, node)) {
      return PassOn(node, std::move(sums[0]));
    }
    Gradients outputs;
    for (Sum& sum : sums) outputs.push_back(sum.Take());
    if (!observers.hooks.empty()) RunTensorHooks(observers.hooks, node, outputs);
    if (!node.is_leaf() && !observers.receivers.empty())
      Deliver(observers, node, outputs, /*takes=*/false);
    if (const auto found = targets_.find(&node); found != targets_.end()) {
      for (const size_t i : found->second) reached_[i] = outputs[pass_.targets[i].output];
    }
    if (!Runs(node)) return;

    if (!observers.hooks.empty()) RunPreHooks(observers.hooks, node, outputs);
    if (!node.is_leaf()) CheckShapes(node, outputs);
    for (const Saved& saved : observers.captured) CheckUnchanged(node, saved);
    const bool shows_inputs =
        std::ranges::count(observers.hooks, Hook::kAfterNode, &Hook::kind) > 0;
    if (reach == Reach::kSome && !shows_inputs) return PassOn(node, Sum(std::move(outputs[0])));
    if (node.is_leaf()) Deliver(observers, node, outputs, /*takes=*/observers.hooks.empty());
    Pick pick;
    Gradients inputs = node.is_leaf()
                           ? Gradients()
                           : Differentiate(ObjectOf(&node), outputs, WantedInputs(node),
                                           pass_.records, shows_inputs ? nullptr : &pick);
    if (!pass_.keeps_saved) node.Drop(Saved::kFreed);
    if (shows_inputs) RunPostHooks(observers.hooks, node, inputs, outputs);
    outputs.clear();
    SendAll(node, inputs);
    if (!pick.values) return;
    const Input& picked = node.inputs[pick.input];
    Send(picked, Sum(picked.type, std::move(pick)));
  }

  // Takes a sum through a view or a write, without making a tensor of it.
  void PassOn(Node& node, Sum&& sum) {
    const Wanted wanted = WantedInputs(node);
    if (sum.empty()) return;
    if (ReachOf(node) == Reach::kReplaces) {
      const bool in_place = sum.BeginWrite(node) && wanted[0];
      Node& inner = in_place ? InnerWrite(node) : node;
      Gradients others = in_place ? sum.PassWriteInPlace(node, inner, WantedInputs(inner))
                                  : sum.PassWrite(node, wanted);
      if (!pass_.keeps_saved) inner.Drop(Saved::kFreed);
      SendAll(inner, others);
    } else if (wanted[0]) {
      sum.PassView(node);
    }
    if (wanted[0]) Send(node.inputs[0], std::move(sum));
  }

  // `x[1:][indices] = v` is recorded as replacing all of the view, though it changes only the
  // picks. Gives that `index_put_` if the rest of the view's gradient can stay in x's, and else
  // `write`.
  Node& InnerWrite(Node& write) const {
    if (write.op != "strided_scatter"_op.get() || !write.inputs.back().edge) return write;
    Node& put = write.inputs.back().edge.node();
    const bool is_direct = put.writes_view && put.op == "index_put_"_op.get() &&
                           ReachOf(put) == Reach::kReplaces && !IsObserved(ObserversOf(put), put) &&
                           *BehindViews(&put.inputs[0].edge) == *BehindViews(&write.inputs[0].edge);
    return is_direct ? put : write;
  }

  // Follows an edge through the views whose gradients nobody sees.
  const Edge* BehindViews(const Edge* edge) const {
    for (; *edge; edge = &edge->node().inputs[0].edge) {
      Node& node = edge->node();
      const bool is_view = ReachOf(node) == Reach::kAll || ReachOf(node) == Reach::kSome;
      if (!is_view || IsObserved(ObserversOf(node), node)) break;
    }
    return edge;
  }

  // A copy, since a hook may add or remove others.
  static Observers ObserversOf(const Node& node) {
    const Lock lock = LockGraph();
    return node.observers ? *node.observers : Observers();
  }

  // The output that is the newest history of a variable, if the node has it.
  static std::optional<int> OutputFor(const Object& receiver, Node& node) {
    if (!receiver) return std::nullopt;
    const Lock lock = LockGraph();
    const Variable& variable = Variable::Of(receiver);
    const bool has_it = variable.IsCurrent() && variable.history.object.get() == ObjectOf(&node);
    return has_it ? std::optional(variable.history.output) : std::nullopt;
  }

  static Tensor TensorOf(const Object& variable) {
    const Lock lock = LockGraph();
    return Variable::Of(variable).tensor.Lock();
  }

  // Whether anyone is to be given the gradients of its outputs.
  bool IsObserved(const Observers& observers, Node& node) const {
    const auto receives = [&](const auto& each) {
      return OutputFor(each.Lock(), node).has_value();
    };
    return !observers.hooks.empty() || targets_.contains(&node) ||
           std::ranges::any_of(observers.receivers, receives);
  }

  void Deliver(const Observers& observers, Node& node, Gradients& outputs, bool takes) const {
    for (const WeakRef<KrObject>& receiver : observers.receivers) {
      const Object object = receiver.Lock();
      const std::optional<int> output = OutputFor(object, node);
      if (!output || !outputs[*output]) continue;
      if (is_traced_) Announce("add", TensorOf(object).get());
      Tensor& gradient = outputs[*output];
      Accumulate(object, takes ? std::move(gradient) : gradient, !pass_.records && node.is_leaf());
    }
  }

  Pass pass_;  // Its seeds keep every node alive.
  const bool is_traced_ = keys::kProxy.top() != nullptr;
  std::vector<Tensor> reached_;
  HashMap<Node*, absl::InlinedVector<size_t, 1>> targets_;
  HashSet<Node*> on_route_;
  HashMap<Node*, Sums> waiting_;
  std::priority_queue<std::pair<uint64_t, Node*>> queue_;
};

}  // namespace

std::vector<Tensor> RunBackward(Pass pass) {
  const RecordingScope recording(pass.records);
  return Engine(std::move(pass)).Run();
}

std::vector<bool> DependOnOthers(std::span<const Edge> outputs, std::span<const Edge> inputs,
                                 bool stops_at_inputs) {
  HashSet<Node*> own;
  for (const Edge& input : inputs) own.insert(&input.node());
  // What is older than the inputs cannot end at them, so its history need not be followed.
  const uint64_t oldest = OldestOf(inputs);
  HashSet<Node*> dependent;
  const auto depends = [&](const Edge& edge) {
    return edge && (edge.node().sequence < oldest || dependent.contains(&edge.node()));
  };
  for (Node* node : OldestFirst(Reachable(outputs, oldest))) {
    // The history of a fake twin ends at a node that is not a leaf's.
    const bool is_end = std::ranges::none_of(node->inputs, &Edge::operator bool, & Input::edge) ||
                        (stops_at_inputs && own.contains(node));
    if (is_end ? !own.contains(node) : std::ranges::any_of(node->inputs, depends, &Input::edge)) {
      dependent.insert(node);
    }
  }
  std::vector<bool> answers(outputs.size());
  for (size_t i = 0; i < outputs.size(); ++i) answers[i] = depends(outputs[i]);
  return answers;
}

std::vector<bool> ComputedFrom(std::span<const Edge> outputs, std::span<const Edge> inputs) {
  std::vector<bool> answers(outputs.size());
  const auto is_result = [](const Edge& edge) { return edge && !edge.node().is_leaf(); };
  if (std::ranges::none_of(outputs, is_result)) return answers;
  HashSet<Node*> ends;
  for (const Edge& input : inputs) ends.insert(&input.node());
  HashSet<Node*> computed;
  const auto leads = [&](const Edge& edge) {
    return edge && (ends.contains(&edge.node()) || computed.contains(&edge.node()));
  };
  for (Node* node : OldestFirst(Reachable(outputs, OldestOf(inputs)))) {
    if (std::ranges::any_of(node->inputs, leads, &Input::edge)) computed.insert(node);
  }
  for (size_t i = 0; i < outputs.size(); ++i) {
    answers[i] = outputs[i] && computed.contains(&outputs[i].node());
  }
  return answers;
}

}  // namespace keyrail::autograd
