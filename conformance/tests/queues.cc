#include "conformance/tests/queues.h"

#include <atomic>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <memory>
#include <mutex>
#include <vector>

namespace keyrail::flawed {
namespace {

constexpr uint64_t kCapacity = 96 << 20;

std::recursive_mutex mutex;
std::atomic<uint64_t> bytes_in_use = 0;

struct Queue {
  std::deque<std::function<void()>> work;
  uint64_t finished = 0;
  KrError* failure = nullptr;

  uint64_t end() const { return finished + work.size(); }
  void RunUntil(uint64_t position) {
    for (; finished < position; ++finished) {
      KrError* error = Protect(work.front());
      api->error_free(failure == nullptr ? std::exchange(failure, error) : error);
      work.pop_front();
    }
  }
};

using Stream = std::shared_ptr<Queue>;

struct Event {
  Stream queue;
  uint64_t position;
};

Stream& StreamOf(void* handle) { return *static_cast<Stream*>(handle); }
Event& EventOf(void* handle) { return *static_cast<Event*>(handle); }

KrError* Wait(Queue& queue, uint64_t position) {
  const std::lock_guard lock(mutex);
  queue.RunUntil(position);
  return std::exchange(queue.failure, nullptr);
}

KrError* Allocate(const KrDevice*, uint64_t nbytes, void** handle) {
  if (bytes_in_use + nbytes > (Has("little_memory") ? 1 << 20 : kCapacity)) {
    return api->error_new(Has("wrong_memory_error") ? KR_ERROR_DEVICE : KR_ERROR_MEMORY, "full",
                          nullptr);
  }
  bytes_in_use += nbytes;
  *handle = std::malloc(nbytes);
  return nullptr;
}

void Free(const KrDevice*, void* handle, uint64_t nbytes) {
  if (!Has("leak")) bytes_in_use -= nbytes;
  // With a wait missing, queued work may still use the block, and the flaw would become a crash.
  if (!Has("no_event_wait")) std::free(handle);
}

KrError* Copy(const KrLocation* to, const KrLocation* from, uint64_t nbytes, void* stream) {
  char* target = static_cast<char*>(to->handle) + to->offset;
  const char* source = static_cast<const char*>(from->handle) + from->offset;
  const bool within = to->device == from->device;
  if (within && Has("copy_drops_odd_byte")) nbytes &= ~uint64_t{1};
  if (!within && to->device != nullptr && Has("copy_ignores_offset")) target -= to->offset;
  if (from->device == nullptr && !Has("keeps_host_source")) {
    Enqueue(stream, [=, bytes = std::vector(source, source + nbytes)] {
      std::memcpy(target, bytes.data(), nbytes);
    });
  } else if (to->device != nullptr) {
    Enqueue(stream, [=] { std::memcpy(target, source, nbytes); });
  } else {
    KrError* error =
        Has("no_copy_wait") ? nullptr : Wait(*StreamOf(stream), StreamOf(stream)->end());
    std::memcpy(target, source, nbytes);
    return error;
  }
  return nullptr;
}

// The destination's stream copies.
KrError* CopyBetween(const KrLocation* to, const KrLocation* from, uint64_t nbytes, void* to_stream,
                     void* from_stream) {
  const std::lock_guard lock(mutex);
  const auto follow = [](void* stream, const Stream& leader) {
    Enqueue(stream, [leader, end = leader->end()] { leader->RunUntil(end); });
  };
  char* target = static_cast<char*>(to->handle) + to->offset;
  const char* source = static_cast<const char*>(from->handle) +
                       (Has("between_swaps_offsets") ? to->offset : from->offset);
  if (Has("between_on_one_stream")) std::swap(to_stream, from_stream);
  if (!Has("between_starts_early") && !Has("between_on_one_stream"))
    follow(to_stream, StreamOf(from_stream));
  Enqueue(to_stream, [=] { std::memcpy(target, source, nbytes); });
  if (!Has("between_frees_source")) follow(from_stream, StreamOf(to_stream));
  return nullptr;
}

KrError* Start(void*, int32_t* count) {
  *count = 2;
  if (Has("crash_at_start")) std::abort();
  if (Has("crash_at_exit")) std::atexit(std::abort);
  return Has("no_driver") ? api->error_new(KR_ERROR_DEVICE, "its driver is absent", nullptr)
                          : nullptr;
}

}  // namespace

bool Has(std::string_view flaw) {
  static const char* const chosen = std::getenv("FLAW");
  return chosen != nullptr && flaw == chosen;
}

void Enqueue(void* stream, std::function<void()> work) {
  const std::lock_guard lock(mutex);
  StreamOf(stream)->work.push_back(std::move(work));
}

KrDeviceDef Definition() {
  KrDeviceDef def = {
      .name = "flawed", .allocate = Allocate, .free = Free, .copy = Copy, .start = Start};
  def.stream_create = [](const KrDevice*, void** stream) {
    return Protect([&] { *stream = new Stream(std::make_shared<Queue>()); });
  };
  def.stream_destroy = [](const KrDevice*, void* stream) {
    if (Has("drops_work")) std::ranges::fill(StreamOf(stream)->work, [] {});
    delete &StreamOf(stream);
  };
  def.stream_wait = [](const KrDevice*, void* stream, void* handle) {
    return Protect([&] {
      if (Has("no_stream_wait")) return;
      Enqueue(stream, [event = EventOf(handle)] { event.queue->RunUntil(event.position); });
    });
  };
  def.event_record = [](const KrDevice*, void* stream, void** event) {
    const std::lock_guard lock(mutex);
    return Protect([&] { *event = new Event{StreamOf(stream), StreamOf(stream)->end()}; });
  };
  def.event_done = [](const KrDevice*, void* event) -> int32_t {
    const std::lock_guard lock(mutex);
    return Has("always_done") || EventOf(event).queue->finished >= EventOf(event).position;
  };
  def.event_synchronize = [](const KrDevice*, void* event) {
    return Has("no_event_wait") ? nullptr : Wait(*EventOf(event).queue, EventOf(event).position);
  };
  def.event_destroy = [](const KrDevice*, void* event) { delete &EventOf(event); };
  def.copy_between = CopyBetween;
  return def;
}

}  // namespace keyrail::flawed
