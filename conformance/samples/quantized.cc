// Quantized weights.
#include <cmath>

#include "conformance/samples/families.h"

namespace keyrail::samples {
namespace {

// The leading axes, then the groups in a row and their size.
const Shapes kGroupings = {{1, 2},    {3, 32},    {5, 2, 32}, {2, 3, 3, 6}, {3, 1, 70},
                           {0, 2, 4}, {3, 0, 32}, {1, 1200},  {67, 5, 64}};

Shape RowsOf(const Shape& grouping, int64_t length) {
  return Shape(grouping.begin(), grouping.end() - 2) + Shape{length};
}
int64_t GroupsIn(const Shape& grouping) { return grouping[grouping.size() - 2]; }
int64_t LengthOf(const Shape& grouping) { return GroupsIn(grouping) * grouping.back(); }

void Quantize(Draw& d) {
  for (const int bits : {4, 8}) {
    for (const Shape& grouping : kGroupings) {
      const Shape shape = RowsOf(grouping, LengthOf(grouping));
      for (const DType dtype : kFloats) d.Call({d.Input(shape, dtype), bits, grouping.back()});
    }
    // Scales that are 0, subnormal or nearly too large, and peaks of both signs in one group.
    for (const double size : {0.0, 1e-40, 1e-8, 3e-7, 1e-5, 1e-3, 1.4e5}) {
      d.Call({Map(d.Values({9, 64}, kFloat32), [&](Complex x) { return x * size; }), bits});
    }
    d.Call(
        {Map(d.Values({9, 64}, kFloat32), [](Complex x) { return std::round(x.real()); }), bits});
    for (const double bad : {kNan, kInf, -1e7}) {
      d.Invalid(KR_ERROR_VALUE, {Vector({1.0, 2.0, 3.0, bad}, kFloat32), bits, 2}, {"finite"});
    }
  }
  d.Call({d.Input({4, 9}), 8, 3});
  const Array x = d.Input({2, 48});
  d.Invalid(KR_ERROR_VALUE, {x}, {x.shape, 32});
  d.Invalid(KR_ERROR_VALUE, {x, 2, 16}, {"bits", 2});
  d.Invalid(KR_ERROR_VALUE, {x, 4, 3}, {"group_size", 3});
  d.Invalid(KR_ERROR_VALUE, {x, 8, 0}, {"group_size", 0});
  d.Invalid(KR_ERROR_VALUE, {d.Input({}), 8, 1}, {"()"});
  d.Invalid(KR_ERROR_TYPE, {d.Input({32}, kInt32)}, {kInt32});
}

// The arguments (codes, scales, bits, offsets) of weights that are about 1 in size. A code times a
// scale is exact, so it does not matter whether a device fuses that with adding the offset.
Args SomeWeight(Draw& d, const Shape& grouping, int bits, Layout layout) {
  const Shape bytes = RowsOf(grouping, LengthOf(grouping) * bits / 8);
  const Shape groups = RowsOf(grouping, GroupsIn(grouping));
  const Array codes =
      bits == 4 ? d.Integers(bytes, 0, 255, kUInt8) : d.Integers(bytes, -128, 127, kInt8);
  const auto factors = [&](double unit) {
    const Array values = d.Values(groups, d.Pick({kFloat16, kFloat16, kBFloat16, kFloat32}));
    return d.LayOut(Map(values, [&](Complex x) { return std::round(x.real() * 64) / 64 * unit; }),
                    layout);
  };
  return {d.LayOut(codes, layout), factors(bits == 4 ? 0x1p-3 : 0x1p-7), bits,
          d.Int(0, 2) == 0 ? Arg(factors(0.25)) : kNone};
}

// `before` are the arguments ahead of the weight, which has the shape (3, 8).
void BadWeights(Draw& d, const Args& before) {
  const Array codes = d.Input({3, 8}, kInt8), scales = d.Input({3, 2});
  d.Invalid(KR_ERROR_VALUE, before + Args{codes, scales, 5}, {"bits", 5});
  d.Invalid(KR_ERROR_TYPE, before + Args{codes, scales, 4}, {kUInt8, kInt8});
  d.Invalid(KR_ERROR_TYPE, before + Args{codes, d.Input({3, 2}, kFloat64), 8}, {kFloat64});
  for (const Shape& shape : Shapes{{3, 3}, {3, 0}, {3, 16}, {2, 2}, {2}}) {
    d.Invalid(KR_ERROR_VALUE, before + Args{codes, d.Input(shape), 8}, {codes.shape, shape});
  }
  d.Invalid(KR_ERROR_VALUE, before + Args{codes, scales, 8, d.Input({3, 1})}, {"(3, 1)"});
  d.Invalid(KR_ERROR_TYPE, before + Args{codes, scales, 8, d.Input({3, 2}, kInt8)}, {kInt8});
}

void Dequantize(Draw& d) {
  for (const int bits : {4, 8}) {
    for (const Shape& grouping : kGroupings) {
      d.Call(SomeWeight(d, grouping, bits, kContiguous));
      for (const DType dtype : kFloats) {
        d.Call(SomeWeight(d, grouping, bits, kAnyLayout) + Args{dtype});
      }
    }
  }
  BadWeights(d, {});
  d.Invalid(KR_ERROR_TYPE, SomeWeight(d, {1, 2}, 8, kContiguous) + Args{kInt32}, {kInt32});
}

void QuantizedLinear(Draw& d) {
  const Shapes weights = {{1, 1, 2},  {5, 3, 6},   {19, 2, 32}, {67, 9, 32}, {33, 3, 64},
                          {8, 1, 96}, {16, 4, 16}, {0, 2, 32},  {3, 0, 32}};
  for (const int bits : {4, 8}) {
    for (const Shape& grouping : weights) {
      for (const Shape& batch : Shapes{{}, {1}, {2, 2}, {7}, {0}, {101}}) {
        const DType dtype = d.Flag() ? kFloat32 : d.Pick(kFloats);
        const Layout layout = d.Pick({kContiguous, kContiguous, kAnyLayout});
        const Array input = d.Input(batch + Shape{LengthOf(grouping)}, dtype, layout);
        const Args weight = SomeWeight(d, grouping, bits, layout);
        d.Call(Args{input} + weight + Args{d.Maybe(d.Input({grouping[0]}, dtype))});
      }
    }
  }
  const Args weight = SomeWeight(d, {3, 2, 4}, 8, kContiguous);
  const Array x = d.Input({2, 8}), bias = d.Input({3});
  d.Call(Args{d.Input({2, 8}, kFloat16)} + weight + Args{bias});
  d.Call(Args{d.Input({2, 8}, kInt8)} + weight);
  BadWeights(d, {x});
  d.Invalid(KR_ERROR_VALUE, Args{d.Input({2, 4})} + weight, {"(3, 8)", "(2, 4)"});
  d.Invalid(KR_ERROR_VALUE, Args{x} + weight + Args{d.Input({8})}, {"(8,)"});
  d.Invalid(KR_ERROR_VALUE, Args{x} + SomeWeight(d, {2, 4}, 8, kContiguous), {"(8,)"});
  d.Invalid(KR_ERROR_TYPE, Args{d.Input({2, 8}, kComplex64)} + weight, {kComplex64});
}

}  // namespace

Sources Quantized() {
  return {
      {"quantize", Quantize},
      {"dequantize", Dequantize},
      // A device may round the inputs to 16 bits, which is 256 times as coarse as float32.
      {"quantized_linear", QuantizedLinear, {.ulps = 256, .floor = 128}},
  };
}

}  // namespace keyrail::samples
