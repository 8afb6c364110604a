// Cuts a result and an input of one shape into small blocks, for kernels that have to know where
// each element lies: its row-major position, say, or its channel.
#pragma once

#include <functional>

#include "plugins/cpu/common/staging.h"

namespace keyrail::cpu {

inline constexpr int64_t kBlockElements = 1024;

struct Block {
  Matrix out;  // Both have dense rows.
  Matrix in;
  int64_t index;  // Of the first element: the sum of its coordinates times the steps.
  int64_t row_step;
  int64_t col_step;
};

// `in` may be null. Blocks are staged as `dtype`. `cost` is the work for each element.
void ForEachBlock(const KrTensor* out, const KrTensor* in, Sizes steps, KrDType dtype, int cost,
                  const std::function<void(const Block&)>& compute);

}  // namespace keyrail::cpu
