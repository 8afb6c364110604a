// The table of devices.
#pragma once

#include <atomic>
#include <map>
#include <mutex>
#include <string>
#include <string_view>
#include <vector>

#include "core/device/allocator.h"
#include "core/device/stream.h"
#include "keyrail/sdk/tensor.h"

namespace keyrail::core {

struct DeviceImpl;

// All the devices of one name.
struct DeviceKind {
  const char* name = nullptr;
  int slot = -1;  // Its place in dispatch tables; -1 until a plugin defines it.
  KrDeviceDef def = {};
  std::map<int32_t, DeviceImpl*> devices;

  std::mutex start_mutex;
  bool starting = false;
  bool started = false;
  int32_t count = 0;
  std::string unavailable;                         // Why its driver cannot be used, if it cannot.
  std::atomic<KrError*> shared_failure = nullptr;  // See `ShareKeptFailures`.

  bool is_async() const { return def.stream_create != nullptr; }
};

struct DeviceImpl : KrDevice {
  DeviceKind* kind = nullptr;
  std::string full_label;
  std::atomic<bool> ready = false;
  Allocator allocator{this};
  StreamSet streams;
  std::map<std::string_view, int64_t> fallback_counts;  // Under the registry's lock.
  std::atomic<uint64_t> bytes_to_device = 0;
  std::atomic<uint64_t> bytes_to_host = 0;
  std::atomic<uint64_t> bytes_between_devices = 0;
};

inline DeviceImpl& Impl(const KrDevice* device) {
  return *static_cast<DeviceImpl*>(const_cast<KrDevice*>(device));
}

// Whether its handles are addresses, which can be compared and offset. Those of OpenCL, Vulkan and
// Metal are not, although DLPack knows these devices.
inline bool HasAddresses(const KrDevice* device) {
  const DLDeviceType type = device->dl.device_type;
  return IsHost(device) || type == kDLCUDA || type == kDLCUDAManaged || type == kDLROCM ||
         type == kDLOneAPI;
}

void DefineDevice(KrPlugin* plugin, const KrDeviceDef* def);
const KrDevice* InternDevice(std::string_view label);
const KrDeviceDef* FindDeviceDef(std::string_view type);
// Those that are defined, by slot. Needs the registry's lock.
const std::vector<DeviceKind*>& DefinedDeviceKinds();
// The device that foreign memory with this DLPack device is on.
const KrDevice* DeviceForDLPack(DLDevice device);
std::vector<const KrDevice*> UsableDevices();

void StartDevice(const KrDevice* device);
inline void CheckDevice(const KrDevice* device) {
  if (!Impl(device).ready.load(std::memory_order_acquire)) [[unlikely]] {
    StartDevice(device);
  }
}

const KrDevice* HostDevice();
const KrDevice* DefaultDevice();
void SetDefaultDevice(const KrDevice* device);

// Both need the registry's lock.
void LockDevicesForFork();
void UnlockDevicesAfterFork(bool in_child);

}  // namespace keyrail::core
