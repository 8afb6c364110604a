// Quantized weights: integer codes of 4 or 8 bits, with a scale for each group along the last axis.

#include "libs/quantized/search.h"
#include "plugins/ops/common/definition.h"
#include "plugins/ops/nn/layers.h"

namespace keyrail::ops {
namespace {

Size LastOf(Sizes shape) { return shape[shape.size() - 1]; }

// The shape with other sizes in place of its last.
SizeVector WithLast(Sizes shape, std::initializer_list<Size> sizes) {
  SizeVector changed(shape.first(shape.size() - 1));
  for (const Size size : sizes) changed.push_back(size);
  return changed;
}

int BitsOf(const KrValue& bits) {
  if (bits.as.i != 4 && bits.as.i != 8) {
    Fail(KR_ERROR_VALUE, "bits must be 4 or 8, not ", bits.as.i);
  }
  return static_cast<int>(bits.as.i);
}

KrDType CodeType(int bits) { return bits == 4 ? KR_DTYPE_UINT8 : KR_DTYPE_INT8; }

// The four arguments that make up a weight, in the order that every schema here has them.
struct Weight {
  explicit Weight(const KrValue* args)
      : codes(args[0].as.tensor),
        scales(args[1].as.tensor),
        bits(BitsOf(args[2])),
        offsets(TensorOf(args[3])) {}

  Size length() const { return LastOf(ShapeOf(codes)) * (8 / bits); }
  Size groups() const { return LastOf(ShapeOf(scales)); }
  SizeVector shape() const { return WithLast(ShapeOf(codes), {length()}); }

