#include "core/tensor/storage.h"

#include <algorithm>
#include <memory>
#include <mutex>
#include <optional>

#include "absl/cleanup/cleanup.h"
#include "core/base/object.h"
#include "core/device/device.h"
#include "core/dispatch/thread_state.h"
#include "core/tensor/claim.h"
#include "core/watch/watchers.h"

namespace keyrail::core {
namespace {

constexpr uint64_t kLongCopyBytes = uint64_t{256} << 10;
constexpr uint64_t kStagingBytes = uint64_t{16} << 20;

void GiveBack(const MemoryOwner& owner, const KrDevice* device, uint64_t nbytes) {
  if (owner.block != nullptr) {
    Impl(device).allocator.Free(owner.block, nbytes);
  } else if (owner.release != nullptr) {
    owner.release(owner.context);
  }
}

// If the device has failed, the memory leaks: that is safer than freeing it under the queues.
bool GiveBackLater(KrObject* self) {
  StorageImpl& storage = Impl(reinterpret_cast<KrStorage*>(self));
  Queue* first = storage.first_queue.load(std::memory_order_relaxed);
  KrError* error = Protect([&] {
    std::vector queues = {Ref<Queue>::Share(first)};
    if (const auto* others = storage.other_queues) {
      queues.insert(queues.end(), others->begin(), others->end());
    }
    AfterQueuedWork(queues, [owner = storage.owner, device = storage.device,
                             nbytes = storage.nbytes] { GiveBack(owner, device, nbytes); });
  });
  if (IsLackOfMemory(error)) return false;
  delete storage.other_queues;
  Release(&first->object);
  return true;
}

[[gnu::noinline]] void GiveBackAfterQueues(StorageImpl& storage) {
  if (storage.other_queues == nullptr && storage.owner.block != nullptr) [[likely]] {
    storage.owner.block->queue =
        Ref<Queue>::Adopt(storage.first_queue.load(std::memory_order_relaxed));
    GiveBack(storage.owner, storage.device, storage.nbytes);
    return;
  }
  storage.chore = {&storage.object, GiveBackLater, nullptr};
  RunOrPostpone(storage.device, storage.chore);
}

void DestroyStorage(KrObject* self) {
  StorageImpl& storage = Impl(reinterpret_cast<KrStorage*>(self));
  if (storage.first_queue.load(std::memory_order_relaxed) != nullptr) [[unlikely]] {
    GiveBackAfterQueues(storage);
  } else {
    GiveBack(storage.owner, storage.device, storage.nbytes);
  }
  ReleaseSize(storage.nbytes);
  std::destroy_at(&storage.attachments);  // Not the whole: weak references still read the head.
}

void VisitStorage(KrObject* self, KrVisitor visitor, void* context) {
  Attachments::Of(self).Visit(visitor, context);
}

[[gnu::noinline]] void AllocateOnStream(StorageImpl& storage) {
  DeviceImpl& device = Impl(storage.device);
  if (device.streams.num_pending != 0) RunFinished(&device, Poll::kOldest);
  Queue* queue = QueueOf(CurrentStream(&device));
  Block* block = storage.owner.block = device.allocator.Allocate(storage.nbytes, queue);
  // A cached block's reference passes to the storage and back, with no counting.
  if (block->queue.get() != queue) block->queue = Ref<Queue>::Share(queue);
  storage.first_queue.store(block->queue.Release(), std::memory_order_relaxed);
}

void CheckRange(const KrStorage& storage, uint64_t offset, uint64_t nbytes) {
  if ((storage.flags & KR_STORAGE_NO_DATA) != 0) {
    Fail(KR_ERROR_DATA_DEPENDENT, "cannot copy the bytes of a storage that has no data");
  }
  const auto size = static_cast<uint64_t>(storage.nbytes);
  if (offset > size || nbytes > size - offset) {
    Fail(KR_ERROR_VALUE, nbytes, " bytes at offset ", offset, " do not fit a storage of ", size);
  }
}

// Keeps a storage's memory in place during a wait, in which signal handlers may run.
class Pin {
 public:
  explicit Pin(KrStorage* storage) : storage_(storage) { PinStorage(storage, 1); }
  Pin(const Pin&) = delete;
  Pin& operator=(const Pin&) = delete;
  ~Pin() { PinStorage(storage_, -1); }

