// Convolution, pooling, and the layers that take labels.
#include <algorithm>
#include <string_view>

#include "conformance/samples/families.h"

namespace keyrail::samples {
namespace {

// One number for both axes, or one for each.
Ints Setting(Draw& d, int64_t low, int64_t high) { return d.SeveralInts(d.Int(1, 2), low, high); }
Ints Pair(const Ints& setting) { return {setting.front(), setting.back()}; }

Array Images(Draw& d, int64_t channels, DType dtype, Spread spread) {
  const Shape batch = d.Pick<Shape>({{}, {1}, {2}, {3}, {0}});
  const Shape image = {channels, d.Pick({1, 2, 5, 8, 13, 70}), d.Pick({1, 3, 7, 16, 67})};
  return d.Input(batch + image, dtype, spread);
}

void Conv2d(Draw& d) {
  for (int i = 0; i < 300; ++i) {
    const DType dtype = d.Pick(kFloats);
    const int64_t groups = d.Pick({1, 1, 2, 3}), inputs = d.Pick({0, 1, 1, 2, 5});
    const int64_t outputs = groups * d.Pick({0, 1, 1, 3, 7, 7});
    d.Call({Images(d, groups * inputs, dtype, kUsual),
            d.Input(Shape{outputs, inputs} + Pair(Setting(d, 1, 4)), dtype),
            d.Maybe(d.Input({outputs}, dtype)), Setting(d, 1, 3),
            d.Flag() ? Setting(d, 0, 3) : d.SeveralInts(4, 0, 4), Setting(d, 1, 2), groups});
  }
  d.Call({d.Input({1, 16, 7, 7}), d.Input({200, 16, 3, 3}), d.Input({200}), Ints{1}, Ints{1}});
  d.Call({d.Input({2, 4, 6, 6}, kFloat16), d.Input({3, 4, 1, 1}, kFloat64)});
  const Array x = d.Input({2, 4, 6, 6}), weight = d.Input({6, 4, 3, 3});
  d.Invalid(KR_ERROR_VALUE, {x, weight, Named("groups", 2)}, {x.shape, weight.shape});
  d.Invalid(KR_ERROR_VALUE, {x, weight, Named("groups", 0)});
  d.Invalid(KR_ERROR_VALUE, {x.At(0).At(0), weight}, {"(6, 6)"});
  d.Invalid(KR_ERROR_VALUE, {x, weight.At(0)}, {"(4, 3, 3)"});
  d.Invalid(KR_ERROR_VALUE, {x, weight, d.Input({4})}, {"(4,)"});
  for (const char* name : {"stride", "padding", "dilation"}) {
    d.Invalid(KR_ERROR_VALUE, {x, weight, Named(name, Ints{-1})}, {name, "[-1]"});
    d.Invalid(KR_ERROR_VALUE, {x, weight, Named(name, Ints{1, 1, 1})}, {name, "[1, 1, 1]"});
    d.Invalid(KR_ERROR_VALUE, {x, weight, Named(name, Ints())}, {name, "[]"});
    d.Invalid(KR_ERROR_VALUE, {x, weight, Named(name, Ints{Pow2(62)})}, {name, Pow2(62)});
  }
  d.Invalid(KR_ERROR_TYPE, {d.Input(x.shape, kComplex64), weight}, {kComplex64});
}

// A batch, channels, and `rank` more axes. A batch may be missing or empty.
Array Batched(Draw& d, int rank, int64_t channels, DType dtype, Spread spread = kUsual) {
  Shape shape = d.Pick<Shape>({{}, {1}, {2}, {2}, {0}}) + Shape{channels};
  for (int i = 0; i < rank; ++i) shape.push_back(d.Pick({1, 2, 3, 5, rank == 1 ? 67 : 8}));
  return d.Input(shape, dtype, spread);
}

Ints Settings(Draw& d, int rank, int64_t low, int64_t high) {
  return d.SeveralInts(d.Flag() ? rank : 1, low, high);
}

Ints Paddings(Draw& d, int rank) { return d.SeveralInts(d.Pick({1, rank, 2 * rank}), 0, 2); }

template <int kRank>
void Convolution(Draw& d) {
  for (int i = 0; i < 80; ++i) {
    const DType dtype = d.Pick(kFloats);
    const int64_t groups = d.Pick({1, 1, 2, 3}), inputs = d.Pick({0, 1, 1, 2, 3});
    const int64_t outputs = groups * d.Pick({0, 1, 1, 2, 3});
    d.Call({Batched(d, kRank, groups * inputs, dtype),
            d.Input(Shape{outputs, inputs} + d.SeveralInts(kRank, 1, 3), dtype),
            d.Maybe(d.Input({outputs}, dtype)), Settings(d, kRank, 1, 3), Paddings(d, kRank),
            Settings(d, kRank, 1, 2), groups});
  }
  const Array x = d.Input(Shape(kRank + 2, 4)), weight = d.Input(Shape{2, 4} + Shape(kRank, 3));
  d.Invalid(KR_ERROR_VALUE, {x, weight, Named("groups", 2)}, {x.shape, weight.shape});
  d.Invalid(KR_ERROR_VALUE, {x, weight.At(0)}, {weight.At(0).shape});
  d.Invalid(KR_ERROR_VALUE, {x, weight, Named("stride", Ints{1, 1})}, {"stride", "[1, 1]"});
  d.Invalid(KR_ERROR_VALUE, {x, weight, Named("dilation", Ints{2})}, {x.shape});
}

void ConvTranspose(Draw& d) {
  for (int i = 0; i < 200; ++i) {
    const DType dtype = d.Pick(kFloats);
    const int rank = d.Pick({1, 2, 2, 3});
    const int64_t groups = d.Pick({1, 1, 2, 3}), outputs = d.Pick({0, 1, 1, 2, 3});
    const int64_t inputs = groups * d.Pick({0, 1, 1, 2, 3});
    const Ints stride = Settings(d, rank, 1, rank == 1 ? 4 : 3);
    const Ints dilation = Settings(d, rank, 1, 2);
    d.Call(
        {Batched(d, rank, inputs, dtype),
         d.Input(Shape{inputs, outputs} + d.SeveralInts(rank, 1, rank == 3 ? 3 : 5), dtype),
         d.Maybe(d.Input({groups * outputs}, dtype)), stride, Paddings(d, rank),
         Settings(d, rank, 0, std::max(std::ranges::min(stride), std::ranges::min(dilation)) - 1),
         groups, dilation});
  }
  for (const int64_t stride : {1, 2}) {  // Enough outputs to fill vectors.
    d.Call({d.Input({2, 6, 4, 5}), d.Input({6, 19, 3, 3}), d.Input({38}), Ints{stride}, Ints{1},
            Ints{stride - 1}, 2, Ints{1}});
  }
  const Array x = d.Input({2, 4, 5}), weight = d.Input({4, 3, 2});
  d.Invalid(KR_ERROR_VALUE, {x, weight, Named("groups", 3)}, {x.shape, weight.shape});
  d.Invalid(KR_ERROR_VALUE, {x, weight.At(0)}, {"(3, 2)"});
  d.Invalid(KR_ERROR_VALUE, {x, weight, d.Input({4})}, {"(4,)"});
  d.Invalid(KR_ERROR_VALUE, {x, weight, Named("padding", Ints{3})}, {x.shape, "[3]"});
  d.Invalid(KR_ERROR_VALUE, {x, weight, Named("output_padding", Ints{1})}, {"output_padding"});
}

void WeightGradient(Draw& d) {
  for (int i = 0; i < 100; ++i) {
    const DType dtype = d.Pick(kFloats);
    const int rank = d.Pick({1, 2, 2, 3});
    const int64_t groups = d.Pick({1, 1, 2}), inputs = d.Pick({1, 2, 3});
    const Ints stride = d.SeveralInts(rank, 1, 3), padding = d.SeveralInts(rank, 1, 2);
    const Ints dilation = d.SeveralInts(rank, 1, 2);
    const Array x = Batched(d, rank, groups * inputs, dtype);
    Shape weight = {groups * d.Int(1, 3), inputs};
    Shape gradient = WithExtent(x.shape, x.ndim - rank - 1, weight[0]);
    for (int axis = 0; axis < rank; ++axis) {
      weight.push_back(d.Int(1, dilation[axis] == 1 ? 3 : 2));
      int64_t& size = gradient[x.ndim - rank + axis];
      size += 2 * padding[axis] - (weight.back() - 1) * dilation[axis] - 1;
      size = std::max<int64_t>(size / stride[axis] + d.Pick({1, 1, 0}), 1);
    }
    d.Call({x, d.Input(gradient, dtype), weight, stride, padding, dilation, groups});
  }
  for (const Shape& weight : Shapes{{19, 26, 3, 3}, {10, 13, 3, 3}, {26, 1, 3, 3}}) {
    d.Call({d.Input({2, 26, 7, 6}), d.Input({2, weight[0], 4, 3}), weight, Ints{2}, Ints{1},
            Ints{1}, 26 / weight[1]});
  }
  const Array x = d.Input({2, 4, 5}), gradient = d.Input({2, 3, 4});
  d.Invalid(KR_ERROR_VALUE, {x, gradient, Ints{3, 4, 3}}, {gradient.shape});
  d.Invalid(KR_ERROR_VALUE, {x, gradient, Ints{2, 4, 2}}, {gradient.shape});
  d.Invalid(KR_ERROR_VALUE, {x, gradient, Ints{3, -4, 2}}, {"(3, -4, 2)"});
  d.Invalid(KR_ERROR_VALUE, {x, gradient, Ints{3, 4}}, {"(3, 4)"});
}

// The arguments start with an input and the new sizes of its last axes.
void Resampled(Draw& d, Spread spread, Args (*options)(Draw&, int rank)) {
  for (int i = 0; i < 120; ++i) {
    const int rank = d.Pick({1, 2, 2, 3});
    const int64_t channels = d.Pick({1, 2, 3});
    const Args args = {Batched(d, rank, channels, d.Pick(kFloats), spread),
                       d.SeveralInts(rank, 1, d.Pick({2, 9}))};
    d.Call(args + options(d, rank));
  }
  const Array x = d.Input({2, 6, 6});
  d.Invalid(KR_ERROR_VALUE, {x, Ints{2, 2, 2}}, {x.shape});
  d.Invalid(KR_ERROR_VALUE, {x, Ints{-1}}, {"(-1,)"});
  d.Invalid(KR_ERROR_VALUE, {x, Ints()}, {"()"});
  d.Invalid(KR_ERROR_VALUE, {d.Input({2, 0}), Ints{0}}, {"(2, 0)"});
}

template <Spread kSpread>
void AdaptivePool(Draw& d) {
  Resampled(d, kSpread, [](Draw&, int) { return Args(); });
  d.Call({d.Input({2, 3, 8, 6}), Ints{4, 3}});
  d.Call({d.Input({2, 3, 4}), Ints{0, 3}});
}

void Interpolation(Draw& d) {
  Resampled(d, kUsual, [](Draw& draw, int rank) -> Args {
    const Arg factors = draw.Maybe(List(Args(rank, draw.Pick({0.6, 1.5, 2.0}))));
    if (draw.Flag()) return {draw.Pick({"linear", "cubic"}), draw.Flag(), factors};
    if (draw.Flag()) return {draw.Pick({"linear", "cubic", "lanczos"}), draw.Flag(), kNone, true};
    return {draw.Pick({"nearest", "nearest-exact", "area"}), false, factors};
  });
  const Array x = d.Input({2, 6});
  d.Invalid(KR_ERROR_VALUE, {x, Ints{3}, "bilinear"}, {"bilinear"});
  d.Invalid(KR_ERROR_VALUE, {x, Ints{3}, "nearest", true}, {"align_corners"});
  d.Call({d.Input({2, 31, 8}), Ints{9, 12}, "cubic", false, List(Args{0.3, 1.5}), true});
  d.Invalid(KR_ERROR_VALUE, {x, Ints{3}, "lanczos"}, {"antialias"});
  d.Invalid(KR_ERROR_VALUE, {x, Ints{3}, "area", Named("antialias", true)}, {"antialias"});
  for (const Args& factors : {Args{0.0}, Args{kNan}, Args{2.0, 2.0}}) {
    d.Invalid(KR_ERROR_VALUE, {x, Ints{3}, "linear", false, List(factors)}, {"scale_factor"});
  }
}

void Pools(Draw& d, Spread spread, Args (*options)(Draw&)) {
  for (int i = 0; i < 250; ++i) {
    const int64_t channels = d.Pick({1, 2, 9, 0});
    const Ints kernel = Setting(d, 1, 4);
    const Args args = {Images(d, channels, d.Pick(kFloats), spread), kernel,
                       d.Maybe(Setting(d, 1, 3)),
                       Ints{d.Int(0, kernel.front() / 2), d.Int(0, kernel.back() / 2)}};
    d.Call(args + options(d));
  }
  d.Call({d.Input({2, 70, 7, 7}), Ints{7}});
  d.Call({d.Input({3, 130, 131}), Ints{3}, Ints{1}, Ints{1}});
  const Array x = d.Input({2, 6, 6});
  d.Invalid(KR_ERROR_VALUE, {x, Ints{7}}, {x.shape});
  d.Invalid(KR_ERROR_VALUE, {x.At(0), Ints{2}}, {"(6, 6)"});
  d.Invalid(KR_ERROR_VALUE, {x, Ints{0}}, {"kernel_size"});
  d.Invalid(KR_ERROR_VALUE, {x, Ints{2}, Ints{0}}, {"stride"});
  d.Invalid(KR_ERROR_VALUE, {x, Ints{3}, Ints{1}, Ints{2}}, {"padding"});
}

void MaxPool(Draw& d) {
  Pools(d, kExtreme, [](Draw& draw) { return Args{Setting(draw, 1, 2), draw.Flag()}; });
}

void AveragePool(Draw& d) {
  Pools(d, kUsual,
        [](Draw& draw) { return Args{draw.Flag(), draw.Flag(), draw.OneOf({kNone, kNone, 3})}; });
  d.Invalid(KR_ERROR_VALUE, {d.Input({2, 6, 6}), Ints{2}, Named("divisor_override", 0)});
}

void MaxPoolGradient(Draw& d) {
  for (int i = 0; i < 60; ++i) {
    const int rank = d.Pick({1, 2, 2, 3});
    const Array gradient = Batched(d, rank, 3, d.Pick(kFloats));
    d.Call({gradient, d.LayOut(d.Integers(gradient.shape, -1, 20)), d.SeveralInts(rank, 2, 5)});
  }
  const Array x = d.Input({2, 3}), indices = d.Integers({2, 3}, 0, 3);
  d.Call({x, indices, Ints{0}});
  d.Call({d.Input({2, 0}), Full({2, 0}, 0, kInt64), Ints{3}});
  for (const Ints& sizes : {Ints(), Ints{-1}, Ints{2, 2, 2}}) {
    d.Invalid(KR_ERROR_VALUE, {x, indices, sizes}, {sizes});
  }
  d.Invalid(KR_ERROR_VALUE, {x, indices.At(0), Ints{4}}, {"(3,)"});
  d.Invalid(KR_ERROR_TYPE, {x, x, Ints{4}}, {kFloat32});
}

void AveragePoolGradient(Draw& d) {
  for (int i = 0; i < 100; ++i) {
    const int64_t most = d.Pick({1, 4, 4, 4});
    const Ints kernel = d.SeveralInts(2, 1, most), stride = d.SeveralInts(2, 1, most);
    const Ints sizes = {d.Pick({4, 5, 8}), d.Pick({4, 7, 37})};
    const Ints padding = {d.Int(0, kernel[0] / 2), d.Int(0, kernel[1] / 2)};
    const bool ceil_mode = d.Flag();
    Shape shape = d.Pick<Shape>({{3}, {2, 3}, {2, 1}, {0, 2}});
    for (const int axis : {0, 1}) {
      const int64_t room = sizes[axis] + 2 * padding[axis] - kernel[axis];
      const int64_t last = std::min(room + stride[axis], sizes[axis] + padding[axis]) - 1;
      shape.push_back((ceil_mode ? last : room) / stride[axis] + 1);
    }
    d.Call({d.Input(shape, d.Pick(kFloats)), sizes, kernel, stride, padding, ceil_mode, d.Flag(),
            d.OneOf({kNone, kNone, 3})});
  }
  const Array x = d.Input({2, 3, 3});
  d.Call({x, Ints{6, 7}, Ints{2}});
  d.Invalid(KR_ERROR_VALUE, {x, Ints{6, 8}, Ints{2}}, {"(6, 8)", x.shape});
  d.Invalid(KR_ERROR_VALUE, {x, Ints{6}, Ints{2}}, {"(6,)"});
  d.Invalid(KR_ERROR_VALUE, {x.At(0), Ints{6, 6}, Ints{2}}, {"(3, 3)"});
  d.Invalid(KR_ERROR_VALUE, {x, Ints{6, 6}, Ints{2}, Named("divisor_override", 0)});
}

Array Offsets(Draw& d, int64_t size) {
  const Array starts = d.Integers({5}, 0, size);
  Assign(starts.At(0), Full({}, 0, kInt64));
  return d.LayOut(Take(starts, SortingOrder(starts)));
}

void EmbeddingBag(Draw& d) {
  for (const Shape& shape : Shapes{{0}, {1}, {9}, {700}, {3, 4}, {2, 0}, {0, 2}, {300, 5}}) {
    for (const char* mode : {"sum", "mean", "max"}) {
      for (const DType dtype : kFloats) {
        d.Call({d.LayOut(d.Integers(shape, 0, 6, d.Pick(kIntegers))),
                d.Input({7, d.Pick({1, 5, 67})}, dtype),
                shape.size() == 1 ? Offsets(d, shape[0]) : kNone, mode,
                mode == std::string_view("sum") ? d.Maybe(d.Input(shape, dtype)) : kNone, d.Flag(),
                d.OneOf({kNone, 2, -1})});
      }
    }
  }
  const Array flat = Vector({0, 1, 2}), bags = Matrix({{0, 1, 2}}), table = d.Input({3, 2});
  for (const int bad : {3, -1}) {
    d.Invalid(KR_ERROR_INDEX, {Matrix({{0, bad}}), table}, {bad});
    d.Invalid(KR_ERROR_INDEX, {Matrix({{0, bad}}), d.Input({3, 0})}, {bad});
  }
  d.Invalid(KR_ERROR_INDEX, {flat, table, Vector({0, 4})}, {4});
  d.Invalid(KR_ERROR_INDEX, {bags, table, Named("padding_idx", 3)}, {3});
  for (const Array& offsets : {Vector({1, 2}), Vector({0, 2, 1}), Full({1, 1}, 0, kInt64)}) {
    d.Invalid(KR_ERROR_VALUE, {flat, table, offsets}, {"offsets"});
  }
  d.Invalid(KR_ERROR_VALUE, {flat, table}, {"(3,)"});
  d.Invalid(KR_ERROR_VALUE, {bags, table, Named("mode", "min")}, {"min"});
  d.Invalid(KR_ERROR_VALUE, {bags, table, Named("per_sample_weights", d.Input({1, 3}))});
  d.Invalid(KR_ERROR_TYPE, {table, table}, {kFloat32});
}

void CrossEntropy(Draw& d) {
  const Shapes shapes = {{5}, {1, 1}, {4, 67}, {0, 3}, {2, 3, 5}, {2, 7, 3, 4}, {3000, 33}};
  for (const Shape& shape : shapes) {
    const int axis = shape.size() > 1 ? 1 : 0;
    Shape cases = shape;
    cases.erase(cases.begin() + axis);
    for (const char* reduction : {"none", "mean", "sum"}) {
      for (const DType dtype : kFloats) {
        const Array x = d.Input(shape, dtype);
        const Arg weight = d.Maybe(d.Target({shape[axis]}, dtype, kPositive));
        const Array labels = d.Integers(cases, 0, shape[axis] - 1, d.Pick(kIntegers));
        for (const Array& target : {labels, d.Fractions(shape, dtype)}) {
          d.Call({x, d.LayOut(target), weight, d.Pick({-100, 1}), reduction, d.Pick({0.0, 0.2})});
        }
      }
    }
  }
  const Array x = d.Input({2, 3}), labels = Vector({-100, 2});
  d.Call({x, labels});
  for (const int bad : {3, -1}) d.Invalid(KR_ERROR_INDEX, {x, Vector({0, bad})}, {bad});
  d.Invalid(KR_ERROR_VALUE, {x, Vector({0, 1, 2})}, {"(3,)"});
  d.Invalid(KR_ERROR_VALUE, {x, labels, d.Input({4})}, {"(4,)"});
  d.Invalid(KR_ERROR_VALUE, {x, labels, Named("reduction", "max")}, {"max"});
  d.Invalid(KR_ERROR_VALUE, {x, labels, Named("label_smoothing", 1.5)}, {1.5});
  d.Invalid(KR_ERROR_VALUE, {d.Input({}), Full({}, 0, kInt64)});
}

void Ctc(Draw& d) {
  for (int i = 0; i < 60; ++i) {
    const int64_t steps = d.Pick({0, 1, 4, 6, 6}), batch = d.Pick({0, 1, 3, 3});
    const int64_t classes = d.Pick({2, 3}), longest = d.Pick({0, 1, 3}), blank = d.Int(0, 1);
    const DType dtype = d.Pick(kFloats), whole = d.Pick(kIntegers);
    const Shape targets = d.Flag() ? Shape{batch, longest} : Shape{batch * longest};
    const int64_t last = classes - 1;
    d.Call({d.Input({steps, batch, classes}, dtype),
            d.LayOut(d.Integers(targets, 1 - blank, last - blank, whole)),
            d.LayOut(d.Integers({batch}, steps / 2, steps, whole)),
            d.LayOut(d.Integers({batch}, 0, longest, whole)), blank * last});
  }
  const Array x = d.Input({4, 2, 3}), targets = Matrix({{1, 2}, {2, 2}}), twos = Vector({2, 2});
  for (const int bad : {5, -1}) {
    d.Invalid(KR_ERROR_INDEX, {x, Matrix({{1, 2}, {2, bad}}), twos, twos}, {bad});
    d.Invalid(KR_ERROR_INDEX, {x, targets, Vector({2, bad}), twos}, {bad});
    d.Invalid(KR_ERROR_INDEX, {x, targets, twos, Vector({2, bad})}, {bad});
    d.Invalid(KR_ERROR_VALUE, {x, targets, twos, twos, bad}, {bad});
  }
  d.Invalid(KR_ERROR_INDEX, {x, Vector({1, 2, 1}), twos, twos}, {3});
  d.Invalid(KR_ERROR_VALUE, {x.At(0), targets, twos, twos}, {"(2, 3)"});
  d.Invalid(KR_ERROR_VALUE, {x, Matrix({{1, 2}}), twos, twos}, {"(1, 2)"});
  d.Invalid(KR_ERROR_VALUE, {x, targets, Vector({2}), twos}, {"(1,)"});
  d.Invalid(KR_ERROR_TYPE, {x, d.Input({2, 2}), twos, twos}, {kFloat32});
}

}  // namespace

Sources Networks() {
  return {
      {"conv2d", Conv2d, {.ulps = 16, .floor = 16}},
      {"conv1d", Convolution<1>, {.ulps = 16, .floor = 16}},
      {"conv3d", Convolution<3>, {.ulps = 16, .floor = 32}},
      {"conv_transpose", ConvTranspose, {.ulps = 16, .floor = 16}},
      {"conv_weight_gradient", WeightGradient, {.ulps = 16, .floor = 64}},
      {"adaptive_avg_pool", AdaptivePool<kUsual>, {.ulps = 8, .floor = 2}},
      {"adaptive_max_pool", AdaptivePool<kExtreme>},
      {"interpolate interpolate_gradient", Interpolation, {.ulps = 64, .floor = 16}},
      {"max_pool2d max_pool2d_indices", MaxPool},
      {"avg_pool2d", AveragePool, {.ulps = 8, .floor = 2}},
      {"max_pool_gradient", MaxPoolGradient, {.ulps = 8, .floor = 8}},
      {"avg_pool2d_gradient", AveragePoolGradient, {.ulps = 8, .floor = 8}},
      {"embedding_bag", EmbeddingBag, {.ulps = 16, .floor = 8}},
      {"ctc_loss ctc_loss_gradient", Ctc, {.ulps = 64, .floor = 4}},
      {"cross_entropy", CrossEntropy, {.ulps = 32, .floor = 2}},
  };
}

}  // namespace keyrail::samples
