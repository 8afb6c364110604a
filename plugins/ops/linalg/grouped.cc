// Matrix products in groups whose sizes are data, as the experts of a mixture need them.

#include "plugins/ops/common/definition.h"
#include "plugins/ops/nn/layers.h"

namespace keyrail::ops {
namespace {

void GroupedMatmulRule(KrCall& call, const KrValue* args, KrValue* results) {
  const Sizes a = ShapeOf(args[0].as.tensor);
  const Sizes b = ShapeOf(args[1].as.tensor);
  const KrTensor* ends = args[2].as.tensor;
  const auto reject = [&](const auto&... why) {
    Fail(KR_ERROR_VALUE, "cannot multiply shapes ", a, " and ", b, " with ends of shape ",
         ShapeOf(ends), ": ", why...);
  };
  if (KindOf(DTypeOf(ends)) != Kind::kSigned) {
    Fail(KR_ERROR_TYPE, "ends must be signed integers, not ", DTypeName(DTypeOf(ends)));
  }
  if (std::min(a.size(), b.size()) != 2 || std::max(a.size(), b.size()) > 3) {
    reject("one must be a matrix, and the other a matrix or a stack of them");
  }
  if (!Require(a.last(1)[0] == b.last(2)[0])) reject("the inner sizes differ");
  if (RankOf(ends) != 1) reject("ends must be a vector");
  const Size groups = ShapeOf(ends)[0];
  SizeVector shape;
  if (a.size() == b.size()) {
    shape.push_back(groups);
  } else if (!Require((a.size() == 3 ? a : b)[0] == groups)) {
    reject("each matrix of the stack needs one end");
  }
  shape.push_back(a.last(2)[0]);
  shape.push_back(b.last(1)[0]);
  MarkPromoted(call, 0b11, LayerType(args, 2));
  results[0] = NewResult(call, call.promoted_dtype, shape);
}

Tensor Column(const Tensor& vector) { return "unsqueeze"_op(vector, 1); }
Tensor Swapped(const Tensor& x) { return "swapaxes"_op(x, -1, -2); }
Tensor SumOfRows(const Tensor& matrix) { return "sum"_op(matrix, Borrow({kr_int(1)})); }

// Cuts each group of rows into tiles of one height, and pads its last tile with zeros. No shape
// then depends on data. A tile is as high as the average group, so there are fewer than two for
// each group, and never more than there are rows. It uses only operators that most devices have.
class Tiles {
 public:
  Tiles(const Tensor& starts, const Tensor& ends, Size rows)
      : ends_(ends), rows_(rows), groups_(ShapeOf(ends.get())[0]) {
    const Size height = (rows + groups_ - 1) / groups_;
    const Size count = Min(rows, 2 * groups_ - 1);
    const Tensor each = Range(groups_);
    const Tensor tiles_in =
        SumOfRows("less"_op("multiply"_op(each, height), Column("subtract"_op(ends, starts))));
    const Tensor tiles_before = SumOfRows("where"_op("less"_op(each, Column(each)), tiles_in, 0));
    const Tensor tiles = Range(count);
    owners_ = GroupsOf(tiles, "add"_op(tiles_before, tiles_in));
    shifts_ = "subtract"_op("multiply"_op(tiles_before, height), starts);
    const Tensor firsts =
        "subtract"_op("multiply"_op(tiles, height), "gather"_op(shifts_, owners_, 0));
    const Tensor sources = "add"_op(Column(firsts), Range(height));
    is_row_ = "less"_op(sources, Column("gather"_op(ends, owners_, 0)));
    sources_ = "where"_op(is_row_, sources, 0);
  }

  // The group of each tile.
  const Tensor& owners() const { return owners_; }

  // From (rows, n) to (tiles, height, n).
  Tensor Cut(const Tensor& matrix) const {
    return "where"_op("unsqueeze"_op(is_row_, 2), "gather"_op(matrix, sources_, 0), 0.0);
  }

  // The other way, with zeros for the rows after the last group.
  Tensor Join(const Tensor& tiles) const {
    const Tensor rows = Range(rows_);
    const Tensor groups = GroupsOf(rows, ends_);
    const Tensor is_grouped = "less"_op(rows, "gather"_op(ends_, groups, 0));
    const Tensor places =
        "where"_op(is_grouped, "add"_op(rows, "gather"_op(shifts_, groups, 0)), 0);
    const Sizes shape = ShapeOf(tiles.get());
    const Tensor padded = Reshaped(tiles, SizeVector{shape[0] * shape[1], shape[2]});
    return "where"_op(Column(is_grouped), "gather"_op(padded, places, 0), 0.0);
  }

 private:
  Tensor Range(Size count) const {
    return "arange"_op(count, kr_none(), 1, kr_none(), ends_->device);
  }
  // What lies beyond all the groups goes with the last.
  Tensor GroupsOf(const Tensor& positions, const Tensor& ends) const {
    return "minimum"_op(SumOfRows("less_equal"_op(ends, Column(positions))), groups_ - 1);
  }

