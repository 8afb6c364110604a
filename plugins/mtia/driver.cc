#include "plugins/mtia/driver.h"

#include <chrono>

#include "plugins/mtia/settings.h"

namespace keyrail::mtia {
namespace {

using Clock = std::chrono::steady_clock;

// Never destroyed: at exit, streams may still be running.
constinit Device* devices[kMaxDevices] = {};

struct Event {
  Stream stream;
  uint64_t position;
  std::shared_ptr<Clock::time_point> time;  // Null unless it is timed.
};

const Stream& StreamOf(void* handle) { return *static_cast<Stream*>(handle); }
const Event& EventOf(void* handle) { return *static_cast<Event*>(handle); }

struct NoteTime {
  std::shared_ptr<Clock::time_point> time;

  void Run(Chip& /*chip*/) const { *time = Clock::now(); }
};

struct Upload {
  Address to;
  const void* from;  // Null if the bytes follow the command.
  int64_t nbytes;

  void Run(Chip& chip) const {
    std::memcpy(chip.Write(to, nbytes), from != nullptr ? from : ArrayAfter<char>(this), nbytes);
    chip.CountHostLink(nbytes);
  }
};

struct Download {
  std::shared_ptr<std::atomic<void*>> to;  // The chip takes it, or else a caller that gives up.
  Address from;
  int64_t nbytes;

  void Run(Chip& chip) const {
    void* destination = to->exchange(nullptr);
    if (destination == nullptr) return;
    std::memcpy(destination, chip.Read(from, nbytes), nbytes);
    chip.CountHostLink(nbytes);
  }
};

struct CopyOnDevice {
  Address to;
  Address from;
  int64_t nbytes;

  void Run(Chip& chip) const {
    const std::byte* source = chip.Read(from, nbytes);
    std::memcpy(chip.Write(to, nbytes), source, nbytes);
  }
};

// Runs on the destination's chip, and leaves the source's SRAM as it is.
struct CopyFromPeer {
  Address to;
  Address from;
  int64_t nbytes;

  void Run(Chip& chip) const {
    const std::byte* source = FindBlock(from, nbytes).bytes + from.offset;
    std::memcpy(chip.Write(to, nbytes), source, nbytes);
    chip.CountPeerLink(nbytes);
  }
};

struct AwaitReader {
  Stream reader;
  uint64_t position;

