// Kernels of the reductions.
#include <cmath>

#include "plugins/cpu/kernels.h"
#include "plugins/cpu/map.h"
#include "plugins/cpu/reduce.h"

namespace keyrail::cpu {
namespace {

// `axis` is a list, one axis, or none for all.
Reduction Describe(Fold fold, KrDType dtype, const KrValue* args, const KrValue* results) {
  const KrTensor* in = args[0].as.tensor;
  const KrTensor* out = results[0].as.tensor;
  uint64_t axes = 0;
  if (out->numel == 1) {
    axes = kAllAxes;
  } else if (args[1].tag == KR_INT) {
    axes = uint64_t{1} << AxisOf(args[1], in);
  } else {
    for (const KrValue& axis : ItemsOf(args[1])) axes |= uint64_t{1} << AxisOf(axis, in);
  }
  return {fold, in, axes, dtype, false, DataOf<std::byte>(out), DTypeOf(out)};
}

// For reductions that cast their elements to the result's dtype, and have a value for none.
void ReduceOr(double if_empty, Fold fold, bool average, const KrValue* args, KrValue* results) {
  const KrTensor* out = results[0].as.tensor;
  if (args[0].as.tensor->numel == 0) return CopyTensor(out, kr_float(if_empty));
  Reduction reduction = Describe(fold, DTypeOf(out), args, results);
  reduction.average = average;
  Reduce(reduction);
}

void Sum(KrCall&, const KrValue* args, KrValue* results) {
  ReduceOr(0, Fold::kSum, /*average=*/false, args, results);
}
void Mean(KrCall&, const KrValue* args, KrValue* results) {
  ReduceOr(NAN, Fold::kSum, /*average=*/true, args, results);
}
void All(KrCall&, const KrValue* args, KrValue* results) {
  ReduceOr(1, Fold::kMin, /*average=*/false, args, results);
}
void Any(KrCall&, const KrValue* args, KrValue* results) {
  ReduceOr(0, Fold::kMax, /*average=*/false, args, results);
}

template <Fold kFold>
void Extreme(KrCall&, const KrValue* args, KrValue* results) {
  Reduce(Describe(kFold, DTypeOf(args[0].as.tensor), args, results));
}

}  // namespace

void RegisterReductions(const Registrar& registrar) {
  const auto add = [&](const char* op, int num_args, KrKernel kernel) {
    registrar.DeviceKernel(op, kDevice, num_args, kernel, KR_KERNEL_RAW_OPERANDS);
  };
  add("sum", 4, kKernel<Sum>);
  add("mean", 3, kKernel<Mean>);
  add("all", 3, kKernel<All>);
  add("any", 3, kKernel<Any>);
  add("max", 3, kKernel<Extreme<Fold::kMax>>);
  add("min", 3, kKernel<Extreme<Fold::kMin>>);
  add("argmax", 3, kKernel<Extreme<Fold::kArgMax>>);
  add("argmin", 3, kKernel<Extreme<Fold::kArgMin>>);
}

}  // namespace keyrail::cpu
