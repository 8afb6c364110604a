// Matrix products, softmax, the norms and attention.
#include <optional>

#include "conformance/samples/families.h"
#include "keyrail/sdk/tensor.h"

namespace keyrail::samples {
namespace {

using ShapePairs = std::vector<std::pair<Shape, Shape>>;

// Rows, inner size and columns that reach the threaded, blocked and matrix-vector kernels.
Shapes LargeProducts() {
  return {{1, 389, 1031}, {3, 301, 517}, {517, 301, 1}, {67, 131, 101}, {130, 530, 70}};
}

Arrays FloatsWithAxes(Draw& d) { return Join({d.Inputs(kFloats, kWithAxes), d.Large({kFloat32})}); }
Arg PerhapsRow(Draw& d, int64_t extent, DType dtype) { return d.Maybe(d.Input({extent}, dtype)); }

void Matmul(Draw& d) {
  const ShapePairs plain = {{{8, 8}, {8, 8}}, {{1, 37}, {37, 67}}, {{35, 19}, {19, 1}}};
  const ShapePairs others = {{{5}, {5}},          {{5}, {5, 3}},       {{3, 5}, {5}},
                             {{5}, {2, 5, 3}},    {{2, 3, 5}, {5}},    {{7, 1}, {1, 9}},
                             {{2, 3, 4}, {4, 5}}, {{3, 4}, {2, 4, 5}}, {{2, 1, 3, 4}, {3, 4, 2}},
                             {{3, 0}, {0, 4}},    {{0, 3}, {3, 4}},    {{0, 2, 3}, {3, 4}},
                             {{0}, {0}}};
  for (const DType dtype : kAll) {
    const Spread spread = IsInteger(dtype) ? kExtreme : kUsual;
    for (const auto& [left, right] : plain + others) {
      d.Call({d.Input(left, dtype, spread), d.Input(right, dtype, spread)});
    }
    for (const DType other : kAll) d.Call({d.Input({2, 3}, dtype), d.Input({3, 2}, other)});
  }
  for (const Layout one : kLayouts) {
    for (const Layout other : kLayouts) {
      for (const auto& [left, right] : plain) {
        d.Call({d.Input(left, kFloat32, one), d.Input(right, kFloat32, other)});
      }
      for (const Shape& s : one <= kTransposed && other <= kStepped ? LargeProducts() : Shapes()) {
        const DType dtype = d.Pick({kFloat32, kFloat32, kFloat64});
        d.Call({d.Input({s[0], s[1]}, dtype, one), d.Input({s[1], s[2]}, dtype, other)});
      }
    }
  }
  const Array square = d.Input({9, 9}, kFloat32, kContiguous);
  d.Call({square, square});
  d.Call({square, square.Transposed()});
  d.Call({Matrix({{0, 1}, {kInf, 1}}, kFloat32), Matrix({{kNan, 0}, {1, 1}}, kFloat32)});
  for (const auto& [left, right] :
       ShapePairs{{{2, 3}, {4, 5}}, {{3}, {4}}, {{2, 3, 4}, {5, 4, 2}}, {{}, {3}}}) {
    d.Invalid(KR_ERROR_VALUE, {d.Input(left), d.Input(right)}, {left, right});
  }
}

void GroupedMatmul(Draw& d) {
  // The size of the axis that is divided, then the ends.
  const Shapes divisions = {{6, 2, 2, 6},        {9, 1, 8}, {2, 0, 1, 1, 2, 2},
                            {70, 1, 66, 67, 70}, {3},       {0, 0, 0}};
  for (const Shape& division : divisions) {
    const Ints ends(division.begin() + 1, division.end());
    const int64_t size = division[0], groups = std::ssize(ends);
    for (const DType dtype : kFloats) {
      const int64_t m = d.Pick({1, 4, 19}), n = dtype == kBFloat16 ? 0 : d.Pick({3, 17});
      for (const auto& [left, right] : ShapePairs{
               {{size, m}, {groups, m, n}}, {{groups, m, n}, {n, size}}, {{m, size}, {size, n}}}) {
        d.Call({d.Input(left, dtype), d.Input(right, dtype),
                d.LayOut(FromInts(ends, d.Pick({kInt32, kInt64})))});
      }
    }
  }
  // Neither another group nor what lies after the last may leak into a result.
  const Array wild = Matrix({{1, 2}, {kInf, kNan}, {kNan, kInf}}, kFloat32);
  d.Call({wild, d.Input({2, 2, 3}, kFloat64), Vector({1, 2})});
  d.Call({wild.Transposed(), d.Input({3, 2}), Vector({1, 2})});
  const Array x = d.Input({4, 3}), stack = d.Input({2, 3, 5});
  for (const Ints& ends : {Ints{3, 2}, Ints{-1, 2}, Ints{2, 5}, Ints{4}}) {
    d.Invalid(KR_ERROR_VALUE, {x, stack, FromInts(ends)}, {"ends"});
  }
  d.Invalid(KR_ERROR_VALUE, {x, x, Vector({1, 2})}, {"(4, 3)"});
  d.Invalid(KR_ERROR_VALUE, {stack, stack, Vector({1, 2})}, {"(2, 3, 5)"});
  d.Invalid(KR_ERROR_TYPE, {x, stack, d.Input({2})}, {kFloat32});
}

void Linear(Draw& d) {
  // The batch, then the numbers of inputs and outputs.
  const Shapes sizes = {{5, 3}, {1, 37, 67}, {4, 19, 33}, {2, 3, 4, 5}, {0, 3, 2}, {2, 0, 3}};
  for (const Shape& s : sizes + LargeProducts()) {
    const Shape input(s.begin(), s.end() - 1);
    for (const Layout layout : kLayouts) {
      for (const DType dtype : {kFloat32, d.Pick(kFloats)}) {
        d.Call({d.Input(input, dtype, d.Pick({kContiguous, kAnyLayout})),
                d.Input({s.back(), input.back()}, dtype, layout), PerhapsRow(d, s.back(), dtype)});
      }
    }
  }
  d.Call({d.Input({2, 3}, kFloat16), d.Input({4, 3}), d.Input({4}, kFloat64)});
  const Array x = d.Input({2, 3});
  d.Invalid(KR_ERROR_VALUE, {x, d.Input({3, 4})}, {"(2, 3)", "(3, 4)"});
  d.Invalid(KR_ERROR_VALUE, {x, d.Input({4, 3}), d.Input({5})}, {"(5,)"});
  d.Invalid(KR_ERROR_VALUE, {x, d.Input({2, 4, 3})}, {"(2, 4, 3)"});
}

void Einsum(Draw& d) {
  const std::pair<const char*, Shapes> cases[] = {
      {"ij,jk->ik", {{2, 3}, {3, 4}}},
      {"bqhd, bkhd -> bhqk", {{2, 5, 3, 7}, {2, 4, 3, 7}}},
      {"...ij,...jk", {{5, 1, 2, 3}, {4, 3, 2}}},
      {"bij,bjk,kl->lbi", {{2, 3, 4}, {2, 4, 5}, {5, 6}}},
      {"ij,ij,ij->j", {{2, 3}, {1, 3}, {2, 1}}},
      {"iij,kj->ki", {{3, 3, 2}, {4, 2}}},
      {"b,A", {{2}, {3}}},
      {"ij,k->", {{2, 3}, {4}}},
      {",i->i", {{}, {3}}},
      {"ij,jk", {{2, 0}, {0, 3}}},
      {"ij,jk", {{0, 2}, {2, 3}}},
      {"ba", {{2, 3}}},
      {"i...->...", {{2, 3, 4}}},
      {"iii", {{2, 2, 2}}}};
  for (const auto& [subscripts, shapes] : cases) {
    for (const DType dtype : {kFloat32, kFloat64, kComplex64, kInt32, kBool}) {
      Arrays operands;
      for (const Shape& shape : shapes) operands.push_back(d.Input(shape, dtype));
      d.Call({subscripts, operands});
    }
  }
  const Array x = d.Input({2, 3});
  for (const DType dtype : kAll) d.Call({"ij,kj", Arrays{d.Input({2, 3}, dtype), x}});
  d.Invalid(KR_ERROR_VALUE, {"ij,jk", Arrays{x, x}}, {"'j'", 3, 2});
  d.Invalid(KR_ERROR_VALUE, {"ii", Arrays{x}}, {"(2, 3)"});
  for (const char* bad : {"i", "ijk...", "i1", "i,j", "ij->k", "ij->ii", "...j->j", "i......"}) {
    d.Invalid(KR_ERROR_VALUE, {bad, Arrays{x}});
  }
}

// The bytes of each element, along a new last axis.
Array BytesOf(const Array& x) {
  const int64_t size = ItemSize(x.dtype);
  const Shape shape = x.shape + Shape{size};
  Ints strides;
  for (const int64_t stride : x.strides) strides.push_back(stride * size);
  strides.push_back(1);
  const KrLayout layout = {static_cast<int32_t>(shape.size()), KR_DTYPE_UINT8, shape.data(),
                           strides.data(), x.offset * size};
  return Array(NewView(x.tensor.get(), layout));
}

void MatmulOfBytes(Draw& d) {
  for (const DType dtype : kFloats + kComplexes + DTypes{kInt32}) {
    for (const Shape& s : Shapes{{1, 37, 67}, {7, 19, 33}, {2, 0, 3}}) {
      const Array left = d.Input({s[0], s[1]}, dtype);
      const Array right = d.Input({s[1], s[2]}, dtype);
      d.Call({left, BytesOf(right), PerhapsRow(d, s[2], dtype), dtype});
      d.Call({BytesOf(left), right, kNone, dtype});
      d.Call({left, right, kNone, dtype});
    }
    d.Call({BytesOf(d.Input({2, 3, 5}, dtype)), BytesOf(d.Input({5}, dtype)), kNone, dtype});
  }
  const Array x = d.Input({2, 3});
  d.Invalid(KR_ERROR_VALUE, {x, BytesOf(d.Input({3, 4})), kNone, kFloat64}, {"(3, 4, 4)"});
  d.Invalid(KR_ERROR_VALUE, {x, BytesOf(d.Input({4, 3})), kNone, kFloat32}, {"(4, 3)"});
  d.Invalid(KR_ERROR_VALUE, {x, BytesOf(d.Input({3})), d.Input({1}), kFloat32}, {"(3,)"});
}

void Softmax(Draw& d) {
  for (const Array& x : FloatsWithAxes(d)) {
    d.Call({x});
    d.Call({x, d.Axis(x.ndim)});
  }
  for (const DType dtype : kFloats) {
    const Array x = Matrix(
        {{1e4, 1e4 - 8, 0}, {-1e4, -1e4, -1e4}, {0, -kInf, 1}, {kNan, 0, 1}, {-kInf, -kInf, -kInf}},
        dtype);
    d.Call({x});
    d.Call({x.Transposed(), 0});
  }
  BadAxis(d);
  d.Invalid(KR_ERROR_TYPE, {d.Input({3}, kComplex64)}, {kComplex64});
}

void LayerNorm(Draw& d) {
  for (const Array& x : FloatsWithAxes(d)) {
    // A row of equal elements would magnify the rounding of its mean by 1 / sqrt(eps).
    if (x.strides.back() == 0) continue;
    const int64_t width = x.Extent(-1);
    d.Call({x, PerhapsRow(d, width, x.dtype), PerhapsRow(d, width, x.dtype),
            width > 5 ? d.Pick({1e-5, 0.5}) : 0.5});
  }
  // E[x²] - E[x]² would cancel.
  d.Call({Tabulate({64}, kFloat32, [](int64_t i) { return i % 4 + 10'000; })});
  d.Call({Vector({-500, 500, 300}, kFloat16)});  // The squares overflow a float16.
  d.Call({d.Input({2, 9}), d.Input({9}, kFloat64)});
  d.Invalid(KR_ERROR_VALUE, {d.Input({2, 3}), d.Input({4})}, {"(4,)"});
  d.Invalid(KR_ERROR_VALUE, {d.Input({2, 3}), kNone, d.Input({2, 3})}, {"(2, 3)"});
  d.Invalid(KR_ERROR_VALUE, {d.Input({})});
}

void GroupNorm(Draw& d) {
  for (const Array& x :
       d.Inputs(kFloats, {{2, 6}, {3, 6, 5}, {2, 12, 3, 7}, {1, 6, 67}, {0, 6, 2}, {2, 6, 0}})) {
    d.Call({x, d.Pick({1, 2, 3, 6}), PerhapsRow(d, x.shape[1], x.dtype),
            PerhapsRow(d, x.shape[1], x.dtype), 0.5});
  }
  d.Call({d.Input({3, 10, 67, 41}, kFloat32, kContiguous), 5, d.Input({10}), d.Input({10})});
  d.Call({Full({2, 4, 25}, 123456.7, kFloat32), 2});  // Any error in the mean would show.
  const Array x = d.Input({2, 6});
  d.Call({x, 1, d.Input({6}, kFloat64)});
  for (const int groups : {4, 0, -1}) d.Invalid(KR_ERROR_VALUE, {x, groups}, {"(2, 6)", groups});
  d.Invalid(KR_ERROR_VALUE, {d.Input({6}), 2}, {"(6,)"});
  d.Invalid(KR_ERROR_VALUE, {x, 2, kNone, d.Input({2})}, {"(2,)"});
}

void RmsNorm(Draw& d) {
  for (const Array& x : FloatsWithAxes(d)) d.Call({x, PerhapsRow(d, x.Extent(-1), x.dtype), 0.01});
  d.Call({Vector({1e-4, -2e-4}, kFloat32)});
  d.Call({Vector({-500, 500, 300}, kFloat16)});  // The squares overflow a float16.
  d.Invalid(KR_ERROR_VALUE, {d.Input({2, 3}), d.Input({4})}, {"(4,)"});
  d.Invalid(KR_ERROR_VALUE, {d.Input({})});
}

void BatchNorm(Draw& d) {
  for (const Array& x : FloatsWithAxes(d)) {
    if (x.ndim < 2) continue;
    const int64_t channels = x.shape[1];
    d.Call({x, d.Input({channels}), d.Target({channels}, kFloat32, kPositive),
            PerhapsRow(d, channels, x.dtype), PerhapsRow(d, channels, x.dtype), 0.5});
  }
  const Array row = d.Input({3});
  d.Invalid(KR_ERROR_VALUE, {row, row, row}, {"(3,)"});
  d.Invalid(KR_ERROR_VALUE, {d.Input({2, 3}), row, d.Input({4})}, {"(4,)"});
}

void BatchNormTraining(Draw& d) {
  for (const Array& x : FloatsWithAxes(d)) {
    if (x.ndim < 2 || (x.size > 0 && x.size == x.shape[1])) continue;  // One value has no spread.
    const auto vector = [&] { return PerhapsRow(d, x.shape[1], x.dtype); };
    d.Call({x, vector(), vector(), vector(), vector(), 0.25, 0.5});
  }
  d.Call({Full({7, 2, 3}, 1000.1, kFloat32)});
  const Array x = d.Input({2, 3});
  d.Invalid(KR_ERROR_VALUE, {d.Input({3})}, {"(3,)"});
  d.Invalid(KR_ERROR_VALUE, {x, kNone, d.Input({4})}, {"(4,)"});
  d.Invalid(KR_ERROR_TYPE, {x, d.Input({3}, kInt64)}, {kInt64});
}

// `options` follow the gradient and x. `statistics` is the shape of the mean, if it can be given.
void NormGradientOf(Draw& d, const Array& x, Args options, int64_t weights,
                    const std::optional<Shape>& statistics) {
  options = options + Args{PerhapsRow(d, weights, x.dtype), 0.5};
  if (statistics && d.Flag()) {
    options = options + Args{d.Input(*statistics), d.Target(*statistics, kFloat32, kPositive)};
  }
  d.Call(Args{d.Input(x.shape, x.dtype), x} + options);
}

template <bool kCentres>
void LastAxisNormGradient(Draw& d) {
  for (const Array& x : Join({d.Inputs(kFloats, kWithAxes), {d.Input({70, 1031})}})) {
    const Shape lines(x.shape.begin(), x.shape.end() - 1);
    NormGradientOf(d, x, {}, x.Extent(-1), kCentres ? std::optional(lines) : std::nullopt);
  }
  const Array x = d.Input({2, 3});
  // Any error in the mean would show.
  if (kCentres) d.Call({d.Input({2, 25}), Full({2, 25}, 123456.7, kFloat32), kNone, 0.01});
  d.Call({x, d.Input({2, 3}, kFloat16), d.Input({3}, kFloat64), 0.5});
  d.Invalid(KR_ERROR_VALUE, {x, d.Input({3, 3})}, {"(3, 3)"});
  d.Invalid(KR_ERROR_VALUE, {x, x, d.Input({4})}, {"(4,)"});
  d.Invalid(KR_ERROR_VALUE, {d.Input({}), d.Input({})});
  if (!kCentres) return;
  d.Invalid(KR_ERROR_VALUE, {x, x, Named("mean", d.Input({2}))}, {"scale"});
  d.Invalid(KR_ERROR_VALUE, {x, x, kNone, 0.5, d.Input({2}), d.Input({3})}, {"(3,)"});
}

template <bool kInGroups>
void ChannelNormGradient(Draw& d) {
  const Shapes shapes = {{2, 6}, {3, 6, 5}, {2, 12, 3, 7}, {1, 6, 67}, {0, 6, 4}, {2, 6, 0}};
  for (const Array& x : Join({d.Inputs(kFloats, shapes), {d.Input({3, 6, 67, 41})}})) {
    const int64_t groups = d.Pick({1, 2, 3, 6});
    NormGradientOf(d, x, kInGroups ? Args{groups} : Args(), x.shape[1],
                   kInGroups ? Shape{x.shape[0], groups} : Shape{x.shape[1]});
  }
  const Args groups = kInGroups ? Args{2} : Args();
  const Array x = d.Input({2, 6}), row = d.Input({6});
  d.Invalid(KR_ERROR_VALUE, Args{row, row} + groups, {"(6,)"});
  d.Invalid(KR_ERROR_VALUE, Args{x, x} + groups + Args{d.Input({2})}, {"(2,)"});
  if (kInGroups) d.Invalid(KR_ERROR_VALUE, {x, x, 4}, {"(2, 6)", 4});
}

// What attention_gradient takes before the query, for a result of this shape. Others take nothing.
template <bool kGradient>
Args BeforeQuery(Draw& d, const Shape& result, DType dtype) {
  if (!kGradient) return {};
  const Array gradient = d.Input(result, dtype);
  if (d.Int(0, 2) > 0) return {gradient, kNone, kNone};
  const Shape rows(result.begin(), result.end() - 1);
  return {gradient, d.Input(result, dtype), d.LayOut(Full(rows, 9.5, kFloat32))};
}

struct AttentionSizes {
  Shape batch;
  int64_t queries, keys, key_width, value_width;
};

template <bool kGradient>
void AttentionOf(Draw& d, const AttentionSizes& s, DType dtype) {
  const Args before = BeforeQuery<kGradient>(d, s.batch + Shape{s.queries, s.value_width}, dtype);
  const Args operands =
      before + Args{d.Input(s.batch + Shape{s.queries, s.key_width}, dtype),
                    d.Input(d.Broadcastable(s.batch) + Shape{s.keys, s.key_width}, dtype),
                    d.Input(d.Broadcastable(s.batch) + Shape{s.keys, s.value_width}, dtype)};
  const Shape scores = {s.queries, s.keys};
  const auto chances = Numbers(d.Values(scores, dtype));
  // The first query sees nothing.
  const auto sees = [&](int64_t i) { return i >= s.keys && chances[i].real() > -0.25; };
  const auto added = [&](int64_t i) { return sees(i) ? chances[i].real() : -kInf; };
  const DType mask_dtype = d.Pick({kBool, dtype});
  for (const Arg& last :
       Args{Named("scale", d.Maybe(0.25)), Named("is_causal", true),
            d.LayOut(Tabulate(scores, kBool, sees)), d.LayOut(Tabulate(scores, dtype, added)),
            d.Input(d.Broadcastable(s.batch + scores), mask_dtype)}) {
    d.Call(operands + Args{last});
  }
  const Arg seen = d.LayOut(Tabulate(scores, kBool, sees));
  for (const Args& options :
       {Args{seen, Named("fill", -2.0)}, Args{seen, Named("safe_softmax", false)},
        Args{Named("is_causal", true), Named("add_fill", true)},
        Args{seen, Named("fill", -2.0), Named("add_fill", true)},
        Args{Named("is_causal", true), Named("fill", 0.0),
             Named("bias", d.Input(scores, dtype))}}) {
    if (dtype == kFloat32) d.Call(operands + options);
  }
}

// Six heads of queries, in groups for the heads of keys and values. `more` follows those three.
template <bool kGradient = false>
void AttentionInGroups(Draw& d, const Args& more) {
  const Arg grouped = Named("enable_gqa", true);
  const auto operands = [&](int64_t groups, DType dtype) {
    const Args before = BeforeQuery<kGradient>(d, {2, 6, 3, 2}, dtype);
    return before +
           Args{d.Input({2, 6, 3, 4}, dtype), d.Input({2, groups, 5, 4}, dtype),
                d.Input({groups, 5, 2}, dtype)} +
           more;
  };
  for (const DType dtype : kFloats) {
    for (const Shape& mask : Shapes{{3, 5}, {6, 3, 5}, {2, 1, 1, 5}}) {
      const Args given = operands(d.Pick({1, 2, 3, 6}), dtype);
      d.Call(given + Args{d.Input(mask, d.Pick({kBool, dtype})), grouped});
    }
    d.Call(operands(2, dtype) + Args{Named("is_causal", true), grouped});
  }
  d.Invalid(KR_ERROR_VALUE, operands(4, kFloat32) + Args{grouped}, {"(4, 5, 2)"});
  const Array x = d.Input({3, 4});
  d.Invalid(KR_ERROR_VALUE,
            BeforeQuery<kGradient>(d, x.shape, kFloat32) + Args{x, x, x} + more + Args{grouped},
            {"(3, 4)"});
}

void DropoutAttention(Draw& d) {
  const Array state = Vector({7, 1});
  AttentionInGroups(d, {state, 0.25});
  for (const Shape& s : Shapes{{3, 5}, {0, 3}, {3, 0}, {33, 70}}) {
    d.Call({d.Input({s[0], 4}), d.Input({s[1], 4}), d.Input({2, s[1], 3}), state,
            d.Pick({0.0, 0.5}), Named("scale", d.Maybe(0.25))});
  }
  const Array x = d.Input({3, 4});
  d.Invalid(KR_ERROR_VALUE, {x, x, x, state, 1.5}, {1.5});
  d.Invalid(KR_ERROR_VALUE, {x, x, x, x}, {"float32[3, 4]"});
}

template <bool kGradient>
void Attention(Draw& d) {
  const AttentionSizes sizes[] = {{{}, 3, 5, 4, 6},     {{2}, 5, 3, 7, 2},     {{2, 3}, 4, 4, 8, 8},
                                  {{3}, 1, 37, 64, 64}, {{2}, 0, 3, 4, 4},     {{2}, 3, 0, 4, 4},
                                  {{0}, 2, 2, 4, 4},    {{2}, 70, 131, 16, 19}};
  for (const AttentionSizes& s : sizes) {
    for (const DType dtype : DTypes{kFloat32} + kFloats) AttentionOf<kGradient>(d, s, dtype);
  }
  AttentionInGroups<kGradient>(d, {});
  const Array x = d.Input({2, 3, 4}), row = d.Input({4});
  const Args before = BeforeQuery<kGradient>(d, x.shape, kFloat32);
  d.Invalid(KR_ERROR_VALUE, before + Args{x, d.Input({2, 3, 5}), x}, {"(2, 3, 5)"});
  d.Invalid(KR_ERROR_VALUE, before + Args{x, x, d.Input({2, 6, 4})}, {"(2, 6, 4)"});
  d.Invalid(KR_ERROR_VALUE, before + Args{x, x, x, d.Input({3, 7}, kBool)}, {"(3, 7)"});
  d.Invalid(KR_ERROR_VALUE, before + Args{row, row, row}, {"(4,)"});
  if (!kGradient) return;
  d.Invalid(KR_ERROR_VALUE, {row, kNone, kNone, x, x, x}, {"(4,)"});
  d.Invalid(KR_ERROR_VALUE, {x, x, kNone, x, x, x}, {"log_totals"});
  d.Invalid(KR_ERROR_VALUE, {x, x, x, x, x, x}, {"(2, 3)"});
}

void ScaledMatmul(Draw& d) {
  const ShapePairs shapes = {{{8, 16}, {16, 8}},  {{1, 37}, {37, 67}}, {{35, 19}, {19, 1}},
                             {{2, 3, 4}, {4, 5}}, {{3, 0}, {0, 4}},    {{0, 3}, {3, 4}}};
  const DTypes narrow = kFloat8s + DTypes{kInt8, kFloat16, kFloat32};
  for (const DType dtype : narrow) {
    for (const auto& [left, right] : shapes) {
      const Shape rows = WithExtent(left, std::ssize(left) - 1, 1);
      const Shape columns = {right[1]};
      d.Call({d.Input(left, dtype), d.Input(right, dtype), d.Input({}), d.Input({})});
      d.Call({d.Input(left, d.Pick(narrow)), d.Input(right, dtype), d.Input(rows),
              d.Input(d.Pick({columns, Shape{1, right[1]}})), d.Maybe(d.Input(columns)),
              d.Pick({kFloat16, kBFloat16, kFloat32})});
    }
  }
  const Array x = d.Input({2, 3}, kFloat16), y = d.Input({3, 4}, kFloat16), one = d.Input({});
  d.Call({x, y, one, one, kNone, kFloat8E5M2});
  d.Invalid(KR_ERROR_VALUE, {x, x, one, one}, {"(2, 3)"});
  d.Invalid(KR_ERROR_VALUE, {x, y, d.Input({2}), one}, {"scale1", "(2,)", "(2, 1)"});
  d.Invalid(KR_ERROR_VALUE, {x, y, one, d.Input({3, 1})}, {"scale2", "(3, 1)", "(1, 4)"});
  d.Invalid(KR_ERROR_VALUE, {x, y, one, one, d.Input({3})}, {"bias", "(3,)"});
  d.Invalid(KR_ERROR_TYPE, {x, y, d.Input({}, kFloat64), one}, {"scale1", kFloat64});
  d.Invalid(KR_ERROR_TYPE, {x, y, one, one, kNone, kInt32}, {kInt32});
}

}  // namespace

Sources Layers() {
  return {
      {"matmul", Matmul, {.ulps = 16, .floor = 64}},
      {"grouped_matmul", GroupedMatmul, {.ulps = 16, .floor = 64}},
      {"scaled_matmul", ScaledMatmul, {.ulps = 16, .floor = 64}},
      {"linear", Linear, {.ulps = 16, .floor = 64}},
      {"cpu::matmul_of_bytes", MatmulOfBytes, {.ulps = 16, .floor = 64}},
      {"einsum", Einsum, {.ulps = 16, .floor = 64}},
      {"softmax", Softmax, {.ulps = 32}},
      {"log_softmax", Softmax, {.ulps = 16, .floor = 1}},
      {"layer_norm", LayerNorm, {.ulps = 64, .floor = 4}},
      {"group_norm", GroupNorm, {.ulps = 64, .floor = 4}},
      {"rms_norm", RmsNorm, {.ulps = 16}},
      {"batch_norm", BatchNorm, {.ulps = 8, .floor = 8}},
      {"batch_norm_training", BatchNormTraining, {.ulps = 64, .floor = 8}},
      {"dropout_attention", DropoutAttention, {.ulps = 32, .floor = 2}},
      {"scaled_dot_product_attention attention_with_log_totals",
       Attention<false>,
       {.ulps = 32, .floor = 2}},
      {"attention_gradient", Attention<true>, {.ulps = 64, .floor = 64}},
      {"layer_norm_gradient", LastAxisNormGradient<true>, {.ulps = 64, .floor = 64}},
      {"rms_norm_gradient", LastAxisNormGradient<false>, {.ulps = 64, .floor = 64}},
      {"group_norm_gradient", ChannelNormGradient<true>, {.ulps = 64, .floor = 64}},
      {"batch_norm_gradient", ChannelNormGradient<false>, {.ulps = 64, .floor = 64}},
  };
}

}  // namespace keyrail::samples
