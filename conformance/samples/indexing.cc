// Operators that pick elements or join tensors.
#include "conformance/samples/families.h"

namespace keyrail::samples {
namespace {

Array Indices(Draw& d, int64_t extent) {
  return IndicesWithin(d, extent, extent > 0 ? d.Pick<Shape>({{}, {0}, {5}, {2, 3}}) : Shape{0});
}

// `make` turns a table of rows and indices into arguments.
void BadIndices(Draw& d, Args (*make)(const Array& table, const Array& rows)) {
  const Array table = d.Input({4, 3});
  for (const Arg& bad : Args{4, -5, Pow2(40)}) {
    d.Invalid(KR_ERROR_INDEX, make(table, Vector({0, bad, 1})), {bad, 4});
  }
  d.Invalid(KR_ERROR_INDEX, make(table, Vector({UINT64_MAX}, kUInt64)));
  d.Invalid(KR_ERROR_INDEX, make(d.Input({0, 3}), Vector({0})), {0});
  d.Invalid(KR_ERROR_TYPE, make(table, Full({1}, 1)), {kFloat64});
}

void Gather(Draw& d) {
  for (const Array& x : Join({d.Inputs(kAll + kFloat8s, kWithAxes), d.Large()})) {
    const int64_t axis = d.Axis(x.ndim);
    d.Call({x, Indices(d, x.Extent(axis)), axis});
  }
  d.Call({d.Input({50, 67}), d.Integers({5003}, -50, 49), 0});
  BadIndices(d, [](const Array& table, const Array& rows) { return Args{table, rows, 0}; });
  d.Invalid(KR_ERROR_INDEX, {d.Input({4, 0}), Vector({7}), 0}, {7, 4});
  d.Invalid(KR_ERROR_INDEX, {d.Input({0, 4}), Vector({7}), 1}, {7, 4});
  d.Invalid(KR_ERROR_AXIS, {d.Input({2, 3}), Vector({0}), 2}, {2});
}

void ScatterAdd(Draw& d) {
  for (const Array& x : d.Inputs(kFloats, kWithElements)) {
    const int64_t first = d.Int(0, x.ndim), stop = d.Int(first, x.ndim), size = d.Int(1, 7);
    const Shape picked(x.shape.begin() + first, x.shape.begin() + stop);
    d.Call({x, IndicesWithin(d, size, picked), first, size});
  }
  d.Call({d.Input({3, 503, 5}), d.Integers({503}, -50, 49), -2, 50});
  d.Call({d.Input({0, 3}), Vector({}), 0, 2});
  d.Invalid(KR_ERROR_INDEX, {d.Input({2, 3}), Vector({0, 7}), 0, 4}, {7, 4});
  d.Invalid(KR_ERROR_VALUE, {d.Input({2, 3}), Vector({0, 1}), 1, 4}, {"(2, 3)", "(2,)"});
  d.Invalid(KR_ERROR_TYPE, {d.Input({2}, kInt64), Vector({0, 1}), 0, 4}, {kInt64});
  d.Invalid(KR_ERROR_AXIS, {d.Input({2, 3}), Vector({0, 1}), 2, 4}, {2});
}

void TakeElements(Draw& d) {
  for (const Array& x : d.Inputs(kAll, kWithAxes)) {
    const int64_t axis = d.Axis(x.ndim);
    d.Call(d.Flag() ? Args{x, Indices(d, x.size)} : Args{x, Indices(d, x.Extent(axis)), axis});
  }
  BadIndices(d, [](const Array& table, const Array& rows) {
    return Args{table.View({table.shape[0]}, {table.strides[0]}, table.offset), rows};
  });
  d.Invalid(KR_ERROR_INDEX, {d.Input({4, 0}), Vector({7}), 0}, {7, 4});
}

void Embedding(Draw& d) {
  for (const Array& table : d.Inputs(kAll, {{1, 1}, {33, 5}, {4, 67}, {3, 0}})) {
    d.Call({Indices(d, table.shape[0]), table});
  }
  BadIndices(d, [](const Array& table, const Array& rows) { return Args{rows, table}; });
  d.Invalid(KR_ERROR_INDEX, {Vector({7}), d.Input({4, 0})}, {7, 4});
}

void Concatenate(Draw& d) {
  for (const Array& x : d.Inputs(kAll, kWithAxes)) {
    const int64_t axis = d.Axis(x.ndim);
    Arrays parts = {x};
    for (const int64_t extent : d.SeveralInts(d.Int(0, 3), 0, 4)) {
      parts.push_back(d.Input(WithExtent(x.shape, axis, extent), x.dtype));
    }
    d.Call({d.Shuffled(parts), d.OneOf({axis, axis, kNone})});
  }
  for (const DType one : kAll) {
    for (const DType other : kAll) d.Call({Arrays{d.Input({2}, one), d.Input({3}, other)}});
  }
  // Promotion of these, pair by pair, would depend on their order.
  const DTypes narrow = {kInt8, kUInt8, kFloat16};
  for (int i = 0; i < 27; ++i) {
    d.Call({Arrays{d.Input({2}, narrow[i / 9]), d.Input({2}, narrow[i / 3 % 3]),
                   d.Input({2}, narrow[i % 3])}});
  }
  d.Call({Arrays{d.Input({}), d.Input({2, 2})}, kNone});
  for (const Shape& other : Shapes{{2, 4}, {3}}) {
    d.Invalid(KR_ERROR_VALUE, {Arrays{d.Input({2, 3}), d.Input(other)}}, {"(2, 3)", other});
  }
  d.Invalid(KR_ERROR_VALUE, {Arrays()});
  d.Invalid(KR_ERROR_VALUE, {Arrays{d.Input({}), d.Input({})}});
  d.Invalid(KR_ERROR_AXIS, {Arrays{d.Input({2, 3})}, 2}, {2});
}

void Stack(Draw& d) {
  for (const Array& x : d.Inputs()) {
    const Arrays parts = d.Flag() ? Arrays{x, x} : Arrays{x, d.Input(x.shape, d.Pick(kAll)), x};
    d.Call({parts, d.Axis(x.ndim + 1)});
  }
  d.Invalid(KR_ERROR_VALUE, {Arrays{d.Input({2}), d.Input({3})}}, {"(2,)", "(3,)"});
  d.Invalid(KR_ERROR_VALUE, {Arrays()});
  d.Invalid(KR_ERROR_AXIS, {Arrays{d.Input({2, 3})}, 3}, {3});
}

void Triangles(Draw& d) {
  for (const Array& x : d.Inputs(kAll, kMatrices, kExtreme)) {
    d.Call({x, d.Pick({0, 0, 1, -1, 3, -40, 40})});
  }
  d.Invalid(KR_ERROR_VALUE, {d.Input({})});
}

}  // namespace

Array IndicesWithin(Draw& d, int64_t extent, const Shape& shape) {
  const DType dtype = d.Flag() ? kInt64 : d.Pick(kIntegers);
  const int64_t limit = extent < 100 ? extent : 100;
  return d.LayOut(d.Integers(shape, KindOf(dtype) == Kind::kSigned ? -limit : 0, limit - 1, dtype));
}

Sources Indexing() {
  return {
      {"gather", Gather},          {"take", TakeElements}, {"embedding", Embedding},
      {"concat", Concatenate},     {"stack", Stack},       {"tril triu", Triangles},
      {"scatter_add", ScatterAdd},
  };
}

}  // namespace keyrail::samples
