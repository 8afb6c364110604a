// When a group's results may be written over its inputs.
#pragma once

#include "libs/fusion/group.h"

namespace keyrail::fusion {

// Whether the host might put a result on that input.
bool LieAlike(const KrLayout& input, const KrLayout& result);

// Fills in `is_in_place`, and each stage's `stored_after`.
void FindHazards(Group& group);

}  // namespace keyrail::fusion
