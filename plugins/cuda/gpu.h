// One GPU: its context, and the kernels that are loaded in it.
#pragma once

#include <mutex>
#include <shared_mutex>
#include <utility>

#include "libs/hash_table/hash_table.h"
#include "plugins/cuda/compiler.h"

namespace keyrail::cuda {

inline constexpr char kDevice[] = "cuda";

// Starts the driver and opens NVRTC. Returns the number of GPUs.
int StartDriver();
int DriverVersion();

// Immortal.
class Gpu {
 public:
  // The driver has to have started.
  static Gpu& Of(const KrDevice* device);

  explicit Gpu(int index);

  int index() const { return index_; }
  const std::string& name() const { return name_; }
  int capability() const { return capability_; }  // 90 for 9.0.

  // The primary one, which the CUDA runtime uses too. It is retained on first use.
  CUcontext context();
  // Compiles and loads it on first use. The context has to be current.
  CUfunction Function(const Settings& settings);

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

 private:
  void EmptyCache() const;

  int index_;
  CUdevice device_ = 0;
  std::string name_;
  int capability_ = 0;
  std::atomic<CUcontext> context_ = nullptr;
  std::mutex loading_;
  std::shared_mutex functions_mutex_;
  HashMap<std::pair<uint64_t, uint64_t>, CUfunction> functions_;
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

const Compiler& TheCompiler();

}  // namespace keyrail::cuda
