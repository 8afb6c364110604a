// Random draws.
#include "conformance/samples/families.h"

namespace keyrail::samples {
namespace {

Array State(Draw& d) { return d.LayOut(d.Integers({2}, INT64_MIN, INT64_MAX)); }
Arg As(DType dtype) { return Named("dtype", dtype); }

void BadStates(Draw& d, const Args& before, const Args& after) {
  d.Invalid(KR_ERROR_VALUE, before + Args{d.Input({3}, kInt64)} + after, {"int64[3]"});
  d.Invalid(KR_ERROR_VALUE, before + Args{d.Input({2})} + after, {"float32[2]"});
}

void FloatDraws(Draw& d) {
  for (const Shape& shape : kShapes + Shapes{{521, 263}}) {
    for (const DType dtype : kFloats) {
      d.Call({State(d), shape, As(dtype)});
      d.Call({State(d), shape, -1.5, 2.0, As(dtype)});
    }
  }
  d.Call({State(d), Shape{5}});
  d.Call({State(d), Shape{5}, 0.0, 0.0});
  BadStates(d, {}, {Shape{2}});
  d.Invalid(KR_ERROR_VALUE, {State(d), Shape{2}, 0.0, -1.0}, {-1.0});
  d.Invalid(KR_ERROR_VALUE, {State(d), Shape{-2}}, {-2});
  for (const DType dtype : {kInt64, kComplex64}) {
    d.Invalid(KR_ERROR_TYPE, {State(d), Shape{2}, As(dtype)}, {dtype});
  }
}

void Uniform(Draw& d) {
  FloatDraws(d);
  d.Invalid(KR_ERROR_OVERFLOW, {State(d), Shape{2}, 0.0, kInf, As(kFloat64)}, {kFloat64});
  d.Invalid(KR_ERROR_OVERFLOW, {State(d), Shape{2}, -3e38, 3e38, As(kFloat32)}, {kFloat32});
  d.Invalid(KR_ERROR_OVERFLOW, {State(d), Shape{2}, 0.0, 1e5, As(kFloat16)}, {kFloat16});
}

void IntegerDraws(Draw& d) {
  for (const Shape& shape : kShapes) {
    for (const DType dtype : kIntegers) {
      d.Call({State(d), shape, 3, 10, As(dtype)});
      d.Call({State(d), shape, Lowest(dtype), Highest(dtype), As(dtype), Named("endpoint", true)});
    }
  }
  d.Call({State(d), Shape{200}, -Pow2(62), Pow2(62) + 1});  // Nearly half are rejected.
  d.Call({State(d), Shape{9001}, -5, 5});
  d.Call({State(d), Shape{67}, 0, 2, As(kBool)});
  d.Call({State(d), Shape{3}, 4, 5});
  d.Invalid(KR_ERROR_VALUE, {State(d), Shape{2}, 3, 3, As(kInt64)}, {3});
  d.Invalid(KR_ERROR_VALUE, {State(d), Shape{2}, 0, 257, As(kUInt8)}, {0, 257});
  d.Invalid(KR_ERROR_VALUE, {State(d), Shape{2}, -1, 2, As(kBool)}, {-1, 2});
  d.Invalid(KR_ERROR_TYPE, {State(d), Shape{2}, 0, 2.5}, {2.5});
  d.Invalid(KR_ERROR_TYPE, {State(d), Shape{2}, 0, 2, As(kFloat32)}, {kFloat32});
}

// From 0 up to `most`, with many that are far smaller.
Array Parameters(Draw& d, const Shape& shape, DType dtype, double most) {
  return d.LayOut(Map(d.Fractions(shape, dtype), [&](Complex x) { return x * x * x * most; }));
}

void ParameterizedDraws(Draw& d) {
  for (const Shape& shape : kShapes) {
    for (const DType dtype : kFloats) {
      const double most = d.Pick({3.0, 40.0, 9000.0});
      d.Call({State(d), Parameters(d, shape, dtype, most)});
    }
  }
  d.Call({State(d), Full({3}, 0.0)});
  BadStates(d, {}, {Full({2}, 1.0)});
  for (const double bad : {-1.5, kInf, kNan}) {
    d.Invalid(KR_ERROR_VALUE, {State(d), Full({2}, bad)}, {bad});
  }
  d.Invalid(KR_ERROR_TYPE, {State(d), Vector({1})}, {kInt64});
}

void BinomialDraws(Draw& d) {
  for (const Shape& shape : kShapes) {
    for (const DType dtype : kFloats) {
      const int64_t most = d.Pick({3, 60, 9000});
      d.Call({State(d), d.LayOut(d.Integers(shape, 0, most)), Parameters(d, shape, dtype, 1)});
    }
  }
  const Array counts = Vector({50, 50}, kUInt8), chances = Vector({0.0, 1.0}, kFloat32);
  d.Call({State(d), counts, chances});
  BadStates(d, {}, {counts, chances});
  for (const double bad : {-0.5, 1.5, kNan}) {
    d.Invalid(KR_ERROR_VALUE, {State(d), counts, Full({2}, bad)}, {bad});
  }
  d.Invalid(KR_ERROR_VALUE, {State(d), Vector({1, -4}), chances}, {-4});
  d.Invalid(KR_ERROR_VALUE, {State(d), Vector({1}), chances}, {"(1,)", "(2,)"});
  d.Invalid(KR_ERROR_TYPE, {State(d), chances, chances}, {kFloat32});
}

void TakeDraws(Draw& d) {
  const auto state = [&] { return d.LayOut(d.Integers({2}, 0, 1)); };
  d.Call({State(d)});
  for (const int count : {0, 1, 7}) d.Call({state(), count});
  for (int i = 0; i < 12; ++i) d.Call({state(), 1, state()});
  BadStates(d, {}, {});
  d.Invalid(KR_ERROR_VALUE, {State(d), -3}, {-3});
}

void Dropout(Draw& d) {
  for (const Array& x : Join({d.Inputs(kFloats, kExtreme), d.Large({kFloat32})})) {
    d.Call({x, State(d), d.Pick({0.0, 0.1, 0.5, 0.9, 1.0})});
  }
  for (const double chance : {-0.1, 1.5, kNan}) {
    d.Invalid(KR_ERROR_VALUE, {d.Input({3}), State(d), chance}, {chance});
  }
  BadStates(d, {d.Input({3})}, {});
}

}  // namespace

Sources Streams() {
  return {
      {"random_uniform", Uniform},
      {"random_normal", FloatDraws, {.ulps = 8, .floor = 4}},
      {"random_integers", IntegerDraws},
      {"random_gamma", ParameterizedDraws, {.ulps = 256}},
      {"random_poisson", ParameterizedDraws},
      {"random_binomial", BinomialDraws},
      {"take_draws_", TakeDraws},
      {"dropout", Dropout},
  };
}

}  // namespace keyrail::samples
