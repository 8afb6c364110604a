// The CPU has its own kernel for most operators that can be decomposed. Other devices rely on the
// decompositions, so they have to agree with it. Without a kernel there is nothing to compare here:
// the CPU runs the decomposition itself, and tests/ops checks that against a reference.

#include <set>

#include "core/testing/host.h"

namespace keyrail::test {
namespace {

// Values of both signs, between -4 and 4.
Tensor Wave(const SizeVector& shape, KrDType dtype) {
  const Tensor phase = Op("multiply")(Sequence(shape, KR_DTYPE_INT64), 37);
  return Op("cast")(Op("divide")(Op("subtract")(Op("bitwise_and")(phase, 63), 32), 8),
                    kr_dtype(dtype));
}

class Decompositions : public testing::TestWithParam<KrDType> {
 protected:
  template <typename... Args>
  void Compare(const char* name, const Args&... given) {
    SCOPED_TRACE(name);
    compared_.insert(name);
    const KrOp* op = Op(name).get();
    std::vector<KrValue> args = {Borrow(given)...};
    while (std::ssize(args) < op->schema->num_args) {
      args.push_back(op->schema->args[args.size()].default_value);
    }
    Results results(op->schema->num_results);
    Check(api->decompose(op, args.data(), results.data()));
    Results computed(op->schema->num_results);
    Check(api->call(op, args.data(), op->schema->num_args, computed.data()));
    for (int i = 0; i < op->schema->num_results; ++i) {
      CompareResult(results.Take(i).TakeTensor(), computed.Take(i).TakeTensor());
    }
  }

  static void CompareResult(const Tensor& decomposed, const Tensor& direct) {
    EXPECT_EQ(DTypeOf(decomposed.get()), DTypeOf(direct.get()));
    EXPECT_EQ(Numbers(ShapeOf(decomposed.get())), Numbers(ShapeOf(direct.get())));
    const int width = ItemSize(DTypeOf(Op("real")(direct).get()));
    const double tolerance = width == 2 ? 0.07 : (width == 4 ? 1e-5 : 1e-12);
    for (const char* part : {"real", "imag"}) {
      EXPECT_THAT(Elements(Op(part)(decomposed)),
                  testing::Pointwise(testing::NanSensitiveDoubleNear(tolerance),
                                     Elements(Op(part)(direct))));
    }
  }

  void CompareNetworkLayers(KrDType dtype) {
    const KrValue numbers[] = {kr_int(1), kr_int(2), kr_int(3), kr_int(0)};
    const auto list = [&](int first, int count = 1) { return kr_list(numbers + first, count); };
    const Tensor row = Wave({4}, dtype);
    const Tensor positive = Op("abs")(row);
    for (const int64_t batch : {2, 0}) {
      const Tensor x = Wave({batch, 4, 5, 6}, dtype);
      Compare("rms_norm", x, Wave({6}, dtype));
      Compare("batch_norm", x, row, positive, row, row, 4.0);
      Compare("group_norm", x, 2, row, row, 0.5);
      Compare("dropout", x, Sequence({2}, KR_DTYPE_INT64), 0.25);
      Compare("conv2d", x, Wave({3, 4, 1, 2}, dtype));
      Compare("conv2d", x, Wave({4, 2, 3, 2}, dtype), row, list(0, 2), list(0, 4), list(1), 2);
      for (const bool flag : {false, true}) {
        for (const char* name : {"max_pool2d", "max_pool2d_indices"}) {
          Compare(name, x, list(1, 2), list(1), list(0), list(0, 2), flag);
        }
        Compare("avg_pool2d", x, list(2), list(1), list(0), true, flag);
        Compare("avg_pool2d", x, list(1), kr_none(), list(3), flag, true, 3);
      }
      const Tensor labels = Op("bitwise_and")(Sequence({batch, 5, 6}, KR_DTYPE_INT64), 3);
      Compare("cross_entropy", x, labels);
      Compare("cross_entropy", x, labels, positive, 2, "mean", 0.25);
      Compare("cross_entropy", x, labels, positive, 2, "none", 0.25);
    }
  }

