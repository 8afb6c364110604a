// The table of devices, and their streams and events, as PyTorch asks for them.
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <c10/core/AutogradState.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <future>
#include <mutex>

#include "adapter.h"

namespace keyrail::pytorch {
namespace {

constexpr size_t kMostDevices = 127;  // An index has eight bits.
// PyTorch never says that it is done with a stream, so new ones are reused in turn, as CUDA's are.
constexpr size_t kPooledStreams = 32;

struct DeviceEntry {
  const KrDevice* device = nullptr;
  std::atomic<bool> has_streams = false;
  std::vector<Ref<KrStream>> streams;  // By PyTorch's id. The first is the default stream.
  std::vector<c10::StreamId> pool;
  size_t streams_given = 0;
};

struct DeviceTable {
  std::mutex mutex;
  std::array<DeviceEntry, kMostDevices> entries;
  std::atomic<c10::DeviceIndex> count = 0;
  std::atomic<c10::DeviceIndex> first = 0;  // Current on each thread that has chosen none.
};

thread_local c10::DeviceIndex chosen_index = -1;

c10::DeviceIndex Resolve(c10::DeviceIndex index) {
  const auto& table = Immortal<DeviceTable>();
  if (index < 0) return chosen_index >= 0 ? chosen_index : table.first.load();
  TORCH_CHECK(index < table.count, "there is no device keyrail:", int{index},
              "; keyrail.torch.device(name) gives those that there are");
  return index;
}

DeviceEntry& EntryAt(c10::DeviceIndex index) {
  return Immortal<DeviceTable>().entries[Resolve(index)];
}

Ref<KrStream> CurrentStream(const KrDevice* device) {
  Ref<KrStream> stream;
  Check(api->stream_current(device, stream.Out()));
  return stream;
}

// A stream costs a context on a GPU, so a device has none until the program uses that device.
DeviceEntry& EntryWithStreams(c10::DeviceIndex index) {
  DeviceEntry& entry = EntryAt(index);
  if (entry.has_streams) return entry;
  // This thread may have made another stream current.
  Ref<KrStream> default_stream =
      ForPyTorch([&] { return std::async(std::launch::async, CurrentStream, entry.device).get(); });
  const std::lock_guard lock(Immortal<DeviceTable>().mutex);
  if (entry.streams.empty()) entry.streams.push_back(std::move(default_stream));
  entry.has_streams = true;
  return entry;
}

// Needs the table's lock.
c10::StreamId IdOf(DeviceEntry& entry, const Ref<KrStream>& stream) {
  auto found = std::ranges::find(entry.streams, stream.get(), &Ref<KrStream>::get);
  if (found == entry.streams.end()) found = entry.streams.insert(found, stream);
  return found - entry.streams.begin();
}

c10::Stream TorchStream(const DeviceEntry& entry, c10::StreamId id) {
  return c10::Stream(c10::Stream::UNSAFE, TorchDevice(entry.device), id);
}

KrStream* KeyrailStream(const c10::Stream& stream) {
  const DeviceEntry& entry = EntryWithStreams(stream.device_index());
  const std::lock_guard lock(Immortal<DeviceTable>().mutex);
  TORCH_CHECK(stream.id() >= 0 && stream.id() < std::ssize(entry.streams), "no such ", stream);
  return entry.streams[stream.id()].get();
}

Ref<KrEvent> EndOf(const c10::Stream& stream) {
  Ref<KrEvent> event;
  Check(api->event_record(KeyrailStream(stream), event.Out()));
  return event;
}

void CheckForPyTorch(KrError* error) {
  ForPyTorch([&] { Check(error); });
}

class Guard final : public c10::impl::DeviceGuardImplInterface {
 public:
  c10::DeviceType type() const override { return kDeviceType; }
  c10::DeviceIndex deviceCount() const noexcept override { return DeviceCount(); }
  c10::Device getDevice() const override { return {kDeviceType, Resolve(-1)}; }
  void setDevice(c10::Device device) const override { chosen_index = Resolve(device.index()); }
  void uncheckedSetDevice(c10::Device device) const noexcept override {
    chosen_index = device.index();
  }
  c10::Device exchangeDevice(c10::Device device) const override {
    const c10::Device before = getDevice();
    setDevice(device);
    return before;
  }
  void synchronizeDevice(c10::DeviceIndex index) const override {
    CheckForPyTorch(api->device_synchronize(DeviceAt(index)));
  }

  c10::Stream getDefaultStream(c10::Device device) const override {
    return TorchStream(EntryAt(device.index()), 0);
  }
  c10::Stream getStream(c10::Device device) const override {
    KeepBackwardOnThisThread();  // PyTorch asks for streams before it hands out each step of one.
    DeviceEntry& entry = EntryWithStreams(device.index());
    const Ref<KrStream> stream = ForPyTorch([&] { return CurrentStream(entry.device); });
    const std::lock_guard lock(Immortal<DeviceTable>().mutex);
    return TorchStream(entry, IdOf(entry, stream));
  }
  c10::Stream exchangeStream(c10::Stream stream) const override {
    const c10::Stream before = getStream(stream.device());
    CheckForPyTorch(api->stream_set_current(KeyrailStream(stream)));
    return before;
  }
  c10::Stream getNewStream(c10::Device device, int /*priority*/) const override {
    DeviceEntry& entry = EntryWithStreams(device.index());
    return ForPyTorch([&] {
      const std::lock_guard lock(Immortal<DeviceTable>().mutex);
      if (entry.pool.size() < kPooledStreams) {
        Ref<KrStream> stream;
        Check(api->stream_new(entry.device, stream.Out()));
        entry.pool.push_back(IdOf(entry, stream));
      }
      return TorchStream(entry, entry.pool[entry.streams_given++ % kPooledStreams]);
    });
  }
  c10::Stream getStreamFromGlobalPool(c10::Device device, bool /*is_urgent*/) const override {
    return getNewStream(device, 0);
  }
  bool queryStream(const c10::Stream& stream) const override {
    return ForPyTorch([&] { return api->event_done(EndOf(stream).get()) != 0; });
  }
  void synchronizeStream(const c10::Stream& stream) const override {
    ForPyTorch([&] { Check(api->event_synchronize(EndOf(stream).get())); });
  }

