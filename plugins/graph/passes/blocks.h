// The memory behind a graph's tensors, gathered so that a copy of it keeps their aliasing.
#pragma once

#include <vector>

#include "libs/hash_table/hash_table.h"
#include "plugins/graph/ir/graph.h"

namespace keyrail::graph {

// What becomes one storage in the copy. That is usually one storage's bytes, less whole pages at
// either end that nothing reaches. Separate imports of overlapping memory make one block together.
struct Block {
  struct Piece {
    KrStorage* storage;
    int64_t begin;
    int64_t nbytes;
  };

  const KrDevice* device;
  int64_t nbytes = 0;
  std::vector<Piece> pieces;  // They follow each other with no gaps.
};

// Borrows the tensors.
class Blocks {
 public:
  // `source` is the one that holds the tensor, if any. Fails if the tensor has no data.
  void Add(const KrTensor* tensor, const Source* source);
  // Call it once, after the last Add.
  std::vector<Block> Gather();

  int32_t BlockOf(const KrTensor* tensor) const { return UseOf(tensor).block; }
  KrLayout LayoutInBlock(const KrTensor* tensor) const;

 private:
  struct Use {
    KrStorage* storage;
    int64_t begin = INT64_MAX;
    int64_t end = 0;
    int64_t alignment = 1;
    bool keeps_offsets = false;
    bool keeps_overlaps = false;
    int32_t block = kNobody;
    int64_t shift = 0;  // From a byte's place in the storage to its place in the block.

    int64_t AddressOf(int64_t byte) const { return static_cast<int64_t>(storage->address) + byte; }
  };

  const Use& UseOf(const KrTensor* tensor) const { return uses_[index_.at(tensor->storage)]; }
  static void AddGroup(std::span<Use* const> group, std::vector<Block>& blocks);

  std::vector<Use> uses_;
  HashMap<const KrStorage*, size_t> index_;
};

}  // namespace keyrail::graph
