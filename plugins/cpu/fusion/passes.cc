#include "plugins/cpu/fusion/passes.h"

#include <numeric>

#include "libs/fusion/memory_budget.h"
#include "libs/fusion/reduced_broadcast.h"
#include "plugins/cpu/fusion/program.h"
#include "plugins/cpu/reduce/spread.h"

namespace keyrail::cpu {
namespace {

using fusion::Argument;
using Terms = Reduction::Terms;

// With more, computing a broadcast for each would cost too much beside storing it.
constexpr int kMostReductions = 8;
// Passes may multiply the work by more than this only to save more than these bytes.
constexpr int64_t kMostWorkGrowth = 3;
constexpr int64_t kModestBytes = 32 << 20;

// The values that a spread adds to the graph's, and after which they are numbered.
enum SpreadValue : uint8_t { kSums, kCentres, kDeviations, kSquares, kNumSpreadValues };

// A layout that outlasts the compilation.
struct OwnLayout {
  explicit OwnLayout(const KrLayout& layout)
      : dtype(layout.dtype),
        shape(layout.shape, layout.shape + layout.ndim),
        strides(layout.strides, layout.strides + layout.ndim) {}

  KrLayout At(int64_t offset = 0) const {
    return {static_cast<int32_t>(shape.size()), dtype, shape.data(), strides.data(), offset};
  }

  KrDType dtype;
  std::vector<int64_t> shape;
  std::vector<int64_t> strides;
};

// Makes one value that is stored.
struct Pass {
  struct View {
    int32_t value;
    OwnLayout layout;
    int64_t offset;  // From the result's first element.
  };

  int32_t result;
  OwnLayout layout;
  bool is_temporary;
  std::vector<View> views;
  std::vector<Program> programs;  // One, or for a spread one for each of Reduction::Terms.
  std::optional<Method::Spread> spread;
};

struct Passes {
  void Run(const KrPartCall& call) const {
    std::vector<KrTensor*> values(num_values + kNumSpreadValues);
    for (const int32_t number : given) values[number] = call.tensors[number];
    std::vector<Tensor> held;
    for (const Pass& pass : passes) {
      if (pass.is_temporary) {
        values[pass.result] = held.emplace_back(NewTensor(call.device, pass.layout.At())).get();
      }
      pass.spread ? RunSpread(pass, values) : pass.programs[0].Run(values.data());
      const KrTensor* result = values[pass.result];
      for (const Pass::View& view : pass.views) {
        const KrLayout layout = view.layout.At(result->layout.offset + view.offset);
        values[view.value] = held.emplace_back(NewView(result, layout)).get();
      }
    }
  }

  void RunSpread(const Pass& pass, std::vector<KrTensor*>& values) const {
    KrTensor* const result = values[pass.result];
    KrLayout layout = pass.layout.At();
    layout.dtype = ComputeDType(layout.dtype);
    const Tensor centres = NewTensor(result->device, layout);
    const Tensor wide =
        layout.dtype != DTypeOf(result) ? NewTensor(result->device, layout) : Tensor();
    KrTensor* const sums = wide.get() != nullptr ? wide.get() : result;
    values[num_values + kSums] = sums;
    values[num_values + kCentres] = centres.get();
    const auto row = [](const KrTensor* tensor) {
      return Matrix::Dense(DataOf<void>(tensor), DTypeOf(tensor), 1, tensor->numel);
    };
    const auto [count, freedom, takes_root] = *pass.spread;
    FindSpread(row(sums), count, freedom, takes_root, [&](Terms terms) {
      if (terms != Terms::kElements) CopyMatrix(row(centres.get()), row(sums));
      pass.programs[static_cast<int>(terms)].Run(values.data());
    });
    if (sums != result) CopyMatrix(row(result), row(sums));
  }

  int32_t num_values;
  std::vector<int32_t> given;  // The part's inputs and results.
  std::vector<Pass> passes;
};

// Operations with their methods, of which only the last one's result is stored.
class Stages {
 public:
  void Add(Operation operation, Method method) {
    operations_.push_back(std::move(operation));
    methods_.push_back(std::move(method));
  }

  std::optional<Program> Plan() {
    std::vector<const Operation*> operations;
    for (Operation& operation : operations_) {
      operation.last_use = &operation == &operations_.back() ? INT32_MAX : operation.node;
      operations.push_back(&operation);
    }
    const std::optional<fusion::Group> group = fusion::FormGroup(operations);
    if (!group) return {};
    std::vector<const Method*> methods;
    for (const fusion::Stage& stage : group->stages) {
      methods.push_back(&methods_[stage.operation - operations_.data()]);
    }
    if (!IsWorthAProgram(*group, methods)) return {};
    return PlanProgram(*group, methods);
  }

