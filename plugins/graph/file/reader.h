// Makes a graph from the bytes of a file, which it does not trust.
#pragma once

#include <string>

#include "plugins/graph/file/disk.h"
#include "plugins/graph/file/format.h"
#include "plugins/graph/ir/graph.h"

namespace keyrail::graph {

struct ReadOptions {
  const KrDevice* device = nullptr;  // Where the graph goes, if not where it was.
  bool captured = true;              // Otherwise captured tensors get no data, and need no device.
};

struct LoadedGraph {
  Object graph;
  std::string interface;
};

// Its time and memory are in proportion to `file_bytes`, whatever the file claims.
LoadedGraph ReadGraph(ReadBytes read, uint64_t file_bytes, const ReadOptions& options);
// The same, but it maps the large tensors on the host where it can. See mapped_sources.h.
LoadedGraph ReadGraph(InputFile& file, const ReadOptions& options);

}  // namespace keyrail::graph
