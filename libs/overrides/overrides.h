// Finds out whose code is behind an operator, so that nobody's kernel is bypassed by a shortcut.
#pragma once

#include <string>
#include <string_view>

#include "keyrail/sdk/call.h"

namespace keyrail {

// `add` for `add_`, `add.out` and `add` itself.
inline const KrOp* PlainForm(const KrOp* op) {
  return op->schema->origin != nullptr ? op->schema->origin : op;
}

// `target`, unless empty, is the key or the kind of device that the kernel has to be for.
bool HasKernel(const KrOp* op, KrRole role, std::string_view target = {});

// How many of each kind a call on one device may reach.
struct Overrides {
  int32_t kernels = 0;     // The program's, and one plugin's over another's.
  int32_t composites = 0;  // Over the operator's own, where the device has no kernel.
  int32_t rules = 0;
  uint64_t mode_keys = 0;  // The keys that have a kernel for this operator alone.

  // These two are about the form that was asked about, and not its origin.
  std::string owner;    // The plugin whose kernels for the device `kernels` leaves out, if any.
  int32_t generic = 0;  // Kernels for every device.

  int32_t count() const { return kernels + composites + rules; }
};

// A derived form has those of its origin too. `device` may be null.
Overrides FindOverrides(const KrOp* op, const KrDevice* device);

}  // namespace keyrail
