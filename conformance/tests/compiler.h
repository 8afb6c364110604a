// A compiler for the device `flawed`, of float32 arithmetic in any layout.
#pragma once

#include "keyrail/compile.h"

namespace keyrail::flawed {

KrError* Compile(const KrDevice* device, KrCompilation* graph);

}  // namespace keyrail::flawed
