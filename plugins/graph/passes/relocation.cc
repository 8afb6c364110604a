#include <algorithm>

#include "libs/contracts/autograd.h"
#include "plugins/graph/passes/blocks.h"
#include "plugins/graph/passes/calls.h"
#include "plugins/graph/passes/notes.h"
#include "plugins/graph/passes/passes.h"
#include "plugins/graph/passes/rewriter.h"
#include "plugins/graph/passes/weight_layouts.h"

namespace keyrail::graph {
namespace {

Storage CopyBlock(const Block& block, const KrDevice* device) {
  Storage storage;
  Check(api->storage_new(device, block.nbytes, 0, storage.Out()));
  int64_t position = 0;
  for (const Block::Piece& piece : block.pieces) {
    Check(api->storage_copy(storage.get(), position, piece.storage, piece.begin, piece.nbytes));
    position += piece.nbytes;
  }
  return storage;
}

Tensor ViewLike(const KrTensor* like, const Storage& storage, const KrLayout& layout) {
  Tensor view;
  Check(api->tensor_view(storage.get(), &layout, like->flags & KR_TENSOR_READ_ONLY, view.Out()));
  return view;
}

// Copies it again, where autograd sees that.
void PassOnGradients(const KrTensor* copy, const KrTensor* tensor) {
  const ExcludeScope only_autograd(~(keys::kAutograd.mask() | keys::kAutogradViews.mask()));
  if (!contracts::IsRecorded(tensor)) return;
  if ((copy->flags & KR_TENSOR_READ_ONLY) == 0) {
    "copy_"_op.Invoke(copy, tensor);
    return;
  }
  const KrValue made[] = {Borrow(copy)};
  const KrValue from[] = {Borrow(tensor)};
  contracts::kRecordOpaque(
      {made}, {}, {from},
      "cannot differentiate through the copy of a read-only tensor that a moved graph "
      "has captured; make the tensor an argument");
}

// `old` keeps the tensors alive meanwhile.
void MoveSources(const Graph& old, Graph& graph, const KrDevice* device) {
  std::vector<Source*> moving;
  Blocks memory;
  for (Source& source : graph.sources) {
    if (!source.IsGuarded()) continue;
    graph.values[source.value].device = device;
    if (!source.tensor || source.tensor->device == device) continue;
    moving.push_back(&source);
    if (HasData(source.tensor.get())) memory.Add(source.tensor.get(), &source);
  }
  std::vector<Storage> copies;
  for (const Block& block : memory.Gather()) copies.push_back(CopyBlock(block, device));

  HashMap<const KrStorage*, Storage> fakes;
  for (Source* source : moving) {
    const KrTensor* tensor = old.sources[source - graph.sources.data()].tensor.get();
    if (HasData(tensor)) {
      source->tensor =
          ViewLike(tensor, copies[memory.BlockOf(tensor)], memory.LayoutInBlock(tensor));
      // One that the graph changes is its own state from now on.
      if (!source->written && !source->relaid) PassOnGradients(source->tensor.get(), tensor);
      continue;
    }
    Storage& storage = fakes[tensor->storage];
    if (!storage) {
      Check(api->storage_new(device, tensor->storage->nbytes, KR_STORAGE_NO_DATA, storage.Out()));
    }
    source->tensor = ViewLike(tensor, storage, tensor->layout);
    source->tensor->keys = tensor->keys;
  }
}

}  // namespace

Object Relocate(const Graph& graph, const KrDevice* device) {
  if (const Object marked = OriginalOnMarkedWeights(graph)) {
    return Relocate(Unwrap<Graph>(marked.get()), device);
  }
  if (!graph.rewrite.IsEmpty()) {
    const Object joined = JoinOriginal(graph, /*is_for_file=*/false);
    const Object moved = Relocate(Unwrap<Graph>(joined.get()), device);
    return SeparateOriginal(Unwrap<Graph>(moved.get()), device);
  }
  Rewriter rewriter(graph);
  rewriter.graph().default_device = nullptr;
  MoveSources(graph, rewriter.graph(), device);
  for (Node node : graph.nodes) {
    KrValue args[KR_MAX_ARGS];
    std::ranges::transform(node.args, args, [&](const KrValue& arg) {
      return arg.tag == KR_DEVICE ? kr_device(device) : arg;
    });
    NameDevice(node.op, {args, node.args.size()}, device);
    node.args = {args, node.args.size()};
    const auto is_device = [](const KrValue& arg) { return arg.tag == KR_DEVICE; };
    if (HasTensorArguments(node) || std::ranges::any_of(node.args, is_device)) {
      rewriter.Add(node, device);
      continue;
    }
    // Numbers alone are computed on the default device.
    rewriter.Add(node);
    ForEachReference(node.results, [&](ValueId id) {
      const KrValue terms[] = {Reference(id), kr_device(device)};
      rewriter.Add({"transfer"_op.get(), terms, {terms, 1}, {}}, device);
    });
  }
  return rewriter.Finish();
}

}  // namespace keyrail::graph
