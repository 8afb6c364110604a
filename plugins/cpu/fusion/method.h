// The loops with which the CPU computes one operation, just as its kernel would run them.
#pragma once

#include <optional>
#include <unordered_map>
#include <vector>

#include "libs/fusion/group.h"
#include "libs/loops/chain.h"
#include "plugins/cpu/pointwise/pointwise.h"
#include "plugins/cpu/reduce/reduce.h"

namespace keyrail::cpu {

using fusion::AxisSet;
using fusion::Has;
using fusion::kNoAxis;
using fusion::Only;
using fusion::Operation;

struct Number {
  bool operator==(const Number&) const = default;

  alignas(8) std::byte bytes[8];
};

Number NumberOf(const KrValue& value, KrDType dtype);

// `in` has the row, then any weight and bias, which may be null.
using RowLoop = void (*)(KrDType dtype, void* out, const void* const* in, double eps,
                         int64_t count);

struct Method {
  struct Input {
    int operand;  // Among the operation's. Or -1, for a number or a row's missing vector.
    KrDType wanted;
    Number number;  // As `wanted`.
  };

  struct Spread {
    int64_t count;  // Of the terms of each result.
    double freedom;
    bool takes_root;
  };

  KrDType computed;  // What the loop gives, which is then rounded to the result's dtype.
  int cost = 1;
  std::vector<Input> inputs;

  // For a map.
  MapLoop loop = nullptr;        // Null for a copy.
  std::optional<ChainOp> chain;  // What does the same.
  // Of a batch_norm: its arguments after the first. The loop also takes its three factors.
  std::vector<KrValue> norm_parameters;

  // For a reduction.
  Fold fold = Fold::kSum;
  bool average = false;
  std::optional<FoldOrder> order;         // Unless any will do.
  const FoldLoops* fold_loops = nullptr;  // Stand in for those of `fold`.
  std::optional<Spread> spread;           // Of `var` and `std`. The rest then describes their sums.

  // For rows.
  RowLoop row = nullptr;
  double eps = 0;
};

// One for each stage of a group.
using Methods = std::span<const Method* const>;

class MethodFinder {
 public:
  explicit MethodFinder(bool may_round) : may_round_(may_round) {}

  // Nothing unless the node would reach a kernel of this plugin's that a part can stand in for.
  std::optional<Method> Find(const Operation& operation, const KrGraphNode& node);

 private:
  struct Known {
    bool is_ours = false;
    const PointwiseKernel* kernel = nullptr;
  };

  static Known Classify(const KrOp* op);

  bool may_round_;
  std::unordered_map<const KrOp*, Known> known_;
};

}  // namespace keyrail::cpu
