// A stream, with what its work needs: pinned memory for uploads, a place for faults, and cuBLAS.
#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>

#include "plugins/cuda/blas.h"
#include "plugins/cuda/gpu.h"

namespace keyrail::cuda {

// What a call of `check_all` raises if it fails.
struct CheckError {
  KrErrorCode code;
  KrDType dtype;  // Of the value that the message shows, if it does.
  std::string message;

  auto operator<=>(const CheckError&) const = default;
};

// A fault has no room for a message, so a kernel is given its number. Throws KR_ERROR_DECLINED once
// there are too many to keep.
int32_t NumberOfCheck(CheckError error);

// Immortal: one that is closed goes to a pool, still running what was queued. It is a blocking
// stream, so work on CUDA's legacy default stream is ordered with it.
// Every method that queues work needs the GPU's context to be current.
class Stream {
 public:
  static Stream& Open(Gpu& gpu);
  void Close();

  Gpu& gpu() const { return gpu_; }
  CUstream handle() const { return handle_; }

  // It has read `from` when it returns, and waits only if the pinned memory is full.
  void Upload(CUdeviceptr to, const std::byte* from, uint64_t nbytes);

  // For the next launch of a kernel that checks values.
  FaultSlot NewFaultSlot() { return {ring_on_device_, counters_, ++launches_}; }
  uint64_t launches() const { return launches_; }
  // Later waits for this stream also report the faults of `other`'s launches up to `until`, and
  // those that it has inherited.
  void InheritFaults(Stream& other, uint64_t until);
  // Throws the first fault up to `until`, once. The others up to there, which may follow from it,
  // lapse.
  void ReportFault(uint64_t until);

  void Multiply(const Gemm& product);

 private:
  struct Slab {
    std::byte* bytes = nullptr;
    CUevent emptied = nullptr;
  };

  explicit Stream(Gpu& gpu);

  std::optional<Fault> TakeFault(uint64_t until);

  Gpu& gpu_;
  CUstream handle_ = nullptr;

  std::mutex upload_mutex_;
  Slab slabs_[2];
  int slab_ = 0;
  uint64_t slab_used_ = 0;

  std::mutex fault_mutex_;
  Fault* ring_ = nullptr;
  Fault* ring_on_device_ = nullptr;
  FaultCounters* counters_ = nullptr;
  uint64_t faults_taken_ = 0;
  std::atomic<uint64_t> launches_ = 0;
  std::map<Stream*, uint64_t> awaited_;

  std::mutex blas_mutex_;
  std::unique_ptr<Blas> blas_;
};

}  // namespace keyrail::cuda
