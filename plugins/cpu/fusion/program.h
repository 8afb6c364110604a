// A group as a single pass over memory. Each tile goes through all of the instructions while it is
// in the cache, and what no later node needs lives only in a few tile-sized registers.
#pragma once

#include <span>
#include <vector>

#include "libs/loops/pair_sums.h"
#include "plugins/cpu/fusion/tiles.h"

namespace keyrail::cpu {

// Immutable once it is assembled, so threads can share it.
struct Program {
  // Memory that holds one tile of something.
  struct Buffer {
    enum class Kind : uint8_t { kTensor, kFactors, kRegister, kNumber };

    Kind kind;
    int64_t index = 0;             // A value's number, bytes into the factors or the registers.
    std::vector<int64_t> strides;  // Of a tensor or the factors: in bytes, by axis.
    int64_t bytes = 0;             // Of a register.
    Number number = {};
  };

  struct Operand {
    int buffer;
    KrDType dtype;
    int64_t offset;
  };

  // It runs `scale` times for each position that the tile has along `axis`.
  struct Loop {
    int axis;
    int64_t scale;
    std::vector<int64_t> strides;  // In bytes, by operand.
  };

  // The only positions along an axis that a copy takes.
  struct Clip {
    int axis = kNoAxis;
    int64_t begin = 0;
    int64_t end = 0;
    int64_t strides[2] = {};
  };

  struct Instruction {
    enum class Kind : uint8_t {
      kCopy,  // With any strides and dtypes.
      kMap,
      kChain,
      kRow,
      kFold,      // Its loops are those of the results.
      kCollapse,  // Joins the leaves of a fold.
    };

    Kind kind;
    std::vector<Operand> operands;  // The result is first, except in a chain.
    std::vector<Loop> loops;        // Columns, rows, and any more from the innermost.

    Clip clip;
    // If this is not empty, the result is kept from tile to tile until one of these axes moves.
    AxisSet renewed_by = 0;
    MapLoop map = nullptr;
    uint32_t repeated = 0;
    ChainLoop chain = nullptr;
    std::vector<ChainStep> steps;
    RowLoop row = nullptr;
    double eps = 0;
    uint32_t given = 0;  // Which inputs a row has.
    int fold = 0;
  };

  struct Folding {
    const FoldLoops* loops;
    FoldOrder order;
    bool locates;
    bool is_one_leaf;  // Which then goes straight to the result.
    int64_t width;     // The results in a tile.
    // If there is one, it stands in for the fold's own loop, and takes two inputs.
    PairSumLoop pairs = nullptr;
    int64_t term_strides[2] = {};  // By input.
  };

  // A tensor whose next tile follows this one in memory. Each instruction asks for a share of it.
  struct Prefetch {
    int buffer;
    int64_t tile_bytes;
    int64_t share_bytes;
  };

  struct Norm {
    std::vector<KrValue> parameters;
    KrDType dtype;
    int64_t channels;
    int64_t offset;  // Of its three rows among the factors.
  };

  // `values` is KrPartCall.tensors.
  void Run(KrTensor* const* values) const;

  // The axis of a loop that runs `scale` times.
  int unit_axis() const { return static_cast<int>(tiles.sizes.size()); }

  const Loops* loops = &ActiveLoops();
  Tiles tiles;
  std::vector<Buffer> buffers;
  std::vector<Instruction> body;
  std::vector<Instruction> ending;  // It follows each run of `tiles.per_result` tiles.
  std::vector<Folding> foldings;
  std::vector<Norm> norms;
  std::vector<Prefetch> prefetched;
  int64_t factor_bytes = 0;
  int64_t register_bytes = 0;
  int64_t most_operands = 0;
  int64_t work = 0;  // For one tile.
};

// Whether the group has good tiles, and few enough tensors.
bool IsWorthAProgram(const fusion::Group& group, Methods methods);

// The program that is likely to be quickest, for a group that is worth one.
Program PlanProgram(const fusion::Group& group, Methods methods);

}  // namespace keyrail::cpu
