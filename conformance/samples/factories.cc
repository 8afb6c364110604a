// Operators that make tensors, and those that let the host read one.
#include "conformance/samples/families.h"

namespace keyrail::samples {
namespace {

Args NoneAnd(const DTypes& dtypes) { return Args{kNone} + Args(dtypes.begin(), dtypes.end()); }
Args FillValues() { return {true, 0, 7, 2.75}; }
Arg PerhapsDType(Draw& d) { return Named("dtype", d.Maybe(d.Pick(kAll))); }

void BadShapes(Draw& d, const Args& more) {
  d.Invalid(KR_ERROR_VALUE, Args{Shape{2, -1}} + more, {-1});
  // The count of elements overflows, and then only that of bytes.
  d.Invalid(KR_ERROR_VALUE, Args{Shape{Pow2(40), Pow2(40)}} + more, {Pow2(40)});
  d.Invalid(KR_ERROR_VALUE, Args{Shape{Pow2(62)}} + more, {Pow2(62)});
  d.Invalid(KR_ERROR_VALUE, Args{Shape(65, 1)} + more, {64});
  d.Invalid(KR_ERROR_TYPE, Args{List({2.5})} + more);
}

void OfAShape(Draw& d) {
  for (const Shape& shape : kShapes) {
    for (const Arg& dtype : NoneAnd(kAll)) d.Call({shape, Named("dtype", dtype)});
  }
  d.Call({Shape{300'007}});
  d.Call({Shape(64, 1)});
  d.Call({Shape{2}, Named("device", Host())});
  BadShapes(d, {});
}

void LikeATensor(Draw& d) {
  for (const Array& x : d.Inputs()) d.Call({x, PerhapsDType(d)});
}

void Filled(Draw& d) {
  for (const Arg& value : FillValues()) {
    for (const Arg& dtype : NoneAnd(kAll)) d.Call({d.Pick(kShapes), value, Named("dtype", dtype)});
  }
  for (const Arg& value : Args{Complex(0, 1), uint64_t{1} << 63, INT64_MIN, -0.0, kNan}) {
    d.Call({Shape{3}, value});
  }
  d.Invalid(KR_ERROR_OVERFLOW, {Shape{3}, 300, Named("dtype", kInt8)}, {300, kInt8});
  BadShapes(d, {1.0});
}

void FilledLike(Draw& d) {
  for (const Array& x : d.Inputs()) d.Call({x, d.Pick(FillValues()), PerhapsDType(d)});
  d.Invalid(KR_ERROR_OVERFLOW, {d.Input({3}, kInt8), 300}, {300, kInt8});
}

void Arange(Draw& d) {
  for (const Args& bounds : {Args{0}, Args{67}, Args{3, 100, 7}, Args{5, 2}}) {
    for (const Arg& dtype : NoneAnd(kIntegers + kFloats)) {
      d.Call(bounds + Args{Named("dtype", dtype)});
    }
  }
  for (int i = 0; i < 100; ++i) {
    const int64_t start = d.Int(-40, 40), stop = d.Int(-40, 40), step = d.Int(-40, 40);
    d.Call({start, stop, step != 0 ? step : 1});
    d.Call(
        {start / 4.0, stop, step != 0 ? step / 8.0 : 1, Named("dtype", d.Pick(NoneAnd(kFloats)))});
  }
  for (const Arg& stop : Args{-3, 2.5, 300'007}) d.Call({stop});
  d.Call({0, 1, 0.1});
  d.Call({Pow2(62), Pow2(62) + 3});
  d.Call({0, 1, kInf});
  d.Invalid(KR_ERROR_ZERO_DIVISION, {0, 5, 0});
  for (const double stop : {kInf, kNan, 1e30}) d.Invalid(KR_ERROR_VALUE, {stop});
}

void Eye(Draw& d) {
  for (const DType dtype : kAll) {
    for (const int rows : {0, 1, 5}) {
      for (const Arg& columns : Args{kNone, 0, 3}) {
        d.Call({rows, columns, d.OneOf({0, 0, 1, -2, 9, -Pow2(40)}), Named("dtype", dtype)});
      }
    }
  }
  d.Invalid(KR_ERROR_VALUE, {2, -1}, {-1});
}

void Linspace(Draw& d) {
  for (const Arg& dtype : NoneAnd(kSigned + kFloats)) {
    for (const int count : {0, 1, 2, 67}) {
      for (const bool endpoint : {true, false}) {
        d.Call(
            {d.Int(-99, 99), (d.Fraction() - 0.5) * 198, count, endpoint, Named("dtype", dtype)});
      }
    }
  }
  d.Call({0, 1});
  d.Call({Complex(0, 1), 2, 5});
  d.Call({0, 1, 40'001});
  d.Call({0, 5e-324, 9});
  d.Invalid(KR_ERROR_VALUE, {0, 1, -1}, {-1});
  d.Invalid(KR_ERROR_TYPE, {0, Complex(0, 1), 3, Named("dtype", kFloat16)}, {kFloat16});
}

void Item(Draw& d) {
  d.CallEach(d.Inputs(kAll, {{}, {1}, {1, 1}}, kExtreme));
  for (const Shape& shape : Shapes{{0}, {2}}) d.Invalid(KR_ERROR_VALUE, {d.Input(shape)}, {shape});
}

void AnyTensor(Draw& d) { d.CallEach(d.Inputs(kAll, kExtreme)); }

}  // namespace

Sources Factories() {
  return {
      {"zeros ones", OfAShape},
      {"empty", OfAShape, {.unspecified = true}},
      {"zeros_like ones_like", LikeATensor},
      {"empty_like", LikeATensor, {.unspecified = true}},
      {"full", Filled},
      {"full_like", FilledLike},
      {"arange", Arange, {.ulps = 2, .floor = 1}},
      {"eye", Eye},
      {"linspace", Linspace, {.ulps = 2, .floor = 1}},
      {"item", Item},
      {"literal read_data share_data note_offset", AnyTensor},
      {"proxy::note", [](Draw& d) { d.Call({d.Input({2})}); }},
  };
}

}  // namespace keyrail::samples