  void CompareQuantized(KrDType dtype) {
    const Tensor codes = Op("cast")(Sequence({4, 8}, KR_DTYPE_INT64), kr_dtype(KR_DTYPE_UINT8));
    const Tensor scales = Op("divide")(Wave({4, 2}, KR_DTYPE_FLOAT16), 32);
    Compare("dequantize", codes, scales, 4, scales);
    Compare("quantized_linear", Wave({3, 16}, dtype), codes, scales, 4, scales, Wave({4}, dtype));
    const Tensor long_codes =
        Op("cast")(Sequence({4, 32}, KR_DTYPE_INT64), kr_dtype(KR_DTYPE_UINT8));
    for (const int64_t rows : {3, 7}) {  // Groups of 32 have loops of their own.
      Compare("quantized_linear", Wave({rows, 64}, dtype), long_codes, scales, 4, scales);
    }
    const Tensor factors = Wave({4}, KR_DTYPE_FLOAT32);
    Compare("scaled_matmul", Wave({2, 3, 5}, KR_DTYPE_FLOAT8_E4M3FN),
            Wave({5, 4}, KR_DTYPE_FLOAT8_E5M2), Wave({3, 1}, KR_DTYPE_FLOAT32), factors, factors);
    const Tensor weight = Op("sin")(Wave({3, 64}, dtype));
    for (const int bits : {4, 8}) Compare("quantize", weight, bits);
  }

  void CompareGradients(KrDType dtype) {
    const KrValue numbers[] = {kr_int(1), kr_int(2), kr_int(8), kr_int(2), kr_int(2), kr_int(1)};
    const auto list = [&](int first, int count = 1) { return kr_list(numbers + first, count); };
    const Tensor row = Wave({2}, dtype);
    const Tensor x = Wave({2, 2, 2, 2}, dtype);
    const Tensor small = Op("cast")(Op("divide")(Op("flip")(x), 4), kr_dtype(dtype));
    Compare("layer_norm_gradient", small, x, row, 4.0);
    Compare("rms_norm_gradient", small, x, row, 4.0);
    Compare("group_norm_gradient", small, x, 2, row, 4.0);
    Compare("batch_norm_gradient", small, x, row, 4.0);
    Compare("attention_with_log_totals", small, small, x, kr_none(), true);
    Compare("attention_gradient", small, kr_none(), kr_none(), small, small, x, kr_none(), true);
    Compare("max_pool_gradient", x, Op("bitwise_and")(Sequence({2, 2, 2, 2}, KR_DTYPE_INT64), 6),
            list(3, 2));
    Compare("avg_pool2d_gradient", x, list(3, 2), list(1), list(1), list(0));
    Compare("conv_transpose", x, Wave({2, 8, 2, 1}, dtype), Wave({8}, dtype), list(1));
    Compare("conv_weight_gradient", x, Wave({2, 8, 1, 2}, dtype), list(2, 4));
  }

