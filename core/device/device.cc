#include "core/device/device.h"

#include <charconv>
#include <memory>

#include "absl/base/no_destructor.h"
#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_join.h"
#include "core/base/sized_struct.h"
#include "core/dispatch/loader.h"
#include "core/dispatch/registration.h"
#include "core/dispatch/registry.h"

namespace keyrail::core {
namespace {

constexpr int32_t kMaxIndex = 1023;

struct DeviceTable {
  std::map<std::string, DeviceKind*, std::less<>> kinds;
  std::vector<DeviceKind*> defined;
};

DeviceTable& Table() {
  static absl::NoDestructor<DeviceTable> table;
  return *table;
}

std::atomic<const KrDevice*> host_device = nullptr;
std::atomic<const KrDevice*> default_device = nullptr;

// A tensor has an attribute is_NAME for every device, and these are taken.
bool IsDeviceName(std::string_view name) {
  return IsLowerCaseName(name) && name != "fake" && name != "leaf" && name != "contiguous";
}

DeviceKind& InternKind(std::string_view name) {
  if (const auto found = Table().kinds.find(name); found != Table().kinds.end()) {
    return *found->second;
  }
  auto kind = std::make_unique<DeviceKind>();
  const auto entry = Table().kinds.emplace(name, kind.get()).first;
  kind->name = entry->first.c_str();
  return *kind.release();
}

void Describe(DeviceImpl& device) {
  const KrDeviceDef& def = device.kind->def;
  device.flags = def.flags;
  device.data = def.data;
  device.dl = {def.dl_type != 0 ? static_cast<DLDeviceType>(def.dl_type) : kDLExtDev, device.index};
  device.label = IsHost(&device) && device.index == 0 ? device.type : device.full_label.c_str();
}

DeviceImpl& InternIn(DeviceKind& kind, int32_t index) {
  if (const auto found = kind.devices.find(index); found != kind.devices.end()) {
    return *found->second;
  }
  auto device = std::make_unique<DeviceImpl>();
  device->type = kind.name;
  device->index = index;
  device->kind = &kind;
  device->full_label = Concat(kind.name, ":", index);
  Describe(*device);
  kind.devices.emplace(index, device.get());
  return *device.release();
}

void Validate(const KrDeviceDef& def) {
  const std::string_view name = def.name != nullptr ? def.name : "";
  if (!IsDeviceName(name)) Fail(KR_ERROR_PLUGIN, "'", name, "' cannot be a device's name");
  if (def.allocate == nullptr || def.free == nullptr || def.copy == nullptr) {
    Fail(KR_ERROR_PLUGIN, "device '", name, "' must supply allocate, free and copy");
  }
  const int stream_functions = (def.stream_create != nullptr) + (def.stream_destroy != nullptr) +
                               (def.stream_wait != nullptr) + (def.event_record != nullptr) +
                               (def.event_done != nullptr) + (def.event_synchronize != nullptr) +
                               (def.event_destroy != nullptr);
  if (stream_functions != 0 && stream_functions != 7) {
    Fail(KR_ERROR_PLUGIN, "device '", name, "' must supply all stream and event functions or none");
  }
  if ((def.event_record_timed == nullptr) != (def.event_elapsed == nullptr)) {
    Fail(KR_ERROR_PLUGIN, "device '", name,
         "' must supply both event_record_timed and event_elapsed, or neither");
  }
  if (stream_functions == 0 && (def.event_elapsed != nullptr || def.dlpack_stream != nullptr ||
                                def.dlpack_stream_wait != nullptr)) {
    Fail(KR_ERROR_PLUGIN, "device '", name, "' has no streams to time or to share");
  }
  if (FindDeviceDef(name) != nullptr) Fail(KR_ERROR_PLUGIN, "device '", name, "' already exists");
  if ((def.flags & KR_DEVICE_HOST) == 0) return;
  if (HostDevice() != nullptr) {
    Fail(KR_ERROR_PLUGIN, "device '", name, "' cannot be the host: '", HostDevice()->type, "' is");
  }
  if (stream_functions != 0) Fail(KR_ERROR_PLUGIN, "the host device cannot have streams");
}

// A lack of memory may pass, so it throws, and the next use tries again.
void StartDriver(DeviceKind& kind) {
  if (KrError* error = kind.def.start(kind.def.data, &kind.count)) {
    kind.count = 0;
    if (error->code == KR_ERROR_MEMORY) Throw(error);
    kind.unavailable = Error(error).what();
  } else if (kind.count <= 0) {
    kind.count = 0;
    kind.unavailable = "its driver found no device";
  }
}

// Returns the number of devices; if that is 0, `kind.unavailable` says why.
int32_t StartKind(DeviceKind& kind) {
  if (kind.def.start != nullptr) Yield();  // Also if another thread is the one to start it.
  const std::lock_guard lock(kind.start_mutex);
  if (kind.started) return kind.count;
  kind.count = 1;
  kind.starting = kind.def.start != nullptr;
  const absl::Cleanup done = [&] { kind.starting = false; };
  if (kind.starting) StartDriver(kind);
  kind.started = true;
  return kind.count;
}

template <typename Visit>
void ForEachDevice(Visit visit) {
  for (DeviceKind* kind : Table().defined) {
    for (const auto& [index, device] : kind->devices) visit(*device);
  }
}

}  // namespace

void DefineDevice(KrPlugin* plugin, const KrDeviceDef* given) {
  Register(plugin, [&]() -> Undo {
    const KrDeviceDef def = CopySized(given, "KrDeviceDef");
    Validate(def);
    DeviceKind& kind = InternKind(def.name);
    const KrDevice* first = &InternIn(kind, 0);
    Table().defined.push_back(&kind);
    kind.slot = static_cast<int>(Table().defined.size()) - 1;
    kind.def = def;
    kind.def.name = kind.name;
    kind.def.dtypes =
        (def.dtypes != 0 ? def.dtypes : kArithmeticDTypes) & DTypesOfVersion(RegisteringVersion());
    for (const auto& [index, device] : kind.devices) Describe(*device);
    if (IsHost(first)) host_device = first;
    InvalidateAllTables();
    return [&kind, first] {
      if (IsHost(first)) host_device = nullptr;
      for (const auto& [index, device] : kind.devices) {
        if (!device->ready.exchange(false)) continue;
        api->error_free(Protect([memory = &device->allocator] { memory->EmptyCache(); }));
      }
      Table().defined.pop_back();
      kind.slot = -1;
      kind.def = {};
      kind.started = false;
      for (const auto& [index, device] : kind.devices) Describe(*device);
      InvalidateAllTables();
    };
  });
}

const KrDevice* InternDevice(std::string_view label) {
  const std::string_view name = label.substr(0, label.find(':'));
  int32_t index = 0;
  bool valid = IsDeviceName(name);
  if (valid && name.size() < label.size()) {
    const char* end = label.data() + label.size();
    const auto parsed = std::from_chars(label.data() + name.size() + 1, end, index);
    valid = parsed.ec == std::errc() && parsed.ptr == end && index >= 0 && index <= kMaxIndex;
  }
  if (!valid) {
    Fail(KR_ERROR_VALUE, "'", label, "' is not a device; write one like 'cpu' or 'cuda:0'");
  }
  const RegistryLock lock;
  return &InternIn(InternKind(name), index);
}

const KrDeviceDef* FindDeviceDef(std::string_view type) {
  const RegistryLock lock;
  const auto found = Table().kinds.find(type);
  return found != Table().kinds.end() && found->second->slot >= 0 ? &found->second->def : nullptr;
}

const std::vector<DeviceKind*>& DefinedDeviceKinds() { return Table().defined; }

const KrDevice* DeviceForDLPack(DLDevice device) {
  const bool host_memory = device.device_type == kDLCPU || device.device_type == kDLCUDAHost ||
                           device.device_type == kDLROCMHost;
  if (host_memory && HostDevice() != nullptr) return HostDevice();
  // A GPU's kernels take the address of managed memory as they take any other.
  const DLDeviceType ordinary = device.device_type == kDLCUDAManaged ? kDLCUDA : device.device_type;
  if (device.device_type == kDLExtDev) {
    Fail(KR_ERROR_BUFFER, "the memory is on another library's extension device (kDLExtDev)");
  }
  const RegistryLock lock;
  for (DeviceKind* kind : Table().defined) {
    const int32_t type = kind->def.dl_type;
    if ((type == device.device_type || type == ordinary) && type != 0 && device.device_id >= 0 &&
        device.device_id <= kMaxIndex) {
      return &InternIn(*kind, device.device_id);
    }
  }
  Fail(KR_ERROR_BUFFER, "no loaded plugin has the DLPack device (",
       static_cast<int>(device.device_type), ", ", device.device_id, ")");
}

std::vector<const KrDevice*> UsableDevices() {
  const std::vector<DeviceKind*> kinds = [] {
    const RegistryLock lock;
    return Table().defined;
  }();
  std::vector<const KrDevice*> devices;
  for (DeviceKind* kind : kinds) {
    int32_t count = 0;
    // One driver that lacks memory should not hide the others.
    api->error_free(Protect([&] { count = StartKind(*kind); }));
    const RegistryLock lock;
    for (int32_t index = 0; index < count; ++index) devices.push_back(&InternIn(*kind, index));
  }
  return devices;
}

void StartDevice(const KrDevice* device) {
  DeviceKind& kind = *Impl(device).kind;
  if (const RegistryLock lock; kind.slot < 0) {
    const auto name = [](std::string* out, const DeviceKind* k) { *out += k->name; };
    Fail(KR_ERROR_DEVICE, "no loaded plugin provides the device '", kind.name,
         "' (loaded: ", absl::StrJoin(Table().defined, ", ", name), ")", LatestRefusal());
  }
  const int32_t count = StartKind(kind);
  if (count == 0) Fail(KR_ERROR_DEVICE, device->label, " cannot be used: ", kind.unavailable);
  if (device->index >= count) {
    Fail(KR_ERROR_DEVICE, "there is no ", device->label, ": ", kind.name, " has ", count,
         count == 1 ? " device" : " devices");
  }
  Impl(device).ready.store(true, std::memory_order_release);
}

const KrDevice* HostDevice() { return host_device.load(std::memory_order_acquire); }

const KrDevice* DefaultDevice() {
  const KrDevice* chosen = default_device.load(std::memory_order_acquire);
  return chosen != nullptr ? chosen : HostDevice();
}

void SetDefaultDevice(const KrDevice* device) { default_device = device; }

void LockDevicesForFork() {
  ForEachDevice([](DeviceImpl& device) {
    device.streams.mutex.lock();
    device.allocator.lock_for_fork().lock();
  });
}

void UnlockDevicesAfterFork(bool in_child) {
  ForEachDevice([](DeviceImpl& device) {
    device.allocator.lock_for_fork().unlock();
    device.streams.mutex.unlock();
  });
  if (!in_child) return;
  for (DeviceKind* kind : Table().defined) {
    std::construct_at(&kind->start_mutex);  // Another thread may have held it.
    if (!kind->starting && !(kind->started && kind->count > 0 && kind->is_async())) continue;
    kind->started = true;
    kind->count = 0;
    kind->unavailable = "its driver was started before a fork, and does not survive one";
    for (const auto& [index, device] : kind->devices) {
      device->ready = false;
      device->streams.lost_in_fork = true;
    }
  }
}

}  // namespace keyrail::core
