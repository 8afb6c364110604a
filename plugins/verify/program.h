// What a kernel or a compiled part is meant to compute, as calls that the CPU can make.
#pragma once

#include <deque>
#include <functional>
#include <string>
#include <vector>

#include "keyrail/sdk/call.h"
#include "keyrail/watch.h"
#include "libs/tolerance/tolerance.h"
#include "plugins/verify/snapshot.h"

namespace keyrail::verify {

// One call. Its terms are as in KrGraphNode, with the host for every device.
struct Step {
  const KrOp* op;
  std::span<const KrValue> args;
  std::span<const KrValue> results;
  Tolerance tolerance;
};

// It borrows from its activity.
class Program {
 public:
  // Makes a step's call. It may replace the arguments.
  using Caller = std::function<void(const Step&, Arguments&, Results&)>;
  static void CallPlainly(const Step& step, Arguments& args, Results& results);

  // Make it before the activity is performed.
  explicit Program(const KrActivity& activity);
  // Call this after. Only then are all of a kernel's results known.
  void TakeResults();

  // The device's own tensors, with their elements where their layouts say.
  Tensors Inputs() const;
  Tensors Outputs() const;
  // Whether a result has taken over the memory of that input.
  bool IsOverwritten(size_t input) const;

  // Gives what corresponds to Outputs. The steps may write to `inputs`.
  Tensors Run(const Tensors& inputs, const Caller& caller) const;

  // Lines for people, each of which starts with a line break.
  std::string Describe(const Tensors& inputs) const;

  const std::vector<Step>& steps() const { return steps_; }
  bool HasTag(uint64_t tags) const;
  Reach reach() const {
    return HasTag(KR_OP_USES_OFFSET) ? Reach::kWholeStorage : Reach::kElements;
  }
  bool may_round() const { return part_ != nullptr && (part_->flags & KR_COMPILE_MAY_ROUND) != 0; }
  // False if the CPU may rightly give quite another answer.
  bool is_checkable() const { return is_checkable_; }

 private:
  struct Port {
    int32_t number;
    Tensor tensor;
  };

  void AddKernel();
  void AddPart();
  void AddStep(const KrOp* op, std::vector<KrValue> args, std::span<const KrValue> results);
  KrValue TermFor(const KrValue& value, std::vector<Port>& ports);
  Tensors PlainTensors(const std::vector<Port>& ports) const;

  const KrActivity& activity_;
  const KrWatchedPart* const part_;
  std::vector<Step> steps_;
  std::vector<Port> inputs_;
  std::vector<Port> results_;
  std::deque<std::vector<KrValue>> terms_;
  bool is_checkable_ = true;
};

}  // namespace keyrail::verify
