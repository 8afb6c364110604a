// Chooses the images that stay channels-last between layers, and hands the layers over as parts.
#include "plugins/cpu/network/compile.h"

#include <set>

#include "plugins/cpu/network/algorithms.h"
#include "plugins/cpu/network/images.h"

namespace keyrail::cpu::network {
namespace {

struct CompiledLayer {
  const Loops* loops;
  Tail tail;
  std::unique_ptr<Algorithm> algorithm;
};

// Whether the layer could read and write its tensors as they lie in `layouts`.
bool CanFollow(const Layouts& layouts, const Layer& layer) {
  const Epilogue& epilogue = layer.epilogue;
  for (const Epilogue::Call& call : epilogue.calls) {
    const KrGraphNode node = layouts.graph().NodeAt(call.node);
    for (int i = 0; i < node.op->schema->num_args; ++i) {
      if (node.args[i].tag != KR_GRAPH_VALUE || call.inner.contains(i)) continue;
      const KrLayout layout = layouts.Of(node.args[i].as.i);
      if (layout.ndim == 4 && !call.arrangement.StridesOf(layout)) return false;
    }
  }
  return (layer.kind != Layer::Kind::kProduct || RowStrideOf(layouts.Of(layer.input))) &&
         epilogue.arrangement.StridesOf(layouts.Of(epilogue.result));
}

KrError* Restore(void* /*data*/, const KrTensor* kept, KrTensor* plain, void* /*stream*/) {
  return Protect([&] {
    const Images to = Images::Of(plain->layout).At(DataOf<float>(plain));
    CopyImages(to,
               Images::Dense(to.count, to.channels, to.height, to.width).At(DataOf<float>(kept)));
  });
}

// An image is kept if nothing but layers reads it.
void KeepImages(std::span<const Layer> layers, Layouts& layouts) {
  const GraphView graph = layouts.graph();
  std::vector<const Layer*> owners(graph.num_nodes());
  std::map<int32_t, std::set<const Layer*>> users;  // By value. Null stands for any other node.
  for (const Layer& layer : layers) {
    for (const int32_t index : layer.nodes) owners[index] = &layer;
    const fusion::Arrangement& arrangement = layer.epilogue.arrangement;
    if (arrangement.shape.size() == 4 && arrangement.HasColsAt(1)) {
      users[layer.epilogue.result] = {&layer};
    }
  }
  if (users.empty()) return;
  std::vector<int32_t> hidden;  // The nodes whose arguments are not shown.
  for (int32_t index = 0; index < graph.num_nodes(); ++index) {
    const KrGraphNode node = graph.NodeAt(index);
    if ((node.flags & KR_NODE_OFFERED) == 0) {
      hidden.push_back(index);
      continue;
    }
    const auto note = [&](const KrValue& term, const auto& again) -> void {
      for (const KrValue& item : ItemsOf(term)) again(item, again);
      if (term.tag != KR_GRAPH_VALUE) return;
      const auto entry = users.find(static_cast<int32_t>(term.as.i));
      if (entry == users.end()) return;
      const Layer* owner = owners[index];
      entry->second.insert(owner != nullptr && owner->weight != entry->first ? owner : nullptr);
    };
    for (const KrValue& arg : std::span(node.args, node.op->schema->num_args)) note(arg, note);
  }
  for (const auto& [number, layers_of_it] : users) {
    const KrGraphValue value = graph.ValueAt(number);
    const auto next_hidden = std::ranges::lower_bound(hidden, value.producer);
    if (layers_of_it.contains(nullptr) || value.last_use == graph.num_nodes() ||
        (next_hidden != hidden.end() && *next_hidden <= value.last_use) ||
        Images::Of(value.layout).HasChannelsLast()) {
      continue;
    }
    layouts.KeepChannelsLast(number);
    if (!std::ranges::all_of(layers_of_it,
                             [&](const Layer* l) { return CanFollow(layouts, *l); })) {
      layouts.Forget(number);
      continue;
    }
    graph.Keep({.size = sizeof(KrKeptDef),
                .value = number,
                .nbytes = static_cast<uint64_t>(fusion::CountElements(value.layout) * kFloatBytes),
                .restore = Restore});
  }
}

bool UsesKeptImage(const Layouts& layouts, const Layer& layer) {
  const auto is_kept = [&](const KrValue& term) {
    return term.tag == KR_GRAPH_VALUE && layouts.IsKept(term.as.i);
  };
  const auto reads_kept = [&](int32_t index) {
    const KrGraphNode node = layouts.graph().NodeAt(index);
    return std::any_of(node.args, node.args + node.op->schema->num_args, is_kept);
  };
  return layouts.IsKept(layer.epilogue.result) || std::ranges::any_of(layer.nodes, reads_kept);
}

// For a convolution between row-major images.
bool RepaysTransposing(const Layouts& layouts, const Layer& layer) {
  constexpr int64_t kSmallImage = 64;
  constexpr int64_t kLargeImage = 256;
  constexpr int64_t kLargeFilters = 1 << 14;
  constexpr int64_t kShortSum = 64;
  const KrLayout filters = layouts.Of(layer.weight);
  const int64_t inputs = filters.shape[1];
  const int64_t taps = layer.rows.taps * layer.cols.taps;
  const int64_t pixels = layer.grid().rows;
  const bool has_pad = layer.nodes.front() != layer.head.node;
  // The plain kernel is at its best on these, by more than a fused epilogue would save.
  if (layer.kind == Layer::Kind::kConvolution && pixels > kLargeImage && !has_pad &&
      (taps == 1 || inputs * taps < kShortSum)) {
    return false;
  }
  // The plain kernel would have to copy filters that are laid out for a layer.
  const bool has_own_filters =
      filters.strides[0] == 1 && fusion::CountElements(filters) >= kLargeFilters;
  return layer.nodes.size() > 1 || pixels <= kSmallImage || has_own_filters ||
         (SuitsWinograd(layer, inputs) && inputs >= 2 * kFewestCols);
}

// Whether it would transpose its input and its result, and gain too little for that.
bool IsBetterRowMajor(const Layouts& layouts, const Layer& layer) {
  using enum Layer::Kind;
  if (layer.kind == kProduct || layer.kind == kMaxPool || UsesKeptImage(layouts, layer))
    return false;
  const Images input = Images::Of(layouts.Of(layer.input));
  if (input.channels >= kFewestCols && input.HasChannelsLast()) return false;
  if (layer.kind == kMeanPool && layer.grid().rows == 1) return true;
  const Epilogue& epilogue = layer.epilogue;
  return epilogue.arrangement.StridesOf(layouts.Of(epilogue.result)).value().col != 1 &&
         (layer.weight == kNoValue || !RepaysTransposing(layouts, layer));
}

std::pair<const char*, std::unique_ptr<Algorithm>> AlgorithmOf(const Layouts& layouts,
                                                               const Layer& layer) {
  switch (layer.kind) {
    case Layer::Kind::kProduct:
      return {"product", Directly(layouts, layer)};
    case Layer::Kind::kConvolution:
      if (SuitsWinograd(layer, layouts.Of(layer.input).shape[1])) {
        return {"Winograd convolution", ByWinograd(layouts, layer)};
      }
      return {"convolution", Directly(layouts, layer)};
    case Layer::Kind::kDepthwise:
      return {"depthwise convolution", ChannelByChannel(layouts, layer)};
    case Layer::Kind::kMap:
      return {"channels-last map", WithNoHead()};
    default:
      return {"pooling", ChannelByChannel(layouts, layer)};
  }
}

KrError* RunLayer(const KrPartCall* call) {
  return Protect([&] {
    const auto& layer = *static_cast<const CompiledLayer*>(call->data);
    if (layer.loops != &ActiveLoops()) {
      Fail(KR_ERROR_DECLINED, "the instruction set has been changed");
    }
    layer.algorithm->Run(call->tensors, BoundTail(layer.tail, call->tensors));
  });
}

}  // namespace

void TakeLayers(GraphView graph) {
  if (!graph.MayRound()) return;
  const std::vector<Layer> layers = FindLayers(graph);
  Layouts layouts(graph);
  KeepImages(layers, layouts);
  for (const Layer& layer : layers) {
    if (IsBetterRowMajor(layouts, layer)) continue;
    auto [name, algorithm] = AlgorithmOf(layouts, layer);
    graph.Take(
        {.size = sizeof(KrPartDef),
         .name = name,
         .nodes = layer.nodes.data(),
         .num_nodes = static_cast<int32_t>(layer.nodes.size()),
         .run = RunLayer,
         .data = new CompiledLayer{&ActiveLoops(), Tail(layouts, layer), std::move(algorithm)},
         .destroy = [](void* data) { delete static_cast<CompiledLayer*>(data); }});
  }
}

}  // namespace keyrail::cpu::network
