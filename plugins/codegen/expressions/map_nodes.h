// The nodes of a graph that work on one element at a time, as terms with eager's exact arithmetic:
// the pointwise table, `cast`, `copy`, `restride` and `batch_norm`.
#pragma once

#include <optional>
#include <unordered_map>

#include "libs/fusion/graph_view.h"
#include "plugins/codegen/expressions/expressions.h"
#include "plugins/codegen/pointwise/pointwise.h"

namespace keyrail::codegen {

// It keeps nothing of the compilation.
struct MapNode {
  enum class Kind : uint8_t { kCopy, kFormula, kBatchNorm };
  struct Operand {
    KrValue value;  // A number, none, or a KR_GRAPH_VALUE whose `as.i` counts the node's tensors.
    KrDType dtype;  // Of a tensor.
  };

  // `tensors` has a term for each tensor among the node's arguments, in order, in its dtype's
  // ComputeType. So is the result, which is rounded to its dtype.
  int AddTo(Expressions& terms, std::span<const int> tensors) const;

  Kind kind;
  KrDType result;
  Formula formula;
  absl::InlinedVector<Operand, 3> arguments;
};

// Says which nodes generated code may compute. It lasts no longer than the compilation.
class NodeJudge {
 public:
  NodeJudge(fusion::GraphView graph, const KrDevice* device);

  // Whether an offered node's tensors are real, on the device and of dtypes that it computes with,
  // and the device has no kernel of its own for the operator. Its arguments after the first
  // `known_args` must have their defaults.
  bool MayTake(const KrGraphNode& node, int known_args);
  // Nothing unless it may be taken as a map.
  std::optional<MapNode> AsMap(const KrGraphNode& node);

 private:
  bool IsSupported(const KrValue& term) const;
  bool IsLeftToUs(const KrOp* op);
  bool FindFormula(const pointwise::Row& row, const KrOp* op, MapNode& map) const;

  fusion::GraphView graph_;
  const KrDevice* device_;
  const Target& target_;
  std::unordered_map<const KrOp*, bool> left_to_us_;
};

// The terms are `x`, `mean`, `variance`, `weight`, `bias` and `eps`, all of one floating type.
int BatchNormOf(Expressions& terms, const std::array<int, 6>& operands);

// What stands for an absent weight or bias, and changes nothing.
inline constexpr char kNoWeightText[] = "@(1)";
inline constexpr char kNoBiasText[] = "@(-0.0F)";

}  // namespace keyrail::codegen
