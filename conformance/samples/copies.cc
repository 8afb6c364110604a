// Operators that copy or convert.
#include "conformance/samples/drawing/regions.h"
#include "conformance/samples/families.h"

namespace keyrail::samples {
namespace {

// No float is out of an integer's range. The samples of `cast` have those.
Array Convertible(Draw& d, const Shape& shape, DType from, DType to) {
  if (!IsInexact(from) || !IsInteger(to)) return d.Input(shape, from, kExtreme);
  const Array values = d.Values(shape, from, KindOf(to) == Kind::kUnsigned ? kPositive : kUsual);
  return d.LayOut(Map(values, [](Complex number) { return number * 10.0; }));
}

// Pairs of an array and a dtype, but none that would drop an imaginary part.
std::vector<std::pair<Array, DType>> Conversions(Draw& d) {
  std::vector<std::pair<Array, DType>> pairs;
  for (const DType from : kAll) {
    for (const DType to : IsComplex(from) ? kComplexes : kAll) {
      pairs.emplace_back(Convertible(d, d.Pick<Shape>({{67}, {5, 19}}), from, to), to);
    }
  }
  for (const Array& x : d.SmallAndLarge()) {
    const DType wide = IsInteger(x.dtype) && ItemSize(x.dtype) > 2 ? kFloat64 : kFloat32;
    pairs.emplace_back(x, x.dtype >= kFloat32 || d.Flag() ? x.dtype : wide);
  }
  for (const DType narrow : kFloat8s) {
    for (const DType other : kFloat8s + kFloats + DTypes{kBool, kInt32}) {
      pairs.emplace_back(Convertible(d, {5, 19}, narrow, other), other);
      pairs.emplace_back(Convertible(d, {67}, other, narrow), narrow);
    }
  }
  return pairs;
}

void Fills(Draw& d) {
  for (const DType dtype : kAll + kFloat8s) {
    for (const Arg& number : Args{true, 0, 100, 2.75}) {
      d.Call({d.Target(d.Pick(kShapes), dtype), number});
      d.Call({d.Target(d.Pick(kShapes), dtype), d.Input({}, dtype)});
    }
  }
  d.Call({d.Target({3}, kComplex64), Complex(1, -2)});
}

void Assignments(Draw& d) {
  for (const auto& [source, dtype] : Conversions(d))
    d.Call({d.Target(source.shape, dtype), source});
  for (const Shape& shape : kShapes) {
    for (const DType dtype : kAll) {
      d.Call({d.Target(shape, dtype), d.Input(d.Broadcastable(shape), dtype)});
    }
  }
  for (const Layout to : kWritableLayouts) {
    for (const Layout from : kLayouts) {
      const DType dtype = d.Pick(kAll);
      d.Call({d.Input({67, 41}, dtype, to), d.Input({67, 41}, dtype, from)});
    }
  }
  Fills(d);
}

void BadWrites(Draw& d) {
  d.Invalid(KR_ERROR_OVERFLOW, {d.Target({3}, kInt8), 300}, {300, kInt8});
  d.Invalid(KR_ERROR_TYPE, {d.Target({3}), Complex(0, 1)}, {kFloat32});
  d.Invalid(KR_ERROR_VALUE, {d.Target({3}).BroadcastTo({2, 3}), 0.0});
}

void CopyInto(Draw& d) {
  Assignments(d);
  for (const auto& [x, y] : d.Overlapping(kFloat32)) d.Call({x, y});
  d.Call({d.Target({3}), d.Input({1, 1, 3})});
  for (const Shapes& s : {Shapes{{3}, {4}}, Shapes{{3}, {2, 3}}, Shapes{{2, 1}, {2, 3}}}) {
    d.Invalid(KR_ERROR_VALUE, {d.Target(s[0]), d.Target(s[1])}, {s[0], s[1]});
  }
  d.Invalid(KR_ERROR_TYPE, {d.Target({3}), d.Input({3}, kComplex64)});
  BadWrites(d);
}

void Fill(Draw& d) {
  Fills(d);
  const Array x = d.Target({67});
  d.Call({x, x.At(5)});
  BadWrites(d);
}

void Copy(Draw& d) { d.CallEach(Join({d.Inputs(kAll + kFloat8s, kExtreme), d.Large()})); }

void Transfer(Draw& d) {
  for (const Array& x : d.Inputs()) d.Call({x, Host()});
}

void Cast(Draw& d) {
  for (const auto& [x, dtype] : Conversions(d)) d.Call({x, dtype});
  constexpr double kInfinity = std::numeric_limits<double>::infinity();
  const Args edges = {-1.5,   128.0,   -129.0, 256.0, 4e4,       -4e4,       0x1p31,     0x1p32,
                      0x1p63, -0x1p40, 0x1p64, -1e30, kInfinity, -kInfinity, double{NAN}};
  for (const DType to : kIntegers) d.Call({d.LayOut(Vector(edges, kFloat32)), to});
  for (const DType from : kFloats) d.Call({d.LayOut(Vector(edges, from)), d.Pick(kIntegers)});
}

void AsType(Draw& d) {
  for (const auto& [x, dtype] : Conversions(d)) d.Call({x, dtype, Named("copy", d.Flag())});
  d.Invalid(KR_ERROR_TYPE, {d.Input({3}), "float31"});
}

void To(Draw& d) {
  for (const auto& [x, dtype] : Conversions(d)) d.Call({x, d.Maybe(Host()), dtype});
}

void TypeAs(Draw& d) {
  for (const auto& [x, dtype] : Conversions(d)) d.Call({x, d.Input({2}, dtype)});
}

void Restride(Draw& d) {
  for (const Array& x : d.Inputs()) {
    d.Call({x, d.Input(x.shape, x.dtype, d.Pick({kContiguous, kTransposed})).strides});
  }
  for (const Ints& strides : Shapes{{1}, {1, 1}, {-3, 1}}) {
    d.Invalid(KR_ERROR_VALUE, {d.Input({2, 3}), strides}, {strides});
  }
}

void SliceScatter(Draw& d) {
  for (const Array& base : d.Inputs()) {
    const auto [index, selected] = DrawIndex(d, base.shape);
    const Array source = d.Input(d.Broadcastable(selected), base.dtype);
    d.Call({base, d.OneOf({source, source, 1}), index});
  }
  d.Invalid(KR_ERROR_VALUE, {d.Input({4}), d.Input({3}), List({Slice(kNone, 2)})}, {"(3,)"});
  d.Invalid(KR_ERROR_INDEX, {d.Input({4}), 0.0, Ints{7}}, {7, 4});
}

void StridedGather(Draw& d) {
  for (const Array& base : d.Inputs(kAll, Shapes(1) + kWithElements)) {
    const auto [shape, strides, offset] = DrawRegion(d, base.size);
    d.Call({base, shape, strides, offset});
  }
  d.Invalid(KR_ERROR_VALUE, {d.Input({4}), Shape{3}, Ints{2}, 0});
  d.Invalid(KR_ERROR_VALUE, {d.Input({4}), Shape{3}, Ints{-1}, 1});
}

void StridedScatter(Draw& d) {
  for (const Array& base : d.Inputs(kAll, Shapes(1) + kWithElements)) {
    const Region region = DrawRegion(d, base.size);
    const Array source = d.Input(d.Broadcastable(region.shape), base.dtype);
    const Args args = {base, source, region.shape, region.strides, region.offset};
    region.RepeatsElements() ? d.Invalid(KR_ERROR_VALUE, args) : d.Call(args);
  }
  d.Invalid(KR_ERROR_VALUE, {d.Input({4}), 0.0, Shape{3}, Ints{2}, 0});
}

}  // namespace

Sources Copies() {
  return {
      {"strided_copy", Assignments},
      {"copy_", CopyInto},
      {"fill_", Fill},
      {"copy contiguous", Copy},
      {"transfer", Transfer},
      {"cast", Cast},
      {"astype", AsType},
      {"to", To},
      {"type_as", TypeAs},
      {"restride", Restride},
      {"slice_scatter", SliceScatter},
      {"strided_gather", StridedGather},
      {"strided_scatter", StridedScatter},
  };
}

}  // namespace keyrail::samples
