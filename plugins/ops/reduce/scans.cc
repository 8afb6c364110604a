// Running totals along an axis, and the differences that undo them.

#include "plugins/ops/common/calls.h"
#include "plugins/ops/common/definition.h"
#include "plugins/ops/common/promotion.h"
#include "plugins/ops/common/shapes.h"

namespace keyrail::ops {
namespace {

void CumulativeRule(KrCall& call, const KrValue* args, KrValue* results) {
  const KrTensor* x = args[0].as.tensor;
  if (args[1].tag == KR_NONE && RankOf(x) != 1) {
    Fail(KR_ERROR_VALUE, "needs an axis for a tensor of shape ", ShapeOf(x));
  }
  const int axis = args[1].tag == KR_NONE ? 0 : NormalizeAxis(args[1].as.i, RankOf(x));
  const KrDType dtype = DTypeOr(args[2], TotalType(DTypeOf(x)));
  CheckAssignable(dtype, ShapeOf(x), args[0]);
  MarkPromoted(call, 0b1, dtype);
  SizeVector shape(ShapeOf(x));
  shape[axis] += args[3].as.i;
  results[0] = NewResult(call, dtype, shape);
}

// `x` between the two ends, either of which may be none, or 0-d for one layer of that value.
Tensor Extended(KrTensor* x, int axis, const KrValue& before, const KrValue& after) {
  SizeVector layer(ShapeOf(x));
  layer[axis] = 1;
  ValueArray<3> parts;
  for (KrTensor* part : {TensorOf(before), x, TensorOf(after)}) {
    if (part == nullptr) continue;
    parts.Append(RankOf(part) == 0 ? "broadcast_to"_op(part, SizeList(layer))
                                   : Tensor::Share(part));
  }
  return parts.size() == 1 ? Tensor::Share(x) : "concat"_op(ListValue(parts.span()), axis);
}

Tensor Diff(const KrValue* args) {
  KrTensor* given = args[0].as.tensor;
  const int64_t times = args[1].as.i;
  if (times < 0) Fail(KR_ERROR_VALUE, "n must not be negative, but it is ", times);
  if (RankOf(given) == 0) Fail(KR_ERROR_VALUE, "needs at least one axis, not shape ()");
  const int axis = NormalizeAxis(args[2].as.i, RankOf(given));
  Tensor x = Extended(given, axis, args[3], args[4]);
  const auto part = [&](KrValue start, KrValue stop) {
    const KrValue bounds[] = {start, stop, kr_none()};
    return IndexAlong(Borrow(x), axis, kr_slice(bounds));
  };
  const Op& difference = DTypeOf(x.get()) == KR_DTYPE_BOOL ? "not_equal"_op : "subtract"_op;
  for (int64_t i = 0; i < times; ++i) {
    x = difference(part(kr_int(1), kr_none()), part(kr_none(), kr_int(-1)));
    // Stopping early only saves time, so it is worth a guard only if many steps are left.
    const Size left = ShapeOf(x.get())[axis];
    if (times - i > 64 ? !Require(left != 0) : Known(left == 0)) break;
  }
  return x.get() == given ? "copy"_op(x) : x;
}

}  // namespace

void DefineScans(const Registrar& registrar) {
  const auto cumulative = [&](const char* name, const char* doc) {
    const std::string schema = Concat(
        name,
        "(Tensor x, int? axis=None, *, DType? dtype=None, bool include_initial=False) -> Tensor");
    Define(registrar, {.schema = schema,
                       .doc = doc,
                       .derive = KR_DERIVE_OUT,
                       .rule = kKernel<CumulativeRule>,
                       .cost = 1.0,
                       .autocast = Autocast::kFloat32,
                       .attributes = {WidensForOut()},
                       .python = "kr"});
  };
  cumulative(
      "cumulative_sum",
      "The running sum along the axis, which a vector need not name, in the dtype that `sum` "
      "gives. With `include_initial` it starts with an extra 0. NumPy's `cumulative_sum`.");
  cumulative("cumulative_prod",
             "The running product along the axis, which a vector need not name, in the dtype that "
             "`prod` gives. With `include_initial` it starts with an extra 1.");
  Define(registrar,
         {.schema = "diff(Tensor x, int n=1, int axis=-1, Tensor? prepend=None, "
                    "Tensor? append=None) -> Tensor",
          .doc = "Each element less the one before it along the axis, `n` times over; `!=` for "
                 "bools. `prepend` and `append` are joined to `x` first. NumPy's `diff`.",
          .decomposition = kReturns<Diff>,
          .python = "kr"});
}

}  // namespace keyrail::ops
