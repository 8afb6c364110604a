// Kernels of matmul and linear.
#include "plugins/cpu/matmul/products.h"

#include "plugins/cpu/kernels.h"
#include "plugins/cpu/matmul/multiply.h"

namespace keyrail::cpu {
namespace {

// out = x b + bias, where `b` is the first matrix of `batched`, if that is not null. `out` has an
// axis for the columns of `b` if `has_cols`, and one for the rows of `x` unless that is a vector.
void MultiplyTensors(const KrTensor* out, const KrTensor* x, const Matrix& b,
                     const KrTensor* batched, bool has_cols, const KrTensor* bias) {
  const bool has_rows = RankOf(x) > 1;
  const int batch_rank = RankOf(out) - (has_rows ? 1 : 0) - (has_cols ? 1 : 0);
  Nest<3> batch;
  for (int i = 0; i < batch_rank; ++i) {
    batch.Push({out->dl.shape[i],
                {ByteStride(out, i), BroadcastStride(x, i, batch_rank + 2),
                 batched != nullptr ? BroadcastStride(batched, i, batch_rank + 2) : 0}});
  }
  if (has_rows) {
    batch.Push({out->dl.shape[batch_rank],
                {ByteStride(out, batch_rank), ByteStride(x, RankOf(x) - 2), 0}});
  }
  // Batches that share b are just more rows.
  batch.Coalesce();
  const bool shares_b = batch.rank() > 0 && batch[batch.rank() - 1].strides[2] == 0;
  const Axis<3> rows = shares_b ? batch.TakeInnermost() : Axis<3>{1, {}};

  Product product = {
      {DataOf<std::byte>(out), DTypeOf(out), rows.size, b.cols, rows.strides[0], out->itemsize},
      RepeatedRow(x, rows.size),
      b};
  product.a.row_stride = rows.strides[1];
  if (bias != nullptr) product.bias = RepeatedRow(bias, rows.size);
  MultiplyBatch(product, batch);
}

void Matmul(KrCall& /*call*/, const KrValue* args, KrValue* results) {
  MultiplyInto(results[0].as.tensor, args[0].as.tensor, args[1].as.tensor, nullptr);
}

void Linear(KrCall& /*call*/, const KrValue* args, KrValue* results) {
  MultiplyTensors(results[0].as.tensor, args[0].as.tensor,
                  FirstMatrix(args[1].as.tensor).Transposed(), nullptr, /*has_cols=*/true,
                  TensorOf(args[2]));
}

}  // namespace

void MultiplyInto(const KrTensor* out, const KrTensor* x1, const KrTensor* x2,
                  const KrTensor* bias) {
  const bool has_cols = RankOf(x2) > 1;
  MultiplyTensors(out, x1, has_cols ? FirstMatrix(x2) : RepeatedRow(x2, 1).Transposed(), x2,
                  has_cols, bias);
}

void RegisterProducts(const Registrar& registrar) {
  registrar.DeviceKernel("matmul", kDevice, 2, kKernel<Matmul>, KR_KERNEL_RAW_OPERANDS);
  registrar.DeviceKernel("linear", kDevice, 3, kKernel<Linear>, KR_KERNEL_RAW_OPERANDS);
}

}  // namespace keyrail::cpu
