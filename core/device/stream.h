// Streams, events, and work that waits for them.
#pragma once

#include <atomic>
#include <functional>
#include <list>
#include <mutex>
#include <span>
#include <vector>

#include "core/base/spin_lock.h"
#include "keyrail/sdk/object.h"

namespace keyrail::core {

using Stream = Ref<KrStream>;
using Event = Ref<KrEvent>;

// The work of one stream of an asynchronous device. Memory holds on to this and not to the stream,
// so a stream that the program has dropped ends, however much memory it has touched.
struct Queue {
  KrObject object;
  const KrDevice* device;
  WeakRef<KrStream> stream;
  void* handle;
  SpinLock closing;
  bool closed;                         // The stream has died, and `last` is final.
  Event last;                          // The end of its work.
  std::atomic<bool> finished = false;  // `last` is done.
};

// The part of a destructor that needs memory. It lies in the dead object, so it can wait for some.
struct Chore {
  KrObject* dead;
  bool (*run)(KrObject* dead);  // False if it has to be tried again.
  Chore* next;
};

struct StreamImpl : KrStream {
  Chore chore;
  Ref<Queue> queue;  // Null on a synchronous device.
};

inline Queue* QueueOf(KrStream* stream) { return static_cast<StreamImpl*>(stream)->queue.get(); }

// One device's streams.
struct StreamSet {
  struct Pending {
    std::vector<Event> events;
    std::function<void()> then;
  };

  std::atomic<KrStream*> default_stream = nullptr;  // Immortal.
  std::atomic<int64_t> num_pending = 0;             // Also counts chores, and what is being polled.
  bool lost_in_fork = false;

  std::mutex mutex;  // Guards the rest. Nothing is released while it is held.
  std::vector<Ref<Queue>> unfinished;
  std::list<Pending> pending;
  Chore* postponed = nullptr;
  KrError* late_failure = nullptr;  // Met by a wait of the host's own; the program's next gets it.
  bool shares_failures = false;     // It uses `DeviceKind::shared_failure` instead.
};

Stream NewStream(const KrDevice* device);
// Borrowed, until this thread changes its current stream.
KrStream* CurrentStream(const KrDevice* device);
void SetCurrentStream(KrStream* stream);
void WaitForEvent(KrStream* stream, KrEvent* event);

Event RecordEvent(KrStream* stream, bool timed = false);
bool EventDone(KrEvent* event);
void SynchronizeEvent(KrEvent* event);
double SecondsBetween(KrEvent* start, KrEvent* end);

// These two wait for queued work, and keep a failure of it for the program's next wait. If they
// throw, the work may not be done.
void DrainQueue(Queue& queue);
void DrainDevice(const KrDevice* device);
void SynchronizeDevice(const KrDevice* device);
// Ends each of the program's waits. Throws its `error`, if any, or else a failure that was kept.
void FinishWait(const KrDevice* device, KrError* error);
// For each side of a direct copy. The results of failed work can cross with it, so from now on a
// kept failure goes to the program's next wait on any such device of the kind.
void ShareKeptFailures(const KrDevice* device);

// Runs `then`, with no lock held, once the queues have passed the work that they hold now: at the
// first wait on the device after that, or sooner.
void AfterQueuedWork(std::span<const Ref<Queue>> queues, std::function<void()> then);

// Does the chore now, or else at a later wait on the device.
void RunOrPostpone(const KrDevice* device, Chore& chore);
// Frees the error, if there is one.
bool IsLackOfMemory(KrError* error);

// Looking only at the oldest keeps an allocation's cost flat when the device is far behind.
enum class Poll : uint8_t { kOldest, kAll };
void RunFinished(const KrDevice* device, Poll poll);

}  // namespace keyrail::core
