// Makes one launch of a product or a convolution and the calls that follow it element by element.
#pragma once

#include "plugins/codegen/expressions/map_nodes.h"

namespace keyrail::codegen {

void FuseEpilogues(fusion::GraphView graph, NodeJudge& judge);

}  // namespace keyrail::codegen
