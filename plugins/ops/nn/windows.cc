// Pooling by a window that slides over images, whose last axes are channels, rows and columns.

#include "keyrail/sdk/format.h"
#include "plugins/ops/nn/sliding.h"

namespace keyrail::ops {
namespace {

// The settings are (kernel_size, stride, padding, ...).
Sliding SlidingOfPool(const KrValue* settings, const KrValue& dilation, const KrValue& ceil_mode,
                      Sizes images) {
  const KrValue& kernel_size = settings[0];
  CheckSetting("kernel_size", kernel_size, 2, 1);
  CheckSetting("padding", settings[2], 2, 0);
  const SizeVector taps = {strided::ForAxis(kernel_size, 0), strided::ForAxis(kernel_size, 1)};
  Sliding sliding(taps, settings[1].tag == KR_NONE ? kernel_size : settings[1], settings[2],
                  dilation);
  for (const int axis : {0, 1}) {
    if (sliding.windows[axis].before > taps[axis].raw() / 2) {
      Fail(KR_ERROR_VALUE, "the padding ", FormatValue(settings[2]),
           " is more than half of kernel_size ", FormatValue(kernel_size));
    }
  }
  sliding.SlideOver(images, ceil_mode.as.i != 0);
  return sliding;
}

Sliding SlidingOfMaxPool(const KrValue* args) {
  return SlidingOfPool(args + 1, args[4], args[5], ShapeOf(args[0].as.tensor));
}

template <bool kIndices>
void MaxPoolRule(KrCall& call, const KrValue* args, KrValue* results) {
  const Sliding sliding = SlidingOfMaxPool(args);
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
  return MaxOfWindows(WindowsOfMaxPool(args, SlidingOfMaxPool(args)));
}

Tensor MaxPoolIndices(const KrValue* args) {
  const Sliding sliding = SlidingOfMaxPool(args);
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

// The arguments are (gradient, indices, input_size).
SizeVector ShapeBeforeMaxPool(const KrValue* args) {
  const SizeVector sizes = SizeVector::Of(args[2]);
  const auto is_size = [](Size size) { return Require(size >= 0); };
  if (sizes.size() == 0 || sizes.size() > RankOf(args[0].as.tensor) ||
      !std::ranges::all_of(Sizes(sizes), is_size)) {
    Fail(KR_ERROR_VALUE, "an input_size of ", Sizes(sizes), " does not suit a gradient of shape ",
         ShapeOf(args[0].as.tensor));
  }
  return EndingWith(args[0].as.tensor, sizes);
}

void MaxPoolGradientRule(KrCall& call, const KrValue* args, KrValue* results) {
  if (DTypeOf(args[1].as.tensor) != KR_DTYPE_INT64) {
    Fail(KR_ERROR_TYPE, "indices must be int64, not ", DTypeName(DTypeOf(args[1].as.tensor)));
  }
  CheckParameter(call, args, 1, ShapeOf(args[0].as.tensor));
  MarkPromoted(call, 0b1, LayerType(args, 1));
  results[0] = NewResult(call, call.promoted_dtype, ShapeBeforeMaxPool(args));
}

// Each plane has one more place, for the indices that are outside it.
Tensor MaxPoolGradient(const KrValue* args) {
  const SizeVector shape = ShapeBeforeMaxPool(args);
  const int axes = static_cast<int>(args[2].count);
  const Size area = Product(Sizes(shape).last(axes));
  SizeVector planes(Sizes(shape).first(shape.size() - axes));
  const Size count = Product(planes);
  planes.Append(SizeVector::Filled(axes, 1));
  const Tensor starts = "multiply"_op(
      "arange"_op(count, kr_none(), 1, kr_none(), args[0].as.tensor->device), area + 1);
  const Tensor places = "where"_op("less"_op(args[1], 0), area, "minimum"_op(args[1], area));
  const Tensor sums =
      "scatter_add"_op(CastTo(args[0].as.tensor, LayerType(args, 1)),
                       "add"_op(places, Reshaped(starts, planes)), 0, count * (area + 1));
  const KrValue inside[] = {kr_none(), area.AsValue(), kr_none()};
  return Reshaped(
      IndexAlong(Borrow(Reshaped(sums, SizeVector{count, area + 1})), 1, kr_slice(inside))
          .TakeTensor(),
      shape);
}

// The settings of avg_pool2d, which are its arguments after the input, over images of these sizes.
class Averaging {
 public:
  Averaging(const KrValue* settings, Sizes images)
      : sliding(SlidingOfPool(settings, Borrow({kr_int(1)}), settings[3], images)),
        sizes_(images.last(2)),
        counts_padding_(settings[4].as.i != 0),
        divisor_(settings[5]) {
    if (divisor_.tag != KR_NONE && divisor_.as.i == 0) {
      Fail(KR_ERROR_VALUE, "divisor_override cannot be 0");
    }
  }

  Tensor Starts(int axis, const KrDevice* device) const {
    return "multiply"_op("arange"_op(sliding.counts[axis], kr_none(), 1, kr_none(), device),
                         sliding.windows[axis].stride);
  }

  // x has an element for each window.
  Tensor Divided(const Tensor& x) const {
    if (divisor_.tag != KR_NONE) return "divide"_op(x, divisor_);
    const auto counted = [&](int axis) {
      const int64_t before = sliding.windows[axis].before;
      const int64_t margin = counts_padding_ ? before : 0;
      const Tensor starts = "subtract"_op(Starts(axis, x->device), before);
      const Tensor ends =
          "minimum"_op("add"_op(starts, sliding.extents[axis]), sizes_[axis] + margin);
      return CastTo("subtract"_op(ends, "maximum"_op(starts, -margin)).get(), DTypeOf(x.get()));
    };
    const Tensor rows = "unsqueeze"_op(counted(0), 1);
    return "divide"_op(x, "multiply"_op(rows, counted(1)));
  }

  const Sliding sliding;

 private:
  SizeVector sizes_;
  bool counts_padding_;
  KrValue divisor_;
};

void AveragePoolRule(KrCall& call, const KrValue* args, KrValue* results) {
  const Averaging averaging(args + 1, ShapeOf(args[0].as.tensor));
  MarkPromoted(call, 0b1, LayerType(args, 1));
  results[0] =
      NewResult(call, call.promoted_dtype, EndingWith(args[0].as.tensor, averaging.sliding.counts));
}

Tensor AveragePool(const KrValue* args) {
  const Averaging averaging(args + 1, ShapeOf(args[0].as.tensor));
  const KrDType dtype = LayerType(args, 1);
  const Tensor sums =
      "sum"_op(averaging.sliding.Unfold(CastTo(args[0].as.tensor, Widened(dtype)), kr_int(0), 2),
               Borrow({kr_int(-2), kr_int(-1)}));
  return CastTo(averaging.Divided(sums).get(), dtype);
}

// The arguments are (gradient, input_size, and then the settings).
void AveragePoolGradientRule(KrCall& call, const KrValue* args, KrValue* results) {
  const KrTensor* gradient = args[0].as.tensor;
  const SizeVector sizes = SizeVector::Of(args[1]);
  CheckImages(ShapeOf(gradient), 2);
  if (sizes.size() != 2 ||
      !Require(Equal(Averaging(args + 2, EndingWith(gradient, sizes)).sliding.counts,
                     ShapeOf(gradient).last(2)))) {
    Fail(KR_ERROR_VALUE, "an input_size of ", Sizes(sizes), " does not suit a gradient of shape ",
         ShapeOf(gradient));
  }
  MarkPromoted(call, 0b1, LayerType(args, 1));
  results[0] = NewResult(call, call.promoted_dtype, EndingWith(gradient, sizes));
}

Tensor AveragePoolGradient(const KrValue* args) {
  const SizeVector sizes = SizeVector::Of(args[1]);
  const Averaging averaging(args + 2, EndingWith(args[0].as.tensor, sizes));
  const KrDType dtype = LayerType(args, 1);
  Tensor y = averaging.Divided(CastTo(args[0].as.tensor, Widened(dtype)));
  for (const int i : {0, 1}) {
    const int axis = RankOf(y.get()) - 2 + i;
    const Size taps = averaging.sliding.extents[i];
    const Size before = averaging.sliding.windows[i].before;
    const Tensor starts = "unsqueeze"_op(averaging.Starts(i, y->device), 1);
    const Tensor places = "add"_op(starts, "arange"_op(taps, kr_none(), 1, kr_none(), y->device));
    y = "unsqueeze"_op(y, axis + 1);
    SizeVector repeated(ShapeOf(y.get()));
    repeated[axis + 1] = taps;
    y = "scatter_add"_op("broadcast_to"_op(y, SizeList(repeated)), places, axis,
                         before + sizes[i] + taps);
    const KrValue inside[] = {before.AsValue(), (before + sizes[i]).AsValue(), kr_none()};
    y = IndexAlong(Borrow(y), axis, kr_slice(inside)).TakeTensor();
  }
  return CastTo(y.get(), dtype);
}

Cost WindowsCost(const KrValue& windows, const KrValue& kernel_size) {
  const std::span<const KrValue> kernel = ItemsOf(kernel_size);
  return {.flops = ElementsIn(windows) * static_cast<double>(kernel.front().as.i) *
                   static_cast<double>(kernel.back().as.i)};
}

Cost PoolCost(const KrValue* args, const KrValue* results) {
  return WindowsCost(results[0], args[1]);
}

Cost AveragePoolGradientCost(const KrValue* args, const KrValue* /*results*/) {
  return WindowsCost(args[0], args[2]);
}

Cost MaxPoolGradientCost(const KrValue* args, const KrValue* /*results*/) {
  return {.flops = ElementsIn(args[0])};
}

}  // namespace

void DefineWindows(const Registrar& registrar) {
  DefineConvolutions(registrar);
  DefineResampling(registrar);
  const auto pool = [&](const char* name, const char* options, const char* doc, KrKernel rule,
                        KrKernel decomposition, Attributes attributes = {}) {
    const std::string schema =
        Concat(name, "(Tensor input, int[] kernel_size, int[]? stride=None, int[] padding=[0], ",
               options, ") -> Tensor");
    Define(registrar, {.schema = schema,
                       .doc = doc,
                       .rule = rule,
                       .decomposition = decomposition,
                       .cost = PoolCost,
                       .attributes = std::move(attributes)});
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
  const char* average_options =
      "bool ceil_mode=False, bool count_include_pad=True, int? divisor_override=None";
  pool("avg_pool2d", average_options,
       "The mean of each window, which lies as in `max_pool2d`. The padding is zeros, which count "
       "only with `count_include_pad`; what overhangs the padding never counts. With "
       "`divisor_override`, each sum is divided by that number instead. PyTorch's `avg_pool2d`.",
       kKernel<AveragePoolRule>, kReturns<AveragePool>, {KeepsGradient()});
  Define(registrar,
         {.schema =
              "max_pool_gradient(Tensor gradient, Tensor indices, SymInt[] input_size) -> Tensor",
          .doc = "The gradient of the input of any max pooling, whose last axes have `input_size`. "
                 "Each element of `gradient` is added at the row-major place among those axes that "
                 "`indices` gives for it, or nowhere if there is no such place.",
          .rule = kKernel<MaxPoolGradientRule>,
          .decomposition = kReturns<MaxPoolGradient>,
          .cost = MaxPoolGradientCost});
  Define(registrar,
         {.schema = Concat("avg_pool2d_gradient(Tensor gradient, SymInt[] input_size, "
                           "int[] kernel_size, int[]? stride=None, int[] padding=[0], ",
                           average_options, ") -> Tensor"),
          .doc = "The gradient of the input of `avg_pool2d` with these settings, whose height and "
                 "width are `input_size`, given the `gradient` of its result.",
          .rule = kKernel<AveragePoolGradientRule>,
          .decomposition = kReturns<AveragePoolGradient>,
          .cost = AveragePoolGradientCost});
}

}  // namespace keyrail::ops
