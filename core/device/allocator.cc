#include "core/device/allocator.h"

#include <malloc.h>

#include <algorithm>
#include <bit>
#include <memory>
#include <mutex>
#include <thread>

#include "absl/cleanup/cleanup.h"
#include "core/device/device.h"
#include "core/device/stream.h"

namespace keyrail::core {
namespace {

constexpr uint64_t kGranule = 64;
constexpr int kClassesPerDoubling = 16;
constexpr int kClassesSearched = 4;
constexpr int kMaxRetries = 16;
constexpr uint64_t kCacheSlack = uint64_t{32} << 20;
// Blocks are not split, so a model's many sizes need more than its peak. Giving a block back to an
// accelerator means waiting for it, which a loop must not do at every step.
constexpr uint64_t kPeaksHeldOnDevice = 4;
// Host memory is shared with the rest of the program, which cannot make us give it back.
constexpr uint64_t kHostCacheLimit = uint64_t{512} << 20;

int SizeClassOf(uint64_t nbytes) {
  const uint64_t granules = (nbytes - 1) / kGranule;
  const int shift = std::max(static_cast<int>(std::bit_width(granules)) - 5, 0);
  return shift * kClassesPerDoubling + static_cast<int>(granules >> shift);
}

uint64_t SizeOfClass(int size_class) {
  const int shift = std::max(size_class / kClassesPerDoubling - 1, 0);
  return (static_cast<uint64_t>(size_class - shift * kClassesPerDoubling + 1) << shift) * kGranule;
}

}  // namespace

Block* Allocator::Allocate(uint64_t nbytes, const Queue* queue) {
  const int size_class = SizeClassOf(nbytes);
  {
    const std::lock_guard lock(lock_);
    if (Block* block = TakeCached(size_class, queue)) {
      CountAllocation(nbytes);
      return block;
    }
  }
  return AllocateFromDevice(nbytes, size_class);
}

void Allocator::Free(Block* block, uint64_t nbytes) {
  bool over_limit = false;
  {
    const std::lock_guard lock(lock_);
    stats_.allocated_bytes -= nbytes;
    Cache(block);
    over_limit = cached_bytes_ > kHostCacheLimit;
  }
  if (over_limit && IsHost(device_)) [[unlikely]] {
    ShrinkCacheTo(kHostCacheLimit);
  }
}

void Allocator::EmptyCache() {
  ShrinkCacheTo(0);
#ifdef __GLIBC__
  // Otherwise blocks that were freed in the middle of malloc's heap stay resident.
  if (IsHost(device_)) malloc_trim(0);
#endif
}

KrMemoryStats Allocator::Stats() {
  const std::lock_guard lock(lock_);
  return stats_;
}

void Allocator::ResetPeak() {
  const std::lock_guard lock(lock_);
  stats_.peak_bytes = stats_.allocated_bytes;
}

inline Block* Allocator::TakeCached(int size_class, const Queue* queue) {
  for (int i = size_class; i < size_class + kClassesSearched; ++i) {
    for (Block* block = classes_[i].newest; block != nullptr; block = block->in_class.older) {
      if (!block->queue || block->queue.get() == queue || block->queue->finished) {
        Uncache(block);
        return block;
      }
    }
  }
  return nullptr;
}

[[gnu::noinline]] Block* Allocator::AllocateFromDevice(uint64_t nbytes, int size_class) {
  auto block = std::make_unique<Block>();
  block->size = SizeOfClass(size_class);
  block->size_class = size_class;
  uint64_t room = 0;
  {
    const std::lock_guard lock(lock_);
    const uint64_t in_use = stats_.reserved_bytes - cached_bytes_ + block->size;
    const uint64_t peaks = IsHost(device_) ? 1 : kPeaksHeldOnDevice;
    room = peaks * std::max(most_in_use_, in_use) - in_use + kCacheSlack;
  }
  ShrinkCacheTo(room);

  if (KrError* error = AskDevice(*block)) {
    const Error cause(error);
    Fail(cause.code(), "cannot allocate ", nbytes, " bytes on ", device_->label, ", where ",
         Stats().allocated_bytes, " are in use: ", cause.what());
  }

  const std::lock_guard lock(lock_);
  stats_.reserved_bytes += block->size;
  ++stats_.device_allocations;
  CountAllocation(nbytes);
  return block.release();
}

// Gives back all that it can if the device is full. One retry is enough, unless other threads are
// freeing blocks meanwhile.
KrError* Allocator::AskDevice(Block& block) {
  const KrDeviceDef& def = Impl(device_).kind->def;
  for (int retries = 0;; ++retries) {
    KrError* error = def.allocate(device_, block.size, &block.handle);
    if (error == nullptr || error->code != KR_ERROR_MEMORY || retries == kMaxRetries ||
        (retries > 0 && !HoldsSpareMemory())) {
      return error;
    }
    api->error_free(error);
    if (retries > 0) std::this_thread::yield();
    DrainDevice(device_);
    EmptyCache();
  }
}

bool Allocator::HoldsSpareMemory() {
  const std::lock_guard lock(lock_);
  return cached_bytes_ > 0 || leaving_ > 0 || Impl(device_).streams.num_pending > 0;
}

void Allocator::ShrinkCacheTo(uint64_t limit) {
  while (true) {
    std::unique_ptr<Block> block;
    {
      const std::lock_guard lock(lock_);
      if (cached_bytes_ <= limit) return;
      block.reset(cache_.oldest);
      Uncache(block.get());
      stats_.reserved_bytes -= block->size;
      ++leaving_;
    }
    const absl::Cleanup left = [&] { --leaving_; };
    if (KrError* error =
            block->queue ? Protect([&] { DrainQueue(*block->queue.get()); }) : nullptr) {
      const std::lock_guard lock(lock_);
      stats_.reserved_bytes += block->size;
      Cache(block.release());
      Throw(error);
    }
    Impl(device_).kind->def.free(device_, block->handle, block->size);
  }
}

inline void Allocator::Cache(Block* block) {
  cached_bytes_ += block->size;
  classes_[block->size_class].Push(block);
  cache_.Push(block);
}

inline void Allocator::Uncache(Block* block) {
  classes_[block->size_class].Remove(block);
  cache_.Remove(block);
  cached_bytes_ -= block->size;
}

inline void Allocator::CountAllocation(uint64_t nbytes) {
  ++stats_.allocations;
  stats_.allocated_bytes += nbytes;
  stats_.peak_bytes = std::max(stats_.peak_bytes, stats_.allocated_bytes);
  most_in_use_ = std::max(most_in_use_, stats_.reserved_bytes - cached_bytes_);
}

}  // namespace keyrail::core
