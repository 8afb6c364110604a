#pragma once

#include "plugins/cpu/common/libraries.h"

namespace keyrail::cpu {

// Gives OpenBLAS the products that it does best. `target` is one of Highway's.
void AddBlasLoops(int64_t target, Loops& loops);

}  // namespace keyrail::cpu
