#include "plugins/opencl/loader.h"

#include <dlfcn.h>

#include <cstdlib>

namespace keyrail::opencl {
namespace {

const char* NameOf(cl_int status) {
#define KEYRAIL_CASE(name) \
  case name:               \
    return #name;
  switch (status) {
    KEYRAIL_CASE(CL_DEVICE_NOT_AVAILABLE)
    KEYRAIL_CASE(CL_COMPILER_NOT_AVAILABLE)
    KEYRAIL_CASE(CL_MEM_OBJECT_ALLOCATION_FAILURE)
    KEYRAIL_CASE(CL_OUT_OF_RESOURCES)
    KEYRAIL_CASE(CL_OUT_OF_HOST_MEMORY)
    KEYRAIL_CASE(CL_BUILD_PROGRAM_FAILURE)
    KEYRAIL_CASE(CL_EXEC_STATUS_ERROR_FOR_EVENTS_IN_WAIT_LIST)
    KEYRAIL_CASE(CL_INVALID_BINARY)
    KEYRAIL_CASE(CL_INVALID_BUFFER_SIZE)
    KEYRAIL_CASE(CL_INVALID_COMMAND_QUEUE)
    KEYRAIL_CASE(CL_INVALID_WORK_GROUP_SIZE)
    default:
      return "an error";
  }
#undef KEYRAIL_CASE
}

}  // namespace

void OpenLoader() {
  const char* chosen = std::getenv("KEYRAIL_OPENCL_LOADER");
  const char* file = chosen != nullptr && chosen[0] != '\0' ? chosen : "libOpenCL.so.1";
  void* library = dlopen(file, RTLD_NOW | RTLD_LOCAL);
  if (library == nullptr) {
    Fail(KR_ERROR_DEVICE, "OpenCL's loader cannot be opened (", dlerror(),
         "); install a driver, or set KEYRAIL_OPENCL_LOADER to the file libOpenCL.so.1");
  }
  const auto find = [&](const char* name) {
    void* entry = dlsym(library, name);
    if (entry == nullptr) Fail(KR_ERROR_DEVICE, file, " lacks OpenCL 1.2's ", name);
    return entry;
  };
#define KEYRAIL_BIND_ENTRY(name) cl.name = reinterpret_cast<decltype(&::name)>(find(#name));
  KEYRAIL_OPENCL_ENTRIES(KEYRAIL_BIND_ENTRY)
#undef KEYRAIL_BIND_ENTRY
}

std::string FailureText(cl_int status, const char* function) {
  return Concat(function, " failed with ", NameOf(status), " (", status, ")");
}

void CheckStatus(cl_int status, const char* function) {
  if (status == CL_SUCCESS) return;
  const bool lacks_memory = status == CL_MEM_OBJECT_ALLOCATION_FAILURE ||
                            status == CL_OUT_OF_HOST_MEMORY || status == CL_INVALID_BUFFER_SIZE;
  Fail(lacks_memory ? KR_ERROR_MEMORY : KR_ERROR_DEVICE, FailureText(status, function));
}

}  // namespace keyrail::opencl
