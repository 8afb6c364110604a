#include "core/stream.h"

#include <algorithm>

#include "core/device.h"
#include "core/object.h"
#include "core/thread_state.h"

namespace keyrail::core {
namespace {

const KrDeviceDef& DefOf(const KrDevice* device) { return Impl(device).kind->def; }

bool HasLiveQueues(const KrDevice* device) {
  return Impl(device).kind->is_async() && !Impl(device).streams.lost_in_fork;
}

// Streams and events have the same fields. `device` is set once the plugin has made the handle.
template <typename Handle, auto kDestroy>
void DestroyHandle(KrObject* self) {
  const auto* handle = reinterpret_cast<Handle*>(self);
  if (handle->device != nullptr && HasLiveQueues(handle->device)) {
    (DefOf(handle->device).*kDestroy)(handle->device, handle->handle);
  }
}

template <typename Handle>
Ref<Handle> NewHandle(const KrObjectType& type) {
  return Ref<Handle>::Adopt(
      reinterpret_cast<Handle*>(NewObject(&type, sizeof(Handle) - sizeof(KrObject))));
}

constexpr KrObjectType kStreamType = {
    sizeof(KrObjectType), "stream", DestroyHandle<KrStream, &KrDeviceDef::stream_destroy>, nullptr};
constexpr KrObjectType kEventType = {sizeof(KrObjectType), "event",
                                     DestroyHandle<KrEvent, &KrDeviceDef::event_destroy>, nullptr};

}  // namespace

void FinishWait(const KrDevice* device, KrError* error) {
  RunFinished(device);
  StreamSet& set = Impl(device).streams;
  if (error == nullptr) {
    const std::lock_guard lock(set.mutex);
    error = std::exchange(set.late_failure, nullptr);
  }
  Check(error);
}

Stream NewStream(const KrDevice* device) {
  CheckDevice(device);
  Stream stream = NewHandle<KrStream>(kStreamType);
  if (HasLiveQueues(device)) Check(DefOf(device).stream_create(device, &stream->handle));
  stream->device = device;
  StreamSet& set = Impl(device).streams;
  const std::lock_guard lock(set.mutex);
  std::erase_if(set.all, [](const auto& weak) { return weak.expired(); });
  set.all.emplace_back(stream.get());
  return stream;
}

Stream CurrentStream(const KrDevice* device) {
  CheckDevice(device);
  for (const Stream& stream : ThisThread().context.streams) {
    if (stream->device == device) return stream;
  }
  StreamSet& set = Impl(device).streams;
  if (const std::lock_guard lock(set.mutex); set.default_stream) return set.default_stream;
  const Stream fresh = NewStream(device);
  const std::lock_guard lock(set.mutex);
  if (!set.default_stream) set.default_stream = fresh;
  return set.default_stream;
}

void SetCurrentStream(KrStream* stream) {
  std::vector<Stream>& streams = ThisThread().context.streams;
  Stream shared = Stream::Share(stream);
  std::erase_if(streams, [&](const Stream& other) { return other->device == stream->device; });
  streams.push_back(std::move(shared));
}

void WaitForEvent(KrStream* stream, KrEvent* event) {
  CheckDevice(stream->device);
  if (stream->device != event->device) {
    SynchronizeEvent(event);
  } else if (HasLiveQueues(stream->device)) {
    Check(DefOf(stream->device).stream_wait(stream->device, stream->handle, event->handle));
  }
}

Event RecordEvent(KrStream* stream) {
  const KrDevice* device = stream->device;
  CheckDevice(device);
  Event event = NewHandle<KrEvent>(kEventType);
  if (HasLiveQueues(device))
    Check(DefOf(device).event_record(device, stream->handle, &event->handle));
  event->device = device;
  return event;
}

bool EventDone(KrEvent* event) {
  return !HasLiveQueues(event->device) ||
         DefOf(event->device).event_done(event->device, event->handle) != 0;
}

void SynchronizeEvent(KrEvent* event) {
  const KrDevice* device = event->device;
  CheckDevice(device);
  if (!HasLiveQueues(device)) return;
  Yield();
  FinishWait(device, DefOf(device).event_synchronize(device, event->handle));
}

void DrainStream(KrStream* stream) {
  const KrDevice* device = stream->device;
  if (!HasLiveQueues(device)) return;
  Yield();
  const Event event = RecordEvent(stream);
  KrError* error = DefOf(device).event_synchronize(device, event->handle);
  StreamSet& set = Impl(device).streams;
  if (const std::lock_guard lock(set.mutex); set.late_failure == nullptr) {
    std::swap(set.late_failure, error);
  }
  api->error_free(error);
}

void SynchronizeDevice(const KrDevice* device) {
  CheckDevice(device);
  if (!HasLiveQueues(device)) return;
  StreamSet& set = Impl(device).streams;
  const auto streams = [&] {
    const std::lock_guard lock(set.mutex);
    return set.all;
  }();
  for (const WeakRef<KrStream>& weak : streams) {
    if (const Stream stream = weak.Lock()) DrainStream(stream.get());
  }
  FinishWait(device, nullptr);
}

void AfterQueuedWork(std::span<const Stream> streams, std::function<void()> then) {
  std::list<StreamSet::Pending> entry(1);
  // Holding the streams keeps them where SynchronizeDevice finds them.
  entry.front().then = [then = std::move(then),
                        held = std::vector(streams.begin(), streams.end())] { then(); };
  for (const Stream& stream : streams) entry.front().events.push_back(RecordEvent(stream.get()));
  StreamSet& set = Impl(streams.front()->device).streams;
  const std::lock_guard lock(set.mutex);
  set.pending.splice(set.pending.end(), entry);
  set.has_pending = true;
}

void RunFinished(const KrDevice* device) {
  StreamSet& set = Impl(device).streams;
  if (!set.has_pending) return;
  std::list<StreamSet::Pending> waiting;
  {
    const std::lock_guard lock(set.mutex);
    waiting.swap(set.pending);
  }
  waiting.remove_if([](const StreamSet::Pending& entry) {
    const bool done =
        std::ranges::all_of(entry.events, [](const Event& e) { return EventDone(e.get()); });
    if (done) entry.then();
    return done;
  });
  const std::lock_guard lock(set.mutex);
  set.pending.splice(set.pending.begin(), waiting);
  set.has_pending = !set.pending.empty();
}

}  // namespace keyrail::core
