// The attribute `cost`, from which estimates learn how much work a call is. An operator needs one
// only if its tags and its decomposition do not tell; docs/reference/estimate.md has the defaults.
#pragma once

#include <cmath>
#include <optional>
#include <variant>

#include "keyrail/sdk/plugin.h"

namespace keyrail::ops {

struct Cost {
  double flops = 0;
  double matrix_flops = 0;      // Those of matrix products, which devices run at another rate.
  std::optional<double> bytes;  // Unless it reads every operand once and writes every result once.
};

using CostFunction = Cost (*)(const KrValue* args, const KrValue* results);
// Nothing, or so many FLOPs for each element of the call's largest tensor, or a function.
using StatedCost = std::variant<std::monostate, double, CostFunction>;

void DefineCostService(const Registrar& registrar);
void SetCost(const Registrar& registrar, const char* op, StatedCost cost);

// The size of one of a tensor's axes. A negative axis counts from the end.
inline double SizeAlong(const KrValue& x, int64_t axis) {
  const Sizes shape = ShapeOf(x.as.tensor);
  if (shape.size() == 0) return 1;
  return static_cast<double>(
      shape[static_cast<int>(axis < 0 ? axis + shape.size() : axis)].Specialize());
}

// Of a tensor or a list of tensors; 0 for anything else.
double ElementsIn(const KrValue& value);
double BytesIn(const KrValue& value);

inline double Log2(double count) { return std::log2(std::max(count, 1.0)); }

// A product in which each element of `result` is a sum of `terms` products.
inline Cost ProductCost(const KrValue& result, double terms) {
  const double per_term = KindOf(DTypeOf(result.as.tensor)) == Kind::kComplex ? 8 : 2;
  return {.matrix_flops = per_term * terms * ElementsIn(result)};
}

// Of its first argument, the operator reads only what it returns.
inline Cost PickingCost(const KrValue* args, const KrValue* results) {
  return {.bytes = 2 * BytesIn(results[0]) + BytesIn(args[1])};
}

}  // namespace keyrail::ops
