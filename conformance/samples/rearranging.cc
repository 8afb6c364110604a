// Operators that move axes about, repeat, rotate or pad elements, or resize a tensor in place.
#include "conformance/samples/families.h"

namespace keyrail::samples {
namespace {

void MoveAxis(Draw& d) {
  for (const Array& x : d.Inputs()) {
    const int64_t count = d.Int(0, x.ndim);
    d.Call({x, d.Axes(x.ndim, count), d.Axes(x.ndim, count)});
  }
  const Array x = d.Input({2, 3});
  d.Call({x, Ints{0}, Ints{-1}});
  d.Invalid(KR_ERROR_VALUE, {x, Ints{0, 1}, Ints{1}});
  d.Invalid(KR_ERROR_VALUE, {x, Ints{0, 1}, Ints{1, -1}});
  d.Invalid(KR_ERROR_AXIS, {x, Ints{0}, Ints{2}}, {2});
}

void Repeat(Draw& d) {
  for (const Array& x : d.Inputs()) {
    const bool flat = x.ndim == 0 || d.Flag();
    const int64_t axis = flat ? 0 : d.Axis(x.ndim);
    const Shape shape = d.Pick<Shape>({{}, {1}, {flat ? x.size : x.Extent(axis)}});
    d.Call({x, d.OneOf({d.Int(0, 3), d.LayOut(d.Integers(shape, 0, 3))}), flat ? kNone : axis});
  }
  const Array x = d.Input({2, 3});
  d.Call({Full(Shape(64, 1), 1), 2, 5});
  for (const Arg& bad : Args{-1, Vector({1, -1})}) d.Invalid(KR_ERROR_VALUE, {x, bad, 0}, {-1});
  d.Invalid(KR_ERROR_VALUE, {x, Vector({1, 2, 3}), 0}, {"(3,)", "(2,)"});
  d.Invalid(KR_ERROR_VALUE, {x, Pow2(62)});
  d.Invalid(KR_ERROR_TYPE, {x, 1.5}, {1.5});
  d.Invalid(KR_ERROR_AXIS, {x, 1, 2}, {2});
}

void Tile(Draw& d) {
  for (const Array& x : d.Inputs()) {
    Ints counts(d.Int(0, 4));
    for (int64_t& count : counts) count = d.Pick({0, 1, 1, 1, 1, 2, 2, 2, 2, 3, 3});
    d.Call({x, counts});
  }
  d.Call({Full(Shape(64, 1), 1), Ints{2}});
  d.Invalid(KR_ERROR_VALUE, {d.Input({2}), Ints{2, -1}}, {-1});
  d.Invalid(KR_ERROR_VALUE, {d.Input({2}), Ints(65, 1)}, {64});
}

void Roll(Draw& d) {
  for (const Array& x : d.Inputs()) {
    d.Call({x, Ints{d.Int(-70, 70)}});
    if (x.ndim == 0) continue;
    const int64_t count = d.Int(1, 3);
    d.Call({x, d.Flag() ? Ints{3} : d.SeveralInts(count, -9, 9),
            d.SeveralInts(count, -x.ndim, x.ndim - 1)});
  }
  const Array x = d.Input({7, 3});
  for (const Ints& shift : Shapes{{INT64_MAX}, {INT64_MIN}, {1, 2}}) d.Call({x, shift, Ints{0}});
  d.Invalid(KR_ERROR_VALUE, {x, Ints{1, 2, 3}, Ints{0, 1}});
  d.Invalid(KR_ERROR_AXIS, {x, Ints{1}, Ints{2}}, {2});
}

void Pad(Draw& d) {
  for (const Array& x : d.Inputs()) {
    const Ints widths = d.SeveralInts(2 * x.ndim, 0, 4);
    Args values;
    for (const int64_t value : d.SeveralInts(2 * x.ndim, 0, 9)) values.emplace_back(value);
    d.Call({x, widths, "constant",
            d.OneOf({kNone, List({1}), List(values), List({d.Input({}, x.dtype)})})});
    d.Call({x, widths, d.Pick({"edge", "reflect", "symmetric", "wrap"})});
  }
  const Array x = d.Input({3}, kInt8);
  d.Invalid(KR_ERROR_VALUE, {x, Ints{1, -1}}, {-1});
  d.Invalid(KR_ERROR_VALUE, {x, Ints{1}}, {"(3,)"});
  d.Invalid(KR_ERROR_VALUE, {x, Ints{1, 1}, "mean"}, {"mean"});
  d.Invalid(KR_ERROR_VALUE, {x, Ints{1, 1}, "constant", Ints{1, 2, 3}});
  d.Invalid(KR_ERROR_OVERFLOW, {x, Ints{1, 1}, "constant", Ints{300}}, {300});
}

// One that fits the storage, since the elements that a storage gains mean nothing.
Shape NewShape(Draw& d, const Array& x) {
  const int64_t room = x.StorageSize() - x.offset;
  return d.Pick<Shape>({x.shape, {}, {0, 2}, {room}, {2, room / 2}});
}

void Resize(Draw& d) {
  for (const Array& x : d.Inputs(kAll, Shapes(1) + kWithElements)) d.Call({x, NewShape(d, x)});
  d.Invalid(KR_ERROR_VALUE, {d.Input({2}), Shape{2, -1}}, {-1});
}

void ResizeAs(Draw& d) {
  for (const Array& x : d.Inputs(kAll, Shapes(1) + kWithElements)) {
    d.Call({x, d.Input(NewShape(d, x))});
  }
}

void Set(Draw& d) {
  for (const Array& x : d.Inputs()) d.Call({d.Input(d.Pick(kShapes), x.dtype), x});
  d.Invalid(KR_ERROR_TYPE, {d.Input({2}), d.Input({2}, kInt64)}, {kInt64});
}

}  // namespace

Sources Rearranging() {
  return {
      {"moveaxis", MoveAxis}, {"repeat", Repeat},       {"tile", Tile}, {"roll", Roll},
      {"resize_", Resize},    {"resize_as_", ResizeAs}, {"set_", Set},  {"pad", Pad},
  };
}

}  // namespace keyrail::samples
