// OpenCL's loader, which finds the installed drivers. It is opened at run time.
#pragma once

#define CL_TARGET_OPENCL_VERSION 120
#include <CL/cl.h>

#include <memory>

#include "keyrail/sdk/error.h"

namespace keyrail::opencl {

// clang-format off
#define KEYRAIL_OPENCL_ENTRIES(X)                                                                 \
  X(clGetPlatformIDs) X(clGetDeviceIDs) X(clGetDeviceInfo) X(clCreateContext)                     \
  X(clCreateCommandQueue) X(clReleaseCommandQueue) X(clFlush)                                     \
  X(clCreateBuffer) X(clReleaseMemObject) X(clEnqueueMigrateMemObjects) X(clEnqueueReadBuffer)    \
  X(clEnqueueWriteBuffer) X(clEnqueueCopyBuffer) X(clEnqueueMarkerWithWaitList)                   \
  X(clEnqueueBarrierWithWaitList) X(clWaitForEvents) X(clGetEventInfo) X(clGetEventProfilingInfo) \
  X(clReleaseEvent) X(clCreateProgramWithSource) X(clCreateProgramWithBinary) X(clBuildProgram)   \
  X(clGetProgramInfo) X(clGetProgramBuildInfo) X(clReleaseProgram) X(clCreateKernel)              \
  X(clReleaseKernel) X(clSetKernelArg) X(clEnqueueNDRangeKernel)
// clang-format on

struct Loader {
#define KEYRAIL_DECLARE_ENTRY(name) decltype(&::name) name;
  KEYRAIL_OPENCL_ENTRIES(KEYRAIL_DECLARE_ENTRY)
#undef KEYRAIL_DECLARE_ENTRY
};

inline constinit Loader cl = {};

template <typename Object>
using Owned = std::unique_ptr<std::remove_pointer_t<Object>, cl_int (*)(Object)>;

// Sets `cl`, or fails with what it tried and what to install.
void OpenLoader();

// Such as "clFlush failed with CL_OUT_OF_RESOURCES (-5)".
std::string FailureText(cl_int status, const char* function);
void CheckStatus(cl_int status, const char* function);

// Calls a function that returns a status, and throws if it fails.
#define KEYRAIL_CL(function, ...) CheckStatus(cl.function(__VA_ARGS__), #function)

// The same for one that returns an object, and whose last parameter takes the status.
#define KEYRAIL_CL_CREATE(function, ...)               \
  [&] {                                                \
    cl_int status = CL_SUCCESS;                        \
    auto* created = cl.function(__VA_ARGS__, &status); \
    CheckStatus(status, #function);                    \
    return created;                                    \
  }()

}  // namespace keyrail::opencl
