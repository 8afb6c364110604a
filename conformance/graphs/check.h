// Runs one random graph through a device's compiler.
#pragma once

#include "conformance/ledger.h"
#include "keyrail/keyrail.h"

namespace keyrail::conformance {

// The graph is the ledger's current task. The plugins must not be from LoadWatched: the host takes
// those kernels for a program's overrides, and so offers none of their nodes to a compiler.
void CheckGraph(const KrDevice* device, const Options& options, const Ledger& ledger);

}  // namespace keyrail::conformance
