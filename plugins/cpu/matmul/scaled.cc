// The kernel of scaled_matmul. Unlike the decomposition, it widens its operands a panel at a time.
#include "libs/pointwise/operators.h"
#include "plugins/cpu/kernels.h"
#include "plugins/cpu/matmul/multiply.h"
#include "plugins/cpu/matmul/products.h"
#include "plugins/cpu/pointwise/map.h"

namespace keyrail::cpu {
namespace {

// out = x w^T, a few rows of w at a time, which are widened in the cache and then read as they lie.
void MultiplyFewRows(const KrTensor* out, KrTensor* x, const Matrix& w) {
  constexpr int64_t kBlock = 8;
  const Tensor wide = RowMajor(x, KR_DTYPE_FLOAT32);
  const int64_t rows = out->numel / w.rows;
  const Matrix a = Matrix::Dense(DataOf<void>(wide.get()), KR_DTYPE_FLOAT32, rows, w.cols);
  const Matrix c = Matrix::Dense(DataOf<void>(out), KR_DTYPE_FLOAT32, rows, w.rows);
  ParallelFor(CeilDiv(w.rows, kBlock), kBlock * w.cols, [&](int64_t begin, int64_t end) {
    Multiplier multiplier;
    Scratch scratch;
    for (int64_t first = begin * kBlock; first < end * kBlock; first += kBlock) {
      const Matrix block = DenseCopy(w.Rows(first, kBlock), KR_DTYPE_FLOAT32, scratch);
      multiplier.Run({c.Cols(first, kBlock), a, block.Transposed()});
    }
  });
}

void ScaledMatmul(KrCall& call, const KrValue* args, KrValue* results) {
  KrTensor* out = results[0].as.tensor;
  const Tensor product = DTypeOf(out) == KR_DTYPE_FLOAT32
                             ? Tensor::Share(out)
                             : NewTensor(call.device, MakeLayout(KR_DTYPE_FLOAT32, ShapeOf(out)));
  const Matrix weight = FirstMatrix(args[1].as.tensor).Transposed();
  if (IsFloat8(weight.dtype) && weight.cols > 0 && weight.HasDenseRows() &&
      out->numel / weight.rows <= kFewRows) {
    MultiplyFewRows(product.get(), args[0].as.tensor, weight);
  } else {
    MultiplyInto(product.get(), args[0].as.tensor, args[1].as.tensor, nullptr);
  }
  const auto apply = [&](Map op, const KrValue& factor) {
    const Operand whole(product.get(), KR_DTYPE_FLOAT32);
    RunMap<3>(ActiveLoops().map(op, KR_DTYPE_FLOAT32), pointwise::kCheap,
              {whole, whole, Operand(factor.as.tensor, KR_DTYPE_FLOAT32)});
  };
  apply(Map::kMultiply, args[2]);
  apply(Map::kMultiply, args[3]);
  if (args[4].tag != KR_NONE) apply(Map::kAdd, args[4]);
  if (product.get() != out) CopyTensor(out, Borrow(product));
}

}  // namespace

void RegisterScaledProduct(const Registrar& registrar) {
  registrar.DeviceKernel("scaled_matmul", kDevice, 6, kKernel<ScaledMatmul>, 0, kEveryDType);
}

}  // namespace keyrail::cpu
