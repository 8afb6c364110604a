// Cuts a tensor and its result into the lines along one axis.
#pragma once

#include "plugins/cpu/common/libraries.h"
#include "plugins/cpu/common/staging.h"

namespace keyrail::cpu {

// The two tensors have one shape, except perhaps along the axis. They are seen as stacks of
// matrices with a row for each line.
class Lines {
 public:
  Lines(const KrTensor* out, const KrTensor* in, int axis) {
    for (int i = 0; i < RankOf(in); ++i) {
      if (i != axis) outer_.Push({in->dl.shape[i], {ByteStride(out, i), ByteStride(in, i)}});
    }
    outer_.Coalesce();
    const Axis<2> rows = outer_.TakeInnermost();
    const auto first = [&](const KrTensor* tensor, int64_t row_stride) {
      const bool scalar = RankOf(tensor) == 0;
      return Matrix{DataOf<std::byte>(tensor),
                    DTypeOf(tensor),
                    rows.size,
                    scalar ? 1 : tensor->dl.shape[axis],
                    row_stride,
                    scalar ? 0 : ByteStride(tensor, axis)};
    };
    to_ = first(out, rows.strides[0]);
    from_ = first(in, rows.strides[1]);
  }

  // The first matrix of each stack.
  const Matrix& to() const { return to_; }
  const Matrix& from() const { return from_; }

  // Calls `body(to, from, out_scratch, in_scratch)` on threads, for up to `height` lines at a time.
  // `cost` is the work for one element.
  template <typename Body>
  void ForEachBlock(int64_t height, int cost, const Body& body) const {
    height = std::min(height, to_.rows);
    const int64_t blocks = CeilDiv(to_.rows, height);
    ParallelFor(outer_.count() * blocks, height * to_.cols * cost, [&](int64_t begin, int64_t end) {
      Scratch out_scratch;
      Scratch in_scratch;
      for (int64_t i = begin; i < end; ++i) {
        const auto [to_out, to_in] = outer_.OffsetsAt(i / blocks);
        const int64_t first = i % blocks * height;
        body(to_.Shifted(to_out).Rows(first, height), from_.Shifted(to_in).Rows(first, height),
             out_scratch, in_scratch);
      }
    });
  }

  // Calls `body(out, in, count)` on threads for each line, as dense runs of the given dtypes.
  template <typename Body>
  void ForEach(KrDType out_dtype, KrDType in_dtype, int cost, const Body& body) const {
    // Strided lines are staged several at a time, so as to use the whole of each cache line.
    const bool strided = !to_.HasDenseRows() || !from_.HasDenseRows();
    const int64_t fewest = strided ? std::clamp<int64_t>(256 * 1024 / to_.cols, 1, 16) : 1;
    ForEachBlock(
        std::max(fewest, 2048 / to_.cols), cost,
        [&](const Matrix& to, const Matrix& from, Scratch& out_scratch, Scratch& in_scratch) {
          const Matrix x = StageInput(from, in_dtype, in_scratch);
          const Matrix y = StageOutput(to, out_dtype, out_scratch);
          for (int64_t row = 0; row < y.rows; ++row) body(y.At(row), x.At(row), y.cols);
          FinishOutput(to, y);
        });
  }

 private:
  Nest<2> outer_;
  Matrix to_;
  Matrix from_;
};

}  // namespace keyrail::cpu
