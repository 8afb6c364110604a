// Layers of neural networks. Those that are not here are differentiated by their decompositions.
#include "plugins/autograd/formulas/calls.h"

namespace keyrail::autograd {
namespace {

Tensor Softmax(const Step& s) {
  const Tensor weighted = s.g * s.result();
  return weighted - s.result() * SumAlong(weighted, s.arg(1).as.i);
}

Tensor LogSoftmax(const Step& s) {
  return s.g - "exp"_op(s.result()) * SumAlong(s.g, s.arg(1).as.i);
}

Tensor Normalized(const Tensor& x, const KrValue& eps) {
  return "layer_norm"_op(x, kr_none(), kr_none(), eps);
}

// Takes the gradient of Normalized(x) to that of x.
Tensor ThroughNormalized(const Tensor& g, const Tensor& x, const KrValue& eps) {
  const KrValue last = kr_int(-1);
  const auto mean = [&](const Tensor& values) {
    return "mean"_op(values, kr_list(&last, 1), kr_none(), true);
  };
  const Tensor normal = Normalized(x, eps);
  const Tensor deviation = "sqrt"_op("var"_op(x, kr_list(&last, 1), 0.0, true) + eps);
  return (g - mean(g) - normal * mean(g * normal)) / deviation;
}

// The arguments are (x, weight, bias, eps).
Tensor LayerNorm(const Step& s) {
  if (s.wrt() == 2) return s.g;
  const Tensor x = Widened(s.x());
  if (s.wrt() == 1) return s.g * Normalized(x, s.arg(3));
  const Tensor g = s.arg(1).tag != KR_NONE ? Widened(s.g) * s.x(1) : Widened(s.g);
  return ThroughNormalized(g, x, s.arg(3));
}

// The arguments are (input, num_groups, weight, bias, eps).
Tensor GroupNorm(const Step& s) {
  const Sizes shape = s.shape(0);
  const Size groups = s.arg(1).as.i;
  const SizeVector by_channel = {shape[0], shape[1], Product(shape.last(shape.size() - 2))};
  const SizeVector by_group = {shape[0], groups, shape[1] / groups * by_channel[2]};
  const KrValue others[] = {kr_int(0), kr_int(2)};
  Tensor g = Reshaped(Widened(s.g), by_channel);
  if (s.wrt() == 3) return "sum"_op(g, ListValue(others));
  const Tensor x = Reshaped(Widened(s.x()), by_group);
  if (s.wrt() == 2)
    return "sum"_op(g * Reshaped(Normalized(x, s.arg(4)), by_channel), ListValue(others));
  if (s.arg(2).tag != KR_NONE) g = g * "unsqueeze"_op(s.x(2), 1);
  return Reshaped(ThroughNormalized(Reshaped(g, by_group), x, s.arg(4)), shape);
}

// The arguments are (input, target, weight, ignore_index, reduction, label_smoothing).
bool HasPlainLabels(const KrValue* args) {
  return !IsInexact(DTypeOf(args[1].as.tensor)) && args[2].tag == KR_NONE && args[5].as.f == 0;
}

Tensor CrossEntropy(const Step& s) {
  const int axis = s.shape().size() > 1 ? 1 : 0;
  SizeVector classes = SizeVector::Filled(s.shape().size() - axis, 1);
  classes[0] = s.shape()[axis];
  const Tensor labels = "unsqueeze"_op(s.arg(1), axis);
  const Tensor counted = Apply("not_equal"_op, labels, s.arg(3));
  Tensor scale = Widened(s.g);
  if (StringOf(s.arg(4)) == "none") scale = "unsqueeze"_op(scale, axis);
  if (StringOf(s.arg(4)) == "mean") {
    scale = scale / "sum"_op(counted, kr_none(), kr_dtype(DTypeOf(scale.get())));
  }
  const Tensor chosen = Apply("equal"_op, labels, Positions(s.g, classes));
  return Where(counted, ("softmax"_op(Widened(s.x()), axis) - chosen) * scale, 0.0);
}

// A loss that nothing depends on passes no gradient back, even if it is infinite.
Tensor CtcLoss(const Step& s) {
  const Tensor slopes = "ctc_loss_gradient"_op(s.arg(0), s.arg(1), s.arg(2), s.arg(3), s.arg(4));
  const Tensor g = "unsqueeze"_op(s.g, 1);
  return Where(Apply("equal"_op, g, 0.0), 0.0, slopes * g);
}

// The first largest element of a window gets its gradient. `indices` count over the last axes.
Tensor ToLargest(const Step& s, const Tensor& indices, int axes) {
  const Sizes shape = s.shape();
  const Size area = Product(shape.last(axes));
  SizeVector planes(shape.first(shape.size() - axes));
  const Size count = Product(planes);
  planes.Append(SizeVector::Filled(axes, 1));
  // A window of nothing but padding has the index `area`.
  const Tensor places = indices + Positions(s.g, planes) * (area + 1).AsValue();
  const Tensor sums =
      Reshaped("scatter_add"_op(s.g, places, 0, count * (area + 1)), SizeVector{count, area + 1});
  return Reshaped(Part(sums, 1, kr_none(), area.AsValue()), shape);
}

Tensor MaxPool(const Step& s) {
  return ToLargest(
      s, "max_pool2d_indices"_op(s.arg(0), s.arg(1), s.arg(2), s.arg(3), s.arg(4), s.arg(5)), 2);
}

Tensor AdaptiveMaxPool(const Step& s) {
  return ToLargest(s, s.result(1), static_cast<int>(s.arg(1).count));
}

template <bool kIsPool>
Tensor Resampling(const Step& s) {
  const SizeList sizes(s.shape().last(static_cast<int>(s.arg(1).count)));
  return kIsPool ? "interpolate_gradient"_op(s.g, sizes, "area")
                 : "interpolate_gradient"_op(s.g, sizes, s.arg(2), s.arg(3), s.arg(4), s.arg(5));
}

// A convolution and its transpose each give the other's gradient.
template <bool kTransposed>
Tensor Convolution(const Step& s) {
  const int rank = s.shape(1).size() - 2;
  const KrValue& stride = s.arg(3);
  const KrValue& dilation = s.arg(kTransposed ? 7 : 5);
  if (s.wrt() == 2) return "swapaxes"_op(s.g, -1 - rank, -1);
  if (s.wrt() == 1) {
    return "conv_weight_gradient"_op(kTransposed ? s.g : s.x(), kTransposed ? s.x() : s.g,
                                     SizeList(s.shape()), stride, s.arg(4), dilation, s.arg(6));
  }
  Tensor y;
  if (kTransposed) {
    const Op& convolve = rank == 1 ? "conv1d"_op : (rank == 2 ? "conv2d"_op : "conv3d"_op);
    y = convolve(s.g, s.x(1), kr_none(), stride, s.arg(4), dilation, s.arg(6));
  } else {
    SizeVector unread;  // The most that may follow the last window.
    for (const KrValue& step : ItemsOf(stride)) unread.push_back(step.as.i - 1);
    y = "conv_transpose"_op(s.g, s.x(1), kr_none(), stride, s.arg(4), SizeList(unread), s.arg(6),
                            dilation);
  }
  for (int axis = s.shape().size() - rank; axis < s.shape().size(); ++axis) {
    if (Known(ShapeOf(y.get())[axis] == s.shape()[axis])) continue;
    y = Part(y, axis, kr_none(), s.shape()[axis].AsValue());
  }
  return y;
}

}  // namespace

void AddLayers(Formulas& f) {
  f["softmax"] = {Softmax, {kResults}};
  f["log_softmax"] = {LogSoftmax, {kResults}};
  f["layer_norm"] = {LayerNorm, {kBoth, kFirst}};
  f["group_norm"] = {GroupNorm, {kFirst | kThird, 0, kFirst}};
  f["cross_entropy"] = {.gradient = CrossEntropy, .reads = {kBoth}, .suits = HasPlainLabels};
  f["ctc_loss"] = {CtcLoss, {kBoth | kThird | 1U << 3}};
  f["max_pool2d"] = {MaxPool, {kFirst}};
  f["adaptive_max_pool"] = {AdaptiveMaxPool, {kResults}};
  f["adaptive_avg_pool"] = {Resampling<true>};
  f["interpolate"] = {Resampling<false>};
  for (const char* op : {"conv1d", "conv2d", "conv3d"}) {
    f[op] = {Convolution<false>, {kSecond, kFirst}};
  }
  f["conv_transpose"] = {Convolution<true>, {kSecond, kFirst}};
  f["dropout"] = {[](const Step& s) { return "dropout"_op(s.g, s.arg(1), s.arg(2)); }, {kSecond}};
}

}  // namespace keyrail::autograd
