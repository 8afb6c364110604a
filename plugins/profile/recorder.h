// The watcher that times each activity, and never waits for a device while it does.
#pragma once

#include <chrono>
#include <map>
#include <mutex>
#include <unordered_map>

#include "keyrail/sdk/object.h"
#include "plugins/profile/timeline.h"

namespace keyrail::profile {

// Any thread may use it.
class Recorder {
 public:
  KrError* Watch(const KrActivity& activity);

  // Waits until the devices have done the work that was recorded, and gives a copy of it all.
  // Like any wait, it reports a late failure.
  Timeline Read();

 private:
  // A timed event of a device, and a time of the host's before which it cannot have happened.
  struct Mark {
    Ref<KrEvent> event;
    int64_t not_before = 0;
  };

  struct Pending {
    size_t event;
    const KrDeviceDef* def;
    Mark begin;
    Mark end;
  };

  struct Queue {
    WeakRef<KrStream> stream;  // Keeps its address from being reused.
    std::deque<Pending> pending;
  };

  // A device only tells the time between two of its events, so each is measured from the last.
  struct DeviceClock {
    Ref<KrEvent> last;
    double last_time = 0;
    // What has to be added to its times so that no work starts before it was queued. That is exact
    // once any work has found its stream idle.
    int64_t offset = INT64_MIN;
    int32_t num_streams = 0;
  };

  int64_t Now() const;
  Mark MarkOn(KrStream* stream) const;
  void Add(const KrActivity& activity, Interval call, Pending pending);

  // These need the lock.
  int32_t Intern(std::string text);
  int32_t IndexOf(KrStream* stream);
  void SettleDone(Queue& queue);
  void Settle(const Pending& pending);

  const std::chrono::steady_clock::time_point origin_ = std::chrono::steady_clock::now();

  std::mutex mutex_;
  Timeline timeline_;
  std::unordered_map<std::string_view, int32_t> text_indices_;
  std::unordered_map<const KrStream*, int32_t> stream_indices_;
  std::deque<Queue> queues_;
  std::map<const KrDevice*, DeviceClock> clocks_;
};

}  // namespace keyrail::profile
