// Makes a kernel of each group of maps, joins, reductions and layers that libs/fusion finds.
#pragma once

#include "plugins/codegen/expressions/map_nodes.h"

namespace keyrail::codegen {

// Leaves alone the nodes that are in parts already.
void FuseGroups(fusion::GraphView graph, const KrDevice* device, NodeJudge& judge);

}  // namespace keyrail::codegen
