#include "plugins/codegen/reduce/row_order.h"

#include <bit>

namespace keyrail::codegen {
namespace {

// Smaller operands are all walked along their rows, so that they share kernels.
constexpr int64_t kFewestElementsAcross = 1 << 14;
// A split costs a launch, so it has at least this many batches for each lane.
constexpr int64_t kFewestBatchesToSplit = 4;
constexpr int64_t kFewestSerialElementsToSplit = 1 << 16;

// The axes of one kind, as a count and their innermost stretch.
struct AxesSummary {
  AxesSummary(const KrLayout& operand, uint64_t dims) {
    Nest<1> nest;
    for (const int dim : AxesByStride(operand, dims)) {
      count *= operand.shape[dim];
      if (operand.strides[dim] != 0) nest.Push({operand.shape[dim], {operand.strides[dim]}});
    }
    nest.Coalesce();
    const strided::Axis<1> innermost = nest.TakeInnermost();
    line = innermost.size;
    if (line > 1) stride = std::abs(innermost.strides[0]);
  }

  int64_t count = 1;
  int64_t line = 1;
  int64_t stride = INT64_MAX;
};

int LanesFor(int64_t count, int most) {
  return static_cast<int>(std::bit_ceil<uint64_t>(std::min<int64_t>(count, most)));
}

}  // namespace

absl::InlinedVector<int, kMaxRank> AxesByStride(const KrLayout& operand, uint64_t dims) {
  absl::InlinedVector<int, kMaxRank> axes;
  for (int dim = 0; dim < operand.ndim; ++dim) {
    if ((dims >> dim & 1) != 0 && operand.shape[dim] > 1) axes.push_back(dim);
  }
  // An axis along which the operand repeats goes outermost.
  std::ranges::sort(axes, std::greater(), [&](int dim) {
    return std::pair(operand.strides[dim] != 0 ? std::abs(operand.strides[dim]) : INT64_MAX, -dim);
  });
  return axes;
}

RowOrder OrderOfRows(const Dialect& dialect, const KrLayout& operand, uint64_t dims) {
  const AxesSummary rows(operand, ~dims);
  const AxesSummary columns(operand, dims);
  const bool is_large = rows.count * columns.count >= kFewestElementsAcross;
  RowOrder order;
  RowForm& form = order.form;
  if (dialect.is_serial()) {
    // Rows that are too short for a vector are worth gathering.
    form.is_across =
        is_large && rows.line >= 8 && (rows.stride < columns.stride || columns.count < 16);
    form.run = form.is_across ? 256 : 2048;
    form.steps = form.is_across ? 8 : 1;
  } else {
    form.is_across = is_large && rows.line >= 4 && rows.stride < columns.stride;
    form.run = IsHalf(operand.dtype) || (is_large && ItemSize(operand.dtype) <= 2) ? 8 : 4;
    form.steps = 4;
  }
  const int64_t tasks =
      form.is_across ? rows.count / rows.line * CeilDiv(rows.line, form.run) : rows.count;
  const int64_t per_batch = form.is_across ? form.steps : form.steps * form.run;
  // Across rows, it is the teams that read neighbouring packs.
  const int fewest_teams = form.is_across ? LanesFor(tasks, std::min(dialect.threads, 32)) : 1;
  order.lanes = LanesFor(CeilDiv(columns.count, per_batch), dialect.threads / fewest_teams);

  const int64_t batches = CeilDiv(columns.count, per_batch * order.lanes);
  const int64_t groups = CeilDiv(tasks, dialect.threads / order.lanes);
  const int64_t task_elements = rows.count * columns.count / tasks;
  const int64_t splits =
      dialect.is_serial()
          ? std::min(2 * dialect.units / groups, task_elements / kFewestSerialElementsToSplit)
          : std::min(4 * dialect.units / groups, batches / kFewestBatchesToSplit);
  const bool is_alone = dialect.is_serial() && dialect.units == 1;
  order.share =
      CeilDiv(batches, is_alone ? 1 : std::max<int64_t>(splits, 1)) * per_batch * order.lanes;
  order.splits = CeilDiv(columns.count, order.share);
  form.is_held = !form.is_across && batches == 1;
  return order;
}

}  // namespace keyrail::codegen
