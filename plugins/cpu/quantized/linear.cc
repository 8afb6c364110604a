// The kernel of quantized_linear. Where it can, it rounds the input to 16-bit integers, and
// multiplies the codes as they are. Otherwise it unpacks a few of the weight's rows at a time.
#include <optional>

#include "libs/loops/dots/dots.h"
#include "libs/loops/quantize.h"
#include "plugins/cpu/common/workspaces.h"
#include "plugins/cpu/kernels.h"
#include "plugins/cpu/matmul/multiply.h"
#include "plugins/cpu/nn/dense.h"

namespace keyrail::cpu {
namespace {

// The rounded inputs of a task stay in the second-level cache, and repay the making of its panels.
constexpr int64_t kTaskRows = 264;
constexpr int64_t kTaskCols = 64;

// out = x (codes * scales + offsets)^T + bias. The offsets and the bias may have no data.
struct Layer {
  Matrix out;
  Matrix x;
  dots::Weights w;
  Matrix offsets;
  Matrix bias;

  Layer Block(int64_t row, int64_t col, int64_t rows, int64_t cols) const {
    return {out.Block(row, col, rows, cols), x.Rows(row, rows), w.Rows(col, cols),
            offsets.Rows(col, cols), bias.Block(row, col, rows, cols)};
  }
};

struct Workspace {
  Multiplier multiplier;
  Scratch weights;
  Scratch result;
};

// Calls `task(workspace, block, its first row)` for each block of the result.
template <typename Task>
void ForEachBlock(const Layer& layer, int64_t width, const Task& task) {
  const int64_t across = CeilDiv(layer.out.cols, width);
  const int64_t height = EvenPart(layer.out.rows, kTaskRows, 6);
  ParallelForEach<Workspace>(
      across * CeilDiv(layer.out.rows, height), ProductWork(height, layer.x.cols, width),
      [&](Workspace& space, int64_t i) {
        const int64_t row = i / across * height;
        task(space, layer.Block(row, i % across * width, height, width), row);
      });
}

// An input as the loops on codes take it.
struct Rounded {
  dots::Inputs inputs;
  Matrix sums;  // Of each group, if there are offsets.

