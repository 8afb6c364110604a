// The CPU's compiler, which fuses pointwise nodes.
#pragma once

#include "keyrail/keyrail.h"

namespace keyrail::cpu {

// KrDeviceDef.compile
KrError* CompileGraph(const KrDevice* device, KrCompilation* compilation);

}  // namespace keyrail::cpu
