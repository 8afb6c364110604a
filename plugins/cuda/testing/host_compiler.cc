#include "plugins/cuda/testing/host_compiler.h"

#include <dlfcn.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <sstream>
#include <vector>

#include "plugins/cuda/testing/machine.h"
#include "plugins/cuda/testing/threads.h"

namespace keyrail::stand_in {
namespace {

// What NVRTC has built in. It includes no header, since reading those would take most of the time.
constexpr char kBuiltIns[] = R"cuda(
struct Hardware {
  unsigned thread, block;
  void (*barrier)();
  unsigned (*shuffle)(unsigned, unsigned, int);
};
extern "C" { Hardware* hardware; }
struct Index { unsigned x; };
#define threadIdx (Index{hardware->thread})
#define blockIdx (Index{hardware->block})
#define __syncthreads hardware->barrier
#define __shfl_sync hardware->shuffle
#define __shared__ static
#define __device__
#define __forceinline__
#define __grid_constant__
#define __global__
#define __launch_bounds__(threads, blocks) Nothing(); \
  extern "C" const int most_threads = threads; extern "C" void
#define __int_as_float(x) __builtin_bit_cast(float, (int)(x))
#define __float_as_int(x) __builtin_bit_cast(int, (float)(x))
#define ONE(g) inline float g(float x) { return __builtin_##g##f(x); } \
  inline double g(double x) { return __builtin_##g(x); }
#define TWO(g) inline float g(float x, float y) { return __builtin_##g##f(x, y); } \
  inline double g(double x, double y) { return __builtin_##g(x, y); }
ONE(acos) ONE(acosh) ONE(asin) ONE(asinh) ONE(atan) ONE(atanh) ONE(cbrt) ONE(ceil) ONE(cos)
ONE(cosh) ONE(erf) ONE(erfc) ONE(exp) ONE(exp2) ONE(expm1) ONE(fabs) ONE(floor) ONE(lgamma) ONE(log)
ONE(log10) ONE(log1p) ONE(log2) ONE(rint) ONE(round) ONE(sin) ONE(sinh) ONE(sqrt) ONE(tan) ONE(tanh)
ONE(tgamma) ONE(trunc)
TWO(atan2) TWO(copysign) TWO(fmax) TWO(fmin) TWO(fmod) TWO(hypot) TWO(nextafter) TWO(pow)
TWO(remainder)
#undef ONE
#undef TWO
inline float fma(float x, float y, float z) { return __builtin_fmaf(x, y, z); }
inline double fma(double x, double y, double z) { return __builtin_fma(x, y, z); }
inline float ldexp(float x, int n) { return __builtin_ldexpf(x, n); }
inline double ldexp(double x, int n) { return __builtin_ldexp(x, n); }
inline float frexp(float x, int* n) { return __builtin_frexpf(x, n); }
inline double frexp(double x, int* n) { return __builtin_frexp(x, n); }
inline int ilogb(float x) { return __builtin_ilogbf(x); }
inline int ilogb(double x) { return __builtin_ilogb(x); }
#define isfinite __builtin_isfinite
#define isinf __builtin_isinf
#define isnan __builtin_isnan
#define signbit(x) (__builtin_signbit(x) != 0)

// The only assembly is the pair of conversions of float16. Like the hardware, they give one NaN.
inline void Assembly(const unsigned short& bits, float& value) {
  value = __builtin_bit_cast(_Float16, bits);
  if (value != value) value = __int_as_float(0x7FFFFFFF);
}
inline void Assembly(unsigned short& bits, const float& value) {
  bits = value != value ? 0x7FFF : __builtin_bit_cast(unsigned short, (_Float16)value);
}
#define asm(...) Assembly(bits, value)
#line 1
)cuda";

constexpr char kEntryPoints[] = R"cuda(
template <typename... Parameters>
struct Caller {
  Caller(Parameters... values) { keyrail_kernel(values...); }
  static void Call(void** places) { int i = 0; Caller{*(Parameters*)places[i++]...}; }
  static constexpr unsigned long kSizes[] = {sizeof(Parameters)..., 0};
};
template <typename... Parameters>
Caller<Parameters...> CallerOf(void (*)(Parameters...));
using TheCaller = decltype(CallerOf(keyrail_kernel));
extern "C" void call(void** places) { TheCaller::Call(places); }
extern "C" const unsigned long* const parameter_sizes = TheCaller::kSizes;
)cuda";

class TemporaryFile {
 public:
  explicit TemporaryFile(std::string_view contents = "") {
    static std::atomic<int> count = 0;
    path_ = std::filesystem::temp_directory_path() /
            ("stand-in-" + std::to_string(getpid()) + "-" + std::to_string(++count));
    std::ofstream(path_, std::ios::binary) << contents;
  }
  ~TemporaryFile() { unlink(path()); }

  const char* path() const { return path_.c_str(); }
  std::string Read() const { return (std::ostringstream() << std::ifstream(path_).rdbuf()).str(); }

 private:
  std::string path_;
};

}  // namespace

std::string CompileForHost(const std::string& source, std::string& log) {
  const TemporaryFile input(kBuiltIns + source + kEntryPoints);
  const TemporaryFile output;
  const TemporaryFile messages;
  // A GPU refuses a misaligned access, which the host would let pass.
  constexpr char kScript[] =
      R"("${STAND_IN_COMPILER:-c++}" -std=c++17 -O0 -w -Wno-narrowing -fno-exceptions -pipe )"
      R"(-ffp-contract=off -fsanitize=alignment -fsanitize-undefined-trap-on-error -shared -fPIC )"
      R"(-fno-gnu-unique -nostdlib -Wl,-Bsymbolic -xc++ "$0" -o "$1" -lm -lgcc 2>"$2")";
  const char* words[] = {"sh",   "-c", kScript, input.path(), output.path(), messages.path(),
                         nullptr};
  pid_t child = 0;
  int status = 0;
  if (posix_spawnp(&child, "sh", nullptr, nullptr, const_cast<char**>(words), environ) != 0) {
    Die("cannot start a shell");
  }
  while (waitpid(child, &status, 0) < 0 && errno == EINTR) {
  }
  log = messages.Read();
  return status == 0 ? output.Read() : "";
}

HostKernel::HostKernel(std::string_view library)
    : handle_(dlopen(TemporaryFile(library).path(), RTLD_NOW | RTLD_LOCAL)) {
  if (handle_ == nullptr) Die(dlerror());
  *static_cast<Hardware**>(dlsym(handle_, "hardware")) = &hardware;
}

HostKernel::~HostKernel() { dlclose(handle_); }

uint32_t HostKernel::most_threads() const {
  return *static_cast<const int*>(dlsym(handle_, "most_threads"));
}

std::function<void()> HostKernel::Bind(void* const* parameters, uint32_t blocks,
                                       uint32_t threads) const {
  std::vector<std::vector<char>> copies;
  for (const size_t* size = *static_cast<const size_t**>(dlsym(handle_, "parameter_sizes"));
       *size != 0; ++size, ++parameters) {
    copies.emplace_back(static_cast<char*>(*parameters), static_cast<char*>(*parameters) + *size);
  }
  const auto call = reinterpret_cast<void (*)(const void**)>(dlsym(handle_, "call"));
  return [=] {
    std::vector<const void*> places;
    places.reserve(copies.size());
    for (const std::vector<char>& copy : copies) places.push_back(copy.data());
    RunGrid(blocks, threads, [&] { call(places.data()); });
  };
}

}  // namespace keyrail::stand_in
