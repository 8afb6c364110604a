#include "plugins/cuda/stream.h"

#include <algorithm>
#include <cstring>
#include <vector>

#include "libs/failed_check/failed_check.h"

namespace keyrail::cuda {
namespace {

constexpr uint64_t kSlabBytes = 2 << 20;

constinit std::mutex pool_mutex;

std::vector<Stream*>& Pool() {
  static auto* const pool = new std::vector<Stream*>();
  return *pool;
}

constinit std::mutex checks_mutex;

std::map<CheckError, int32_t>& Checks() {
  static auto* const checks = new std::map<CheckError, int32_t>();
  return *checks;
}

const CheckError& CheckWithNumber(int32_t number) {
  const std::lock_guard lock(checks_mutex);
  return std::ranges::find_if(Checks(), [&](const auto& entry) { return entry.second == number; })
      ->first;
}

template <typename T>
T* AllocatePinned(size_t nbytes, unsigned flags) {
  void* bytes = nullptr;
  KEYRAIL_CU(cuMemHostAlloc, &bytes, nbytes, flags);
  return static_cast<T*>(bytes);
}

}  // namespace

int32_t NumberOfCheck(CheckError error) {
  constexpr int32_t kMostChecks = 4096;
  const std::lock_guard lock(checks_mutex);
  const auto count = static_cast<int32_t>(Checks().size());
  if (count == kMostChecks && !Checks().contains(error)) {
    Fail(KR_ERROR_DECLINED, "cuda keeps the messages of only ", kMostChecks, " checks");
  }
  return Checks().try_emplace(std::move(error), count).first->second;
}

Stream& Stream::Open(Gpu& gpu) {
  {
    const std::lock_guard lock(pool_mutex);
    const auto found = std::ranges::find_if(Pool(), [&](Stream* s) { return &s->gpu_ == &gpu; });
    if (found != Pool().end()) {
      Stream& stream = **found;
      Pool().erase(found);
      return stream;
    }
  }
  const ContextScope scope(gpu);
  return *new Stream(gpu);
}

void Stream::Close() {
  const std::lock_guard lock(pool_mutex);
  Pool().push_back(this);
}

Stream::Stream(Gpu& gpu) : gpu_(gpu) {
  CUdeviceptr counters = 0;
  CUdeviceptr ring = 0;
  gpu.RetryIfFull([&] { KEYRAIL_CU(cuMemAlloc, &counters, sizeof(FaultCounters)); });
  ring_ = AllocatePinned<Fault>(kMaxFaults * sizeof(Fault), CU_MEMHOSTALLOC_DEVICEMAP);
  std::fill_n(ring_, kMaxFaults, Fault{});
  KEYRAIL_CU(cuMemHostGetDevicePointer, &ring, ring_, 0);
  gpu.RetryIfFull([&] { KEYRAIL_CU(cuStreamCreate, &handle_, CU_STREAM_DEFAULT); });
  KEYRAIL_CU(cuMemsetD8Async, counters, 0, sizeof(FaultCounters), handle_);
  ring_on_device_ = reinterpret_cast<Fault*>(ring);
  counters_ = reinterpret_cast<FaultCounters*>(counters);
}

// The driver's own staging of pageable memory may wait for the stream, and it would read memory
// that another library has pinned after returning.
void Stream::Upload(CUdeviceptr to, const std::byte* from, uint64_t nbytes) {
  if (nbytes > kSlabBytes / 16) api->yield();
  const std::lock_guard lock(upload_mutex_);
  for (uint64_t done = 0, piece = 0; done < nbytes; done += piece) {
    piece = std::min(nbytes - done, kSlabBytes);
    if (slab_used_ + piece > kSlabBytes) {
      KEYRAIL_CU(cuEventRecord, slabs_[slab_].emptied, handle_);
      const Slab& other = slabs_[1 - slab_];
      api->yield();
      if (other.emptied != nullptr) KEYRAIL_CU(cuEventSynchronize, other.emptied);
      slab_ = 1 - slab_;
      slab_used_ = 0;
    }
    Slab& slab = slabs_[slab_];
    if (slab.bytes == nullptr) slab.bytes = AllocatePinned<std::byte>(kSlabBytes, 0);
    if (slab.emptied == nullptr) KEYRAIL_CU(cuEventCreate, &slab.emptied, CU_EVENT_DISABLE_TIMING);
    std::memcpy(slab.bytes + slab_used_, from + done, piece);
    KEYRAIL_CU(cuMemcpyHtoDAsync, to + done, slab.bytes + slab_used_, piece, handle_);
    slab_used_ += (piece + 255) / 256 * 256;
  }
}

void Stream::InheritFaults(Stream& other, uint64_t until) {
  if (&other == this) return;
  const std::scoped_lock lock(fault_mutex_, other.fault_mutex_);
  awaited_[&other] = std::max(awaited_[&other], until);
  for (const auto& [stream, last] : other.awaited_) {
    if (stream != this) awaited_[stream] = std::max(awaited_[stream], last);
  }
}

std::optional<Fault> Stream::TakeFault(uint64_t until) {
  const std::lock_guard lock(fault_mutex_);
  std::optional<Fault> first;
  for (;; ++faults_taken_) {
    Fault& next = ring_[faults_taken_ % kMaxFaults];
    const std::atomic_ref kind(next.kind);
    if (kind.load(std::memory_order_acquire) == kNoFault || next.launch > until) return first;
    if (!first) first = next;
    kind.store(kNoFault, std::memory_order_release);
  }
}

void Stream::ReportFault(uint64_t until) {
  std::unique_lock lock(fault_mutex_);
  const std::map<Stream*, uint64_t> awaited = awaited_;
  lock.unlock();
  std::optional<Fault> found = TakeFault(until);
  for (const auto& [other, last] : awaited) {
    if (const std::optional<Fault> cause = other->TakeFault(last)) found = cause;
  }
  if (!found) return;
  const Fault& fault = *found;
  const std::string where = Concat("an earlier kernel on cuda:", gpu_.index(), " failed: ");
  if (fault.kind == kFailedCheck) {
    const CheckError& error = CheckWithNumber(fault.axis);
    Fail(error.code, where, failed_check::Describe(error.message, error.dtype, &fault.value));
  }
  if (fault.kind == kNegativePower) {
    Fail(KR_ERROR_VALUE, where, "integers cannot be raised to a negative power such as ",
         fault.value);
  }
  Fail(KR_ERROR_INDEX, where, "index ",
       fault.kind == kBadIndex ? Concat(fault.value) : Concat(static_cast<uint64_t>(fault.value)),
       " is out of range for axis ", fault.axis, " of size ", fault.size);
}

void Stream::Multiply(const Gemm& product) {
  const std::lock_guard lock(blas_mutex_);
  if (blas_ == nullptr) {
    api->yield();
    gpu_.RetryIfFull([&] { blas_ = std::make_unique<Blas>(handle_, DriverVersion()); });
  }
  gpu_.RetryIfFull([&] { blas_->Multiply(product); });
}

}  // namespace keyrail::cuda
