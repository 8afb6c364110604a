// A part that makes several passes over a broadcast, and computes it anew in each.
#pragma once

#include "libs/fusion/graph_view.h"

namespace keyrail::cpu {

// Takes the broadcasts that are only reduced, but not in a way that one Program can follow.
void TakeReducedBroadcasts(fusion::GraphView graph, const KrDevice* device);

}  // namespace keyrail::cpu
