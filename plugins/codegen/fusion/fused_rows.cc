// A group whose reductions and layers all have the same rows and columns, as one `RowProgram`.
#include "plugins/codegen/fusion/fused_kernel.h"
#include "plugins/codegen/reduce/row_launch.h"

namespace keyrail::codegen {
namespace {

// What the eager kernel of one stage would do.
struct StageWalk {
  fusion::AxisSet axes;
  std::vector<int> columns;  // The group's axes, from the outermost.
  RowOrder order;
  bool is_bound;  // Whether another order could change its result, and may not.
};

StageWalk WalkOf(const fusion::Stage& stage, const RowMethod& method, const Dialect& dialect,
                 bool may_round) {
  const KrLayout& operand = stage.operation->operands[0].layout;
  const uint64_t dims = stage.operation->dims;
  // The order of a product decides whether it overflows.
  const bool may_differ = may_round && method.operation != pointwise::Map::kMultiply;
  StageWalk walk = {
      stage.axes, {}, OrderOfRows(dialect, operand, dims), !method.is_exact() && !may_differ};
  for (const int dim : ColumnAxesOf(method, operand, dims)) {
    for (size_t i = 0; i < stage.along.size(); ++i) {
      if (stage.along_dims[i] == dim) walk.columns.push_back(stage.along[i]);
    }
  }
  return walk;
}

// Nothing unless one walk suits every reduction and layer.
std::optional<StageWalk> CommonWalk(const fusion::Group& group, const NodeMethods& methods,
                                    const Dialect& dialect, bool may_round) {
  std::optional<StageWalk> common;
  for (const fusion::Stage& stage : group.stages) {
    const RowNode* node = std::get_if<RowNode>(&methods.at(stage.operation->node));
    if (node == nullptr) continue;
    StageWalk own = WalkOf(stage, node->method, dialect, may_round);
    if (common && (own.axes != common->axes || own.columns != common->columns ||
                   (own.is_bound && common->is_bound && own.order != common->order))) {
      return {};
    }
    if (!common || own.is_bound) common = std::move(own);
  }
  return common;
}

int AddRowNode(RowProgram& program, const RowNode& node, std::span<const int> tensors) {
  const RowMethod& method = node.method;
  Expressions& terms = program.terms();
  RowArguments arguments = {.operation = Concat(static_cast<int>(method.operation)),
                            .finishes = method.finishes ? "1" : "0"};
  arguments.x = terms.As(method.type,
                         method.is_of_truths ? terms.As({KR_DTYPE_BOOL}, tensors[0]) : tensors[0]);
  if (!method.reduces()) {
    arguments.weight = node.has_weight ? terms.As(method.type, tensors[1])
                                       : terms.Given(method.type, kNoWeightText);
    arguments.bias = node.has_bias ? terms.As(method.type, tensors.back())
                                   : terms.Given(method.type, kNoBiasText);
  }
  if (method.number_dtype() != KR_DTYPE_NONE) {
    arguments.count = terms.Number(kr_float(method.count), method.number_dtype());
    arguments.number = terms.Number(kr_float(method.number), method.number_dtype());
  }
  return AddRowMethod(program, method.family, arguments);
}

class FusedRows final : public FusedKernel {
 public:
  FusedRows(const fusion::Group& group, StageWalk walk)
      : walk_(std::move(walk)), box_(group, walk_.axes), program_(walk_.order.form) {}

  bool Plan(const fusion::Group& group, const NodeMethods& methods) {
    fusion::AxisSet row_axes = walk_.axes;
    for (const int axis : walk_.columns) row_axes &= ~fusion::Only(axis);
    const fusion::AxisSet shapes[] = {walk_.axes, row_axes};
    for (const fusion::Stage& stage : group.stages) {
      if (stage.is_stored && std::ranges::count(shapes, stage.result_axes) == 0) return false;
    }
    StageTerms stages(
        group, methods, box_, program_->terms(),
        [&](int index, const LoopSite& site) {
          return program_->Load(index, ComputeType(site.dtype), IsPerRow(site));
        },
        [&](const RowNode& node, std::span<const int> tensors) {
          return AddRowNode(*program_, node, tensors);
        });
    stages.AddResults(shapes);
    if (stages.has_failed() || stages.results().empty()) return false;
    sites_ = {std::move(stages.sites()), static_cast<int>(stages.results().size())};
    for (int k = 0; k < sites_.results; ++k) {
      program_->Store(k, stages.results()[k], IsPerRow(sites_.all[k]));
    }
    numbers_ = program_->terms().numbers();
    RowLaunch<kMostSites> launch;
    Describe(launch, nullptr);
    return launch.Fits(numbers_.size());
  }

  // A team's lanes do not wait for each other between reading a row's one element and writing it.
  bool MayRunInPlace(const fusion::Group& group) const override {
    const std::span<const LoopSite> sites = sites_.all;
    for (const LoopSite& written : sites.first(sites_.results)) {
      const auto lies_alike = [&](const LoopSite& read) { return read.LiesAs(written); };
      if (IsPerRow(written) && std::ranges::any_of(sites.subspan(sites_.results), lies_alike)) {
        return false;
      }
    }
    return MayOverwriteInputs(group, {&sites_, 1});
  }

  void Print() override {
    text_ = program_->Print(static_cast<int>(sites_.all.size()));
    program_.reset();
  }

  void Run(const Queue& queue, KrTensor* const* tensors) const override {
    RowLaunch<kMostSites> launch;
    Describe(launch, tensors);
    launch.Run(queue, walk_.order, text_, /*settings=*/{}, numbers_, kLargeWork);
  }

 private:
  bool IsPerRow(const LoopSite& site) const {
    return std::ranges::all_of(walk_.columns, [&](int axis) { return site.strides[axis] == 0; });
  }

  // With no tensors, the operands have no places.
  void Describe(RowLaunch<kMostSites>& launch, KrTensor* const* tensors) const {
    for (const LoopSite& site : sites_.all) {
      launch.AddOperand(tensors != nullptr ? site.PlaceIn(tensors) : Place(), site.dtype,
                        IsPerRow(site));
    }
    for (int axis = 0; axis < std::ssize(box_.sizes); ++axis) {
      if (std::ranges::count(walk_.columns, axis) > 0) continue;
      launch.AddRowAxis(box_.AxisOver(sites_.all, axis));
    }
    for (const int axis : walk_.columns) launch.AddColumnAxis(box_.AxisOver(sites_.all, axis));
  }

  StageWalk walk_;
  LoopBox box_;
  std::optional<RowProgram> program_;  // Until it is printed.
  LoopSites sites_ = {};
  std::vector<int64_t> numbers_;
  RowText text_;
};

}  // namespace

std::unique_ptr<FusedKernel> PlanFusedRows(const fusion::Group& group, const NodeMethods& methods,
                                           const Dialect& dialect, bool may_round) {
  std::optional<StageWalk> walk = CommonWalk(group, methods, dialect, may_round);
  if (!walk) return nullptr;
  auto kernel = std::make_unique<FusedRows>(group, *std::move(walk));
  return kernel->Plan(group, methods) ? std::move(kernel) : nullptr;
}

}  // namespace keyrail::codegen
