// A layer's epilogue as loops. The head applies the first stage in its registers, and the others
// go over each block of results while that is in the cache.
#pragma once

#include <limits>

#include "plugins/cpu/network/layer.h"

namespace keyrail::cpu::network {

// Immutable, so threads can share it.
struct Tail {
  // Where a stage finds an operand.
  struct Source {
    enum class Kind : uint8_t { kNone, kStage, kTensor, kNumber };

    Kind kind = Kind::kNone;
    int32_t index = 0;  // Of the stage, or the number of the value.
    fusion::GridStrides strides = {};
    float number = 0;
  };

  // One step from a column's sum towards its scale and its shift.
  struct Factor {
    enum class Kind : uint8_t { kAdd, kSubtract, kMultiply, kDivideByRoot };

    Kind kind;
    Source operand;
    float eps = 0;  // Under the root.
  };

  struct Stage {
    enum class Kind : uint8_t { kFinish, kMap, kLayerNorm };

    Kind kind = Kind::kFinish;
    std::vector<Source> inputs;
    MapLoop loop = nullptr;
    double eps = 0;
    // What tiles::Output has.
    std::vector<Factor> factors;
    Source residual;
    float low = -std::numeric_limits<float>::infinity();
    float high = std::numeric_limits<float>::infinity();
    bool clips = false;
  };

  // For a node whose tensors are all float32.
  static bool Applies(GraphView graph, int32_t index);

  Tail(const Layouts& layouts, const Layer& layer);

  fusion::Grid grid;
  std::vector<Stage> stages;
  Source start;  // Of a layer that has no head.
  Source result;
  bool is_flat = true;  // Whether a block of rows may run on from one image into the next.
  bool needs_whole_rows = false;
};

// Rows, counted through all images, and columns.
struct Block {
  Span rows;
  Span cols;
};

// A tail with the tensors of one run.
class BoundTail {
 public:
  // One thread's working memory.
  struct Space {
    Scratch result;
    Scratch stages;
    Scratch operands[4];
  };

  // Declines if folding the factors would change where a NaN or an infinity goes.
  BoundTail(const Tail& tail, KrTensor* const* tensors);

  const Tail& tail() const { return tail_; }
  const tiles::TileLoops& loops() const { return loops_; }

  // Calls `head(const tiles::Output&)` for the block, and takes what it writes to the result.
  template <typename Head>
  void Produce(const Block& block, Space& space, const Head& head) const {
    const Matrix result = Find(tail_.result, block);
    const Matrix staged = StageOutput(result, kFloat, space.result);
    head(OutputOf(0, staged, block, space));
    if (tail_.stages.size() > 1) RunLaterStages(staged, block, space);
    FinishOutput(result, staged);
  }

  // The block of a tensor.
  Matrix Find(const Tail::Source& source, const Block& block) const;

 private:
  void FoldFactors(const Tail::Stage& stage, float* scale, float* shift, float* spare) const;
  const float* VectorOf(const Tail::Source& source, Scratch& scratch) const;
  tiles::Output OutputOf(size_t stage, const Matrix& to, const Block& block, Space& space) const;
  void RunLaterStages(const Matrix& results, const Block& block, Space& space) const;

  const Tail& tail_;
  KrTensor* const* tensors_;
  const tiles::TileLoops& loops_ = tiles::TileLoopsLike(ActiveLoops());
  int64_t stride_;  // Of the factors.
  Scratch scratch_;
  float* factors_;  // For each stage, a row of scales and one of shifts.
};

}  // namespace keyrail::cpu::network
