// Streams, events and threads. A missing wait shows only while work is queued, so each check keeps
// a stream busy, and runs several times.

#include <cmath>
#include <future>
#include <vector>

#include "conformance/contract.h"
#include "conformance/process.h"

namespace keyrail::conformance {
namespace {

using Stream = Ref<KrStream>;
using Event = Ref<KrEvent>;

constexpr int64_t kBytes = 64 << 10;
constexpr int kRounds = 8;
constexpr int kHops = 128;
constexpr int64_t kMostBallast = 128 << 20;
constexpr double kAmpleBacklog = 1e-3;  // In seconds.
// A device that takes this long to queue the copies, and then has no backlog, makes them at once.
constexpr double kSlowQueueing = 20e-3;

// Makes a new stream the thread's current one while it lives.
class OnNewStream {
 public:
  explicit OnNewStream(const KrDevice* device) {
    Check(api->stream_current(device, outer_.Out()));
    Check(api->stream_new(device, stream_.Out()));
    Check(api->stream_set_current(stream_.get()));
  }
  OnNewStream(const OnNewStream&) = delete;
  OnNewStream& operator=(const OnNewStream&) = delete;
  ~OnNewStream() { api->error_free(api->stream_set_current(outer_.get())); }

  KrStream* get() const { return stream_.get(); }
  Event Record(decltype(KrApi::event_record) record = api->event_record) const {
    Event event;
    Check(record(get(), event.Out()));
    return event;
  }

 private:
  Stream outer_;
  Stream stream_;
};

// Copies that only keep the current stream busy.
class Ballast {
 public:
  // As large as it takes for the device to fall well behind the host, if there is room.
  explicit Ballast(const KrDevice* device) : block_(CopyTo(device, Noise(2 * kBytes, 0))) {
    if (api->device_def(device->type)->stream_create == nullptr) return;
    while (block_->nbytes < kMostBallast && IsTooLight()) {
      Storage larger = TryAllocating(device, 4 * block_->nbytes);
      if (!larger) break;
      block_ = std::move(larger);
    }
  }

  void Queue() const {
    const int64_t half = block_->nbytes / 2;
    for (int i = 0; i < kHops; ++i) Copy(block_, half, block_, 0, half);
  }

 private:
  bool IsTooLight() const {
    const Storage byte = NewStorage(api->device_host(), 1);
    const double start = Seconds();
    Queue();
    const double queued = Seconds();
    Copy(byte, 0, block_, 0, 1);
    return Seconds() - queued < kAmpleBacklog && queued - start < kSlowQueueing;
  }

  Storage block_;
};

// Bytes that reach `goal` only at the end of a long queue of copies.
struct Relay {
  Relay(const KrDevice* device, const Ballast& its_ballast, int round)
      : ballast(its_ballast),
        bytes(Noise(kBytes, round)),
        start(CopyTo(device, bytes)),
        goal(CopyTo(device, Noise(kBytes, ~round))),
        between(CopyTo(device, goal)) {
    Check(api->device_synchronize(device));
  }

  // On the current stream.
  void Queue() const {
    ballast.Queue();
    Copy(between, 0, start, 0, kBytes);
    Copy(goal, 0, between, 0, kBytes);
  }
  void Expect(const std::string& situation) const { ExpectBytes(goal, bytes, situation); }

