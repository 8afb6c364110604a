// What a profile calls an activity.
#pragma once

#include <string>

#include "keyrail/watch.h"

namespace keyrail::profile {

// "matmul", "fused(add, relu)", "cpu to mtia:0"
std::string LabelOf(const KrActivity& activity);
// "float32[2, 3], float32[3, 4]", or nothing.
std::string OperandsOf(const KrActivity& activity);

}  // namespace keyrail::profile
