// Under an estimate a graph runs node by node, on fake tensors. A forecast tells the estimator
// meanwhile what a real run's plan would hold, and which bytes it would not move.
#pragma once

#include <memory>
#include <span>
#include <vector>

#include "plugins/graph/compile/compiled_plan.h"

namespace keyrail::graph {

class Forecast {
 public:
  // Null unless an estimate is all that watches a run whose sources have `keys`.
  static std::unique_ptr<Forecast> Begin(const Graph& graph, Bindings& bindings, uint64_t keys);

  Forecast(KrObject* mode, std::shared_ptr<const CompiledPlan> plan)
      : mode_(mode), plan_(std::move(plan)) {}
  Forecast(const Forecast&) = delete;
  ~Forecast();

  // The nodes to run are those of its expansion, if it has one.
  const std::shared_ptr<const CompiledPlan>& plan() const { return plan_; }
  void BeforeNode(int32_t index);
  // From here on the estimator counts the outputs, for as long as the caller keeps them.
  void End(std::span<const KrValue> outputs);

 private:
  struct Call {
    bool is_planned = false;  // The plan's bytes include its results.
    bool is_whole = false;    // It is not decomposed, whatever kernels the device has.
    double unmoved_bytes = 0;
  };

  void DescribeCalls(ConcreteGraph& concrete);
  void DescribePart(ConcreteGraph& concrete, const Part& part);
  void Hold(double bytes);

  KrObject* mode_;
  std::shared_ptr<const CompiledPlan> plan_;
  std::vector<Call> calls_;  // By node.
  double held_ = 0;
};

}  // namespace keyrail::graph
