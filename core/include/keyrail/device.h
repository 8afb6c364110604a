// Devices. A plugin supplies allocate, free and copy; everything else is optional.
#ifndef KEYRAIL_DEVICE_H_
#define KEYRAIL_DEVICE_H_

#include "dlpack/dlpack.h"
#include "keyrail/base.h"

enum {
  // Handles are host addresses. Only one kind of device may say so: operators fall back to it.
  KR_DEVICE_HOST = 1 << 0,
};

// One device. Interned and immortal, so compare addresses. It can be named before its plugin
// loads; `label`, `dl`, `flags` and `data` are final from then on.
struct KrDevice {
  const char* type;   // "cuda"
  const char* label;  // "cuda:0"; the host device is just "cpu"
  int32_t index;
  uint32_t flags;
  DLDevice dl;
  void* data;  // KrDeviceDef.data
};

// A queue of work on one device.
typedef struct KrStream {
  KrObject object;
  const KrDevice* device;
  void* handle;  // From `stream_create`; NULL on a synchronous device.
} KrStream;

// A point in a stream.
typedef struct KrEvent {
  KrObject object;
  const KrDevice* device;
  void* handle;  // From `event_record`; NULL on a synchronous device.
} KrEvent;

// A place in memory. Its layout is final.
typedef struct KrLocation {
  const KrDevice* device;  // One of the plugin's own, or NULL when `handle` is a host address.
  void* handle;
  uint64_t offset;  // In bytes.
} KrLocation;

// Every function may be called from several threads at once, and with no host lock held.
typedef struct KrDeviceDef {
  uint64_t size;
  const char* name;  // Lower-case letters, digits and underscores.
  uint32_t flags;
  int32_t dl_type;  // Its DLDeviceType. Default: kDLExtDev.
  void* data;

  // Required. The host caches blocks, never asks for 0 bytes, and never looks inside a handle.
  // Report a lack of memory as KR_ERROR_MEMORY: the host then empties its cache and tries again.
  KrError* (*allocate)(const KrDevice* device, uint64_t nbytes, void** handle);
  // Required. No queued work uses the block any more.
  void (*free)(const KrDevice* device, void* handle, uint64_t nbytes);
  // Required. The ranges do not overlap. The copy is ordered on `stream`; on return it has consumed
  // a source on the host, or filled a destination there.
  KrError* (*copy)(const KrLocation* to, const KrLocation* from, uint64_t nbytes, void* stream);

  // Starts the driver, once, on first use, and counts its devices. Default: there is one.
  KrError* (*start)(void* data, int32_t* count);

  // An asynchronous device gives all seven. Its kernels queue work on `KrCall.stream`, copy the
  // metadata that they need before they return, and report late failures from the next wait. The
  // host keeps memory alive until every stream that used it has passed that use.
  KrError* (*stream_create)(const KrDevice* device, void** stream);
  void (*stream_destroy)(const KrDevice* device, void* stream);  // Queued work still has to run.
  KrError* (*stream_wait)(const KrDevice* device, void* stream, void* event);
  KrError* (*event_record)(const KrDevice* device, void* stream, void** event);
  int32_t (*event_done)(const KrDevice* device, void* event);
  KrError* (*event_synchronize)(const KrDevice* device, void* event);
  void (*event_destroy)(const KrDevice* device, void* event);

  // For estimates, which need no driver; 0 if unknown. `peak_flops` is for arithmetic in general.
  double peak_flops;
  double peak_bytes_per_second;
  // The rate of matrix products of one dtype. Default, and if it gives 0: `peak_flops`. Ask it
  // about a float8 type only if `dtypes` has that type.
  double (*peak_matrix_flops)(void* data, KrDType dtype);

  // KR_DTYPE_BITs: what its kernels can compute in, unless one names dtypes of its own. Tensors of
  // the others can still be stored there, and fall back. Default: all but the float8 types, which
  // only a plugin for ABI version 3 or later can add. The host's copy has the bits in force.
  uint64_t dtypes;

  // Gives an owned list of [name, number or string]: whatever the plugin wants to report.
  KrError* (*stats)(const KrDevice* device, KrValue* pairs);

  // An asynchronous device that can time its work gives both. `event_elapsed` gets two events from
  // `event_record_timed` that are done.
  KrError* (*event_record_timed)(const KrDevice* device, void* stream, void** event);
  KrError* (*event_elapsed)(const KrDevice* device, void* start, void* end, double* seconds);

  // For DLPack's `stream` argument, on an asynchronous device with a `dl_type` of its own. The
  // first makes another library's stream wait for an event. The second gives the number by which
  // other libraries know one of this device's streams. Default: the host waits for the device
  // instead.
  KrError* (*dlpack_stream_wait)(const KrDevice* device, int64_t foreign_stream, void* event);
  int64_t (*dlpack_stream)(const KrDevice* device, void* stream);

  // Is shown a graph that is about to run, and may take over all of it or any parts; see
  // keyrail/compile.h. Default: each node is dispatched.
  KrError* (*compile)(const KrDevice* device, KrCompilation* compilation);

  // From ABI version 4. Copies from one of the plugin's devices to another. The copy follows the
  // work that both streams hold, and their later work follows it. The streams are NULL on a
  // synchronous device. Default, and after KR_ERROR_DECLINED: the bytes go through the host.
  KrError* (*copy_between)(const KrLocation* to, const KrLocation* from, uint64_t nbytes,
                           void* to_stream, void* from_stream);
} KrDeviceDef;

// Set `size`; the host fills as much as fits.
typedef struct KrMemoryStats {
  uint64_t size;
  uint64_t allocated_bytes;  // What live storages asked for.
  uint64_t peak_bytes;       // The most that `allocated_bytes` has been since the last reset.
  uint64_t reserved_bytes;   // What the device has handed out, cached blocks included.
  uint64_t allocations;
  uint64_t device_allocations;  // Those that the cache could not serve.
} KrMemoryStats;

// The bytes that have been copied to and from one device. Set `size`; the host fills as much as
// fits. They are all 0 for the host device.
typedef struct KrTransferStats {
  uint64_t size;
  uint64_t to_device;        // From the host.
  uint64_t to_host;          // From the device.
  uint64_t between_devices;  // To or from a third device, directly or through the host.
} KrTransferStats;

#endif  // KEYRAIL_DEVICE_H_
