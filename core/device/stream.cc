#include "core/device/stream.h"

#include <algorithm>
#include <chrono>
#include <memory>
#include <optional>

#include "core/base/object.h"
#include "core/device/device.h"
#include "core/dispatch/thread_state.h"
#include "core/watch/watchers.h"

namespace keyrail::core {
namespace {

using Clock = std::chrono::steady_clock;

struct EventImpl : KrEvent {
  std::optional<Clock::time_point> recorded;  // Only a timed event has it.
};

const KrDeviceDef& DefOf(const KrDevice* device) { return Impl(device).kind->def; }

bool HasLiveQueues(const KrDevice* device) {
  return Impl(device).kind->is_async() && !Impl(device).streams.lost_in_fork;
}

template <typename T>
T* NewZeroed(const KrObjectType& type) {
  return reinterpret_cast<T*>(NewObject(&type, sizeof(T) - sizeof(KrObject)));
}

// `device` is set once the plugin has made the handle.
void DestroyEvent(KrObject* self) {
  const auto* event = reinterpret_cast<KrEvent*>(self);
  if (event->device != nullptr && HasLiveQueues(event->device)) {
    DefOf(event->device).event_destroy(event->device, event->handle);
  }
}

constexpr KrObjectType kEventType = {sizeof(KrObjectType), "event", DestroyEvent, nullptr};

Event RecordOn(const KrDevice* device, void* stream, bool timed) {
  CheckDevice(device);
  auto* impl = NewZeroed<EventImpl>(kEventType);
  Event event = Event::Adopt(impl);
  if (HasLiveQueues(device)) {
    const auto record = timed ? DefOf(device).event_record_timed : DefOf(device).event_record;
    if (record == nullptr) Fail(KR_ERROR_DEVICE, device->type, " cannot time its work");
    Check(record(device, stream, &event->handle));
  }
  event->device = device;
  if (timed) impl->recorded = Clock::now();
  return event;
}

// Ends the queue of a stream that has died. Whoever needs that first does it.
void Close(Queue& queue) {
  {
    const std::lock_guard lock(queue.closing);
    if (queue.closed) return;
    const auto record = [&] { queue.last = RecordOn(queue.device, queue.handle, false); };
    if (IsLackOfMemory(Protect(record))) throw std::bad_alloc();
    queue.closed = true;
  }
  DefOf(queue.device).stream_destroy(queue.device, queue.handle);
}

// An event at the end of the work that the queue holds now.
Event MarkEnd(Queue& queue) {
  if (const Stream stream = queue.stream.Lock()) return RecordEvent(stream.get());
  Close(queue);
  if (!queue.last) Fail(KR_ERROR_DEVICE, queue.device->label, " lost track of a stream's work");
  return queue.last;
}

// Only the first is kept, since the others may follow from it.
void KeepFailure(const KrDevice* device, KrError* error) {
  StreamSet& set = Impl(device).streams;
  if (const std::lock_guard lock(set.mutex); set.shares_failures) {
    KrError* none = nullptr;
    if (Impl(device).kind->shared_failure.compare_exchange_strong(none, error)) error = nullptr;
  } else if (set.late_failure == nullptr) {
    std::swap(set.late_failure, error);
  }
  api->error_free(error);
}

void WaitAndKeepFailure(KrEvent* event) {
  KrError* error = DefOf(event->device).event_synchronize(event->device, event->handle);
  if (error != nullptr && error->code == KR_ERROR_INTERRUPTED && !EventDone(event)) Throw(error);
  if (error != nullptr) KeepFailure(event->device, error);
}

void Forget(const Ref<Queue>& queue) {
  Ref<Queue> listed;
  StreamSet& set = Impl(queue->device).streams;
  const std::lock_guard lock(set.mutex);
  const auto found = std::ranges::find(set.unfinished, queue.get(), &Ref<Queue>::get);
  if (found == set.unfinished.end()) return;
  std::swap(*found, set.unfinished.back());
  std::swap(listed, set.unfinished.back());
  set.unfinished.pop_back();
}

bool RetireQueue(KrObject* self) {
  Ref<Queue>& queue = reinterpret_cast<StreamImpl*>(self)->queue;
  KrError* error = Protect([&] {
    AfterQueuedWork({&queue, 1}, [queue] {
      WaitAndKeepFailure(queue->last.get());
      queue->finished.store(true, std::memory_order_release);
      Forget(queue);
    });
  });
  if (error != nullptr) {
    if (IsLackOfMemory(error)) return false;
    Forget(queue);
  }
  queue = nullptr;
  return true;
}

void DestroyStream(KrObject* self) {
  auto* stream = reinterpret_cast<StreamImpl*>(self);
  if (!stream->queue || !HasLiveQueues(stream->device)) {
    stream->queue = nullptr;
    return;
  }
  stream->chore = {self, RetireQueue, nullptr};
  RunOrPostpone(stream->device, stream->chore);
}

void RunPostponed(const KrDevice* device) {
  StreamSet& set = Impl(device).streams;
  std::unique_lock lock(set.mutex);
  Chore* next = std::exchange(set.postponed, nullptr);
  lock.unlock();
  while (next != nullptr) {
    Chore& chore = *std::exchange(next, next->next);
    KrObject* dead = chore.dead;
    RunOrPostpone(device, chore);
    --set.num_pending;
    WeakRelease(dead);
  }
}

void DestroyQueue(KrObject* self) {
  auto* queue = reinterpret_cast<Queue*>(self);
  queue->stream = {};
  queue->last = nullptr;
}

constexpr KrObjectType kStreamType = {sizeof(KrObjectType), "stream", DestroyStream, nullptr};
constexpr KrObjectType kQueueType = {sizeof(KrObjectType), "queue", DestroyQueue, nullptr};

[[gnu::noinline]] KrStream* StartDefaultStream(const KrDevice* device) {
  Stream fresh = NewStream(device);
  KrStream* winner = nullptr;
  const bool won = Impl(device).streams.default_stream.compare_exchange_strong(winner, fresh.get());
  return won ? fresh.Release() : winner;
}

}  // namespace

Stream NewStream(const KrDevice* device) {
  CheckDevice(device);
  auto* impl = NewZeroed<StreamImpl>(kStreamType);
  Stream stream = Stream::Adopt(impl);
  stream->device = device;
  if (!HasLiveQueues(device)) return stream;

  const auto queue = Ref<Queue>::Adopt(NewZeroed<Queue>(kQueueType));
  queue->device = device;
  queue->stream = WeakRef(stream.get());
  Check(DefOf(device).stream_create(device, &stream->handle));
  queue->handle = stream->handle;
  impl->queue = queue;
  StreamSet& set = Impl(device).streams;
  const std::lock_guard lock(set.mutex);
  set.unfinished.push_back(queue);
  return stream;
}

KrStream* CurrentStream(const KrDevice* device) {
  CheckDevice(device);
  for (const Stream& stream : ThisThread().context.streams) {
    if (stream->device == device) return stream.get();
  }
  KrStream* stream = Impl(device).streams.default_stream.load(std::memory_order_acquire);
  return stream != nullptr ? stream : StartDefaultStream(device);
}

void SetCurrentStream(KrStream* stream) {
  std::vector<Stream>& streams = ThisThread().context.streams;
  Stream other = Stream::Share(stream);
  const auto found = std::ranges::find(streams, stream->device,
                                       [](const Stream& current) { return current->device; });
  std::swap(found != streams.end() ? *found : streams.emplace_back(), other);
}

void WaitForEvent(KrStream* stream, KrEvent* event) {
  CheckDevice(stream->device);
  if (stream->device != event->device) {
    SynchronizeEvent(event);
  } else if (HasLiveQueues(stream->device)) {
    WatchWait("wait for event", stream->device, stream, [&] {
      Check(DefOf(stream->device).stream_wait(stream->device, stream->handle, event->handle));
    });
  }
}

Event RecordEvent(KrStream* stream, bool timed) {
  return RecordOn(stream->device, stream->handle, timed);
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
  WatchWait("synchronize event", device, nullptr,
            [&] { FinishWait(device, DefOf(device).event_synchronize(device, event->handle)); });
}

double SecondsBetween(KrEvent* start, KrEvent* end) {
  const KrDevice* device = start->device;
  const auto& from = static_cast<EventImpl*>(start)->recorded;
  const auto& to = static_cast<EventImpl*>(end)->recorded;
  if (!from || !to) Fail(KR_ERROR_VALUE, "both events have to be timed");
  if (end->device != device) {
    Fail(KR_ERROR_VALUE, "the events are on different devices, ", device->label, " and ",
         end->device->label);
  }
  SynchronizeEvent(start);
  SynchronizeEvent(end);
  double seconds = std::chrono::duration<double>(*to - *from).count();
  if (HasLiveQueues(device)) {
    Check(DefOf(device).event_elapsed(device, start->handle, end->handle, &seconds));
  }
  return seconds;
}

void DrainQueue(Queue& queue) {
  if (!HasLiveQueues(queue.device) || queue.finished.load(std::memory_order_acquire)) return;
  Yield();
  WaitAndKeepFailure(MarkEnd(queue).get());
}

void DrainDevice(const KrDevice* device) {
  StreamSet& set = Impl(device).streams;
  const auto queues = [&] {
    const std::lock_guard lock(set.mutex);
    return set.unfinished;
  }();
  for (const Ref<Queue>& queue : queues) DrainQueue(*queue.get());
  RunFinished(device, Poll::kAll);
}

void SynchronizeDevice(const KrDevice* device) {
  CheckDevice(device);
  if (!HasLiveQueues(device)) return;
  WatchWait("synchronize device", device, nullptr, [&] {
    DrainDevice(device);
    FinishWait(device, nullptr);
  });
}

void FinishWait(const KrDevice* device, KrError* error) {
  RunFinished(device, Poll::kAll);
  StreamSet& set = Impl(device).streams;
  if (error == nullptr) {
    const std::lock_guard lock(set.mutex);
    error = set.shares_failures ? Impl(device).kind->shared_failure.exchange(nullptr)
                                : std::exchange(set.late_failure, nullptr);
  }
  Check(error);
}

void ShareKeptFailures(const KrDevice* device) {
  StreamSet& set = Impl(device).streams;
  std::unique_lock lock(set.mutex);
  set.shares_failures = true;
  KrError* kept = std::exchange(set.late_failure, nullptr);
  lock.unlock();
  if (kept != nullptr) KeepFailure(device, kept);
}

void AfterQueuedWork(std::span<const Ref<Queue>> queues, std::function<void()> then) {
  const KrDevice* device = queues.front()->device;
  CheckDevice(device);
  std::list<StreamSet::Pending> entry(1);
  entry.front().then = std::move(then);
  for (const Ref<Queue>& queue : queues) entry.front().events.push_back(MarkEnd(*queue.get()));
  StreamSet& set = Impl(device).streams;
  {
    const std::lock_guard lock(set.mutex);
    set.pending.splice(set.pending.end(), entry);
    ++set.num_pending;
  }
  RunFinished(device, Poll::kOldest);
}

void RunOrPostpone(const KrDevice* device, Chore& chore) {
  if (chore.run(chore.dead)) return;
  WeakRetain(chore.dead);
  StreamSet& set = Impl(device).streams;
  const std::lock_guard lock(set.mutex);
  chore.next = std::exchange(set.postponed, &chore);
  ++set.num_pending;
}

bool IsLackOfMemory(KrError* error) {
  return error != nullptr && Error(error).code() == KR_ERROR_MEMORY;
}

void RunFinished(const KrDevice* device, Poll poll) {
  StreamSet& set = Impl(device).streams;
  if (set.num_pending == 0) return;
  if (poll == Poll::kAll) RunPostponed(device);
  std::list<StreamSet::Pending> waiting;
  {
    const std::lock_guard lock(set.mutex);
    waiting.swap(set.pending);
  }
  for (auto entry = waiting.begin(); entry != waiting.end();) {
    if (std::ranges::all_of(entry->events, EventDone, &Event::get)) {
      entry->then();
      entry = waiting.erase(entry);
      --set.num_pending;
    } else if (poll == Poll::kAll) {
      ++entry;
    } else {
      break;
    }
  }
  const std::lock_guard lock(set.mutex);
  set.pending.splice(set.pending.begin(), waiting);
}

}  // namespace keyrail::core
