// While there are watchers, dispatch tables hold stand-ins for the devices' kernels. So the path of
// a call never has to ask whether anybody is watching.
#pragma once

#include "core/dispatch/registry.h"

namespace keyrail::core {

// Replaces each kernel that is a device's own by one that runs it in sight of the watchers.
void WatchKernels(DispatchTable& table);

}  // namespace keyrail::core
