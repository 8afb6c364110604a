// Matrix products.

#include "plugins/ops/common/calls.h"
#include "plugins/ops/common/definition.h"
#include "plugins/ops/common/promotion.h"
#include "plugins/ops/common/shapes.h"

namespace keyrail::ops {
namespace {

void MatmulRule(KrCall& call, const KrValue* args, KrValue* results) {
  const Sizes a = ShapeOf(args[0].as.tensor);
  const Sizes b = ShapeOf(args[1].as.tensor);
  const auto reject = [&](const auto&... why) {
    Fail(KR_ERROR_VALUE, "cannot multiply shapes ", a, " and ", b, ": ", why...);
  };
  if (a.size() == 0 || b.size() == 0) reject("each needs at least one dimension");
  const Size inner_a = a[a.size() - 1];
  const Size inner_b = b[std::max(b.size() - 2, 0)];
  if (!Require(inner_a == inner_b)) reject("inner sizes ", inner_a, " and ", inner_b, " differ");

  SizeVector shape(a.first(std::max(a.size() - 2, 0)));
  if (b.size() > 2 && !BroadcastWith(shape, b.first(b.size() - 2))) {
    reject("the batch dimensions do not broadcast");
  }
  if (a.size() > 1) shape.push_back(a[a.size() - 2]);
  if (b.size() > 1) shape.push_back(b[b.size() - 1]);
  MarkPromoted(call, 0b11, Promote(DTypeOf(args[0].as.tensor), DTypeOf(args[1].as.tensor)));
  results[0] = NewResult(call, call.promoted_dtype, shape);
}

void LinearRule(KrCall& call, const KrValue* args, KrValue* results) {
  const Sizes input = ShapeOf(args[0].as.tensor);
  const Sizes weight = ShapeOf(args[1].as.tensor);
  if (input.size() == 0 || weight.size() != 2 || !Require(input[input.size() - 1] == weight[1])) {
    Fail(KR_ERROR_VALUE, "cannot apply a weight of shape ", weight, " to an input of shape ", input,
         ": they must be (out, in) and (..., in)");
  }
  if (const KrTensor* bias = TensorOf(args[2]);
      bias != nullptr && !Require(Equal(ShapeOf(bias), weight.first(1)))) {
    Fail(KR_ERROR_VALUE, "the bias has shape ", ShapeOf(bias), ", and a weight of shape ", weight,
         " needs ", weight.first(1));
  }
  SizeVector shape(input);
  shape[shape.size() - 1] = weight[0];
  MarkPromoted(call, 0b111, ResultType({args, 3}));
  results[0] = NewResult(call, call.promoted_dtype, shape);
}

Tensor Linear(const KrValue* args) {
  const KrDType dtype = ResultType({args, 3});
  if (args[2].tag == KR_NONE)
    return "matmul"_op(CastTo(args[0].as.tensor, dtype), "transpose"_op(args[1]));
  // A half type is rounded once, after the bias has been added.
  const Tensor product =
      "matmul"_op(CastTo(args[0].as.tensor, Widened(dtype)), "transpose"_op(args[1]));
  return CastTo("add"_op(product, args[2]).get(), dtype);
}

Cost MatmulCost(const KrValue* args, const KrValue* results) {
  return ProductCost(results[0], SizeAlong(args[0], -1));
}

Cost LinearCost(const KrValue* args, const KrValue* results) {
  Cost cost = MatmulCost(args, results);
  if (args[2].tag != KR_NONE) cost.flops = ElementsIn(results[0]);
  return cost;
}

}  // namespace

void DefineProducts(const Registrar& registrar) {
  Define(registrar,
         {.schema = "matmul(Tensor x1, Tensor x2) -> Tensor",
          .doc = "The matrix product `x1 @ x2`, as in NumPy. Leading axes are batches, which "
                 "broadcast. A vector is a row on the left and a column on the right.",
          .derive = KR_DERIVE_OUT,
          .rule = kKernel<MatmulRule>,
          .cost = MatmulCost,
          .autocast = Autocast::kHalf,
          .python = "kr linalg"});
  Define(registrar,
         {.schema = "linear(Tensor input, Tensor weight, Tensor? bias=None) -> Tensor",
          .doc = "`input @ weight.T + bias`, for a `weight` of shape `(outputs, inputs)` and a "
                 "`bias` of shape `(outputs,)`. `input` may have any leading axes.",
          .rule = kKernel<LinearRule>,
          .decomposition = kReturns<Linear>,
          .cost = LinearCost,
          .autocast = Autocast::kHalf,
          .attributes = {KeepsGradient()}});
}

}  // namespace keyrail::ops