  Tensor ends_;
  Size rows_;
  Size groups_;
  Tensor owners_;
  Tensor shifts_;   // How far each group's rows move down to reach its first tile.
  Tensor sources_;  // The row at each place of each tile.
  Tensor is_row_;   // False for padding.
};

// Checks the ends too.
Tensor StartsOf(const Tensor& ends, Size size) {
  const Tensor each = "arange"_op(ShapeOf(ends.get())[0], kr_none(), 1, kr_none(), ends->device);
  Tensor starts = "where"_op("equal"_op(each, 0), 0, "gather"_op(ends, "subtract"_op(each, 1), 0));
  "check_all"_op.Invoke(
      "bitwise_and"_op("less_equal"_op(starts, ends), "less_equal"_op(ends, size)),
      "ends must never fall, nor leave the axis that they divide, but one is {}", ends);
  return starts;
}

// The groups are rows of `x`, and also of `y` unless that is a stack.
Tensor ByRows(const Tensor& x, const Tensor& y, const Tensor& ends) {
  const Size rows = ShapeOf(x.get())[0];
  const Size groups = ShapeOf(ends.get())[0];
  const bool is_stack = RankOf(y.get()) == 3;
  const Tensor starts = StartsOf(ends, rows);
  if (!Require(rows != 0) || !Require(groups != 0)) {
    const Size cols = ShapeOf(y.get()).last(1)[0];
    const SizeVector shape =
        is_stack ? SizeVector{rows, cols} : SizeVector{groups, ShapeOf(x.get())[1], cols};
    return "zeros"_op(static_cast<KrValue>(SizeList(shape)), kr_dtype(DTypeOf(x.get())), x->device);
  }
  const Tiles tiles(starts, ends, rows);
  if (!is_stack) {
    // A half type is rounded once, after the tiles of a group have been added.
    const Tensor left = CastTo(tiles.Cut(x).get(), Widened(DTypeOf(x.get())));
    const Tensor sums =
        "scatter_add"_op("matmul"_op(Swapped(left), tiles.Cut(y)), tiles.owners(), 0, groups);
    return CastTo(sums.get(), DTypeOf(x.get()));
  }
  // Weights often come transposed, and are quicker to pick as they lie.
  const Tensor weights = Known(StridesOf(y.get())[1] == 1)
                             ? Swapped("gather"_op(Swapped(y), tiles.owners(), 0))
                             : "gather"_op(y, tiles.owners(), 0);
  return tiles.Join("matmul"_op(tiles.Cut(x), weights));
}

Tensor GroupedMatmul(const KrValue* args) {
  const KrDType dtype = LayerType(args, 2);
  const Tensor a = CastTo(args[0].as.tensor, dtype);
  const Tensor b = CastTo(args[1].as.tensor, dtype);
  const Tensor ends = CastTo(args[2].as.tensor, KR_DTYPE_INT64);
  if (RankOf(a.get()) == 3) return "copy"_op(Swapped(ByRows(Swapped(b), Swapped(a), ends)));
  return ByRows(RankOf(b.get()) == 3 ? a : Swapped(a), b, ends);
}

// Each row, column or term is in one group. At most one matrix of a stack is read for each of them.
Cost GroupedMatmulCost(const KrValue* args, const KrValue* results) {
  const double rows = SizeAlong(args[0], -2);
  const double cols = SizeAlong(args[1], -1);
  const auto bytes_read = [&](const KrValue& x, double members) {
    const bool is_stack = RankOf(x.as.tensor) == 3;
    return BytesIn(x) * (is_stack ? std::min(members / std::max(SizeAlong(x, 0), 1.0), 1.0) : 1);
  };
  return {.matrix_flops = 2 * rows * SizeAlong(args[0], -1) * cols,
          .bytes = bytes_read(args[0], cols) + bytes_read(args[1], rows) + BytesIn(args[2]) +
                   BytesIn(results[0])};
}

}  // namespace

void DefineGroupedProducts(const Registrar& registrar) {
  Define(registrar,
         {.schema = "grouped_matmul(Tensor x1, Tensor x2, Tensor ends) -> Tensor",
          .doc = "One matrix product for each group `g`, which is the slice `s` from `ends[g - "
                 "1]`, or 0, to `ends[g]`. If `x2` is a stack of matrices, `result[s] = x1[s] @ "
                 "x2[g]`. If `x1` is, `result[:, s] = x1[g] @ x2[:, s]`. If neither is, `result[g] "
                 "= x1[:, s] @ x2[s]`. What lies after the last group is ignored, and gives zeros. "
                 "Ends that fall, or leave the axis, are an error. PyTorch's `grouped_mm`.",
          .tags = KR_OP_CHECKS_DATA,
          .rule = kKernel<GroupedMatmulRule>,
          .decomposition = kReturns<GroupedMatmul>,
          .cost = GroupedMatmulCost,
          .autocast = Autocast::kHalf,
          .python = "nn"});
}

}  // namespace keyrail::ops
