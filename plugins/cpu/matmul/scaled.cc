// The kernel of scaled_matmul. Unlike the decomposition, it widens its operands a panel at a time.
#include "libs/pointwise/operators.h"
#include "plugins/cpu/kernels.h"
#include "plugins/cpu/matmul/products.h"
#include "plugins/cpu/pointwise/map.h"

namespace keyrail::cpu {
namespace {

void ScaledMatmul(KrCall& call, const KrValue* args, KrValue* results) {
  KrTensor* out = results[0].as.tensor;
  const Tensor product = DTypeOf(out) == KR_DTYPE_FLOAT32
                             ? Tensor::Share(out)
                             : NewTensor(call.device, MakeLayout(KR_DTYPE_FLOAT32, ShapeOf(out)));
  MultiplyInto(product.get(), args[0].as.tensor, args[1].as.tensor, nullptr);
  const auto apply = [&](Map op, const KrValue& factor) {
    const Operand whole(product.get(), KR_DTYPE_FLOAT32);
    RunMap<3>(ActiveLoops().map(op, KR_DTYPE_FLOAT32), pointwise::kCheap,
              {whole, whole, Operand(factor.as.tensor, KR_DTYPE_FLOAT32)});
  };
  apply(Map::kMultiply, args[2]);
  apply(Map::kMultiply, args[3]);
  if (args[4].tag != KR_NONE) apply(Map::kAdd, args[4]);
  if (product.get() != out) CopyTensor(out, Borrow(product));
}

}  // namespace

void RegisterScaledProduct(const Registrar& registrar) {
  registrar.DeviceKernel("scaled_matmul", kDevice, 6, kKernel<ScaledMatmul>, 0, kEveryDType);
}

}  // namespace keyrail::cpu