  std::set<std::string> compared_;
};

TEST_P(Decompositions, AgreeWithTheCpu) {
  const KrDType dtype = GetParam();
  for (const int64_t rows : {3, 0}) {
    const Tensor x = Wave({2, rows, 5}, dtype);
    const Tensor row = Wave({5}, dtype);
    for (const char* name : {"relu", "sigmoid", "silu", "gelu", "isnan", "softmax", "log_softmax",
                             "layer_norm", "mean", "all", "any", "tril", "triu"}) {
      Compare(name, x);
    }
    for (const char* name :
         {"positive", "square", "reciprocal", "logical_not", "log2", "log10", "ceil", "trunc",
          "round", "clip", "sign", "signbit", "isinf", "isfinite", "conj"}) {
      Compare(name, x);
      Compare(name, Op("divide")(x, Op("floor")(row)));  // With infinities and NaNs.
    }
    for (const char* name :
         {"logical_and", "logical_or", "logical_xor", "logaddexp", "copysign", "clip"}) {
      Compare(name, x, row);
      Compare(name, x, -1);
    }
    Compare("clip", x, row, 2);
    for (const char* name : {"square", "log2", "round", "sign", "isinf", "isfinite", "conj"}) {
      const double parts[] = {0.5, -1.5};
      Compare(name, Op("multiply")(x, kr_complex(parts)));
    }
    const Tensor picks = Op("arange")(-2, 2);
    Compare("index", Wave({rows, 2, 5, 2}, dtype),
            Borrow({Borrow(Op("unsqueeze")(picks, 1)), Borrow(picks)}), 1);
    Compare("gelu", x, "tanh");
    Compare("softmax", x, 1);
    for (const char* name : {"var", "std", "count_nonzero"}) Compare(name, x, Borrow({kr_int(1)}));
    Compare("var", x, kr_none(), 1.5, true);
    Compare("std", row, kr_none(), 5.0);
    for (const char* name : {"unique_values", "unique_counts", "unique_inverse"}) Compare(name, x);
    for (const bool largest : {true, false}) Compare("topk", x, 3, -1, largest);
    Compare("mean", x, Borrow({kr_int(0), kr_int(-1)}), kr_none(), true);
    Compare("layer_norm", x, row, row, 0.5);
    Compare("linear", x, Wave({4, 5}, dtype), Wave({4}, dtype));
    const Tensor ends = Op("minimum")(Op("arange")(0, 6, 2), rows);
    Compare("grouped_matmul", Wave({rows, 5}, dtype), Wave({3, 5, 4}, dtype), ends);
    Compare("grouped_matmul", Wave({3, 4, 5}, dtype), Wave({5, rows}, dtype), ends);
    Compare("grouped_matmul", Wave({5, rows}, dtype), Wave({rows, 4}, dtype), ends);
    const Tensor bytes = Op("view_dtype")(Wave({5, 4, 1}, dtype), kr_dtype(KR_DTYPE_UINT8));
    Compare("cpu::matmul_of_bytes", x, bytes, Wave({4}, dtype), kr_dtype(dtype));

    const char* attention = "scaled_dot_product_attention";
    const Tensor keys = Wave({4, 5}, dtype);
    const Tensor values = Wave({2, 4, 3}, dtype);
    const Tensor first_row_blind = Op("greater")(Sequence({rows, 4}), 5);
    Compare(attention, x, keys, values);
    Compare(attention, keys, x, x);
    Compare(attention, x, keys, values, kr_none(), true, 0.3);
    Compare(attention, x, keys, values, first_row_blind);
    Compare(attention, x, keys, values, Wave({4}, KR_DTYPE_FLOAT32));
  }

  CompareNetworkLayers(dtype);
  CompareQuantized(dtype);
  CompareGradients(dtype);

  Value ops;
  Check(api->op_list(ops.Out()));
  for (const KrValue& op : ItemsOf(*ops)) {
    Value kernels;
    Check(api->op_kernels(op.as.op, kernels.Out()));
    std::set<int64_t> roles;
    for (const KrValue& kernel : ItemsOf(*kernels)) roles.insert(kernel.as.items[0].as.i);
    if (roles.contains(KR_ROLE_DEVICE) && roles.contains(KR_ROLE_DECOMPOSITION)) {
      EXPECT_THAT(compared_, testing::Contains(op.as.op->name));
    }
  }
}

INSTANTIATE_TEST_SUITE_P(, Decompositions,
                         testing::Values(KR_DTYPE_FLOAT64, KR_DTYPE_FLOAT32, KR_DTYPE_FLOAT16,
                                         KR_DTYPE_INT16),
                         [](const auto& each) { return DTypeName(each.param); });

}  // namespace
}  // namespace keyrail::test
