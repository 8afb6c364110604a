// Layers that slide a window over images, whose last three axes are channels, rows and columns.

#include "keyrail/sdk/format.h"
#include "libs/strided/window.h"
#include "plugins/ops/common/definition.h"
#include "plugins/ops/nn/layers.h"

namespace keyrail::ops {
namespace {

using strided::Window;

// Keeps products of two such numbers within 64 bits.
constexpr int64_t kLargestSetting = INT32_MAX;

void CheckSetting(const char* name, const KrValue& list, int64_t least, bool allows_four = false) {
  if (list.tag == KR_NONE) return;
  bool valid = list.count == 1 || list.count == 2 || (allows_four && list.count == 4);
  for (const KrValue& item : ItemsOf(list)) {
    valid = valid && item.as.i >= least && item.as.i <= kLargestSetting;
  }
  if (!valid) {
    Fail(KR_ERROR_VALUE, name, " must be one or two integers from ", least, " to ", kLargestSetting,
         ", not ", FormatValue(list));
  }
}

// The windows along the rows and the columns of an image, and how many of them fit.
struct Sliding {
  Window windows[2];
  Size extents[2];  // Unlike the windows' own, they may be symbolic.
  Size counts[2];

  Sliding(const KrTensor* image, const Window& rows, const Window& cols, Sizes taps, bool ceil_mode)
      : windows{rows, cols},
        extents{(taps[0] - 1) * rows.dilation + 1, (taps[1] - 1) * cols.dilation + 1} {
    if (RankOf(image) != 3 && RankOf(image) != 4) {
      Fail(KR_ERROR_VALUE, "the input must have 3 or 4 dimensions, not shape ", ShapeOf(image));
    }
    for (const int axis : {0, 1}) {
      const Window& w = windows[axis];
      const Size size = ShapeOf(image).last(2)[axis];
      const Size room = size + w.before + w.after - extents[axis] + (ceil_mode ? w.stride - 1 : 0);
      if (!Require((room >= 0) & (size > 0))) {
        Fail(KR_ERROR_VALUE, "a window of ", extents[0], " by ", extents[1],
             " does not fit an input of shape ", ShapeOf(image), " and its padding");
      }
      // A window that overhangs still has to start before the padding at the end.
      counts[axis] = (ceil_mode ? Min(room, size + w.before - 1) : room) / w.stride + 1;
    }
  }

  SizeVector ResultShape(Sizes leading) const {
    SizeVector shape(leading);
    for (const Size count : counts) shape.push_back(count);
    return shape;
  }

