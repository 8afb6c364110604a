// A stand-in for NVIDIA's driver, for tests. It refuses what the real one's documentation forbids.
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>
#include <memory>
#include <string>
#include <utility>

#include "plugins/cuda/testing/machine.h"

using Clock = std::chrono::steady_clock;

struct CUctx_st {
  size_t used = 0;
  bool reaches_peer = false;
  std::map<uintptr_t, size_t> allocations;
  CUstream_st default_streams[2] = {{this}, {this}};  // The legacy one, and the per-thread one.
  std::deque<CUstream_st> streams;
};

struct CUevent_st {
  CUcontext context;
  bool timed;
  CUstream stream = nullptr;
  uint64_t position = 0;
  std::shared_ptr<Clock::time_point> time;
};

namespace keyrail::stand_in {
namespace {

constexpr int kGpus = 2;
constexpr size_t kCapacity = 512 << 20;

struct Machine {
  std::recursive_mutex mutex;
  bool initialized = false;
  CUctx_st contexts[kGpus];
  std::map<std::string, int> failures;
};

// Never destroyed, since the plugin may call at exit.
Machine& machine = *new Machine;
thread_local CUcontext context_stack[8];
thread_local int context_depth = 0;

CUstream Resolved(CUstream stream) {
  if (stream == CU_STREAM_PER_THREAD) return &CurrentContext()->default_streams[1];
  return stream == nullptr || stream == CU_STREAM_LEGACY ? &CurrentContext()->default_streams[0]
                                                         : stream;
}

// `ranges` are the addresses on the device that the work touches for `nbytes`.
CUresult EnqueueCopy(CUstream stream, std::initializer_list<CUdeviceptr> ranges, size_t nbytes,
                     std::function<void()> work) {
  if (CurrentContext() == nullptr) return CUDA_ERROR_INVALID_CONTEXT;
  for (const CUdeviceptr start : ranges) {
    if (!IsAllocated(CurrentContext(), reinterpret_cast<void*>(start), nbytes)) {
      return CUDA_ERROR_INVALID_VALUE;
    }
  }
  return Enqueue(stream, std::move(work));
}

void* Bytes(CUdeviceptr address) { return reinterpret_cast<void*>(address); }

size_t RoundUp(size_t number, size_t unit) { return (number + unit - 1) / unit * unit; }

// A block lies at the end of its own pages, between two that cannot be touched. So a kernel that
// strays from it, or that uses it after it was freed, crashes.
struct Pages {
  explicit Pages(size_t nbytes)
      : page(getpagesize()),
        usable(RoundUp(nbytes, page)),
        start(page + usable - RoundUp(nbytes, 256)) {}

  size_t total() const { return usable + 2 * page; }

  size_t page;
  size_t usable;
  size_t start;  // Of the block.
};

}  // namespace

void Die(const char* why) {
  std::fprintf(stderr, "CUDA stand-in: %s\n", why);
  std::abort();
}

int Setting(const char* name, int otherwise) {
  const char* text = std::getenv(name);
  return text != nullptr ? static_cast<int>(std::strtol(text, nullptr, 10)) : otherwise;
}

const char* RecordingFolder() { return std::getenv("STAND_IN_RECORD"); }

CUresult Enqueue(CUstream given, std::function<void()> work) {
  if (CurrentContext() == nullptr) return CUDA_ERROR_INVALID_CONTEXT;
  CUstream stream = Resolved(given);
  if (stream->context != CurrentContext()) return CUDA_ERROR_INVALID_HANDLE;
  stream->captured ? stream->captured->push_back(std::move(work))
                   : stream->work.push_back(std::move(work));
  return CUDA_SUCCESS;
}

Entry::Entry(const char* function) : lock_(machine.mutex) {
  if (machine.failures.empty()) return;
  if (const auto planned = machine.failures.extract(function)) failure_ = planned.mapped();
}

CUcontext CurrentContext() {
  return context_depth > 0 ? context_stack[context_depth - 1] : nullptr;
}

bool IsAllocated(CUcontext context, const void* address, size_t nbytes) {
  const auto start = reinterpret_cast<uintptr_t>(address);
  auto block = context->allocations.upper_bound(start);
  if (block == context->allocations.begin()) return false;
  --block;
  return start + nbytes <= block->first + block->second;
}

}  // namespace keyrail::stand_in

using namespace keyrail::stand_in;

void CUstream_st::RunUntil(uint64_t position) {
  for (; finished < position; ++finished) {
    work.front()();
    work.pop_front();
  }
}

