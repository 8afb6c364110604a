// Layers of neural networks. Those that are not here are differentiated by their decompositions.
#include "plugins/autograd/formulas/calls.h"
#include "plugins/autograd/variable.h"

namespace keyrail::autograd {
namespace {

Tensor Softmax(const Step& s) {
  const Tensor weighted = s.g * s.result();
  return weighted - s.result() * SumAlong(weighted, s.arg(1).as.i);
}

Tensor LogSoftmax(const Step& s) {
  return s.g - "exp"_op(s.result()) * SumAlong(s.g, s.arg(1).as.i);
}

// The arguments are (x, weight, bias, eps). The bias alone needs nothing saved.
Tensor LayerNorm(const Step& s) {
  if (s.wrt() == 2 && s.arg(0).tag == KR_NONE) return s.g;
  return s.Shared(s.wrt(), "layer_norm_gradient"_op, s.g, s.arg(0), s.arg(1), s.arg(3));
}

Tensor RmsNorm(const Step& s) {
  return s.Shared(s.wrt(), "rms_norm_gradient"_op, s.g, s.arg(0), s.arg(1), s.arg(2));
}

// With the channels last, so that to undo broadcasting sums over all else.
Tensor ByChannel(const Tensor& g) { return "swapaxes"_op(g, 1, -1); }

// The arguments are (input, num_groups, weight, bias, eps).
Tensor GroupNorm(const Step& s) {
  if (s.wrt() == 3 && s.arg(0).tag == KR_NONE) return ByChannel(s.g);
  return s.Shared(std::max(s.wrt() - 1, 0), "group_norm_gradient"_op, s.g, s.arg(0), s.arg(1),
                  s.arg(2), s.arg(4));
}

// The arguments are (x, running_mean, running_var, weight, bias, momentum, eps), and the results
// (y, mean, variance, new_mean, new_var).
Tensor BatchNormTraining(const Step& s) {
  const Sizes shape = s.shape(0);
  const Size count = shape[0] * Product(shape.last(shape.size() - 2));
  const bool moves = Require(count > 0);
  const double momentum = s.arg(5).as.f;
  if (s.wrt() == 1 || s.wrt() == 2) {
    const Tensor& g = s.gradient_of(s.wrt() + 2);
    return g && moves ? g * (1 - momentum) : g;
  }
  Tensor total;
  if (s.g && s.wrt() == 4 && s.arg(0).tag == KR_NONE) return ByChannel(s.g);
  if (s.g) {
    total = s.Shared(std::max(s.wrt() - 2, 0), "batch_norm_gradient"_op, s.g, s.arg(0), s.arg(3),
                     s.arg(6));
  }
  if (s.wrt() != 0 || !moves) return total;

  SizeVector channels = SizeVector::Filled(shape.size() - 1, 1);
  channels[0] = shape[1];
  SizeVector others = {0};
  for (int axis = 2; axis < shape.size(); ++axis) others.push_back(axis);
  for (int output = 1; output < 5; ++output) {
    if (!s.gradient_of(output)) continue;
    Tensor g =
        Reshaped(s.gradient_of(output), channels) / (count - (output == 4 ? 1 : 0)).AsValue();
    if (output > 2 && s.is_given(output - 2)) g = g * momentum;
    if (output % 2 == 0) {
      const Tensor x = Widened(Tensor::Share(s.arg(0).as.tensor));
      g = (x - "mean"_op(x, SizeList(others), kr_none(), true)) * (g * 2.0);
    }
    total = total ? total + g : "broadcast_to"_op(g, SizeList(shape));
  }
  return total;
}

// The arguments are (query, key, value, attn_mask, is_causal, scale, fill, add_fill, bias,
// safe_softmax, enable_gqa). The gradient of a mask is as large as the scores in any case.
bool HasConstantMasks(const KrValue* args) {
  const auto is_constant = [](const KrValue& x) {
    return x.tag == KR_NONE || !HistoryOf(x.as.tensor);
  };
  return is_constant(args[3]) && is_constant(args[8]);
}

Tensor Attention(const Step& s) {
  if (s.wrt() > 2) {
    Fail(KR_ERROR_NOT_IMPLEMENTED, "the masks of attention are differentiated by decomposition");
  }
  return s.Shared(s.wrt(), "attention_gradient"_op, s.g, kr_none(), kr_none(), s.arg(0), s.arg(1),
                  s.arg(2), s.arg(3), s.arg(4), s.arg(5), s.arg(6), s.arg(7), s.arg(8), s.arg(9),
                  s.arg(10));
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
  return "max_pool_gradient"_op(s.g, indices, SizeList(s.shape().last(axes)));
}

Tensor AveragePool(const Step& s) {
  return "avg_pool2d_gradient"_op(s.g, SizeList(s.shape().last(2)), s.arg(1), s.arg(2), s.arg(3),
                                  s.arg(4), s.arg(5), s.arg(6));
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
  f["rms_norm"] = {RmsNorm, {kBoth, kFirst}};
  f["batch_norm_training"] = {BatchNormTraining, {kFirst | 1U << 3, 0, 0, kFirst}, kEveryOutput};
  constexpr ReadSet kOfAttention = kBoth | kThird | 1U << 3 | 1U << 8;
  f["scaled_dot_product_attention"] = {.gradient = Attention,
                                       .reads = {kOfAttention, kOfAttention, kOfAttention},
                                       .suits = HasConstantMasks};
  f["avg_pool2d"] = {AveragePool};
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
