#include "libs/fusion/in_place.h"

namespace keyrail::fusion {
namespace {

// Calls `visit(index of the stage, argument, access)` for each read of an input.
template <typename Visit>
void ForEachInput(const Group& group, const Visit& visit) {
  for (int index = 0; index < std::ssize(group.stages); ++index) {
    const Stage& stage = group.stages[index];
    for (size_t k = 0; k < stage.operands.size(); ++k) {
      const Access& access = stage.operands[k];
      if (access.source == kNoStage) visit(index, stage.operation->operands[k], access);
    }
  }
}

// Whether each piece reads only the elements that it writes, given that the layouts are alike.
bool ReadsWhereItWrites(const Group& group, const Stage& reader, const Access& access,
                        const Stage& writer) {
  if (reader.operation->kind == Operation::Kind::kJoin) return false;
  if ((writer.axes & ~writer.result_axes & ~group.whole) != 0) return false;
  const AxisSet free_to_differ = reader.axes != writer.axes ? group.whole : 0;
  for (int axis = 0; axis < group.num_axes(); ++axis) {
    if (access.strides[axis] != writer.strides[axis] && !Has(free_to_differ, axis)) return false;
  }
  return true;
}

}  // namespace

bool LieAlike(const KrLayout& input, const KrLayout& result) {
  bool same = input.dtype == result.dtype && SameShape(input, result);
  for (int i = 0; same && i < input.ndim; ++i) {
    same = input.shape[i] == 1 || input.strides[i] == result.strides[i];
  }
  return same;
}

void FindHazards(Group& group) {
  for (Stage& writer : group.stages) {
    if (!writer.is_stored) continue;
    const KrLayout& result = writer.operation->layout;
    std::vector<const Argument*> donors;  // One for each storage.
    const auto donor_for = [&](const Argument& input) {
      return std::ranges::find(donors, input.base, &Argument::base);
    };
    ForEachInput(group, [&](int, const Argument& input, const Access&) {
      if (LieAlike(input.layout, result) && donor_for(input) == donors.end()) {
        donors.push_back(&input);
      }
    });
    ForEachInput(group, [&](int index, const Argument& input, const Access& access) {
      const auto donor = donor_for(input);
      if (donor == donors.end()) return;
      writer.stored_after = index;
      const Stage& reader = group.stages[index];
      const bool is_alike = LieAlike(input.layout, result) || (input.layout.dtype == result.dtype &&
                                                               access.strides == writer.strides);
      group.is_in_place = group.is_in_place && is_alike &&
                          input.layout.offset == (*donor)->layout.offset &&
                          ReadsWhereItWrites(group, reader, access, writer);
    });
  }
  if (group.is_in_place) return;
  for (Stage& stage : group.stages) stage.stored_after = kNoStage;
}

}  // namespace keyrail::fusion
