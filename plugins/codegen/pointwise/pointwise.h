// The operators of the pointwise table, and `strided_copy`.
#pragma once

#include "libs/pointwise/operators.h"
#include "plugins/codegen/runtime/launch.h"
#include "plugins/codegen/runtime/operators.h"

namespace keyrail::codegen {

// The arithmetic that a call of a pointwise operator comes down to: the kernel language's
// `Evaluate`, of operands that are decoded as `type`.
struct Formula {
  pointwise::Map map;
  Type type;
  bool is_of_truths = false;  // Whether operands count only as zero or not.
  int arity = 0;
  int arguments[3] = {};  // Which of the call's arguments each operand is.
  // The dtype to which each operand is rounded first, if it is a number.
  KrDType number_dtypes[3] = {};
};

// `call` needs only what the rule wrote. `dtypes` has each tensor argument's, and none for others.
Formula FormulaOf(const pointwise::Row& row, const KrCall& call, const KrValue* args,
                  const KrDType* dtypes);

// Converts if the dtypes differ. `source` is a number, or a tensor that broadcasts to `to`.
void Copy(const Queue& queue, const KrTensor* to, const KrValue& source);

void AddPointwise(const Operators& operators);

}  // namespace keyrail::codegen
