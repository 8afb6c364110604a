#include "plugins/profile/recorder.h"

#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <memory>

#include "plugins/profile/labels.h"

namespace keyrail::profile {
namespace {

struct FreeError {
  void operator()(KrError* error) const { api->error_free(error); }
};
using OwnedError = std::unique_ptr<KrError, FreeError>;

// It asks the device itself. The host would also wait, and so take a late failure from the program.
bool Elapsed(const KrDeviceDef& def, const KrEvent* from, const KrEvent* to, double& nanoseconds) {
  double seconds = 0;
  const OwnedError error(def.event_elapsed(from->device, from->handle, to->handle, &seconds));
  nanoseconds = seconds * 1e9;
  return error == nullptr && std::abs(nanoseconds) < 0x1p52;
}

}  // namespace

int64_t Recorder::Now() const {
  return std::chrono::nanoseconds(std::chrono::steady_clock::now() - origin_).count();
}

// With no event if the device fails to record one.
Recorder::Mark Recorder::MarkOn(KrStream* stream) const {
  Mark mark = {nullptr, Now()};
  OwnedError error(api->event_record_timed(stream, mark.event.Out()));
  if (error != nullptr && error->code == KR_ERROR_INTERRUPTED) Throw(error.release());
  return mark;
}

KrError* Recorder::Watch(const KrActivity& activity) {
  OwnedError outcome;
  OwnedError own(Protect([&] {
    Pending pending = {};
    if (activity.stream != nullptr) {
      pending.def = api->device_def(activity.device->type);
      if (pending.def->event_record_timed != nullptr) pending.begin = MarkOn(activity.stream);
    }
    const int64_t start = Now();
    outcome.reset(activity.perform(&activity));
    const Interval call = {start, Now()};
    if (outcome != nullptr && outcome->code == KR_ERROR_DECLINED) return;
    if (pending.begin.event) pending.end = MarkOn(activity.stream);
    Add(activity, call, std::move(pending));
  }));
  return outcome != nullptr ? outcome.release() : own.release();
}

void Recorder::Add(const KrActivity& activity, Interval call, Pending pending) {
  std::string name = LabelOf(activity);
  std::string detail = OperandsOf(activity);
  const auto thread = static_cast<int32_t>(syscall(SYS_gettid));
  const std::lock_guard lock(mutex_);
  const int32_t stream = activity.stream != nullptr ? IndexOf(activity.stream) : kNoStream;
  timeline_.events.push_back({activity.kind, Intern(std::move(name)), Intern(std::move(detail)),
                              thread, stream, false, activity.device, activity.nbytes, call, call});
  if (!pending.end.event) return;
  pending.event = timeline_.events.size() - 1;
  Queue& queue = queues_[stream];
  queue.pending.push_back(std::move(pending));
  SettleDone(queue);
}

int32_t Recorder::Intern(std::string text) {
  if (const auto found = text_indices_.find(text); found != text_indices_.end()) {
    return found->second;
  }
  const auto index = static_cast<int32_t>(timeline_.texts.size());
  text_indices_.emplace(timeline_.texts.emplace_back(std::move(text)), index);
  return index;
}

int32_t Recorder::IndexOf(KrStream* stream) {
  if (const auto found = stream_indices_.find(stream); found != stream_indices_.end()) {
    return found->second;
  }
  const auto index = static_cast<int32_t>(timeline_.streams.size());
  queues_.resize(index + 1);
  queues_[index].stream = WeakRef(stream);
  timeline_.streams.push_back({stream->device, clocks_[stream->device].num_streams++});
  return stream_indices_[stream] = index;
}

void Recorder::SettleDone(Queue& queue) {
  while (!queue.pending.empty() && api->event_done(queue.pending.front().end.event.get()) != 0) {
    Settle(queue.pending.front());
    queue.pending.pop_front();
  }
}

void Recorder::Settle(const Pending& pending) {
  Event& event = timeline_.events[pending.event];
  if (OwnedError(api->device_check(event.device)) != nullptr) return;  // It was lost in a fork.
  const KrDeviceDef& def = *pending.def;
  DeviceClock& clock = clocks_[event.device];
  const KrEvent* begin = pending.begin.event.get();
  double since_last = 0;
  double length = 0;
  if (!Elapsed(def, begin, pending.end.event.get(), length) ||
      (clock.last && !Elapsed(def, clock.last.get(), begin, since_last))) {
    return;
  }
  clock.last = pending.begin.event;
  clock.last_time += since_last;
  const Interval work = {std::llround(clock.last_time),
                         std::llround(clock.last_time + std::max(length, 0.0))};
  clock.offset = std::max(
      {clock.offset, pending.begin.not_before - work.begin, pending.end.not_before - work.end});
  event.work = work;
  event.is_timed = true;
}

Timeline Recorder::Read() {
  api->yield();
  std::unique_lock lock(mutex_);
  // Work that other threads queue from now on is not waited for, and keeps the host's times.
  const size_t count = timeline_.events.size();
  for (size_t i = 0; i < queues_.size(); ++i) {
    Queue& queue = queues_[i];
    for (SettleDone(queue); !queue.pending.empty() && queue.pending.front().event < count;
         SettleDone(queue)) {
      const Ref<KrEvent> end = queue.pending.front().end.event;
      lock.unlock();
      Check(api->event_synchronize(end.get()));
      lock.lock();
    }
  }
  Timeline aligned = timeline_;
  for (Event& event : aligned.events) {
    const int64_t offset = event.is_timed ? clocks_[event.device].offset : 0;
    event.work = {event.work.begin + offset, event.work.end + offset};
  }
  return aligned;
}

}  // namespace keyrail::profile
