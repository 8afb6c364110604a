// Generated kernels: a device that can compile C-like source, and launch the result, gets its
// kernels and its graph compiler from the built-in plugin `codegen`. From ABI version 4.
//
//   const KrCodegenDef compiler = {
//       .size = sizeof compiler, .compile = compile, .load = load, .launch = launch};
//   KrError* error = kr_codegen_define_device(api, plugin, &device, &compiler);
//
// A launch runs `groups` groups of `threads` threads. Groups never wait for each other, and may run
// in any order or all at once. Each source has one entry point, which by default is C11, for groups
// of one thread. Call it once for each group:
//
//   void keyrail_kernel(void* const* buffers, const int64_t* numbers, int64_t group);
//
// Another language, such as OpenCL C or CUDA C++, needs a preamble that defines the types int8_t to
// uint64_t, NAN, INFINITY, C's math functions overloaded for float and double, and these macros:
//
//   KR_KERNEL(threads)   What precedes the entry point's name, such as `kernel void`. The entry
//                        point then has a pointer for each buffer, and then one struct, passed by
//                        value, that holds the numbers. Together they have at most 1,024 bytes.
//   KR_GROUP, KR_THREAD  The number of this group, and of this thread within it.
//
// The others have defaults, or are needed only for the KrDialect field that names them:
//
//   KR_FUNCTION          What precedes every other function. It should have them inlined.
//   KR_GLOBAL, KR_LOCAL  What precedes a pointer to a buffer, and to a group's shared memory.
//   KR_CONSTANT          What precedes a table of constants, and a pointer to one.
//   KR_NUMBERS           What precedes the parameter that holds the numbers.
//   KR_UNROLL            What precedes a loop that should be unrolled.
//   KR_FMA(a, b, c)      a * b + c with one rounding, of floats, doubles or vectors of them. Define
//                        it if groups have one thread and the chip has such an instruction.
//   KR_FROM_HALF(bits)   The float16 with those bits as a float, and KR_TO_HALF(x) the reverse,
//                        to the nearest. Both keep the sign of a NaN.
//
// The compiler must not fuse a product with a sum, or reorder arithmetic, unless the source says
// so.
#ifndef KEYRAIL_CODEGEN_H_
#define KEYRAIL_CODEGEN_H_

#include "keyrail/keyrail.h"

#define KR_CODEGEN_ENTRY "keyrail_kernel"

enum {
  // The source then never has `double`, and calls that need it fall back.
  KR_DIALECT_NO_FLOAT64 = 1 << 0,
};

// One device's language and limits. The host zeroes it and sets `size`. It copies the strings once
// `describe` has returned, so they have to outlast that call.
typedef struct KrDialect {
  uint64_t size;
  // Text that differs whenever the same source would give an image that is not interchangeable:
  // the compiler's version, its options and the chip. Default: no image is kept on disk.
  const char* identity;
  const char* preamble;  // What each source starts with.
  uint32_t flags;
  // The most threads in a group. Default: 1, which suits a processor with few, fast cores, and then
  // a kernel may use up to 512 KiB of stack. More need KR_KERNEL, KR_SHARED to declare an array
  // that a group shares, KR_BARRIER() to wait for the whole group and for its writes, and 16 KiB of
  // shared memory.
  int32_t threads;
  // How many neighbouring threads, a power of two, can trade values through KR_SHUFFLE(word, lane),
  // which gives the uint32_t that the one at that place among them passed. Default: they cannot.
  int32_t warp;
  // The width of one thread's vector registers. KR_VECTOR(name, type, lanes) declares such a type;
  // the default is GCC's `vector_size`. Default: there are none.
  int32_t vector_bytes;
  int32_t units;  // How many cores or multiprocessors run groups at once. Default: 1.
  int32_t reserved;
} KrDialect;

// One launch. It and its arrays are valid until `launch` returns.
typedef struct KrLaunch {
  uint64_t size;  // The host's sizeof.
  void* stream;   // The current stream's handle, or NULL.
  int64_t groups;
  int32_t threads;  // The same in every launch of one kernel.
  int32_t num_buffers;
  void* const* buffers;  // Handles from `allocate`, or NULL for one that the kernel will not touch.
  const int64_t* numbers;
  int32_t num_numbers;  // At least 1.
  int32_t reserved;
} KrLaunch;

// Every function may be called from several threads at once, after the driver has started. Blocks
// from the device's `allocate` have to be aligned to 16 bytes.
typedef struct KrCodegenDef {
  uint64_t size;
  // Required. Gives the compiled code, in any form, as the bytes of an owned string. An error's
  // message should be the compiler's log: the host adds the source.
  KrError* (*compile)(const KrDevice* device, const char* source, KrValue* image);
  // Required. Makes a kernel of an image, which is borrowed, and may come from an earlier process.
  // If such an image is refused, the host compiles the source again.
  KrError* (*load)(const KrDevice* device, const void* image, uint64_t nbytes, void** kernel);
  // Required. Runs the kernel, or queues it on an asynchronous device.
  KrError* (*launch)(const KrDevice* device, void* kernel, const KrLaunch* launch);
  // Called when the host's cache drops a kernel. Launches of it may still be queued.
  void (*unload)(const KrDevice* device, void* kernel);
  // Called for each device before its first kernel. Default: a KrDialect of zeros.
  KrError* (*describe)(const KrDevice* device, KrDialect* dialect);
} KrCodegenDef;

// What the plugin `codegen` offers. Immortal. It only grows at the end.
typedef struct KrCodegenApi {
  uint64_t size;
  // As `api->device_define`, and gives the device generated kernels. Both structs are copied. A
  // kernel that the plugin registers itself, before or after, is tried first, and keeps its
  // operator out of fused parts. `KrEvent.handle` is no longer the device's own, although the
  // device's functions still get those.
  KrError* (*define_device)(KrPlugin* plugin, const KrDeviceDef* device, const KrCodegenDef* def);
  // Takes the parts of a graph that generated kernels can run. It is the `KrDeviceDef.compile` of a
  // device that gave none. A device's own may call it once, and has to take none of the same nodes:
  // to keep some, pass a KrCompilation that shows them without KR_NODE_OFFERED.
  KrError* (*compile)(const KrDevice* device, KrCompilation* compilation);
} KrCodegenApi;

// Fails if `codegen` is not loaded. It is built in, and so loads before other plugins.
static inline KrError* kr_codegen_api(const KrApi* api, const KrCodegenApi** out) {
  const KrOp* service = api->op_find("codegen::api");
  if (service == NULL) {
    return api->error_new(KR_ERROR_PLUGIN, "it needs the plugin 'codegen' to be loaded first",
                          NULL);
  }
  KrValue holder;
  KrError* error = api->call(service, NULL, 0, &holder);
  if (error != NULL) return error;
  *out = *(const KrCodegenApi**)kr_payload(holder.as.object);
  api->value_release(&holder);
  return NULL;
}

// Call it from `keyrail_plugin_init`, in place of `api->device_define`.
static inline KrError* kr_codegen_define_device(const KrApi* api, KrPlugin* plugin,
                                                const KrDeviceDef* device,
                                                const KrCodegenDef* def) {
  const KrCodegenApi* codegen = NULL;
  KrError* error = kr_codegen_api(api, &codegen);
  return codegen != NULL ? codegen->define_device(plugin, device, def) : error;
}

#endif  // KEYRAIL_CODEGEN_H_
