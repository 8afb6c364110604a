#include "plugins/cuda/compiler.h"

#include <algorithm>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_join.h"

namespace keyrail::cuda {
namespace {

// With no fused multiply-add unless the code asks for one, arithmetic rounds as on the CPU.
constexpr const char* kOptions[] = {"--std=c++17", "--device-as-default-execution-space",
                                    "--fmad=false", "--disable-warnings"};

// NVRTC has the other math functions built in, and needs no header. The hardware's conversions of
// float16 may drop the sign of a NaN. Unless it is told that one block is enough for a
// multiprocessor, the assembler spills registers to fit more.
constexpr char kPreamble[] = R"cuda(typedef signed char int8_t;
typedef short int16_t;
typedef int int32_t;
typedef long long int64_t;
typedef unsigned char uint8_t;
typedef unsigned short uint16_t;
typedef unsigned uint32_t;
typedef unsigned long long uint64_t;
#define INFINITY __int_as_float(0x7F800000)
#define NAN __int_as_float(0x7FC00000)
#define KR_KERNEL(threads) extern "C" __global__ void __launch_bounds__(threads, 1)
#define KR_FUNCTION static __device__ __forceinline__
#define KR_NUMBERS const __grid_constant__
#define KR_GROUP blockIdx.x
#define KR_THREAD ((int)threadIdx.x)
#define KR_SHARED __shared__
#define KR_BARRIER() __syncthreads()
#define KR_SHUFFLE(word, lane) __shfl_sync(0xFFFFFFFFU, (uint32_t)(word), (int)(lane))
#define KR_UNROLL _Pragma("unroll")
KR_FUNCTION bool isnormal(float x) { return isfinite(x) && fabs(x) >= 0x1p-126F; }
KR_FUNCTION bool isnormal(double x) { return isfinite(x) && fabs(x) >= 0x1p-1022; }
KR_FUNCTION float WidenHalf(const uint16_t bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return copysign(value, __int_as_float((uint32_t)bits << 16));
}
KR_FUNCTION uint16_t NarrowToHalf(const float value) {
  uint16_t bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  return bits | (__float_as_int(value) >> 16 & 0x8000);
}
#define KR_FROM_HALF(bits) WidenHalf(bits)
#define KR_TO_HALF(x) NarrowToHalf(x)
)cuda";

}  // namespace

Compiler::Compiler(Nvrtc nvrtc) : nvrtc_(std::move(nvrtc)) {
  int major = 0;
  int minor = 0;
  int count = 0;
  CheckResult(nvrtc_.nvrtcVersion(&major, &minor));
  version_ = Concat(major, ".", minor);
  CheckResult(nvrtc_.nvrtcGetNumSupportedArchs(&count));
  capabilities_.resize(count);
  CheckResult(nvrtc_.nvrtcGetSupportedArchs(capabilities_.data()));
}

void Compiler::Describe(int capability, KrDialect& dialect) const {
  thread_local std::string identity;
  identity = Concat(nvrtc_.path, " ", version_, " ", absl::StrJoin(kOptions, " "), " ",
                    TargetFor(capability));
  dialect.identity = identity.c_str();
  dialect.preamble = kPreamble;
  dialect.threads = 256;
  dialect.warp = 32;
}

std::string Compiler::TargetFor(int capability) const {
  const auto beyond = std::ranges::upper_bound(capabilities_, capability);
  if (beyond == capabilities_.begin()) return "";
  return Concat(beyond[-1] == capability ? "sm_" : "compute_", beyond[-1]);
}

std::string Compiler::Compile(const char* source, int capability) const {
  const std::string target = TargetFor(capability);
  if (target.empty()) {
    Fail(KR_ERROR_DEVICE, "NVRTC ", version_, " cannot compile for compute capability ",
         capability / 10, ".", capability % 10, "; `pip install nvidia-cuda-nvrtc-cu12`");
  }
  nvrtcProgram program = nullptr;
  CheckResult(nvrtc_.nvrtcCreateProgram(&program, source, "keyrail.cu", 0, nullptr, nullptr));
  const absl::Cleanup destroy = [&] { nvrtc_.nvrtcDestroyProgram(&program); };
  const auto output = [&](auto get_size, auto get) {
    size_t size = 0;
    CheckResult(get_size(program, &size));
    std::string bytes(size, '\0');
    CheckResult(get(program, bytes.data()));
    return bytes;
  };

  const std::string architecture = "--gpu-architecture=" + target;
  std::vector<const char*> options(std::begin(kOptions), std::end(kOptions));
  options.push_back(architecture.c_str());
  const nvrtcResult result =
      nvrtc_.nvrtcCompileProgram(program, static_cast<int>(options.size()), options.data());
  if (result != NVRTC_SUCCESS) {
    Fail(KR_ERROR_DEVICE, "NVRTC ", version_, " failed with ", nvrtc_.nvrtcGetErrorString(result),
         " for ", target, ":\n",
         output(nvrtc_.nvrtcGetProgramLogSize, nvrtc_.nvrtcGetProgramLog).c_str());
  }
  return target.starts_with("sm_") ? output(nvrtc_.nvrtcGetCUBINSize, nvrtc_.nvrtcGetCUBIN)
                                   : output(nvrtc_.nvrtcGetPTXSize, nvrtc_.nvrtcGetPTX);
}

void Compiler::CheckResult(nvrtcResult result) const {
  if (result == NVRTC_SUCCESS) return;
  Fail(KR_ERROR_DEVICE, "NVRTC failed with ", nvrtc_.nvrtcGetErrorString(result));
}

}  // namespace keyrail::cuda
