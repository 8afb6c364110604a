// Layers that take integer labels: bags of embeddings, and the cross-entropy and CTC losses.

#include <cmath>

#include "keyrail/sdk/format.h"
#include "plugins/ops/common/definition.h"
#include "plugins/ops/nn/layers.h"

namespace keyrail::ops {
namespace {

void CheckChoice(const char* name, const KrValue& given, const std::array<const char*, 3>& valid) {
  if (std::ranges::find(valid, StringOf(given)) == valid.end()) {
    Fail(KR_ERROR_VALUE, name, " must be '", valid[0], "', '", valid[1], "' or '", valid[2],
         "', not ", FormatValue(given));
  }
}

void CheckIntegers(const char* name, const KrTensor* x) {
  if (!IsInteger(DTypeOf(x))) {
    Fail(KR_ERROR_TYPE, name, " must be integers, not ", DTypeName(DTypeOf(x)));
  }
}

Size CountBags(const KrTensor* input, const KrTensor* offsets, bool includes_last) {
  if (RankOf(input) != (offsets != nullptr ? 1 : 2)) {
    Fail(KR_ERROR_VALUE,
         "the input must be a vector with offsets, or a matrix without; it has shape ",
         ShapeOf(input));
  }
  if (offsets == nullptr) return ShapeOf(input)[0];
  CheckIntegers("offsets", offsets);
  const Size extra = includes_last ? 1 : 0;
  if (RankOf(offsets) != 1 || !Require(ShapeOf(offsets)[0] >= extra)) {
    Fail(KR_ERROR_VALUE, "offsets must be a vector", includes_last ? " with a last offset" : "",
         ", not of shape ", ShapeOf(offsets));
  }
  return ShapeOf(offsets)[0] - extra;
}

void EmbeddingBagRule(KrCall& call, const KrValue* args, KrValue* results) {
  const KrTensor* input = args[0].as.tensor;
  const Sizes table = ShapeOf(args[1].as.tensor);
  CheckIntegers("indices", input);
  if (table.size() != 2) Fail(KR_ERROR_VALUE, "the weight must be a matrix, not of shape ", table);
  const Size bags = CountBags(input, TensorOf(args[2]), args[5].as.i != 0);
  CheckChoice("mode", args[3], {"sum", "mean", "max"});
  if (args[4].tag != KR_NONE && StringOf(args[3]) != "sum") {
    Fail(KR_ERROR_VALUE, "per_sample_weights need the mode 'sum', not ", FormatValue(args[3]));
  }
  CheckParameter(call, args, 4, ShapeOf(input));
  if (args[6].tag != KR_NONE &&
      !Require((Size::Of(args[6]) >= -table[0]) & (Size::Of(args[6]) < table[0]))) {
    Fail(KR_ERROR_INDEX, "padding_idx ", args[6].as.i, " is out of range for ", table[0], " rows");
  }
  const KrValue factors[] = {args[1], args[4]};
  MarkPromoted(call, 0b10010, LayerType(factors, 2));
  results[0] = NewResult(call, call.promoted_dtype, SizeVector{bags, table[1]});
}

// The arguments of cross_entropy.
struct Loss {
  KrValue input, target, weight, ignore_index, reduction, smoothing;

  static Loss Of(const KrValue* a) { return {a[0], a[1], a[2], a[3], a[4], a[5]}; }

