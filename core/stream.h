// Streams, events, and work that waits for them.
#pragma once

#include <atomic>
#include <functional>
#include <list>
#include <mutex>
#include <span>
#include <string>
#include <vector>

#include "keyrail/sdk/object.h"

namespace keyrail::core {

using Stream = Ref<KrStream>;
using Event = Ref<KrEvent>;

// One device's streams.
struct StreamSet {
  struct Pending {
    std::vector<Event> events;
    std::function<void()> then;
  };

  std::mutex mutex;
  Stream default_stream;
  std::vector<WeakRef<KrStream>> all;
  std::list<Pending> pending;
  std::atomic<bool> has_pending = false;
  KrError* late_failure = nullptr;  // Met by a wait of the host's own; the program's next gets it.
  bool lost_in_fork = false;
};

Stream NewStream(const KrDevice* device);
Stream CurrentStream(const KrDevice* device);
void SetCurrentStream(KrStream* stream);
void WaitForEvent(KrStream* stream, KrEvent* event);

Event RecordEvent(KrStream* stream);
bool EventDone(KrEvent* event);
void SynchronizeEvent(KrEvent* event);
void SynchronizeDevice(const KrDevice* device);
// Waits for queued work, and keeps a failure for the program's next wait.
void DrainStream(KrStream* stream);
// Ends each of the program's waits. Throws its `error`, if any, or else a failure that was kept.
void FinishWait(const KrDevice* device, KrError* error);

// Runs `then`, with no lock held, at the first wait or allocation on the device after the streams
// have passed the work that is queued now.
void AfterQueuedWork(std::span<const Stream> streams, std::function<void()> then);
void RunFinished(const KrDevice* device);

}  // namespace keyrail::core
