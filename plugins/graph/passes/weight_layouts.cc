#include "plugins/graph/passes/weight_layouts.h"

#include <map>

#include "libs/hash_table/hash_table.h"
#include "plugins/graph/passes/calls.h"
#include "plugins/graph/passes/overrides.h"
#include "plugins/graph/passes/rewriter.h"
#include "plugins/graph/run/guards.h"

namespace keyrail::graph {
namespace {

// The new tensors, by the index of their source.
using Replacements = std::map<int32_t, Tensor>;

void ReplaceSources(Graph& graph, const Replacements& replacements) {
  for (const auto& [index, tensor] : replacements) {
    Source& source = graph.sources[index];
    const std::span<KrSize> strides = graph.Allocate<KrSize>(RankOf(tensor.get()));
    std::copy_n(tensor->layout.strides, strides.size(), strides.begin());
    graph.values[source.value].layout.strides = strides.data();
    graph.values[source.value].layout.offset = tensor->layout.offset;
    source.storage_bytes = tensor->storage->nbytes;
    source.tensor = tensor;
  }
}

bool IsTransposeOf(const KrTensor* a, const KrTensor* b) {
  if (RankOf(a) != 2 || RankOf(b) != 2) return false;
  const KrLayout& other = b->layout;
  const SizeVector shape = {other.shape[1], other.shape[0]};
  const SizeVector strides = {other.strides[1], other.strides[0]};
  return SameLayout(a->layout, MakeLayout(other.dtype, shape, strides, other.offset));
}

// A graph file has the gaps between the elements too, so those must not be what the memory last
// held.
Tensor CopyWithStrides(const KrTensor* weight, const KrValue& strides) {
  const KrValue args[] = {Borrow(weight), strides};
  Value planned;
  Check(api->infer("restride"_op.get(), args, nullptr, planned.Out()));
  const KrTensor* like = planned->as.tensor;
  const Tensor zeros = "zeros"_op(Borrow({kr_int(like->storage->nbytes / like->itemsize)}),
                                  kr_dtype(DTypeOf(weight)), weight->device);
  Tensor copy = NewView(zeros.get(), like->layout);
  "copy_"_op.Invoke(copy, weight);
  return copy;
}

class WeightMover {
 public:
  WeightMover(const Graph& frozen, const Graph& original) : frozen_(frozen), original_(original) {
    for (const Graph* graph : {&frozen, &original}) {
      for (int32_t i = 0; i < std::ssize(graph->sources); ++i) {
        if (const Tensor& x = graph->sources[i].tensor) holders_[x->storage].push_back({graph, i});
      }
    }
  }

  Object Run() {
    const ExcludeScope no_modes(~uint64_t{0});
    AskDevices();
    Rewriter rewritten(frozen_);
    for (const auto& [index, wish] : wishes_) {
      if (wish.strides->tag == KR_LIST && Move(index, *wish.strides)) {
        rewritten.NoteChanged(*wish.reader);
      }
    }
    if (moved_.empty()) return nullptr;
    moved_.insert(moved_in_original_.begin(), moved_in_original_.end());
    ReplaceSources(rewritten.graph(), moved_);
    for (const auto& [index, tensor] : moved_in_original_) {
      rewritten.graph().rewrite.moved.push_back(
          {index, WeakRef(original_.sources[index].tensor.get())});
    }
    for (const Node& node : frozen_.nodes) rewritten.Add(node);
    rewritten.graph().rewrite.original = RebuildOriginal();
    Object graph = rewritten.Finish();
    for (const auto& [index, tensor] : moved_)
      Unwrap<Graph>(graph.get()).sources[index].watched = {};
    return graph;
  }

 private:
  struct Wish {
    Value strides;  // None unless every node that reads the source asks for these.
    const Node* reader;
  };
  struct Holder {
    const Graph* graph;
    int32_t index;
  };

  // The source that `id` is, if it is a captured tensor.
  int32_t CapturedAs(ValueId id) const {
    const ValueInfo& info = frozen_.values[id];
    const bool is_captured =
        info.producer == kNobody && frozen_.sources[info.source].kind == Source::Kind::kCaptured;
    return is_captured ? info.source : kNobody;
  }

  Value AskDevice(const Node& node, int argument, const KrTensor* weight) {
    const auto [entry, is_new] = services_.try_emplace(weight->device);
    if (is_new) {
      entry->second = api->op_find(Concat(weight->device->type, "::weight_strides").c_str());
    }
    Value strides;
    if (entry->second == nullptr || node.args[argument].tag != kReference ||
        custom_.Has(frozen_, node)) {
      return strides;
    }
    const KrValue args[] = {kr_op(node.op), kr_int(argument), Borrow(weight)};
    Check(api->call(entry->second, args, std::size(args), strides.Out()));
    return strides;
  }

  void AskDevices() {
    for (const Node& node : frozen_.nodes) {
      for (int i = 0; i < std::ssize(node.args); ++i) {
        ForEachReference(node.args.subspan(i, 1), [&](ValueId id) {
          const int32_t index = CapturedAs(id);
          if (index == kNobody) return;
          Value strides = AskDevice(node, i, frozen_.sources[index].tensor.get());
          const auto [entry, is_new] =
              wishes_.try_emplace(index, Wish{Value::Copy(*strides), &node});
          if (!is_new && !Identical(*entry->second.strides, *strides)) entry->second.strides = {};
        });
      }
    }
    ForEachReference(frozen_.outputs, [&](ValueId id) { wishes_.erase(CapturedAs(id)); });
  }

