// Convolutions of one to three axes, transposed or not. All of them decompose into conv2d and
// matrix products, so a device needs only those kernels.

#include <numeric>
#include <utility>

#include "keyrail/sdk/format.h"
#include "plugins/ops/nn/sliding.h"

namespace keyrail::ops {
namespace {

// Checks the window of a weight, and returns it.
Sizes TapsOf(Sizes weight, int rank) {
  const auto is_window = [](Size taps) { return Require((taps > 0) & (taps <= kLargestSetting)); };
  if (weight.size() != rank + 2 || !std::ranges::all_of(weight.last(rank), is_window)) {
    Fail(KR_ERROR_VALUE, "the weight must have ", rank + 2, " dimensions and a window, not shape ",
         weight);
  }
  return weight.last(rank);
}

// The nearest rank that a weight may have, for an operator that takes any.
int WindowRank(int weight_rank) { return std::clamp(weight_rank - 2, 1, kMostWindowAxes); }

Size BatchOf(const KrValue& x, int rank) {
  return RankOf(x.as.tensor) == rank + 2 ? ShapeOf(x.as.tensor)[0] : Size(1);
}

// The shape of x with other channels, and other sizes after them.
SizeVector WithChannels(const KrValue& x, Size channels, Sizes sizes) {
  SizeVector shape = EndingWith(x.as.tensor, sizes);
  shape[shape.size() - sizes.size() - 1] = channels;
  return shape;
}

// The input is the first argument, and the groups are the seventh.
void CheckGroups(const KrValue* args, Sizes weight, int rank, bool is_transposed) {
  const Sizes input = ShapeOf(args[0].as.tensor);
  const int64_t groups = args[6].as.i;
  if (groups < 1 ||
      !Require((weight[0] % groups == 0) &
               ((is_transposed ? weight[0] : weight[1] * groups) == input.last(rank + 1)[0]))) {
    Fail(KR_ERROR_VALUE, "a weight of shape ", weight, " in ", groups,
         " groups does not suit an input of shape ", input);
  }
}

Sliding SlidingOfConvolution(const KrValue* args, Sizes weight, int rank) {
  Sliding sliding(TapsOf(weight, rank), args[3], args[4], args[5]);
  sliding.SlideOver(ShapeOf(args[0].as.tensor));
  return sliding;
}

template <int kRank>
void ConvolutionRule(KrCall& call, const KrValue* args, KrValue* results) {
  const Sizes weight = ShapeOf(args[1].as.tensor);
  const Sliding sliding = SlidingOfConvolution(args, weight, kRank);
  CheckGroups(args, weight, kRank, /*is_transposed=*/false);
  CheckParameter(call, args, 2, weight.first(1));
  MarkPromoted(call, 0b111, LayerType(args, 3));
  results[0] =
      NewResult(call, call.promoted_dtype, WithChannels(args[0], weight[0], sliding.counts));
}

// A line is an image of one row.
Tensor Conv1d(const KrValue* args) {
  const Window w = SlidingOfConvolution(args, ShapeOf(args[1].as.tensor), 1).windows[0];
  const Tensor y = "conv2d"_op(
      "unsqueeze"_op(args[0], -2), "unsqueeze"_op(args[1], -2), args[2],
      SizeList(SizeVector{1, w.stride}),
      SizeList(w.before == w.after ? SizeVector{0, w.before} : SizeVector{0, 0, w.before, w.after}),
      SizeList(SizeVector{1, w.dilation}), args[6]);
  return "squeeze"_op(y, Borrow({kr_int(-2)}));
}

Tensor Conv2d(const KrValue* args) {
  const Sizes weight = ShapeOf(args[1].as.tensor);
  const Sliding sliding = SlidingOfConvolution(args, weight, 2);
  const KrDType dtype = LayerType(args, 3);
  const Size groups = args[6].as.i;
  const Size depth = Product(weight.last(3));
  const Tensor windows = sliding.Unfold(CastTo(args[0].as.tensor, Widened(dtype)), kr_int(0), 2);
  const Tensor columns =
      Reshaped("swapaxes"_op("swapaxes"_op(windows, -4, -2), -3, -1),
               SizeVector{BatchOf(args[0], 2), groups, depth, Product(sliding.counts)});
  const Tensor filters = Reshaped(CastTo(args[1].as.tensor, Widened(dtype)),
                                  SizeVector{groups, weight[0] / groups, depth});
  Tensor y =
      Reshaped("matmul"_op(filters, columns), WithChannels(args[0], weight[0], sliding.counts));
  if (args[2].tag != KR_NONE) y = "add"_op(y, PerChannel(args[2], Widened(dtype), 2));
  return CastTo(y.get(), dtype);
}

// Along the depth, the windows join the batch and their taps join the channels. Kernels are quicker
// for groups of one channel, so if the call has those, each tap is a group and they are added up.
Tensor Conv3d(const KrValue* args) {
  const Sizes input = ShapeOf(args[0].as.tensor).last(4);
  const Sizes weight = ShapeOf(args[1].as.tensor);
  const Sliding sliding = SlidingOfConvolution(args, weight, 3);
  const auto& [deep, rows, cols] = sliding.windows;
  const bool apart =
      !weight[2].is_symbolic() && Known((weight[1] == 1) & (weight[0] == args[6].as.i));
  const Size parts = apart ? weight[2] : Size(1);
  const KrDType dtype = LayerType(args, 3);
  const KrDType wide = apart ? Widened(dtype) : dtype;
  const Tensor planes = "moveaxis"_op(sliding.Unfold(CastTo(args[0].as.tensor, wide), kr_int(0), 1),
                                      SizeList(SizeVector{-4, -1}), SizeList(SizeVector{-5, -3}));
  const SizeVector images = {BatchOf(args[0], 3) * sliding.counts[0], input[0] * weight[2],
                             input[2], input[3]};
  const SizeVector filters = {weight[0] * parts, apart ? Size(1) : weight[1] * weight[2], weight[3],
                              weight[4]};
  Tensor y =
      "conv2d"_op(Reshaped(planes, images), Reshaped(CastTo(args[1].as.tensor, wide), filters),
                  apart ? kr_none() : args[2], SizeList(SizeVector{rows.stride, cols.stride}),
                  SizeList(SizeVector{rows.before, rows.after, cols.before, cols.after}),
                  SizeList(SizeVector{rows.dilation, cols.dilation}), parts * args[6].as.i);
  if (apart) {
    y = SumAlong(
        Reshaped(y, SizeVector{images[0], weight[0], parts, sliding.counts[1] * sliding.counts[2]}),
        kr_int(2));
    if (args[2].tag != KR_NONE) y = "add"_op(y, PerChannel(args[2], wide, 2));
  }
  const SizeVector sizes = {sliding.counts[0], weight[0], sliding.counts[1], sliding.counts[2]};
  return CastTo("swapaxes"_op(Reshaped(y, EndingWith(args[0].as.tensor, sizes)), -4, -3).get(),
                dtype);
}

// The arguments are (input, weight, bias, stride, padding, output_padding, groups, dilation).
// The counts are the sizes of the result.
Sliding SlidingOfTransposed(const KrValue* args) {
  const Sizes weight = ShapeOf(args[1].as.tensor);
  const int rank = WindowRank(weight.size());
  Sliding sliding(TapsOf(weight, rank), args[3], args[4], args[7]);
  CheckSetting("output_padding", args[5], rank, 0);
  CheckImages(ShapeOf(args[0].as.tensor), rank);
  for (int axis = 0; axis < rank; ++axis) {
    const Window& w = sliding.windows[axis];
    const int64_t extra = strided::ForAxis(args[5], axis);
    if (extra >= std::max(w.stride, w.dilation)) {
      Fail(KR_ERROR_VALUE, "output_padding ", FormatValue(args[5]),
           " must be below the stride or the dilation");
    }
    const Size size = ShapeOf(args[0].as.tensor).last(rank)[axis];
    sliding.counts.push_back((size - 1) * w.stride + sliding.extents[axis] + extra - w.before -
                             w.after);
    if (!Require((size > 0) & (sliding.counts[axis] > 0))) {
      Fail(KR_ERROR_VALUE, "an input of shape ", ShapeOf(args[0].as.tensor),
           " leaves no result inside the padding ", FormatValue(args[4]));
    }
  }
  return sliding;
}

void TransposedRule(KrCall& call, const KrValue* args, KrValue* results) {
  const Sliding sliding = SlidingOfTransposed(args);
  const Sizes weight = ShapeOf(args[1].as.tensor);
  CheckGroups(args, weight, sliding.rank, /*is_transposed=*/true);
  const Size channels = weight[1] * args[6].as.i;
  CheckParameter(call, args, 2, SizeVector{channels});
  MarkPromoted(call, 0b111, LayerType(args, 3));
  results[0] =
      NewResult(call, call.promoted_dtype, WithChannels(args[0], channels, sliding.counts));
}

const Op& ConvolutionOf(int rank) {
  return rank == 1 ? "conv1d"_op : (rank == 2 ? "conv2d"_op : "conv3d"_op);
}

// A convolution by the mirrored filters, of the input with zeros in the gaps that the strides
// leave. Null unless those are few and cheap, so that to interleave phases would cost more.
Tensor TransposedDirectly(const KrValue* args, const Sliding& sliding, const Tensor& filters) {
  SizeVector axes;
  SizeVector padding;
  Tensor x = Tensor::Share(args[0].as.tensor);
  SizeVector spread;
  KrValue steps[kMostWindowAxes][3] = {};
  KrValue index[1 + kMostWindowAxes] = {{KR_ELLIPSIS, 0, {}}};
  const bool is_cheap = sliding.rank < 3 && Known(ShapeOf(filters.get())[0] == args[6].as.i) &&
                        Known(ShapeOf(filters.get())[1] == 1);
  for (int axis = 0; axis < sliding.rank; ++axis) {
    const Window& w = sliding.windows[axis];
    const int64_t reach = sliding.extents[axis].Specialize() - 1;
    if (w.stride > (is_cheap ? 2 : 1) || reach < std::max(w.before, w.after)) return nullptr;
    axes.push_back(axis + 2);
    spread.push_back((ShapeOf(x.get()).last(sliding.rank)[axis] - 1) * w.stride + 1);
    steps[axis][2] = kr_int(w.stride);
    index[axis + 1] = kr_slice(steps[axis]);
    padding.Append(SizeVector{reach - w.before, reach - w.after + strided::ForAxis(args[5], axis)});
  }
  if (!Known(Equal(spread, ShapeOf(x.get()).last(sliding.rank)))) {
    const Tensor zeros =
        "zeros"_op(SizeList(EndingWith(x.get(), spread)), kr_dtype(DTypeOf(x.get())), x->device);
    x = "slice_scatter"_op(zeros, x, kr_list(index, sliding.rank + 1));
  }
  return ConvolutionOf(sliding.rank)(x, "flip"_op(filters, SizeList(axes)), args[2],
                                     Borrow({kr_int(1)}), SizeList(padding), args[7], args[6]);
}

// Along an axis, taps that are `period` apart form a phase. They all reach the same results, every
// stride-th one, which an ordinary convolution by those taps gives. Phases with equally many taps
// share a convolution, as further output channels. The first phases of an axis may have one tap
// more than the rest, and `longer` has a bit for each axis that picks those.
void WritePhases(const KrValue* args, const Sliding& sliding, Tensor filters, int longer,
                 Tensor results) {
  const int rank = sliding.rank;
  const int leading = RankOf(results.get()) - rank;
  SizeVector shape(ShapeOf(filters.get()));
  SizeVector padding;
  SizeVector dilation;
  Size all_phases = 1;
  for (int axis = 0; axis < rank; ++axis) {
    const Window& w = sliding.windows[axis];
    const int64_t period = w.stride / std::gcd(w.stride, w.dilation);
    const int64_t all_taps = shape[axis + 2].Specialize();
    const bool is_longer = ((longer >> axis) & 1) != 0;
    const int64_t first = is_longer ? 0 : all_taps % period;
    const int64_t phases = is_longer ? all_taps % period : period - first;
    const int64_t last_tap = all_taps / period - (is_longer ? 0 : 1);
    if (phases == 0 || last_tap < 0) return;
    all_phases *= phases;
    shape[axis + 2] = last_tap + 1;
    dilation.push_back(w.dilation * period / w.stride);
    padding.push_back(dilation[axis] * last_tap);
    const Size last = ShapeOf(args[0].as.tensor).last(rank)[axis] - 1 + padding[axis];
    filters = WindowsAlong(filters, axis + 2, first, phases, last_tap * period + 1, 1, -period);
    results = WindowsAlong(results, leading + axis, first * w.dilation, phases, last * w.stride + 1,
                           w.dilation, w.stride);
  }
  shape[0] *= all_phases;
  filters =
      Reshaped("moveaxis"_op(filters, Borrow({kr_int(1)}), Borrow({kr_int(1 + rank)})), shape);
  const Tensor bias = args[2].tag == KR_NONE ? nullptr : "repeat"_op(args[2], all_phases);
  const Tensor y = ConvolutionOf(rank)(args[0], filters, bias, Borrow({kr_int(1)}),
                                       SizeList(padding), SizeList(dilation), args[6]);
  "copy_"_op(results, Reshaped(y, ShapeOf(results.get())));
}

// Multiplies each element by each tap, and adds the products where they land, one axis at a time.
Tensor SpreadProducts(const KrValue* args, const Sliding& sliding, Sizes padded) {
  const int rank = sliding.rank;
  const Sizes weight = ShapeOf(args[1].as.tensor);
  const Sizes sizes = ShapeOf(args[0].as.tensor).last(rank);
  const Size groups = args[6].as.i;
  const KrDType dtype = LayerType(args, 3);
  const auto wide = [&](int i) { return CastTo(args[i].as.tensor, Widened(dtype)); };
  const Tensor filters =
      Reshaped(wide(1), SizeVector{groups, weight[0] / groups, Product(weight.last(rank + 1))});
  const SizeVector columns = {BatchOf(args[0], rank), groups, weight[0] / groups, Product(sizes)};
  SizeVector shape = WithChannels(args[0], weight[1] * groups, weight.last(rank));
  shape.Append(sizes);
  Tensor y = Reshaped("matmul"_op("swapaxes"_op(filters, 1, 2), Reshaped(wide(0), columns)), shape);
  const auto steps = [&](Size count, int64_t step) {
    return "arange"_op(0, count * step, step, kr_none(), y->device);
  };
  for (int axis = -rank; axis < 0; ++axis) {
    const int i = rank + axis;
    const Tensor taps = "unsqueeze"_op(steps(weight[2 + i], sliding.windows[i].dilation), 1);
    y = "moveaxis"_op(y, Borrow({kr_int(axis - rank)}), Borrow({kr_int(axis - 1)}));
    y = "scatter_add"_op(y, "add"_op(taps, steps(sizes[i], sliding.windows[i].stride)), axis,
                         padded[i]);
  }
  if (args[2].tag != KR_NONE) y = "add"_op(y, PerChannel(args[2], Widened(dtype), rank));
  return CastTo(y.get(), dtype);
}

// False where to look would wait for a device, or would bind a trace to this data.
bool IsSeenToBeFinite(const KrValue& x) {
  if (!IsHost(x.as.tensor->device) || api->keys_active() != 0) return false;
  const Tensor finite = "all"_op("isfinite"_op(x));
  return HasData(finite.get()) && *DataOf<bool>(finite.get());
}

Tensor WithoutPadding(Tensor y, const Sliding& sliding) {
  for (int axis = 0; axis < sliding.rank; ++axis) {
    const Size start = sliding.windows[axis].before;
    const KrValue kept[] = {start.AsValue(), (start + sliding.counts[axis]).AsValue(), kr_none()};
    y = IndexAlong(Borrow(y), RankOf(y.get()) - sliding.rank + axis, kr_slice(kept)).TakeTensor();
  }
  return y;
}

Tensor Transposed(const KrValue* args) {
  const Sliding sliding = SlidingOfTransposed(args);
  SizeVector padded;
  for (int axis = 0; axis < sliding.rank; ++axis) {
    const Window& w = sliding.windows[axis];
    padded.push_back(sliding.counts[axis] + w.before + w.after);
  }
  // Convolutions are quicker, but they multiply the weight by the zeros around the input.
  if (!IsSeenToBeFinite(args[1]))
    return WithoutPadding(SpreadProducts(args, sliding, padded), sliding);

  const Sizes weight = ShapeOf(args[1].as.tensor);
  const Size groups = args[6].as.i;
  SizeVector shape(weight);
  shape[0] = weight[1] * groups;
  shape[1] = weight[0] / groups;
  const SizeVector grouped = {groups, shape[1], weight[1], Product(weight.last(sliding.rank))};
  const Tensor filters =
      Reshaped("swapaxes"_op(Reshaped(Tensor::Share(args[1].as.tensor), grouped), 1, 2), shape);
  if (Tensor y = TransposedDirectly(args, sliding, filters)) return y;

  const KrDType dtype = LayerType(args, 3);
  Tensor y = "empty"_op(SizeList(WithChannels(args[0], shape[0], padded)), kr_dtype(dtype),
                        filters->device);
  const Tensor bias = args[2].tag == KR_NONE ? nullptr : PerChannel(args[2], dtype, sliding.rank);
  "copy_"_op(y, bias ? Borrow(bias) : kr_int(0));
  for (int longer = 0; longer < 1 << sliding.rank; ++longer) {
    WritePhases(args, sliding, filters, longer, y);
  }
  return WithoutPadding(y, sliding);
}

// The arguments are (input, gradient, weight_shape, stride, padding, dilation, groups).
Sliding SlidingOfWeightGradient(const KrValue* args, Sizes weight) {
  Sliding sliding = SlidingOfConvolution(args, weight, WindowRank(weight.size()));
  const Sizes gradient = ShapeOf(args[1].as.tensor);
  const bool has_rank = gradient.size() == RankOf(args[0].as.tensor);
  Condition fits = has_rank;
  for (int axis = 0; has_rank && axis < sliding.rank; ++axis) {
    const Size count = gradient.last(sliding.rank)[axis];
    fits = fits & (count > 0) & (count <= std::exchange(sliding.counts[axis], count));
  }
  if (!Require(fits & Equal(gradient, WithChannels(args[0], weight[0], sliding.counts)))) {
    Fail(KR_ERROR_VALUE, "a gradient of shape ", gradient, " does not suit an input of shape ",
         ShapeOf(args[0].as.tensor), " and a weight of shape ", weight);
  }
  return sliding;
}

void WeightGradientRule(KrCall& call, const KrValue* args, KrValue* results) {
  const SizeVector weight = SizeVector::Of(args[2]);
  CheckGroups(args, weight, SlidingOfWeightGradient(args, weight).rank, /*is_transposed=*/false);
  MarkPromoted(call, 0b11, LayerType(args, 2));
  results[0] = NewResult(call, call.promoted_dtype, weight);
}

// One product for each group, which sums over the batch and the windows. It copies `windows`, whose
// `rank` axes after the channels are the taps, so it halves those until `most` elements are left.
Tensor SumOverWindows(const Tensor& rows, const Tensor& windows, int rank, Size most) {
  const Sizes shape = ShapeOf(windows.get());
  for (int axis = 1; axis <= rank; ++axis) {
    if (!Known((shape[axis] > 1) & (Product(shape) > most))) continue;
    const auto half = [&](int end) {
      KrValue bounds[] = {kr_none(), kr_none(), kr_none()};
      bounds[end] = (shape[axis] / 2).AsValue();
      const Tensor part = IndexAlong(Borrow(windows), axis, kr_slice(bounds)).TakeTensor();
      return SumOverWindows(rows, part, rank, most);
    };
    return "concat"_op(Borrow({Borrow(half(1)), Borrow(half(0))}), axis + 1);
  }
  const Sizes grouped = ShapeOf(rows.get());
  SizeVector result = {grouped[0] * grouped[1], shape[0] / grouped[0]};
  result.Append(shape.first(rank + 1).last(rank));
  const SizeVector columns = {grouped[0], Product(Sizes(result).last(rank + 1)), grouped[2]};
  return Reshaped("matmul"_op(rows, "swapaxes"_op(Reshaped(windows, columns), 1, 2)), result);
}

Tensor WeightGradient(const KrValue* args) {
  const SizeVector weight = SizeVector::Of(args[2]);
  const Sliding sliding = SlidingOfWeightGradient(args, weight);
  const int rank = sliding.rank;
  const Size groups = args[6].as.i;
  const Size terms = BatchOf(args[0], rank) * Product(sliding.counts);
  const auto operand = [&](int i) { return CastTo(args[i].as.tensor, LayerType(args, 2)); };
  const auto channels_first = [&](int i) { return "swapaxes"_op(operand(i), 0, -1 - rank); };
  Tensor windows = sliding.Unfold(channels_first(0), kr_int(0), rank);
  for (int axis = 0; axis < rank; ++axis) {
    windows = "moveaxis"_op(windows, Borrow({kr_int(-1)}), Borrow({kr_int(1)}));
  }
  const Tensor rows = Reshaped(channels_first(1), SizeVector{groups, weight[0] / groups, terms});
  const Size operands = Size(args[0].as.tensor->numel) + args[1].as.tensor->numel;
  return SumOverWindows(rows, windows, rank, Max(operands, 1 << 20));
}

// Each element of the result meets one filter, or each of the input if it is transposed.
template <bool kTransposed>
Cost ConvolutionCost(const KrValue* args, const KrValue* results) {
  Cost cost = ProductCost(kTransposed ? args[0] : results[0],
                          ElementsIn(args[1]) / std::max(SizeAlong(args[1], 0), 1.0));
  if (args[2].tag != KR_NONE) cost.flops = ElementsIn(results[0]);
  return cost;
}

// Each element of the gradient meets one filter's worth of the input.
Cost WeightGradientCost(const KrValue* args, const KrValue* results) {
  return ProductCost(args[1], ElementsIn(results[0]) / std::max(SizeAlong(results[0], 0), 1.0));
}

}  // namespace

void DefineConvolutions(const Registrar& registrar) {
  const auto convolution = [&](const char* name, const char* doc, KrKernel rule, KrKernel parts) {
    Define(registrar,
           {.schema = Concat(name,
                             "(Tensor input, Tensor weight, Tensor? bias=None, int[] stride=[1], "
                             "int[] padding=[0], int[] dilation=[1], int groups=1) -> Tensor"),
            .doc = doc,
            .rule = rule,
            .decomposition = parts,
            .cost = ConvolutionCost<false>,
            .autocast = Autocast::kHalf,
            .attributes = {KeepsGradient()}});
  };
  convolution(
      "conv2d",
      "Cross-correlates `([batch,] channels, height, width)` images with a `weight` of shape "
      "`(outputs, channels // groups, rows, columns)`, and adds `bias` to each output channel. "
      "Along an axis, tap `t` of result `i` reads element `i * stride + t * dilation - padding`, "
      "or zero outside the image. The channels and the outputs are cut into `groups` parts that do "
      "not mix. A setting is one number, or one for each axis. `padding` may also be two for each "
      "axis: top, bottom, left and right. PyTorch's `conv2d`.",
      kKernel<ConvolutionRule<2>>, kReturns<Conv2d>);
  convolution("conv1d", "Like `conv2d`, for an input of shape `([batch,] channels, length)`.",
              kKernel<ConvolutionRule<1>>, kReturns<Conv1d>);
  convolution("conv3d",
              "Like `conv2d`, for an input of shape `([batch,] channels, depth, height, width)`.",
              kKernel<ConvolutionRule<3>>, kReturns<Conv3d>);
  Define(
      registrar,
      {.schema = "conv_transpose(Tensor input, Tensor weight, Tensor? bias=None, int[] stride=[1], "
                 "int[] padding=[0], int[] output_padding=[0], int groups=1, int[] dilation=[1]) "
                 "-> Tensor",
       .doc =
           "The transpose of `conv1d`, `conv2d` or `conv3d`, by the rank of `weight`, whose shape "
           "is `(channels, outputs // groups, *window)`. Along an axis, tap `t` adds element `i` "
           "of the input to result `i * stride + t * dilation - padding`, so `padding` is cut "
           "off both ends. `output_padding`, which is below the stride or the dilation, "
           "lengthens the result at its end. The rest is as in `conv2d`. PyTorch's "
           "`conv_transpose1d` to `3d`.",
       .rule = kKernel<TransposedRule>,
       .decomposition = kReturns<Transposed>,
       .cost = ConvolutionCost<true>,
       .autocast = Autocast::kHalf,
       .attributes = {KeepsGradient()}});
  Define(
      registrar,
      {.schema = "conv_weight_gradient(Tensor input, Tensor gradient, SymInt[] weight_shape, "
                 "int[] stride=[1], int[] padding=[0], int[] dilation=[1], int groups=1) -> Tensor",
       .doc = "The gradient of the weight of `conv1d`, `conv2d` or `conv3d` with these settings, "
              "given the `gradient` of its result: for each tap, what it read times the gradient "
              "there, summed over the batch and the windows. `gradient` may leave out the last "
              "windows of an axis.",
       .rule = kKernel<WeightGradientRule>,
       .decomposition = kReturns<WeightGradient>,
       .cost = WeightGradientCost,
       .autocast = Autocast::kHalf});
}

}  // namespace keyrail::ops