#pragma GCC visibility push(default)
extern "C" {

// For tests: the next call of the function with this exported name gives `status`.
void stand_in_fail(const char* function, int status) {
  const Entry entry(__func__);
  machine.failures[function] = status;
}

int64_t stand_in_planned_failures() { return std::ssize(machine.failures); }

// For tests: how much work waits on the stream with this handle, of the first GPU.
int64_t stand_in_backlog(CUstream stream) {
  const Entry entry(__func__);
  const auto number = reinterpret_cast<uintptr_t>(stream);
  return std::ssize(
      (number <= 2 ? &machine.contexts[0].default_streams[number / 2] : stream)->work);
}

CUresult cuInit(unsigned flags) {
  KEYRAIL_ENTER(CUresult);
  if (flags != 0) return CUDA_ERROR_INVALID_VALUE;
  machine.initialized = Setting("STAND_IN_GPUS", kGpus) > 0;
  return machine.initialized ? CUDA_SUCCESS : CUDA_ERROR_NO_DEVICE;
}

CUresult cuDriverGetVersion(int* version) {
  *version = Setting("STAND_IN_VERSION", CUDA_VERSION);
  return CUDA_SUCCESS;
}

CUresult cuGetErrorName(CUresult error, const char** name) {
  const std::map<CUresult, const char*> names = {
      {CUDA_ERROR_NO_DEVICE, "CUDA_ERROR_NO_DEVICE"},
      {CUDA_ERROR_OUT_OF_MEMORY, "CUDA_ERROR_OUT_OF_MEMORY"},
  };
  *name = names.contains(error) ? names.at(error) : nullptr;
  return *name != nullptr ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuGetErrorString(CUresult /*error*/, const char** text) {
  *text = nullptr;
  return CUDA_ERROR_INVALID_VALUE;
}

CUresult cuDeviceGetCount(int* count) {
  *count = kGpus;
  return machine.initialized ? CUDA_SUCCESS : CUDA_ERROR_NOT_INITIALIZED;
}

CUresult cuDeviceGet(CUdevice* device, int ordinal) {
  *device = ordinal;
  return ordinal < kGpus ? CUDA_SUCCESS : CUDA_ERROR_INVALID_DEVICE;
}

CUresult cuDeviceGetName(char* name, int length, CUdevice /*device*/) {
  std::snprintf(name, length, "Stand-in for a GPU");
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice /*device*/) {
  const std::map<CUdevice_attribute, int> values = {
      {CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, Capability() / 10},
      {CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, Capability() % 10},
      {CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, RecordingFolder() != nullptr ? 132 : 4}};
  *value = values.at(attribute);
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  KEYRAIL_ENTER(CUresult);
  *context = &machine.contexts[device];
  return CUDA_SUCCESS;
}

CUresult cuDeviceCanAccessPeer(int* is_possible, CUdevice device, CUdevice peer) {
  *is_possible = device != peer ? 1 : 0;
  return CUDA_SUCCESS;
}

CUresult cuCtxEnablePeerAccess(CUcontext peer, unsigned flags) {
  KEYRAIL_ENTER_CONTEXT();
  if (peer == CurrentContext() || flags != 0) return CUDA_ERROR_INVALID_VALUE;
  return std::exchange(CurrentContext()->reaches_peer, true)
             ? CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED
             : CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext* context) {
  *context = CurrentContext();
  return CUDA_SUCCESS;
}

CUresult cuCtxSetCurrent(CUcontext context) {
  if (context_depth > 0) --context_depth;
  return context != nullptr ? cuCtxPushCurrent(context) : CUDA_SUCCESS;
}

CUresult cuCtxPushCurrent(CUcontext context) {
  if (context_depth == std::ssize(context_stack)) std::abort();
  context_stack[context_depth++] = context;
  return CUDA_SUCCESS;
}

CUresult cuCtxPopCurrent(CUcontext* context) {
  if (context_depth == 0) return CUDA_ERROR_INVALID_CONTEXT;
  *context = context_stack[--context_depth];
  return CUDA_SUCCESS;
}

CUresult cuMemAlloc(CUdeviceptr* address, size_t nbytes) {
  KEYRAIL_ENTER_CONTEXT();
  if (nbytes == 0) return CUDA_ERROR_INVALID_VALUE;
  if (nbytes > kCapacity - CurrentContext()->used) return CUDA_ERROR_OUT_OF_MEMORY;
  const Pages pages(nbytes);
  auto* first = static_cast<char*>(
      mmap(nullptr, pages.total(), PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
  if (first == MAP_FAILED) return CUDA_ERROR_OUT_OF_MEMORY;
  mprotect(first + pages.page, pages.usable, PROT_READ | PROT_WRITE);
  char* bytes = first + pages.start;
  if (RecordingFolder() == nullptr) std::memset(bytes, 0xCD, std::min<size_t>(nbytes, 1 << 20));
  *address = reinterpret_cast<CUdeviceptr>(bytes);
  CurrentContext()->allocations[*address] = nbytes;
  CurrentContext()->used += nbytes;
  return CUDA_SUCCESS;
}

CUresult cuMemFree(CUdeviceptr address) {
  KEYRAIL_ENTER_CONTEXT();
  const auto block = CurrentContext()->allocations.extract(address);
  if (!block) return CUDA_ERROR_INVALID_VALUE;
  CurrentContext()->used -= block.mapped();
  const Pages pages(block.mapped());
  munmap(Bytes(address - pages.start), pages.total());
  return CUDA_SUCCESS;
}

CUresult cuMemGetInfo(size_t* free, size_t* total) {
  KEYRAIL_ENTER_CONTEXT();
  *total = kCapacity;
  *free = kCapacity - CurrentContext()->used;
  return CUDA_SUCCESS;
}

CUresult cuMemHostAlloc(void** bytes, size_t nbytes, unsigned /*flags*/) {
  KEYRAIL_ENTER_CONTEXT();
  *bytes = std::malloc(nbytes);
  return CUDA_SUCCESS;
}

// All host memory behaves as if it were pinned, which is the harder case.
CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void* from, size_t nbytes, CUstream stream) {
  KEYRAIL_ENTER(CUresult);
  return EnqueueCopy(stream, {to}, nbytes, [=] { std::memcpy(Bytes(to), from, nbytes); });
}

CUresult cuMemcpyDtoHAsync(void* to, CUdeviceptr from, size_t nbytes, CUstream stream) {
  KEYRAIL_ENTER(CUresult);
  return EnqueueCopy(stream, {from}, nbytes, [=] { std::memcpy(to, Bytes(from), nbytes); });
}

CUresult cuMemcpyDtoDAsync(CUdeviceptr to, CUdeviceptr from, size_t nbytes, CUstream stream) {
  KEYRAIL_ENTER(CUresult);
  return EnqueueCopy(stream, {to, from}, nbytes,
                     [=] { std::memcpy(Bytes(to), Bytes(from), nbytes); });
}

CUresult cuMemcpyPeerAsync(CUdeviceptr to, CUcontext to_context, CUdeviceptr from,
                           CUcontext from_context, size_t nbytes, CUstream stream) {
  KEYRAIL_ENTER(CUresult);
  if (!IsAllocated(to_context, Bytes(to), nbytes) ||
      !IsAllocated(from_context, Bytes(from), nbytes)) {
    return CUDA_ERROR_INVALID_VALUE;
  }
  return Enqueue(stream, [=] { std::memcpy(Bytes(to), Bytes(from), nbytes); });
}

CUresult cuStreamCreate(CUstream* stream, unsigned flags) {
  KEYRAIL_ENTER_CONTEXT();
  *stream = &CurrentContext()->streams.emplace_back(CurrentContext(), flags == CU_STREAM_DEFAULT);
  return CUDA_SUCCESS;
}

CUresult cuStreamSynchronize(CUstream stream) {
  KEYRAIL_ENTER_CONTEXT();
  Resolved(stream)->RunUntil(Resolved(stream)->end());
  return CUDA_SUCCESS;
}

CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned /*flags*/) {
  KEYRAIL_ENTER(CUresult);
  return Enqueue(stream, [point = *event] {
    if (point.stream != nullptr) point.stream->RunUntil(point.position);
  });
}

CUresult cuEventCreate(CUevent* event, unsigned flags) {
  KEYRAIL_ENTER_CONTEXT();
  *event = new CUevent_st{CurrentContext(), (flags & CU_EVENT_DISABLE_TIMING) == 0};
  return CUDA_SUCCESS;
}

CUresult cuEventDestroy(CUevent event) {
  KEYRAIL_ENTER_CONTEXT();
  delete event;
  return CUDA_SUCCESS;
}

CUresult cuEventRecord(CUevent event, CUstream stream) {
  KEYRAIL_ENTER_CONTEXT();
  if (event->context != Resolved(stream)->context) return CUDA_ERROR_INVALID_HANDLE;
  if (event->timed) {
    event->time = std::make_shared<Clock::time_point>();
    Enqueue(stream, [time = event->time] { *time = Clock::now(); });
  }
  event->stream = Resolved(stream);
  event->position = event->stream->end();
  return CUDA_SUCCESS;
}

// Each query lets the stream take one step, so that polling ends.
CUresult cuEventQuery(CUevent event) {
  KEYRAIL_ENTER_CONTEXT();
  if (event->stream == nullptr || event->stream->finished >= event->position) return CUDA_SUCCESS;
  event->stream->RunUntil(event->stream->finished + 1);
  return CUDA_ERROR_NOT_READY;
}

CUresult cuEventSynchronize(CUevent event) {
  KEYRAIL_ENTER_CONTEXT();
  if (event->stream != nullptr) event->stream->RunUntil(event->position);
  return CUDA_SUCCESS;
}

CUresult cuEventElapsedTime(float* milliseconds, CUevent start, CUevent end) {
  KEYRAIL_ENTER_CONTEXT();
  if (start->time == nullptr || end->time == nullptr) return CUDA_ERROR_INVALID_HANDLE;
  if (cuEventQuery(start) != CUDA_SUCCESS || cuEventQuery(end) != CUDA_SUCCESS)
    return CUDA_ERROR_NOT_READY;
  *milliseconds = std::chrono::duration<float, std::milli>(*end->time - *start->time).count();
  return CUDA_SUCCESS;
}

}  // extern "C"
#pragma GCC visibility pop