  Rounded Rows(int64_t row, int64_t rows) const {
    return {inputs.Rows(row, rows), sums.Rows(row, rows)};
  }
};

// Nothing if the input is too tiny to round, or not finite.
std::optional<Rounded> Round(const Layer& layer, Scratch (&memory)[3]) {
  const Matrix& x = layer.x;
  const Rounded rounded = {{NewPanels(KR_DTYPE_INT16, x.rows, x.cols, memory[0]),
                            NewMatrix(KR_DTYPE_FLOAT32, x.rows, x.cols / dots::kRun, memory[1])},
                           NewMatrix(KR_DTYPE_FLOAT32, x.rows, layer.offsets.cols, memory[2])};
  const Matrix& sums = rounded.sums;
  std::atomic<bool> is_ordinary = true;
  ParallelFor(x.rows, x.cols, [&](int64_t begin, int64_t end) {
    Scratch scratch;
    for (int64_t row = begin; row < end; ++row) {
      const Matrix wide = StageInput(x.Rows(row, 1), KR_DTYPE_FLOAT32, scratch);
      if (!dots::RoundInputs(rounded.inputs.Rows(row, 1), wide)) is_ordinary = false;
      if (sums.cols == 0) continue;
      const Matrix groups = Matrix::Dense(wide.data, sums.dtype, sums.cols, x.cols / sums.cols);
      ActiveLoops().fold(Fold::kSum, sums.dtype).rows(groups, 0, {sums.At(row), nullptr});
    }
  });
  return is_ordinary ? std::optional(rounded) : std::nullopt;
}

void MultiplyFewRows(const Layer& layer, const Rounded& a) {
  const dots::Weights& w = layer.w;
  Scratch scratch[2];
  const Matrix c = StageOutput(layer.out, KR_DTYPE_FLOAT32, scratch[0]);
  const bool adds = layer.offsets.data != nullptr || layer.bias.data != nullptr;
  if (layer.offsets.data != nullptr) {
    MultiplyBatch({c, a.sums, layer.offsets.Transposed(), layer.bias}, {});
  } else if (adds) {
    CopyMatrix(c, layer.bias);
  }
  void* spread = scratch[1].Get(dots::SpreadBytes(c.rows, w));
  dots::Spread(spread, a.inputs, w);
  const int64_t places = dots::PlacesOf(w);
  const int64_t work = CeilDiv(c.cols, places) * w.codes.cols * c.rows;
  ParallelFor(places, work, [&](int64_t begin, int64_t end) {
    dots::StreamWeights(c, spread, w, adds, begin, end);
  });
  FinishOutput(layer.out, c);
}

void MultiplyManyRows(const Layer& layer, const Rounded& rounded) {
  ForEachBlock(layer, kTaskCols, [&](Workspace& space, const Layer& block, int64_t row) {
    const Rounded a = rounded.Rows(row, block.x.rows);
    const Matrix c = StageOutput(block.out, KR_DTYPE_FLOAT32, space.result);
    const bool adds = block.offsets.data != nullptr || block.bias.data != nullptr;
    if (adds) space.multiplier.Run({c, a.sums, block.offsets.Transposed(), block.bias});
    dots::MultiplyQuantized(c, a.inputs, block.w, adds, space.weights.Get(dots::kPanelBytes));
    FinishOutput(block.out, c);
  });
}

Matrix AsOneRow(const Matrix& dense) {
  return Matrix::Dense(dense.data, dense.dtype, 1, dense.rows * dense.cols);
}

void MultiplyUnpacked(const Layer& layer) {
  const int64_t width = layer.x.rows <= kFewRows ? 16 : kTaskCols;
  ForEachBlock(layer, width, [](Workspace& space, const Layer& block, int64_t /*row*/) {
    const dots::Weights& w = block.w;
    const Matrix floats = NewMatrix(KR_DTYPE_FLOAT32, w.codes.rows, w.depth(), space.weights);
    DequantizeRun(floats.At<float>(0),
                  {w.codes.data, AsOneRow(w.scales), AsOneRow(block.offsets), w.bits,
                   w.depth() / w.scales.cols},
                  0, floats.rows * floats.cols);
    space.multiplier.Run({block.out, block.x, floats.Transposed(), block.bias});
  });
}

// A contiguous tensor's strides may be anything along an axis of one element.
Matrix DenseMatrix(const KrValue& x) { return RowsOf(x.as.tensor, x.as.tensor->dl.shape[1]); }

void QuantizedLinear(KrCall& /*call*/, const KrValue* args, KrValue* results) {
  if (args[1].as.tensor->numel == 0) LeaveToDecomposition("an empty weight");
  const dots::Weights w = {DenseMatrix(args[1]), DenseMatrix(args[2]),
                           static_cast<int>(args[3].as.i)};
  const Matrix out = RowsOf(results[0].as.tensor, w.codes.rows);
  const Layer layer = {
      out, RowsOf(args[0].as.tensor, w.depth()), w,
      args[4].tag != KR_NONE ? DenseMatrix(args[4]) : Matrix{},
      args[5].tag != KR_NONE ? RepeatedRow(args[5].as.tensor, out.rows) : Matrix{}};
  const bool may_round =
      ComputeDType(out.dtype) == KR_DTYPE_FLOAT32 && w.depth() / w.scales.cols % dots::kRun == 0;
  Scratch memory[3];
  // So many rows at a time that working memory does not grow with the input.
  const int64_t height = EvenPart(out.rows, 4 * kTaskRows, 6);
  for (int64_t row = 0; row < out.rows; row += height) {
    const Layer part = layer.Block(row, 0, height, out.cols);
    if (const auto rounded = may_round ? Round(part, memory) : std::nullopt) {
      (part.x.rows <= kFewRows ? MultiplyFewRows : MultiplyManyRows)(part, *rounded);
    } else {
      MultiplyUnpacked(part);
    }
  }
}

}  // namespace

void RegisterQuantizedProducts(const Registrar& registrar) {
  registrar.DeviceKernel("quantized_linear", kDevice, 6, kKernel<QuantizedLinear>,
                         KR_KERNEL_RAW_OPERANDS | KR_KERNEL_CONTIGUOUS);
}

}  // namespace keyrail::cpu
