// A trace builds a graph in nearly every line, so this plugin uses that library's names as its own.
#pragma once

#include "plugins/graph/ir/graph.h"

namespace keyrail::proxy {

using namespace keyrail::graph;

}  // namespace keyrail::proxy
