// NVIDIA's libraries, which are opened at run time. The tables take their types and their
// versioned names from the toolkit's own headers.
#pragma once

#include <cuda.h>
#include <nvrtc.h>

#include <optional>
#include <span>
#include <string>

#include "keyrail/sdk/error.h"

namespace keyrail::cuda {

// One of the toolkit's libraries.
struct Component {
  const char* name;        // As in libNAME.so.
  const char* companions;  // How the names start of the files that it needs from its own folder.
  const char* variable;    // The setting that overrides the search.
};

inline constexpr Component kNvrtc = {"nvrtc", "libnvrtc-builtins.so", "KEYRAIL_CUDA_NVRTC"};
inline constexpr Component kCublas = {"cublas", "libcublasLt.so", "KEYRAIL_CUDA_CUBLAS"};
inline constexpr Component kCudnn = {"cudnn", "libcudnn_", "KEYRAIL_CUDA_CUDNN"};

// It stays open for good.
class Library {
 public:
  static Library OpenDriver();
  // The first of the major versions that is installed. There is none if the variable says `none`.
  // It fails if the variable names a file that cannot be opened.
  static std::optional<Library> Open(const Component& component, std::span<const int> majors);

  const std::string& path() const { return path_; }
  void* Find(const char* symbol) const;  // Null if it lacks the symbol.
  void* Require(const char* symbol) const;

 private:
  Library(void* handle, std::string path) : handle_(handle), path_(std::move(path)) {}

  void* handle_;
  std::string path_;
};

// An argument is expanded before it gets here, so `cuMemAlloc` becomes "cuMemAlloc_v2".
#define KEYRAIL_QUOTED(name) #name
#define KEYRAIL_DECLARE_ENTRY(name) decltype(&::name) name;
#define KEYRAIL_BIND_ENTRY(name) \
  table.name = reinterpret_cast<decltype(&::name)>(library.Require(KEYRAIL_QUOTED(name)));

// clang-format off
#define KEYRAIL_DRIVER_ENTRIES(X)                                                                 \
  X(cuInit) X(cuDriverGetVersion) X(cuGetErrorName) X(cuGetErrorString)                           \
  X(cuDeviceGetCount) X(cuDeviceGet) X(cuDeviceGetName) X(cuDeviceGetAttribute)                   \
  X(cuDevicePrimaryCtxRetain) X(cuCtxGetCurrent) X(cuCtxSetCurrent) X(cuCtxPushCurrent)           \
  X(cuCtxPopCurrent) X(cuMemAlloc) X(cuMemFree) X(cuMemGetInfo) X(cuMemHostAlloc)                 \
  X(cuMemcpyHtoDAsync) X(cuMemcpyDtoHAsync) X(cuMemcpyDtoDAsync) X(cuMemcpyPeerAsync)             \
  X(cuDeviceCanAccessPeer) X(cuCtxEnablePeerAccess)                                               \
  X(cuStreamCreate) X(cuStreamSynchronize) X(cuStreamWaitEvent)                                   \
  X(cuEventCreate) X(cuEventDestroy) X(cuEventRecord) X(cuEventQuery) X(cuEventSynchronize)       \
  X(cuModuleLoadData) X(cuModuleGetFunction) X(cuModuleUnload) X(cuLaunchKernel)                  \
  X(cuStreamBeginCapture) X(cuStreamEndCapture) X(cuGraphCreate) X(cuGraphDestroy)                \
  X(cuGraphAddKernelNode) X(cuGraphAddChildGraphNode) X(cuGraphInstantiate)                       \
  X(cuGraphExecKernelNodeSetParams) X(cuGraphLaunch) X(cuGraphExecDestroy)

#define KEYRAIL_NVRTC_ENTRIES(X)                                                                  \
  X(nvrtcVersion) X(nvrtcGetErrorString) X(nvrtcGetNumSupportedArchs) X(nvrtcGetSupportedArchs)   \
  X(nvrtcCreateProgram) X(nvrtcDestroyProgram) X(nvrtcCompileProgram) X(nvrtcGetProgramLogSize)   \
  X(nvrtcGetProgramLog) X(nvrtcGetCUBINSize) X(nvrtcGetCUBIN) X(nvrtcGetPTXSize) X(nvrtcGetPTX)
// clang-format on

struct Driver {
  KEYRAIL_DRIVER_ENTRIES(KEYRAIL_DECLARE_ENTRY)
  KEYRAIL_DECLARE_ENTRY(cuEventElapsedTime)

  static Driver From(const Library& library);
};

struct Nvrtc {
  KEYRAIL_NVRTC_ENTRIES(KEYRAIL_DECLARE_ENTRY)
  std::string path;

  static Nvrtc From(const Library& library);
};

// An environment variable, or the empty string.
std::string Setting(const char* variable);

// Set when the device starts.
inline constinit Driver driver = {};

[[noreturn]] void FailInDriver(CUresult result, const char* function);

// Calls a function of the driver, and throws if it fails.
#define KEYRAIL_CU(function, ...)                                                   \
  do {                                                                              \
    const CUresult outcome = ::keyrail::cuda::driver.function(__VA_ARGS__);         \
    if (outcome != CUDA_SUCCESS) ::keyrail::cuda::FailInDriver(outcome, #function); \
  } while (false)

}  // namespace keyrail::cuda
