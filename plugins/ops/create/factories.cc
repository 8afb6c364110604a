// Operators that make tensors from nothing.

#include <cmath>

#include "keyrail/sdk/element.h"
#include "keyrail/sdk/format.h"
#include "plugins/ops/common/assign.h"
#include "plugins/ops/common/calls.h"
#include "plugins/ops/common/definition.h"
#include "plugins/ops/common/promotion.h"

namespace keyrail::ops {
namespace {

void EmptyRule(KrCall& call, const KrValue* args, KrValue* results) {
  results[0] = NewResult(call, DTypeOr(args[1], KR_DTYPE_FLOAT64), SizeVector::Of(args[0]));
}

template <int kValue>
void FillWith(KrCall&, const KrValue*, KrValue* results) {
  Assign(results[0].as.tensor, kr_int(kValue));
}

void FullRule(KrCall& call, const KrValue* args, KrValue* results) {
  const KrDType dtype = DTypeOr(args[2], DefaultDType(args[1]));
  CheckNumberFits(args[1], dtype);
  results[0] = NewResult(call, dtype, SizeVector::Of(args[0]));
}

void Full(KrCall&, const KrValue* args, KrValue* results) { Assign(results[0].as.tensor, args[1]); }

// The arguments are the model, the factory's own apart from the shape, a dtype and a device.
template <const Op& kFactory>
void Like(KrCall& call, const KrValue* args, KrValue* results) {
  const KrTensor* model = args[0].as.tensor;
  const SizeList shape(ShapeOf(model));
  KrValue forwarded[KR_MAX_ARGS];
  std::copy_n(args, call.num_args, forwarded);
  forwarded[0] = shape;
  KrValue& dtype = forwarded[call.num_args - 2];
  KrValue& device = forwarded[call.num_args - 1];
  if (dtype.tag == KR_NONE) dtype = kr_dtype(DTypeOf(model));
  if (device.tag == KR_NONE) device = kr_device(model->device);
  Check(api->call(kFactory.get(), forwarded, call.num_args, results));
}

struct Range {
  KrValue start;
  KrValue stop;
  KrValue step;