  // Replaces the last two axes by those of the result, and then those of the window.
  Tensor Unfold(const Tensor& x, const KrValue& fill) const {
    const int rank = RankOf(x.get());
    SizeVector shape(ShapeOf(x.get()));
    KrValue inside[2][3];
    KrValue reached[2][3];
    KrValue tapped[2][3];
    for (const int axis : {0, 1}) {
      const Window& w = windows[axis];
      const Size end = shape[rank - 2 + axis] + w.before;
      const Size reach = (counts[axis] - 1) * w.stride + extents[axis];
      shape[rank - 2 + axis] = Max(end, reach);
      std::ranges::copy(std::array{kr_int(w.before), end.AsValue(), kr_none()}, inside[axis]);
      std::ranges::copy(std::array{kr_none(), reach.AsValue(), kr_none()}, reached[axis]);
      std::ranges::copy(std::array{kr_none(), kr_none(), kr_int(w.dilation)}, tapped[axis]);
    }
    const auto slice = [](const KrValue* parts) { return KrValue{KR_SLICE, 3, {.items = parts}}; };
    const auto index = [&](const auto& parts) {
      return std::array{KrValue{KR_ELLIPSIS, 0, {}}, slice(parts[0]), slice(parts[1])};
    };
    Tensor padded = x;
    if (!Known(Equal(shape, ShapeOf(x.get())))) {
      padded = "full"_op(static_cast<KrValue>(SizeList(shape)), fill, kr_dtype(DTypeOf(x.get())),
                         x->device);
      padded = "slice_scatter"_op(padded, x, ListValue(index(inside)));
    }
    Tensor view = "slice"_op(padded, ListValue(index(reached)));
    for (const int axis : {0, 1}) {
      view = "unfold"_op(view, rank - 2 + axis, extents[axis], windows[axis].stride);
    }
    return "slice"_op(view, ListValue(index(tapped)));
  }
};

Sizes Leading(const KrTensor* x, int dropped) { return ShapeOf(x).first(RankOf(x) - dropped); }

Sliding SlidingOfConvolution(const KrValue* args) {
  const Sizes weight = ShapeOf(args[1].as.tensor);
  if (weight.size() != 4 || !Require((weight[2] > 0) & (weight[2] <= kLargestSetting) &
                                     (weight[3] > 0) & (weight[3] <= kLargestSetting))) {
    Fail(KR_ERROR_VALUE, "the weight must have 4 dimensions and a window, not shape ", weight);
  }
  CheckSetting("stride", args[3], 1);
  CheckSetting("padding", args[4], 0, /*allows_four=*/true);
  CheckSetting("dilation", args[5], 1);
  const auto window = [&](int axis) { return Window::Of(axis, 1, args[3], args[4], args[5]); };
  return {args[0].as.tensor, window(0), window(1), weight.last(2), false};
}

SizeVector ConvolvedShape(const KrValue* args, const Sliding& sliding) {
  SizeVector leading(Leading(args[0].as.tensor, 3));
  leading.push_back(ShapeOf(args[1].as.tensor)[0]);
  return sliding.ResultShape(leading);
}

void ConvolutionRule(KrCall& call, const KrValue* args, KrValue* results) {
  const Sliding sliding = SlidingOfConvolution(args);
  const Sizes input = ShapeOf(args[0].as.tensor);
  const Sizes weight = ShapeOf(args[1].as.tensor);
  const int64_t groups = args[6].as.i;
  if (groups < 1 ||
      !Require((weight[0] % groups == 0) & (weight[1] * groups == input.last(3)[0]))) {
    Fail(KR_ERROR_VALUE, "a weight of shape ", weight, " in ", groups,
         " groups does not suit an input of shape ", input);
  }
  CheckParameter(call, args, 2, weight.first(1));
  MarkPromoted(call, 0b111, LayerType(args, 3));
  results[0] = NewResult(call, call.promoted_dtype, ConvolvedShape(args, sliding));
}

Tensor Convolution(const KrValue* args) {
  const Sliding sliding = SlidingOfConvolution(args);
  const KrDType dtype = LayerType(args, 3);
  const Sizes weight = ShapeOf(args[1].as.tensor);
  const Size groups = args[6].as.i;
  const Size depth = Product(weight.last(3));
  const Tensor windows = sliding.Unfold(CastTo(args[0].as.tensor, Widened(dtype)), kr_int(0));
  const Tensor columns = Reshaped("swapaxes"_op("swapaxes"_op(windows, -4, -2), -3, -1),
                                  SizeVector{Product(Leading(args[0].as.tensor, 3)), groups, depth,
                                             sliding.counts[0] * sliding.counts[1]});
  const Tensor filters = Reshaped(CastTo(args[1].as.tensor, Widened(dtype)),
                                  SizeVector{groups, weight[0] / groups, depth});
  Tensor y = Reshaped("matmul"_op(filters, columns), ConvolvedShape(args, sliding));
  if (args[2].tag != KR_NONE) y = "add"_op(y, PerChannel(args[2], Widened(dtype), 2));
  return CastTo(y.get(), dtype);
}

Sliding SlidingOfPool(const KrValue* args, const KrValue& dilation, const KrValue& ceil_mode) {
  CheckSetting("kernel_size", args[1], 1);
  CheckSetting("stride", args[2], 1);
  CheckSetting("padding", args[3], 0);
  CheckSetting("dilation", dilation, 1);
  const auto window = [&](int axis) {
    const Window w = Window::OfPool(axis, args[1], args[2], args[3], dilation);
    if (w.before > w.taps / 2) {
      Fail(KR_ERROR_VALUE, "the padding ", FormatValue(args[3]),
           " is more than half of kernel_size ", FormatValue(args[1]));
    }
    return w;
  };
  const Window rows = window(0);
  const Window cols = window(1);
  return {args[0].as.tensor, rows, cols, SizeVector{rows.taps, cols.taps}, ceil_mode.as.i != 0};
}

template <bool kIndices>
void MaxPoolRule(KrCall& call, const KrValue* args, KrValue* results) {
  const Sliding sliding = SlidingOfPool(args, args[4], args[5]);
  MarkPromoted(call, 0b1, LayerType(args, 1));
  results[0] = NewResult(call, kIndices ? KrDType{KR_DTYPE_INT64} : call.promoted_dtype,
                         sliding.ResultShape(Leading(args[0].as.tensor, 2)));
}

Tensor MaxOfWindows(const Tensor& windows, bool keepdims = false) {
  return "max"_op(windows, Borrow({kr_int(-2), kr_int(-1)}), keepdims);
}

Tensor WindowsOfMaxPool(const KrValue* args, const Sliding& sliding) {
  return sliding.Unfold(CastTo(args[0].as.tensor, LayerType(args, 1)), kr_float(-kInfinity));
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
  return "subtract"_op(area, MaxOfWindows("where"_op(wins, sliding.Unfold(places, kr_int(0)), 0)));
}

void AveragePoolRule(KrCall& call, const KrValue* args, KrValue* results) {
  const Sliding sliding = SlidingOfPool(args, kr_none(), args[4]);
  if (args[6].tag != KR_NONE && args[6].as.i == 0) {
    Fail(KR_ERROR_VALUE, "divisor_override cannot be 0");
  }
  MarkPromoted(call, 0b1, LayerType(args, 1));
  results[0] =
      NewResult(call, call.promoted_dtype, sliding.ResultShape(Leading(args[0].as.tensor, 2)));
}

Tensor AveragePool(const KrValue* args) {
  const Sliding sliding = SlidingOfPool(args, kr_none(), args[4]);
  const KrTensor* x = args[0].as.tensor;
  const KrDType dtype = LayerType(args, 1);
  const Tensor sums = "sum"_op(sliding.Unfold(CastTo(args[0].as.tensor, Widened(dtype)), kr_int(0)),
                               Borrow({kr_int(-2), kr_int(-1)}));
  if (args[6].tag != KR_NONE) return CastTo("divide"_op(sums, args[6]).get(), dtype);
  const auto counted = [&](int axis) {
    const Window& w = sliding.windows[axis];
    const int64_t margin = args[5].as.i != 0 ? w.before : 0;
    const Tensor starts = "subtract"_op(
        "multiply"_op("arange"_op(sliding.counts[axis], kr_none(), 1, kr_none(), x->device),
                      w.stride),
        w.before);
    const Tensor ends = "minimum"_op("add"_op(starts, w.taps), ShapeOf(x).last(2)[axis] + margin);
    return CastTo("subtract"_op(ends, "maximum"_op(starts, -margin)).get(), Widened(dtype));
  };
  return CastTo("divide"_op(sums, "multiply"_op("unsqueeze"_op(counted(0), 1), counted(1))).get(),
                dtype);
}

Cost ConvolutionCost(const KrValue* args, const KrValue* results) {
  Cost cost = ProductCost(results[0], ElementsIn(args[1]) / std::max(SizeAlong(args[1], 0), 1.0));
  if (args[2].tag != KR_NONE) cost.flops = ElementsIn(results[0]);
  return cost;
}

Cost PoolCost(const KrValue* args, const KrValue* results) {
  const std::span<const KrValue> kernel = ItemsOf(args[1]);
  return {.flops = ElementsIn(results[0]) * static_cast<double>(kernel.front().as.i) *
                   static_cast<double>(kernel.back().as.i)};
}

}  // namespace

void DefineWindows(const Registrar& registrar) {
  Define(registrar,
         {.schema = "conv2d(Tensor input, Tensor weight, Tensor? bias=None, int[] stride=[1], "
                    "int[] padding=[0], int[] dilation=[1], int groups=1) -> Tensor",
          .doc = "Cross-correlates images with filters. Four numbers of padding are the top, the "
                 "bottom, the left and the right.",
          .rule = kKernel<ConvolutionRule>,
          .decomposition = kReturns<Convolution>,
          .cost = ConvolutionCost,
          .autocast = Autocast::kHalf});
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
  pool("max_pool2d", max_options, "The largest element of each window.",
       kKernel<MaxPoolRule<false>>, kReturns<MaxPool>);
  pool("max_pool2d_indices", max_options,
       "row * width + column of the first largest element of each window.",
       kKernel<MaxPoolRule<true>>, kReturns<MaxPoolIndices>);
  pool("avg_pool2d",
       "bool ceil_mode=False, bool count_include_pad=True, int? divisor_override=None",
       "The mean of each window.", kKernel<AveragePoolRule>, kReturns<AveragePool>);
}

}  // namespace keyrail::ops
