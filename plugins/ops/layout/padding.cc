// pad, with NumPy's commonest modes.

#include "keyrail/sdk/format.h"
#include "plugins/ops/common/calls.h"
#include "plugins/ops/common/definition.h"
#include "plugins/ops/common/shapes.h"

namespace keyrail::ops {
namespace {

constexpr std::string_view kPadModes[] = {"constant", "edge", "reflect", "symmetric", "wrap"};

// Side 0 comes before the axis, and side 1 after it.
Size PadWidth(const KrValue* args, int axis, int side) {
  return Size::Of(args[1].as.items[2 * axis + side]);
}

SizeVector PaddedShape(const KrValue* args) {
  SizeVector shape(ShapeOf(args[0].as.tensor));
  for (int i = 0; i < shape.size(); ++i) shape[i] += PadWidth(args, i, 0) + PadWidth(args, i, 1);
  return shape;
}

void PadRule(KrCall& call, const KrValue* args, KrValue* results) {
  const KrTensor* x = args[0].as.tensor;
  const std::string_view mode = StringOf(args[2]);
  if (std::ranges::count(kPadModes, mode) == 0) {
    Fail(KR_ERROR_VALUE, "the mode must be 'constant', 'edge', 'reflect', 'symmetric' or 'wrap', ",
         "not '", mode, "'");
  }
  const auto is_width = [](const KrValue& width) { return Require(Size::Of(width) >= 0); };
  if (std::ssize(ItemsOf(args[1])) != int64_t{2} * RankOf(x) ||
      !std::ranges::all_of(ItemsOf(args[1]), is_width)) {
    Fail(KR_ERROR_VALUE, "needs two widths for each axis of shape ", ShapeOf(x),
         ", none of them negative, not ", FormatValue(args[1]));
  }
  if (args[3].tag != KR_NONE && args[3].count != 1 && args[3].count != args[1].count) {
    Fail(KR_ERROR_VALUE, "needs one value, or one for each width, not ", FormatValue(args[3]));
  }
  for (const KrValue& value : ItemsOf(args[3])) CheckAssignable(DTypeOf(x), {}, value);
  const SizeVector shape = PaddedShape(args);
  for (int i = 0; mode != "constant" && i < shape.size(); ++i) {
    if (!Require((ShapeOf(x)[i] > 0) | (shape[i] == ShapeOf(x)[i]))) {
      Fail(KR_ERROR_VALUE, "'", mode, "' cannot extend the empty axis ", i, " of ", ShapeOf(x));
    }
  }
  results[0] = NewResult(call, DTypeOf(x), shape);
}

Tensor PadWithValues(const KrValue* args) {
  const KrTensor* x = args[0].as.tensor;
  KrValue bounds[KR_MAX_RANK][3];
  KrValue inside[KR_MAX_RANK];
  for (int i = 0; i < RankOf(x); ++i) {
    bounds[i][0] = PadWidth(args, i, 0).AsValue();
    bounds[i][1] = (PadWidth(args, i, 0) + ShapeOf(x)[i]).AsValue();
    bounds[i][2] = kr_none();
    inside[i] = kr_slice(bounds[i]);
  }
  const std::span<const KrValue> values = ItemsOf(args[3]);
  const KrValue first = values.empty() ? kr_int(0) : values[0];
  const auto differs = [&](const KrValue& value) { return !Identical(value, first); };
  const SizeList shape(PaddedShape(args));
  if (std::ranges::none_of(values, differs)) {
    const Tensor element = first.tag == KR_TENSOR
                               ? "reshape"_op(CastTo(first.as.tensor, DTypeOf(x)), ListValue({}))
                               : "full"_op(ListValue({}), first, kr_dtype(DTypeOf(x)), x->device);
    return "slice_scatter"_op("broadcast_to"_op(element, shape), x, kr_list(inside, RankOf(x)));
  }
  // x goes in last, so that its gradient does not pass through the other writes.
  Tensor padded = "zeros"_op(shape, kr_dtype(DTypeOf(x)), x->device);
  for (int i = 0; i < std::ssize(values); ++i) {
    KrValue margin[] = {kr_none(), kr_none(), kr_none()};
    margin[1 - i % 2] = bounds[i / 2][i % 2];
    "copy_"_op(IndexAlong(Borrow(padded), i / 2, kr_slice(margin)), values[i]);
  }
  "copy_"_op("slice"_op(padded, kr_list(inside, RankOf(x))), args[0]);
  return padded;
}

// For each position of the padded axis, the one that it copies.
Tensor PadSources(const KrValue* args, int axis) {
  const KrTensor* x = args[0].as.tensor;
  const std::string_view mode = StringOf(args[2]);
  const Size size = ShapeOf(x)[axis];
  const Tensor places = "arange"_op(-PadWidth(args, axis, 0), size + PadWidth(args, axis, 1), 1,
                                    kr_none(), x->device);
  if (mode == "edge") return "clip"_op(places, 0, size - 1);
  if (mode == "wrap") return "remainder"_op(places, size);
  // The elements, then their mirror image, over and over.
  const Size repeats_edge = mode == "symmetric" ? 1 : 0;
  const Size period = Max((size - 1 + repeats_edge) * 2, 1);
  const Tensor phase = "remainder"_op(places, period);
  return "minimum"_op(phase, "subtract"_op(period - repeats_edge, phase));
}

Tensor Pad(const KrValue* args) {
  if (StringOf(args[2]) == "constant") return PadWithValues(args);
  Tensor x = Tensor::Share(args[0].as.tensor);
  for (int axis = 0; axis < RankOf(x.get()); ++axis) {
    if (Known(PadWidth(args, axis, 0) + PadWidth(args, axis, 1) == 0)) continue;
    x = "gather"_op(x, PadSources(args, axis), axis);
  }
  return x;
}

}  // namespace

void DefinePadding(const Registrar& registrar) {
  Define(
      registrar,
      {.schema = R"(pad(Tensor x, SymInt[] widths, str mode="constant", Operand[]? values=None) )"
                 "-> Tensor",
       .doc =
           "A copy of `x` with elements added before and after each axis, as in NumPy's `pad`. "
           "`widths` has two counts for each axis in turn: before, then after. The mode "
           "`\"constant\"` adds `values`, which holds one number or 0-d tensor, or one for each "
           "width; the default is 0, and later axes fill the corners. `\"edge\"` repeats the "
           "element at the edge, `\"reflect\"` mirrors about it, `\"symmetric\"` mirrors it too, "
           "and `\"wrap\"` goes on from the other end.",
       .rule = kKernel<PadRule>,
       .decomposition = kReturns<Pad>,
       .attributes = {RecordedInParts()},
       .takes_float8 = true});
}

}  // namespace keyrail::ops
