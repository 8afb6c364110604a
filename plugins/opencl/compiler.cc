#include "plugins/opencl/compiler.h"

#include <algorithm>
#include <array>
#include <cstdlib>

#include "absl/strings/numbers.h"
#include "keyrail/sdk/value.h"
#include "plugins/opencl/chip.h"
#include "plugins/opencl/queue.h"

namespace keyrail::opencl {
namespace {

constexpr std::string_view kPreamble = R"(#pragma OPENCL FP_CONTRACT OFF
typedef char int8_t;
typedef short int16_t;
typedef int int32_t;
typedef long int64_t;
typedef uchar uint8_t;
typedef ushort uint16_t;
typedef uint uint32_t;
typedef ulong uint64_t;
#define KR_KERNEL(threads) __kernel __attribute__((reqd_work_group_size(threads, 1, 1))) void
#define KR_GROUP get_group_id(0)
#define KR_THREAD ((int)get_local_id(0))
#define KR_GLOBAL __global
#define KR_LOCAL __local
#define KR_SHARED __local
#define KR_CONSTANT __constant
#define KR_BARRIER() barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE)
#define KR_UNROLL _Pragma("unroll")
#define KR_VECTOR(name, type, lanes) typedef type name __attribute__((ext_vector_type(lanes)))
)";

// A processor's compiler vectorizes the portable conversions, and not these.
constexpr std::string_view kHalfConversions = R"(static inline float WidenHalf(ushort bits) {
  return as_float(as_uint(vload_half(0, (const half*)&bits)) | (uint)(bits & 0x8000) << 16);
}
static inline ushort NarrowToHalf(float x) {
  ushort bits;
  vstore_half_rte(x, 0, (half*)&bits);
  return bits | (as_uint(x) >> 16 & 0x8000);
}
#define KR_FROM_HALF(bits) WidenHalf(bits)
#define KR_TO_HALF(x) NarrowToHalf(x)
)";

struct Kernel {
  Owned<cl_kernel> handle;
  std::mutex mutex;  // Its arguments are its own state.
};

std::string OptionsFor(const Chip& chip) {
  const bool divides_exactly = (chip.Info<cl_device_fp_config>(CL_DEVICE_SINGLE_FP_CONFIG) &
                                CL_FP_CORRECTLY_ROUNDED_DIVIDE_SQRT) != 0;
  return Concat("-cl-std=CL1.2 -w",
                divides_exactly ? " -cl-fp32-correctly-rounded-divide-sqrt" : "");
}

int ThreadsFor(const Chip& chip) {
  constexpr size_t kPlenty = 1024;
  using Extents = std::array<size_t, 16>;  // Room for more dimensions than any driver has.
  const auto most =
      static_cast<int>(std::min({chip.Info<size_t>(CL_DEVICE_MAX_WORK_GROUP_SIZE),
                                 chip.Info<Extents>(CL_DEVICE_MAX_WORK_ITEM_SIZES)[0], kPlenty}));
  const char* chosen = std::getenv("KEYRAIL_OPENCL_THREADS");
  if (chosen == nullptr) return chip.is_processor() ? 1 : most;
  int threads = 0;
  if (!absl::SimpleAtoi(chosen, &threads) || threads < 1 || threads > most) {
    Fail(KR_ERROR_VALUE, "KEYRAIL_OPENCL_THREADS has to be from 1 to ", most, ", not '", chosen,
         "'");
  }
  return threads;
}

void Describe(const Chip& chip, KrDialect& dialect) {
  thread_local std::string identity;
  thread_local std::string preamble;
  const bool has_float64 = chip.HasExtension("cl_khr_fp64");
  dialect.threads = ThreadsFor(chip);
  identity = Concat(chip.Text(CL_DEVICE_NAME), " ", chip.Text(CL_DEVICE_VERSION), " ",
                    chip.Text(CL_DRIVER_VERSION), " ", OptionsFor(chip));
  preamble = Concat(has_float64 ? "#pragma OPENCL EXTENSION cl_khr_fp64 : enable\n" : "", kPreamble,
                    dialect.threads > 1 ? kHalfConversions : "");
  // Where it is not in the hardware, fma is very slow.
  if ((chip.Info<cl_device_fp_config>(CL_DEVICE_SINGLE_FP_CONFIG) & CL_FP_FMA) != 0) {
    preamble += "#define KR_FMA(a, b, c) fma(a, b, c)\n";
  }
  dialect.identity = identity.c_str();
  dialect.preamble = preamble.c_str();
  dialect.flags = has_float64 ? 0 : KR_DIALECT_NO_FLOAT64;
  dialect.units = static_cast<int32_t>(chip.Info<cl_uint>(CL_DEVICE_MAX_COMPUTE_UNITS));
  if (dialect.threads == 1 && chip.is_processor()) {
    dialect.vector_bytes = static_cast<int32_t>(
        chip.Info<cl_uint>(CL_DEVICE_NATIVE_VECTOR_WIDTH_FLOAT) * sizeof(float));
  }
}