  [[noreturn]] void Reject(const char* why, KrErrorCode code = KR_ERROR_VALUE) const {
    Fail(code, "the range from ", FormatValue(start), " to ", FormatValue(stop), " by ",
         FormatValue(step), " ", why);
  }
};

// Whether it is a whole number that both a size and a float hold exactly.
bool IsSize(const KrValue& number) {
  if (number.tag == KR_SYM_INT || number.tag == KR_BOOL) return true;
  if (number.tag != KR_INT && number.tag != KR_FLOAT) return false;
  const auto real = NumberAs<double>(number);
  return std::abs(real) < 0x1p53 && real == std::floor(real);
}

// Each of its numbers passes `IsSize`.
Size SymbolicLength(const Range& range, KrDType dtype) {
  const auto size_of = [](const KrValue& number) {
    return IsSymbolic(number) ? Size::Of(number) : Size(NumberAs<int64_t>(number));
  };
  const Size start = size_of(range.start);
  const Size stop = size_of(range.stop);
  const Size step = size_of(range.step);
  if (!Require(step != 0)) range.Reject("has a step of zero", KR_ERROR_ZERO_DIVISION);
  const bool up = Guard(step > 0);
  const Size stride = up ? step : -step;
  const Size length = Max(((up ? stop - start : start - stop) + stride - 1) / stride, 0);
  if (length.Hint().value_or(0) > 0) {
    CheckNumberFits(start.AsValue(), dtype);
    CheckNumberFits((start + (length - 1) * step).AsValue(), dtype);
  }
  return length;
}

// Exact over the whole range of int64 and uint64.
Size WholeLength(const Range& range, KrDType dtype) {
  const auto wide = [](const KrValue& v) { return v.tag == KR_UINT ? __int128_t{v.as.u} : v.as.i; };
  const __int128_t step = wide(range.step);
  if (step == 0) range.Reject("has a step of zero", KR_ERROR_ZERO_DIVISION);
  const __int128_t length =
      (wide(range.stop) - wide(range.start) + step - (step > 0 ? 1 : -1)) / step;
  if (length <= 0) return 0;
  if (length > -KR_SIZE_MIN) range.Reject("is too long");
  const __int128_t last = wide(range.start) + (length - 1) * step;
  CheckNumberFits(range.start, dtype);
  CheckNumberFits(
      last < 0 ? kr_int(static_cast<int64_t>(last)) : kr_uint(static_cast<uint64_t>(last)), dtype);
  return static_cast<int64_t>(length);
}

Size FloatLength(const Range& range) {
  const auto real = NumberAs<double>;
  const double step = real(range.step);
  if (step == 0) range.Reject("has a step of zero", KR_ERROR_ZERO_DIVISION);
  const double distance = real(range.stop) - real(range.start);
  const double length = std::ceil(distance / step);
  if (std::isnan(length)) range.Reject("has no length");
  if (length > 0x1p62) range.Reject("is too long");
  // A step so large that the quotient vanishes still leaves the start.
  const bool nonempty = step > 0 ? distance > 0 : distance < 0;
  return nonempty ? static_cast<int64_t>(std::max(length, 1.0)) : 0;
}

void ArangeRule(KrCall& call, const KrValue* args, KrValue* results) {
  const bool from_zero = args[1].tag == KR_NONE;
  Range range = {from_zero ? kr_int(0) : args[0], from_zero ? args[0] : args[1], args[2]};
  KrDType natural = KR_DTYPE_INT64;
  bool symbolic = false;
  for (const KrValue& number : {range.start, range.stop, range.step}) {
    natural = PromoteWithNumber(natural, number);
    symbolic |= IsSymbolic(number);
  }
  const KrDType dtype = DTypeOr(args[3], natural);
  CheckKind(natural, kReals);
  CheckKind(dtype, kAnyKind & ~kBools);
  if (symbolic && !(IsSize(range.start) && IsSize(range.stop) && IsSize(range.step))) {
    range = {Specialized(range.start), Specialized(range.stop), Specialized(range.step)};
    symbolic = false;
  }
  const Size length = symbolic ? SymbolicLength(range, IsInteger(natural) ? dtype : natural)
                      : IsInteger(natural) ? WholeLength(range, dtype)
                                           : FloatLength(range);
  results[0] = NewResult(call, dtype, SizeVector{length});
}

void EyeRule(KrCall& call, const KrValue* args, KrValue* results) {
  const SizeVector shape = {Size::Of(args[0]), Size::Of(args[args[1].tag == KR_NONE ? 0 : 1])};
  results[0] = NewResult(call, DTypeOr(args[3], KR_DTYPE_FLOAT64), shape);
}

void Eye(KrCall&, const KrValue* args, KrValue* results) {
  Assign(results[0].as.tensor, kr_int(0));
  Assign("diagonal"_op(results[0], args[2]).get(), kr_int(1));
}

bool HasComplexEnds(const KrValue* args) {
  return args[0].tag == KR_COMPLEX || args[1].tag == KR_COMPLEX;
}

void LinspaceRule(KrCall& call, const KrValue* args, KrValue* results) {
  const KrDType dtype =
      DTypeOr(args[4], HasComplexEnds(args) ? KR_DTYPE_COMPLEX128 : KR_DTYPE_FLOAT64);
  CheckNumberFits(args[0], dtype);
  if (args[3].as.i != 0 || args[1].tag == KR_COMPLEX) CheckNumberFits(args[1], dtype);
  results[0] = NewResult(call, dtype, SizeVector{Size::Of(args[2])});
}

// Point `i` of those that divide an interval into `steps`. Both ends are exact.
double PointBetween(double start, double stop, int64_t i, int64_t steps) {
  if (i == 0 || i == steps) return i == 0 ? start : stop;
  const auto place = static_cast<double>(i);
  const auto count = static_cast<double>(steps);
  const double step = (stop - start) / count;
  if (std::isinf(step)) return start * (1 - place / count) + stop * (place / count);
  return (step != 0 ? place * step : place / count * (stop - start)) + start;
}

// The host computes it, a piece at a time, so a device needs no float64 to get the same values.
void Linspace(KrCall&, const KrValue* args, KrValue* results) {
  constexpr int64_t kPiece = 16 * 1024;
  const KrTensor* out = results[0].as.tensor;
  const auto start = NumberAs<std::complex<double>>(args[0]);
  const auto stop = NumberAs<std::complex<double>>(args[1]);
  const int64_t steps = out->numel - args[3].as.i;
  const bool complex = HasComplexEnds(args);
  const bool whole = IsInteger(DTypeOf(out));
  for (int64_t first = 0; first < out->numel; first += kPiece) {
    const int64_t end = std::min(first + kPiece, out->numel);
    const Tensor piece = NewTensor(
        api->device_host(),
        MakeLayout(complex ? KR_DTYPE_COMPLEX128 : KR_DTYPE_FLOAT64, SizeVector{end - first}));
    auto* next = DataOf<double>(piece.get());
    for (int64_t i = first; i < end; ++i) {
      const double real = PointBetween(start.real(), stop.real(), i, steps);
      *next++ = whole ? std::floor(real) : real;
      if (complex) *next++ = PointBetween(start.imag(), stop.imag(), i, steps);
    }
    const KrValue bounds[] = {kr_int(first), kr_int(end), kr_none()};
    Assign(IndexAlong(results[0], 0, kr_slice(bounds))->as.tensor, Borrow(piece));
  }
}

}  // namespace

void DefineFactories(const Registrar& registrar) {
  const auto schema = [](const char* head) {
    return Concat(head, ", DType? dtype=None, *, Device? device=None) -> Tensor");
  };
  const auto factory = [&](const char* head, const char* doc, const char* python, KrKernel rule,
                           KrKernel generic, StatedCost cost = {}) {
    Define(registrar, {.schema = schema(head),
                       .doc = doc,
                       .tags = KR_OP_FACTORY | KR_OP_DEVICE_ARGUMENT,
                       .rule = rule,
                       .generic = generic,
                       .cost = cost,
                       .python = python});
  };
  factory(
      "empty(SymInt[] shape",
      "A tensor whose elements are not set, float64 by default. NumPy's `empty`.", "kr",
      kKernel<EmptyRule>, kKernel<DoNothing>,
      +[](const KrValue*, const KrValue*) { return Cost{.bytes = 0}; });
  factory("zeros(SymInt[] shape", "A tensor of zeros, float64 by default. NumPy's `zeros`.", "kr",
          kKernel<EmptyRule>, kKernel<FillWith<0>>);
  factory("ones(SymInt[] shape", "A tensor of ones, float64 by default. NumPy's `ones`.", "kr",
          kKernel<EmptyRule>, kKernel<FillWith<1>>);
  factory("full(SymInt[] shape, Scalar fill_value",
          "A tensor filled with a number, whose kind picks the default dtype. NumPy's `full`.",
          nullptr, kKernel<FullRule>, kKernel<Full>);
  factory("arange(Scalar start, Scalar? stop=None, Scalar step=1",
          "The vector whose element `i` is `start + i * step`, up to but not including `stop`. "
          "With no `stop` it runs from 0 to `start`. The default dtype is int64, or float64 if any "
          "of the three is a float. NumPy's `arange`.",
          "kr", kKernel<ArangeRule>, nullptr, 2.0);
  factory("eye(SymInt n_rows, SymInt? n_cols=None, SymInt k=0",
          "A matrix, square by default, with ones where `column - row == k` and zeros elsewhere. "
          "NumPy's `eye`.",
          nullptr, kKernel<EyeRule>, kKernel<Eye>);
  factory("linspace(Scalar start, Scalar stop, SymInt num=50, bool endpoint=True",
          "`num` evenly spaced values from `start` to `stop`, which is the last one if `endpoint` "
          "is set. An integer dtype rounds them down. NumPy's `linspace`.",
          nullptr, kKernel<LinspaceRule>, kKernel<Linspace>, 2.0);

  const auto like = [&](const char* head, const char* doc, KrKernel decomposition) {
    Define(registrar, {.schema = schema(head),
                       .doc = doc,
                       .tags = KR_OP_DEVICE_ARGUMENT,
                       .decomposition = decomposition,
                       .python = "kr"});
  };
  like("empty_like(Tensor x", "`empty` with the shape of `x`, and by default its dtype and device.",
       kKernel<Like<"empty"_op>>);
  like("zeros_like(Tensor x", "`zeros` with the shape of `x`, and by default its dtype and device.",
       kKernel<Like<"zeros"_op>>);
  like("ones_like(Tensor x", "`ones` with the shape of `x`, and by default its dtype and device.",
       kKernel<Like<"ones"_op>>);
  like("full_like(Tensor x, Scalar fill_value",
       "`full` with the shape of `x`, and by default its dtype and device.",
       kKernel<Like<"full"_op>>);
}

}  // namespace keyrail::ops
