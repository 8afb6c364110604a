// Decides which nodes to fuse.
#include "plugins/cpu/fusion/compile.h"

#include <algorithm>
#include <list>

#include "keyrail/sdk/call.h"
#include "plugins/cpu/fusion/memory.h"
#include "plugins/cpu/fusion/program.h"
#include "plugins/cpu/network/compile.h"

namespace keyrail::cpu {
namespace {

constexpr size_t kMostStages = 64;
// These two keep compiling linear in the size of the graph.
constexpr size_t kMostOpenGroups = 8;
constexpr int32_t kLongestGap = 256;

// Stages of one shape, in order, whose values no other node has read so far.
using Group = std::vector<Stage>;

bool IsReadBy(const Group& group, std::span<const KrValue> terms) {
  return std::ranges::any_of(terms, [&](const KrValue& term) {
    return term.tag == KR_GRAPH_VALUE ? Makes(group, static_cast<int32_t>(term.as.i))
                                      : IsReadBy(group, ItemsOf(term));
  });
}

// At least as many as their Program has.
size_t CountTensors(std::span<const Stage> stages) {
  std::vector<int32_t> inputs;
  size_t others = 0;
  for (const Stage& stage : stages) {
    others += (stage.norm_parameters.empty() ? 0 : 3) + (stage.last_use > stages.back().node);
    for (const Stage::Input& input : stage.inputs) {
      const bool is_outside = input.value != kNoValue && !Makes(stages, input.value);
      if (is_outside && std::ranges::count(inputs, input.value) == 0) inputs.push_back(input.value);
    }
  }
  return inputs.size() + others;
}

// Goes through the nodes in order. A stage joins the groups that it reads from. Any other reader
// closes a group, since a part runs at the place of its last node.
class Fuser {
 public:
  explicit Fuser(GraphView graph) : graph_(graph), maker_(graph) {}

  void Run() {
    for (int32_t index = 0; index < graph_.num_nodes(); ++index) {
      const KrGraphNode node = graph_.NodeAt(index);
      std::optional<Stage> stage = maker_.Make(index, node);
      if (!stage && open_.empty()) continue;
      const bool is_barrier = (node.flags & KR_NODE_OFFERED) == 0 || HasTag(node.op, KR_OP_MUTATES);
      const std::span<const KrValue> args(node.args, is_barrier ? 0 : node.op->schema->num_args);
      if (!budget_) budget_.emplace(graph_, graph_.num_nodes(), graph_.num_values());
      if (stage || HasTag(node.op, KR_OP_VIEW)) budget_->MarkLean(index);
      if (stage) Open(std::move(*stage), args);
      CloseIf([&](const Group& group) {
        const int32_t gap = index - group.back().node;
        return gap > 0 && (is_barrier || gap > kLongestGap || open_.size() > kMostOpenGroups ||
                           IsReadBy(group, args));
      });
    }
    CloseIf([](const Group&) { return true; });
  }

 private:
  void Open(Stage stage, std::span<const KrValue> args) {
    const KrLayout shape = graph_.ValueAt(stage.result).layout;
    Group joined;
    for (auto group = open_.begin(); group != open_.end();) {
      if (!IsReadBy(*group, args) || joined.size() + group->size() >= kMostStages ||
          !SameShape(graph_.ValueAt(group->back().result).layout, shape)) {
        ++group;
        continue;
      }
      const auto count = std::ssize(*group);
      std::ranges::move(joined, std::back_inserter(*group));
      std::ranges::inplace_merge(*group, group->begin() + count, {}, &Stage::node);
      joined = std::move(*group);
      group = open_.erase(group);
    }
    joined.push_back(std::move(stage));
    open_.push_back(std::move(joined));
  }

  template <typename Condition>
  void CloseIf(const Condition& condition) {
    for (auto group = open_.begin(); group != open_.end();) {
      if (!condition(*group)) {
        ++group;
        continue;
      }
      const Group closed = std::move(*group);
      group = open_.erase(group);
      std::vector<int32_t> wanted;
      for (const Group& other : open_) {
        for (const Stage& stage : other)
          wanted.insert(wanted.end(), stage.reads.begin(), stage.reads.end());
      }
      TakeOrSplit(closed, wanted);
    }
  }

  void TakeOrSplit(std::span<const Stage> stages, std::span<const int32_t> wanted) {
    const auto is_result = [&](const Stage& stage) { return stage.last_use > stages.back().node; };
    if (std::ranges::none_of(stages, is_result)) return;
    if (CountTensors(stages) <= kMostFusedTensors && budget_->Admit(stages, wanted)) {
      return Take(stages);
    }
    if (stages.size() == 1) return;
    // At the widest gap, or else in the middle.
    const auto gap = [&](size_t i) { return stages[i].node - stages[i - 1].node; };
    size_t cut = stages.size() / 2;
    for (size_t i = 1; i < stages.size(); ++i) cut = gap(i) > gap(cut) ? i : cut;
    TakeOrSplit(stages.first(cut), wanted);
    TakeOrSplit(stages.subspan(cut), wanted);
  }

  void Take(std::span<const Stage> stages) const {
    std::vector<int32_t> nodes;
    for (const Stage& stage : stages) nodes.push_back(stage.node);
    const KrPartDef part = {
        .size = sizeof(part),
        .name = nodes.size() > 1 ? "fused" : "in place",
        .nodes = nodes.data(),
        .num_nodes = static_cast<int32_t>(nodes.size()),
        .flags = KR_PART_IN_PLACE,
        .run =
            [](const KrPartCall* call) {
              return Protect([&] { static_cast<const Program*>(call->data)->Run(call->tensors); });
            },
        .data = new Program(graph_, stages),
        .destroy = [](void* program) { delete static_cast<Program*>(program); }};
    graph_.Take(part);
  }

  GraphView graph_;
  StageMaker maker_;
  std::optional<MemoryBudget> budget_;
  std::list<Group> open_;
};

}  // namespace

KrError* CompileGraph(const KrDevice* /*device*/, KrCompilation* compilation) {
  return Protect([&] {
    std::vector<bool> taken;
    network::TakeLayers(GraphView(compilation, taken));
    Fuser(GraphView(compilation, taken)).Run();
  });
}

}  // namespace keyrail::cpu
