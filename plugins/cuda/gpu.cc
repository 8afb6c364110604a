#include "plugins/cuda/gpu.h"

#include <algorithm>
#include <deque>

#include "keyrail/sdk/tensor.h"

namespace keyrail::cuda {
namespace {

constexpr int kOldestDriver = 12000;
constexpr int kOldestCapability = 70;
constexpr int kOldestCapabilityOfCuda13 = 75;

// Never destroyed: other threads may use the device while the process exits.
constinit std::deque<Gpu>* gpus = nullptr;
constinit const Compiler* compiler = nullptr;
constinit int driver_version = 0;

}  // namespace

int StartDriver() {
  driver = Driver::From(Library::OpenDriver());
  KEYRAIL_CU(cuInit, 0);
  KEYRAIL_CU(cuDriverGetVersion, &driver_version);
  if (driver_version < kOldestDriver) {
    Fail(KR_ERROR_DEVICE, "the driver is for CUDA ", driver_version / 1000, ".",
         driver_version % 1000 / 10, ", and Keyrail needs 12 or later");
  }
  int count = 0;
  KEYRAIL_CU(cuDeviceGetCount, &count);
  gpus = new std::deque<Gpu>();
  for (int i = 0; i < count; ++i) gpus->emplace_back(i);
  const std::optional<Library> nvrtc = Library::Open(kNvrtc, ToolkitMajors());
  if (!nvrtc) {
    const int major = ToolkitMajors().front();
    Fail(KR_ERROR_DEVICE, "cannot find libnvrtc.so.", major,
         ": install the CUDA Toolkit, or `pip install nvidia-cuda-nvrtc",
         major == 12 ? "-cu12" : "", "`, or set ", kNvrtc.variable, " to the file");
  }
  compiler = new Compiler(Nvrtc::From(*nvrtc));
  return count;
}

// A driver runs what its own major version of the toolkit makes, and what older ones do.
std::span<const int> ToolkitMajors() {
  static constexpr int kNewestFirst[] = {13, 12};
  static constexpr int kOldestFirst[] = {12, 13};
  if (driver_version < 13000) return {kOldestFirst, 1};
  const bool needs_12 = std::ranges::any_of(*gpus, [](const Gpu& gpu) {
    return gpu.capability() >= kOldestCapability && gpu.capability() < kOldestCapabilityOfCuda13;
  });
  return needs_12 ? kOldestFirst : kNewestFirst;
}

int DriverVersion() { return driver_version; }
const Compiler& TheCompiler() { return *compiler; }

Gpu& Gpu::Of(const KrDevice* device) { return (*gpus)[device->index]; }

Gpu::Gpu(int index) : index_(index) {
  char name[256] = {};
  int major = 0;
  int minor = 0;
  KEYRAIL_CU(cuDeviceGet, &device_, index);
  KEYRAIL_CU(cuDeviceGetName, name, sizeof(name) - 1, device_);
  KEYRAIL_CU(cuDeviceGetAttribute, &major, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, device_);
  KEYRAIL_CU(cuDeviceGetAttribute, &minor, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, device_);
  KEYRAIL_CU(cuDeviceGetAttribute, &multiprocessors_, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT,
             device_);
  name_ = name;
  capability_ = 10 * major + minor;
}

CUcontext Gpu::context() {
  CUcontext context = context_.load(std::memory_order_acquire);
  if (context != nullptr) [[likely]] {
    return context;
  }
  if (capability_ < kOldestCapability) {
    Fail(KR_ERROR_DEVICE, name_, " has compute capability ", capability_ / 10, ".",
         capability_ % 10, ", and Keyrail needs 7.0 or later");
  }
  // If threads race, each retains the same context, which is never released anyway.
  KEYRAIL_CU(cuDevicePrimaryCtxRetain, &context, device_);
  context_.store(context, std::memory_order_release);
  return context;
}

CUstream Gpu::NewStream() {
  CUstream stream = nullptr;
  RetryIfFull([&] { KEYRAIL_CU(cuStreamCreate, &stream, CU_STREAM_DEFAULT); });
  const std::lock_guard lock(mutex_);
  return streams_.emplace_back(stream);
}

void Gpu::AwaitStreams() {
  std::unique_lock lock(mutex_);
  const std::vector<CUstream> streams = streams_;
  lock.unlock();
  for (CUstream stream : streams) KEYRAIL_CU(cuStreamSynchronize, stream);
}

void Gpu::Reach(Gpu& other) {
  const std::lock_guard lock(mutex_);
  if (std::ranges::find(peers_, &other) != peers_.end()) return;
  int is_possible = 0;
  KEYRAIL_CU(cuDeviceCanAccessPeer, &is_possible, device_, other.device_);
  // Another library may have enabled it. After any other refusal the driver stages the copies.
  if (is_possible != 0) driver.cuCtxEnablePeerAccess(other.context(), 0);
  peers_.push_back(&other);
}

void Gpu::EmptyCache() const {
  Check(api->memory_empty_cache(GetDevice(Concat(kDevice, ":", index_).c_str())));
}

ContextScope::ContextScope(Gpu& gpu) {
  CUcontext wanted = gpu.context();
  CUcontext current = nullptr;
  KEYRAIL_CU(cuCtxGetCurrent, &current);
  if (current == wanted) return;
  // To the runtime, no context means the first GPU, so this one can stay and spare later calls.
  if (current == nullptr && gpu.index() == 0) {
    KEYRAIL_CU(cuCtxSetCurrent, wanted);
    return;
  }
  KEYRAIL_CU(cuCtxPushCurrent, wanted);
  pushed_ = true;
}

ContextScope::~ContextScope() {
  CUcontext popped = nullptr;
  if (pushed_) driver.cuCtxPopCurrent(&popped);
}

}  // namespace keyrail::cuda
