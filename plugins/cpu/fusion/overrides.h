// Whose kernel a call on the CPU would reach. A shortcut may only take the place of this plugin's.
#pragma once

#include "libs/overrides/overrides.h"
#include "plugins/cpu/kernels.h"

namespace keyrail::cpu {

// With kNobody, the call goes to the built-in kernel for every device, or to a decomposition.
enum class KernelOwner : uint8_t { kNobody, kThisPlugin, kAnother };

inline KernelOwner KernelOwnerOf(const KrOp* op) {
  const Overrides found = FindOverrides(op, api->device_host());
  if (found.kernels == 0 && found.owner == kDevice) return KernelOwner::kThisPlugin;
  const bool is_overridden = found.kernels > 0 || !found.owner.empty() || found.generic > 1;
  return is_overridden ? KernelOwner::kAnother : KernelOwner::kNobody;
}

}  // namespace keyrail::cpu
