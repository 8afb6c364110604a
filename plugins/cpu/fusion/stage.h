// One node of a graph as a loop over elements, just as its kernel would run it.
#pragma once

#include <algorithm>
#include <optional>
#include <unordered_map>
#include <vector>

#include "libs/fusion/graph_view.h"
#include "plugins/cpu/pointwise/pointwise.h"

namespace keyrail::cpu {

using fusion::CountElements;
using fusion::GraphView;
using fusion::kNoValue;
using fusion::SameShape;

struct Number {
  alignas(8) std::byte bytes[8];
};

struct Stage {
  struct Input {
    int32_t value;  // Or kNoValue, for a number.
    KrDType wanted;
    Number number;  // As `wanted`.
  };

  int32_t node;
  int32_t result;
  int32_t last_use;  // Of the result's storage.
  MapLoop loop;      // Null for a copy.
  int cost;
  KrDType computed;  // What the loop writes, which is then rounded to the result's dtype.
  std::vector<Input> inputs;
  // Of a batch_norm: its arguments after the first. The loop also takes its three factors.
  std::vector<KrValue> norm_parameters;
  std::vector<int32_t> reads;  // Every value among the node's arguments.
};

inline bool Makes(std::span<const Stage> stages, int32_t value) {
  return std::ranges::find(stages, value, &Stage::result) != stages.end();
}

class StageMaker {
 public:
  explicit StageMaker(GraphView graph) : graph_(graph) {}

  // Nothing unless the node is offered, is large enough, and can be fused with eager's bits.
  std::optional<Stage> Make(int32_t index, const KrGraphNode& node);

 private:
  enum class Form : uint8_t { kOther, kCopy, kBatchNorm, kPointwise };
  struct Known {
    Form form = Form::kOther;
    const PointwiseKernel* kernel = nullptr;
  };

  static Known Classify(const KrOp* op);
  bool FillFromKernel(const PointwiseKernel& kernel, const KrGraphNode& node, Stage& stage) const;

  GraphView graph_;
  std::unordered_map<const KrOp*, Known> known_;
};

}  // namespace keyrail::cpu