  KrTensor* codes;
  KrTensor* scales;
  int bits;
  KrTensor* offsets;
};

void CheckFactors(const char* name, const KrTensor* factors) {
  if (const KrDType dtype = DTypeOf(factors); !IsHalf(dtype) && dtype != KR_DTYPE_FLOAT32) {
    Fail(KR_ERROR_TYPE, "the ", name, " must be float16, bfloat16 or float32, not ",
         DTypeName(dtype));
  }
}

void CheckWeight(const Weight& weight) {
  if (DTypeOf(weight.codes) != CodeType(weight.bits)) {
    Fail(KR_ERROR_TYPE, "codes of ", weight.bits, " bits must be ",
         DTypeName(CodeType(weight.bits)), ", not ", DTypeName(DTypeOf(weight.codes)));
  }
  CheckFactors("scales", weight.scales);
  const Sizes codes = ShapeOf(weight.codes);
  const Sizes scales = ShapeOf(weight.scales);
  if (codes.size() == 0 || scales.size() != codes.size() ||
      !Require(Equal(codes.first(codes.size() - 1), scales.first(codes.size() - 1)))) {
    Fail(KR_ERROR_VALUE, "codes of shape ", codes, " and scales of shape ", scales,
         " must both have a last axis, and differ only in that");
  }
  // A group is a whole number of bytes.
  const Size bytes = LastOf(codes);
  if (!Require(((bytes == 0) & (weight.groups() == 0)) |
               ((bytes > 0) & (weight.groups() > 0) & (bytes % Max(weight.groups(), 1) == 0)))) {
    Fail(KR_ERROR_VALUE, "cannot split the rows of codes of shape ", codes,
         " into equal groups for scales of shape ", scales);
  }
  if (weight.offsets == nullptr) return;
  CheckFactors("offsets", weight.offsets);
  if (!Require(Equal(ShapeOf(weight.offsets), scales))) {
    Fail(KR_ERROR_VALUE, "the offsets have shape ", ShapeOf(weight.offsets), ", and the scales ",
         scales);
  }
}

void QuantizeRule(KrCall& call, const KrValue* args, KrValue* results) {
  const Sizes shape = ShapeOf(args[0].as.tensor);
  const int bits = BitsOf(args[1]);
  const int64_t group_size = args[2].as.i;
  CheckKind(DTypeOf(args[0].as.tensor), kFloats);
  if (group_size <= 0 || group_size % (8 / bits) != 0) {
    Fail(KR_ERROR_VALUE, "group_size must be positive, and even at 4 bits, not ", group_size);
  }
  if (shape.size() == 0 || !Require(LastOf(shape) % group_size == 0)) {
    Fail(KR_ERROR_VALUE, "cannot split the rows of shape ", shape, " into groups of ", group_size);
  }
  results[0] = NewResult(call, CodeType(bits), WithLast(shape, {LastOf(shape) / (8 / bits)}));
  results[1] = NewResult(call, KR_DTYPE_FLOAT16, WithLast(shape, {LastOf(shape) / group_size}));
}

// As floats. `scales` are float32.
Tensor CodesFor(const Tensor& groups, const Tensor& scales, const quantized::Search& search) {
  // A scale is 0 only for elements so small that they round to 0 themselves.
  const Tensor ratios = "divide"_op(groups, "where"_op("equal"_op(scales, 0), 1, scales));
  return "clip"_op("round"_op(ratios), search.lowest_code, search.highest_code);
}

// In float32, with a last axis of size 1. libs/quantized/search.h states the steps.
Tensor BestScales(const Tensor& groups, const quantized::Search& search) {
  const Tensor magnitudes = "abs"_op(groups);
  const Tensor largest = MaxAlong(magnitudes, kr_int(-1));
  Tensor is_flipped;
  if (search.is_signed) {
    const Tensor peaks = "take_along_axis"_op(groups, "argmax"_op(magnitudes, -1, true), -1);
    is_flipped = "greater"_op(peaks, 0);
  }
  const Tensor step =
      "maximum"_op("divide"_op(largest, search.divisors[0]), quantized::kSmallestStep);
  const Tensor units = "divide"_op(quantized::kUnitsPerStep, step);
  const Size handicap = LastOf(ShapeOf(groups.get())) * quantized::kHandicap;

  Tensor best;
  Tensor least_error;
  for (const float divisor : search.divisors) {
    Tensor scales = "divide"_op(largest, divisor);
    if (best) scales = "clip"_op(scales, quantized::kSmallestScale, quantized::kLargestScale);
    scales = CastTo(CastTo(scales.get(), KR_DTYPE_FLOAT16).get(), KR_DTYPE_FLOAT32);
    if (is_flipped) scales = "where"_op(is_flipped, "negative"_op(scales), scales);
    const Tensor misses = "multiply"_op(
        "subtract"_op(groups, "multiply"_op(CodesFor(groups, scales, search), scales)), units);
    Tensor error =
        SumAlong(CastTo("multiply"_op(misses, misses).get(), KR_DTYPE_INT32), kr_int(-1));
    if (best) {
      error = "add"_op(error, handicap);
      scales = "where"_op("less"_op(error, least_error), scales, best);
      error = "minimum"_op(error, least_error);
    }
    best = std::move(scales);
    least_error = std::move(error);
  }
  return best;
}

// From codes as floats, in pairs along the last axis.
Tensor PackedPairs(const Tensor& pairs) {
  const Tensor halves = CastTo("add"_op(pairs, 8).get(), KR_DTYPE_UINT8);
  const auto half = [&](int index) {
    return IndexAlong(Borrow(halves), RankOf(halves.get()) - 1, kr_int(index));
  };
  return "add"_op(half(0), "multiply"_op(half(1), 16));
}

void Quantize(KrCall& /*call*/, const KrValue* args, KrValue* results) {
  const Tensor x = CastTo(args[0].as.tensor, KR_DTYPE_FLOAT32);
  const Sizes shape = ShapeOf(x.get());
  const int bits = BitsOf(args[1]);
  const quantized::Search& search = quantized::SearchFor(bits);
  const float limit = quantized::LimitOf(search, DTypeOf(args[0].as.tensor) == KR_DTYPE_FLOAT16);
  "check_all"_op.Invoke("less"_op("abs"_op(x), limit), quantized::kRefusal, args[0]);

  const Size per_row = LastOf(shape) / args[2].as.i;
  const Tensor groups = Reshaped(x, WithLast(shape, {per_row, args[2].as.i}));
  const Tensor scales = BestScales(groups, search);
  const Tensor codes = CodesFor(groups, scales, search);
  Tensor packed = bits == 4 ? PackedPairs(Reshaped(codes, WithLast(shape, {LastOf(shape) / 2, 2})))
                            : CastTo(Reshaped(codes, shape).get(), KR_DTYPE_INT8);
  Tensor narrow = CastTo(Reshaped(scales, WithLast(shape, {per_row})).get(), KR_DTYPE_FLOAT16);
  results[0] = kr_tensor(packed.Release());
  results[1] = kr_tensor(narrow.Release());
}

void DequantizeRule(KrCall& call, const KrValue* args, KrValue* results) {
  const Weight weight(args);
  CheckWeight(weight);
  const KrDType dtype = DTypeOr(args[4], KR_DTYPE_FLOAT32);
  CheckKind(dtype, kFloats);
  results[0] = NewResult(call, dtype, weight.shape());
}

Tensor Dequantize(const KrValue* args) {
  const Weight weight(args);
  Tensor values;
  if (weight.bits == 4) {
    const Tensor low = "bitwise_and"_op(weight.codes, 15);
    const Tensor high = "bitwise_right_shift"_op(weight.codes, 4);
    const Tensor halves = "stack"_op(Borrow({Borrow(low), Borrow(high)}), -1);
    values = "subtract"_op(CastTo(halves.get(), KR_DTYPE_FLOAT32), 8);
  } else {
    values = CastTo(weight.codes, KR_DTYPE_FLOAT32);
  }
  const Size group_size = weight.length() / Max(weight.groups(), 1);
  values = Reshaped(values, WithLast(ShapeOf(weight.codes), {weight.groups(), group_size}));
  const auto per_group = [](KrTensor* factors) {
    return "unsqueeze"_op(CastTo(factors, KR_DTYPE_FLOAT32), -1);
  };
  values = "multiply"_op(values, per_group(weight.scales));
  if (weight.offsets != nullptr) values = "add"_op(values, per_group(weight.offsets));
  return CastTo(Reshaped(values, weight.shape()).get(), DTypeOr(args[4], KR_DTYPE_FLOAT32));
}

KrDType ProductType(const KrValue* args) {
  const KrValue operands[] = {args[0], args[5]};
  const KrDType dtype = LayerType(operands, 2);
  // A sum of products with such weights is no small integer.
  return IsInexact(ResultType(operands)) ? dtype : Promote(dtype, KR_DTYPE_FLOAT32);
}

void QuantizedLinearRule(KrCall& call, const KrValue* args, KrValue* results) {
  const Weight weight(args + 1);
  CheckWeight(weight);
  const Sizes input = ShapeOf(args[0].as.tensor);
  const SizeVector matrix = weight.shape();
  if (input.size() == 0 || matrix.size() != 2 || !Require(LastOf(input) == matrix[1])) {
    Fail(KR_ERROR_VALUE, "cannot apply a weight of shape ", Sizes(matrix), " to an input of shape ",
         input, ": they must be (out, in) and (..., in)");
  }
  const Sizes outputs = Sizes(matrix).first(1);
  if (const KrTensor* bias = TensorOf(args[5]);
      bias != nullptr && !Require(Equal(ShapeOf(bias), outputs))) {
    Fail(KR_ERROR_VALUE, "the bias has shape ", ShapeOf(bias), ", and a weight of shape ",
         Sizes(matrix), " needs ", outputs);
  }
  MarkPromoted(call, 0b100001, ProductType(args));
  results[0] = NewResult(call, call.promoted_dtype, WithLast(input, {matrix[0]}));
}

Tensor QuantizedLinear(const KrValue* args) {
  const KrDType dtype = ProductType(args);
  const Tensor weight =
      "dequantize"_op(args[1], args[2], args[3], args[4], kr_dtype(Widened(dtype)));
  const Tensor input = CastTo(args[0].as.tensor, Widened(dtype));
  return CastTo("linear"_op(input, weight, args[5]).get(), dtype);
}

Cost QuantizeCost(const KrValue* args, const KrValue* /*results*/) {
  return {.flops = quantized::kOperationsPerElement * ElementsIn(args[0])};
}

Cost DequantizeCost(const KrValue* args, const KrValue* results) {
  return {.flops = (args[3].tag == KR_NONE ? 1 : 2) * ElementsIn(results[0])};
}

Cost QuantizedLinearCost(const KrValue* args, const KrValue* results) {
  Cost cost = ProductCost(results[0], SizeAlong(args[0], -1));
  if (args[5].tag != KR_NONE) cost.flops = ElementsIn(results[0]);
  return cost;
}

}  // namespace

void DefineQuantized(const Registrar& registrar) {
  Define(registrar,
         {.schema = "quantize(Tensor x, int bits=4, int group_size=32) -> (Tensor codes, "
                    "Tensor scales)",
          .doc = "Rounds the floats `x` to codes of 4 or 8 bits, as `dequantize` reads them. Each "
                 "run of `group_size` elements along the last axis shares a `float16` scale. That "
                 "is the one with the least squared error among eight, of which one is the choice "
                 "of GGUF's Q4_0 or Q8_0. An element that is not finite, or too large for such a "
                 "scale, is an error.",
          .rule = kKernel<QuantizeRule>,
          .decomposition = kKernel<Quantize>,
          .cost = QuantizeCost,
          .attributes = {MayRaise()}});
  Define(registrar,
         {.schema = "dequantize(Tensor codes, Tensor scales, int bits, Tensor? offsets=None, "
                    "DType? dtype=None) -> Tensor",
          .doc = "`code * scale + offset`, computed in `float32`. At 8 bits the codes are `int8`. "
                 "At 4 bits they are `uint8`: each byte holds two, the first in its low half, and "
                 "a half holds `code + 8`. The bytes of a row form as many equal groups as the "
                 "last axis of `scales` and `offsets` has elements. Those are `float16`, "
                 "`bfloat16` or `float32`. `dtype` defaults to `float32`.",
          .rule = kKernel<DequantizeRule>,
          .decomposition = kReturns<Dequantize>,
          .cost = DequantizeCost,
          .attributes = {KeepsGradient()}});
  Define(registrar,
         {.schema = "quantized_linear(Tensor input, Tensor codes, Tensor scales, int bits, "
                    "Tensor? offsets=None, Tensor? bias=None) -> Tensor",
          .doc = "`linear(input, dequantize(codes, scales, bits, offsets), bias)`, in the dtype of "
                 "`input` and `bias`. The weights and the sums are not rounded to a half type. "
                 "Unless the dtype is `float64`, a device may first round each run of 32 inputs to "
                 "16-bit integers that share a scale.",
          .rule = kKernel<QuantizedLinearRule>,
          .decomposition = kReturns<QuantizedLinear>,
          .cost = QuantizedLinearCost,
          .autocast = Autocast::kHalf,
          .attributes = {KeepsGradient(), {"autocast_skips", StringValue("scales offsets")}}});
}

}  // namespace keyrail::ops
