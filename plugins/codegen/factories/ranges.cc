// The kernel of arange. The CPU computes a range of floats in float64.
#include <cmath>

#include "plugins/codegen/factories/factories.h"
#include "plugins/codegen/runtime/items.h"

namespace keyrail::codegen {
namespace {

void Arange(KrCall& call, const KrValue* args, KrValue* results) {
  const Queue queue(call);
  const KrTensor* out = results[0].as.tensor;
  const auto fill = [&](KrDType dtype, const KrValue& start, const KrValue& step,
                        double start_rest = 0, double step_rest = 0) {
    const Type type = {dtype};
    RunItems(queue,
             Launch(queue, "FillRange", {type}, out->numel)
                 .Buffer("out", out)
                 .DType("dtype", out)
                 .Element("start", start, type)
                 .Element("step", step, type)
                 .Element("start_rest", kr_float(start_rest), type)
                 .Element("step_rest", kr_float(step_rest), type),
             out->numel);
  };
  const KrValue first = args[1].tag == KR_NONE ? kr_int(0) : args[0];
  // A step that is never taken may be infinite.
  const KrValue stride = out->numel > 1 ? args[2] : kr_int(0);
  const bool is_inexact = IsInexact(DTypeOf(out));
  if (!is_inexact && first.tag != KR_FLOAT && stride.tag != KR_FLOAT) {
    return fill(KR_DTYPE_INT64, kr_int(first.as.i), kr_int(stride.as.i));
  }

  const auto start = NumberAs<double>(first);
  const auto step = NumberAs<double>(stride);
  const double reach = std::abs(start) + std::abs(step) * static_cast<double>(out->numel);
  if (!queue.dialect().has_float64 && is_inexact) {
    if (reach < 0x1p53 && start == std::trunc(start) && step == std::trunc(step)) {
      return fill(KR_DTYPE_INT64, kr_int(static_cast<int64_t>(start)),
                  kr_int(static_cast<int64_t>(step)));
    }
    // Two floats stand for each number, as long as a position is exact in one.
    if (reach < 0x1p127 && (step == 0 || std::abs(step) > 0x1p-100) && out->numel <= 1 << 24) {
      return fill(KR_DTYPE_FLOAT32, kr_float(start), kr_float(step),
                  start - static_cast<float>(start), step - static_cast<float>(step));
    }
  }
  fill(KR_DTYPE_FLOAT64, kr_float(start), kr_float(step));
}

}  // namespace

void AddRanges(const Operators& operators) {
  operators.Add("arange", 5, kKernel<Arange>, KR_KERNEL_CONTIGUOUS);
}

}  // namespace keyrail::codegen