  void Run(Chip& /*chip*/) const { reader->WaitUntil(position); }
};

Address OnDevice(const KrLocation& place) {
  return {reinterpret_cast<uintptr_t>(place.handle), static_cast<int64_t>(place.offset)};
}

void Synchronize(Queue& queue, uint64_t position) {
  queue.WaitOrBeInterrupted(position);
  queue.failures().Report(position);
}

void CopyToHost(void* destination, Address from, int64_t nbytes, Queue& queue) {
  const auto to = std::make_shared<std::atomic<void*>>(destination);
  const uint64_t position = queue.Push("copy", Download{to, from, nbytes});
  try {
    Synchronize(queue, position);
  } catch (const std::exception&) {
    if (to->exchange(nullptr) == nullptr) queue.WaitUntil(position);
    throw;
  }
}

void Copy(const KrLocation& to, const KrLocation& from, int64_t nbytes, Queue& queue) {
  const auto on_host = [](const KrLocation& place) {
    return static_cast<std::byte*>(place.handle) + place.offset;
  };
  if (nbytes == 0) return;
  if (to.device == nullptr) {
    CopyToHost(on_host(to), OnDevice(from), nbytes, queue);
  } else if (from.device != nullptr) {
    queue.Push("copy", CopyOnDevice{OnDevice(to), OnDevice(from), nbytes});
  } else if (static_cast<uint64_t>(nbytes) <= Queue::kMaxArrayBytes) {
    queue.Push("copy", Upload{OnDevice(to), nullptr, nbytes},
               std::span<const std::byte>(on_host(from), nbytes));
  } else {
    // The program did not ask for this wait, so failures are left for the next.
    api->yield();
    queue.WaitUntil(queue.Push("copy", Upload{OnDevice(to), on_host(from), nbytes}));
  }
}

// Failures follow the data: the reader takes on the source's, and the source none of the reader's.
void CopyBetween(const CopyFromPeer& copy, const Stream& reader, const Stream& source) {
  reader->PushWait(source, source->end());
  source->Push("wait", AwaitReader{reader, reader->Push("copy", copy)});
}

void DefineMemory(KrDeviceDef& def) {
  def.allocate = [](const KrDevice* device, uint64_t nbytes, void** handle) {
    return Protect([&] {
      // NOLINTNEXTLINE(performance-no-int-to-ptr): a handle is not meant to point anywhere.
      *handle = reinterpret_cast<void*>(DeviceOf(device).memory.Allocate(nbytes));
    });
  };
  def.free = [](const KrDevice* device, void* handle, uint64_t /*nbytes*/) {
    api->error_free(
        Protect([&] { DeviceOf(device).memory.Free(reinterpret_cast<uintptr_t>(handle)); }));
  };
  def.copy = [](const KrLocation* to, const KrLocation* from, uint64_t nbytes, void* stream) {
    return Protect([&] { Copy(*to, *from, static_cast<int64_t>(nbytes), *StreamOf(stream)); });
  };
  def.copy_between = [](const KrLocation* to, const KrLocation* from, uint64_t nbytes,
                        void* to_stream, void* from_stream) {
    return Protect([&] {
      CopyBetween({OnDevice(*to), OnDevice(*from), static_cast<int64_t>(nbytes)},
                  StreamOf(to_stream), StreamOf(from_stream));
    });
  };
}

void DefineStreams(KrDeviceDef& def) {
  def.stream_create = [](const KrDevice* device, void** stream) {
    return Protect([&] {
      auto made = std::make_unique<Stream>();
      *made = Queue::Open(device->label, DeviceOf(device).cost);
      *stream = made.release();
    });
  };
  def.stream_destroy = [](const KrDevice* /*device*/, void* stream) {
    StreamOf(stream)->Close();
    delete static_cast<Stream*>(stream);
  };
  def.stream_wait = [](const KrDevice* /*device*/, void* stream, void* event) {
    return Protect(
        [&] { StreamOf(stream)->PushWait(EventOf(event).stream, EventOf(event).position); });
  };
}

void DefineEvents(KrDeviceDef& def) {
  def.event_record = [](const KrDevice* /*device*/, void* stream, void** event) {
    return Protect([&] { *event = new Event{StreamOf(stream), StreamOf(stream)->end(), nullptr}; });
  };
  def.event_record_timed = [](const KrDevice* /*device*/, void* stream, void** event) {
    return Protect([&] {
      const auto time = std::make_shared<Clock::time_point>();
      *event = new Event{StreamOf(stream), StreamOf(stream)->Push("event", NoteTime{time}), time};
    });
  };
  def.event_elapsed = [](const KrDevice* /*device*/, void* start, void* end, double* seconds) {
    *seconds = std::chrono::duration<double>(*EventOf(end).time - *EventOf(start).time).count();
    return static_cast<KrError*>(nullptr);
  };
  def.event_done = [](const KrDevice* /*device*/, void* event) -> int32_t {
    return EventOf(event).stream->HasPassed(EventOf(event).position) ? 1 : 0;
  };
  def.event_synchronize = [](const KrDevice* /*device*/, void* event) {
    return Protect([&] { Synchronize(*EventOf(event).stream, EventOf(event).position); });
  };
  def.event_destroy = [](const KrDevice* /*device*/, void* event) {
    delete static_cast<Event*>(event);
  };
}

}  // namespace

Device& DeviceOf(const KrDevice* device) { return *devices[device->index]; }

KrDeviceDef DriverDefinition() {
  KrDeviceDef def{};
  def.name = kDevice;
  def.start = [](void* /*data*/, int32_t* count) {
    return Protect([&] {
      *count = DeviceCountSetting();
      const uint64_t capacity = CapacitySetting();
      for (int i = 0; i < *count; ++i) {
        if (devices[i] == nullptr) devices[i] = new Device(capacity);
      }
    });
  };
  DefineMemory(def);
  DefineStreams(def);
  DefineEvents(def);
  return def;
}

}  // namespace keyrail::mtia
