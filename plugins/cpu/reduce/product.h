#pragma once

#include "plugins/cpu/reduce/reduce.h"

namespace keyrail::cpu {

// What stands in for the loops of a sum to make a product of `dtype`.
const FoldLoops* ProductLoops(KrDType dtype);

}  // namespace keyrail::cpu
