#include "plugins/mtia/memory.h"

#include <pthread.h>
#include <sys/mman.h>

#include <cstdlib>
#include <memory>
#include <mutex>
#include <vector>

#include "keyrail/sdk/error.h"

namespace keyrail::mtia {
namespace {

// A handle is, from the top: a tag, a serial number that exposes stale handles, a slot, and five
// zeros that align it to 32 bytes. With the tag it is not canonical on x86-64, and on AArch64 it
// lies in the kernel's half.
constexpr uint64_t kTag = uint64_t{0x4D8} << 52;
constexpr int kSlotShift = 5;
constexpr uint64_t kSlots = 1 << 24;
constexpr int kSerialShift = 29;
constexpr uint64_t kSerials = 1 << 23;
constexpr uint64_t kSlotsPerPage = 1 << 12;

constexpr uint64_t kHugePage = 2 << 20;

// Pages of slots never move or go, so workers read them with no lock.
constinit std::atomic<Block*> pages[kSlots / kSlotsPerPage];

struct Slots {
  std::mutex mutex;
  std::vector<uint32_t> vacant;
  uint64_t made = 0;
  uint64_t serial = 0;
};

// Never destroyed, since other threads may allocate during exit.
Slots& TheSlots() {
  static Slots* const slots = [] {
    // A forked child cannot use the device, but it still frees what it inherited.
    const auto unlock = [] { TheSlots().mutex.unlock(); };
    auto made = std::make_unique<Slots>();
    if (pthread_atfork([] { TheSlots().mutex.lock(); }, unlock, unlock) != 0)
      throw std::bad_alloc();
    return made.release();
  }();
  return *slots;
}

uint64_t SlotOf(uint64_t handle) { return (handle >> kSlotShift) % kSlots; }

// Null if the slot has never existed.
Block* BlockAt(uint64_t slot) {
  Block* page = pages[slot / kSlotsPerPage].load(std::memory_order_acquire);
  return page != nullptr ? page + slot % kSlotsPerPage : nullptr;
}

void AddPage(Slots& slots) {
  if (slots.made == kSlots) Fail(KR_ERROR_MEMORY, "all ", kSlots, " handles are in use");
  slots.vacant.reserve(slots.made + kSlotsPerPage);  // So that freeing cannot fail.
  pages[slots.made / kSlotsPerPage] = new Block[kSlotsPerPage]();
  slots.made += kSlotsPerPage;
  for (uint64_t i = 1; i <= kSlotsPerPage; ++i) slots.vacant.push_back(slots.made - i);
}

std::byte* AllocateOnHost(uint64_t nbytes) {
  void* bytes = nullptr;
  if (posix_memalign(&bytes, nbytes >= kHugePage ? kHugePage : 64, nbytes) != 0) {
    Fail(KR_ERROR_MEMORY, "the host has no room to simulate ", nbytes, " more bytes");
  }
  if (nbytes >= kHugePage) madvise(bytes, nbytes, MADV_HUGEPAGE);  // Only advice, so it may fail.
  return static_cast<std::byte*>(bytes);
}

}  // namespace

Block& FindBlock(Address address, int64_t nbytes) {
  Block* block = BlockAt(SlotOf(address.handle));
  if (block == nullptr || address.handle == 0 ||
      block->handle.load(std::memory_order_acquire) != address.handle) {
    Fail(KR_ERROR_DEVICE, "memory fault: the handle ", address.handle, " names no live block");
  }
  const auto offset = static_cast<uint64_t>(address.offset);
  if (offset > block->size || static_cast<uint64_t>(nbytes) > block->size - offset) {
    Fail(KR_ERROR_DEVICE, "memory fault: ", nbytes, " bytes at offset ", address.offset,
         " do not fit a block of ", block->size);
  }
  return *block;
}

uint64_t Memory::Allocate(uint64_t nbytes) {
  Slots& slots = TheSlots();
  const std::lock_guard lock(slots.mutex);
  const uint64_t capacity = capacity_;
  const uint64_t room = capacity > used_ ? capacity - used_ : 0;
  if (nbytes > room) {
    Fail(KR_ERROR_MEMORY, "only ", room, " bytes of its capacity of ", capacity, " are free");
  }
  if (slots.vacant.empty()) AddPage(slots);
  const uint64_t slot = slots.vacant.back();
  Block& block = *BlockAt(slot);
  block.bytes = AllocateOnHost(nbytes);
  block.size = nbytes;
  block.cached_bytes = 0;
  slots.vacant.pop_back();
  used_ += nbytes;
  return block.handle = kTag | (++slots.serial % kSerials) << kSerialShift | slot << kSlotShift;
}

void Memory::Free(uint64_t handle) {
  Slots& slots = TheSlots();
  const std::lock_guard lock(slots.mutex);
  Block& block = FindBlock({handle, 0}, 0);
  block.handle = 0;
  std::free(block.bytes);
  used_ -= block.size;
  slots.vacant.push_back(SlotOf(handle));
}

}  // namespace keyrail::mtia
