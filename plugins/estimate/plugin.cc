// The estimate key, just above fake mode, and the services that drive it.
#include "keyrail/sdk/plugin.h"

#include "libs/contracts/estimate.h"
#include "libs/per_thread/per_thread.h"
#include "plugins/estimate/estimator.h"

namespace keyrail::estimate {
namespace {

void Handle(KrCall& call, const KrValue* args, KrValue* results) {
  Unwrap<Estimator>(call.instance).Handle(call, args, results);
}

void NewEstimator(KrCall& /*call*/, const KrValue* args, KrValue* results) {
  results[0] = kr_object(MakeObject<Estimator>(args[0].as.device).Release());
}

void AddArgument(KrCall& /*call*/, const KrValue* args, KrValue* results) {
  results[0] = Value(Unwrap<Estimator>(args[0].as.object).AddArgument(args[1].as.tensor)).Release();
}

void Totals(KrCall& /*call*/, const KrValue* args, KrValue* results) {
  results[0] = Unwrap<Estimator>(args[0].as.object).Totals().Release();
}

double BytesIn(const KrValue& number) {
  if (number.tag != KR_FLOAT) Fail(KR_ERROR_TYPE, "a count of bytes has to be a float");
  return number.as.f;
}

Value EstimatedDevice(KrObject* mode) {
  const KrDevice* device = Unwrap<Estimator>(mode).DeviceForPlan();
  return Value::Adopt(device != nullptr ? kr_device(device) : kr_none());
}

void HoldBytes(KrObject* mode, KrValue change) {
  Unwrap<Estimator>(mode).memory().Hold(BytesIn(change));
}

void PlanCalls(KrObject* mode, bool is_planned, bool is_whole, KrValue unmoved_bytes) {
  PerThread<CallPlan>() = {mode, is_planned, is_whole, BytesIn(unmoved_bytes)};
}

void CountResults(KrObject* mode, contracts::TensorList results) {
  Memory& memory = Unwrap<Estimator>(mode).memory();
  ForEachTensor(results.items, [&](const KrTensor* tensor) { memory.TakeOverFromPlan(tensor); });
}

void Rates(KrCall& /*call*/, const KrValue* args, KrValue* results) {
  const KrDeviceDef* def = api->device_def(args[0].as.device->type);
  if (def == nullptr) return;
  const auto known = [](double rate) { return rate > 0 ? kr_float(rate) : kr_none(); };
  results[0] = known(def->peak_flops);
  if (args[1].tag == KR_DTYPE && def->peak_matrix_flops != nullptr &&
      (KR_DTYPE_BIT(args[1].as.i) & kFloat8DTypes & ~def->dtypes) == 0) {
    results[1] = known(def->peak_matrix_flops(def->data, static_cast<KrDType>(args[1].as.i)));
  }
  results[2] = known(def->peak_bytes_per_second);
}

}  // namespace
}  // namespace keyrail::estimate

KEYRAIL_PLUGIN("estimate", registrar) {
  using namespace keyrail;
  using namespace keyrail::estimate;
  estimate_key =
      registrar.Mode("estimate", "fake",
                     "fake_twins autocast autograd python_modes python_subclasses functional proxy",
                     kKernel<Handle>);
  registrar.Service("estimate::new_mode(Device device) -> Object", kKernel<NewEstimator>,
                    "An instance to push on the key estimate. Make it inside a fake mode.");
  registrar.Service("estimate::add_argument(Object mode, Tensor fake) -> Tensor",
                    kKernel<AddArgument>,
                    "Counts a fake as an argument, and gives one like it on the device. Call it "
                    "before the instance is pushed.");
  registrar.Service("estimate::totals(Object mode) -> Any", kKernel<Totals>,
                    "[argument bytes, captured bytes, peak of the rest, operators]. An operator is "
                    "[op, calls, sizes are bounds, FLOPs are guessed, launches], and a launch is "
                    "[count, FLOPs, matrix FLOPs, their dtype, bytes].");
  registrar.Service(
      "estimate::rates(Device device, DType? dtype=None) -> (float? flops, float? matrix_flops, "
      "float? bytes)",
      kKernel<Rates>, "What a device's plugin says that it can do in a second.");
  contracts::kEstimatedDevice.Provide<EstimatedDevice>(registrar);
  contracts::kHoldBytes.Provide<HoldBytes>(registrar);
  contracts::kPlanCalls.Provide<PlanCalls>(registrar);
  contracts::kCountResults.Provide<CountResults>(registrar);
}
