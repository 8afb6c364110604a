// What runs one group. It keeps nothing of the compilation.
#pragma once

#include <memory>

#include "plugins/codegen/fusion/stage_terms.h"

namespace keyrail::codegen {

class FusedKernel {
 public:
  virtual ~FusedKernel() = default;

  // Whether KR_PART_IN_PLACE holds for the group that it was planned from.
  virtual bool MayRunInPlace(const fusion::Group& group) const = 0;
  // Writes its text, which is left until it is sure to run.
  virtual void Print() = 0;
  // `tensors` are those of a KrPartCall. Threads may call it at once.
  virtual void Run(const Queue& queue, KrTensor* const* tensors) const = 0;
};

// Each gives null if one kernel cannot run the group. This one takes maps and joins.
std::unique_ptr<FusedKernel> PlanFusedMap(const fusion::Group& group, const NodeMethods& methods);
// This one takes a group with a reduction or a layer.
std::unique_ptr<FusedKernel> PlanFusedRows(const fusion::Group& group, const NodeMethods& methods,
                                           const Dialect& dialect, bool may_round);

}  // namespace keyrail::codegen
