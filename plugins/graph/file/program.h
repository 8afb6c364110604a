// Parses the program of a graph file, and checks the structure that Graph::Seal takes on trust.
#pragma once

#include <string_view>
#include <vector>

#include "plugins/graph/file/reader.h"

namespace keyrail::graph {

struct Program {
  LoadedGraph loaded;           // Not sealed yet.
  std::vector<Storage> blocks;  // Not filled yet, unless they are mapped.
};

// Gives the storage of the block at this place in the file, or null if it does not map it.
using MapBlock = absl::FunctionRef<Storage(uint64_t position, uint64_t nbytes)>;

// The blocks have to take up the file from `data_start` to `data_end`.
Program ParseProgram(std::string_view bytes, uint32_t version, uint64_t data_start,
                     uint64_t data_end, const ReadOptions& options, MapBlock map);

}  // namespace keyrail::graph
