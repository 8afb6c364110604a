// Special functions, at moderate arguments, where their values are well conditioned.
#include "conformance/samples/families.h"

namespace keyrail::samples {
namespace {

// Multiples of a quarter, which every floating-point dtype holds.
Array Quarters(Draw& d, const Shape& shape, DType dtype, int64_t low, int64_t high) {
  const auto quarter = [](Complex number) { return number / 4.0; };
  return d.LayOut(Map(d.Integers(shape, 4 * low, 4 * high, dtype), quarter), kAnyLayout);
}

// Each valid call ends with `more`.
void OnOneRange(Draw& d, int64_t low, int64_t high, const Args& more) {
  for (const DType dtype : kFloats + DTypes{kInt8, kInt64}) {
    d.Call(Args{Quarters(d, d.Pick(kShapes), dtype, low, high)} + more);
  }
  d.Call(Args{Vector({kNan, 1}, kFloat32)} + more);
  d.Invalid(KR_ERROR_TYPE, Args{d.Input({3}, kComplex64)} + more, {kComplex64});
}

void OnTwoRanges(Draw& d, int64_t first_low, int64_t second_low, int64_t high, const Args& more) {
  for (const DType dtype : kFloats + DTypes{kInt8, kInt64}) {
    const Array x = Quarters(d, d.Pick(kShapes), dtype, first_low, high);
    const DType other = d.Pick({dtype, kFloat32});
    d.Call(Args{x, Quarters(d, d.Broadcastable(x.shape), other, second_low, high)} + more);
    d.Call(d.Shuffled<Arg>({Quarters(d, {7}, dtype, 2, high), 3}) + more);
  }
  d.Call(Args{Vector({kNan, 2}, kFloat32), 2} + more);
  d.Invalid(KR_ERROR_VALUE, Args{d.Input({2}), d.Input({3})} + more, {"(2,)", "(3,)"});
  d.Invalid(KR_ERROR_TYPE, Args{d.Input({3}, kComplex64), 2} + more, {kComplex64});
}

void Bessel(Draw& d) {
  for (const char* kind : {"j0", "j1", "i0", "i1", "i0e", "i1e"}) OnOneRange(d, -25, 25, {kind});
  for (const char* kind : {"y0", "y1", "k0", "k1", "k0e", "k1e"}) OnOneRange(d, -1, 25, {kind});
  d.Invalid(KR_ERROR_VALUE, {d.Input({3}), "j2"}, {"j2"});
}

void Airy(Draw& d) { OnOneRange(d, -8, 8, {}); }
void Zeta(Draw& d) { OnTwoRanges(d, 0, 0, 12, {}); }

void IncompleteGamma(Draw& d) {
  for (const bool upper : {false, true}) OnTwoRanges(d, -1, -1, 30, {upper});
}

void Polynomials(Draw& d) {
  for (const char* family : {"chebyshev_t", "chebyshev_u", "chebyshev_v", "chebyshev_w",
                             "hermite_h", "hermite_he", "laguerre", "legendre"}) {
    OnTwoRanges(d, -4, -2, 6, {family});
  }
  d.Invalid(KR_ERROR_VALUE, {d.Input({3}), 2, "jacobi"}, {"jacobi"});
}

void CommonDivisors(Draw& d) {
  for (const Array& x : d.Inputs(kIntegers, kExtreme)) {
    d.Call({x, d.Input(d.Broadcastable(x.shape), x.dtype, kExtreme)});
  }
  for (const DType dtype : kIntegers) {
    d.Call({d.Input({19}, dtype), d.Input({2, 1}, kUInt8)});
    d.Call(d.Shuffled<Arg>({d.Input({19}, dtype), 12}));
  }
  d.Invalid(KR_ERROR_VALUE, {d.Input({2}, kInt8), d.Input({3}, kInt8)}, {"(2,)", "(3,)"});
  d.Invalid(KR_ERROR_TYPE, {d.Input({3}), 2}, {kFloat32});
}

}  // namespace

Sources Special() {
  return {
      {"bessel", Bessel, {.ulps = 16, .floor = 0.5}},
      {"airy_ai", Airy, {.ulps = 32, .floor = 0.5}},
      {"zeta", Zeta, {.ulps = 16}},
      {"gammainc", IncompleteGamma, {.ulps = 256}},  // The tails magnify a rounding of x2.
      {"orthogonal_polynomial", Polynomials, {.ulps = 64, .floor = 1}},
      {"gcd", CommonDivisors},
  };
}

}  // namespace keyrail::samples
