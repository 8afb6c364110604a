#include "plugins/graph/file/mapped_sources.h"

#include <algorithm>

#include "plugins/graph/file/mapped_file.h"

namespace keyrail::graph {
namespace {

using Files = std::vector<std::shared_ptr<MappedFile>>;

// Also detaches the tensors that a run changes, or gives to its caller.
void AddFiles(const Graph& graph, Files& files) {
  for (const Source& source : graph.sources) {
    if (!source.tensor) continue;
    const std::shared_ptr<MappedFile> file = MappedFile::Of(source.tensor->storage);
    if (file && std::ranges::find(files, file) == files.end()) files.push_back(file);
    if (source.written) HandOut(source.tensor);
  }
  ForEachReference(graph.outputs, [&](ValueId id) {
    const int32_t source = graph.values[id].source;
    if (source != kNobody) HandOut(graph.sources[source].tensor);
  });
  if (const Graph* original = TryUnwrap<Graph>(graph.rewrite.original.get())) {
    AddFiles(*original, files);
  }
}

}  // namespace

void FindAndCheckFiles(const Graph& graph) {
  if (!graph.knows_files.load(std::memory_order_acquire)) {
    Files files;
    if (graph.loaded_from) files.push_back(graph.loaded_from);
    AddFiles(graph, files);
    if (files.empty()) return graph.knows_files.store(true, std::memory_order_release);
    const std::lock_guard lock(LeaseMutex());
    if (!graph.knows_files.load(std::memory_order_relaxed)) graph.files.swap(files);
    graph.knows_files.store(true, std::memory_order_release);
  }
  for (const std::shared_ptr<MappedFile>& file : graph.files) file->Check();
}

KrTensor* HandOut(const Tensor& tensor) {
  if (tensor) MappedFile::Detach(tensor->storage);
  return tensor.get();
}

}  // namespace keyrail::graph
