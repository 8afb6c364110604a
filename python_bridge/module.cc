// The module `keyrail._core`, and its functions. The package documents them in _core.pyi.
#include <cstring>

#include "python_bridge/call/call.h"
#include "python_bridge/call/operators.h"
#include "python_bridge/call/setting.h"
#include "python_bridge/callback/callbacks.h"
#include "python_bridge/callback/collector.h"
#include "python_bridge/callback/library.h"
#include "python_bridge/callback/shape_rules.h"
#include "python_bridge/interop/asarray.h"
#include "python_bridge/interop/bytes.h"
#include "python_bridge/tensor/questions.h"
#include "python_bridge/tensor/subclasses.h"
#include "python_bridge/values/symbols.h"

namespace keyrail::python {
namespace {

// ---- Arguments

const KrOp* ToDefinedOp(PyObject* name) {
  const KrOp* op = api->op_find(ToName(name));
  if (op == nullptr) Fail(KR_ERROR_PLUGIN, "no plugin defines the operator ", Quote(name));
  return op;
}

const KrDevice* DeviceOrDefault(PyObject* object) {
  const KrDevice* device = object != Py_None ? ToDevice(object) : api->device_default();
  if (device == nullptr) Fail(KR_ERROR_DEVICE, "no device is loaded");
  return device;
}

// `type_name`, unless null, is the kind of object that it has to be.
template <typename T = KrObject>
T* ToObject(PyObject* object, const char* type_name = nullptr) {
  const KrValue* value = ValueInHandle(object);
  if (value == nullptr || value->tag != KR_OBJECT ||
      (type_name != nullptr && std::strcmp(value->as.object->type->name, type_name) != 0)) {
    Fail(KR_ERROR_TYPE, "expected a runtime ", type_name != nullptr ? type_name : "object",
         ", not ", Quote(object));
  }
  return reinterpret_cast<T*>(value->as.object);
}
KrStream* ToStream(PyObject* object) { return ToObject<KrStream>(object, "stream"); }
KrEvent* ToEvent(PyObject* object) { return ToObject<KrEvent>(object, "event"); }
bool IsTrue(PyObject* object) { return Checked(PyObject_IsTrue(object)) != 0; }

// The value that a call of the C ABI writes, without the GIL since it may start drivers.
template <typename Fill>
PyRef Fetch(State& state, Fill&& fill) {
  Value value;
  KrValue* out = value.Out();
  WithoutGil(state, [&] { return fill(out); });
  return ToPython(state, *value);
}

template <typename T, typename Fill>
PyRef FetchObject(State& state, Fill&& fill) {
  Ref<T> object;
  T** out = object.Out();
  WithoutGil(state, [&] { return fill(out); });
  return ToPython(state, kr_object(AsObject(object.get())));
}

// ---- Tensors

PyRef AsArrayFunction(State& state, const CallArguments& call) {
  const auto [object, dtype, device, copy] = Bind(call, {"obj", "dtype", "device", "copy"}, 1, 2);
  return AsArray(state, object,
                 {.dtype = dtype != Py_None ? ToDType(dtype) : KR_DTYPE_NONE,
                  .device = device != Py_None ? ToDevice(device) : nullptr,
                  .copy = ToCopy(copy),
                  // Keyrail's own functions only convert their operands.
                  .shares = IsTensor(state, object) || !CallingModule().starts_with("keyrail.")});
}

PyRef FromDLPack(State& state, const CallArguments& call) {
  if (call.num_positional == 1 && call.keywords == nullptr) [[likely]] {
    Imported imported = ImportDLPack(state, call.objects[0], nullptr, Copy::kIfNeeded);
    return imported.is_copy ? Deliver(state, std::move(imported), {}) : std::move(imported.tensor);
  }
  const auto [object, device, copy] = Bind(call, {"x", "device", "copy"}, 1, 1);
  const ArrayRequest request = {.device = device != Py_None ? ToDevice(device) : nullptr,
                                .copy = ToCopy(copy)};
  return Deliver(state, ImportDLPack(state, object, request.device, request.copy), request);
}

const KrTensor* ToTensor(const State& state, PyObject* object) {
  if (!IsTensor(state, object)) Fail(KR_ERROR_TYPE, "expected a tensor, not ", Quote(object));
  return TensorIn(object);
}

// A mode that refuses to share a tensor's memory may still let the host read it.
PyRef ReadBytes(State& state, PyObject* object) {
  const PyRef copy = Call(state, "read_data"_op, ToTensor(state, object));
  const KrTensor* data = TensorIn(copy);
  return PyRef::Adopt(
      PyByteArray_FromStringAndSize(DataOf<const char>(data), data->numel * data->itemsize));
}

// Whether nothing but the list holds its tensors, or their storages.
PyRef AreUnshared(State& state, PyObject* list) {
  if (!PyList_Check(list)) Fail(KR_ERROR_TYPE, "expected a list, not ", Quote(list));
  for (Py_ssize_t i = 0; i < PyList_Size(list); ++i) {
    PyObject* object = PyList_GetItem(list, i);
    const KrTensor* tensor = ToTensor(state, object);
    if (Py_REFCNT(object) != 1 || kr_use_count(AsObject(tensor)) != 1 ||
        kr_use_count(AsObject(tensor->storage)) != 1) {
      return NewBool(false);
    }
  }
  return NewBool(true);
}

// ---- Operators and modes

PyRef FindOp(State& state, PyObject* name) {
  const KrOp* op = api->op_find(ToName(name));
  return op != nullptr ? ToPython(state, kr_op(op)) : None();
}
PyRef ListOps(State& state) { return Fetch(state, api->op_list); }
PyRef ListKeys(State& state) { return Fetch(state, api->key_list); }

PyRef MakeFunction(State& state, PyObject* op, PyObject* module) {
  return NewFunction(state, ToDefinedOp(op), module);
}
PyRef MakeShortcut(State& state, PyObject* op, PyObject* module, PyObject* general) {
  return NewShortcut(state, ToDefinedOp(op), module, general);
}
void MakeMethod(State& state, PyObject* op, PyObject* name, PyObject* variadic) {
  AddTensorMethod(state, ToDefinedOp(op), ToName(name), IsTrue(variadic));
}

void PushMode(State& /*state*/, PyObject* key, PyObject* instance) {
  Check(api->mode_push(GetKey(ToName(key)), ToObject(instance)));
}
void PopMode(State& /*state*/, PyObject* key, PyObject* instance) {
  Check(api->mode_pop(GetKey(ToName(key)), ToObject(instance)));
}
PyRef TopMode(State& state, PyObject* key) {
  const Object top = Object::Share(api->mode_top(GetKey(ToName(key))));
  return top ? ToPython(state, Borrow(top)) : None();
}

PyRef CaptureContext(State& state) {
  Object context;
  Check(api->context_capture(context.Out()));
  return ToPython(state, Borrow(context));
}

void RestoreContext(State& /*state*/, PyObject* context) {
  Check(api->context_restore(ToObject(context, "context")));
}

PyRef HoldObject(State& state, PyObject* object) {
  return ToPython(state, Borrow(Hold(state, object)));
}
PyRef FindHeld(State& state, PyObject* holder) {
  PyObject* object = HeldIn(state, ToObject(holder));
  return object != nullptr ? PyRef::Share(object) : None();
}

PyRef DispatchTablesBuilt(State& /*state*/) {
  return NewInt(static_cast<int64_t>(api->dispatch_tables_built()));
}

// ---- Plugins

PyRef Describe(const KrPluginInfo& info) {
  const char* const fields[] = {info.name, info.path, info.error};
  return NewTuple(3, [&](Py_ssize_t i) { return NewStringOrNone(fields[i]); });
}

PyRef LoadPlugin(State& state, PyObject* path) {
  PyObject* encoded = nullptr;
  if (PyUnicode_FSConverter(path, &encoded) == 0) ThrowPythonError();
  const PyRef bytes = PyRef::Adopt(encoded);
  const char* chars = PyBytes_AsString(encoded);
  const KrPluginInfo* info = nullptr;
  WithoutGil(state, [&] { return api->plugin_load(chars, &info); });
  return Describe(*info);
}

PyRef ListPlugins(State& /*state*/) {
  int count = 0;
  while (api->plugin_at(count) != nullptr) ++count;
  return NewList(count, [](int i) { return Describe(*api->plugin_at(i)); });
}

// ---- Devices

PyRef ListDevices(State& state) { return Fetch(state, api->device_list); }
PyRef ListDeviceTypes(State& state) { return Fetch(state, api->device_types); }

PyRef ResolveDevice(State& state, PyObject* object) {
  return ToPython(state, kr_device(DeviceOrDefault(object)));
}

const KrDevice* WorkingDevice(State& state, PyObject* object) {
  const KrDevice* device = DeviceOrDefault(object);
  WithoutGil(state, [&] { return api->device_check(device); });
  return device;
}

void SetDefaultDevice(State& state, PyObject* device) {
  api->device_set_default(device != Py_None ? WorkingDevice(state, device) : api->device_host());
}

void Synchronize(State& state, PyObject* object) {
  const KrDevice* device = WorkingDevice(state, object);
  WithoutGil(state, [&] { return api->device_synchronize(device); });
}

PyRef MemoryStats(State& state, PyObject* device) {
  KrMemoryStats stats{};
  stats.size = sizeof(stats);
  Check(api->memory_stats(WorkingDevice(state, device), &stats));
  return PyRef::Adopt(Py_BuildValue("{sksksksksk}", "allocated_bytes", stats.allocated_bytes,
                                    "peak_bytes", stats.peak_bytes, "reserved_bytes",
                                    stats.reserved_bytes, "allocations", stats.allocations,
                                    "device_allocations", stats.device_allocations));
}

PyRef TransferStats(State& state, PyObject* device, PyObject* reset) {
  KrTransferStats stats{};
  stats.size = sizeof(stats);
  Check(api->transfer_stats(WorkingDevice(state, device), IsTrue(reset), &stats));
  return PyRef::Adopt(Py_BuildValue("{sksksk}", "to_device", stats.to_device, "to_host",
                                    stats.to_host, "between_devices", stats.between_devices));
}

PyRef DeviceStats(State& state, PyObject* object) {
  const KrDevice* device = WorkingDevice(state, object);
  const auto stats = api->device_def(device->type)->stats;
  if (stats == nullptr) return PyRef::Adopt(PyList_New(0));
  return Fetch(state, [&](KrValue* out) { return stats(device, out); });
}

void ResetPeakMemory(State& state, PyObject* device) {
  api->memory_reset_peak(WorkingDevice(state, device));
}

void EmptyCache(State& state, PyObject* object) {
  const KrDevice* device = WorkingDevice(state, object);
  WithoutGil(state, [&] { return api->memory_empty_cache(device); });
}

PyRef FallbackCounts(State& state, PyObject* object, PyObject* reset) {
  const KrDevice* device = WorkingDevice(state, object);
  const bool resets = IsTrue(reset);
  return Fetch(state, [&](KrValue* out) { return api->fallback_counts(device, resets, out); });
}

PyRef AnnounceFallback(State& state, PyObject* device, PyObject* name) {
  const KrOp* op = nullptr;
  Check(api->op_get(ToName(name), &op));
  Check(api->fallback_announce(WorkingDevice(state, device), op));
  return None();
}

PyRef AllowFallback(State& /*state*/, PyObject* allowed) {
  return NewBool(api->fallback_allow(IsTrue(allowed)) != 0);
}

// ---- Streams and events

PyRef NewStream(State& state, PyObject* object) {
  const KrDevice* device = WorkingDevice(state, object);
  return FetchObject<KrStream>(state, [&](KrStream** out) { return api->stream_new(device, out); });
}

PyRef CurrentStream(State& state, PyObject* object) {
  const KrDevice* device = WorkingDevice(state, object);
  return FetchObject<KrStream>(state,
                               [&](KrStream** out) { return api->stream_current(device, out); });
}

PyRef SetStream(State& state, PyObject* object) {
  KrStream* stream = ToStream(object);
  const KrDevice* device = stream->device;
  PyRef earlier = FetchObject<KrStream>(
      state, [&](KrStream** out) { return api->stream_current(device, out); });
  Check(api->stream_set_current(stream));
  return earlier;
}

void WaitForEvent(State& state, PyObject* waiter, PyObject* awaited) {
  KrStream* stream = ToStream(waiter);
  KrEvent* event = ToEvent(awaited);
  WithoutGil(state, [&] { return api->stream_wait(stream, event); });
}

PyRef RecordEvent(State& state, PyObject* object, PyObject* timed) {
  KrStream* stream = ToStream(object);
  const auto record = IsTrue(timed) ? api->event_record_timed : api->event_record;
  return FetchObject<KrEvent>(state, [&](KrEvent** out) { return record(stream, out); });
}

PyRef EventDone(State& /*state*/, PyObject* object) {
  KrEvent* event = ToEvent(object);
  Check(api->device_check(event->device));  // After a fork there is no answer.
  return NewBool(api->event_done(event) != 0);
}

PyRef ElapsedTime(State& state, PyObject* first, PyObject* second) {
  KrEvent* start = ToEvent(first);
  KrEvent* end = ToEvent(second);
  double seconds = 0;
  WithoutGil(state, [&] { return api->event_elapsed(start, end, &seconds); });
  return PyRef::Adopt(PyFloat_FromDouble(seconds));
}

void SynchronizeEvent(State& state, PyObject* object) {
  KrEvent* event = ToEvent(object);
  WithoutGil(state, [&] { return api->event_synchronize(event); });
}

// ---- The module

void CloseReleases(State& state) { state.releases.Close(); }
void RestartReleases(State& state) { state.releases.Restart(); }

template <size_t N>
struct Name {
  constexpr Name(const char (&text)[N]) { std::copy_n(text, N, chars); }
  char chars[N]{};
};

PyRef Invoke(PyRef (*function)(State&, const CallArguments&), State& state,
             const CallArguments& call) {
  return function(state, call);
}

// For a function of a fixed number of objects, which gives an object or nothing.
template <typename Result, typename... Objects>
PyRef Invoke(Result (*function)(State&, Objects...), State& state, const CallArguments& call) {
  if (call.num_positional != sizeof...(Objects) || call.num_keywords() != 0) {
    Fail(KR_ERROR_TYPE, "takes ", sizeof...(Objects), " positional arguments");
  }
  return [&]<size_t... kIndex>(std::index_sequence<kIndex...>) {
    if constexpr (std::is_void_v<Result>) {
      function(state, call.objects[kIndex]...);
      return None();
    } else {
      return function(state, call.objects[kIndex]...);
    }
  }(std::index_sequence_for<Objects...>());
}

template <Name kName, auto kFunction>
PyObject* Entry(PyObject* module, PyObject* const* args, Py_ssize_t count, PyObject* keywords) {
  State& state = StateOfModule(module);
  return Boundary(state, kName.chars,
                  [&] { return Invoke(kFunction, state, {args, count, keywords}); });
}

template <Name kName, auto kFunction>
PyMethodDef Function(const char* doc = nullptr) {
  return FastMethod(kName.chars, Entry<kName, kFunction>, doc);
}

PyMethodDef functions[] = {
    Function<"asarray", AsArrayFunction>(
        "asarray($module, obj, /, dtype=None, *, device=None, copy=None)\n--\n\n"
        "A tensor from an array, a buffer, a number or nested sequences. It shares memory where "
        "it can, unless `copy` is True; if `copy` is False, it must."),
    Function<"from_dlpack", FromDLPack>(
        "from_dlpack($module, x, /, *, device=None, copy=None)\n--\n\n"
        "A tensor that shares the memory of another library's array."),
    Function<"sym_min", SymbolicMin>(
        "sym_min($module, a, b, /)\n--\n\nmin(a, b), with no guard if they are symbolic ints."),
    Function<"sym_max", SymbolicMax>(
        "sym_max($module, a, b, /)\n--\n\nmax(a, b), with no guard if they are symbolic ints."),
    Function<"assume", Assume>(),
    Function<"read_bytes", ReadBytes>(),
    Function<"are_unshared", AreUnshared>(),
    Function<"row_major_bytes", RowMajorBytes>(),
    Function<"adopt_bytes", AdoptBytes>(),
    Function<"find_op", FindOp>(),
    Function<"list_ops", ListOps>(),
    Function<"list_keys", ListKeys>(),
    Function<"make_function", MakeFunction>(),
    Function<"make_shortcut", MakeShortcut>(),
    Function<"make_method", MakeMethod>(),
    Function<"mode_push", PushMode>(),
    Function<"mode_pop", PopMode>(),
    Function<"mode_top", TopMode>(),
    Function<"capture_context", CaptureContext>(),
    Function<"restore_context", RestoreContext>(),
    Function<"hold", HoldObject>(),
    Function<"held", FindHeld>(),
    Function<"define", DefineOp>(),
    Function<"describe_op", DescribeOp>(),
    Function<"register_kernel", RegisterKernel>(),
    Function<"register_attribute", RegisterAttribute>(),
    Function<"unregister", Unregister>(),
    Function<"unknown_size", UnknownSize>(),
    Function<"dispatch_tables_built", DispatchTablesBuilt>(),
    Function<"new_shell", NewShell>(),
    Function<"bind_subclass", BindSubclass>(),
    Function<"traits", TraitsOf>(),
    Function<"take_layout", TakeLayout>(),
    Function<"call_plainly", CallPlainly>(),
    Function<"watch", WatchTensor>(),
    Function<"load_plugin", LoadPlugin>(),
    Function<"list_plugins", ListPlugins>(),
    Function<"list_devices", ListDevices>(),
    Function<"list_device_types", ListDeviceTypes>(),
    Function<"resolve_device", ResolveDevice>(),
    Function<"set_default_device", SetDefaultDevice>(),
    Function<"synchronize", Synchronize>(),
    Function<"memory_stats", MemoryStats>(),
    Function<"transfer_stats", TransferStats>(),
    Function<"device_stats", DeviceStats>(),
    Function<"reset_peak_memory", ResetPeakMemory>(),
    Function<"empty_cache", EmptyCache>(),
    Function<"fallback_counts", FallbackCounts>(),
    Function<"announce_fallback", AnnounceFallback>(),
    Function<"allow_fallback", AllowFallback>(),
    Function<"new_stream", NewStream>(),
    Function<"current_stream", CurrentStream>(),
    Function<"set_stream", SetStream>(),
    Function<"wait_event", WaitForEvent>(),
    Function<"record_event", RecordEvent>(),
    Function<"event_done", EventDone>(),
    Function<"elapsed_time", ElapsedTime>(),
    Function<"synchronize_event", SynchronizeEvent>(),
    Function<"close_releases", CloseReleases>(),
    Function<"restart_releases", RestartReleases>(),
    {},
};

int Execute(PyObject* module) {
  api = keyrail_get_api(KR_ABI_VERSION);
  if (api == nullptr) {
    PyErr_SetString(PyExc_ImportError, "libkeyrail.so is older than the keyrail package");
    return -1;
  }
  auto* state = new State();
  *static_cast<State**>(PyModule_GetState(module)) = state;
  return Boundary(*state, "import", [&] {
    AddErrorClasses(*state, module);
    AddCollector(*state, module);
    AddHandleTypes(*state, module);
    AddOperatorType(*state, module);
    AddSettingType(module);
    AddSymbolTypes(*state, module);
    AddTensorType(*state, module);
    FindSliceFields(*state);
    state->dlpack_name = PyRef::Adopt(PyUnicode_InternFromString("__dlpack__")).Release();
    state->dlpack_version =
        PyRef::Adopt(Py_BuildValue("ii", DLPACK_MAJOR_VERSION, DLPACK_MINOR_VERSION)).Release();
    state->dlpack_keywords =
        PyRef::Adopt(Py_BuildValue("(N)", PyUnicode_InternFromString("max_version"))).Release();
    OpenInterpreter(*state, module);
    AddPythonModes(*state);
    AddSubclasses(*state);
    Check(api->plugin_load_default());
    GuardForks();
    return 0;
  });
}

PyModuleDef_Slot module_slots[] = {{Py_mod_exec, reinterpret_cast<void*>(Execute)}, {}};

PyModuleDef definition = {
    PyModuleDef_HEAD_INIT,
    "keyrail._core",
    "The bridge from Python to Keyrail's C ABI.",
    sizeof(State*),
    functions,
    module_slots,
    nullptr,
    nullptr,
    nullptr,
};

}  // namespace
}  // namespace keyrail::python

KR_EXPORT PyObject* PyInit__core() { return PyModuleDef_Init(&keyrail::python::definition); }
