// One number for each expression of a graph, under which all its conditions hold.
//
// Variables take their numbers from the trace. For those that depend on data, a few likely numbers
// are tried. If none meets the conditions, the variable and all that follows from it stay unknown.
#pragma once

#include <span>
#include <vector>

#include "plugins/graph/ir/graph.h"

namespace keyrail::graph {

class ExampleSizes {
 public:
  struct Bounds {
    int64_t min = INT64_MIN;
    int64_t max = INT64_MAX;
  };
  static constexpr Bounds kNoNumber = {1, 0};

  explicit ExampleSizes(const Graph& graph);

  // Works out what is first known after this node, or at the start for kNobody. Call it in order.
  void Advance(int32_t node, Bounds bounds);

  // None if it is unknown. Any other term than an expression stands for itself.
  KrValue Evaluate(const KrValue& term) const {
    return term.tag == kExpression ? known_[term.as.i] : term;
  }

 private:
  bool Try(std::span<const ExpressionId> fresh, std::span<const Checkpoint> checks, int64_t guess);

  const Graph& graph_;
  std::vector<int32_t> ready_;
  std::vector<ExpressionId> order_;  // By the node after which they are ready.
  std::vector<KrValue> known_;
};

}  // namespace keyrail::graph
