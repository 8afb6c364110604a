// Convolutions by cuDNN, which is opened when the first is needed.
#pragma once

#include <map>

#include "plugins/cuda/work.h"

namespace keyrail::cuda {

// Of three contiguous tensors, over two or three axes: the image (batch, channels, ...), the weight
// (outputs, channels / groups, ...) and the output (batch, outputs, ...).
struct Convolution {
  enum Role : uint8_t { kImage, kWeight, kOutput };

  Role result;  // The one that is computed from the other two.
  KrDType dtype;
  int groups;
  std::array<std::vector<int>, 3> shapes;  // By role.
  std::vector<int> padding;                // The same at both ends.
  std::vector<int> strides;
  std::vector<int> dilations;
};

// A handle for one stream's calls, which must not overlap. It is never destroyed.
class Dnn {
 public:
  struct Plan;

  // Null if cuDNN is not installed, or cannot run on this GPU. The context has to be current.
  static std::unique_ptr<Dnn> Start(Gpu& gpu);

  // Declines what cuDNN does not support.
  std::shared_ptr<const Plan> PlanFor(const Convolution& convolution);
  static int64_t WorkspaceBytes(const Plan& plan);
  // The addresses are by role, and then the workspace's. It may add to the result.
  LibraryCall CallOf(std::shared_ptr<const Plan> plan, std::array<const void*, 4> addresses,
                     bool accumulate);

 private:
  std::shared_ptr<const Plan> MakePlan(const Convolution& convolution,
                                       std::vector<int64_t> problem) const;

  std::mutex mutex_;
  void* handle_ = nullptr;
  CUstream stream_ = nullptr;
  std::map<std::vector<int64_t>, std::shared_ptr<const Plan>> plans_;  // Null if unsupported.
};

}  // namespace keyrail::cuda
