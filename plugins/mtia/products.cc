// The matrix engines: matmul and linear. The host's threads share the processing elements.
#include <memory>
#include <vector>

#include "libs/per_thread/per_thread.h"
#include "libs/threads/thread_pool.h"
#include "plugins/mtia/kernels.h"

namespace keyrail::mtia {
namespace {

// Strides in elements, of a and of b.
using Axis = strided::Axis<2>;

constexpr int64_t kFewRows = 4;
// What a processing element holds at a time, with room for 8 bytes an element.
constexpr int64_t kTileRows = 96;
constexpr int64_t kTileDepth = 192;
constexpr int64_t kTileCols = 64;

struct LocalMemory {
  int64_t a[kTileRows * kTileDepth];
  int64_t b[kTileDepth * kTileCols];
  int64_t c[kTileRows * kTileCols];
};
static_assert(sizeof(LocalMemory) <= kLocalBytes);

// c = a b + bias. The bias has the shape of c, or no data.
struct Operands {
  Matrix c, a, b, bias;
};

void MultiplyTile(const Operands& tile, KrDType dtype, LocalMemory& local) {
  const loops::ProductLoops& engine = ActiveLoops().product[dtype];
  const Matrix c = StandIn(tile.c, dtype, local.c);
  tile.bias.data != nullptr ? CopyMatrix(c, tile.bias) : loops::FillWithZeros(c);
  ForEachPiece(0, tile.a.cols, kTileDepth, [&](int64_t k, int64_t depth) {
    const Matrix a = Staged(tile.a.Cols(k, depth), dtype, local.a);
    const Matrix b = Matrix::Dense(local.b, dtype, depth, c.cols);
    CopyMatrix(b, tile.b.Rows(k, depth));
    engine.panel != nullptr ? engine.panel(c, a, b, true, {}) : engine.general(c, a, b, true);
  });
  WriteBack(tile.c, c);
}

// With few rows, b streams past the engines once. The grid's columns split the depth, and their
// sums are added on the way out; or, if b lies by columns, the whole grid splits those.
void Stream(const Operands& all) {
  const auto& [c, a, b, bias] = all;
  const loops::ProductLoops& engine = ActiveLoops().product[KR_DTYPE_FLOAT32];
  const bool biased = bias.data != nullptr;
  if (!b.HasDenseRows()) {
    if (biased) CopyMatrix(c, bias);
    const int64_t width = CeilDiv(c.cols, kProcessingElements);
    return threads::ParallelFor(
        CeilDiv(c.cols, width), width * b.rows, [&](int64_t i, int64_t end) {
          const int64_t count = (end - i) * width;
          engine.stream_columns(c.Cols(i * width, count), a, b.Cols(i * width, count), biased);
        });
  }
  const int64_t depth = CeilDiv(b.rows, kGridSide);
  const int64_t parts = CeilDiv(b.rows, depth);
  const int64_t area = c.rows * c.cols;
  const auto sums = std::make_unique_for_overwrite<float[]>(parts * area);
  threads::ParallelFor(parts, depth * c.cols, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      const Matrix sum = Matrix::Dense(&sums[i * area], c.dtype, c.rows, c.cols);
      if (i == 0 && biased) CopyMatrix(sum, bias);
      engine.stream_rows(sum, a.Cols(i * depth, depth), b.Rows(i * depth, depth), i == 0 && biased);
    }
  });
  ActiveLoops()
      .fold(loops::Fold::kSum, c.dtype)
      .columns(Matrix::Dense(sums.get(), c.dtype, parts, area), 0, {c.data, nullptr});
}

// The axes of the batch follow it.
struct Multiply {
  Buffer a;
  Buffer b;
  Buffer bias;
  Buffer c;
  int64_t rows;
  int64_t depth;
  int64_t cols;
  int64_t batch_rank;
  bool b_by_columns;

  void Run(Chip& chip) const {
    strided::Nest<2> batch;
    for (const Axis& axis : std::span(ArrayAfter<Axis>(this), batch_rank)) batch.Push(axis);
    const Matrix left = a.Read(chip), right = b.Read(chip), result = c.Write(chip);
    Matrix terms = bias.Read(chip);
    terms.rows = rows;
    terms.row_stride = 0;
    const auto product = [&](int64_t index) -> Operands {
      const auto [to_a, to_b] = batch.OffsetsAt(index);
      std::byte* start = right.At(0, to_b);
      return {Matrix::Dense(result.At(0, index * rows * cols), c.dtype, rows, cols),
              Matrix::Dense(left.At(0, to_a), a.dtype, rows, depth),
              b_by_columns ? Matrix::Dense(start, b.dtype, cols, depth).Transposed()
                           : Matrix::Dense(start, b.dtype, depth, cols),
              terms};
    };
    Count(chip, batch.count());
    const bool streams = rows <= kFewRows && depth > 0 && cols > kTileCols &&
                         a.dtype == KR_DTYPE_FLOAT32 && b.dtype == KR_DTYPE_FLOAT32;
    for (int64_t i = 0; streams && i < batch.count(); ++i) Stream(product(i));
    if (streams) return;

    const KrDType dtype = IsInexact(c.dtype) ? KR_DTYPE_FLOAT32 : KR_DTYPE_INT64;
    const int64_t across = CeilDiv(cols, kTileCols);
    const int64_t tiles = across * CeilDiv(rows, kTileRows);
    const int64_t work =
        (depth + 1) * std::min(cols, kTileCols) * (1 + std::min(rows, kTileRows) / 8);
    threads::ParallelFor(batch.count() * tiles, work, [&](int64_t begin, int64_t end) {
      LocalMemory& local = PerThread<LocalMemory>();
      for (int64_t i = begin; i < end; ++i) {
        const Operands all = product(i / tiles);
        const int64_t row = i % tiles / across * kTileRows;
        const int64_t col = i % across * kTileCols;
        MultiplyTile({all.c.Block(row, col, kTileRows, kTileCols), all.a.Rows(row, kTileRows),
                      all.b.Cols(col, kTileCols),
                      bias.present() ? all.bias.Block(row, col, kTileRows, kTileCols) : Matrix{}},
                     dtype, local);
      }
    });
  }

