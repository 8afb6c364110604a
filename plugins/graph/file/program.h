// Parses the program of a graph file, and checks the structure that Graph::Seal takes on trust.
#pragma once

#include <string_view>
#include <vector>

#include "plugins/graph/file/reader.h"

namespace keyrail::graph {

struct Program {
  LoadedGraph loaded;           // Not sealed yet.
  std::vector<Storage> blocks;  // Not filled yet.
};

// The blocks have to take up the file from `data_start` to `data_end`.
Program ParseProgram(std::string_view bytes, uint32_t version, uint64_t data_start,
                     uint64_t data_end, const ReadOptions& options);

}  // namespace keyrail::graph
