// Turns an epilogue into the stages of a Tail.
#include "plugins/cpu/fusion/method.h"
#include "plugins/cpu/network/tail.h"

namespace keyrail::cpu::network {
namespace {

using Source = Tail::Source;
using TailStage = Tail::Stage;
using FactorKind = Tail::Factor::Kind;

// The loop that a pointwise kernel would run. Each operand is an argument's index, or a number.
struct PointwiseLoop {
  MapLoop loop;
  std::vector<std::pair<int, float>> operands;
};
constexpr int kNoArgument = -1;

std::optional<PointwiseLoop> LoopOf(GraphView graph, int32_t index) {
  const KrGraphNode node = graph.NodeAt(index);
  const std::optional<Operation> operation = fusion::OperationOf(graph, index, node);
  if (!operation || operation->kind != Operation::Kind::kMap) return {};
  const std::optional<Method> method = MethodFinder(graph.MayRound()).Find(*operation, node);
  if (!method || method->loop == nullptr) return {};
  PointwiseLoop loop = {method->loop};
  for (const Method::Input& input : method->inputs) {
    if (input.wanted != kFloat) return {};
    auto& [arg, number] = loop.operands.emplace_back(kNoArgument, 0);
    if (input.operand < 0) {
      std::memcpy(&number, input.number.bytes, sizeof(number));
      continue;
    }
    const int32_t value = operation->operands[input.operand].value;
    for (arg = 0; !fusion::Mentions({node.args + arg, 1}, value);) ++arg;
  }
  return loop;
}

class TailAssembler {
 public:
  TailAssembler(const Layouts& layouts, const Layer& layer, Tail& tail)
      : layouts_(layouts), layer_(layer), tail_(tail), readers_(layer.epilogue.calls.size() + 1) {}

  void Run() {
    const Epilogue& epilogue = layer_.epilogue;
    for (const Epilogue::Call& call : epilogue.calls) {
      for (const auto& [arg, inner] : call.inner) ++readers_[inner];
    }
    tail_.stages.emplace_back();
    if (layer_.bias != kNoValue) {
      tail_.stages[0].factors.push_back({FactorKind::kAdd, VectorAt(layer_.bias)});
    }
    stage_of_.push_back(0);
    for (const Epilogue::Call& call : epilogue.calls) {
      Add(call, layouts_.graph().NodeAt(call.node));
      stage_of_.push_back(static_cast<int32_t>(tail_.stages.size() - 1));
    }
    if (layer_.head.is_operand) tail_.start = TensorAt(layer_.input, layer_.head.arrangement);
    tail_.result = TensorAt(epilogue.result, epilogue.arrangement);
  }

 private:
  Source TensorAt(int64_t value, const fusion::Arrangement& arrangement) {
    fusion::GridStrides strides = arrangement.StridesOf(layouts_.Of(value)).value();
    // Images of one pixel are then multiplied together, and not one by one.
    if (tail_.grid.rows == 1) strides.row = strides.image;
    tail_.is_flat &= tail_.grid.images == 1 || strides.image == strides.row * tail_.grid.rows;
    return {Source::Kind::kTensor, static_cast<int32_t>(value), strides};
  }

  Source VectorAt(int64_t value) const {
    return {
        Source::Kind::kTensor, static_cast<int32_t>(value), {0, 0, layouts_.Of(value).strides[0]}};
  }
  Source VectorOrNone(const KrValue& term) const {
    return term.tag == KR_NONE ? Source() : VectorAt(term.as.i);
  }

  // A finishing stage that starts from that argument: the last one, if it `has_room` and no one
  // else needs what it gives so far.
  template <typename HasRoom>
  TailStage& FinishFrom(const Epilogue::Call& call, int arg, const HasRoom& has_room) {
    const int inner = call.inner.at(arg);
    TailStage& last = tail_.stages.back();
    if (inner + 1 == std::ssize(stage_of_) && readers_[inner] == 1 &&
        last.kind == TailStage::Kind::kFinish && !last.clips && has_room(last)) {
      return last;
    }
    return tail_.stages.emplace_back(
        TailStage{.inputs = {{Source::Kind::kStage, stage_of_[inner]}}});
  }
  static bool HasNoResidual(const TailStage& stage) {
    return stage.residual.kind == Source::Kind::kNone;
  }

