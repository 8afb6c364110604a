// Operators that work element by element.
#include "conformance/samples/families.h"

namespace keyrail::samples {
namespace {

constexpr uint64_t kBeyondInt64 = uint64_t{1} << 63;

// `beside_complex` is how a real array that meets a complex operand is spread.
void MixedOperands(Draw& d, Spread beside_complex) {
  const auto spread = [&](DType dtype, bool meets_complex) {
    return meets_complex && !IsComplex(dtype) ? beside_complex : kExtreme;
  };
  for (const DType left : kAll) {
    for (const DType right : kAll) {
      const Array x = d.Input(d.Pick<Shape>({{37}, {3, 19}}), left, spread(left, IsComplex(right)));
      d.Call({x, d.Input(d.Pick<Shape>({x.shape, {}}), right, spread(right, IsComplex(left)))});
    }
  }
  for (const DType dtype : kAll) {
    Args numbers = {true, 2, 3, -1, 0.5, 2.0, -0.1};
    if (!IsComplex(dtype)) numbers = numbers + Args{0, 200, -200, Pow2(31), INT64_MAX, kInf, kNan};
    // NumPy refuses to compare a bool with this, though it compares other integers exactly.
    if (!IsComplex(dtype) && dtype != kBool) numbers.emplace_back(kBeyondInt64);
    for (const Arg& number : numbers)
      d.Call(d.Shuffled<Arg>({d.Input({19}, dtype, kExtreme), number}));
    const Array x = d.Input({19}, dtype, spread(dtype, true) == kTame ? kTame : kUsual);
    d.Call(d.Shuffled<Arg>({x, Complex(1, -2)}));
  }
}

void Pairs(Draw& d, Spread beside_complex) {
  for (const Array& x : d.SmallAndLarge(kExtreme)) {
    d.Call({x, d.Input(x.shape, x.dtype, d.Pick({kContiguous, kAnyLayout}), kExtreme)});
    d.Call(d.Shuffled<Arg>({x, d.Input(d.Broadcastable(x.shape), x.dtype, kExtreme)}));
  }
  MixedOperands(d, beside_complex);
  for (const DType dtype : {kBool, kUInt8, kFloat32}) {
    for (const auto& [x, y] : d.Overlapping(dtype)) d.Call({x, y});
  }
  d.Call({d.Input({5, 1}, kInt8), d.Input({1, 4}, kInt8)});
  for (const Shapes& s : {Shapes{{2, 3}, {4}}, Shapes{{0}, {2}}, Shapes{{2, 1, 3}, {4, 2}}}) {
    d.Invalid(KR_ERROR_VALUE, {d.Input(s[0], kInt8), d.Input(s[1], kInt8)}, {s[0], s[1]});
  }
  d.Invalid(KR_ERROR_TYPE, {d.Input({2}, kInt8), "text"});
  d.Invalid(KR_ERROR_TYPE, {d.Input({2}, kInt8), kNone});
}

// Libraries differ on special values in complex products, so the array API suite checks those.
void TameIfComplex(Draw& d) { Pairs(d, kTame); }

// Each valid call ends with `more`.
void ActivationsWith(Draw& d, const Args& more) {
  Arrays arrays = Join({d.Inputs(kFloats), d.Large({kFloat32})});
  for (const DType dtype : kFloats) {
    arrays.push_back(Tabulate({241}, dtype, [](int64_t i) { return (i - 120) / 10.0; }));
    arrays.push_back(Vector({-6e4, -800, -100, 100, 800, 6e4, kInf, kNan}, dtype));
  }
  for (const Array& x : arrays) d.Call(Args{x} + more);
  d.Invalid(KR_ERROR_TYPE, Args{d.Input({3}, kComplex64)} + more, {kComplex64});
}

void Activations(Draw& d) { ActivationsWith(d, {}); }

void Gelu(Draw& d) {
  Activations(d);
  ActivationsWith(d, {"tanh"});
  d.Invalid(KR_ERROR_VALUE, {d.Input({3}), "cubic"}, {"cubic"});
}

// Most of its range comes from arguments that are very near -1 and 1.
void InverseErf(Draw& d) {
  Unary(d);
  for (const DType dtype : kFloats) {
    d.Call({Tabulate({81}, dtype, [](int64_t i) { return (i - 40) / 44.0; })});
    d.Call({Tabulate({108}, dtype,
                     [](int64_t i) { return (1 - std::exp2(-0.5 * i)) * (i % 2 == 0 ? 1 : -1); })});
  }
}

void Where(Draw& d) {
  for (const Array& x : Join({d.Inputs(kAll, kExtreme), d.Large()})) {
    const Array y = d.Input(d.Broadcastable(x.shape), x.dtype);
    const Array condition = d.Input(d.Pick({x.shape, y.shape}), kBool);
    d.Call(Args{condition} + d.Shuffled<Arg>({x, y}));
  }
  for (const DType dtype : kAll) {
    for (const DType other : kAll) {
      d.Call({d.Input({2, 19}, kBool), d.Input({19}, dtype), d.Input({}, other)});
    }
    for (const Arg& number : Args{true, 3, -kInf, Complex(0, 1)}) {
      const Array condition = d.Input({19}, kBool);
      d.Call(Args{condition} + d.Shuffled<Arg>({d.Input({19}, dtype), number}));
    }
  }
  d.Call({d.Input({5}, kBool), 1, 0.5});
  d.Invalid(KR_ERROR_VALUE, {d.Input({2}, kBool), d.Input({3}), 0}, {"(2,)", "(3,)"});
  d.Invalid(KR_ERROR_TYPE, {d.Input({3}), d.Input({3}), 0}, {kFloat32});
}

void AllClose(Draw& d) {
  for (const Array& x : d.Inputs(kReals)) {
    d.Call({x, Map(x, [](Complex number) { return number; })});
    d.Call({x, d.Input(d.Broadcastable(x.shape), x.dtype)});
  }
  const Args numbers = {0.0, 1e-9, 1.0, 1 + 1e-6, 1.1, kInf, -kInf, kNan};
  for (const Arg& a : numbers) {
    for (const Arg& b : numbers) {
      d.Call({Full({1}, a), Full({1}, b)});
      d.Call({Full({1}, a), b, 0.095, 0.0});
    }
  }
  d.Call({Full({1}, 1, kUInt8), Full({1}, 2, kUInt8), 0.0, 1.0});
  d.Invalid(KR_ERROR_VALUE, {d.Input({2}), d.Input({3})}, {"(2,)", "(3,)"});
}

}  // namespace

void Unary(Draw& d) {
  d.CallEach(d.SmallAndLarge(kExtreme));
  d.Invalid(KR_ERROR_TYPE, {"text"});
}

void Binary(Draw& d) { Pairs(d, kExtreme); }

Sources Pointwise() {
  return {
      {"add subtract equal not_equal bitwise_and bitwise_or bitwise_xor", Binary},
      {"maximum minimum less less_equal greater greater_equal", Binary},
      {"multiply divide", TameIfComplex, {.ulps = 2}},
      {"pow", TameIfComplex, {.ulps = 16}},
      {"negative bitwise_invert isnan relu", Unary},
      {"abs exp log sqrt tanh erf", Unary, {.ulps = 6}},
      {"erfinv", InverseErf, {.ulps = 6}},
      {"lgamma digamma", Unary, {.ulps = 16, .floor = 1}},
      {"sigmoid silu", Activations, {.ulps = 6, .floor = 0.01}},
      {"gelu", Gelu, {.ulps = 6, .floor = 1}},
      {"where", Where},
      {"allclose", AllClose},
  };
}

}  // namespace keyrail::samples
