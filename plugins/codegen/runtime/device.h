// The device that the host sees: the plugin's own, with waits that report faults.
#pragma once

#include "plugins/codegen/runtime/backend.h"

namespace keyrail::codegen {

KrDeviceDef WrapDriver(const Backend& backend);

}  // namespace keyrail::codegen
