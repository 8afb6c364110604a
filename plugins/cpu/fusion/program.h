// Stages of one shape as a single pass over memory. Each tile goes through all of the loops while
// it is in the cache, and what no later node needs lives only in a few tile-sized registers.
#pragma once

#include <span>
#include <vector>

#include "plugins/cpu/common/tiling.h"
#include "plugins/cpu/fusion/stage.h"

namespace keyrail::cpu {

// Counting inputs, results, and the three factors of each batch_norm.
inline constexpr int kMostFusedTensors = 24;

// Immutable, so threads can share it.
struct Program {
  // Where an instruction finds or puts one tile.
  struct Place {
    enum class Kind : uint8_t { kTensor, kRegister, kNumber };

    Kind kind;
    KrDType dtype;
    int32_t index;
  };

  struct Instruction {
    MapLoop loop;  // Null to copy `in[0]`, with any strides and dtypes.
    bool by_row;   // Otherwise the whole tile is one run.
    int num_inputs;
    uint32_t repeated;
    Place out;
    Place in[4];
  };

  struct Norm {
    std::vector<KrValue> parameters;
    KrDType dtype;
    int64_t channels;
    int first_tensor;  // Of the three that are its factors.
  };

  // `stages` are in order, and give at least one value that is used after the last of them.
  Program(GraphView graph, std::span<const Stage> stages);

  // `values` is KrPartCall.tensors.
  void Run(KrTensor* const* values) const;

  const Loops* loops = &ActiveLoops();
  std::vector<int32_t> tensors;  // The number of each one's value, or kNoValue for a factor.
  std::vector<Norm> norms;
  std::vector<Number> numbers;
  std::vector<Instruction> instructions;
  std::vector<int32_t> prefetched;  // Tensors whose next tile is likely to follow this one.
  int num_registers = 0;
  int64_t register_bytes = 0;
  int64_t cost = 0;  // For one element.
  std::optional<Plane<kMostFusedTensors>> plane;
  std::vector<Axis<kMostFusedTensors>> outer;
};

}  // namespace keyrail::cpu
