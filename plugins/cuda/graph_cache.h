// Queues batches of work, as CUDA graphs once they recur. A graph is brought up to date with the
// batch before each launch, so it always does what queueing the batch piece by piece would.
#pragma once

#include <list>
#include <map>

#include "plugins/cuda/work.h"

namespace keyrail::cuda {

// For one stream, and one thread at a time. The GPU's context has to be current.
class GraphCache {
 public:
  explicit GraphCache(Gpu& gpu) : gpu_(gpu) {}

  // `position` counts the batches of one run. It keeps like layers from sharing a graph, whose
  // parameters they would change back and forth.
  void Enqueue(std::span<const Work> batch, int64_t position, CUstream stream);
  void Clear();

 private:
  // All of a batch that a graph cannot be told afterwards.
  using Outline = std::vector<int64_t>;
  template <typename Handle>
  using Owned = std::unique_ptr<std::remove_pointer_t<Handle>, CUresult (*)(Handle)>;

  struct Graph {
    std::vector<Work> work;  // What its nodes are set to. It keeps the kernels loaded.
    std::vector<CUgraphNode> nodes;
    Owned<CUgraph> original;  // Updates name its nodes.
    Owned<CUgraphExec> executable;
  };

  struct Entry {
    int64_t sightings = 0;
    std::unique_ptr<Graph> graph;
    std::list<const Outline*>::iterator use;
  };

  Outline OutlineOf(std::span<const Work> batch, int64_t position) const;
  Entry& Find(Outline outline);
  // Null if the batch has to be queued piece by piece.
  CUgraphExec GraphFor(std::span<const Work> batch, int64_t position);
  std::unique_ptr<Graph> Build(std::span<const Work> batch);
  Owned<CUgraph> Capture(const LibraryCall& call);
  static void Update(Graph& graph, std::span<const Work> batch);

  Gpu& gpu_;
  CUstream capturing_stream_ = nullptr;
  std::map<Outline, Entry> entries_;
  std::list<const Outline*> uses_;  // The latest is last.
};

}  // namespace keyrail::cuda
