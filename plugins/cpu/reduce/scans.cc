// Kernels of the running sum and the running product.
#include <vector>

#include "libs/loops/running_sum.h"
#include "plugins/cpu/common/lines.h"
#include "plugins/cpu/kernels.h"
#include "plugins/cpu/pointwise/map.h"
#include "plugins/cpu/reduce/running.h"

namespace keyrail::cpu {
namespace {

constexpr int64_t kTileArea = 4096;  // In elements.
constexpr int64_t kMaxSideBySide = 1024;
constexpr int64_t kFewLines = 8;

// Carries a block of lines forward by one tile, which has dense rows. `states` holds one for each
// line, and is empty at the first tile.
template <typename State, typename T>
void ScanRows(const Matrix& out, const Matrix& in, std::vector<State>& states) {
  const int64_t first = states.empty() ? 1 : 0;
  const int64_t count = in.cols;
  for (int64_t row = 0; row < in.rows; ++row) {
    T* y = out.At<T>(row);
    const T* x = in.At<T>(row);
    if (first == 1) y[0] = states.emplace_back(x[0]).value();
    State state = states[row];
    if constexpr (std::is_same_v<State, Total<float>>) {
      state.sum = RunningSum(y + first, x + first, count - first, state.sum);
    } else {
      for (int64_t i = first; i < count; ++i) {
        state.Take(x[i]);
        y[i] = state.value();
      }
    }
    states[row] = state;
  }
}

// The same, for a tile with a column for each line.
template <typename State, typename T>
void ScanColumns(const Matrix& out, const Matrix& in, std::vector<State>& states) {
  const int64_t count = in.cols;
  for (int64_t row = 0; row < in.rows; ++row) {
    T* y = out.At<T>(row);
    const T* x = in.At<T>(row);
    if (states.empty()) {
      states = std::vector<State>(x, x + count);
      std::copy_n(x, count, y);
      continue;
    }
    State* state = states.data();
    if constexpr (std::is_same_v<State, Total<float>>) {
      static_assert(sizeof(State) == sizeof(double));
      AddToRunningSums(y, x, count, &state->sum);
    } else {
      for (int64_t i = 0; i < count; ++i) {
        state[i].Take(x[i]);
        y[i] = state[i].value();
      }
    }
  }
}

// Elements are cast to the result's dtype, and then to `wide`, which is T's.
template <typename State, typename T>
void ScanLines(const Lines& lines, KrDType wide, std::byte* initial) {
  const Matrix& all = lines.from();
  const bool side_by_side =
      all.rows >= kFewLines &&
      (all.cols < kFewLines || std::abs(all.row_stride) < std::abs(all.col_stride));
  // Blocks that lie side by side do not change one another's results, whatever their width. But the
  // processor reads ahead of a narrow one, and takes from another thread the lines that it writes.
  const int64_t height = side_by_side
                             ? std::clamp<int64_t>(all.rows / NumThreads(), 512, kMaxSideBySide)
                             : std::max<int64_t>(1, kTileArea / lines.to().cols);
  const auto block = [&](Matrix to, const Matrix& from, Scratch& out_scratch, Scratch& in_scratch) {
    if (initial != nullptr) {
      CopyMatrix(to.Cols(0, 1), {initial, to.dtype, to.rows, 1, 0, 0});
      to = to.Cols(1, from.cols);
    }
    const int64_t depth = side_by_side ? kTileArea / to.rows : kTileArea;
    const auto tile = [&](const Matrix& m, int64_t col) {
      return side_by_side ? m.Cols(col, depth).Transposed() : m.Cols(col, depth);
    };
    std::vector<State> states;
    Scratch cast;
    for (int64_t col = 0; col < from.cols; col += depth) {
      Matrix source = tile(from, col);
      if (source.dtype != to.dtype) source = DenseCopy(source, to.dtype, cast);
      const Matrix target = tile(to, col);
      const Matrix y = StageOutput(target, wide, out_scratch);
      (side_by_side ? ScanColumns<State, T>
                    : ScanRows<State, T>)(y, StageInput(source, wide, in_scratch), states);
      FinishOutput(target, y);
    }
  };
  lines.ForEachBlock(height, /*cost=*/2, block);
}

template <template <typename> typename State, int kIdentity>
void Cumulative(KrCall&, const KrValue* args, KrValue* results) {
  const KrTensor* in = args[0].as.tensor;
  const KrTensor* out = results[0].as.tensor;
  if (in->numel == 0) return CopyTensor(out, kr_int(kIdentity));
  alignas(16) std::byte identity[16];
  StoreElement(kr_int(kIdentity), DTypeOf(out), identity);
  const Lines lines(out, in, args[1].tag == KR_NONE ? 0 : AxisOf(args[1], in));
  VisitAccumulator(DTypeOf(out), [&]<typename T>(KrDType wide) {
    ScanLines<State<T>, T>(lines, wide, args[3].as.i != 0 ? identity : nullptr);
  });
}

}  // namespace

void RegisterScans(const Registrar& registrar) {
  constexpr uint32_t kFlags = KR_KERNEL_RAW_OPERANDS | KR_KERNEL_STRIDED_RESULTS;
  registrar.DeviceKernel("cumulative_sum", kDevice, 4, kKernel<Cumulative<Total, 0>>, kFlags);
  registrar.DeviceKernel("cumulative_prod", kDevice, 4, kKernel<Cumulative<RunningProduct, 1>>,
                         kFlags);
}

}  // namespace keyrail::cpu
