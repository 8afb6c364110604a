// How the kernel `Rows` shares out a reduction or a layer. That decides the order of its sums, so
// it depends only on the operand's layout and on the dialect, and a fused part can choose the same.
#pragma once

#include "absl/container/inlined_vector.h"
#include "plugins/codegen/runtime/launch.h"

namespace keyrail::codegen {

// kernels/rows.h explains the words. These four shape the kernel's text.
struct RowForm {
  auto operator<=>(const RowForm&) const = default;

  bool is_across = false;
  bool is_held = false;  // One batch for each lane covers a row, so it need be read only once.
  int run = 1;
  int steps = 1;
};

struct RowOrder {
  bool operator==(const RowOrder&) const = default;

  RowForm form;
  int lanes = 1;
  int64_t splits = 1;
  int64_t share = 1;  // The columns of a split.
};

// Bit i of `dims` marks a folded axis. The operand is not empty.
RowOrder OrderOfRows(const Dialect& dialect, const KrLayout& operand, uint64_t dims);

// The folded or the other axes that are longer than 1, with the outermost in memory first.
absl::InlinedVector<int, kMaxRank> AxesByStride(const KrLayout& operand, uint64_t dims);

}  // namespace keyrail::codegen
