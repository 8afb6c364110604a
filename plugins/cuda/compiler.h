// CUDA C++ as the generator's dialect, and NVRTC as its compiler.
#pragma once

#include <string>
#include <vector>

#include "keyrail/codegen.h"
#include "plugins/cuda/libraries.h"

namespace keyrail::cuda {

class Compiler {
 public:
  explicit Compiler(Nvrtc nvrtc);

  // Both are for a compute capability, such as 90. The dialect's strings last until this thread
  // calls again.
  void Describe(int capability, KrDialect& dialect) const;
  // Machine code, or for a GPU that NVRTC does not know, PTX that the driver compiles.
  std::string Compile(const char* source, int capability) const;

  const std::string& version() const { return version_; }
  const std::string& path() const { return nvrtc_.path; }

 private:
  // Empty if the GPU is too old for this NVRTC.
  std::string TargetFor(int capability) const;
  void CheckResult(nvrtcResult result) const;

  Nvrtc nvrtc_;
  std::string version_;
  std::vector<int> capabilities_;  // Ascending.
};

}  // namespace keyrail::cuda
