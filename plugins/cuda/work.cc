#include "plugins/cuda/work.h"

namespace keyrail::cuda {

Kernel::Kernel(Gpu& gpu, std::string_view image) : gpu_(gpu) {
  // The driver wants PTX to end with a null, and machine code to be aligned.
  std::vector<uint64_t> copy(image.size() / sizeof(uint64_t) + 1);
  image.copy(reinterpret_cast<char*>(copy.data()), image.size());
  gpu.RetryIfFull([&] {
    KEYRAIL_CU(cuModuleLoadData, &module_, copy.data());
    if (const CUresult result = driver.cuModuleGetFunction(&function_, module_, KR_CODEGEN_ENTRY)) {
      driver.cuModuleUnload(module_);
      FailInDriver(result, "cuModuleGetFunction");
    }
  });
}

Kernel::~Kernel() {
  api->error_free(Protect([&] {
    const ContextScope scope(gpu_);
    gpu_.AwaitStreams();
    driver.cuModuleUnload(module_);
  }));
}

KernelParameters::KernelParameters(const Kernel& kernel, const KrLaunch& launch) {
  for (int i = 0; i < launch.num_buffers; ++i) {
    arguments_.push_back(const_cast<void**>(&launch.buffers[i]));
  }
  arguments_.push_back(const_cast<int64_t*>(launch.numbers));
  node_.func = kernel.function();
  node_.gridDimX = static_cast<unsigned>(launch.groups);
  node_.blockDimX = static_cast<unsigned>(launch.threads);
  node_.gridDimY = node_.gridDimZ = node_.blockDimY = node_.blockDimZ = 1;
  node_.kernelParams = arguments_.data();
}

void KernelParameters::Launch(CUstream stream) const {
  KEYRAIL_CU(cuLaunchKernel, node_.func, node_.gridDimX, 1, 1, node_.blockDimX, 1, 1, 0, stream,
             node_.kernelParams, nullptr);
}

KeptLaunch::KeptLaunch(std::shared_ptr<const Kernel> loaded, const KrLaunch& launch)
    : kernel(std::move(loaded)),
      groups(launch.groups),
      threads(launch.threads),
      buffers(launch.buffers, launch.buffers + launch.num_buffers),
      numbers(launch.numbers, launch.numbers + launch.num_numbers) {}

KernelParameters KeptLaunch::Parameters() const {
  return {*kernel,
          {.groups = groups,
           .threads = threads,
           .num_buffers = static_cast<int32_t>(buffers.size()),
           .buffers = buffers.data(),
           .numbers = numbers.data()}};
}

void Enqueue(const Work& work, CUstream stream) {
  const auto* launch = std::get_if<KeptLaunch>(&work);
  launch != nullptr ? launch->Parameters().Launch(stream) : std::get<LibraryCall>(work).run(stream);
}

}  // namespace keyrail::cuda
