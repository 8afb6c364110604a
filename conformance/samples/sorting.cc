// Sorting, searching in what is sorted, and sets.
#include "conformance/samples/families.h"

namespace keyrail::samples {
namespace {

void Sort(Draw& d) {
  for (const Array& x : Join({d.Inputs(kReals), d.Inputs(kReals, kExtreme), d.Large(),
                              d.Inputs(kReals, {{40'000}}, kExtreme)})) {
    d.Call({x, d.Axis(x.ndim > 0 ? x.ndim : 1), Named("descending", d.Flag()),
            Named("stable", d.Flag())});
  }
  // Keys that differ only in their last bits, among others that are far apart.
  const Ints steps = d.SeveralInts(3000, 0, 499);
  d.Call({Tabulate({6001}, kFloat64, [&](int64_t i) {
    return i == 0 ? kInf : (1 + steps[i % 3000] * 0x1p-52) * (i <= 3000 ? 1 : -1);
  })});
  BadAxis(d);
  d.Invalid(KR_ERROR_TYPE, {d.Input({3}, kComplex64)}, {kComplex64});
}

void TopK(Draw& d) {
  for (const Array& x : Join({d.Inputs(kReals), d.Inputs(kReals, kExtreme), d.Large(),
                              d.Inputs(kReals, {{5000}, {300, 3}}, kExtreme)})) {
    if (x.ndim == 0) continue;
    const int64_t axis = d.Axis(x.ndim);
    const int64_t size = x.shape[axis < 0 ? axis + x.ndim : axis];
    const int64_t k = d.Pick<int64_t>({0, 1, 2, 40, size});
    d.Call({x, k < size ? k : size, axis, Named("largest", d.Flag())});
  }
  d.Invalid(KR_ERROR_VALUE, {d.Input({3}), 4}, {4, "(3,)"});
  d.Invalid(KR_ERROR_VALUE, {d.Input({3}), -1}, {-1});
  d.Invalid(KR_ERROR_AXIS, {d.Input({3}), 1, 1});
  d.Invalid(KR_ERROR_TYPE, {d.Input({3}, kComplex64), 1}, {kComplex64});
}

void SearchSorted(Draw& d) {
  const DTypes sorters(kIntegers.begin(), kIntegers.end() - 1);  // NumPy takes no uint64.
  for (const Array& sought : Join({d.Inputs(kReals, kExtreme), d.Large()})) {
    const DType dtype = d.Pick({sought.dtype, sought.dtype, d.Pick(kReals)});
    const Array x = d.Input({d.Pick({0, 1, 2, 7, 64, 100})}, dtype, kExtreme);
    const Ints order = SortingOrder(x);
    const char* side = d.Flag() ? "left" : "right";
    d.Call({d.LayOut(Take(x, order)), sought, side});
    d.Call({x, sought, side, d.LayOut(FromInts(order, d.Pick(sorters)))});
  }
  for (const Arg& number : Args{2, 2.5, 300, -1, true}) {
    d.Call({Vector({0, 2, 2, 255}, kUInt8), number});
  }
  const Array x = Vector({0, 1, 2}, kFloat64);
  d.Invalid(KR_ERROR_VALUE, {d.Input({2, 3}), 1}, {"(2, 3)"});
  d.Invalid(KR_ERROR_VALUE, {x, 1, "middle"}, {"middle"});
  d.Invalid(KR_ERROR_VALUE, {x, 1, Named("sorter", Vector({0, 1}))}, {"(2,)", "(3,)"});
  d.Invalid(KR_ERROR_TYPE, {x, 1, Named("sorter", x)}, {kFloat64});
  d.Invalid(KR_ERROR_INDEX, {x, x, Named("sorter", Vector({0, 1, 7}))}, {7});
  d.Invalid(KR_ERROR_TYPE, {x, Complex(0, 1)}, {kComplex128});
}

void IsIn(Draw& d) {
  for (const Array& x : Join({d.Inputs(kAll, kExtreme), d.Large({kInt64})})) {
    const DType dtype = d.Pick({x.dtype, kFloat64});
    d.Call({x, d.Input(d.Pick(kShapes), dtype, kExtreme), Named("invert", d.Flag())});
    d.Call({x, d.LayOut(Take(x, Range(0, x.size < 40 ? x.size : 40, 3)))});
  }
  const auto both_ways = [&](const Arg& a, const Arg& b) {
    d.Call({a, b});
    d.Call({b, a});
  };
  const Array x = Vector({0, 44, 255}, kUInt8);
  for (const Arg& number : Args{44, 300, -1, 44.0, 0.5}) both_ways(x, number);
  const uint64_t beyond = uint64_t{1} << 63;
  const Array with_sign = Vector({-1, INT64_MIN, 5, Pow2(62), INT64_MAX});
  const Array without_sign = Vector({UINT64_MAX, beyond, 5, Pow2(62) + 1}, kUInt64);
  both_ways(with_sign, without_sign);
  both_ways(with_sign, beyond);
  both_ways(without_sign, -1);
  d.Invalid(KR_ERROR_TYPE, {x, "44"});
}

void Unique(Draw& d) {
  d.CallEach(Join({d.Inputs(kAll, kExtreme), d.Large()}));
  const auto part = [&] { return d.Pick({0.0, -0.0, 1.0, kInf, kNan}); };
  d.Call({Tabulate({60}, kComplex128, [&](int64_t) { return Complex{part(), part()}; })});
  d.Invalid(KR_ERROR_TYPE, {"text"});
}

}  // namespace

Sources Sorting() {
  return {
      {"sort argsort", Sort},
      {"topk", TopK},
      {"searchsorted", SearchSorted},
      {"isin", IsIn},
      {"unique_all unique_counts unique_inverse unique_values", Unique},
  };
}

}  // namespace keyrail::samples
