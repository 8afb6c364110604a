// Discrete Fourier transforms along one axis.

#include "keyrail/sdk/format.h"
#include "plugins/ops/common/definition.h"
#include "plugins/ops/common/promotion.h"
#include "plugins/ops/common/shapes.h"

namespace keyrail::ops {
namespace {

enum class Real : uint8_t { kNeither, kInput, kResult };

template <Real kReal>
void TransformRule(KrCall& call, const KrValue* args, KrValue* results) {
  const KrTensor* x = args[0].as.tensor;
  if (kReal == Real::kInput) CheckKind(DTypeOf(x), kReals);
  const int axis = NormalizeAxis(args[2].as.i, RankOf(x));
  const std::string_view norm = args[3].tag == KR_NONE ? "backward" : StringOf(args[3]);
  if (norm != "backward" && norm != "ortho" && norm != "forward") {
    Fail(KR_ERROR_VALUE, "norm must be 'backward', 'ortho' or 'forward', not ",
         FormatValue(args[3]));
  }
  SizeVector shape(ShapeOf(x));
  Size points = kReal == Real::kResult ? (shape[axis] - 1) * 2 : shape[axis];
  if (args[1].tag != KR_NONE) points = Size::Of(args[1]);
  if (!Require(points >= 1)) {
    Fail(KR_ERROR_VALUE, "cannot transform ", points, " points along axis ", axis, " of shape ",
         ShapeOf(x));
  }
  shape[axis] = kReal == Real::kInput ? points / 2 + 1 : points;
  const KrDType dtype =
      Promote(IsInexact(DTypeOf(x)) ? DTypeOf(x) : KR_DTYPE_FLOAT64, KR_DTYPE_COMPLEX64);
  MarkPromoted(call, 0b1, kReal == Real::kInput ? RealPartOf(dtype) : dtype);
  results[0] = NewResult(call, kReal == Real::kResult ? RealPartOf(dtype) : dtype, shape);
}

// The customary 5 n log2(n) for each line, and half of that if one side is real.
template <Real kReal>
Cost TransformCost(const KrValue* args, const KrValue* results) {
  const double terms = SizeAlong(results[0], args[2].as.i);
  const double points = args[1].tag != KR_NONE ? static_cast<double>(Size::Of(args[1]).Specialize())
                        : kReal == Real::kInput ? SizeAlong(args[0], args[2].as.i)
                                                : terms;
  const double lines = ElementsIn(results[0]) / terms;
  return {.flops = (kReal == Real::kNeither ? 5 : 2.5) * lines * points * Log2(points)};
}

template <Real kReal>
void DefineTransform(const Registrar& registrar, const char* name, const char* doc) {
  const char* rest = R"((Tensor x, SymInt? n=None, int axis=-1, str? norm="backward") -> Tensor)";
  Define(registrar, {.schema = Concat(name, rest),
                     .doc = doc,
                     .rule = kKernel<TransformRule<kReal>>,
                     .cost = TransformCost<kReal>,
                     .python = "fft norm=backward|ortho|forward"});
}

}  // namespace

void DefineFourier(const Registrar& registrar) {
  DefineTransform<Real::kNeither>(
      registrar, "fft",
      "The Fourier transform along an axis: term `k` is the sum of `x[t] * exp(-2j * pi * t * k / "
      "n)`, after `x` is cut or padded with zeros to `n` points. It is divided by `n` if `norm` is "
      "'forward', and by `sqrt(n)` if it is 'ortho'. NumPy's `fft.fft`.");
  DefineTransform<Real::kNeither>(
      registrar, "ifft",
      "The inverse of `fft`: the same sum with a positive exponent. It is divided by `n` if `norm` "
      "is 'backward' or None, and by `sqrt(n)` if it is 'ortho'.");
  DefineTransform<Real::kInput>(
      registrar, "rfft",
      "The first `n // 2 + 1` terms of `fft`, which say everything about real input.");
  DefineTransform<Real::kResult>(
      registrar, "irfft",
      "The inverse of `rfft`: `n` real points, by default `2 * (x.shape[axis] - 1)`, from the "
      "first `n // 2 + 1` terms. It is scaled as `ifft` is.");
}

}  // namespace keyrail::ops
