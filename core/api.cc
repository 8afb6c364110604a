// The function table: where the core's C++ meets the C ABI.

#include <pthread.h>

#include <atomic>

#include <algorithm>
#include <cstring>

#include "core/base/error.h"
#include "core/base/object.h"
#include "core/base/value.h"
#include "core/device/device.h"
#include "core/dispatch/dispatch.h"
#include "core/dispatch/loader.h"
#include "core/dispatch/modes.h"
#include "core/dispatch/reclaim.h"
#include "core/dispatch/registry.h"
#include "core/execute/fallback.h"
#include "core/execute/rules.h"
#include "core/tensor/dlpack.h"
#include "core/tensor/overlap.h"
#include "core/tensor/tensor.h"
#include "core/watch/watchers.h"

namespace keyrail::core {
namespace {

// A fallible entry of the table from a function, or a lambda, that throws.
template <auto kBody>
struct Fallible {
  template <typename... Args>
  static KrError* Run(Args... args) {
    return Protect([&] { kBody(args...); });
  }
  template <typename... Args>
  using Entry = KrError* (*)(Args...);
  template <typename... Args>
  constexpr operator Entry<Args...>() const {
    return Run<Args...>;
  }
};

template <auto kBody>
constexpr Fallible<kBody> kTry;

template <typename T, typename Convert>
KrValue ToList(const std::vector<T>& items, Convert convert) {
  return Value::List(items.size(), [&](size_t i) { return Value::Copy(convert(items[i])); })
      .Release();
}

void Report(KrRegistration registration, KrRegistration* undo) {
  if (undo != nullptr) *undo = registration;
}

uint64_t Change(uint64_t& keys, uint64_t add, uint64_t remove) {
  return std::exchange(keys, (keys | add) & ~remove);
}

void AddObjects(KrApi& t) {
  t.error_new = NewError;
  t.error_free = FreeError;
  t.object_type_new = kTry<[](auto def, auto out) { *out = NewObjectType(def); }>;
  t.object_new = kTry<[](auto type, auto bytes, auto out) { *out = NewObject(type, bytes); }>;
  t.release = Release;
  t.weak_retain = WeakRetain;
  t.weak_release = WeakRelease;
  t.weak_lock = WeakLock;
  t.value_copy = kTry<[](auto value, auto out) { *out = CopyValue(*value); }>;
  t.value_release = DropValue;
  t.list_new = kTry<[](auto count, KrValue* out, auto items) {
    *out = NewList(count);
    *items = const_cast<KrValue*>(out->as.items);
  }>;
}

void AddTensors(KrApi& t) {
  t.storage_new = kTry<[](auto device, auto nbytes, auto flags, auto out) {
    *out = NewStorage(device, nbytes, flags).Release();
  }>;
  t.storage_twin =
      kTry<[](auto original, auto out) { *out = NewTwinStorage(*original).Release(); }>;
  t.storage_allocate = kTry<AllocateSharedStorage>;
  t.storage_grow = kTry<GrowStorage>;
  t.storage_pin = PinStorage;
  t.storage_copy = kTry<CopyBytes>;
  t.tensor_new = kTry<[](auto device, auto layout, auto flags, auto out) {
    *out = MakeTensor(device, *layout, flags).Release();
  }>;
  t.tensor_view = kTry<[](auto storage, auto layout, auto flags, auto out) {
    *out = MakeView(storage, *layout, flags).Release();
  }>;
  t.tensor_set_view = kTry<[](auto tensor, auto storage, auto layout, auto flags) {
    SetView(tensor, storage, *layout, flags);
  }>;
  t.tensor_overlap = Overlap;
  t.attachment_set =
      kTry<[](auto target, auto owner, auto value) { Attachments::Of(target).Set(owner, *value); }>;
  t.attachment_get =
      kTry<[](auto target, auto owner, auto out) { *out = Attachments::Of(target).Get(owner); }>;

  t.dlpack_import = kTry<[](auto source, auto flags, auto release, auto context, auto out) {
    *out = ImportDLTensor(*source, flags, release, context).Release();
  }>;
  t.dlpack_recognize = kTry<[](auto managed, auto versioned, auto out) {
    *out = RecognizeExport(managed, versioned != 0).Release();
  }>;
  t.dlpack_export =
      kTry<[](auto tensor, auto flags, auto out) { *out = ExportVersioned(tensor, flags); }>;
  t.dlpack_export_legacy = kTry<[](auto tensor, auto out) { *out = ExportLegacy(tensor); }>;
}

void AddRegistry(KrApi& t) {
  t.plugin_begin = kTry<BeginPlugin>;
  t.op_define = kTry<[](auto plugin, auto def, auto undo) { Report(DefineOp(plugin, def), undo); }>;
  t.kernel_register =
      kTry<[](auto plugin, auto def, auto undo) { Report(RegisterKernel(plugin, def), undo); }>;
  t.attribute_set = kTry<[](auto plugin, auto op, auto name, auto value, auto undo) {
    Report(SetAttribute(plugin, op, name, *value), undo);
  }>;
  t.key_define = kTry<DefineKey>;
  t.device_define = kTry<DefineDevice>;
  t.unregister = Unregister;

  t.op_get = kTry<[](auto name, auto out) { *out = InternOp(name); }>;
  t.op_find = [](const char* name) { return FindOp(name); };
  t.op_list = kTry<[](auto out) { *out = ToList(DefinedOps(), kr_op); }>;
  t.op_kernels = kTry<[](auto op, auto out) { *out = DescribeKernels(op).Release(); }>;
  t.attribute_get =
      kTry<[](auto op, auto name, auto out) { *out = GetAttribute(op, name).Release(); }>;
  t.key_get = kTry<[](auto name, auto out) { *out = InternKey(name); }>;
  t.key_list = kTry<[](auto out) {
    *out = ToList(CurrentKeyOrder().keys, [](const KrKey* key) { return StringValue(key->name); });
  }>;

  t.plugin_load = kTry<[](auto path, auto out) {
    const KrPluginInfo& info = TryPlugin(path);
    if (out != nullptr) *out = &info;
    if (info.error != nullptr) Fail(KR_ERROR_PLUGIN, "refused ", info.path, ": ", info.error);
  }>;
  t.plugin_load_default = kTry<TryDefaultPlugins>;
  t.plugin_at = PluginAt;
  t.registry_version = RegistryVersion;
  t.dispatch_tables_built = DispatchTablesBuilt;
}

constinit std::atomic<KrInterruptHook> interrupt_hook = nullptr;

void AddCalls(KrApi& t) {
  t.call = Call;
  t.call_yielding = CallYielding;
  t.yield = Yield;
  t.interrupt_check = []() -> KrError* {
    const KrInterruptHook hook = interrupt_hook.load(std::memory_order_acquire);
    return hook != nullptr ? hook() : nullptr;
  };
  t.interrupt_set_hook = [](KrInterruptHook hook) { return interrupt_hook.exchange(hook); };
  t.infer = Infer;
  t.decompose = Decompose;
  t.unknown_size =
      kTry<[](auto call, auto min, auto max, auto out) { *out = UnknownSize(*call, min, max); }>;
  t.result_allocate = kTry<AllocateResultAs>;

  t.mode_push = kTry<PushMode>;
  t.mode_pop = kTry<PopMode>;
  t.mode_top = TopMode;
  t.keys_active = [] {
    const Switches& switches = ThisThreadsSwitches();
    return (switches.pushed | switches.included) & ~switches.excluded;
  };
  t.keys_include = [](uint64_t add, uint64_t remove) {
    return Change(ThisThreadsSwitches().included, add, remove);
  };
  t.keys_exclude = [](uint64_t add, uint64_t remove) {
    return Change(ThisThreadsSwitches().excluded, add, remove);
  };
  t.context_capture = kTry<[](auto out) { *out = CaptureContext().Release(); }>;
  t.context_restore = kTry<RestoreContext>;
}

void AddDevices(KrApi& t) {
  t.device_get = kTry<[](auto label, auto out) { *out = InternDevice(label); }>;
  t.device_check = kTry<CheckDevice>;
  t.device_def = [](const char* type) { return FindDeviceDef(type); };
  t.device_types = kTry<[](auto out) {
    const RegistryLock lock;
    *out = ToList(DefinedDeviceKinds(),
                  [](const DeviceKind* kind) { return StringValue(kind->name); });
  }>;
  t.device_list = kTry<[](auto out) { *out = ToList(UsableDevices(), kr_device); }>;
  t.device_host = HostDevice;
  t.device_default = DefaultDevice;
  t.device_set_default = SetDefaultDevice;
  t.device_synchronize = kTry<SynchronizeDevice>;
  t.memory_stats = kTry<[](auto device, KrMemoryStats* out) {
    CheckDevice(device);
    RunFinished(device, Poll::kAll);
    KrMemoryStats stats = Impl(device).allocator.Stats();
    stats.size = out->size;
    std::memcpy(out, &stats, std::min<size_t>(stats.size, sizeof(stats)));
  }>;
  t.transfer_stats = kTry<[](auto device, auto reset, KrTransferStats* out) {
    const auto read = [&](std::atomic<uint64_t>& count) {
      return reset != 0 ? count.exchange(0) : count.load();
    };
    DeviceImpl& impl = Impl(device);
    const KrTransferStats stats{out->size, read(impl.bytes_to_device), read(impl.bytes_to_host),
                                read(impl.bytes_between_devices)};
    std::memcpy(out, &stats, std::min<size_t>(stats.size, sizeof(stats)));
  }>;
  t.memory_reset_peak = [](const KrDevice* device) { Impl(device).allocator.ResetPeak(); };
  t.memory_empty_cache = kTry<[](auto device) {
    SynchronizeDevice(device);
    Impl(device).allocator.EmptyCache();
  }>;
  t.fallback_counts = kTry<[](auto device, auto reset, auto out) {
    *out = FallbackCounts(device, reset != 0).Release();
  }>;
  t.fallback_announce = kTry<AnnounceFallback>;
  t.fallback_allow = [](int32_t allowed) -> int32_t {
    return std::exchange(ThisThreadsSwitches().fallback_allowed, allowed != 0) ? 1 : 0;
  };

  t.stream_new = kTry<[](auto device, auto out) { *out = NewStream(device).Release(); }>;
  t.stream_current =
      kTry<[](auto device, auto out) { *out = Stream::Share(CurrentStream(device)).Release(); }>;
  t.stream_set_current = kTry<SetCurrentStream>;
  t.stream_wait = kTry<WaitForEvent>;
  t.event_record = kTry<[](auto stream, auto out) { *out = RecordEvent(stream).Release(); }>;
  t.event_done = [](KrEvent* event) -> int32_t { return EventDone(event) ? 1 : 0; };
  t.event_synchronize = kTry<SynchronizeEvent>;
  t.event_record_timed =
      kTry<[](auto stream, auto out) { *out = RecordEvent(stream, /*timed=*/true).Release(); }>;
  t.event_elapsed = kTry<[](auto start, auto end, auto out) { *out = SecondsBetween(start, end); }>;
}

void AddWatching(KrApi& t) {
  t.watcher_add =
      kTry<[](auto plugin, auto def, auto undo) { Report(AddWatcher(plugin, def), undo); }>;
  t.is_watched = []() -> int32_t { return IsWatched() ? 1 : 0; };
  t.activity_run = RunActivity;
}

// A child must not inherit a lock from a thread that it does not have.
void BeforeFork() {
  LockRegistryForFork();
  LockReclaimForFork();
  LockDevicesForFork();
}

template <bool kInChild>
void AfterFork() {
  UnlockDevicesAfterFork(kInChild);
  UnlockReclaimAfterFork(kInChild);
  UnlockRegistryAfterFork();
}

const KrApi* Start() {
  static KrApi table;
  table.size = sizeof(table);
  table.abi_version = KR_ABI_VERSION;
  AddObjects(table);
  AddTensors(table);
  AddRegistry(table);
  AddCalls(table);
  AddDevices(table);
  AddWatching(table);
  pthread_atfork(BeforeFork, AfterFork<false>, AfterFork<true>);
  return api = &table;
}

}  // namespace
}  // namespace keyrail::core

const KrApi* keyrail_get_api(uint64_t abi_version) {
  static const KrApi* const table = keyrail::core::Start();
  return abi_version <= KR_ABI_VERSION ? table : nullptr;
}
