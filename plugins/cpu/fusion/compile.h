// The CPU's compiler, which runs groups of nodes a tile at a time.
#pragma once

#include "keyrail/keyrail.h"

namespace keyrail::cpu {

// KrDeviceDef.compile
KrError* CompileGraph(const KrDevice* device, KrCompilation* compilation);

}  // namespace keyrail::cpu
