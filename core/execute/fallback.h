// The round trip through the host device, for a call that its own device cannot run.
#pragma once

#include "core/execute/launch.h"

namespace keyrail::core {

// `refusal` says why the device did not run the call.
void FallBack(const DispatchTable& table, const HostCall& call, const KrValue* args,
              KrValue* results, const Refusal& refusal);

void AnnounceFallback(const KrDevice* device, const KrOp* op);

Value FallbackCounts(const KrDevice* device, bool reset);

}  // namespace keyrail::core