  // An event is a KrEvent, or null until it is recorded.
  void record(void** event, const c10::Stream& stream, c10::DeviceIndex index,
              c10::EventFlag flag) const override {
    const bool is_timed = flag == c10::EventFlag::BACKEND_DEFAULT;
    KrEvent* recorded = nullptr;
    CheckForPyTorch(
        (is_timed ? api->event_record_timed : api->event_record)(KeyrailStream(stream), &recorded));
    destroyEvent(std::exchange(*event, recorded), index);
  }
  void destroyEvent(void* event, c10::DeviceIndex /*index*/) const noexcept override {
    api->release(static_cast<KrObject*>(event));
  }
  void block(void* event, const c10::Stream& stream) const override {
    if (event == nullptr) return;
    CheckForPyTorch(api->stream_wait(KeyrailStream(stream), static_cast<KrEvent*>(event)));
  }
  bool queryEvent(void* event) const override {
    return event == nullptr || api->event_done(static_cast<KrEvent*>(event)) != 0;
  }
  void synchronizeEvent(void* event) const override {
    if (event != nullptr) CheckForPyTorch(api->event_synchronize(static_cast<KrEvent*>(event)));
  }
  double elapsedTime(void* start, void* end, c10::DeviceIndex /*index*/) const override {
    double seconds = 0;
    CheckForPyTorch(
        api->event_elapsed(static_cast<KrEvent*>(start), static_cast<KrEvent*>(end), &seconds));
    return 1000 * seconds;
  }
};

class Hooks final : public at::PrivateUse1HooksInterface {
 public:
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  // A backward pass asks each such device for its stream, so one that a fork has lost is none.
  bool hasPrimaryContext(c10::DeviceIndex index) const override {
    const DeviceEntry& entry = EntryAt(index);
    if (!entry.has_streams) return false;
    Ref<KrStream> stream;
    KrError* error = api->stream_current(entry.device, stream.Out());
    api->error_free(error);
    return static_cast<bool>(stream);
  }
  c10::DeviceIndex deviceCount() const override { return DeviceCount(); }
  c10::DeviceIndex getCurrentDevice() const override { return Resolve(-1); }
  void setCurrentDevice(c10::DeviceIndex index) const override { chosen_index = Resolve(index); }
  c10::DeviceIndex exchangeDevice(c10::DeviceIndex index) const override {
    return Guard().exchangeDevice({kDeviceType, index}).index();
  }
  c10::DeviceIndex maybeExchangeDevice(c10::DeviceIndex index) const override {
    return exchangeDevice(index);
  }
  const at::Generator& getDefaultGenerator(c10::DeviceIndex index) const override {
    return DefaultGenerator(Resolve(index));
  }
  at::Generator getNewGenerator(c10::DeviceIndex index) const override {
    return NewGenerator(Resolve(index));
  }
  c10::Allocator* getPinnedMemoryAllocator() const override { return PinnedAllocator(); }
  bool isPinnedPtr(const void* data) const override { return IsPinned(data); }
  void resizePrivateUse1Bytes(const c10::Storage& storage, size_t nbytes) const override {
    ResizeStorage(storage, nbytes);
  }
};

}  // namespace

void AddDevice(const KrDevice* device) {
  auto& table = Immortal<DeviceTable>();
  const std::lock_guard lock(table.mutex);
  if (table.count == kMostDevices) Fail(KR_ERROR_DEVICE, "PyTorch has room for 127 devices");
  table.entries[table.count].device = device;
  ++table.count;
}

c10::DeviceIndex DeviceCount() { return Immortal<DeviceTable>().count; }

const KrDevice* DeviceAt(c10::DeviceIndex index) { return EntryAt(index).device; }

c10::Device TorchDevice(const KrDevice* device) {
  const auto& table = Immortal<DeviceTable>();
  for (c10::DeviceIndex index = 0; index < table.count; ++index) {
    if (table.entries[index].device == device) return {kDeviceType, index};
  }
  Fail(KR_ERROR_DEVICE, "PyTorch has not been told of ", device->label);
}

void SetFirstDevice(c10::DeviceIndex index) { Immortal<DeviceTable>().first = Resolve(index); }

void KeepBackwardOnThisThread() {
  c10::AutogradState::get_tls_state().set_multithreading_enabled(false);
}

void RegisterDevices() {
  if (at::isPrivateUse1HooksRegistered()) {
    Fail(KR_ERROR_DEVICE, "another library has taken PyTorch's PrivateUse1 slot");
  }
  at::RegisterPrivateUse1HooksInterface(&Immortal<Hooks>());
  c10::impl::registerDeviceGuard(kDeviceType, &Immortal<Guard>());
  c10::SetAllocator(kDeviceType, Allocator());
  RegisterPinnedAllocator();
}

}  // namespace keyrail::pytorch