 private:
  std::vector<Operation> operations_;
  std::vector<Method> methods_;
};

// With no gaps, and with its axes in the order of those of `like`.
OwnLayout DenseLike(const KrLayout& like, KrDType dtype) {
  OwnLayout layout(like);
  layout.dtype = dtype;
  std::vector<int> axes(like.ndim);
  std::iota(axes.begin(), axes.end(), 0);
  std::ranges::sort(axes, {}, [&](int axis) {
    return std::pair(like.strides[axis] == 0 ? INT64_MAX : std::abs(like.strides[axis]), -axis);
  });
  int64_t stride = 1;
  for (const int axis : axes) {
    layout.strides[axis] = stride;
    stride *= like.shape[axis];
  }
  return layout;
}

// The results of a reduction as they broadcast to its operand.
OwnLayout WithKeptDims(const Operation& reduction, KrDType dtype) {
  OwnLayout layout(reduction.space());
  layout.dtype = dtype;
  int64_t stride = 1;
  for (int axis = reduction.space().ndim; axis-- > 0; stride *= layout.shape[axis]) {
    if (Has(reduction.dims, axis)) layout.shape[axis] = 1;
    layout.strides[axis] = stride;
  }
  return layout;
}

// One of the sums for `var` or `std`. `stages` make their operand.
std::optional<Program> PlanSpread(Stages stages, Operation sum, Method method, Terms terms,
                                  int32_t num_values) {
  const KrDType dtype = method.computed;
  const OwnLayout space = DenseLike(sum.space(), dtype);
  const OwnLayout centres = WithKeptDims(sum, dtype);
  // Replaces the terms by a map of them. Its second input is the last of its operands.
  const auto apply = [&](Map map, ChainOp op, SpreadValue made) {
    const int32_t number = num_values + made;
    Operation step = {Operation::Kind::kMap, sum.node, number, number, sum.node, space.At()};
    step.operands = std::exchange(sum.operands, {{number, number, space.At()}});
    const int second = static_cast<int>(step.operands.size()) - 1;
    stages.Add(std::move(step), {.computed = dtype,
                                 .inputs = {{0, dtype}, {second, dtype}},
                                 .loop = ActiveLoops().map(map, dtype),
                                 .chain = op});
  };
  if (terms != Terms::kElements) {
    sum.operands.push_back({num_values + kCentres, num_values + kCentres, centres.At()});
    apply(Map::kSubtract, ChainOp::kSubtract, kDeviations);
  }
  if (terms == Terms::kSquaredDeviations) apply(Map::kMultiply, ChainOp::kSquare, kSquares);
  sum.result = sum.base = num_values + kSums;
  sum.layout.dtype = dtype;
  method.average = terms != Terms::kSquaredDeviations;
  stages.Add(std::move(sum), std::move(method));
  return stages.Plan();
}

class PassPlanner {
 public:
  PassPlanner(fusion::GraphView graph, const KrDevice* device)
      : graph_(graph), device_(device), finder_(graph.MayRound()) {}

  void TryFrom(int32_t first) {
    const std::optional<fusion::ReducedBroadcast> found = fusion::FindReducedBroadcast(
        graph_, first, [&](const Operation& operation, const KrGraphNode& node) {
          if (methods_.contains(operation.node)) return true;
          std::optional<Method> method = finder_.Find(operation, node);
          return method && methods_.emplace(operation.node, std::move(*method)).second;
        });
    if (!found || !NeedsPasses(*found) || IsBetterStored(*found)) return;
    std::optional<Passes> passes = Plan(*found);
    if (!passes) return;
    const fusion::Group whole = Outline(*found);
    if (!budget_) budget_.emplace(graph_, device_);
    if (!budget_->Admit(whole, {}, SpreadBytes(*found))) return;
    graph_.Take({.size = sizeof(KrPartDef),
                 .name = "fused in passes",
                 .nodes = whole.nodes.data(),
                 .num_nodes = static_cast<int32_t>(whole.nodes.size()),
                 .run =
                     [](const KrPartCall* call) {
                       return Protect([&] { static_cast<const Passes*>(call->data)->Run(*call); });
                     },
                 .data = new Passes(std::move(*passes)),
                 .destroy = [](void* data) { delete static_cast<Passes*>(data); }});
  }

 private:
  static bool IsStored(const fusion::ReducedBroadcast& found, const Operation& operation) {
    return operation.kind != Operation::Kind::kView && !found.IsRecomputed(operation.result);
  }

  static bool IsInput(const fusion::ReducedBroadcast& found, const Argument& argument) {
    return std::ranges::count(found.operations, argument.base, &Operation::result) == 0;
  }

  bool NeedsPasses(const fusion::ReducedBroadcast& found) const {
    int reductions = 0;
    bool has_spread = false;
    std::vector<const Operation*> all;
    for (const Operation& operation : found.operations) {
      all.push_back(&operation);
      has_spread = has_spread || operation.is_spread;
      if (IsStored(found, operation) && !found.SourcesOf(operation).empty()) ++reductions;
    }
    if (reductions > kMostReductions || reductions < (has_spread ? 1 : 2)) return false;
    const std::optional<fusion::Group> group = has_spread ? std::nullopt : fusion::FormGroup(all);
    if (!group) return true;
    std::vector<const Method*> methods;
    for (const fusion::Stage& stage : group->stages) {
      methods.push_back(&methods_.at(stage.operation->node));
    }
    return !IsWorthAProgram(*group, methods);
  }

