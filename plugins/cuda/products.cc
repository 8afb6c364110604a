// matmul and linear. cuBLAS reads a matrix as it lies if its rows or its columns are dense.
#include <optional>

#include "libs/strided/nest.h"
#include "plugins/cuda/own_kernels.h"

namespace keyrail::cuda {
namespace {

// Batch axes that do not merge take a call for each index. A generated kernel takes one launch.
constexpr int64_t kMostCalls = 256;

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

// `c` is contiguous, and has the batch axes of the product. The product is added to a bias, so that
// a half type is rounded once.
void Multiply(const KrCall& call, const KrTensor* c, Tensor a, Tensor b, const KrValue& bias) {
  Stream& stream = Stream::Of(call.stream);
  const ContextScope scope(stream.gpu());
  Blas& blas = stream.blas();
  if (RankOf(a.get()) == 1) a = "unsqueeze"_op(a, 0);
  if (RankOf(b.get()) == 1) b = "unsqueeze"_op(b, 1);
  const int64_t depth = ShapeOf(a.get()).last(1)[0].raw();
  if (depth == 0 || c->numel == 0) Fail(KR_ERROR_DECLINED, "there is nothing to multiply");
  if (DTypeOf(c) == KR_DTYPE_BFLOAT16 && stream.gpu().capability() < 80) {
    Fail(KR_ERROR_DECLINED, "cuBLAS has bfloat16 from compute capability 8.0 on");
  }
  const bool accumulate = bias.tag != KR_NONE;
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
  strided::Nest<2> batch;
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
  if (batch.count() > kMostCalls) Fail(KR_ERROR_DECLINED, "it would take too many calls");
  if (accumulate) "strided_copy"_op.Invoke(Borrow(c), bias);
  for (int64_t i = 0; i < batch.count(); ++i) {
    const auto [to_a, to_b] = batch.OffsetsAt(i);
    p.a.first = AddressOf(a.get()) + to_a;
    p.b.first = AddressOf(b.get()) + to_b;
    p.c = AddressOf(c) + i * p.batch * p.rows * p.cols * size;
    stream.batcher().Call(blas.Multiplication(p));
    ++stream.gpu().counts().cublas_calls;
  }
}

void Matmul(KrCall& call, const KrValue* args, KrValue* results) {
  Multiply(call, results[0].as.tensor, Tensor::Share(args[0].as.tensor),
           Tensor::Share(args[1].as.tensor), kr_none());
}

void Linear(KrCall& call, const KrValue* args, KrValue* results) {
  Multiply(call, results[0].as.tensor, Tensor::Share(args[0].as.tensor), "transpose"_op(args[1]),
           args[2]);
}

}  // namespace

void RegisterProducts(const Registrar& registrar) {
  constexpr uint64_t kInexact = kArithmeticDTypes & ~(KR_DTYPE_BIT(KR_DTYPE_FLOAT16) - 1);
  registrar.DeviceKernel("matmul", kDevice, 2, kKernel<Matmul>, 0, kInexact);
  registrar.DeviceKernel("linear", kDevice, 3, kKernel<Linear>, 0, kInexact);
}

}  // namespace keyrail::cuda
