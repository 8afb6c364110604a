// Pooling by a window that slides over images, whose last axes are channels, rows and columns.

#include "keyrail/sdk/format.h"
#include "plugins/ops/nn/sliding.h"

namespace keyrail::ops {
namespace {

// The arguments are (input, kernel_size, stride, padding, ...).
Sliding SlidingOfPool(const KrValue* args, const KrValue& dilation, const KrValue& ceil_mode) {
  CheckSetting("kernel_size", args[1], 2, 1);
  CheckSetting("padding", args[3], 2, 0);
  const SizeVector taps = {strided::ForAxis(args[1], 0), strided::ForAxis(args[1], 1)};
  Sliding sliding(taps, args[2].tag == KR_NONE ? args[1] : args[2], args[3], dilation);
  for (const int axis : {0, 1}) {
    if (sliding.windows[axis].before > taps[axis].raw() / 2) {
      Fail(KR_ERROR_VALUE, "the padding ", FormatValue(args[3]),
           " is more than half of kernel_size ", FormatValue(args[1]));
    }
  }
  sliding.SlideOver(args[0].as.tensor, ceil_mode.as.i != 0);
  return sliding;
}

template <bool kIndices>
void MaxPoolRule(KrCall& call, const KrValue* args, KrValue* results) {
  const Sliding sliding = SlidingOfPool(args, args[4], args[5]);
  MarkPromoted(call, 0b1, LayerType(args, 1));
  results[0] = NewResult(call, kIndices ? KrDType{KR_DTYPE_INT64} : call.promoted_dtype,
                         EndingWith(args[0].as.tensor, sliding.counts));
}

Tensor MaxOfWindows(const Tensor& windows, bool keepdims = false) {
  return "max"_op(windows, Borrow({kr_int(-2), kr_int(-1)}), keepdims);
}

Tensor WindowsOfMaxPool(const KrValue* args, const Sliding& sliding) {
  return sliding.Unfold(CastTo(args[0].as.tensor, LayerType(args, 1)), kr_float(-kInfinity), 2);
}

Tensor MaxPool(const KrValue* args) {
  return MaxOfWindows(WindowsOfMaxPool(args, SlidingOfPool(args, args[4], args[5])));
}

Tensor MaxPoolIndices(const KrValue* args) {
  const Sliding sliding = SlidingOfPool(args, args[4], args[5]);
  const KrTensor* x = args[0].as.tensor;
  const Tensor windows = WindowsOfMaxPool(args, sliding);
  const Tensor wins = "bitwise_or"_op("equal"_op(windows, MaxOfWindows(windows, true)),
                                      "not_equal"_op(windows, windows));
  // Places count down to 1, so that the first is the largest and padding never wins.
  const Size area = Product(ShapeOf(x).last(2));
  const Tensor places =
      Reshaped("arange"_op(area, 0, -1, kr_none(), x->device), ShapeOf(x).last(2));
  return "subtract"_op(area,
                       MaxOfWindows("where"_op(wins, sliding.Unfold(places, kr_int(0), 2), 0)));
}

void AveragePoolRule(KrCall& call, const KrValue* args, KrValue* results) {
  const Sliding sliding = SlidingOfPool(args, Borrow({kr_int(1)}), args[4]);
  if (args[6].tag != KR_NONE && args[6].as.i == 0) {
    Fail(KR_ERROR_VALUE, "divisor_override cannot be 0");
  }
  MarkPromoted(call, 0b1, LayerType(args, 1));
  results[0] = NewResult(call, call.promoted_dtype, EndingWith(args[0].as.tensor, sliding.counts));
}

Tensor AveragePool(const KrValue* args) {
  const Sliding sliding = SlidingOfPool(args, Borrow({kr_int(1)}), args[4]);
  const KrTensor* x = args[0].as.tensor;
  const KrDType dtype = LayerType(args, 1);
  const Tensor sums =
      "sum"_op(sliding.Unfold(CastTo(args[0].as.tensor, Widened(dtype)), kr_int(0), 2),
               Borrow({kr_int(-2), kr_int(-1)}));
  if (args[6].tag != KR_NONE) return CastTo("divide"_op(sums, args[6]).get(), dtype);
  const auto counted = [&](int axis) {
    const Window& w = sliding.windows[axis];
    const int64_t margin = args[5].as.i != 0 ? w.before : 0;
    const Tensor starts = "subtract"_op(
        "multiply"_op("arange"_op(sliding.counts[axis], kr_none(), 1, kr_none(), x->device),
                      w.stride),
        w.before);
    const Tensor ends =
        "minimum"_op("add"_op(starts, sliding.extents[axis]), ShapeOf(x).last(2)[axis] + margin);
    return CastTo("subtract"_op(ends, "maximum"_op(starts, -margin)).get(), Widened(dtype));
  };
  return CastTo("divide"_op(sums, "multiply"_op("unsqueeze"_op(counted(0), 1), counted(1))).get(),
                dtype);
}

Cost PoolCost(const KrValue* args, const KrValue* results) {
  const std::span<const KrValue> kernel = ItemsOf(args[1]);
  return {.flops = ElementsIn(results[0]) * static_cast<double>(kernel.front().as.i) *
                   static_cast<double>(kernel.back().as.i)};
}

}  // namespace

void DefineWindows(const Registrar& registrar) {
  DefineConvolutions(registrar);
  DefineResampling(registrar);
  const auto pool = [&](const char* name, const char* options, const char* doc, KrKernel rule,
                        KrKernel decomposition) {
    const std::string schema =
        Concat(name, "(Tensor input, int[] kernel_size, int[]? stride=None, int[] padding=[0], ",
               options, ") -> Tensor");
    Define(registrar, {.schema = schema,
                       .doc = doc,
                       .rule = rule,
                       .decomposition = decomposition,
                       .cost = PoolCost});
  };
  const char* max_options = "int[] dilation=[1], bool ceil_mode=False";
  pool("max_pool2d", max_options,
       "The largest element of each window over the last two axes of `([batch,] channels, height, "
       "width)` images. Along an axis, window `i` has `kernel_size` taps, `dilation` apart, from "
       "`i * stride - padding` on, and taps outside the image are ignored. `stride` defaults to "
       "`kernel_size`. `ceil_mode` keeps a last window that overhangs, if it starts before the "
       "image ends. A setting is one number, or one for each axis. PyTorch's `max_pool2d`.",
       kKernel<MaxPoolRule<false>>, kReturns<MaxPool>);
  pool("max_pool2d_indices", max_options,
       "Where `max_pool2d` finds the first largest element of each window, as `row * width + "
       "column`. It is `height * width` for a dilated window that covers only padding.",
       kKernel<MaxPoolRule<true>>, kReturns<MaxPoolIndices>);
  pool("avg_pool2d",
       "bool ceil_mode=False, bool count_include_pad=True, int? divisor_override=None",
       "The mean of each window, which lies as in `max_pool2d`. The padding is zeros, which count "
       "only with `count_include_pad`; what overhangs the padding never counts. With "
       "`divisor_override`, each sum is divided by that number instead. PyTorch's `avg_pool2d`.",
       kKernel<AveragePoolRule>, kReturns<AveragePool>);
}

}  // namespace keyrail::ops
