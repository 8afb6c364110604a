// A stream, with what its work needs: pinned memory for uploads, cuBLAS and cuDNN.
#pragma once

#include <memory>
#include <mutex>
#include <optional>

#include "plugins/cuda/batcher.h"
#include "plugins/cuda/blas.h"
#include "plugins/cuda/dnn.h"

namespace keyrail::cuda {

// Immortal: one that is closed goes to a pool, still running what was queued. It is a blocking
// stream, so work on CUDA's legacy default stream is ordered with it.
// Every method but `Open` needs the GPU's context to be current.
class Stream {
 public:
  static Stream& Of(void* handle) { return *static_cast<Stream*>(handle); }
  static Stream& Open(Gpu& gpu);
  void Close();

  Gpu& gpu() const { return gpu_; }
  Batcher& batcher() { return batcher_; }
  // Ask for it anew for each use, since asking queues the work that was held back.
  CUstream Handle() { return batcher_.Flushed(); }
  // The number by which other libraries know it. It queues nothing.
  int64_t number() const { return reinterpret_cast<int64_t>(handle_); }

  // It has read `from` when it returns, and waits only if the pinned memory is full.
  void Upload(CUdeviceptr to, const std::byte* from, uint64_t nbytes);

  // Each declines the call if its library is not installed, or cannot run on this GPU.
  Blas& blas() { return Start(blas_); }
  Dnn& dnn() { return Start(dnn_); }

 private:
  struct Slab {
    std::byte* bytes = nullptr;
    CUevent emptied = nullptr;
  };

  explicit Stream(Gpu& gpu) : gpu_(gpu), handle_(gpu.NewStream()), batcher_(gpu, handle_) {}

  template <typename Session>
  Session& Start(std::optional<std::unique_ptr<Session>>& session) {
    const std::lock_guard lock(libraries_mutex_);
    if (!session) {
      api->yield();
      gpu_.RetryIfFull([&] { session = Session::Start(gpu_); });
    }
    if (*session == nullptr) Fail(KR_ERROR_DECLINED, "the library is not there for this GPU");
    return **session;
  }

  Gpu& gpu_;
  CUstream handle_;
  Batcher batcher_;

  std::mutex upload_mutex_;
  Slab slabs_[2];
  int slab_ = 0;
  uint64_t slab_used_ = 0;

  std::mutex libraries_mutex_;
  std::optional<std::unique_ptr<Blas>> blas_;
  std::optional<std::unique_ptr<Dnn>> dnn_;
};

}  // namespace keyrail::cuda
