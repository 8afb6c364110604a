#include "python_bridge/interop/dlpack_streams.h"

#include "python_bridge/call/arguments.h"

namespace keyrail::python {
namespace {

constexpr int64_t kNoOrdering = -1;

// The standard numbers the default streams of two kinds of device, which None stands for.
std::optional<int64_t> LegacyDefaultStream(const KrDevice* device) {
  if (device->dl.device_type == kDLCUDA || device->dl.device_type == kDLCUDAManaged) return 1;
  if (device->dl.device_type == kDLROCM) return 0;
  return std::nullopt;
}

bool IsStreamNumber(int64_t number, const KrDevice* device) {
  if (number < 0 || IsHost(device)) return false;
  if (device->dl.device_type == kDLROCM) return number != 1 && number != 2;
  return number != 0 || LegacyDefaultStream(device) != 1;
}

// Null unless a loaded plugin can name its streams to libraries with that DLPack device.
const KrDevice* DeviceWithNumberedStreams(int64_t dl_type, int64_t index) {
  if (dl_type == kDLCPU || dl_type == kDLExtDev || dl_type == 0) return nullptr;
  Value types;
  Check(api->device_types(types.Out()));
  for (const KrValue& type : ItemsOf(*types)) {
    const KrDeviceDef* def = api->device_def(type.as.chars);
    if (def == nullptr) continue;
    if (def->dl_type != dl_type && (def->dl_type != kDLCUDA || dl_type != kDLCUDAManaged)) continue;
    return def->dlpack_stream != nullptr ? GetDevice(Concat(def->name, ":", index).c_str())
                                         : nullptr;
  }
  return nullptr;
}

Ref<KrStream> CurrentStream(State& state, const KrDevice* device) {
  Ref<KrStream> stream;
  KrStream** out = stream.Out();
  WithoutGil(state, [&] { return api->stream_current(device, out); });
  return stream;
}

}  // namespace

bool ConsumerWaits(PyObject* stream, const KrDevice* device) {
  if (stream == Py_None) return !IsHost(device);
  if (!PyLong_Check(stream)) {
    Fail(KR_ERROR_TYPE, "'stream' must be an integer or None, not ", Quote(stream));
  }
  const KrValue number = IntegerValue(stream);
  if (number.tag == KR_INT && number.as.i == kNoOrdering) return false;
  if (number.tag != KR_INT || !IsStreamNumber(number.as.i, device)) {
    Fail(KR_ERROR_VALUE, Quote(stream), " is not a stream of ", device->label);
  }
  return true;
}

void OrderBeforeConsumer(State& state, PyObject* stream, const KrDevice* device) {
  const KrDeviceDef* def = api->device_def(device->type);
  const std::optional<int64_t> number =
      stream != Py_None ? IntegerValue(stream).as.i : LegacyDefaultStream(device);
  if (!number || def == nullptr || def->dlpack_stream_wait == nullptr) {
    WithoutGil(state, [&] { return api->device_synchronize(device); });
    return;
  }
  const Ref<KrStream> ours = CurrentStream(state, device);
  Ref<KrEvent> ready;
  KrEvent** out = ready.Out();
  WithoutGil(state, [&] {
    KrError* error = api->event_record(ours.get(), out);
    return error != nullptr ? error : def->dlpack_stream_wait(device, *number, ready->handle);
  });
}

std::optional<int64_t> StreamForProducer(State& state, PyObject* producer) {
  const PyRef method = FindAttribute(producer, "__dlpack_device__");
  if (!method) return std::nullopt;
  const PyRef place = PyRef::Adopt(ParkIfEnded([&] { return PyObject_CallNoArgs(method.get()); }));
  const auto [dl_type, index] = ToPair(place.get(), "__dlpack_device__()");
  const KrDevice* device = DeviceWithNumberedStreams(dl_type, index);
  if (device == nullptr) return std::nullopt;
  return api->device_def(device->type)->dlpack_stream(device, CurrentStream(state, device)->handle);
}

std::pair<int64_t, int64_t> ToPair(PyObject* object, const char* name) {
  int64_t numbers[2] = {};
  for (int i = 0; i < 2; ++i) {
    const bool is_pair = PyTuple_Check(object) && Py_SIZE(object) == 2;
    PyObject* item = is_pair ? PyTuple_GetItem(object, i) : nullptr;
    const KrValue value = is_pair && PyLong_Check(item) ? IntegerValue(item) : kr_none();
    if (value.tag != KR_INT) {
      Fail(KR_ERROR_TYPE, "'", name, "' must be a tuple of two integers, not ", Quote(object));
    }
    numbers[i] = value.as.i;
  }
  return {numbers[0], numbers[1]};
}

}  // namespace keyrail::python
