// Graphs under autocast. A graph has its casts as nodes, so a run must not be cast again.
#pragma once

#include "plugins/graph/ir/graph.h"

namespace keyrail::graph {

// The half type of this thread's matrix products, or none.
KrDType CurrentAutocast();

// False only if the traced function would have made the same calls under any autocast.
bool AutocastMatters(const Graph& graph);

// Fails with KR_ERROR_GUARD if this thread's autocast would have made another graph.
void CheckAutocast(const Graph& graph);

}  // namespace keyrail::graph
