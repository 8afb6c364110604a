// A loader that passes calls on to the real one, which it links, but for what the variable QUIRK
// names: something that OpenCL allows a driver, and that PoCL does not do.
#define _GNU_SOURCE

#include <dlfcn.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define REAL(name) ((__typeof__(&name))dlsym(RTLD_NEXT, #name))

enum { kOutOfResources = -5, kInvalidBinary = -42, kInvalidGroupSize = -54 };
enum { kCopyHostPointer = 1 << 5, kLocalMemorySize = 0x1023 };

static int has(const char* quirk) { return strcmp(getenv("QUIRK"), quirk) == 0; }

int clGetDeviceInfo(void* device, unsigned what, size_t room, void* value, size_t* size) {
  static void* first;
  if (!first) first = device;
  if (has("broken device") && device == first) return kOutOfResources;
  const int status = REAL(clGetDeviceInfo)(device, what, room, value, size);
  if (has("small chip") && what == kLocalMemorySize) *(uint64_t*)value = 1024;
  return status;
}

void* clCreateBuffer(void* context, uint64_t flags, size_t size, void* host, int* status) {
  static int large_blocks;
  const int is_refused = flags & kCopyHostPointer ? 1 : size > 1000000 && ++large_blocks == 2;
  if (!has("full") || !is_refused) return REAL(clCreateBuffer)(context, flags, size, host, status);
  if (status) *status = kOutOfResources;
  return NULL;
}

int clBuildProgram(void* program, unsigned count, void* devices, const char* options, void* notify,
                   void* data) {
  if (!has("assembler"))
    return REAL(clBuildProgram)(program, count, devices, options, notify, data);
  REAL(clBuildProgram)(program, count, devices, "-Dkeyrail_kernel=no_such+chip", notify, data);
  return kInvalidBinary;
}

int clEnqueueNDRangeKernel(void* queue, void* kernel, unsigned rank, void* offset, void* total,
                           const size_t* threads, unsigned count, void* awaited, void* event) {
  if (has("small groups") && *threads > 16) return kInvalidGroupSize;
  return REAL(clEnqueueNDRangeKernel)(queue, kernel, rank, offset, total, threads, count, awaited,
                                      event);
}

int clWaitForEvents(unsigned count, void* events) {
  if (has("tells of waits")) puts("wait"), fflush(stdout);
  return REAL(clWaitForEvents)(count, events);
}