  bool IsBetterStored(const fusion::ReducedBroadcast& found) const {
    const auto work_of = [&](const Operation& operation) {
      return fusion::CountElements(operation.space()) * methods_.at(operation.node).cost;
    };
    int64_t work_if_stored = 0;
    int64_t work_in_passes = 0;
    std::unordered_map<int32_t, int64_t> saved;  // The bytes of what the reductions read, by base.
    for (const Operation& operation : found.operations) {
      if (operation.kind == Operation::Kind::kView) continue;
      const int64_t passes = operation.is_spread ? 2 : 1;
      work_if_stored += passes * work_of(operation);
      if (!IsStored(found, operation)) continue;
      work_in_passes += passes * work_of(operation);
      const std::vector<const Operation*> sources = found.SourcesOf(operation);
      for (const Operation* source : sources) work_in_passes += passes * work_of(*source);
      if (sources.empty()) continue;
      const Operation& read = *sources.back();
      saved[read.result] = fusion::CountElements(read.layout) * ItemSize(read.layout.dtype);
    }
    int64_t saved_bytes = 0;
    for (const auto& [base, bytes] : saved) saved_bytes += bytes;
    return saved_bytes <= kModestBytes && work_in_passes > kMostWorkGrowth * work_if_stored;
  }

  std::optional<Passes> Plan(const fusion::ReducedBroadcast& found) const {
    Passes all = {graph_.num_values()};
    for (const Operation& operation : found.operations) {
      if (operation.kind == Operation::Kind::kView) continue;
      for (const auto* arguments : {&operation.operands, &operation.parameters}) {
        for (const Argument& argument : *arguments) {
          if (IsInput(found, argument)) all.given.push_back(argument.value);
        }
      }
      if (!IsStored(found, operation)) continue;
      std::optional<Pass> pass = PlanPass(found, operation);
      if (!pass) return {};
      if (!pass->is_temporary) all.given.push_back(operation.result);
      all.passes.push_back(std::move(*pass));
    }
    return all;
  }

  std::optional<Pass> PlanPass(const fusion::ReducedBroadcast& found, const Operation& made) const {
    const Method& method = methods_.at(made.node);
    Pass pass = {.result = made.result,
                 .layout = OwnLayout(made.layout),
                 .is_temporary = made.last_use <= found.operations.back().node,
                 .spread = method.spread};
    for (const Operation& view : found.operations) {
      if (view.kind != Operation::Kind::kView || view.base != made.result) continue;
      pass.views.push_back(
          {view.result, OwnLayout(view.layout), view.layout.offset - made.layout.offset});
    }
    Stages stages;
    for (const Operation* source : found.SourcesOf(made)) {
      stages.Add(*source, methods_.at(source->node));
    }
    const auto add = [&](std::optional<Program> program) {
      if (program) pass.programs.push_back(std::move(*program));
      return program.has_value();
    };
    if (method.spread) {
      for (const Terms terms : {Terms::kElements, Terms::kDeviations, Terms::kSquaredDeviations}) {
        if (!add(PlanSpread(stages, made, method, terms, graph_.num_values()))) return {};
      }
    } else {
      stages.Add(made, method);
      if (!add(stages.Plan())) return {};
    }
    return pass;
  }

  // All that the budget has to know of the part: what it reads and what it stores.
  static fusion::Group Outline(const fusion::ReducedBroadcast& found) {
    fusion::Group group = {.is_in_place = false};
    for (const Operation& operation : found.operations) {
      group.nodes.push_back(operation.node);
      if (operation.kind == Operation::Kind::kView) continue;
      fusion::Stage& stage = group.stages.emplace_back(fusion::Stage{&operation});
      stage.is_stored = IsStored(found, operation);
      for (const Argument& operand : operation.operands) {
        if (IsInput(found, operand))
          stage.operands.push_back({operand.value, operand.layout.dtype});
      }
    }
    return group;
  }

  // The most that RunSpread allocates.
  static int64_t SpreadBytes(const fusion::ReducedBroadcast& found) {
    int64_t most = 0;
    for (const Operation& operation : found.operations) {
      if (!operation.is_spread) continue;
      const KrDType wide = ComputeDType(operation.layout.dtype);
      const int64_t tensors = wide == operation.layout.dtype ? 1 : 2;
      most = std::max(most, tensors * fusion::CountElements(operation.layout) * ItemSize(wide));
    }
    return most;
  }

  fusion::GraphView graph_;
  const KrDevice* device_;
  MethodFinder finder_;
  std::optional<fusion::MemoryBudget> budget_;
  std::unordered_map<int32_t, Method> methods_;  // By node.
};

}  // namespace

void TakeReducedBroadcasts(fusion::GraphView graph, const KrDevice* device) {
  PassPlanner planner(graph, device);
  for (int32_t index = 0; index < graph.num_nodes(); ++index) planner.TryFrom(index);
}

}  // namespace keyrail::cpu