  void AddBatchNorm(const Epilogue::Call& call, const KrValue* args) {
    std::vector<Tail::Factor>& factors = FinishFrom(call, 0, HasNoResidual).factors;
    factors.push_back({FactorKind::kSubtract, VectorAt(args[1].as.i)});
    factors.push_back(
        {FactorKind::kDivideByRoot, VectorAt(args[2].as.i), static_cast<float>(args[5].as.f)});
    if (args[3].tag != KR_NONE) factors.push_back({FactorKind::kMultiply, VectorAt(args[3].as.i)});
    if (args[4].tag != KR_NONE) factors.push_back({FactorKind::kAdd, VectorAt(args[4].as.i)});
  }

  // False unless a finishing stage can do what the loop does to its one inner operand.
  bool AddToFinish(const Epilogue::Call& call, const PointwiseLoop& loop,
                   std::span<const Source> in) {
    const auto is_inner = [](const Source& source) { return source.kind == Source::Kind::kStage; };
    if (std::ranges::count_if(in, is_inner) != 1) return false;
    const int arg = call.inner.begin()->first;
    const bool is_first = is_inner(in[0]);
    const auto runs = [&](Map op) { return loop.loop == ActiveLoops().map(op, kFloat); };
    const Source& other = in[is_first ? in.size() - 1 : 0];
    if (runs(Map::kAdd) || runs(Map::kMultiply) || (runs(Map::kSubtract) && is_first)) {
      if (other.strides.image == 0 && other.strides.row == 0) {
        const FactorKind kind = runs(Map::kAdd)        ? FactorKind::kAdd
                                : runs(Map::kMultiply) ? FactorKind::kMultiply
                                                       : FactorKind::kSubtract;
        FinishFrom(call, arg, HasNoResidual).factors.push_back({kind, other});
        return true;
      }
      if (runs(Map::kAdd)) FinishFrom(call, arg, HasNoResidual).residual = other;
      return runs(Map::kAdd);
    }
    const TailStage unclipped;
    float low = unclipped.low;
    float high = unclipped.high;
    const auto is_tensor = [](const Source& s) { return s.kind == Source::Kind::kTensor; };
    if (runs(Map::kRelu)) {
      low = 0;
    } else if (runs(Map::kMaximum)) {
      low = other.number;
    } else if (runs(Map::kMinimum)) {
      high = other.number;
    } else if (runs(Map::kClip) && is_first) {
      low = in[1].number;
      high = in[2].number;
    } else {
      return false;
    }
    if (std::ranges::any_of(in, is_tensor) || !(low <= high)) return false;
    TailStage& stage = FinishFrom(call, arg, [](const TailStage&) { return true; });
    stage.low = low;
    stage.high = high;
    stage.clips = true;
    return true;
  }

  void Add(const Epilogue::Call& call, const KrGraphNode& node) {
    if (node.op == "batch_norm"_op.get()) return AddBatchNorm(call, node.args);
    const auto argument = [&](int arg) -> Source {
      const auto inner = call.inner.find(arg);
      if (inner != call.inner.end()) return {Source::Kind::kStage, stage_of_[inner->second]};
      return TensorAt(node.args[arg].as.i, call.arrangement);
    };
    if (node.op == "layer_norm"_op.get()) {
      tail_.needs_whole_rows = true;
      tail_.stages.push_back(
          {.kind = TailStage::Kind::kLayerNorm,
           .inputs = {argument(0), VectorOrNone(node.args[1]), VectorOrNone(node.args[2])},
           .eps = node.args[3].as.f});
      return;
    }
    const PointwiseLoop loop = LoopOf(layouts_.graph(), call.node).value();
    std::vector<Source> inputs;
    inputs.reserve(loop.operands.size());
    for (const auto& [arg, number] : loop.operands) {
      inputs.push_back(arg != kNoArgument
                           ? argument(arg)
                           : Source{.kind = Source::Kind::kNumber, .number = number});
    }
    if (AddToFinish(call, loop, inputs)) return;
    tail_.stages.push_back({TailStage::Kind::kMap, std::move(inputs), loop.loop});
  }

  const Layouts& layouts_;
  const Layer& layer_;
  Tail& tail_;
  // By inner value, as Epilogue::Call counts them.
  std::vector<int> readers_;
  std::vector<int32_t> stage_of_;
};

}  // namespace

bool Tail::Applies(GraphView graph, int32_t index) {
  return graph.NodeAt(index).op == "layer_norm"_op.get() || LoopOf(graph, index);
}

Tail::Tail(const Layouts& layouts, const Layer& layer) : grid(layer.grid()) {
  TailAssembler(layouts, layer, *this).Run();
}

}  // namespace keyrail::cpu::network
