// OpenCL's devices as the host sees them: memory, streams and events, and the plugin's entry point.
// A block is a cl_mem, a stream an in-order command queue, and an event that of a marker.
#include "keyrail/sdk/plugin.h"
#include "plugins/opencl/chip.h"
#include "plugins/opencl/compiler.h"
#include "plugins/opencl/queue.h"

namespace keyrail::opencl {
namespace {

// A larger upload waits for the stream, and so needs no second copy of its bytes.
constexpr uint64_t kStagedBytes = 1 << 20;

cl_command_queue QueueOf(void* stream) { return static_cast<cl_command_queue>(stream); }
cl_mem BlockOf(const KrLocation& place) { return static_cast<cl_mem>(place.handle); }
char* HostAddress(const KrLocation& place) {
  return static_cast<char*>(place.handle) + place.offset;
}

cl_command_queue NewQueue(const Chip& chip) {
  return KEYRAIL_CL_CREATE(clCreateCommandQueue, chip.context(), chip.id(),
                           CL_QUEUE_PROFILING_ENABLE);
}

void MakeWait(cl_command_queue later, cl_command_queue earlier) {
  cl_event event = Mark(earlier);
  const Owned<cl_event> owned(event, cl.clReleaseEvent);
  KEYRAIL_CL(clEnqueueBarrierWithWaitList, later, 1, &event, nullptr);
}

// Some drivers report a full device as they do other shortages.
void CheckAllocation(cl_int status, const char* function) {
  if (status == CL_OUT_OF_RESOURCES) Fail(KR_ERROR_MEMORY, FailureText(status, function));
  CheckStatus(status, function);
}

cl_mem Allocate(Chip& chip, uint64_t nbytes) {
  cl_int status = CL_SUCCESS;
  cl_mem block = cl.clCreateBuffer(chip.context(), CL_MEM_READ_WRITE, nbytes, nullptr, &status);
  CheckAllocation(status, "clCreateBuffer");
  Owned<cl_mem> owned(block, cl.clReleaseMemObject);
  // Drivers put off finding the memory, and the host can make room only if it hears now.
  cl_command_queue queue = chip.allocating_queue();
  cl_event placed = nullptr;
  CheckAllocation(
      cl.clEnqueueMigrateMemObjects(queue, 1, &block, CL_MIGRATE_MEM_OBJECT_CONTENT_UNDEFINED, 0,
                                    nullptr, &placed),
      "clEnqueueMigrateMemObjects");
  const Owned<cl_event> owned_event(placed, cl.clReleaseEvent);
  // Unlike clFinish, the event tells of a command that failed after it was queued.
  status = cl.clWaitForEvents(1, &placed);
  if (status != CL_SUCCESS) {
    cl.clGetEventInfo(placed, CL_EVENT_COMMAND_EXECUTION_STATUS, sizeof(status), &status, nullptr);
    CheckAllocation(status, "placing the block");
  }
  return owned.release();
}

void CopyBlocks(const KrLocation& to, const KrLocation& from, uint64_t nbytes,
                cl_command_queue queue) {
  MakeRoom(queue);
  KEYRAIL_CL(clEnqueueCopyBuffer, queue, BlockOf(from), BlockOf(to), from.offset, to.offset, nbytes,
             0, nullptr, nullptr);
}

// False if the device has no room for a second copy of the bytes.
bool UploadStaged(const KrLocation& to, const KrLocation& from, uint64_t nbytes,
                  cl_command_queue queue) {
  MakeRoom(queue, nbytes);
  const Owned<cl_mem> staged(
      cl.clCreateBuffer(Chip::Of(to.device).context(), CL_MEM_READ_ONLY | CL_MEM_COPY_HOST_PTR,
                        nbytes, HostAddress(from), nullptr),
      cl.clReleaseMemObject);
  return staged != nullptr && cl.clEnqueueCopyBuffer(queue, staged.get(), BlockOf(to), 0, to.offset,
                                                     nbytes, 0, nullptr, nullptr) == CL_SUCCESS;
}

void Copy(const KrLocation& to, const KrLocation& from, uint64_t nbytes, cl_command_queue queue) {
  if (to.device == nullptr) {
    KEYRAIL_CL(clEnqueueReadBuffer, queue, BlockOf(from), CL_TRUE, from.offset, nbytes,
               HostAddress(to), 0, nullptr, nullptr);
  } else if (from.device != nullptr) {
    CopyBlocks(to, from, nbytes, queue);
  } else if (nbytes > kStagedBytes || !UploadStaged(to, from, nbytes, queue)) {
    api->yield();
    KEYRAIL_CL(clEnqueueWriteBuffer, queue, BlockOf(to), CL_TRUE, to.offset, nbytes,
               HostAddress(from), 0, nullptr, nullptr);
  }
}

void DefineMemory(KrDeviceDef& def) {
  def.allocate = [](const KrDevice* device, uint64_t nbytes, void** handle) {
    return Protect([&] { *handle = Allocate(Chip::Of(device), nbytes); });
  };
  def.free = [](const KrDevice* /*device*/, void* handle, uint64_t /*nbytes*/) {
    cl.clReleaseMemObject(static_cast<cl_mem>(handle));
  };
  def.copy = [](const KrLocation* to, const KrLocation* from, uint64_t nbytes, void* stream) {
    return Protect([&] { Copy(*to, *from, nbytes, QueueOf(stream)); });
  };
  def.copy_between = [](const KrLocation* to, const KrLocation* from, uint64_t nbytes,
                        void* to_stream, void* from_stream) {
    return Protect([&] {
      if (Chip::Of(to->device).context() != Chip::Of(from->device).context()) {
        Fail(KR_ERROR_DECLINED, "the devices have different drivers");
      }
      MakeWait(QueueOf(to_stream), QueueOf(from_stream));
      CopyBlocks(*to, *from, nbytes, QueueOf(to_stream));
      MakeWait(QueueOf(from_stream), QueueOf(to_stream));
    });
  };
}

void DefineStreams(KrDeviceDef& def) {
  def.stream_create = [](const KrDevice* device, void** stream) {
    return Protect([&] { *stream = NewQueue(Chip::Of(device)); });
  };
  def.stream_destroy = [](const KrDevice* /*device*/, void* stream) {
    ReleaseQueue(QueueOf(stream));
  };
  def.stream_wait = [](const KrDevice* /*device*/, void* stream, void* handle) {
    auto* event = static_cast<cl_event>(handle);
    return Protect(
        [&] { KEYRAIL_CL(clEnqueueBarrierWithWaitList, QueueOf(stream), 1, &event, nullptr); });
  };
}

cl_ulong NanosecondsAt(void* event) {
  cl_ulong time = 0;
  KEYRAIL_CL(clGetEventProfilingInfo, static_cast<cl_event>(event), CL_PROFILING_COMMAND_END,
             sizeof(time), &time, nullptr);
  return time;
}

void DefineEvents(KrDeviceDef& def) {
  def.event_record = [](const KrDevice* /*device*/, void* stream, void** event) {
    return Protect([&] { *event = Mark(QueueOf(stream)); });
  };
  def.event_record_timed = def.event_record;
  def.event_elapsed = [](const KrDevice* /*device*/, void* start, void* end, double* seconds) {
    return Protect([&] {
      *seconds =
          static_cast<double>(static_cast<int64_t>(NanosecondsAt(end) - NanosecondsAt(start))) /
          1e9;
    });
  };
  // A failure is a negative state, and the next wait says why.
  def.event_done = [](const KrDevice* /*device*/, void* event) -> int32_t {
    cl_int state = CL_COMPLETE;
    cl.clGetEventInfo(static_cast<cl_event>(event), CL_EVENT_COMMAND_EXECUTION_STATUS,
                      sizeof(state), &state, nullptr);
    return state <= CL_COMPLETE ? 1 : 0;
  };
  def.event_synchronize = [](const KrDevice* /*device*/, void* handle) {
    auto* event = static_cast<cl_event>(handle);
    return Protect([&] { KEYRAIL_CL(clWaitForEvents, 1, &event); });
  };
  def.event_destroy = [](const KrDevice* /*device*/, void* event) {
    cl.clReleaseEvent(static_cast<cl_event>(event));
  };
}

Value Statistics(const Chip& chip) {
  const std::string name = chip.Text(CL_DEVICE_NAME);
  const std::string version = chip.Text(CL_DEVICE_VERSION);
  const KrValue pairs[][2] = {
      {Borrow("name"), StringValue(name)},
      {Borrow("version"), StringValue(version)},
      {Borrow("total_bytes"), kr_uint(chip.Info<cl_ulong>(CL_DEVICE_GLOBAL_MEM_SIZE))},
      {Borrow("largest_block_bytes"), kr_uint(chip.Info<cl_ulong>(CL_DEVICE_MAX_MEM_ALLOC_SIZE))},
  };
  return Value::List(std::size(pairs), [&](size_t i) { return Value::Copy(ListValue(pairs[i])); });
}

KrDeviceDef DefineDevice() {
  KrDeviceDef def = {.size = sizeof(def), .name = "opencl"};
  def.start = [](void* /*data*/, int32_t* count) {
    return Protect([&] { *count = Chip::FindAll(); });
  };
  def.stats = [](const KrDevice* device, KrValue* pairs) {
    return Protect([&] { *pairs = Statistics(Chip::Of(device)).Release(); });
  };
  DefineMemory(def);
  DefineStreams(def);
  DefineEvents(def);
  return def;
}

}  // namespace
}  // namespace keyrail::opencl

KR_EXPORT KrError* keyrail_plugin_init(const KrApi* host, KrPlugin* plugin) {
  if (KrError* error = kr_plugin_begin(host, plugin, "opencl")) return error;
  keyrail::api = host;
  const KrDeviceDef device = keyrail::opencl::DefineDevice();
  const KrCodegenDef compiler = keyrail::opencl::DefineCompiler();
  return kr_codegen_define_device(host, plugin, &device, &compiler);
}
