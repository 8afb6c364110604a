#include "plugins/cpu/index/blocks.h"

#include "plugins/cpu/common/libraries.h"

namespace keyrail::cpu {

void ForEachBlock(const KrTensor* out, const KrTensor* in, Sizes steps, KrDType dtype, int cost,
                  const std::function<void(const Block&)>& compute) {
  const KrTensor* source = in != nullptr ? in : out;
  Nest<3> outer;
  for (int i = 0; i < RankOf(out); ++i) {
    outer.Push({out->dl.shape[i], {ByteStride(out, i), ByteStride(source, i), steps[i].raw()}});
  }
  outer.Coalesce();
  const Axis<3> cols = outer.TakeInnermost();
  const Axis<3> rows = outer.TakeInnermost();
  const auto matrix = [&](const KrTensor* tensor, int operand) {
    return Matrix{DataOf<std::byte>(tensor), DTypeOf(tensor),      rows.size, cols.size,
                  rows.strides[operand],     cols.strides[operand]};
  };
  const Matrix to = matrix(out, 0);
  const Matrix from = matrix(source, 1);

  // Strided rows go several at a time, so as to use the whole of each cache line.
  const int64_t fewest = to.HasDenseRows() && from.HasDenseRows() ? 1 : 16;
  const int64_t width = std::min(cols.size, kBlockElements / std::min(rows.size, fewest));
  const int64_t height = std::min(rows.size, kBlockElements / width);
  const int64_t across = CeilDiv(cols.size, width);
  const int64_t blocks = across * CeilDiv(rows.size, height);
  ParallelFor(outer.count() * blocks, height * width * cost, [&](int64_t begin, int64_t end) {
    Scratch in_scratch;
    Scratch out_scratch;
    for (int64_t i = begin; i < end; ++i) {
      const auto [to_out, to_in, index] = outer.OffsetsAt(i / blocks);
      const int64_t row = i % blocks / across * height;
      const int64_t col = i % across * width;
      const Matrix target = to.Shifted(to_out).Block(row, col, height, width);
      const Matrix given = from.Shifted(to_in).Block(row, col, height, width);
      const Block block = {StageOutput(target, dtype, out_scratch),
                           in != nullptr ? StageInput(given, dtype, in_scratch) : Matrix{},
                           index + row * rows.strides[2] + col * cols.strides[2], rows.strides[2],
                           cols.strides[2]};
      compute(block);
      FinishOutput(target, block.out);
    }
  });
}

}  // namespace keyrail::cpu
