#include "conformance/samples/models.h"

namespace keyrail::samples {
namespace {

// The widths of the models' layers, and of their feed-forward parts.
const Ints kModelWidths = {384, 576, 768, 1536, 3072};
// The vocabularies of GPT-2 and SmolLM2.
const Ints kVocabularies = {50'257, 49'152};

// A model's tensors are row-major, and start where their blocks do.
Array Dense(Draw& d, const Shape& shape, DType dtype = kFloat32) { return d.Values(shape, dtype); }

// Calls `add(rows, depth, columns, dtype)`. One row is a step of decoding.
template <typename Add>
void ForEachModelProduct(const Add& add) {
  for (const int64_t width : kModelWidths) {
    add(1, width, 8, kFloat32);
    add(17, width, 40, kFloat32);
    add(3, 32, width, kFloat32);
  }
  for (const DType dtype : {kFloat16, kBFloat16}) add(2, 1536, 24, dtype);
  for (const int64_t vocabulary : kVocabularies) add(1, 8, vocabulary, kFloat32);
}

void ModelMatmul(Draw& d) {
  ForEachModelProduct([&](int64_t rows, int64_t depth, int64_t columns, DType dtype) {
    d.Call({Dense(d, {rows, depth}, dtype), Dense(d, {depth, columns}, dtype)});
    d.Call({Dense(d, {rows, depth}, dtype), Dense(d, {columns, depth}, dtype).Transposed()});
  });
  // Each head's scores, and its mix of the values.
  d.Call({Dense(d, {1, 12, 9, 64}), Dense(d, {1, 12, 64, 9})});
  d.Call({Dense(d, {1, 3, 1, 1024}), Dense(d, {1, 3, 1024, 64})});
}

void ModelLinear(Draw& d) {
  ForEachModelProduct([&](int64_t rows, int64_t depth, int64_t columns, DType dtype) {
    d.Call({Dense(d, {1, rows, depth}, dtype), Dense(d, {columns, depth}, dtype),
            d.Maybe(Dense(d, {columns}, dtype))});
  });
  d.Call({Dense(d, {1, 2048}), Dense(d, {10, 2048}), Dense(d, {10})});
}

void ModelQuantizedLinear(Draw& d) {
  for (const int bits : {4, 8}) {
    const auto add = [&](int64_t rows, int64_t depth, int64_t columns) {
      const Shape bytes = {columns, depth * bits / 8};
      // Weights of about a sixteenth keep the sums near 1, as a model's do.
      const double unit = bits == 4 ? 0x1p-7 : 0x1p-11;
      d.Call({Dense(d, {1, rows, depth}),
              bits == 4 ? d.Integers(bytes, 0, 255, kUInt8) : d.Integers(bytes, -128, 127, kInt8),
              Map(d.Integers({columns, depth / 32}, 1, 3, kFloat16),
                  [&](Complex x) { return x * unit; }),
              bits});
    };
    for (const int64_t width : kModelWidths) {
      add(1, width, 8);
      add(9, width, 20);
    }
    add(1, 32, 1536);
  }
}

void ModelConv2d(Draw& d) {
  struct Layer {
    int64_t inputs, outputs, side, filter, stride;
  };
  for (const auto [inputs, outputs, side, filter, stride] :
       {Layer{3, 64, 20, 7, 2}, Layer{64, 8, 14, 3, 1}, Layer{128, 8, 14, 3, 2},
        Layer{512, 8, 7, 3, 1}, Layer{64, 256, 4, 1, 1}, Layer{1024, 8, 6, 1, 2},
        Layer{2048, 8, 7, 1, 1}, Layer{4, 2048, 7, 1, 1}, Layer{4, 4, 56, 3, 1}}) {
    d.Call({Dense(d, {1, inputs, side, side}), Dense(d, {outputs, inputs, filter, filter}),
            d.Maybe(Dense(d, {outputs})), Ints{stride}, Ints{filter / 2}});
  }
  d.Call({Dense(d, {1, 3, 8, 224}), Dense(d, {4, 3, 7, 7}), kNone, Ints{2}, Ints{3}});
}

void ModelMaxPool(Draw& d) { d.Call({Dense(d, {1, 2, 112, 112}), Ints{3}, Ints{2}, Ints{1}}); }

void ModelAttention(Draw& d) {
  struct Heads {
    int64_t queries, keys, size;
  };
  for (const auto [query_heads, key_heads, size] :
       {Heads{12, 12, 32}, Heads{12, 12, 64}, Heads{9, 3, 64}}) {
    // A projection leaves the heads of one position side by side.
    const auto heads = [&d, width = size](int64_t count, int64_t length) {
      return Dense(d, {length, count, width})
          .View({1, count, length, width}, {length * count * width, width, count * width, 1}, 0);
    };
    const Arg grouped = Named("enable_gqa", query_heads != key_heads);
    d.Call(
        {heads(query_heads, 19), heads(key_heads, 19), heads(key_heads, 19), kNone, true, grouped});
    // A step of decoding, over a cache.
    for (const int64_t length : {5, 130}) {
      const Shape cache = {1, key_heads, length, size};
      d.Call({heads(query_heads, 1), Dense(d, cache), Dense(d, cache),
              d.Maybe(Dense(d, {1, 1, 1, length})), grouped});
    }
  }
  d.Call({Dense(d, {1, 1, 1, 64}), Dense(d, {1, 1, 1025, 64}), Dense(d, {1, 1, 1025, 64})});
}

template <bool kHasBias>
void ModelNorm(Draw& d) {
  for (const int64_t width : kModelWidths) {
    for (const int64_t rows : {1, 7}) {
      const Args args = {Dense(d, {1, rows, width}), Dense(d, {width})};
      d.Call(kHasBias ? args + Args{Dense(d, {width})} : args);
    }
  }
}

void ModelBatchNorm(Draw& d) {
  for (const Shape& shape : Shapes{{1, 2048, 7, 7}, {1, 4, 112, 112}}) {
    const Shape channels = {shape[1]};
    d.Call({Dense(d, shape), Dense(d, channels), d.Values(channels, kFloat32, kTame),
            Dense(d, channels), Dense(d, channels)});
  }
}

Arrays ModelRows(Draw& d, Spread spread) {
  Arrays rows;
  for (const int64_t length : kModelWidths) rows.push_back(d.Values({3, length}, kFloat32, spread));
  for (const int64_t length : kVocabularies) {
    for (const int64_t count : {1, 2}) rows.push_back(d.Values({count, length}, kFloat32, spread));
  }
  return rows;
}

void ModelAlongRows(Draw& d) {
  for (const Array& x : ModelRows(d, kUsual)) d.Call({x, -1});
}

void ModelReduction(Draw& d) {
  for (const Array& x : ModelRows(d, kPositive)) d.Call({x, Ints{-1}});
  // The pooling of a sentence's tokens, and of an image.
  d.Call({d.Values({2, 33, 384}, kFloat32, kPositive), Ints{1}});
  d.Call({d.Values({1, 2048, 7, 7}, kFloat32, kPositive), Ints{2, 3}});
}

void ModelTopK(Draw& d) {
  for (const int64_t length : kVocabularies) {
    for (const int k : {1, 50}) d.Call({Dense(d, {1, length}), k});
  }
}

void ModelEmbedding(Draw& d) {
  for (const int64_t count : kVocabularies) {
    d.Call({Matrix({{0, count - 1, 32'768, 257}}), Dense(d, {count, 4})});
  }
  for (const int64_t width : {384, 576, 768}) {
    d.Call({d.Integers({2, 7}, 0, 19), Dense(d, {20, width})});
  }
}

}  // namespace

const std::map<std::string, Generator>& ModelGenerators() {
  static const std::map<std::string, Generator> table = {
      {"matmul", ModelMatmul},
      {"linear", ModelLinear},
      {"quantized_linear", ModelQuantizedLinear},
      {"conv2d", ModelConv2d},
      {"max_pool2d", ModelMaxPool},
      {"scaled_dot_product_attention", ModelAttention},
      {"layer_norm", ModelNorm<true>},
      {"rms_norm", ModelNorm<false>},
      {"batch_norm", ModelBatchNorm},
      {"softmax", ModelAlongRows},
      {"log_softmax", ModelAlongRows},
      {"argmax", ModelAlongRows},
      {"sum", ModelReduction},
      {"mean", ModelReduction},
      {"max", ModelReduction},
      {"var", ModelReduction},
      {"topk", ModelTopK},
      {"embedding", ModelEmbedding},
  };
  return table;
}

}  // namespace keyrail::samples
