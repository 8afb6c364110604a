// NVIDIA GPUs as the host sees them: memory, streams and events, and the plugin's entry point.
#include "keyrail/sdk/element.h"
#include "plugins/cuda/own_kernels.h"

namespace keyrail::cuda {
namespace {

using SharedKernel = std::shared_ptr<const Kernel>;

CUstream HandleOf(void* stream) { return Stream::Of(stream).Handle(); }
CUevent EventOf(void* handle) { return static_cast<CUevent>(handle); }

CUdeviceptr AddressAt(const KrLocation* location) {
  return reinterpret_cast<CUdeviceptr>(location->handle) + location->offset;
}

// Runs `body` at the C boundary, in the device's context.
template <typename Body>
KrError* OnGpu(const KrDevice* device, const Body& body) {
  return Protect([&] {
    const ContextScope scope(Gpu::Of(device));
    body();
  });
}

using OwnedEvent = std::unique_ptr<CUevent_st, decltype(Driver::cuEventDestroy)>;

// The stream's context has to be current.
OwnedEvent NewEventIn(CUstream stream, unsigned flags) {
  CUevent handle = nullptr;
  KEYRAIL_CU(cuEventCreate, &handle, flags);
  OwnedEvent event(handle, driver.cuEventDestroy);
  KEYRAIL_CU(cuEventRecord, handle, stream);
  return event;
}

KrError* Copy(const KrLocation* to, const KrLocation* from, uint64_t nbytes, void* stream) {
  return OnGpu(to->device != nullptr ? to->device : from->device, [&] {
    const CUdeviceptr target = AddressAt(to);
    const CUdeviceptr source = AddressAt(from);
    if (from->device == nullptr) {
      Stream::Of(stream).Upload(target, reinterpret_cast<const std::byte*>(source), nbytes);
    } else if (to->device != nullptr) {
      KEYRAIL_CU(cuMemcpyDtoDAsync, target, source, nbytes, HandleOf(stream));
    } else {
      CUstream handle = HandleOf(stream);
      KEYRAIL_CU(cuMemcpyDtoHAsync, reinterpret_cast<void*>(target), source, nbytes, handle);
      KEYRAIL_CU(cuStreamSynchronize, handle);
    }
  });
}

// The later work of `follower` waits for the work that `leader`, of another GPU, has now.
void Order(Stream& leader, Stream& follower) {
  const ContextScope leading(leader.gpu());
  const OwnedEvent event = NewEventIn(leader.Handle(), CU_EVENT_DISABLE_TIMING);
  const ContextScope following(follower.gpu());
  KEYRAIL_CU(cuStreamWaitEvent, follower.Handle(), event.get(), 0);
}

KrError* CopyBetween(const KrLocation* to, const KrLocation* from, uint64_t nbytes, void* to_stream,
                     void* from_stream) {
  return OnGpu(from->device, [&] {
    Stream& sender = Stream::Of(from_stream);
    Stream& receiver = Stream::Of(to_stream);
    sender.gpu().Reach(receiver.gpu());
    Order(receiver, sender);
    KEYRAIL_CU(cuMemcpyPeerAsync, AddressAt(to), receiver.gpu().context(), AddressAt(from),
               sender.gpu().context(), nbytes, sender.Handle());
    Order(sender, receiver);
  });
}

void DefineMemory(KrDeviceDef& def) {
  def.allocate = [](const KrDevice* device, uint64_t nbytes, void** handle) {
    return OnGpu(device, [&] {
      CUdeviceptr address = 0;
      KEYRAIL_CU(cuMemAlloc, &address, nbytes);
      *handle = reinterpret_cast<void*>(address);
    });
  };
  // At exit the driver may be gone, and then so is the memory.
  def.free = [](const KrDevice* device, void* handle, uint64_t /*nbytes*/) {
    api->error_free(OnGpu(device, [&] {
      ++Gpu::Of(device).counts().blocks_freed;
      driver.cuMemFree(reinterpret_cast<CUdeviceptr>(handle));
    }));
  };
  def.copy = Copy;
  def.copy_between = CopyBetween;
}

void DefineStreams(KrDeviceDef& def) {
  def.stream_create = [](const KrDevice* device, void** stream) {
    return Protect([&] { *stream = &Stream::Open(Gpu::Of(device)); });
  };
  def.stream_destroy = [](const KrDevice* device, void* stream) {
    api->error_free(OnGpu(device, [&] { Stream::Of(stream).Close(); }));
  };
  def.stream_wait = [](const KrDevice* device, void* stream, void* event) {
    return OnGpu(device,
                 [&] { KEYRAIL_CU(cuStreamWaitEvent, HandleOf(stream), EventOf(event), 0); });
  };
  // DLPack's 1 and 2 are the handles CU_STREAM_LEGACY and CU_STREAM_PER_THREAD.
  def.dlpack_stream_wait = [](const KrDevice* device, int64_t foreign, void* event) {
    return OnGpu(device, [&] {
      KEYRAIL_CU(cuStreamWaitEvent, reinterpret_cast<CUstream>(foreign), EventOf(event), 0);
    });
  };
  def.dlpack_stream = [](const KrDevice* /*device*/, void* stream) {
    return Stream::Of(stream).number();
  };
}

template <unsigned kFlags>
KrError* RecordEvent(const KrDevice* device, void* stream, void** out) {
  return OnGpu(device, [&] { *out = NewEventIn(HandleOf(stream), kFlags).release(); });
}

void DefineEvents(KrDeviceDef& def) {
  def.event_record = RecordEvent<CU_EVENT_DISABLE_TIMING>;
  def.event_record_timed = RecordEvent<CU_EVENT_DEFAULT>;
  def.event_elapsed = [](const KrDevice* device, void* start, void* end, double* seconds) {
    return OnGpu(device, [&] {
      float milliseconds = 0;
      KEYRAIL_CU(cuEventElapsedTime, &milliseconds, EventOf(start), EventOf(end));
      *seconds = milliseconds / 1e3;
    });
  };
  // After a failure nothing more will run, and the next wait says why.
  def.event_done = [](const KrDevice* device, void* event) -> int32_t {
    CUresult state = CUDA_SUCCESS;
    api->error_free(OnGpu(device, [&] { state = driver.cuEventQuery(EventOf(event)); }));
    return state != CUDA_ERROR_NOT_READY ? 1 : 0;
  };
  def.event_synchronize = [](const KrDevice* device, void* event) {
    return OnGpu(device, [&] { KEYRAIL_CU(cuEventSynchronize, EventOf(event)); });
  };
  def.event_destroy = [](const KrDevice* device, void* event) {
    api->error_free(OnGpu(device, [&] { driver.cuEventDestroy(EventOf(event)); }));
  };
}

Value Statistics(Gpu& gpu) {
  size_t free = 0;
  size_t total = 0;
  KEYRAIL_CU(cuMemGetInfo, &free, &total);
  const KrValue pairs[][2] = {
      {Borrow("name"), StringValue(gpu.name())},
      {Borrow("compute_capability"), kr_float(gpu.capability() / 10.0)},
      {Borrow("driver_version"), kr_int(DriverVersion())},
      {Borrow("nvrtc_version"), StringValue(TheCompiler().version())},
      {Borrow("nvrtc_path"), StringValue(TheCompiler().path())},
      {Borrow("total_bytes"), kr_uint(total)},
      {Borrow("free_bytes"), kr_uint(free)},
      {Borrow("cublas_calls"), kr_int(gpu.counts().cublas_calls)},
      {Borrow("cudnn_calls"), kr_int(gpu.counts().cudnn_calls)},
      {Borrow("graphs_built"), kr_int(gpu.counts().graphs_built)},
      {Borrow("graph_launches"), kr_int(gpu.counts().graph_launches)},
  };
  return Value::List(std::size(pairs), [&](size_t i) { return Value::Copy(ListValue(pairs[i])); });
}

KrDeviceDef DefineDevice() {
  KrDeviceDef def = {.size = sizeof(def), .name = kDevice, .dl_type = kDLCUDA};
  def.start = [](void* /*data*/, int32_t* count) {
    return Protect([&] { *count = StartDriver(); });
  };
  DefineMemory(def);
  DefineStreams(def);
  DefineEvents(def);
  def.stats = [](const KrDevice* device, KrValue* pairs) {
    return OnGpu(device, [&] { *pairs = Statistics(Gpu::Of(device)).Release(); });
  };
  // Estimates need no driver, so they are for one card: an H100 SXM, without sparsity or TF32.
  def.peak_flops = 67e12;
  def.peak_bytes_per_second = 3.35e12;
  def.peak_matrix_flops = [](void* /*data*/, KrDType dtype) { return IsHalf(dtype) ? 989e12 : 0; };
  return def;
}

KrCodegenDef DefineCompiler() {
  KrCodegenDef def = {.size = sizeof(def)};
  def.describe = [](const KrDevice* device, KrDialect* dialect) {
    return Protect([&] {
      TheCompiler().Describe(Gpu::Of(device).capability(), *dialect);
      dialect->units = Gpu::Of(device).multiprocessors();
    });
  };
  def.compile = [](const KrDevice* device, const char* source, KrValue* image) {
    return Protect([&] {
      const std::string code = TheCompiler().Compile(source, Gpu::Of(device).capability());
      *image = Value::Copy(StringValue(code)).Release();
    });
  };
  def.load = [](const KrDevice* device, const void* image, uint64_t nbytes, void** kernel) {
    return OnGpu(device, [&] {
      const std::string_view code(static_cast<const char*>(image), nbytes);
      *kernel = new SharedKernel(std::make_shared<Kernel>(Gpu::Of(device), code));
    });
  };
  def.launch = [](const KrDevice* device, void* kernel, const KrLaunch* launch) {
    return OnGpu(device, [&] {
      Stream::Of(launch->stream).batcher().Launch(*static_cast<SharedKernel*>(kernel), *launch);
    });
  };
  def.unload = [](const KrDevice* /*device*/, void* kernel) {
    delete static_cast<SharedKernel*>(kernel);
  };
  return def;
}

void EnterGraph(KrCall& /*call*/, const KrValue* args, KrValue* /*results*/) {
  const KrDevice* device = args[0].as.device;
  if (std::string_view(device->type) != kDevice) Fail(KR_ERROR_VALUE, device->label, " is no GPU");
  Ref<KrStream> stream;
  Check(api->stream_current(device, stream.Out()));
  Stream::Of(stream->handle).batcher().Enter();
}

void LeaveGraph(KrCall& /*call*/, const KrValue* /*args*/, KrValue* /*results*/) {
  Batcher::Leave();
}

void Register(KrPlugin* plugin) {
  const KrDeviceDef device = DefineDevice();
  const KrCodegenDef generator = DefineCompiler();
  Check(kr_codegen_define_device(api, plugin, &device, &generator));
  const Registrar registrar(plugin);
  RegisterConvolutions(registrar);
  RegisterProducts(registrar);
  registrar.Service("cuda::enter_graph(Device device) -> ()", kKernel<EnterGraph>,
                    "Starts to gather this thread's launches into CUDA graphs.");
  registrar.Service("cuda::leave_graph(Device device) -> ()", kKernel<LeaveGraph>,
                    "Queues what was gathered since the last `cuda::enter_graph`.");
}

}  // namespace
}  // namespace keyrail::cuda

KR_EXPORT KrError* keyrail_plugin_init(const KrApi* host, KrPlugin* plugin) {
  if (KrError* error = kr_plugin_begin(host, plugin, "cuda")) return error;
  keyrail::api = host;
  return keyrail::Protect([&] { keyrail::cuda::Register(plugin); });
}
