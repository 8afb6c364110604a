#include "plugins/codegen/fusion/fuse.h"

#include "libs/fusion/fuser.h"
#include "plugins/codegen/fusion/fused_kernel.h"

namespace keyrail::codegen {
namespace {

class KernelEmitter final : public fusion::Emitter {
 public:
  KernelEmitter(fusion::GraphView graph, const KrDevice* device, NodeJudge& judge)
      : graph_(graph), dialect_(Target::Of(device).dialect()), judge_(judge) {}

  bool SavesLaunches() const override { return true; }

  bool Knows(const fusion::Operation& operation, const KrGraphNode& node) override {
    const auto keep = [&](auto method) {
      if (method) methods_.emplace(operation.node, *std::move(method));
      return methods_.contains(operation.node);
    };
    if (operation.kind == fusion::Operation::Kind::kMap) return keep(judge_.AsMap(node));
    if (operation.kind != fusion::Operation::Kind::kJoin) return keep(AsRows(operation, node));
    return judge_.MayTake(node, /*known_args=*/2) && keep(std::optional(JoinNode()));
  }

  bool CanRun(const fusion::Group& group) override {
    const bool has_rows = std::ranges::any_of(group.stages, [&](const fusion::Stage& stage) {
      return std::holds_alternative<RowNode>(methods_.at(stage.operation->node));
    });
    planned_ = has_rows ? PlanFusedRows(group, methods_, dialect_, graph_.MayRound())
                        : PlanFusedMap(group, methods_);
    return planned_ != nullptr;
  }

  bool RunsInPlace(const fusion::Group& group) override { return planned_->MayRunInPlace(group); }

  void Emit(const fusion::Group& group) override {
    planned_->Print();
    const bool is_lone_map =
        group.nodes.size() == 1 && group.stages[0].operation->kind == fusion::Operation::Kind::kMap;
    graph_.Take({.size = sizeof(KrPartDef),
                 .name = is_lone_map ? "in place" : "fused",
                 .nodes = group.nodes.data(),
                 .num_nodes = static_cast<int32_t>(group.nodes.size()),
                 .flags = group.is_in_place ? uint32_t{KR_PART_IN_PLACE} : 0,
                 .run = RunPart,
                 .data = planned_.release(),
                 .destroy = [](void* kernel) { delete static_cast<FusedKernel*>(kernel); }});
  }

 private:
  static KrError* RunPart(const KrPartCall* call) {
    return Protect([&] {
      static_cast<const FusedKernel*>(call->data)->Run({call->device, call->stream}, call->tensors);
    });
  }

  std::optional<RowNode> AsRows(const fusion::Operation& operation, const KrGraphNode& node) {
    const auto op =
        std::ranges::find(RowOperators(), std::string_view(node.op->name),
                          [](const RowOperator& its) { return std::string_view(its.name); });
    if (op == RowOperators().end() || !judge_.MayTake(node, op->num_args)) return {};
    const KrLayout& operand = operation.operands[0].layout;
    int64_t columns = 1;
    for (const int dim : AxesByStride(operand, operation.dims)) columns *= operand.shape[dim];
    const RowMethod method =
        RowMethodOf(*op, node.args, operand.dtype, operation.layout.dtype, columns);
    if (method.needs_cast || (op->family == RowFamily::kSpread && !(method.number > 0))) return {};
    const bool is_layer_norm = op->family == RowFamily::kLayerNorm;
    const bool is_norm = is_layer_norm || op->family == RowFamily::kRmsNorm;
    return RowNode{method, is_norm && node.args[1].tag != KR_NONE,
                   is_layer_norm && node.args[2].tag != KR_NONE};
  }

  fusion::GraphView graph_;
  const Dialect& dialect_;
  NodeJudge& judge_;
  NodeMethods methods_;
  std::unique_ptr<FusedKernel> planned_;  // For the group that CanRun saw last.
};

}  // namespace

void FuseGroups(fusion::GraphView graph, const KrDevice* device, NodeJudge& judge) {
  KernelEmitter emitter(graph, device, judge);
  fusion::Fuse(graph, device, emitter);
}

}  // namespace keyrail::codegen