  Sizes shape() const { return ShapeOf(input.as.tensor); }
  int axis() const { return shape().size() > 1 ? 1 : 0; }
  int later_axes() const { return shape().size() - axis() - 1; }
  Size classes() const { return shape()[axis()]; }
  bool has_labels() const { return !IsInexact(DTypeOf(target.as.tensor)); }
  KrDType dtype() const {
    const KrValue factors[] = {input, weight, has_labels() ? kr_none() : target};
    return LayerType(factors, 3);
  }
  SizeVector SampleShape() const {
    SizeVector samples(shape().first(axis()));
    samples.Append(shape().last(later_axes()));
    return samples;
  }
};

void CrossEntropyRule(KrCall& call, const KrValue* args, KrValue* results) {
  const Loss loss = Loss::Of(args);
  if (loss.shape().size() == 0) Fail(KR_ERROR_VALUE, "an input of shape () has no axis of classes");
  const SizeVector samples = loss.SampleShape();
  if (loss.has_labels()) CheckIntegers("labels", loss.target.as.tensor);
  CheckParameter(call, args, 1, loss.has_labels() ? Sizes(samples) : loss.shape());
  CheckParameter(call, args, 2, SizeVector{loss.classes()});
  CheckChoice("reduction", loss.reduction, {"none", "mean", "sum"});
  const double smoothing = loss.smoothing.as.f;
  if (std::isnan(smoothing) || smoothing < 0 || smoothing > 1) {
    Fail(KR_ERROR_VALUE, "label_smoothing must be from 0 to 1, not ", FormatFloat(smoothing));
  }
  MarkPromoted(call, loss.has_labels() ? 0b101 : 0b111, loss.dtype());
  results[0] = NewResult(call, call.promoted_dtype,
                         StringOf(loss.reduction) == "none" ? Sizes(samples) : Sizes());
}

Tensor CrossEntropy(const KrValue* args) {
  const Loss loss = Loss::Of(args);
  const KrDType wide = Widened(loss.dtype());
  const KrDevice* device = loss.input.as.tensor->device;
  const Tensor weight = loss.weight.tag != KR_NONE
                            ? CastTo(loss.weight.as.tensor, wide)
                            : "ones"_op(Borrow({loss.classes().AsValue()}), kr_dtype(wide), device);
  const Tensor costs =
      "multiply"_op("log_softmax"_op(CastTo(loss.input.as.tensor, wide), loss.axis()),
                    PerChannel(Borrow("negative"_op(weight)), wide, loss.later_axes()));
  const auto over_classes = [&](const Tensor& x) {
    return "sum"_op(x, Borrow({kr_int(loss.axis())}));
  };

  Tensor losses;
  Tensor counted;
  Value total_weight = Value::Copy(Product(loss.SampleShape()).AsValue());
  if (loss.has_labels()) {
    counted = "not_equal"_op(loss.target, loss.ignore_index);
    const Tensor labels = "where"_op(counted, CastTo(loss.target.as.tensor, KR_DTYPE_INT64), 0);
    // gather refuses a label that is out of range, but would count a negative one from the end.
    const Tensor weights =
        "gather"_op(weight, "where"_op("less"_op(labels, 0), loss.classes(), labels), 0);
    total_weight = "sum"_op("where"_op(counted, weights, 0.0));
    const Tensor classes = "arange"_op(loss.classes(), kr_none(), 1, kr_none(), device);
    const Tensor chosen =
        "equal"_op("unsqueeze"_op(labels, loss.axis()),
                   PerChannel(Borrow(classes), KR_DTYPE_INT64, loss.later_axes()));
    losses = over_classes("where"_op(chosen, costs, 0.0));
  } else {
    losses = over_classes("multiply"_op(costs, CastTo(loss.target.as.tensor, wide)));
  }
  if (const double smoothing = loss.smoothing.as.f; smoothing > 0) {
    const Tensor spread = "divide"_op(over_classes(costs), Max(loss.classes(), 1));
    losses = "add"_op("multiply"_op(losses, 1 - smoothing), "multiply"_op(spread, smoothing));
  }
  if (counted) losses = "where"_op(counted, losses, 0.0);
  if (StringOf(loss.reduction) != "none") losses = "sum"_op(losses);
  if (StringOf(loss.reduction) == "mean") losses = "divide"_op(losses, total_weight);
  return CastTo(losses.get(), loss.dtype());
}

// The arguments are (log_probs, targets, input_lengths, target_lengths, blank).
template <bool kGradient>
void CtcRule(KrCall& call, const KrValue* args, KrValue* results) {
  const KrTensor* x = args[0].as.tensor;
  const Sizes shape = ShapeOf(x);
  CheckKind(DTypeOf(x), kFloats);
  if (shape.size() != 3) {
    Fail(KR_ERROR_VALUE, "log_probs must have shape (steps, batch, classes), not ", shape);
  }
  const Sizes targets = ShapeOf(args[1].as.tensor);
  if (targets.size() != 1 && (targets.size() != 2 || !Require(targets[0] == shape[1]))) {
    Fail(KR_ERROR_VALUE, "targets must be a vector, or have a row for each sample of ", shape,
         "; they have shape ", targets);
  }
  const SizeVector batch = {shape[1]};
  CheckIntegers("targets", args[1].as.tensor);
  for (const int lengths : {2, 3}) {
    CheckIntegers("lengths", args[lengths].as.tensor);
    CheckParameter(call, args, lengths, batch);
  }
  if (args[4].as.i < 0 || !Require(Size::Of(args[4]) < shape[2])) {
    Fail(KR_ERROR_VALUE, "blank ", args[4].as.i, " is not among the classes of shape ", shape);
  }
  results[0] = NewResult(call, DTypeOf(x), kGradient ? shape : Sizes(batch));
}

// At each step, each label and each blank takes a logarithm of three exponentials.
template <int kPasses>
Cost CtcCost(const KrValue* args, const KrValue* /*results*/) {
  const double states = 2 * ElementsIn(args[1]) + SizeAlong(args[0], 1);
  return {.flops = 12 * kPasses * SizeAlong(args[0], 0) * states};
}

// It reads only the rows that it picks.
Cost EmbeddingBagCost(const KrValue* args, const KrValue* results) {
  const double picked = ElementsIn(args[0]) * SizeAlong(args[1], -1);
  return {.flops = args[4].tag == KR_NONE ? picked : 2 * picked,
          .bytes = picked * args[1].as.tensor->itemsize + BytesIn(args[0]) + BytesIn(args[2]) +
                   BytesIn(args[4]) + BytesIn(results[0])};
}

}  // namespace

void DefineLookups(const Registrar& registrar) {
  Define(registrar,
         {.schema = "embedding_bag(Tensor input, Tensor weight, Tensor? offsets=None, "
                    "str mode=\"mean\", Tensor? per_sample_weights=None, "
                    "bool include_last_offset=False, int? padding_idx=None) -> Tensor",
          .doc = "For each bag of indices, the 'sum', 'mean' or 'max' of those rows of `weight`, "
                 "or zeros if it is empty. The bags are the rows of a matrix `input`, or the parts "
                 "of a vector that start at `offsets`; with `include_last_offset`, the last offset "
                 "only ends the last bag. `per_sample_weights` scale the rows of a sum. Indices "
                 "equal to `padding_idx` are left out, also of a mean's count. A negative index is "
                 "an error. PyTorch's `embedding_bag`.",
          .tags = KR_OP_CHECKS_DATA,
          .rule = kKernel<EmbeddingBagRule>,
          .cost = EmbeddingBagCost});
  Define(
      registrar,
      {.schema = "cross_entropy(Tensor input, Tensor target, Tensor? weight=None, "
                 "int ignore_index=-100, str reduction=\"mean\", float label_smoothing=0.0) -> "
                 "Tensor",
       .doc = "`-log_softmax(input)` at each sample's label in `target`, or summed with the "
              "probabilities in `target`. Classes lie along axis 1, or the only axis, and `weight` "
              "scales each. Labels equal to `ignore_index` are left out. `label_smoothing` mixes "
              "in that share of the mean over classes. `reduction` is 'none', 'sum' or 'mean', "
              "which for labels divides by their total weight. PyTorch's `cross_entropy`.",
       .rule = kKernel<CrossEntropyRule>,
       .decomposition = kReturns<CrossEntropy>,
       .autocast = Autocast::kFloat32,
       .attributes = {MayRaiseForIntegers("target")}});
  const char* sequences =
      "(Tensor log_probs, Tensor targets, Tensor input_lengths, Tensor target_lengths, "
      "int blank=0) -> Tensor";
  Define(registrar,
         {.schema = Concat("ctc_loss", sequences),
          .doc = "For each sample of `log_probs`, whose shape is `(steps, batch, classes)`, minus "
                 "the logarithm of the total probability of the sequences of classes that give its "
                 "target once repeats are merged and `blank` is dropped. It is infinite if there "
                 "is none. `targets` has a padded row for each sample, or is one vector of them "
                 "all. PyTorch's `ctc_loss` with no reduction.",
          .tags = KR_OP_CHECKS_DATA,
          .rule = kKernel<CtcRule<false>>,
          .cost = CtcCost<1>,
          .autocast = Autocast::kFloat32});
  Define(
      registrar,
      {.schema = Concat("ctc_loss_gradient", sequences),
       .doc = "The derivative of each sample's `ctc_loss` by its `log_probs`. It is 0 beyond the "
              "input's length, and NaN within it if the loss is not finite.",
       .tags = KR_OP_CHECKS_DATA,
       .rule = kKernel<CtcRule<true>>,
       .cost = CtcCost<2>});
}

}  // namespace keyrail::ops
