// Operators that select by arrays of indices or by masks, or that check a mask.
#include "conformance/samples/families.h"

namespace keyrail::samples {
namespace {

// Index arrays for some consecutive axes.
struct Points {
  Arrays indices;
  int64_t axis;  // The first of them.
  Shape selected;
};

Points DrawPoints(Draw& d, const Array& x) {
  const int64_t first = d.Int(0, x.ndim - 1), stop = d.Int(first + 1, x.ndim);
  const Shape largest = d.Pick<Shape>({{}, {0}, {5}, {2, 3}, {3, 1, 90}});
  Arrays indices;
  Shape common;
  for (const int64_t axis : Range(first, stop)) {
    Shape shape = d.Broadcastable(largest);
    indices.push_back(IndicesWithin(d, x.shape[axis], shape));
    if (shape.size() > common.size()) std::swap(shape, common);
    for (int64_t i = 1; i <= std::ssize(shape); ++i) {
      if (shape.end()[-i] != 1) common.end()[-i] = shape.end()[-i];
    }
  }
  const auto extents = x.shape.begin();
  return {indices, first,
          Shape(extents, extents + first) + common + Shape(extents + stop, x.shape.end())};
}

void BadPoints(Draw& d, const Args& more) {
  const Array x = d.Target({4, 3}), good = Vector({0, 1, 2});
  const auto refused = [&](const Array& array, const Arrays& indices, const Args& mentions) {
    d.Invalid(KR_ERROR_INDEX, Args{array, indices} + more, mentions);
  };
  for (const Arg& bad : Args{3, -4, Pow2(40), INT64_MIN, INT64_MAX}) {
    refused(x, {good, Vector({0, 1, bad})}, {bad, 3});
  }
  refused(x, {Vector({UINT64_MAX}, kUInt64)}, {UINT64_MAX});
  refused(x, {good, good.Rows(0, 2)}, {"(3,)", "(2,)"});
  refused(x, {good, good, good}, {"(4, 3)"});
  refused(x, {}, {});
  refused(x, {Full({1}, 1)}, {kFloat64});
  refused(d.Target({0, 3}), {good}, {"(0, 3)"});
  refused(d.Target({4, 0}), {Vector({7})}, {7, 4});
  d.Invalid(KR_ERROR_AXIS, Args{x, Arrays{good}} + more + Args{2}, {2});
}

void Index(Draw& d) {
  for (const Array& x : d.Inputs(kAll, kWithElements)) {
    const Points points = DrawPoints(d, x);
    d.Call({x, points.indices, points.axis});
  }
  d.Call({d.Input({50, 67}), Arrays{IndicesWithin(d, 50, {300, 1}), IndicesWithin(d, 67, {211})}});
  d.Call({d.Input({0, 3}), Arrays{Vector({})}});
  BadPoints(d, {});
}

void IndexPut(Draw& d) {
  for (const Array& model : d.Inputs(kAll, kWithElements)) {
    const Array x = d.Target(model.shape, model.dtype);
    const auto [indices, axis, selected] = DrawPoints(d, x);
    d.Call({x, indices, d.OneOf({1, d.Input(d.Broadcastable(selected), x.dtype)}), axis});
  }
  const Array x = d.Target({67}, kInt64);
  const Arrays order = {d.Permutation(67)};
  d.Call({x, order, x});
  d.Call({x, order, x.Reversed()});
  d.Call({x, Arrays{x}, order[0]});
  d.Call({d.Target({67}), order, d.Input({1, 1, 67}, kInt64)});
  d.Invalid(KR_ERROR_VALUE, {x, order, d.Input({3}, kInt64)}, {"(3,)", "(67,)"});
  d.Invalid(KR_ERROR_OVERFLOW, {d.Target({67}, kInt8), order, 300}, {300});
  BadPoints(d, {1});
}

void TakeAlongAxis(Draw& d) {
  for (const Array& x : d.Inputs(kAll, kWithElements)) {
    const int64_t axis = d.Axis(x.ndim);
    Shape shape = x.shape;
    for (int64_t& extent : shape) extent = d.Pick<int64_t>({extent, extent, 1});
    d.Call({x, IndicesWithin(d, x.Extent(axis), WithExtent(shape, axis, d.Int(0, 5))), axis});
  }
  const Array x = d.Input({4, 3});
  d.Call({x, IndicesWithin(d, 12, {5}), kNone});
  d.Invalid(KR_ERROR_VALUE, {x, Vector({0}), 0}, {"(1,)", "(4, 3)"});
  d.Invalid(KR_ERROR_INDEX, {x, Full({1, 1}, 7, kInt64), 0}, {7, 4});
  d.Invalid(KR_ERROR_AXIS, {x, Full({1, 1}, 0, kInt64), 2}, {2});
}

// With none, few, half and all set.
Arrays Masks(Draw& d) {
  Arrays masks;
  for (const double chance : {0.0, 0.02, 0.5, 1.0}) {
    masks.push_back(d.LayOut(d.Mask({3, 70, 45}, chance)));
  }
  return masks;
}

void Nonzero(Draw& d) {
  d.CallEach(Join({d.Inputs(kAll, kExtreme), d.Large({kBool, kInt64}), Masks(d)}));
  d.Call({Vector({0, Complex(0, 1), 1, 0}, kComplex128)});
}

void MaskedSelect(Draw& d) {
  for (const Array& x : Join({d.Inputs(), d.Large({kFloat32, kInt64})})) {
    d.Call({x, d.Input(x.shape, kBool)});
  }
  for (const Array& mask : Masks(d)) d.Call({d.Input(mask.shape), mask});
  d.Invalid(KR_ERROR_INDEX, {d.Input({2, 3}), d.Input({3}, kBool)}, {"(2, 3)", "(3,)"});
  d.Invalid(KR_ERROR_TYPE, {d.Input({3}), d.Input({3})}, {kFloat32});
}

void MaskedFill(Draw& d) {
  for (const Array& x : d.Inputs()) {
    d.Call({d.Target(x.shape, x.dtype), d.Input(d.Broadcastable(x.shape), kBool),
            d.OneOf({2.5, true, d.Input(d.Broadcastable(x.shape), x.dtype)})});
  }
  const Array flags = d.Target({67}, kBool);
  d.Call({flags, flags.Reversed(), false});
  d.Invalid(KR_ERROR_VALUE, {flags, d.Input({2, 67}, kBool), 1}, {"(2, 67)"});
  d.Invalid(KR_ERROR_OVERFLOW, {d.Target({67}, kInt8), flags, 300}, {300});
}

void RepeatIndices(Draw& d) {
  for (const DType dtype : kIntegers) {
    d.Call({d.LayOut(d.Integers({d.Pick({1, 7, 67})}, 0, 3, dtype))});
  }
  d.Invalid(KR_ERROR_VALUE, {Vector({1, -2})}, {-2});
  d.Invalid(KR_ERROR_VALUE, {Full({3}, Pow2(62), kInt64)});
  d.Invalid(KR_ERROR_VALUE, {Full({1, 1}, 1, kInt64)}, {"(1, 1)"});
  d.Invalid(KR_ERROR_TYPE, {Full({1}, 1)}, {kFloat64});
}

void CheckAll(Draw& d) {
  for (const Array& x : d.Inputs(kReals)) {
    d.Call({d.LayOut(d.Mask(x.shape, 1)), "{} is wrong", d.Maybe(x)});
  }
  const Array second = Vector({true, false, true}, kBool);
  d.Invalid(KR_ERROR_VALUE, {second, "it is wrong"}, {"it is wrong"});
  d.Invalid(KR_ERROR_VALUE, {second, "not {}!", Vector({1, 2.5, 3}, kFloat16)}, {"not 2.5!"});
  d.Invalid(KR_ERROR_INDEX, {second, "index {}", Vector({1, -7, 3}), Named("error", "index")},
            {"index -7"});
  const Array last = Tabulate({5000}, kBool, [](int64_t i) { return i < 4999; });
  d.Invalid(KR_ERROR_OVERFLOW, {last, "too large", Named("error", "overflow")}, {"too large"});
  d.Invalid(KR_ERROR_VALUE, {second, "", d.Input({2})}, {"(2,)", "(3,)"});
  d.Invalid(KR_ERROR_VALUE, {second, "", Named("error", "other")}, {"other"});
  d.Invalid(KR_ERROR_TYPE, {d.Input({3}), ""}, {kFloat32});
}

}  // namespace

Sources Selection() {
  return {
      {"index", Index},
      {"index_put_", IndexPut},
      {"take_along_axis", TakeAlongAxis},
      {"nonzero", Nonzero},
      {"masked_select", MaskedSelect},
      {"masked_fill_", MaskedFill},
      {"repeat_indices", RepeatIndices},
      {"check_all", CheckAll},
  };
}

}  // namespace keyrail::samples
