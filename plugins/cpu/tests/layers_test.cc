// Matrix products, and the fused layers.
#include <cmath>

#include "keyrail/sdk/format.h"
#include "plugins/cpu/tests/support.h"

namespace keyrail::cpu {
namespace {

KEYRAIL_KERNEL_SUITE(Layers);

using Real = long double;

Shape Joined(Shape batch, const Shape& rest) {
  batch.insert(batch.end(), rest.begin(), rest.end());
  return batch;
}

// Of two stacks of matrices with the same batch axes.
Array Multiplied(const Array& a, const Array& b) {
  const int64_t rows = a.shape.end()[-2];
  const int64_t depth = a.shape.back();
  const int64_t cols = b.shape.back();
  Shape shape = a.shape;
  shape.back() = cols;
  return Tabulate(shape, [&](int64_t i) {
    const Number* row = a.values.data() + i / cols * depth;
    const Number* matrix = b.values.data() + i / cols / rows * depth * cols;
    Number sum = 0;
    for (int64_t k = 0; k < depth; ++k) sum += row[k] * matrix[k * cols + i % cols];
    return sum;
  });
}

// Replaces each line along the last axis by its softmax, or by zeros if it is all -inf.
void Soften(Array& x) {
  const int64_t length = x.shape.back();
  for (auto line = x.values.begin(); line != x.values.end(); line += length) {
    Real total = 0;
    for (int64_t i = 0; i < length; ++i) total += (line[i] = std::exp(line[i].real())).real();
    for (int64_t i = 0; i < length && total > 0; ++i) line[i] /= total;
  }
}

TEST_P(Layers, MatmulTakesAnyDTypesBatchesAndLayouts) {
  for (int trial = 0; trial < 150; ++trial) {
    const KrDType dtype = trial < 60 ? trial % kLastArithmeticDType + 1 : AnyFloat();
    const Shape batch = AnyShape(0, 2, 6);
    Shape size = AnyShape(3, 3, 100000 / CountOf(batch));
    if (trial % 25 == 0) size[1] = 0;
    const Tensor a = Random(dtype, Joined(batch, {size[0], size[1]}));
    const Tensor b =
        Random(trial % 4 == 0 ? AnyDType() : dtype, Joined(Narrowed(batch), {size[1], size[2]}));
    EXPECT_TRUE(Matches(Op("matmul")(a, b),
                        Multiplied(Read(a), Read(b, Joined(batch, {size[1], size[2]})))))
        << FormatValue(Borrow(a)) << " @ " << FormatValue(Borrow(b));
  }
}

TEST_P(Layers, MatmulTakesVectors) {
  for (const int64_t depth : {1, 5, 20000}) {
    const Tensor v = Random(KR_DTYPE_FLOAT64, {depth});
    const Tensor m = Random(KR_DTYPE_FLOAT64, {2, 3, depth});
    const Array column = {{depth, 1}, Read(v).values};
    const Array expected = {{2, 3}, Multiplied({{6, depth}, Read(m).values}, column).values};
    EXPECT_TRUE(Matches(Op("matmul")(m, v), expected));
    EXPECT_TRUE(Matches(Op("matmul")(v, Op("matrix_transpose")(m)), expected));
    EXPECT_TRUE(
        Matches(Op("matmul")(v, v), {{}, Multiplied({{1, depth}, column.values}, column).values}));
  }
}

TEST_P(Layers, LinearTakesWeightsEitherWayWhateverTheThreads) {
  for (const Shape& size :
       {Shape{1, 300, 333}, {3, 1100, 130}, {14, 1100, 70}, {200, 40, 150}, {9, 50, 1}}) {
    // Thirds, so that the order of a sum shows in its last bits.
    const Tensor x = Op("divide")(Random(KR_DTYPE_FLOAT32, {size[0], size[1]}), 3);
    const Tensor in_out = Op("copy")(Random(KR_DTYPE_FLOAT32, {size[1], size[2]}));
    const Tensor bias = Random(KR_DTYPE_FLOAT32, {size[2]});
    Array expected = Multiplied(Read(x), Read(in_out));
    const Array biases = Read(bias, expected.shape);
    for (size_t i = 0; i < biases.values.size(); ++i) expected.values[i] += biases.values[i];
    const Tensor view = Op("transpose")(in_out);
    for (const Tensor& weight : {view, Op("copy")(view)}) {
      EXPECT_TRUE(Matches(OnAnyThreads([&] { return Op("linear")(x, weight, bias); }), expected, 4,
                          size[1]));
    }
  }
}

// Added in one chain, equal terms keep rounding the same way.
TEST_P(Layers, MatmulKeepsItsChainsOfSumsShort) {
  const Tensor b = Dense(KR_DTYPE_FLOAT32, Tabulate({1024, 83}, [](int64_t) { return 0.1; }));
  for (const int64_t rows : {1, 9}) {
    const Tensor a = Dense(KR_DTYPE_FLOAT32, Tabulate({rows, 1024}, [](int64_t) { return 1; }));
    EXPECT_TRUE(Matches(Op("matmul")(a, b), Multiplied(Read(a), Read(b)), 8));
  }
}

TEST_P(Layers, SoftmaxTakesAnyAxis) {
  for (int trial = 0; trial < 40; ++trial) {
    const Tensor x = Random(AnyFloat(), AnyShape(1, 3, 9000), 8);
    const int64_t axis = Pick(0, RankOf(x.get()) - 1);
    const auto last = [&](const Tensor& tensor) { return Op("swapaxes")(tensor, axis, -1); };
    Array expected = Read(last(x));
    Soften(expected);
    EXPECT_TRUE(Matches(last(Op("softmax")(x, axis)), expected, 8, 1e-4));
    for (Number& value : expected.values) value = std::log(value.real());
    EXPECT_TRUE(Matches(last(Op("log_softmax")(x, axis)), expected, 8, 1));
  }
}

TEST_P(Layers, SoftmaxSurvivesExtremes) {
  const Tensor x =
      Dense(KR_DTYPE_FLOAT32, {{3, 3}, {1e30, 1e30, -INFINITY, 0, NAN, 0, -1e30, -200, 0}});
  EXPECT_TRUE(Matches(Op("softmax")(x), {{3, 3}, {0.5, 0.5, 0, NAN, NAN, NAN, 0, 0, 1}}));
  EXPECT_TRUE(Matches(Op("log_softmax")(x),
                      {{3, 3}, {-M_LN2, -M_LN2, -INFINITY, NAN, NAN, NAN, -1e30, -200, 0}}, 1));
}

TEST_P(Layers, LayerNormTakesAnyLayout) {
  for (int trial = 0; trial < 40; ++trial) {
    const KrDType dtype = AnyFloat();
    const Shape shape = AnyShape(1, 3, 9000);
    const int64_t length = shape.back();
    const Tensor x = Random(dtype, shape);
    const Tensor weight = trial % 2 == 0 ? Random(dtype, {length}) : nullptr;
    const Tensor bias = trial % 3 == 0 ? Random(dtype, {length}) : nullptr;
    const Array weights = weight ? Read(weight) : Array{{}, std::vector<Number>(length, 1)};
    const Array biases = bias ? Read(bias) : Array{{}, std::vector<Number>(length)};
    Array expected = Read(x);
    for (auto line = expected.values.begin(); line != expected.values.end(); line += length) {
      Real mean = 0;
      Real variance = 0;
      for (int64_t i = 0; i < length; ++i) mean += line[i].real() / length;
      for (int64_t i = 0; i < length; ++i) variance += std::norm(line[i] - mean) / length;
      for (int64_t i = 0; i < length; ++i) {
        line[i] =
            (line[i] - mean) / std::sqrt(variance + 0.25L) * weights.values[i] + biases.values[i];
      }
    }
    EXPECT_TRUE(Matches(Op("layer_norm")(x, weight, bias, 0.25), expected, 8, 4));
  }
}

TEST_P(Layers, AttentionTakesMasksAndBroadcastBatches) {
  for (int trial = 0; trial < 48; ++trial) {
    const KrDType dtype = AnyFloat();
    const Shape batch = AnyShape(0, 2, 3);
    const auto queries = OneOf<int64_t>({1, 2, 7, 70});
    const auto keys = OneOf<int64_t>({1, 3, 17, 80});
    const auto width = OneOf<int64_t>({1, 5, 16});
    const Tensor query = Random(dtype, Joined(batch, {queries, width}), 2);
    const Tensor key = Random(dtype, Joined(Narrowed(batch), {keys, width}), 2);
    const Tensor value = Random(dtype, Joined(Narrowed(batch), {keys, 18}));
    const Shape scored = Joined(batch, {queries, keys});
    const bool causal = trial % 4 == 1;
    const Tensor mask =
        trial % 4 < 2 ? nullptr : Random(trial % 4 == 2 ? KR_DTYPE_BOOL : dtype, Narrowed(scored));
    const bool scaled = trial % 3 == 0;

    Array scores =
        Multiplied(Read(query), Read(Op("matrix_transpose")(key), Joined(batch, {width, keys})));
    const Array masks = mask ? Read(mask, scored) : Array();
    for (int64_t i = 0; i < CountOf(scored); ++i) {
      scores.values[i] *= scaled ? 0.5L : 1 / std::sqrt(static_cast<Real>(width));
      if (trial % 4 == 3) scores.values[i] += masks.values[i];
      if (causal ? i % keys > i / keys % queries : trial % 4 == 2 && masks.values[i] == Number()) {
        scores.values[i] = -INFINITY;
      }
    }
    Soften(scores);
    const Tensor out = Op("scaled_dot_product_attention")(query, key, value, mask, causal,
                                                          scaled ? kr_float(0.5) : kr_none());
    EXPECT_TRUE(Matches(out, Multiplied(scores, Read(value, Joined(batch, {keys, 18}))), 16, 4))
        << "trial " << trial;
  }
}

}  // namespace
}  // namespace keyrail::cpu
