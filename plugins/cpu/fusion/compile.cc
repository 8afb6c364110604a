#include "plugins/cpu/fusion/compile.h"

#include <unordered_map>

#include "libs/fusion/fuser.h"
#include "plugins/cpu/fusion/passes.h"
#include "plugins/cpu/fusion/prefetch.h"
#include "plugins/cpu/fusion/program.h"
#include "plugins/cpu/network/compile.h"

namespace keyrail::cpu {
namespace {

// Makes a Program of each group.
class TileEmitter final : public fusion::Emitter {
 public:
  explicit TileEmitter(fusion::GraphView graph)
      : graph_(graph), finder_(graph.MayRound()), prefetcher_(graph) {}

  bool Knows(const Operation& operation, const KrGraphNode& node) override {
    if (operation.is_spread) return false;
    std::optional<Method> method = finder_.Find(operation, node);
    return method && methods_.emplace(operation.node, std::move(*method)).second;
  }

  bool CanRun(const fusion::Group& group) override {
    return IsWorthAProgram(group, MethodsOf(group));
  }

  void Emit(const fusion::Group& group) override {
    Program program = PlanProgram(group, MethodsOf(group));
    prefetcher_.AddTo(program, group);
    const KrPartDef part = {
        .size = sizeof(part),
        .name = group.nodes.size() > 1 ? "fused" : "in place",
        .nodes = group.nodes.data(),
        .num_nodes = static_cast<int32_t>(group.nodes.size()),
        .flags = group.is_in_place ? uint32_t{KR_PART_IN_PLACE} : 0,
        .run =
            [](const KrPartCall* call) {
              return Protect([&] { static_cast<const Program*>(call->data)->Run(call->tensors); });
            },
        .data = new Program(std::move(program)),
        .destroy = [](void* data) { delete static_cast<Program*>(data); }};
    graph_.Take(part);
  }

 private:
  std::vector<const Method*> MethodsOf(const fusion::Group& group) const {
    std::vector<const Method*> methods;
    methods.reserve(group.stages.size());
    for (const fusion::Stage& stage : group.stages) {
      methods.push_back(&methods_.at(stage.operation->node));
    }
    return methods;
  }

  fusion::GraphView graph_;
  MethodFinder finder_;
  Prefetcher prefetcher_;
  std::unordered_map<int32_t, Method> methods_;  // By node.
};

}  // namespace

KrError* CompileGraph(const KrDevice* device, KrCompilation* compilation) {
  return Protect([&] {
    std::vector<bool> taken;
    const fusion::GraphView graph(compilation, taken);
    network::TakeLayers(graph);
    TakeReducedBroadcasts(graph, device);
    TileEmitter emitter(graph);
    fusion::Fuse(graph, device, emitter);
  });
}

}  // namespace keyrail::cpu
