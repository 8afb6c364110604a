// Operations as one nest of loops, which is what a device turns into a kernel.
//
// The nest has axes, and each stage steps through some of them. A device may cut the nest into
// pieces along every axis that is not `whole`, and run all the stages on one piece at a time, in
// any order of the pieces. No element is then computed twice, and no stage needs an element of
// another piece. Only a reduction that no stage reads may have to gather terms from several.
//
// In `x / sqrt(mean(x * x, axis=1, keepdims=True))`, the rows can be cut and the columns are whole.
#pragma once

#include <optional>
#include <vector>

#include "libs/fusion/operation.h"

namespace keyrail::fusion {

using AxisSet = uint64_t;
inline constexpr int kMostAxes = 63;
inline constexpr int kNoAxis = -1;
inline constexpr int kNoStage = -1;

constexpr AxisSet Only(int axis) { return AxisSet{1} << axis; }
constexpr bool Has(AxisSet axes, int axis) { return (axes >> axis & 1) != 0; }

// How a stage reads one operand.
struct Access {
  // Position `i` along the reader's `axis` is `start + i * step` along the source's. With no `axis`
  // there is only `start`.
  struct Slice {
    int source_axis;
    int axis;
    int64_t start;
    int64_t step;
  };

  int32_t value;
  KrDType dtype;
  // The stage that makes it. Both are at the same position along each axis but for the `slices`.
  int source = kNoStage;
  std::vector<Slice> slices;
  // Otherwise it is an input. These count elements from its first, with a stride for each axis.
  std::vector<int64_t> strides;
  int64_t offset = 0;
  // For a join: the positions that this operand fills.
  int64_t begin = 0;
  int64_t end = 0;
};

// An operation that is not a view.
struct Stage {
  const Operation* operation;
  AxisSet axes = 0;         // Those that it steps through.
  AxisSet result_axes = 0;  // The same, less those that it folds.
  // The axes of the operation's `dims` in their order, and the dimension that each belongs to. A
  // join has just one.
  std::vector<int> along;
  std::vector<int> along_dims;
  std::vector<Access> operands;
  std::vector<int64_t> parameter_strides;  // Of a vector with an element for each channel.
  bool is_stored = false;
  std::vector<int64_t> strides;  // Of a stored result.
  // The last stage to read an input on which the stored result may lie, if the group is in place.
  int stored_after = kNoStage;
};

struct Group {
  int num_axes() const { return static_cast<int>(sizes.size()); }

  std::vector<int32_t> nodes;  // With the views.
  // Each is above 1. The axes are in their order in the largest value's memory, outermost first.
  std::vector<int64_t> sizes;
  AxisSet whole = 0;
  bool has_slices = false;
  // Whether KR_PART_IN_PLACE holds for a kernel that finishes each stage of a piece before the
  // next, or else takes neighbouring maps of the same axes element by element.
  bool is_in_place = true;
  std::vector<Stage> stages;  // Each comes after those that it reads.
};

// Nothing if no one nest fits them, as when a value is added to its own transpose. A view has to
// be of an earlier one's result. The group points to the operations.
std::optional<Group> FormGroup(Operations operations);

}  // namespace keyrail::fusion