 private:
  KrStorage* storage_;
};

// Each side is on `device` or on the host.
void CopyThrough(const KrDevice* device, KrStorage* to, uint64_t to_offset, KrStorage* from,
                 uint64_t from_offset, uint64_t nbytes) {
  CheckDevice(device);
  const DeviceKind& kind = *Impl(device).kind;
  KrStream* stream = kind.is_async() ? CurrentStream(device) : nullptr;
  const auto locate = [&](KrStorage* storage, uint64_t offset) -> KrLocation {
    if (storage->device != device) return {nullptr, storage->data, offset};
    if (stream != nullptr) RecordUse(storage, QueueOf(stream));
    return {device, storage->data, offset};
  };
  const KrLocation destination = locate(to, to_offset);
  const KrLocation source = locate(from, from_offset);
  const bool waits = stream != nullptr && to->device != device;
  std::optional<Pin> pins[2];
  if (waits) {
    pins[0].emplace(to);
    pins[1].emplace(from);
  }
  if (waits || nbytes >= kLongCopyBytes) Yield();
  WatchCopy(device, stream, to->device, from->device, nbytes, [&] {
    KrError* error =
        kind.def.copy(&destination, &source, nbytes, stream != nullptr ? stream->handle : nullptr);
    waits ? FinishWait(device, error) : Check(error);
  });
}

// From one device to another of its kind. Returns false if the plugin has no such route.
bool CopyDirectly(KrStorage* to, uint64_t to_offset, KrStorage* from, uint64_t from_offset,
                  uint64_t nbytes) {
  const DeviceKind& kind = *Impl(to->device).kind;
  if (Impl(from->device).kind != &kind || kind.def.copy_between == nullptr) return false;
  // Later work on either stream follows the copy, so each side's own stream keeps it alive.
  const auto use = [&](KrStorage* storage) -> void* {
    CheckDevice(storage->device);
    if (!kind.is_async()) return nullptr;
    KrStream* stream = CurrentStream(storage->device);
    RecordUse(storage, QueueOf(stream));
    ShareKeptFailures(storage->device);
    return stream->handle;
  };
  void* to_stream = use(to);
  void* from_stream = use(from);
  const KrLocation destination = {to->device, to->data, to_offset};
  const KrLocation source = {from->device, from->data, from_offset};
  if (nbytes >= kLongCopyBytes) Yield();
  KrError* error = Protect([&] {
    WatchCopy(to->device, StreamToShow(to->device), to->device, from->device, nbytes, [&] {
      Check(kind.def.copy_between(&destination, &source, nbytes, to_stream, from_stream));
    });
  });
  if (error != nullptr && error->code == KR_ERROR_DECLINED) {
    api->error_free(error);
    return false;
  }
  Check(error);
  return true;
}

void CopyByWayOfHost(KrStorage* to, uint64_t to_offset, KrStorage* from, uint64_t from_offset,
                     uint64_t nbytes) {
  const Storage staging =
      NewStorage(HostDevice(), static_cast<KrSize>(std::min(nbytes, kStagingBytes)));
  for (uint64_t done = 0; done < nbytes; done += kStagingBytes) {
    const uint64_t chunk = std::min(nbytes - done, kStagingBytes);
    CopyThrough(from->device, staging.get(), 0, from, from_offset + done, chunk);
    CopyThrough(to->device, to, to_offset + done, staging.get(), 0, chunk);
  }
}

// For work that is queued outside a kernel, as a compiled graph's is.
void NoteUseByCurrentStream(KrStorage* storage) {
  CheckDevice(storage->device);
  if (Impl(storage->device).kind->is_async()) {
    RecordUse(storage, QueueOf(CurrentStream(storage->device)));
  }
}

// Devices are promised that the two sides of a copy are apart.
void CheckApart(const KrStorage& to, uint64_t to_offset, const KrStorage& from,
                uint64_t from_offset, uint64_t nbytes) {
  if (&to != &from && (to.device != from.device || to.address == 0 || from.address == 0)) return;
  const uint64_t a = to.address + to_offset;
  const uint64_t b = from.address + from_offset;
  if (std::max(a, b) - std::min(a, b) < nbytes) {
    Fail(KR_ERROR_VALUE, "cannot copy ", nbytes, " bytes from offset ", from_offset, " to offset ",
         to_offset, ": the ranges overlap");
  }
}

}  // namespace

const KrObjectType kStorageType = {sizeof(KrObjectType), "storage", DestroyStorage, VisitStorage};

Storage NewStorage(const KrDevice* device, KrSize nbytes, uint32_t flags) {
  if (device == nullptr) Fail(KR_ERROR_DEVICE, "no device is loaded");
  if (Known(Size(nbytes) < 0)) Fail(KR_ERROR_VALUE, "a storage cannot have ", nbytes, " bytes");
  Storage storage = NewDatalessStorage(device, nbytes);
  if ((flags & KR_STORAGE_NO_DATA) == 0) AllocateStorage(storage.get());
  return storage;
}

Storage NewTwinStorage(const KrStorage& original) {
  Storage twin = NewDatalessStorage(original.device, original.nbytes);
  twin->address = original.address;
  return twin;
}

void AllocateStorage(KrStorage* storage) {
  DeviceImpl& device = Impl(storage->device);
  CheckDevice(&device);
  StorageImpl& impl = Impl(storage);
  if (storage->nbytes > 0) {
    if (device.kind->is_async()) {
      AllocateOnStream(impl);
    } else {
      impl.owner.block = device.allocator.Allocate(storage->nbytes, nullptr);
    }
    storage->data = impl.owner.block->handle;
    storage->address = HasAddresses(&device) ? reinterpret_cast<uintptr_t>(storage->data) : 0;
  } else if (kr_size_is_symbolic(storage->nbytes)) [[unlikely]] {
    Fail(KR_ERROR_DATA_DEPENDENT, "cannot allocate a symbolic size: ", Size(storage->nbytes));
  }
  storage->flags &= ~KR_STORAGE_NO_DATA;
}

void AllocateSharedStorage(KrStorage* storage) {
  if ((storage->flags & KR_STORAGE_NO_DATA) == 0) return;
  AllocateStorage(storage);
  storage->flags |= kStorageMoved;
}

void GrowStorage(KrStorage* storage, KrSize nbytes) {
  if (Guard(Size(nbytes) <= storage->nbytes)) return;
  // Another thread may grow it, or take it from its tensor, while the claim waits.
  const Storage kept = Storage::Share(storage);
  const Claim claim(kr_storage(storage));
  if (Known(Size(nbytes) <= storage->nbytes)) return;
  StorageImpl& impl = Impl(storage);
  if ((storage->flags & KR_STORAGE_IMPORTED) != 0 || std::atomic_ref(storage->pins) > 0) {
    Fail(KR_ERROR_BUFFER, "cannot grow a storage from ", Size(storage->nbytes), " to ",
         Size(nbytes), " bytes while another library shares its memory");
  }
  const Storage larger = NewStorage(storage->device, nbytes, storage->flags & KR_STORAGE_NO_DATA);
  if ((storage->flags & KR_STORAGE_NO_DATA) == 0) {
    CopyBytes(larger.get(), 0, storage, 0, storage->nbytes);
  }
  StorageImpl& other = Impl(larger.get());
  std::swap(impl.data, other.data);
  std::swap(impl.nbytes, other.nbytes);
  std::swap(impl.address, other.address);
  std::swap(impl.owner, other.owner);
  impl.first_queue = other.first_queue.exchange(impl.first_queue);
  std::swap(impl.other_queues, other.other_queues);
  storage->flags |= kStorageMoved;
}

void RecordAnotherUse(StorageImpl& storage, Queue* queue) {
  if (storage.owner.block == nullptr && storage.owner.release == nullptr) return;
  Ref<Queue> replaced;  // Dies after the lock is dropped.
  const std::lock_guard lock(storage.queues_lock);
  if (storage.first_queue == nullptr) storage.first_queue = Ref<Queue>::Share(queue).Release();
  if (storage.first_queue == queue) return;
  if (storage.other_queues == nullptr) storage.other_queues = new std::vector<Ref<Queue>>();
  std::vector<Ref<Queue>>& others = *storage.other_queues;
  if (std::ranges::find(others, queue, &Ref<Queue>::get) != others.end()) return;
  // Weights may outlive any number of streams, so a finished queue gives up its place.
  const auto spent =
      std::ranges::find_if(others, [](const Ref<Queue>& other) { return other->finished.load(); });
  replaced = std::exchange(spent != others.end() ? *spent : others.emplace_back(),
                           Ref<Queue>::Share(queue));
}

void CopyBytes(KrStorage* to, uint64_t to_offset, KrStorage* from, uint64_t from_offset,
               uint64_t nbytes) {
  CheckRange(*to, to_offset, nbytes);
  CheckRange(*from, from_offset, nbytes);
  CheckApart(*to, to_offset, *from, from_offset, nbytes);
  if (nbytes == 0) return to == from ? NoteUseByCurrentStream(to) : void();
  // A signal handler that runs during a wait may take either storage from its tensor.
  const Storage kept[] = {Storage::Share(to), Storage::Share(from)};
  // Afterwards, so that a copy which another thread packs meanwhile does not pass for the result.
  const absl::Cleanup count = [&] { ++std::atomic_ref(to->uncounted_writes); };
  if (to->device == from->device || IsHost(from->device) || IsHost(to->device)) {
    const KrDevice* device = IsHost(to->device) ? from->device : to->device;
    CopyThrough(device, to, to_offset, from, from_offset, nbytes);
    if (to->device != from->device) {
      (IsHost(to->device) ? Impl(device).bytes_to_host : Impl(device).bytes_to_device) += nbytes;
    }
    return;
  }
  if (!CopyDirectly(to, to_offset, from, from_offset, nbytes)) {
    CopyByWayOfHost(to, to_offset, from, from_offset, nbytes);
  }
  Impl(from->device).bytes_between_devices += nbytes;
  Impl(to->device).bytes_between_devices += nbytes;
}

}  // namespace keyrail::core
