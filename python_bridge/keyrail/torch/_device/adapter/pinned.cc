// A device's copy takes any host memory, so pinned memory is ordinary. But programs ask whether a
// tensor is pinned, and DistributedDataParallel insists on the answer, so it is kept track of.
#include <ATen/core/CachingHostAllocator.h>
#include <c10/core/CPUAllocator.h>

#include <map>
#include <mutex>

#include "adapter.h"

namespace keyrail::pytorch {
namespace {

struct PinnedBlock {
  c10::DataPtr memory;
  size_t nbytes;
};

class PinningAllocator final : public at::HostAllocator {
 public:
  c10::DataPtr allocate(size_t nbytes) override {
    c10::DataPtr memory = c10::GetCPUAllocator()->allocate(nbytes);
    void* start = memory.get();
    if (start == nullptr) return memory;
    const std::lock_guard lock(mutex_);
    blocks_.emplace(reinterpret_cast<uintptr_t>(start), PinnedBlock{std::move(memory), nbytes});
    return {start, start, Free, c10::kCPU};
  }
  void copy_data(void* to, const void* from, size_t nbytes) const override {
    default_copy_data(to, from, nbytes);
  }

  // It has no cache and keeps no figures, and a copy is done with the memory when it returns.
  bool record_event(void* /*data*/, void* /*context*/, c10::Stream /*stream*/) override {
    return false;
  }
  void empty_cache() override {}
  at::HostStats get_stats() override { return {}; }
  void reset_accumulated_stats() override {}
  void reset_peak_stats() override {}

  bool Holds(uintptr_t address) {
    const std::lock_guard lock(mutex_);
    const auto block = blocks_.lower_bound(address);
    return block != blocks_.end() && address - block->first < block->second.nbytes;
  }

 private:
  static void Free(void* start) {
    auto& self = Immortal<PinningAllocator>();
    const std::lock_guard lock(self.mutex_);
    self.blocks_.erase(reinterpret_cast<uintptr_t>(start));
  }

  std::mutex mutex_;
  std::map<uintptr_t, PinnedBlock, std::greater<>> blocks_;
};

}  // namespace

c10::Allocator* PinnedAllocator() { return &Immortal<PinningAllocator>(); }

void RegisterPinnedAllocator() { at::setHostAllocator(kDeviceType, &Immortal<PinningAllocator>()); }

bool IsPinned(const void* data) {
  return Immortal<PinningAllocator>().Holds(reinterpret_cast<uintptr_t>(data));
}

}  // namespace keyrail::pytorch
