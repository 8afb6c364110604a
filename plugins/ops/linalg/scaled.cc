// The product of matrices in a narrow dtype, each of which comes with its scales.

#include "plugins/ops/common/calls.h"
#include "plugins/ops/common/definition.h"
#include "plugins/ops/common/promotion.h"
#include "plugins/ops/common/shapes.h"

namespace keyrail::ops {
namespace {

void ScaledMatmulRule(KrCall& call, const KrValue* args, KrValue* results) {
  const KrParam* params = call.op->schema->args;
  for (int i = 0; i < 5; ++i) {
    const KrTensor* x = TensorOf(args[i]);
    if (x != nullptr && Promote(DTypeOf(x), KR_DTYPE_FLOAT32) != KR_DTYPE_FLOAT32) {
      Fail(KR_ERROR_TYPE, "'", params[i].name, "' is ", DTypeName(DTypeOf(x)),
           ", which float32 does not hold; convert it first");
    }
  }
  const KrDType dtype = DTypeOr(args[5], KR_DTYPE_FLOAT32);
  CheckKind(dtype, kFloats);

  const Sizes a = ShapeOf(args[0].as.tensor);
  const Sizes b = ShapeOf(args[1].as.tensor);
  if (a.size() < 2 || b.size() != 2 || !Require(a[a.size() - 1] == b[0])) {
    Fail(KR_ERROR_VALUE, "cannot multiply shapes ", a, " and ", b,
         ": they must be (..., m, k) and (k, n)");
  }
  SizeVector shape(a);
  const auto check_fits = [&](int i, Sizes wanted) {
    if (!BroadcastsTo(ShapeOfOperand(args[i]), wanted)) {
      Fail(KR_ERROR_VALUE, "'", params[i].name, "' has shape ", ShapeOfOperand(args[i]),
           ", which does not broadcast to ", wanted);
    }
  };
  shape[shape.size() - 1] = 1;
  check_fits(2, shape);
  check_fits(3, SizeVector{1, b[1]});
  check_fits(4, SizeVector{1, b[1]});
  shape[shape.size() - 1] = b[1];
  results[0] = NewResult(call, dtype, shape);
}

Tensor ScaledMatmul(const KrValue* args) {
  const auto wide = [&](int i) { return CastTo(args[i].as.tensor, KR_DTYPE_FLOAT32); };
  Tensor product = "multiply"_op("multiply"_op("matmul"_op(wide(0), wide(1)), wide(2)), wide(3));
  if (args[4].tag != KR_NONE) product = "add"_op(product, wide(4));
  return CastTo(product.get(), DTypeOr(args[5], KR_DTYPE_FLOAT32));
}

Cost ScaledMatmulCost(const KrValue* args, const KrValue* results) {
  Cost cost = ProductCost(results[0], SizeAlong(args[0], -1));
  cost.flops = (args[4].tag != KR_NONE ? 3 : 2) * ElementsIn(results[0]);
  return cost;
}

}  // namespace

void DefineScaledProduct(const Registrar& registrar) {
  Define(registrar,
         {.schema = "scaled_matmul(Tensor x1, Tensor x2, Tensor scale1, Tensor scale2, "
                    "Tensor? bias=None, DType? dtype=None) -> Tensor",
          .doc = "`(x1 @ x2) * scale1 * scale2 + bias`, computed in float32 and then converted to "
                 "`dtype`, if there is one. `x1` has shape `(..., m, k)` and `x2` has `(k, n)`, "
                 "usually in a float8 "
                 "type. `scale1` has one element or one for each row, `(..., m, 1)`. `scale2` and "
                 "`bias` have one element or one for each column, `(n,)` or `(1, n)`.",
          .rule = kKernel<ScaledMatmulRule>,
          .decomposition = kReturns<ScaledMatmul>,
          .cost = ScaledMatmulCost,
          .attributes = {KeepsGradient()},
          .python = "kr",
          .takes_float8 = true});
}

}  // namespace keyrail::ops
