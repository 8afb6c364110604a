// Shows one run of a part to the watchers of keyrail/watch.h.
#pragma once

#include "plugins/graph/compile/kept.h"
#include "plugins/graph/compile/part.h"
#include "plugins/graph/ir/expression.h"

namespace keyrail::graph {

// What a part's nodes and values mean in the run that it belongs to.
struct Surroundings {
  const Graph& graph;
  Bindings& bindings;
  std::span<const KeptValue> kept;
};

// Does what `part.run(&call)` does. `stream` is null on a synchronous device.
KrError* RunWatched(const Part& part, const KrPartCall& call, KrStream* stream,
                    const Surroundings& surroundings);

}  // namespace keyrail::graph