  const Ballast& ballast;
  const Storage bytes;
  const Storage start;
  const Storage goal;
  const Storage between;
};

template <void (*kCheck)(const KrDevice*, const Relay&)>
const char* InRounds(const KrDevice* device) {
  const Ballast ballast(device);
  for (int round = 0; round < kRounds; ++round) {
    kCheck(device, Relay(device, ballast, round));
    Check(api->device_synchronize(device));
  }
  return nullptr;
}

template <const char* (*kCheck)(const KrDevice*)>
const char* IfAsynchronous(const KrDevice* device) {
  const bool has_streams = api->device_def(device->type)->stream_create != nullptr;
  return has_streams ? kCheck(device) : "the device is synchronous";
}

void HostSourceReused(const KrDevice* device, const Relay& relay) {
  const OnNewStream stream(device);
  const Storage source = Noise(kBytes, kRounds);
  relay.Queue();
  Copy(relay.goal, 0, source, 0, kBytes);
  std::memset(source->data, 0, kBytes);
  ExpectBytes(relay.goal, Noise(kBytes, kRounds),
              "after a copy from the host behind queued work, whose source was then overwritten");
}

void InOrder(const KrDevice* device, const Relay& relay) {
  const OnNewStream stream(device);
  relay.Queue();
  relay.Expect("in a copy to the host that follows others on its stream");
}

// The host lets go of the stream once no storage remembers it.
void Destroyed(const KrDevice* device, const Relay& relay) {
  const KrDeviceDef& def = *api->device_def(device->type);
  void* stream = nullptr;
  void* event = nullptr;
  Check(def.stream_create(device, &stream));
  const KrLocation from = {device, relay.start->data, 0};
  for (int i = 0; i <= kHops; ++i) {
    const KrLocation to = {device, (i < kHops ? relay.between : relay.goal)->data, 0};
    Check(def.copy(&to, &from, kBytes, stream));
  }
  Check(def.event_record(device, stream, &event));
  def.stream_destroy(device, stream);
  Check(def.event_synchronize(device, event));
  def.event_destroy(device, event);
  relay.Expect("after a stream was destroyed with work queued");
}

void HostWaits(const KrDevice* device, const Relay& relay) {
  const OnNewStream producer(device);
  relay.Queue();
  const Event event = producer.Record();
  Check(api->event_synchronize(event.get()));
  if (api->event_done(event.get()) == 0) {
    Fail(KR_ERROR_DEVICE, "event_done is false after event_synchronize");
  }
  const OnNewStream consumer(device);
  relay.Expect("on another stream after event_synchronize");
}

void DoneMeansDone(const KrDevice* device, const Relay& relay) {
  const OnNewStream producer(device);
  const OnNewStream consumer(device);
  Check(api->stream_set_current(producer.get()));
  relay.Queue();
  const Event event = producer.Record();
  Check(api->stream_set_current(consumer.get()));
  if (api->event_done(event.get()) != 0) relay.Expect("on another stream once event_done was true");
}

void StreamWaits(const KrDevice* device, const Relay& relay) {
  const OnNewStream producer(device);
  const OnNewStream consumer(device);
  Check(api->stream_set_current(producer.get()));
  relay.Queue();
  // The event is gone by the time that the stream reaches the wait.
  Check(api->stream_wait(consumer.get(), producer.Record().get()));
  Check(api->stream_set_current(consumer.get()));
  ExpectBytes(CopyTo(device, relay.goal), relay.bytes,
              "on a stream that waited for the writer's event");
}

// Calls `copy_between` itself, since a wait of the host's could hide one that it lacks. The caller
// keeps both storages until both devices are idle.
void CopyAcross(const Storage& to, const OnNewStream& to_stream, const Storage& from,
                const OnNewStream& from_stream) {
  if (const auto direct = api->device_def(to->device->type)->copy_between) {
    const KrLocation target = {to->device, to->data, 0};
    const KrLocation source = {from->device, from->data, 0};
    KrError* error =
        direct(&target, &source, kBytes, to_stream.get()->handle, from_stream.get()->handle);
    if (error == nullptr || error->code != KR_ERROR_DECLINED) return Check(error);
    api->error_free(error);
  }
  Copy(to, 0, from, 0, kBytes);
}

// The relay's device is busy, and its sibling idle.
void BetweenInOrder(const KrDevice* busy, const Relay& relay) {
  const KrDevice* idle = SiblingOf(busy);
  const OnNewStream busy_stream(busy);
  const OnNewStream idle_stream(idle);
  const Storage bytes = Noise(kBytes, kRounds);
  const Storage block = CopyTo(idle, bytes);
  const Storage spare = CopyTo(idle, bytes);
  const auto settle = [&] {
    for (const KrDevice* device : {idle, busy}) Check(api->device_synchronize(device));
  };
  settle();

  relay.Queue();
  CopyAcross(block, idle_stream, relay.goal, busy_stream);
  ExpectBytes(block, relay.bytes,
              "after a copy from another device, whose stream was still writing the source");
  settle();

  relay.Queue();
  CopyAcross(relay.goal, busy_stream, spare, idle_stream);
  Copy(spare, 0, block, 0, kBytes);
  settle();
  ExpectBytes(relay.goal, bytes,
              "after a copy to another device, whose stream was still writing the destination, "
              "and after which the source was overwritten");
}

const char* OrderBetweenDevices(const KrDevice* device) {
  return SiblingOf(device) != nullptr ? InRounds<BetweenInOrder>(device) : kOnlyOneDevice;
}

const char* TimedEvents(const KrDevice* device) {
  if (api->device_def(device->type)->event_record_timed == nullptr) return "it has no timed events";
  const Ballast ballast(device);
  const OnNewStream stream(device);
  const Event start = stream.Record(api->event_record_timed);
  ballast.Queue();
  const Event end = stream.Record(api->event_record_timed);
  double seconds = NAN;
  Check(api->event_elapsed(start.get(), end.get(), &seconds));
  if (!std::isfinite(seconds) || seconds <= 0) {
    Fail(KR_ERROR_DEVICE, kHops, " copies took ", std::to_string(seconds), " seconds");
  }
  return nullptr;
}

const char* Threads(const KrDevice* device) {
  const auto work = [device](int thread) {
    const OnNewStream stream(device);
    for (int i = 0; i < 50; ++i) {
      const Storage bytes = Noise(100 + 200 * i, 100 * thread + i);
      ExpectBytes(CopyTo(device, CopyTo(device, bytes)), bytes, "with four threads at work");
      Check(api->memory_empty_cache(device));
    }
  };
  std::vector<std::future<void>> threads(4);
  for (int i = 0; i < 4; ++i) threads[i] = std::async(std::launch::async, work, i);
  for (std::future<void>& thread : threads) thread.get();
  return nullptr;
}

constexpr Clause kStreamClauses[] = {
    {"stream-order", IfAsynchronous<InRounds<InOrder>>, true},
    {"copy-consumes-source", InRounds<HostSourceReused>, true},
    {"event-synchronize", IfAsynchronous<InRounds<HostWaits>>, true},
    {"event-done", IfAsynchronous<InRounds<DoneMeansDone>>},
    {"event-timing", IfAsynchronous<TimedEvents>},
    {"stream-wait", IfAsynchronous<InRounds<StreamWaits>>},
    {"stream-destroy", IfAsynchronous<InRounds<Destroyed>>},
    {"copy-between-order", IfAsynchronous<OrderBetweenDevices>},
    {"threads", Threads},
};

}  // namespace

std::span<const Clause> StreamClauses() { return kStreamClauses; }

}  // namespace keyrail::conformance
