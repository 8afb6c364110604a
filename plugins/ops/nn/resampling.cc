// Interpolation and adaptive pooling, which give the last axes of a tensor any new sizes. Their
// decompositions take one axis at a time.

#include <cmath>
#include <numbers>

#include "keyrail/sdk/format.h"
#include "plugins/ops/nn/sliding.h"

namespace keyrail::ops {
namespace {

// Checks the arguments (input, sizes), and gives the shape of the result.
SizeVector ResampledShape(const KrValue* args, bool is_gradient = false) {
  const KrTensor* x = args[0].as.tensor;
  const SizeVector sizes = SizeVector::Of(args[1]);
  Condition valid = sizes.size() >= 1 && sizes.size() <= kMostWindowAxes;
  for (const Size size : Sizes(sizes)) valid = valid & (size >= 0);
  if (!Require(valid)) {
    Fail(KR_ERROR_VALUE, "needs one to three sizes, none negative, not ", Sizes(sizes));
  }
  CheckImages(ShapeOf(x), sizes.size());
  const SizeVector shape = EndingWith(x, sizes);
  const Sizes source = is_gradient ? Sizes(shape) : ShapeOf(x);
  for (const Size size : source.last(sizes.size())) {
    if (!Require(size > 0)) Fail(KR_ERROR_VALUE, "cannot resize an empty axis of shape ", source);
  }
  return shape;
}

bool IsNearest(std::string_view mode) { return mode == "nearest" || mode == "nearest-exact"; }

// The arguments are (input, size, mode, align_corners, scale_factor, antialias).
template <bool kGradient>
void InterpolationRule(KrCall& call, const KrValue* args, KrValue* results) {
  const SizeVector shape = ResampledShape(args, kGradient);
  const std::string_view mode = StringOf(args[2]);
  const bool blends = mode == "linear" || mode == "cubic" || mode == "lanczos";
  if (!blends && !IsNearest(mode) && mode != "area") {
    Fail(KR_ERROR_VALUE,
         "mode must be 'nearest', 'nearest-exact', 'linear', 'cubic', 'lanczos' or 'area', not ",
         FormatValue(args[2]));
  }
  if (!blends && args[3].as.i != 0) {
    Fail(KR_ERROR_VALUE, "align_corners has no meaning in the mode ", FormatValue(args[2]));
  }
  if (args[5].as.i != 0 ? !blends : mode == "lanczos") {
    Fail(KR_ERROR_VALUE, "the mode ", FormatValue(args[2]), blends ? " needs" : " has no",
         " antialias");
  }
  const auto is_factor = [](const KrValue& x) { return std::isnormal(x.as.f) && x.as.f > 0; };
  if (args[4].tag != KR_NONE &&
      (args[4].count != args[1].count || !std::ranges::all_of(ItemsOf(args[4]), is_factor))) {
    Fail(KR_ERROR_VALUE, "scale_factor must be a positive number for each size, not ",
         FormatValue(args[4]));
  }
  const bool copies = IsNearest(mode) && !kGradient;
  MarkPromoted(call, 0b1, copies ? DTypeOf(args[0].as.tensor) : LayerType(args, 1));
  results[0] = NewResult(call, call.promoted_dtype, shape);
}

template <bool kIndices>
void AdaptivePoolRule(KrCall& call, const KrValue* args, KrValue* results) {
  const SizeVector shape = ResampledShape(args);
  MarkPromoted(call, 0b1, LayerType(args, 1));
  results[0] = NewResult(call, call.promoted_dtype, shape);
  if (kIndices) results[1] = NewResult(call, KR_DTYPE_INT64, shape);
}

// What the results along an axis read. The tensors have a row for each tap and a column for each
// result, except that the nearest element is one tap with no row and no weight.
struct Taps {
  Tensor places;
  Tensor weights = nullptr;  // For a pool, whether the tap is inside the window.
  Tensor counts = nullptr;   // Only for a pool: how many are.
};

Tensor Counting(Size count, KrDType dtype, const KrTensor* like) {
  return "arange"_op(count, kr_none(), 1, kr_dtype(dtype), like->device);
}

// Makes it broadcast from a negative axis.
Tensor AtAxis(Tensor x, int axis) {
  while (++axis < 0) x = "unsqueeze"_op(x, -1);
  return x;
}

// A tap beyond its window repeats the last that is inside.
Taps PoolTaps(Size size, Size count, const KrTensor* like) {
  const Size divisor = Max(count, 1);
  const Tensor scaled = "multiply"_op(Counting(count, KR_DTYPE_INT64, like), size);
  const Tensor first = "floor_divide"_op(scaled, divisor);
  const Tensor last = "floor_divide"_op("add"_op(scaled, size - 1), divisor);
  const Size longest = (size + divisor * 2 - 2) / divisor;
  const Tensor places = "add"_op(AtAxis(Counting(longest, KR_DTYPE_INT64, like), -2), first);
  return {"minimum"_op(places, last), "less_equal"_op(places, last),
          CastTo("add"_op("subtract"_op(last, first), 1).get(), DTypeOf(like))};
}

// The weights of Keys's cubic convolution, up to a distance of 2.
Tensor CubicWeights(const Tensor& distance, double a) {
  const auto polynomial = [&](double cubed, std::initializer_list<double> rest) {
    Value y = Value::Copy(kr_float(cubed));
    for (const double coefficient : rest) y = "add"_op("multiply"_op(distance, y), coefficient);
    return y;
  };
  return "where"_op("less"_op(distance, 1), polynomial(a + 2, {-a - 3, 0, 1}),
                    polynomial(a, {-5 * a, 8 * a, -4 * a}));
}

Tensor LanczosWeights(const Tensor& distance) {
  const Tensor angle = "multiply"_op("maximum"_op(distance, 1e-10), std::numbers::pi);
  const Tensor third = "divide"_op(angle, 3);
  const Tensor wave = "divide"_op("sin"_op(angle), angle);
  return "multiply"_op(wave, "divide"_op("sin"_op(third), third));
}

// The distance at which a mode's weights end.
int ReachOf(std::string_view mode) { return mode == "linear" ? 1 : (mode == "cubic" ? 2 : 3); }

// The filter is stretched by `scale` if that is above 1. `radius` is at least its reach by then.
Taps AntialiasedTaps(std::string_view mode, const Tensor& scale, Size radius, Size size,
                     Size count) {
  const KrDType dtype = DTypeOf(scale.get());
  const Tensor stretch = "maximum"_op(scale, 1);
  const Tensor reach = "multiply"_op(stretch, ReachOf(mode));
  const Tensor centres = "multiply"_op("add"_op(Counting(count, dtype, scale.get()), 0.5), scale);
  const Tensor first = "maximum"_op("floor"_op("add"_op("subtract"_op(centres, reach), 0.5)), 0);
  const Tensor end = "minimum"_op("floor"_op("add"_op("add"_op(centres, reach), 0.5)), size);
  const Size most = Min(Max(radius, ReachOf(mode)) * 2 + 1, size);
  const Tensor taps = "add"_op(AtAxis(Counting(most, dtype, scale.get()), -2), first);
  const Tensor distance =
      "divide"_op("abs"_op("add"_op("subtract"_op(taps, centres), 0.5)), stretch);
  Tensor weights;
  if (mode == "linear") weights = "subtract"_op(1, distance);
  if (mode == "cubic") weights = CubicWeights(distance, -0.5);
  if (mode == "lanczos") weights = LanczosWeights(distance);
  weights = "where"_op("less"_op(taps, end), weights, 0);
  const Tensor total = "sum"_op(weights, Borrow({kr_int(0)}));
  const Tensor places = "minimum"_op(taps, "subtract"_op(end, 1));
  return {"clip"_op(CastTo(places.get(), KR_DTYPE_INT64), 0, size - 1),
          "divide"_op(weights, "where"_op("equal"_op(total, 0), 1, total))};
}

// It rounds as PyTorch does, since that decides which element is the nearest.
Taps InterpolationTaps(const KrValue* args, int index, Size size, Size count,
                       const KrTensor* like) {
  const std::string_view mode = StringOf(args[2]);
  if (mode == "area") return PoolTaps(size, count, like);
  const KrDType dtype = IsNearest(mode) ? KrDType{KR_DTYPE_FLOAT32} : DTypeOf(like);
  const auto number = [&](auto value, KrDType as) {
    return "full"_op(ListValue({}), value, kr_dtype(as), like->device);
  };
  const int64_t ends = args[3].as.i;  // With aligned corners, the gaps between elements count.
  const bool has_factor = args[4].tag != KR_NONE && ends == 0;
  Tensor scale = has_factor ? number(1 / args[4].as.items[index].as.f, dtype)
                            : "divide"_op(number(size - ends, dtype), Max(count - ends, 1));
  const bool antialias = args[5].as.i != 0;
  if (has_factor && (mode == "linear" || antialias)) {
    scale = "where"_op("equal"_op(number(size, KR_DTYPE_INT64), count), 1, scale);
  }
  if (antialias) {
    Size radius = (size - ends) * ReachOf(mode) / Max(count - ends, 1) + 1;
    if (has_factor) {
      const double stretched = std::ceil(ReachOf(mode) / args[4].as.items[index].as.f);
      radius = static_cast<int64_t>(std::min(stretched, 0x1p48));
    }
    if (ends != 0) scale = "multiply"_op(scale, Min(Max(count - 1, 0), 1));  // One has no gaps.
    return AntialiasedTaps(mode, scale, radius, size, count);
  }
  const double centre = mode == "nearest" || ends != 0 ? 0 : 0.5;
  Tensor at = "multiply"_op("add"_op(Counting(count, dtype, like), centre), scale);
  const auto places = [&](const Tensor& x) {
    return "clip"_op(CastTo(x.get(), KR_DTYPE_INT64), 0, size - 1);
  };
  if (IsNearest(mode)) return {places(at)};
  at = "subtract"_op(at, centre);
  if (mode == "linear") at = "clip"_op(at, 0, size - 1);
  const int reach = ReachOf(mode);
  const Tensor offsets = "arange"_op(1 - reach, 1 + reach, 1, kr_dtype(dtype), like->device);
  const Tensor taps = "add"_op(AtAxis(offsets, -2), "floor"_op(at));
  const Tensor distance = "abs"_op("subtract"_op(taps, at));
  return {places(taps), reach == 1 ? "subtract"_op(1, distance) : CubicWeights(distance, -0.75)};
}

Tensor ResampleAxis(Tensor x, const Taps& taps, int axis, Size size, bool is_gradient) {
  const auto weigh = [&](const Tensor& values) {
    const Tensor weights = AtAxis(taps.weights, axis);
    return taps.counts ? "where"_op(weights, values, 0) : "multiply"_op(values, weights);
  };
  if (!is_gradient) x = "gather"_op(x, taps.places, axis);
  if (!is_gradient && taps.weights) x = "sum"_op(weigh(x), Borrow({kr_int(axis - 1)}));
  if (taps.counts) x = "divide"_op(x, AtAxis(taps.counts, axis));
  if (!is_gradient) return x;
  return "scatter_add"_op(taps.weights ? weigh("unsqueeze"_op(x, axis - 1)) : x, taps.places, axis,
                          size);
}

template <bool kGradient>
Tensor Resample(const KrValue* args) {
  KrTensor* given = args[0].as.tensor;
  const SizeVector sizes = SizeVector::Of(args[1]);
  const int rank = sizes.size();
  const Sizes old = ShapeOf(given).last(rank);
  const bool copies = IsNearest(StringOf(args[2])) && !kGradient;
  const KrDType dtype = copies ? DTypeOf(given) : LayerType(args, 1);
  Tensor x = CastTo(given, copies ? dtype : Widened(dtype));
  // The last axis is the slowest to pick from, so it goes when the tensor is smallest.
  const bool last_first = Known(Product(sizes) > Product(old));
  for (int step = 0; step < rank; ++step) {
    const int i = last_first ? rank - 1 - step : step;
    if (args[4].tag == KR_NONE && Known(sizes[i] == old[i])) continue;
    const Taps taps = InterpolationTaps(args, i, kGradient ? sizes[i] : old[i],
                                        kGradient ? old[i] : sizes[i], x.get());
    x = ResampleAxis(x, taps, i - rank, sizes[i], kGradient);
  }
  return CastTo(x.get(), dtype);
}

Tensor Interpolate(const KrValue* args) {
  return StringOf(args[2]) == "area" ? "adaptive_avg_pool"_op(args[0], args[1])
                                     : Resample<false>(args);
}

Tensor AdaptiveAveragePool(const KrValue* args) {
  const SizeVector sizes = SizeVector::Of(args[1]);
  SizeVector window;  // Equal windows suit the kernels of avg_pool2d.
  for (int i = 0; sizes.size() == 2 && i < 2; ++i) {
    const Size size = ShapeOf(args[0].as.tensor).last(2)[i];
    if (!size.is_symbolic() && !sizes[i].is_symbolic() && size.raw() <= kLargestSetting &&
        Known(size % Max(sizes[i], 1) == 0) && Known(sizes[i] > 0)) {
      window.push_back(size / sizes[i]);
    }
  }
  if (window.size() == 2) return "avg_pool2d"_op(args[0], SizeList(window));
  const KrValue as_area[] = {args[0],        args[1],   StringValue("area"),
                             kr_bool(false), kr_none(), kr_bool(false)};
  return Resample<false>(as_area);
}

// The last axis goes first, so that of equal elements the first in row-major order wins.
void AdaptiveMaxPool(KrCall& /*call*/, const KrValue* args, KrValue* results) {
  const Sizes shape = ShapeOf(args[0].as.tensor);
  const SizeVector sizes = SizeVector::Of(args[1]);
  Tensor x = CastTo(args[0].as.tensor, LayerType(args, 1));
  Tensor indices;
  for (int axis = -1; axis >= -sizes.size(); --axis) {
    const Tensor places =
        PoolTaps(shape.last(-axis)[0], sizes[sizes.size() + axis], x.get()).places;
    const Tensor windows = "gather"_op(x, places, axis);
    const Tensor first = "slice"_op(places, Borrow({kr_int(0)}));
    const Tensor found = "add"_op("argmax"_op(windows, axis - 1), AtAxis(first, axis));
    x = "max"_op(windows, Borrow({kr_int(axis - 1)}));
    indices = !indices ? found
                       : "add"_op("take_along_axis"_op(indices, found, axis),
                                  "multiply"_op(found, Product(shape.last(-axis - 1))));
  }
  results[0] = kr_tensor(x.Release());
  results[1] = kr_tensor(indices.Release());
}

}  // namespace

void DefineResampling(const Registrar& registrar) {
  Define(
      registrar,
      {.schema = "adaptive_avg_pool(Tensor input, SymInt[] output_size) -> Tensor",
       .doc =
           "Pools the last one to three axes of `([batch,] channels, ...)` to `output_size`. Along "
           "an axis that goes from `n` elements to `m`, result `i` is the mean of those from "
           "`floor(i * n / m)` up to but not including `ceil((i + 1) * n / m)`. PyTorch's "
           "`adaptive_avg_pool1d` to `3d`.",
       .rule = kKernel<AdaptivePoolRule<false>>,
       .decomposition = kReturns<AdaptiveAveragePool>,
       .attributes = {KeepsGradient(), RecordedInParts()}});
  Define(registrar,
         {.schema = "adaptive_max_pool(Tensor input, SymInt[] output_size) -> (Tensor values, "
                    "Tensor indices)",
          .doc = "The largest element of each of `adaptive_avg_pool`'s windows, and where it first "
                 "occurs, counted in row-major order over the pooled axes. NaN is the largest. "
                 "PyTorch's `adaptive_max_pool1d` to `3d`.",
          .rule = kKernel<AdaptivePoolRule<true>>,
          .decomposition = kKernel<AdaptiveMaxPool>,
          .attributes = {RecordedInParts()}});
  const char* settings =
      "str mode=\"nearest\", bool align_corners=False, float[]? scale_factor=None, "
      "bool antialias=False) -> Tensor";
  Define(
      registrar,
      {.schema = Concat("interpolate(Tensor input, SymInt[] size, ", settings),
       .doc =
           "Resizes the last one to three axes of `([batch,] channels, ...)` to `size`. For an "
           "axis that goes from `n` elements to `m`, let `s` be `n / m`, or `1 / scale_factor` if "
           "that is given. In the mode \"nearest\", result `i` is element `floor(i * s)`, and in "
           "\"nearest-exact\" it is `floor((i + 0.5) * s)`; both find that in `float32`, and keep "
           "any dtype. \"linear\" blends the two elements around the place `(i + 0.5) * s - 0.5`, "
           "or `i * (n - 1) / (m - 1)` with `align_corners`, and copies an axis whose size stays. "
           "\"cubic\" blends four, by Keys's kernel with `a = -0.75`. Beyond an end, its element "
           "repeats. \"area\" is `adaptive_avg_pool`. With `antialias`, an axis whose size "
           "changes is blended around `(i + 0.5) * s - 0.5` by a kernel that is stretched by `s` "
           "if that is above 1, "
           "and whose weights within the axis add up to 1. There \"cubic\" has `a = -0.5`, "
           "`align_corners` only makes `s` be `(n - 1) / (m - 1)`, and "
           "the mode \"lanczos\" has three lobes. PyTorch's `interpolate`.",
       .rule = kKernel<InterpolationRule<false>>,
       .decomposition = kReturns<Interpolate>,
       .attributes = {KeepsGradient(), RecordedInParts()}});
  Define(
      registrar,
      {.schema = Concat("interpolate_gradient(Tensor gradient, SymInt[] input_size, ", settings),
       .doc =
           "The transpose of `interpolate` from `input_size` to the last sizes of `gradient`: each "
           "element goes back to those that it was made from, with the same weights.",
       .rule = kKernel<InterpolationRule<true>>,
       .decomposition = kReturns<Resample<true>>,
       .attributes = {RecordedInParts()}});
}

}  // namespace keyrail::ops
