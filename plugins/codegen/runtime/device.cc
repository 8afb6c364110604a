#include "plugins/codegen/runtime/device.h"

#include "keyrail/sdk/call.h"
#include "plugins/codegen/runtime/faults.h"
#include "plugins/codegen/runtime/target.h"

namespace keyrail::codegen {
namespace {

struct Event {
  void* handle;
  Horizon horizon;
};

const KrDeviceDef& DriverOf(const KrDevice* device) { return BackendOf(device).driver; }
Event& EventOf(void* event) { return *static_cast<Event*>(event); }

KrError* CopyAndReport(const KrLocation* to, const KrLocation* from, uint64_t nbytes,
                       void* stream) {
  if (to->device != nullptr) return DriverOf(to->device).copy(to, from, nbytes, stream);
  return Protect([&] {
    const Horizon horizon = FaultLog::HorizonOf(from->device, stream);
    Check(DriverOf(from->device).copy(to, from, nbytes, stream));
    FaultLog::Report(horizon);
  });
}

KrError* CopyBetween(const KrLocation* to, const KrLocation* from, uint64_t nbytes, void* to_stream,
                     void* from_stream) {
  return Protect([&] {
    const Horizon horizon = FaultLog::HorizonOf(from->device, from_stream);
    Check(DriverOf(to->device).copy_between(to, from, nbytes, to_stream, from_stream));
    FaultLog::Inherit(to->device, to_stream, horizon);
  });
}

template <auto kRecord>
KrError* RecordEvent(const KrDevice* device, void* stream, void** out) {
  return Protect([&] {
    auto event = std::make_unique<Event>(nullptr, FaultLog::HorizonOf(device, stream));
    Check((DriverOf(device).*kRecord)(device, stream, &event->handle));
    *out = event.release();
  });
}

KrError* Statistics(const KrDevice* device, KrValue* pairs) {
  return Protect([&] {
    Value own;
    if (DriverOf(device).stats != nullptr) Check(DriverOf(device).stats(device, own.Out()));
    const Target::Counts& counts = Target::Of(device).counts();
    const KrValue added[][2] = {{Borrow("kernels_compiled"), kr_int(counts.compiled)},
                                {Borrow("kernels_read_from_disk"), kr_int(counts.read_from_disk)},
                                {Borrow("generated_launches"), kr_int(counts.launches)}};
    const size_t count = own->tag == KR_LIST ? own->count : 0;
    *pairs = Value::List(count + std::size(added), [&](size_t i) {
               return Value::Copy(i < count ? own->as.items[i] : ListValue(added[i - count]));
             }).Release();
  });
}

// An entry that the plugin left out stays out, so that the host checks the same set.
template <typename Entry>
void Replace(Entry& entry, std::type_identity_t<Entry> wrapper) {
  if (entry != nullptr) entry = wrapper;
}

void WrapStreams(KrDeviceDef& def) {
  Replace(def.copy, CopyAndReport);
  Replace(def.copy_between, CopyBetween);
  Replace(def.stream_destroy, [](const KrDevice* device, void* stream) {
    api->error_free(Protect([&] { FaultLog::Close(device, stream); }));
    DriverOf(device).stream_destroy(device, stream);
  });
  Replace(def.stream_wait, [](const KrDevice* device, void* stream, void* event) {
    return Protect([&] {
      Check(DriverOf(device).stream_wait(device, stream, EventOf(event).handle));
      FaultLog::Inherit(device, stream, EventOf(event).horizon);
    });
  });
  Replace(def.dlpack_stream_wait, [](const KrDevice* device, int64_t foreign, void* event) {
    return DriverOf(device).dlpack_stream_wait(device, foreign, EventOf(event).handle);
  });
}

void WrapEvents(KrDeviceDef& def) {
  Replace(def.event_record, RecordEvent<&KrDeviceDef::event_record>);
  Replace(def.event_record_timed, RecordEvent<&KrDeviceDef::event_record_timed>);
  Replace(def.event_elapsed, [](const KrDevice* device, void* start, void* end, double* seconds) {
    return DriverOf(device).event_elapsed(device, EventOf(start).handle, EventOf(end).handle,
                                          seconds);
  });
  Replace(def.event_done, [](const KrDevice* device, void* event) {
    return DriverOf(device).event_done(device, EventOf(event).handle);
  });
  Replace(def.event_synchronize, [](const KrDevice* device, void* event) {
    return Protect([&] {
      Check(DriverOf(device).event_synchronize(device, EventOf(event).handle));
      FaultLog::Report(EventOf(event).horizon);
    });
  });
  Replace(def.event_destroy, [](const KrDevice* device, void* event) {
    DriverOf(device).event_destroy(device, EventOf(event).handle);
    delete &EventOf(event);
  });
}

}  // namespace

KrDeviceDef WrapDriver(const Backend& backend) {
  KrDeviceDef def = backend.driver;
  def.stats = Statistics;
  if (backend.is_async()) {
    WrapStreams(def);
    WrapEvents(def);
  }
  return def;
}

}  // namespace keyrail::codegen
