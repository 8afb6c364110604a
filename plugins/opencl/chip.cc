#include "plugins/opencl/chip.h"

#include <algorithm>

#include "absl/base/no_destructor.h"

namespace keyrail::opencl {
namespace {

std::vector<Chip>& Chips() {
  static absl::NoDestructor<std::vector<Chip>> chips;
  return *chips;
}

// Having none is an error to OpenCL.
template <typename Id, typename List>
std::vector<Id> ListIds(const List& list) {
  cl_uint count = 0;
  if (list(0, nullptr, &count) != CL_SUCCESS || count == 0) return {};
  std::vector<Id> ids(count);
  CheckStatus(list(count, ids.data(), nullptr), "listing drivers and devices");
  return ids;
}

}  // namespace

int Chip::FindAll() {
  OpenLoader();
  const auto platforms = ListIds<cl_platform_id>(cl.clGetPlatformIDs);
  if (platforms.empty()) {
    Fail(KR_ERROR_DEVICE, "no OpenCL driver is installed; get your chip's, or PoCL for the CPU");
  }
  std::vector<Chip> chips;
  std::string reasons;
  for (cl_platform_id driver : platforms) {
    const auto platform = std::make_shared<Platform>();
    for (cl_device_id id :
         ListIds<cl_device_id>([&](cl_uint room, cl_device_id* ids, cl_uint* count) {
           return cl.clGetDeviceIDs(driver, CL_DEVICE_TYPE_ALL, room, ids, count);
         })) {
      const Chip chip(id, platform);
      // One broken driver must not hide the devices of the others.
      std::string name = "a device";
      std::string reason;
      if (KrError* error = Protect([&] {
            name = chip.Text(CL_DEVICE_NAME);
            reason = chip.WhyUnfit();
          })) {
        reason = Concat("does not answer: ", Error(error).what());
      }
      if (!reason.empty()) {
        reasons += Concat("; ", name, " ", reason);
        continue;
      }
      platform->devices.push_back(id);
      chips.push_back(chip);
    }
  }
  if (chips.empty()) Fail(KR_ERROR_DEVICE, "the OpenCL drivers have no usable device", reasons);
  std::ranges::stable_partition(chips, [](const Chip& chip) { return !chip.is_processor(); });
  Chips() = std::move(chips);
  return static_cast<int>(Chips().size());
}

Chip& Chip::Of(const KrDevice* device) { return Chips()[device->index]; }

std::string Chip::WhyUnfit() const {
  const std::string version = Text(CL_DEVICE_VERSION);
  if (version.starts_with("OpenCL 1.0") || version.starts_with("OpenCL 1.1")) {
    return "is older than OpenCL 1.2";
  }
  if (Info<cl_bool>(CL_DEVICE_AVAILABLE) == CL_FALSE) return "is not available";
  if (Info<cl_bool>(CL_DEVICE_COMPILER_AVAILABLE) == CL_FALSE) return "has no compiler";
  if (Info<cl_bool>(CL_DEVICE_ENDIAN_LITTLE) == CL_FALSE) return "is big-endian";
  if (Text(CL_DEVICE_PROFILE) != "FULL_PROFILE" && !HasExtension("cles_khr_int64")) {
    return "has no 64-bit integers";
  }
  // Only the embedded profile allows less.
  if (Info<size_t>(CL_DEVICE_MAX_PARAMETER_SIZE) < 1024) return "takes under 1 KiB of arguments";
  if (Info<cl_ulong>(CL_DEVICE_LOCAL_MEM_SIZE) < 16 << 10)
    return "has under 16 KiB of local memory";
  return "";
}

cl_context Chip::context() const {
  const std::lock_guard lock(platform_->mutex);
  if (platform_->context == nullptr) {
    const cl_context_properties properties[] = {
        CL_CONTEXT_PLATFORM,
        reinterpret_cast<cl_context_properties>(Info<void*>(CL_DEVICE_PLATFORM)), 0};
    platform_->context = KEYRAIL_CL_CREATE(clCreateContext, properties, platform_->devices.size(),
                                           platform_->devices.data(), nullptr, nullptr);
  }
  return platform_->context;
}

cl_command_queue Chip::allocating_queue() {
  cl_context shared = context();
  const std::lock_guard lock(platform_->mutex);
  if (allocating_queue_ == nullptr) {
    allocating_queue_ = KEYRAIL_CL_CREATE(clCreateCommandQueue, shared, id_, 0);
  }
  return allocating_queue_;
}

std::string Chip::Text(cl_device_info what) const {
  size_t size = 0;
  KEYRAIL_CL(clGetDeviceInfo, id_, what, 0, nullptr, &size);
  std::string text(size, '\0');
  KEYRAIL_CL(clGetDeviceInfo, id_, what, size, text.data(), nullptr);
  return text.substr(0, text.find('\0'));
}

}  // namespace keyrail::opencl
