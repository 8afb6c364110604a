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

// The arguments are (x, weight, bias, eps).
Tensor LayerNorm(const Step& s) {
  if (s.wrt() == 2) return s.g;
  const KrValue last = kr_int(-1);
  const auto mean = [&](const Tensor& x) {
    return "mean"_op(x, kr_list(&last, 1), kr_none(), true);
  };
  const Tensor x = Widened(s.x());
  const Tensor normal = "layer_norm"_op(x, kr_none(), kr_none(), s.arg(3));
  if (s.wrt() == 1) return s.g * normal;
  const Tensor deviation = "sqrt"_op("var"_op(x, kr_list(&last, 1), 0.0, true) + s.arg(3));
  const Tensor g = s.arg(1).tag != KR_NONE ? Widened(s.g) * s.x(1) : Widened(s.g);
  return (g - mean(g) - normal * mean(g * normal)) / deviation;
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

// The first largest element of a window gets its gradient.
Tensor MaxPool(const Step& s) {
  const Sizes shape = s.shape();
  const Size area = Product(shape.last(2));
  SizeVector planes(shape.first(shape.size() - 2));
  const Size count = Product(planes);
  planes.Append(SizeVector{1, 1});
  // A window of nothing but padding has the index `area`.
  const Tensor places =
      "max_pool2d_indices"_op(s.arg(0), s.arg(1), s.arg(2), s.arg(3), s.arg(4), s.arg(5)) +
      Positions(s.g, planes) * (area + 1).AsValue();
  const Tensor sums =
      Reshaped("scatter_add"_op(s.g, places, 0, count * (area + 1)), SizeVector{count, area + 1});
  return Reshaped(Part(sums, 1, kr_none(), area.AsValue()), shape);
}

}  // namespace

void AddLayers(Formulas& f) {
  f["softmax"] = {Softmax, {kResults}};
  f["log_softmax"] = {LogSoftmax, {kResults}};
  f["layer_norm"] = {LayerNorm, {kBoth, kFirst}};
  f["cross_entropy"] = {.gradient = CrossEntropy, .reads = {kBoth}, .suits = HasPlainLabels};
  f["max_pool2d"] = {MaxPool, {kFirst}};
  f["dropout"] = {[](const Step& s) { return "dropout"_op(s.g, s.arg(1), s.arg(2)); }, {kSecond}};
}

}  // namespace keyrail::autograd
