// Several cheap operators in one loop. A block of vectors stays in the processor's registers while
// a list of steps works on it, so most values are never stored. Each step rounds as its MapLoop
// does.
#pragma once

#include <cstddef>
#include <cstdint>

#include "libs/loops/loops.h"

namespace keyrail::loops {

// What a step makes of the block `x` and its operand `y`. The loop's handlers are in this order.
enum class ChainOp : uint8_t {
  kLoad,  // y
  kAdd,
  kSubtract,      // x - y
  kSubtractFrom,  // y - x
  kMultiply,
  kDivide,      // x / y
  kDivideInto,  // y / x
  kMaximum,
  kMinimum,
  kStore,  // Writes x to y.
  kFetch,  // Asks the cache for y, which need not exist.
  // These take the operand of the next step too, and skip that step: a matrix z, or an element c
  // for each row. The product is rounded.
  kAddProduct,      // x + y * z
  kAddScaled,       // x + y * c
  kSubtractScaled,  // x - y * c
  kScaleAndAdd,     // x * c + y
  // The rest have no operand.
  kSquare,
  kSqrt,
  kNegate,
  kAbs,
  kRelu,
  kEnd,
};

enum class ChainOperand : uint8_t {
  kRuns,      // A matrix with dense rows.
  kRepeated,  // One element for each row.
  kSaved,     // One of the loop's own kSavedBlocks.
};
inline constexpr int kSavedBlocks = 4;

constexpr uint8_t ChainCode(ChainOp op, ChainOperand operand = ChainOperand::kRuns) {
  return static_cast<uint8_t>(static_cast<int>(op) * 3 + static_cast<int>(operand));
}

struct ChainStep {
  ChainOp op() const { return static_cast<ChainOp>(code / 3); }
  ChainOperand operand() const { return static_cast<ChainOperand>(code % 3); }

  uint8_t code;
  int32_t index = 0;       // Among the matrices, or the saved blocks.
  int64_t row_stride = 0;  // In bytes.
};

// Runs `steps`, up to kEnd, for each element of a rectangle. A store may go to the very elements of
// an operand that no later step reads.
using ChainLoop = void (*)(const ChainStep* steps, std::byte* const* matrices, int64_t rows,
                           int64_t cols);

// For the instruction set of `loops`, and float32 or float64.
ChainLoop FindChainLoop(const Loops& loops, KrDType dtype);

}  // namespace keyrail::loops
