// A simulator of an accelerator like Meta's MTIA 2i: its statistics, services and entry point.
#include "plugins/mtia/kernels.h"

namespace keyrail::mtia {
namespace {

Device& StartedDevice(const KrValue& argument) {
  const KrDevice* device = argument.as.device;
  if (std::string_view(device->type) != kDevice) {
    Fail(KR_ERROR_VALUE, "expected an mtia device, not '", device->label, "'");
  }
  Check(api->device_check(device));
  return DeviceOf(device);
}

Value Statistics(const KrDevice* device) {
  Check(api->device_synchronize(device));
  const Memory& memory = DeviceOf(device).memory;
  const Totals totals = DeviceOf(device).cost.totals();
  const KrValue pairs[][2] = {
      {Borrow("note"), Borrow("simulated; the time is an estimate by a model, not a measurement")},
      {Borrow("estimated_seconds"), kr_float(totals.cycles / kCyclesPerSecond)},
      {Borrow("commands"), kr_int(totals.commands)},
      {Borrow("matrix_operations"), kr_int(totals.work.matrix_operations)},
      {Borrow("simd_operations"), kr_int(totals.work.simd_operations)},
      {Borrow("sram_bytes"), kr_int(totals.work.sram_bytes)},
      {Borrow("lpddr_bytes"), kr_int(totals.work.lpddr_bytes)},
      {Borrow("host_link_bytes"), kr_int(totals.work.host_link_bytes)},
      {Borrow("peer_link_bytes"), kr_int(totals.work.peer_link_bytes)},
      {Borrow("capacity_bytes"), kr_uint(memory.capacity())},
      {Borrow("used_bytes"), kr_uint(memory.used())},
  };
  return Value::List(std::size(pairs), [&](size_t i) { return Value::Copy(ListValue(pairs[i])); });
}

void ResetStats(KrCall& /*call*/, const KrValue* args, KrValue* /*results*/) {
  Device& device = StartedDevice(args[0]);
  Check(api->device_synchronize(args[0].as.device));
  device.cost.Reset();
}

void GetCapacity(KrCall& /*call*/, const KrValue* args, KrValue* results) {
  results[0] = kr_uint(StartedDevice(args[0]).memory.capacity());
}

void SetCapacity(KrCall& /*call*/, const KrValue* args, KrValue* /*results*/) {
  Device& device = StartedDevice(args[0]);
  const int64_t nbytes = args[1].as.i;
  if (nbytes <= 0) Fail(KR_ERROR_VALUE, "the capacity must be positive, not ", nbytes);
  // The host would go on handing out cached blocks, whatever the capacity.
  Check(api->memory_empty_cache(args[0].as.device));
  if (const uint64_t used = device.memory.used(); used > static_cast<uint64_t>(nbytes)) {
    Fail(KR_ERROR_VALUE, "cannot set the capacity of ", args[0].as.device->label, " to ", nbytes,
         " bytes while ", used, " are in use");
  }
  device.memory.set_capacity(nbytes);
}

void Register(const Registrar& registrar) {
  // Never destroyed: streams may still run kernels while the process exits.
  static const auto* const best = new loops::Loops(loops::SupportedLoops().front());
  loops::active_loops = best;
  KrDeviceDef def = DriverDefinition();
  def.dtypes = kNativeDTypes;
  def.peak_flops = kSimdRate;
  def.peak_bytes_per_second = kLpddrBytesPerSecond;
  def.peak_matrix_flops = [](void* /*data*/, KrDType dtype) { return MatrixRate(dtype); };
  def.stats = [](const KrDevice* device, KrValue* pairs) {
    return Protect([&] { *pairs = Statistics(device).Release(); });
  };
  registrar.Device(def);
  registrar.Service("mtia::get_capacity(Device device) -> int", kKernel<GetCapacity>,
                    "The bytes of memory that a simulated device has.");
  registrar.Service("mtia::set_capacity(Device device, int nbytes) -> ()", kKernel<SetCapacity>,
                    "Sets the bytes of memory that a simulated device has, and empties its cache.");
  registrar.Service("mtia::reset_stats(Device device) -> ()", kKernel<ResetStats>,
                    "Waits for a simulated device, then zeroes its counts and its estimated time.");
  RegisterDma(registrar);
  RegisterDraws(registrar);
  RegisterLayers(registrar);
  RegisterLines(registrar);
  RegisterLookups(registrar);
  RegisterPointwise(registrar);
  RegisterProducts(registrar);
  RegisterQuantized(registrar);
  RegisterReductions(registrar);
}

}  // namespace
}  // namespace keyrail::mtia

KEYRAIL_PLUGIN("mtia", registrar) { keyrail::mtia::Register(registrar); }
