// matmul and linear. cuBLAS reads a matrix as it lies if its rows or its columns are dense.
#include <optional>

#include "plugins/cuda/launch.h"

namespace keyrail::cuda {
namespace {

// The last two axes of `x`, unless cuBLAS cannot read them so.
std::optional<Gemm::Operand> AsOperand(const KrTensor* x) {
  const int64_t* shape = x->dl.shape + RankOf(x) - 2;
  const int64_t* strides = x->dl.strides + RankOf(x) - 2;
  for (int i = 0; i < RankOf(x) - 2; ++i) {
    if (strided::ByteStride(x, i) < 0) return std::nullopt;
  }
  for (const int dense : {1, 0}) {
    const int64_t line_stride = shape[1 - dense] == 1 ? shape[dense] : strides[1 - dense];
    if ((strides[dense] == 1 || shape[dense] == 1) && line_stride >= shape[dense]) {
      return Gemm::Operand{AddressOf(x), dense == 0, line_stride, 0};
    }
  }
  return std::nullopt;
}

// `c` is contiguous, and has the batch axes of the product.
void Multiply(const KrCall& call, const KrTensor* c, Tensor a, Tensor b, bool accumulate) {
  if (RankOf(a.get()) == 1) a = "unsqueeze"_op(a, 0);
  if (RankOf(b.get()) == 1) b = "unsqueeze"_op(b, 1);
  const int64_t depth = ShapeOf(a.get()).last(1)[0].raw();
  if (depth == 0) {
    if (!accumulate) Launcher(call).FillWithZeros(c);
    return;
  }
  if (!AsOperand(a.get())) a = "contiguous"_op(a);
  if (!AsOperand(b.get())) b = "contiguous"_op(b);
  Gemm p = {DTypeOf(c),
            ShapeOf(a.get()).last(2)[0].raw(),
            depth,
            ShapeOf(b.get()).last(1)[0].raw(),
            1,
            *AsOperand(a.get()),
            *AsOperand(b.get()),
            AddressOf(c),
            accumulate};

  const int rank = std::max(RankOf(a.get()), RankOf(b.get()));
  const int64_t size = c->itemsize;
  Nest<2> batch;
  for (int i = 0; i < rank - 2; ++i) {
    batch.Push(
        {c->dl.shape[i],
         {strided::BroadcastStride(a.get(), i, rank), strided::BroadcastStride(b.get(), i, rank)}});
  }
  batch.Coalesce();
  const strided::Axis<2> inner = batch.TakeInnermost();
  // Batches that share b, and whose rows follow one another, are just more rows.
  if (inner.strides[1] == 0 && !p.a.by_columns &&
      inner.strides[0] == p.rows * p.a.line_stride * size) {
    p.rows *= inner.size;
  } else {
    p.batch = inner.size;
    p.a.batch_stride = inner.strides[0] / size;
    p.b.batch_stride = inner.strides[1] / size;
  }
  const Launcher launcher(call);
  for (int64_t i = 0; i < batch.count(); ++i) {
    const auto [to_a, to_b] = batch.OffsetsAt(i);
    p.a.first = AddressOf(a.get()) + to_a;
    p.b.first = AddressOf(b.get()) + to_b;
    p.c = AddressOf(c) + i * p.batch * p.rows * p.cols * size;
    launcher.stream().Multiply(p);
  }
}

void Matmul(KrCall& call, const KrValue* args, KrValue* results) {
  Multiply(call, results[0].as.tensor, Tensor::Share(args[0].as.tensor),
           Tensor::Share(args[1].as.tensor), false);
}

// The product is added to the bias, so that a half type is rounded once.
void Linear(KrCall& call, const KrValue* args, KrValue* results) {
  const bool biased = args[2].tag != KR_NONE;
  if (biased) "strided_copy"_op.Invoke(results[0], args[2]);
  Multiply(call, results[0].as.tensor, Tensor::Share(args[0].as.tensor), "transpose"_op(args[1]),
           biased);
}

}  // namespace

void RegisterProducts(const Registrar& registrar) {
  constexpr uint64_t kInexact = kArithmeticDTypes & ~(KR_DTYPE_BIT(KR_DTYPE_FLOAT16) - 1);
  registrar.DeviceKernel("matmul", kDevice, 2, kKernel<Matmul>, 0, kInexact);
  registrar.DeviceKernel("linear", kDevice, 3, kKernel<Linear>, 0, kInexact);
}

}  // namespace keyrail::cuda
