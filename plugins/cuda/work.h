// What a stream is given to do: launches of generated kernels, and calls of NVIDIA's libraries.
#pragma once

#include <array>
#include <functional>
#include <memory>
#include <variant>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "plugins/cuda/gpu.h"

namespace keyrail::cuda {

// A generated kernel, loaded in a GPU's context.
class Kernel {
 public:
  // The context has to be current.
  Kernel(Gpu& gpu, std::string_view image);
  Kernel(const Kernel&) = delete;
  Kernel& operator=(const Kernel&) = delete;
  // It waits for the GPU, since launches may still be queued.
  ~Kernel();

  CUfunction function() const { return function_; }

 private:
  Gpu& gpu_;
  CUmodule module_ = nullptr;
  CUfunction function_ = nullptr;
};

// A launch in the driver's terms. It borrows the arrays of `launch`.
class KernelParameters {
 public:
  KernelParameters(const Kernel& kernel, const KrLaunch& launch);
  KernelParameters(const KernelParameters&) = delete;
  KernelParameters& operator=(const KernelParameters&) = delete;

  const CUDA_KERNEL_NODE_PARAMS* node() const { return &node_; }
  void Launch(CUstream stream) const;

 private:
  absl::InlinedVector<void*, 32> arguments_;
  CUDA_KERNEL_NODE_PARAMS node_ = {};
};

// A launch that is kept for later.
struct KeptLaunch {
  KeptLaunch(std::shared_ptr<const Kernel> loaded, const KrLaunch& launch);

  bool operator==(const KeptLaunch&) const = default;
  KernelParameters Parameters() const;

  std::shared_ptr<const Kernel> kernel;
  int64_t groups;
  int32_t threads;
  std::vector<void*> buffers;
  std::vector<int64_t> numbers;
};

// Two calls with the same problem and addresses do the same.
struct LibraryCall {
  // Its first number tells the functions apart.
  enum Function : int64_t { kProduct, kConvolution };

  std::vector<int64_t> problem;
  std::array<const void*, 4> addresses;
  // It may be given a stream that is being captured.
  std::function<void(CUstream)> run;
};

using Work = std::variant<KeptLaunch, LibraryCall>;

void Enqueue(const Work& work, CUstream stream);

}  // namespace keyrail::cuda
