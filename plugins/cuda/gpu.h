// One GPU and its context.
#pragma once

#include <atomic>
#include <mutex>
#include <span>
#include <vector>

#include "plugins/cuda/compiler.h"

namespace keyrail::cuda {

inline constexpr char kDevice[] = "cuda";

// Starts the driver and opens NVRTC. Returns the number of GPUs.
int StartDriver();
int DriverVersion();
// The major versions of the toolkit that the driver can run, from the best one for these GPUs on.
std::span<const int> ToolkitMajors();
const Compiler& TheCompiler();

// Immortal.
class Gpu {
 public:
  // The driver has to have started.
  static Gpu& Of(const KrDevice* device);

  explicit Gpu(int index);

  int index() const { return index_; }
  const std::string& name() const { return name_; }
  int capability() const { return capability_; }  // 90 for 9.0.
  int multiprocessors() const { return multiprocessors_; }

  // The primary one, which the CUDA runtime uses too. It is retained on first use.
  CUcontext context();

  // These three need the context to be current.
  // A blocking stream, which is never destroyed.
  CUstream NewStream();
  // Waits for those streams. Waiting for the context would break any capture that is under way.
  void AwaitStreams();
  // Lets this GPU's copies reach the other's memory directly, if the hardware can.
  void Reach(Gpu& other);

  // For what takes device memory behind the allocator's back, whose cache may hold all that is
  // free.
  template <typename Body>
  void RetryIfFull(const Body& body) const {
    try {
      return body();
    } catch (const Error& error) {
      if (error.code() != KR_ERROR_MEMORY) throw;
    }
    EmptyCache();
    body();
  }

  struct Counts {
    std::atomic<int64_t> cublas_calls = 0;
    std::atomic<int64_t> cudnn_calls = 0;
    std::atomic<int64_t> graphs_built = 0;
    std::atomic<int64_t> graph_launches = 0;
    std::atomic<int64_t> blocks_freed = 0;
  };
  Counts& counts() { return counts_; }

 private:
  void EmptyCache() const;

  int index_;
  CUdevice device_ = 0;
  std::string name_;
  int capability_ = 0;
  int multiprocessors_ = 0;
  std::atomic<CUcontext> context_ = nullptr;
  Counts counts_;

  std::mutex mutex_;
  std::vector<CUstream> streams_;
  std::vector<const Gpu*> peers_;  // Those that `Reach` has tried.
};

// Makes a GPU's context current while it lives. The current device of the CUDA runtime, and so of
// PyTorch and CuPy, is afterwards what it was before.
class ContextScope {
 public:
  explicit ContextScope(Gpu& gpu);
  ContextScope(const ContextScope&) = delete;
  ContextScope& operator=(const ContextScope&) = delete;
  ~ContextScope();

 private:
  bool pushed_ = false;
};

}  // namespace keyrail::cuda
