// A demanding device for tests. Its handles cannot be dereferenced, it has little memory, and its
// streams do nothing until they are waited for, so that a missing wait shows. It has two kernels,
// for contiguous float32 tensors only. One thread at a time may use it.

#include <cstring>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <vector>

#include "keyrail/sdk/plugin.h"

namespace keyrail::toy {
namespace {

constexpr uint64_t kCapacity = 1 << 20;

struct Queue {
  std::deque<std::function<void()>> work;
  uint64_t finished = 0;
  bool failed = false;

  void RunUntil(uint64_t count) {
    for (; finished < count; ++finished) {
      work.front()();
      work.pop_front();
    }
  }
  uint64_t end() const { return finished + work.size(); }
};

using Stream = std::shared_ptr<Queue>;

struct Event {
  Stream stream;
  uint64_t position;
};

std::map<uintptr_t, std::vector<std::byte>>& Memory() {
  static auto* memory = new std::map<uintptr_t, std::vector<std::byte>>();
  return *memory;
}

// Throws if the block has been freed.
std::byte* Resolve(const void* handle, uint64_t offset) {
  return Memory().at(reinterpret_cast<uintptr_t>(handle)).data() + offset;
}

Queue& QueueOf(void* stream) { return **static_cast<Stream*>(stream); }

KrError* Allocate(const KrDevice*, uint64_t nbytes, void** handle) {
  static uintptr_t next_handle = 1;
  uint64_t used = 0;
  for (const auto& [key, block] : Memory()) used += block.size();
  if (used + nbytes > kCapacity) return api->error_new(KR_ERROR_MEMORY, "toy is full", nullptr);
  Memory()[next_handle].resize(nbytes, std::byte{0xAB});
  *handle = reinterpret_cast<void*>(next_handle++);
  return nullptr;
}

void Free(const KrDevice*, void* handle, uint64_t) {
  Memory().erase(reinterpret_cast<uintptr_t>(handle));
}

KrError* Copy(const KrLocation* to, const KrLocation* from, uint64_t nbytes, void* stream) {
  Queue& queue = QueueOf(stream);
  std::vector<std::byte> consumed;
  if (from->device == nullptr) {
    const auto* source = static_cast<const std::byte*>(from->handle) + from->offset;
    consumed.assign(source, source + nbytes);
  }
  queue.work.emplace_back([to = *to, from = *from, nbytes, consumed] {
    std::memcpy(to.device != nullptr ? Resolve(to.handle, to.offset)
                                     : static_cast<std::byte*>(to.handle) + to.offset,
                from.device != nullptr ? Resolve(from.handle, from.offset) : consumed.data(),
                nbytes);
  });
  return Protect([&] {
    if (to->device == nullptr) queue.RunUntil(queue.end());
  });
}

// The link runs only from toy:0 to toy:1.
KrError* CopyBetween(const KrLocation* to, const KrLocation* from, uint64_t nbytes, void* to_stream,
                     void* from_stream) {
  if (to->device->index == 0) return api->error_new(KR_ERROR_DECLINED, "no link", nullptr);
  const auto follow = [](void* later, void* earlier) {
    QueueOf(later).work.emplace_back(
        [event = Event{*static_cast<Stream*>(earlier), QueueOf(earlier).end()}] {
          event.stream->RunUntil(event.position);
        });
  };
  follow(to_stream, from_stream);
  KrError* error = Copy(to, from, nbytes, to_stream);
  follow(from_stream, to_stream);
  return error;
}

KrError* WaitOnHost(const KrDevice*, void* handle) {
  return Protect([&] {
    const Event& event = *static_cast<Event*>(handle);
    event.stream->RunUntil(event.position);
    if (std::exchange(event.stream->failed, false)) Fail(KR_ERROR_DEVICE, "toy divided by zero");
  });
}

template <bool kDivide>
void Arithmetic(KrCall& call, const KrValue* args, KrValue* results) {
  std::vector<std::pair<void*, uint64_t>> places;
  for (const KrValue& value : {args[0], args[1], results[0]}) {
    const KrTensor* tensor = TensorOf(value);
    if (tensor == nullptr || !IsContiguous(tensor) || DTypeOf(tensor) != KR_DTYPE_FLOAT32 ||
        tensor->device != call.device ||
        !Known(Equal(ShapeOf(tensor), ShapeOf(results[0].as.tensor)))) {
      Fail(KR_ERROR_RUNTIME, "the host did not adapt an operand");
    }
    places.emplace_back(tensor->dl.data, tensor->dl.byte_offset);
  }
  if (RankOf(results[0].as.tensor) > 3) Fail(KR_ERROR_DECLINED, "toy stops at three dimensions");
  Queue& queue = QueueOf(call.stream);
  queue.work.emplace_back([&queue, places, count = results[0].as.tensor->numel] {
    const auto floats = [&](int i) {
      return reinterpret_cast<float*>(Resolve(places[i].first, places[i].second));
    };
    for (int64_t i = 0; i < count; ++i) {
      queue.failed |= kDivide && floats(1)[i] == 0;
      floats(2)[i] = kDivide ? floats(0)[i] / floats(1)[i] : floats(0)[i] + floats(1)[i];
    }
  });
}

KrDeviceDef Definition() {
  KrDeviceDef def{};
  def.name = "toy";
  def.allocate = Allocate;
  def.free = Free;
  def.copy = Copy;
  def.copy_between = CopyBetween;
  def.start = [](void*, int32_t* count) -> KrError* {
    *count = 2;
    return nullptr;
  };
  def.stream_create = [](const KrDevice*, void** stream) {
    return Protect([&] { *stream = new Stream(std::make_shared<Queue>()); });
  };
  def.stream_destroy = [](const KrDevice*, void* stream) {
    QueueOf(stream).RunUntil(QueueOf(stream).end());
    delete static_cast<Stream*>(stream);
  };
  def.stream_wait = [](const KrDevice*, void* stream, void* handle) {
    return Protect([&] {
      QueueOf(stream).work.emplace_back(
          [event = *static_cast<Event*>(handle)] { event.stream->RunUntil(event.position); });
    });
  };
  def.event_record = [](const KrDevice*, void* stream, void** event) {
    return Protect(
        [&] { *event = new Event{*static_cast<Stream*>(stream), QueueOf(stream).end()}; });
  };
  def.event_done = [](const KrDevice*, void* handle) -> int32_t {
    const Event& event = *static_cast<Event*>(handle);
    return event.stream->finished >= event.position ? 1 : 0;
  };
  def.event_synchronize = WaitOnHost;
  def.event_destroy = [](const KrDevice*, void* event) { delete static_cast<Event*>(event); };
  return def;
}

}  // namespace
}  // namespace keyrail::toy

KEYRAIL_PLUGIN("toy", registrar) {
  using keyrail::kKernel;
  using keyrail::toy::Arithmetic;
  constexpr uint64_t kFloat32 = KR_DTYPE_BIT(KR_DTYPE_FLOAT32);
  registrar.Device(keyrail::toy::Definition());
  registrar.DeviceKernel("add", "toy", 2, kKernel<Arithmetic<false>>, KR_KERNEL_CONTIGUOUS,
                         kFloat32);
  registrar.DeviceKernel("divide", "toy", 2, kKernel<Arithmetic<true>>, KR_KERNEL_CONTIGUOUS,
                         kFloat32);
}