 private:
  // The engines work on whole blocks, which are dealt out evenly.
  void Count(Chip& chip, int64_t batches) const {
    const KrDType dtype = a.dtype == b.dtype ? a.dtype : c.dtype;
    const int64_t side = MatrixRate(dtype) > kSimdRate ? kMatrixBlock : 1;
    const int64_t blocks =
        batches * CeilDiv(rows, side) * CeilDiv(cols, side) * CeilDiv(depth, side);
    chip.CountMatrix(dtype, 2 * batches * rows * depth * cols,
                     2 * side * side * side * CeilDiv(blocks, kProcessingElements));
  }
};

void LaunchMatmul(KrCall& call, const KrValue* args, KrValue* results) {
  const KrTensor* a = args[0].as.tensor;
  const KrTensor* b = args[1].as.tensor;
  const KrTensor* c = results[0].as.tensor;
  Multiply command = {.a = Buffer::Of(a), .b = Buffer::Of(b), .c = Buffer::Of(c)};
  command.rows = RankOf(a) > 1 ? a->dl.shape[RankOf(a) - 2] : 1;
  command.depth = a->dl.shape[RankOf(a) - 1];
  command.cols = RankOf(b) > 1 ? b->dl.shape[RankOf(b) - 1] : 1;
  const int rank = std::max({RankOf(a), RankOf(b), 2});
  strided::Nest<2> batch;
  for (int i = 0; i < rank - 2; ++i) {
    batch.Push({c->dl.shape[i],
                {strided::BroadcastStride(a, i, rank) / a->itemsize,
                 strided::BroadcastStride(b, i, rank) / b->itemsize}});
  }
  batch.Coalesce();
  // Batches that share b are just more rows.
  if (batch.rank() > 0 && batch[batch.rank() - 1].strides[1] == 0) {
    command.rows *= batch.TakeInnermost().size;
  }
  command.batch_rank = batch.rank();
  Launch(call, command, std::span(&batch[0], batch.rank()));
}

void LaunchLinear(KrCall& call, const KrValue* args, KrValue* results) {
  const KrTensor* weight = args[1].as.tensor;
  const Buffer c = Buffer::Of(results[0]);
  const int64_t cols = weight->dl.shape[0];
  Launch(call, Multiply{Buffer::Of(args[0]), Buffer::Of(weight), Buffer::Of(args[2]), c,
                        c.count / cols, weight->dl.shape[1], cols, 0, IsContiguous(weight)});
}

// A weight that is the transpose of a contiguous matrix is that matrix to the engine. Making it
// contiguous would copy it at every call.
void LaunchLinearAsItLies(KrCall& call, const KrValue* args, KrValue* results) {
  const DLTensor& weight = args[1].as.tensor->dl;
  const bool suits = IsContiguous(args[1].as.tensor) ||
                     (weight.strides[0] == 1 && weight.strides[1] == weight.shape[0]);
  if (!suits || !IsContiguous(args[0].as.tensor) ||
      (args[2].tag != KR_NONE && !IsContiguous(args[2].as.tensor))) {
    Fail(KR_ERROR_DECLINED, "mtia takes only contiguous tensors");
  }
  LaunchLinear(call, args, results);
}

}  // namespace

void RegisterProducts(const Registrar& registrar) {
  // int32 is for the bias and the result of a quantised layer.
  constexpr uint64_t kDTypes =
      kFloatDTypes | KR_DTYPE_BIT(KR_DTYPE_INT8) | KR_DTYPE_BIT(KR_DTYPE_INT32);
  constexpr uint32_t kFlags = KR_KERNEL_CONTIGUOUS | KR_KERNEL_RAW_OPERANDS;
  registrar.DeviceKernel("matmul", kDevice, 2, kKernel<LaunchMatmul>, kFlags, kDTypes);
  registrar.DeviceKernel("linear", kDevice, 3, kKernel<LaunchLinear>, kFlags, kDTypes);
  registrar.DeviceKernel("linear", kDevice, 3, kKernel<LaunchLinearAsItLies>,
                         KR_KERNEL_RAW_OPERANDS, kDTypes);
}

}  // namespace keyrail::mtia
