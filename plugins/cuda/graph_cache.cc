#include "plugins/cuda/graph_cache.h"

namespace keyrail::cuda {
namespace {

// Launching a graph costs about as much as launching a few kernels.
constexpr size_t kShortestGraph = 4;
// Building one costs as much as many launches, so a batch has to show first that it recurs.
constexpr int64_t kSightingsToBuild = 3;
constexpr size_t kMostEntries = 256;

}  // namespace

void GraphCache::Enqueue(std::span<const Work> batch, int64_t position, CUstream stream) {
  if (CUgraphExec graph = GraphFor(batch, position)) {
    KEYRAIL_CU(cuGraphLaunch, graph, stream);
    ++gpu_.counts().graph_launches;
    return;
  }
  for (const Work& work : batch) cuda::Enqueue(work, stream);
}

// The driver keeps a graph until its launches are done.
void GraphCache::Clear() {
  uses_.clear();
  entries_.clear();
}

// A library's nodes are its own, so they cannot be updated. They may also refer to the allocations
// behind their addresses, and so do not outlast the freeing of any block.
GraphCache::Outline GraphCache::OutlineOf(std::span<const Work> batch, int64_t position) const {
  Outline outline = {position};
  for (const Work& work : batch) {
    if (const auto* launch = std::get_if<KeptLaunch>(&work)) {
      outline.push_back(reinterpret_cast<int64_t>(launch->kernel.get()));
      continue;
    }
    const auto& call = std::get<LibraryCall>(work);
    outline.insert(outline.end(), {-std::ssize(call.problem), gpu_.counts().blocks_freed.load()});
    outline.insert(outline.end(), call.problem.begin(), call.problem.end());
    for (const void* address : call.addresses)
      outline.push_back(reinterpret_cast<int64_t>(address));
  }
  return outline;
}

GraphCache::Entry& GraphCache::Find(Outline outline) {
  auto found = entries_.find(outline);
  if (found != entries_.end()) {
    uses_.splice(uses_.end(), uses_, found->second.use);
    return found->second;
  }
  if (entries_.size() == kMostEntries) {
    entries_.erase(entries_.find(*uses_.front()));
    uses_.pop_front();
  }
  std::list<const Outline*> use(1);  // Made first, so that no entry is left without one.
  found = entries_.try_emplace(std::move(outline)).first;
  use.front() = &found->first;
  found->second.use = use.begin();
  uses_.splice(uses_.end(), use);
  return found->second;
}

CUgraphExec GraphCache::GraphFor(std::span<const Work> batch, int64_t position) {
  if (batch.size() < kShortestGraph) return nullptr;
  Entry& entry = Find(OutlineOf(batch, position));
  const bool is_due = ++entry.sightings == kSightingsToBuild;
  if (entry.graph == nullptr && !is_due) return nullptr;
  // Nothing has been queued yet, so whatever the driver refuses costs only speed.
  if (KrError* refusal = Protect([&] {
        if (is_due) entry.graph = Build(batch);
        Update(*entry.graph, batch);
      })) {
    api->error_free(refusal);
    entry.graph = nullptr;
    return nullptr;
  }
  return entry.graph->executable.get();
}

std::unique_ptr<GraphCache::Graph> GraphCache::Build(std::span<const Work> batch) {
  CUgraph handle = nullptr;
  KEYRAIL_CU(cuGraphCreate, &handle, 0);
  Owned<CUgraph> original(handle, driver.cuGraphDestroy);
  std::vector<CUgraphNode> nodes;
  for (const Work& work : batch) {
    const CUgraphNode* previous = nodes.empty() ? nullptr : &nodes.back();
    const size_t count = nodes.empty() ? 0 : 1;
    CUgraphNode node = nullptr;
    if (const auto* launch = std::get_if<KeptLaunch>(&work)) {
      KEYRAIL_CU(cuGraphAddKernelNode, &node, handle, previous, count, launch->Parameters().node());
    } else {
      // The driver copies the child.
      KEYRAIL_CU(cuGraphAddChildGraphNode, &node, handle, previous, count,
                 Capture(std::get<LibraryCall>(work)).get());
    }
    nodes.push_back(node);
  }
  CUgraphExec instance = nullptr;
  KEYRAIL_CU(cuGraphInstantiate, &instance, handle, 0);
  Owned<CUgraphExec> executable(instance, driver.cuGraphExecDestroy);
  ++gpu_.counts().graphs_built;
  return std::make_unique<Graph>(std::vector(batch.begin(), batch.end()), std::move(nodes),
                                 std::move(original), std::move(executable));
}

// On a stream that does not block, and in the relaxed mode, a capture lets other threads allocate
// and use the legacy stream.
GraphCache::Owned<CUgraph> GraphCache::Capture(const LibraryCall& call) {
  if (capturing_stream_ == nullptr) {
    KEYRAIL_CU(cuStreamCreate, &capturing_stream_, CU_STREAM_NON_BLOCKING);
  }
  KEYRAIL_CU(cuStreamBeginCapture, capturing_stream_, CU_STREAM_CAPTURE_MODE_RELAXED);
  KrError* failure = Protect([&] { call.run(capturing_stream_); });
  CUgraph handle = nullptr;
  const CUresult result = driver.cuStreamEndCapture(capturing_stream_, &handle);
  Owned<CUgraph> captured(handle, driver.cuGraphDestroy);
  Check(failure);
  if (result != CUDA_SUCCESS) FailInDriver(result, "cuStreamEndCapture");
  return captured;
}

// Launches that are queued already keep the parameters that they had.
void GraphCache::Update(Graph& graph, std::span<const Work> batch) {
  for (size_t i = 0; i < batch.size(); ++i) {
    const auto* launch = std::get_if<KeptLaunch>(&batch[i]);
    if (launch == nullptr || *launch == std::get<KeptLaunch>(graph.work[i])) continue;
    KEYRAIL_CU(cuGraphExecKernelNodeSetParams, graph.executable.get(), graph.nodes[i],
               launch->Parameters().node());
    std::get<KeptLaunch>(graph.work[i]) = *launch;
  }
}

}  // namespace keyrail::cuda
