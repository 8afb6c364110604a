// Runs a Tail.
#include "plugins/cpu/network/tail.h"

namespace keyrail::cpu::network {
namespace {

// Of the piece of a block that goes through all stages before the next does.
constexpr int64_t kPieceElements = 2048;

void MapRows(MapLoop loop, const Matrix& out, std::span<const Matrix> in) {
  uint32_t repeated = 0;
  bool is_one_run = out.IsDense();
  for (size_t k = 0; k < in.size(); ++k) {
    repeated |= (in[k].col_stride == 0 ? 1U : 0U) << k;
    is_one_run &= in[k].col_stride == 0 ? in[k].row_stride == 0 : in[k].IsDense();
  }
  for (int64_t row = 0; row < (is_one_run ? 1 : out.rows); ++row) {
    const void* runs[4];
    for (size_t k = 0; k < in.size(); ++k) runs[k] = in[k].At(row);
    loop(out.At(row), runs, repeated, is_one_run ? out.rows * out.cols : out.cols);
  }
}

}  // namespace

BoundTail::BoundTail(const Tail& tail, KrTensor* const* tensors)
    : tail_(tail),
      tensors_(tensors),
      stride_(CeilDiv(tail.grid.cols, kFewestCols) * kFewestCols),
      factors_(NewFloats((2 * std::ssize(tail.stages) + 1) * stride_, scratch_)) {
  float* const spare = factors_ + 2 * std::ssize(tail.stages) * stride_;
  float* scale = factors_;
  for (const Tail::Stage& stage : tail.stages) {
    if (stage.kind == Tail::Stage::Kind::kFinish) FoldFactors(stage, scale, scale + stride_, spare);
    scale += 2 * stride_;
  }
}

Matrix BoundTail::Find(const Tail::Source& source, const Block& block) const {
  if (source.kind == Tail::Source::Kind::kNumber) {
    return FloatMatrix(&source.number, block.rows.size(), block.cols.size(), 0, 0);
  }
  const auto [image, row, col] = source.strides;
  const int64_t first = block.rows.begin;
  const int64_t offset =
      tail_.is_flat ? first * row : first / tail_.grid.rows * image + first % tail_.grid.rows * row;
  return FloatMatrix(DataOf<float>(tensors_[source.index]) + offset + block.cols.begin * col,
                     block.rows.size(), block.cols.size(), row, col);
}

const float* BoundTail::VectorOf(const Tail::Source& source, Scratch& scratch) const {
  if (source.kind == Tail::Source::Kind::kNone) return nullptr;
  return StageInput(Find(source, {{0, 1}, {0, tail_.grid.cols}}), kFloat, scratch).At<float>(0);
}

void BoundTail::FoldFactors(const Tail::Stage& stage, float* scale, float* shift,
                            float* spare) const {
  using enum Tail::Factor::Kind;
  const int64_t cols = tail_.grid.cols;
  const auto apply = [&](Map op, float* out, const float* a, const float* b,
                         uint32_t repeated = 0) {
    const void* in[] = {a, b};
    ActiveLoops().map(op, kFloat)(out, in, repeated, cols);
  };
  const float ends[] = {1, -0.0F};
  CopyMatrix(FloatMatrix(scale, 2, cols, shift - scale), FloatMatrix(ends, 2, cols, 1, 0));
  Scratch scratch;
  for (const Tail::Factor& factor : stage.factors) {
    const float* operand = VectorOf(factor.operand, scratch);
    if (factor.kind == kAdd || factor.kind == kSubtract) {
      apply(factor.kind == kAdd ? Map::kAdd : Map::kSubtract, shift, shift, operand);
      continue;
    }
    if (factor.kind == kDivideByRoot) {
      apply(Map::kAdd, spare, operand, &factor.eps, 0b10);
      apply(Map::kSqrt, spare, spare, nullptr);
      apply(Map::kDivide, spare, &ends[0], spare, 0b01);
      operand = spare;
    }
    apply(Map::kMultiply, scale, scale, operand);
    apply(Map::kMultiply, shift, shift, operand);
  }
  const bool is_exact =
      stage.factors.empty() || (stage.factors.size() == 1 && stage.factors[0].kind == kAdd);
  if (!is_exact && !(loops_.are_finite(scale, cols) && loops_.are_finite(shift, cols))) {
    Fail(KR_ERROR_DECLINED, "a factor of the epilogue is not finite");
  }
}

tiles::Output BoundTail::OutputOf(size_t index, const Matrix& to, const Block& block,
                                  Space& space) const {
  const Tail::Stage& stage = tail_.stages[index];
  const float* scale = factors_ + 2 * index * stride_ + block.cols.begin;
  tiles::Rows residual = {};
  if (stage.residual.kind != Tail::Source::Kind::kNone) {
    residual = RowsOf(StageInput(Find(stage.residual, block), kFloat, space.operands[0]));
  }
  return {to.At<float>(0), to.row_stride / kFloatBytes,
          scale,           scale + stride_,
          residual.first,  residual.stride,
          stage.low,       stage.high};
}

void BoundTail::RunLaterStages(const Matrix& results, const Block& block, Space& space) const {
  using enum Tail::Stage::Kind;
  const int64_t count = std::ssize(tail_.stages);
  const int64_t height = std::clamp<int64_t>(kPieceElements / results.cols, 1, results.rows);
  const Matrix room = NewMatrix(kFloat, (count - 2) * height, results.cols, space.stages);
  for (int64_t row = 0; row < results.rows; row += height) {
    // The first stage's results stay in place until the last one's replace them.
    const Matrix ends = results.Rows(row, height);
    const Block piece = {{block.rows.begin + row, block.rows.begin + row + ends.rows}, block.cols};
    const auto made_by = [&](int64_t stage) {
      return stage == 0 || stage == count - 1 ? ends : room.Rows((stage - 1) * height, ends.rows);
    };
    for (int64_t index = 1; index < count; ++index) {
      const Tail::Stage& stage = tail_.stages[index];
      const Matrix out = made_by(index);
      if (stage.kind == kFinish) {
        loops_.finish(OutputOf(index, out, piece, space), RowsOf(made_by(stage.inputs[0].index)),
                      out.cols);
      } else if (stage.kind == kLayerNorm) {
        const Matrix in = made_by(stage.inputs[0].index);
        const float* weight = VectorOf(stage.inputs[1], space.operands[1]);
        const float* bias = VectorOf(stage.inputs[2], space.operands[2]);
        const auto normalize = ActiveLoops().layer[kFloat].layer_norm;
        for (int64_t i = 0; i < out.rows; ++i) {
          normalize(out.At(i), in.At(i), weight, bias, stage.eps, out.cols);
        }
      } else {
        Matrix in[4];
        for (size_t k = 0; k < stage.inputs.size(); ++k) {
          const Tail::Source& source = stage.inputs[k];
          in[k] = source.kind == Tail::Source::Kind::kStage ? made_by(source.index)
                                                            : Find(source, piece);
          if (in[k].col_stride != 0) in[k] = StageInput(in[k], kFloat, space.operands[k]);
        }
        MapRows(stage.loop, out, {in, stage.inputs.size()});
      }
    }
  }
}

}  // namespace keyrail::cpu::network
