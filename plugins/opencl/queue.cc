#include "plugins/opencl/queue.h"

#include <map>
#include <mutex>

#include "absl/base/no_destructor.h"

namespace keyrail::opencl {
namespace {

// A queue holds up to two batches: the one that is being filled, and the one before it.
constexpr uint64_t kBatchBytes = 32 << 20;
constexpr uint64_t kBatchCommands = 1024;
constexpr uint64_t kCommandsPerFlush = 32;

struct Batch {
  uint64_t commands = 0;
  uint64_t bytes = 0;
  Owned<cl_event> start = {nullptr, nullptr};  // The end of the one before it.
};

constinit std::mutex batches_mutex;

auto& Batches() {
  static absl::NoDestructor<std::map<cl_command_queue, Batch>> batches;
  return *batches;
}

}  // namespace

cl_event Mark(cl_command_queue queue) {
  cl_event event = nullptr;
  KEYRAIL_CL(clEnqueueMarkerWithWaitList, queue, 0, nullptr, &event);
  Owned<cl_event> owned(event, cl.clReleaseEvent);
  // Other queues may wait for it only once it has been sent.
  KEYRAIL_CL(clFlush, queue);
  return owned.release();
}

void MakeRoom(cl_command_queue queue, uint64_t held_bytes) {
  std::unique_lock lock(batches_mutex);
  Batch& batch = Batches()[queue];
  ++batch.commands;
  batch.bytes += held_bytes;
  if (batch.commands < kBatchCommands && batch.bytes < kBatchBytes) {
    const bool flushes = batch.commands % kCommandsPerFlush == 0;
    lock.unlock();
    if (flushes) KEYRAIL_CL(clFlush, queue);
    return;
  }
  const Batch full = std::exchange(batch, {});
  lock.unlock();
  Owned<cl_event> end(Mark(queue), cl.clReleaseEvent);
  lock.lock();
  batch.start.swap(end);
  lock.unlock();
  if (cl_event earlier = full.start.get()) {
    api->yield();
    KEYRAIL_CL(clWaitForEvents, 1, &earlier);
  }
}

void ReleaseQueue(cl_command_queue queue) {
  std::unique_lock lock(batches_mutex);
  const auto forgotten = Batches().extract(queue);
  lock.unlock();
  cl.clReleaseCommandQueue(queue);
}

}  // namespace keyrail::opencl
