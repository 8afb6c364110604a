// A node as fusion sees it: how the elements of its result depend on those of its arguments.
#pragma once

#include <optional>
#include <span>
#include <vector>

#include "libs/fusion/graph_view.h"

namespace keyrail::fusion {

struct Argument {
  int32_t value;
  int32_t base;
  KrLayout layout;
};

// It lasts as long as the compilation does.
struct Operation {
  enum class Kind : uint8_t {
    kMap,        // Its operands broadcast to the result. `dims` is that of any parameters.
    kReduction,  // Folds the `dims` of its operand.
    kRow,        // A map that needs whole rows along one of `dims`, as `softmax` does.
    kJoin,       // Puts its operands end to end along one of `dims`.
    kView,
  };

  // The shape that it steps through.
  const KrLayout& space() const { return kind == Kind::kReduction ? operands[0].layout : layout; }

  Kind kind;
  int32_t node;
  int32_t result;
  int32_t base;      // The result, unless that is a view.
  int32_t last_use;  // Of the result's storage.
  KrLayout layout;   // Of the result.
  uint64_t dims = 0;
  std::vector<Argument> operands;
  std::vector<Argument> parameters;  // Vectors with an element for each channel.
  // A reduction that goes over its operand more than once, as `var` does.
  bool is_spread = false;
};

// In the order of their nodes.
using Operations = std::span<const Operation* const>;

// Nothing unless the node is free, and of one of those kinds.
std::optional<Operation> OperationOf(GraphView graph, int32_t index, const KrGraphNode& node);

// Whether the value is the result of one of them.
inline bool Makes(Operations operations, int64_t value) {
  return std::ranges::find(operations, value, &Operation::result) != operations.end();
}

}  // namespace keyrail::fusion