void Build(const Chip& chip, cl_program program) {
  cl_device_id id = chip.id();
  const cl_int status =
      cl.clBuildProgram(program, 1, &id, OptionsFor(chip).c_str(), nullptr, nullptr);
  if (status == CL_SUCCESS || status == CL_OUT_OF_HOST_MEMORY) {
    return CheckStatus(status, "clBuildProgram");
  }
  // A driver whose assembler or linker refuses may give any status, and say why only in the log.
  size_t size = 0;
  KEYRAIL_CL(clGetProgramBuildInfo, program, id, CL_PROGRAM_BUILD_LOG, 0, nullptr, &size);
  std::string log(size, '\0');
  KEYRAIL_CL(clGetProgramBuildInfo, program, id, CL_PROGRAM_BUILD_LOG, size, log.data(), nullptr);
  Fail(KR_ERROR_DEVICE, FailureText(status, "clBuildProgram"), "\n", log);
}

template <typename T>
std::vector<T> ForEachDeviceOf(cl_program program, cl_program_info what) {
  size_t size = 0;
  KEYRAIL_CL(clGetProgramInfo, program, what, 0, nullptr, &size);
  std::vector<T> items(size / sizeof(T));
  KEYRAIL_CL(clGetProgramInfo, program, what, size, items.data(), nullptr);
  return items;
}

Value Compile(const Chip& chip, const char* source) {
  const Owned<cl_program> program(
      KEYRAIL_CL_CREATE(clCreateProgramWithSource, chip.context(), 1, &source, nullptr),
      cl.clReleaseProgram);
  Build(chip, program.get());
  const auto ids = ForEachDeviceOf<void*>(program.get(), CL_PROGRAM_DEVICES);
  const size_t index = std::ranges::find(ids, chip.id()) - ids.begin();
  // Some drivers write every device's binary, even where they are given a null.
  std::vector<std::string> images;
  for (const size_t size : ForEachDeviceOf<size_t>(program.get(), CL_PROGRAM_BINARY_SIZES)) {
    images.emplace_back(size, '\0');
  }
  std::vector<char*> places(images.size());
  std::ranges::transform(images, places.begin(), [](std::string& image) { return image.data(); });
  KEYRAIL_CL(clGetProgramInfo, program.get(), CL_PROGRAM_BINARIES, places.size() * sizeof(char*),
             places.data(), nullptr);
  return Value::Copy(StringValue(images.at(index)));
}

Kernel* Load(const Chip& chip, const unsigned char* image, size_t nbytes) {
  cl_device_id id = chip.id();
  const Owned<cl_program> program(KEYRAIL_CL_CREATE(clCreateProgramWithBinary, chip.context(), 1,
                                                    &id, &nbytes, &image, nullptr),
                                  cl.clReleaseProgram);
  Build(chip, program.get());
  return new Kernel{
      {KEYRAIL_CL_CREATE(clCreateKernel, program.get(), KR_CODEGEN_ENTRY), cl.clReleaseKernel}};
}

void Launch(Kernel& kernel, const KrLaunch& launch) {
  auto* queue = static_cast<cl_command_queue>(launch.stream);
  MakeRoom(queue);
  const std::lock_guard lock(kernel.mutex);
  for (int i = 0; i < launch.num_buffers; ++i) {
    KEYRAIL_CL(clSetKernelArg, kernel.handle.get(), i, sizeof(void*), &launch.buffers[i]);
  }
  KEYRAIL_CL(clSetKernelArg, kernel.handle.get(), launch.num_buffers,
             launch.num_numbers * sizeof(int64_t), launch.numbers);
  const size_t threads = launch.threads;
  const size_t total = launch.groups * threads;
  const cl_int status = cl.clEnqueueNDRangeKernel(queue, kernel.handle.get(), 1, nullptr, &total,
                                                  &threads, 0, nullptr, nullptr);
  // A kernel that needs many registers may not fit the group that the chip allows to others.
  if (threads > 1 && (status == CL_INVALID_WORK_GROUP_SIZE || status == CL_OUT_OF_RESOURCES)) {
    Fail(KR_ERROR_DEVICE, FailureText(status, "clEnqueueNDRangeKernel"), "; if groups of ", threads,
         " threads are too large for this chip, set KEYRAIL_OPENCL_THREADS to fewer");
  }
  CheckStatus(status, "clEnqueueNDRangeKernel");
}

}  // namespace

KrCodegenDef DefineCompiler() {
  KrCodegenDef def = {.size = sizeof(def)};
  def.describe = [](const KrDevice* device, KrDialect* dialect) {
    return Protect([&] { Describe(Chip::Of(device), *dialect); });
  };
  def.compile = [](const KrDevice* device, const char* source, KrValue* image) {
    return Protect([&] { *image = Compile(Chip::Of(device), source).Release(); });
  };
  def.load = [](const KrDevice* device, const void* image, uint64_t nbytes, void** kernel) {
    return Protect([&] {
      *kernel = Load(Chip::Of(device), static_cast<const unsigned char*>(image), nbytes);
    });
  };
  def.launch = [](const KrDevice* /*device*/, void* kernel, const KrLaunch* launch) {
    return Protect([&] { Launch(*static_cast<Kernel*>(kernel), *launch); });
  };
  // The driver keeps a kernel for as long as queued work needs it.
  def.unload = [](const KrDevice* /*device*/, void* kernel) {
    delete static_cast<Kernel*>(kernel);
  };
  return def;
}

}  // namespace keyrail::opencl
