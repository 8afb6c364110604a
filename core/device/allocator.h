// The caching allocator. Each device has one.
#pragma once

#include <atomic>
#include <cstdint>

#include "core/base/spin_lock.h"
#include "core/device/stream.h"
#include "keyrail/sdk/object.h"

namespace keyrail::core {

struct Block;

struct BlockLinks {
  Block* newer = nullptr;
  Block* older = nullptr;
};

struct Block {
  void* handle;
  uint64_t size;
  int size_class;
  // While it is cached: the one queue that may still have work on it. Until that queue has
  // finished, no other may reuse it.
  Ref<Queue> queue;
  BlockLinks in_class;
  BlockLinks in_cache;
};

// An intrusive list of blocks by age.
template <BlockLinks Block::* kLinks>
struct BlockList {
  Block* newest = nullptr;
  Block* oldest = nullptr;

  void Push(Block* block) {
    block->*kLinks = {nullptr, newest};
    (newest != nullptr ? (newest->*kLinks).newer : oldest) = block;
    newest = block;
  }
  void Remove(Block* block) {
    const auto [newer, older] = block->*kLinks;
    (newer != nullptr ? (newer->*kLinks).older : newest) = older;
    (older != nullptr ? (older->*kLinks).newer : oldest) = newer;
  }
};

// Rounds sizes up to classes at most 1/16 apart, and caches freed blocks whole. Before it asks the
// device for more it gives back the oldest, so that it holds little more than the peak in use.
class Allocator {
 public:
  explicit Allocator(const KrDevice* device) : device_(device) {}

  // `nbytes` is positive. `queue` is null on a synchronous device.
  Block* Allocate(uint64_t nbytes, const Queue* queue);
  void Free(Block* block, uint64_t nbytes);
  void EmptyCache();
  KrMemoryStats Stats();
  void ResetPeak();

  SpinLock& lock_for_fork() { return lock_; }

 private:
  static constexpr int kNumClasses = 1024;

  Block* TakeCached(int size_class, const Queue* queue);
  Block* AllocateFromDevice(uint64_t nbytes, int size_class);
  KrError* AskDevice(Block& block);
  bool HoldsSpareMemory();
  void ShrinkCacheTo(uint64_t limit);
  void Cache(Block* block);
  void Uncache(Block* block);
  void CountAllocation(uint64_t nbytes);

  const KrDevice* const device_;
  SpinLock lock_;
  KrMemoryStats stats_ = {};
  uint64_t cached_bytes_ = 0;
  uint64_t most_in_use_ = 0;      // In whole blocks, and not reset with the peak.
  std::atomic<int> leaving_ = 0;  // Blocks that are out of the cache and not yet freed.
  BlockList<&Block::in_cache> cache_;
  BlockList<&Block::in_class> classes_[kNumClasses];
};

}  // namespace keyrail::core
