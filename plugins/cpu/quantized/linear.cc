// The kernel of quantized_linear. It rounds the input to 16-bit integers, so that it can multiply
// the codes as they are.
#include "libs/loops/dots/dots.h"
#include "plugins/cpu/common/workspaces.h"
#include "plugins/cpu/kernels.h"
#include "plugins/cpu/matmul/multiply.h"
#include "plugins/cpu/nn/dense.h"

namespace keyrail::cpu {
namespace {

// The rounded inputs of a task stay in the second-level cache, and repay the making of its panels.
constexpr int64_t kTaskRows = 264;
constexpr int64_t kTaskCols = 64;

// A contiguous tensor's strides may be anything along an axis of one element.
Matrix DenseMatrix(const KrValue& x) { return RowsOf(x.as.tensor, x.as.tensor->dl.shape[1]); }

dots::Inputs RoundedInputs(const Matrix& x, Scratch& numbers, Scratch& scales) {
  const dots::Inputs rounded = {NewPanels(KR_DTYPE_INT16, x.rows, x.cols, numbers),
                                NewMatrix(KR_DTYPE_FLOAT32, x.rows, x.cols / dots::kRun, scales)};
  std::atomic<bool> is_ordinary = true;
  ParallelFor(x.rows, x.cols, [&](int64_t begin, int64_t end) {
    Scratch scratch;
    for (int64_t row = begin; row < end; ++row) {
      const Matrix wide = StageInput(x.Rows(row, 1), KR_DTYPE_FLOAT32, scratch);
      if (!dots::RoundInputs(rounded.Rows(row, 1), wide)) is_ordinary = false;
    }
  });
  if (!is_ordinary) LeaveToDecomposition("an input that is tiny or not finite");
  return rounded;
}

// c = (the sum of each group of inputs) offsets^T + bias
void MultiplyOffsets(const Matrix& c, const Matrix& x, const Matrix& offsets, const Matrix& bias) {
  Scratch scratch[2];
  const Matrix sums = NewMatrix(KR_DTYPE_FLOAT32, x.rows, offsets.cols, scratch[0]);
  for (int64_t row = 0; row < x.rows; ++row) {
    const Matrix wide = StageInput(x.Rows(row, 1), sums.dtype, scratch[1]);
    const Matrix groups = Matrix::Dense(wide.data, sums.dtype, sums.cols, x.cols / sums.cols);
    ActiveLoops().fold(Fold::kSum, sums.dtype).rows(groups, 0, {sums.At(row), nullptr});
  }
  MultiplyBatch({c, sums, offsets.Transposed(), bias}, {});
}

void MultiplyFewRows(const Matrix& c, const dots::Inputs& a, const dots::Weights& w,
                     bool accumulate) {
  Scratch scratch;
  void* spread = scratch.Get(dots::SpreadBytes(c.rows, w));
  dots::Spread(spread, a, w);
  const int64_t places = dots::PlacesOf(w);
  const int64_t work = CeilDiv(c.cols, places) * w.codes.cols * c.rows;
  ParallelFor(places, work, [&](int64_t begin, int64_t end) {
    dots::StreamWeights(c, spread, w, accumulate, begin, end);
  });
}

void MultiplyManyRows(const Matrix& c, const dots::Inputs& a, const dots::Weights& w,
                      bool accumulate) {
  const int64_t across = CeilDiv(c.cols, kTaskCols);
  const int64_t height = EvenPart(c.rows, kTaskRows, 6);
  const auto task = [&](Scratch& panel, int64_t i) {
    const int64_t row = i / across * height;
    const int64_t col = i % across * kTaskCols;
    dots::MultiplyQuantized(c.Block(row, col, height, kTaskCols), a.Rows(row, height),
                            w.Rows(col, kTaskCols), accumulate, panel.Get(dots::kPanelBytes));
  };
  ParallelForEach<Scratch>(across * CeilDiv(c.rows, height),
                           ProductWork(height, w.depth(), kTaskCols), task);
}

void QuantizedLinear(KrCall& /*call*/, const KrValue* args, KrValue* results) {
  const KrTensor* out = results[0].as.tensor;
  if (LayerDType(out) != KR_DTYPE_FLOAT32 || args[1].as.tensor->numel == 0) {
    LeaveToDecomposition("float64, or no weights");
  }
  const dots::Weights w = {DenseMatrix(args[1]), DenseMatrix(args[2]),
                           static_cast<int>(args[3].as.i)};
  if (w.depth() / w.scales.cols % dots::kRun != 0) {
    LeaveToDecomposition("groups that are no multiple of 32");
  }
  const Matrix inputs = RowsOf(args[0].as.tensor, w.depth());
  const Matrix outputs = RowsOf(out, w.codes.rows);
  const bool has_offsets = args[4].tag != KR_NONE;
  const bool has_bias = args[5].tag != KR_NONE;
  Scratch scratch[3];
  // So many rows at a time that working memory does not grow with the input.
  const int64_t height = EvenPart(inputs.rows, 4 * kTaskRows, 6);
  for (int64_t row = 0; row < inputs.rows; row += height) {
    const Matrix x = inputs.Rows(row, height);
    const dots::Inputs a = RoundedInputs(x, scratch[0], scratch[1]);
    const Matrix c = StageOutput(outputs.Rows(row, height), KR_DTYPE_FLOAT32, scratch[2]);
    const Matrix bias = has_bias ? RepeatedRow(args[5].as.tensor, c.rows) : Matrix{};
    if (has_offsets) {
      MultiplyOffsets(c, x, DenseMatrix(args[4]), bias);
    } else if (has_bias) {
      CopyMatrix(c, bias);
    }
    (c.rows <= kFewRows ? MultiplyFewRows : MultiplyManyRows)(c, a, w, has_offsets || has_bias);
    FinishOutput(outputs.Rows(row, height), c);
  }
}

}  // namespace

void RegisterQuantizedProducts(const Registrar& registrar) {
  registrar.DeviceKernel("quantized_linear", kDevice, 6, kKernel<QuantizedLinear>,
                         KR_KERNEL_RAW_OPERANDS | KR_KERNEL_CONTIGUOUS);
}

}  // namespace keyrail::cpu