  // Whether nothing depends on where it lies, and it is still as it was traced.
  static bool IsFree(const Graph& graph, int32_t index) {
    const Source& source = graph.sources[index];
    const KrTensor* tensor = source.tensor.get();
    return !source.written && !source.relaid && !source.uses_offset && !source.exact_strides &&
           !source.read_only && source.same_as == kNobody && source.placement.leader == kNobody &&
           HasData(tensor) && (tensor->keys | tensor->storage->keys) == 0 &&
           tensor->device == graph.values[source.value].device && tensor->layout.offset == 0 &&
           SameLayout(tensor->layout, graph.values[source.value].layout);
  }

  bool Move(int32_t index, const KrValue& strides) {
    const KrTensor* weight = frozen_.sources[index].tensor.get();
    if (!IsFree(frozen_, index) || Identical(strides, SizeList(StridesOf(weight)))) return false;
    // The original may have it too, or the tensor that it is a view of, as it is or transposed. If
    // anything else uses the storage, a copy would only add to it.
    int32_t given = kNobody;
    for (const Holder& holder : holders_[weight->storage]) {
      if (holder.graph == &frozen_ && holder.index == index) continue;
      if (holder.graph == &frozen_ || given != kNobody) return false;
      given = holder.index;
    }
    const KrTensor* tensor = given != kNobody ? original_.sources[given].tensor.get() : weight;
    const bool is_transposed = !SameLayout(tensor->layout, weight->layout);
    if (kr_use_count(&weight->storage->object) != (tensor != weight ? 2 : 1)) return false;
    if (given != kNobody &&
        (!IsFree(original_, given) || (is_transposed && !IsTransposeOf(weight, tensor)) ||
         !HasDistinctElements(tensor))) {
      return false;
    }
    Check(api->interrupt_check());
    AnnounceRead(weight);
    const Tensor& copy = moved_[index] = CopyWithStrides(weight, strides);
    if (given != kNobody)
      moved_in_original_[given] = is_transposed ? "swapaxes"_op(copy, 0, 1) : copy;
    return true;
  }

  // `restride` can make no other kind again.
  static bool HasDistinctElements(const KrTensor* tensor) {
    const SizeList strides(StridesOf(tensor));
    const KrValue args[] = {Borrow(tensor), strides};
    Value result;
    KrError* failure = api->infer("restride"_op.get(), args, nullptr, result.Out());
    api->error_free(failure);
    return failure == nullptr;
  }

  Object RebuildOriginal() const {
    Rewriter rewriter(original_);
    ReplaceSources(rewriter.graph(), moved_in_original_);
    // Each is turned back only when it is needed, so that a run holds few of them at a time.
    HashSet<ValueId> done;
    const auto turn_back = [&](ValueId id) {
      const ValueInfo& info = original_.values[id];
      if (info.producer != kNobody || !moved_in_original_.contains(info.source) ||
          !done.insert(id).second) {
        return;
      }
      const SizeList strides({info.layout.strides, info.layout.ndim});
      const KrValue args[] = {Reference(id), strides};
      const KrValue results[] = {Reference(id)};
      rewriter.Add({"restride"_op.get(), args, results, {}});
    };
    for (const Node& node : original_.nodes) {
      ForEachReference(node.args, turn_back);
      rewriter.Add(node);
    }
    return rewriter.Finish();
  }

  const Graph& frozen_;
  const Graph& original_;
  CustomCalls custom_;
  HashMap<const KrStorage*, std::vector<Holder>> holders_;
  HashMap<const KrDevice*, const KrOp*> services_;
  std::map<int32_t, Wish> wishes_;  // By source.
  Replacements moved_;
  Replacements moved_in_original_;
};

}  // namespace

Object LayOutWeights(const Graph& frozen, const Graph& original) {
  if (frozen.premises.is_opaque || !frozen.premises.sharings.empty()) return nullptr;
  return WeightMover(frozen, original).Run();
}

Object OriginalOnMarkedWeights(const Graph& graph) {
  Replacements marked;
  for (const MovedWeight& weight : graph.rewrite.moved) {
    Tensor tensor = weight.given.Lock();
    if (tensor && (tensor->keys | tensor->storage->keys) != 0) marked[weight.source] = tensor;
  }
  if (marked.empty() || !graph.rewrite.original) return nullptr;
  const Graph& original = Unwrap<Graph>(graph.rewrite.original.get());
  // One that has changed its shape since is left for the guards to report.
  Rewriter rewriter(original);
  for (const auto& [index, tensor] : marked) {
    const ValueInfo& info = original.values[original.sources[index].value];
    if (RankOf(tensor.get()) == info.layout.ndim)
      ReplaceSources(rewriter.graph(), {{index, tensor}});
    rewriter.graph().sources[index].tensor = tensor;
  }
  for (const Node& node : original.nodes) rewriter.Add(node);
  return rewriter.Finish();
}

}  // namespace keyrail::graph
