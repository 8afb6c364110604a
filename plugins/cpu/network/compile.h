#pragma once

#include "libs/fusion/graph_view.h"

namespace keyrail::cpu::network {

// Takes each layer as a part, if the graph may round otherwise than its nodes would.
void TakeLayers(fusion::GraphView graph);

}  // namespace keyrail::cpu::network
