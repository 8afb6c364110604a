// Storages: blocks of device memory, imported memory, or just a size.
#pragma once

#include <atomic>
#include <vector>

#include "core/base/object.h"
#include "core/device/allocator.h"
#include "core/device/stream.h"
#include "core/dispatch/thread_state.h"
#include "core/tensor/attachments.h"
#include "keyrail/sdk/size.h"

namespace keyrail::core {

extern const KrObjectType kStorageType;

// A private flag: `data` changed after tensors copied it into their DLTensor.
inline constexpr uint32_t kStorageMoved = 1U << 31;

// Who gets the memory back.
struct MemoryOwner {
  Block* block = nullptr;
  void (*release)(void*) = nullptr;  // For imported memory.
  void* context = nullptr;
};

struct StorageImpl : KrStorage {
  StorageImpl(const KrDevice* where, KrSize size)
      : KrStorage{ObjectHead(&kStorageType), nullptr, where, size, 0, 0, 0, KR_STORAGE_NO_DATA, 0} {
  }

  MemoryOwner owner;
  // Every queue that has used the memory, each owned. Most memory only ever meets one.
  SpinLock queues_lock;
  std::atomic<Queue*> first_queue = nullptr;
  std::vector<Ref<Queue>>* other_queues = nullptr;
  Attachments attachments;
  Chore chore;  // Not set before it dies.
};

inline StorageImpl& Impl(KrStorage* storage) { return *static_cast<StorageImpl*>(storage); }

inline void RetainSize(KrSize size) {
  if (kr_size_is_symbolic(size)) kr_retain(kr_size_symbol(size)->owner);
}
inline void ReleaseSize(KrSize size) {
  if (kr_size_is_symbolic(size)) api->release(kr_size_symbol(size)->owner);
}

inline Storage NewDatalessStorage(const KrDevice* device, KrSize nbytes) {
  void* memory = ThisThread().storages.Take(sizeof(StorageImpl));
  RetainSize(nbytes);
  return Storage::Adopt(new (memory) StorageImpl(device, nbytes));
}
Storage NewStorage(const KrDevice* device, KrSize nbytes, uint32_t flags = 0);
Storage NewTwinStorage(const KrStorage& original);

// Gives memory to a storage that has none. Its tensors' DLTensors are the caller's to update.
void AllocateStorage(KrStorage* storage);
void AllocateSharedStorage(KrStorage* storage);
void GrowStorage(KrStorage* storage, KrSize nbytes);
inline void PinStorage(KrStorage* storage, int32_t change) {
  if (change < 0) ++std::atomic_ref(storage->uncounted_writes);
  std::atomic_ref(storage->pins) += change;
}

void RecordAnotherUse(StorageImpl& storage, Queue* queue);
// Keeps the memory from being reused or released until the queue has passed what it is given next.
inline void RecordUse(KrStorage* storage, Queue* queue) {
  if (Impl(storage).first_queue.load(std::memory_order_relaxed) != queue) [[unlikely]] {
    RecordAnotherUse(Impl(storage), queue);
  }
}

void CopyBytes(KrStorage* to, uint64_t to_offset, KrStorage* from, uint64_t from_offset,
               uint64_t nbytes);

}  // namespace keyrail::core
