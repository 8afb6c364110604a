#include "core/storage.h"

#include <algorithm>
#include <mutex>

#include "core/device.h"
#include "core/object.h"
#include "core/thread_state.h"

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

// If the streams cannot be asked, the memory leaks: that is safer than freeing it under them.
[[gnu::noinline]] void GiveBackAfterStreams(StorageImpl& storage) {
  std::vector<Stream>& streams = *storage.streams;
  if (streams.size() == 1 && storage.owner.block != nullptr) {
    storage.owner.block->stream = std::move(streams.front());
    GiveBack(storage.owner, storage.device, storage.nbytes);
    return;
  }
  api->error_free(Protect([&] {
    AfterQueuedWork(streams, [owner = storage.owner, device = storage.device,
                              nbytes = storage.nbytes] { GiveBack(owner, device, nbytes); });
  }));
}

void DestroyStorage(KrObject* self) {
  StorageImpl& storage = Impl(reinterpret_cast<KrStorage*>(self));
  if (storage.streams != nullptr && !storage.streams->empty()) [[unlikely]] {
    GiveBackAfterStreams(storage);
  } else {
    GiveBack(storage.owner, storage.device, storage.nbytes);
  }
  ReleaseSize(storage.nbytes);
  // Member by member, since weak references still read the head.
  std::destroy_at(&storage.streams);
  std::destroy_at(&storage.attachments);
}

void VisitStorage(KrObject* self, KrVisitor visitor, void* context) {
  Attachments::Of(self).Visit(visitor, context);
}

[[gnu::noinline]] void AllocateOnStream(StorageImpl& storage) {
  RunFinished(storage.device);
  Stream stream = CurrentStream(storage.device);
  RecordUse(&storage, stream.get());
  storage.owner.block = Impl(storage.device).allocator.Allocate(storage.nbytes, stream.get());
  storage.owner.block->stream = nullptr;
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

// Each side is on `device` or on the host.
void CopyThrough(const KrDevice* device, KrStorage* to, uint64_t to_offset, KrStorage* from,
                 uint64_t from_offset, uint64_t nbytes) {
  CheckDevice(device);
  const DeviceKind& kind = *Impl(device).kind;
  const Stream stream = kind.is_async() ? CurrentStream(device) : nullptr;
  const auto locate = [&](KrStorage* storage, uint64_t offset) -> KrLocation {
    if (storage->device != device) return {nullptr, storage->data, offset};
    if (stream) RecordUse(storage, stream.get());
    return {device, storage->data, offset};
  };
  const KrLocation destination = locate(to, to_offset);
  const KrLocation source = locate(from, from_offset);
  const bool waits = stream && to->device != device;
  if (waits || nbytes >= kLongCopyBytes) Yield();
  KrError* error = kind.def.copy(&destination, &source, nbytes, stream ? stream->handle : nullptr);
  waits ? FinishWait(device, error) : Check(error);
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
  StorageImpl& impl = Impl(storage);
  if ((storage->flags & KR_STORAGE_IMPORTED) != 0 || impl.pins > 0) {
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
  std::swap(impl.streams, other.streams);
  storage->flags |= kStorageMoved;
}

void RecordUse(KrStorage* storage, KrStream* stream) {
  StorageImpl& impl = Impl(storage);
  const std::lock_guard lock(impl.streams_lock);
  if (impl.streams == nullptr) impl.streams = std::make_unique<std::vector<Stream>>();
  if (std::ranges::find(*impl.streams, stream, &Stream::get) == impl.streams->end()) {
    impl.streams->push_back(Stream::Share(stream));
  }
}

void CopyBytes(KrStorage* to, uint64_t to_offset, KrStorage* from, uint64_t from_offset,
               uint64_t nbytes) {
  CheckRange(*to, to_offset, nbytes);
  CheckRange(*from, from_offset, nbytes);
  CheckApart(*to, to_offset, *from, from_offset, nbytes);
  if (nbytes == 0) return;
  if (to->device == from->device || IsHost(from->device) || IsHost(to->device)) {
    const KrDevice* device = IsHost(to->device) ? from->device : to->device;
    CopyThrough(device, to, to_offset, from, from_offset, nbytes);
    return;
  }
  const Storage staging =
      NewStorage(HostDevice(), static_cast<KrSize>(std::min(nbytes, kStagingBytes)));
  for (uint64_t done = 0; done < nbytes; done += kStagingBytes) {
    const uint64_t chunk = std::min(nbytes - done, kStagingBytes);
    CopyThrough(from->device, staging.get(), 0, from, from_offset + done, chunk);
    CopyThrough(to->device, to, to_offset + done, staging.get(), 0, chunk);
  }
}

}  // namespace keyrail::core
