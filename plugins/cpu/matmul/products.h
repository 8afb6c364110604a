#pragma once

#include "keyrail/sdk/tensor.h"

namespace keyrail::cpu {

// out = x1 @ x2 + bias. The bias may be null. The operands need not be aligned.
void MultiplyInto(const KrTensor* out, const KrTensor* x1, const KrTensor* x2,
                  const KrTensor* bias);

}  // namespace keyrail::cpu
