// Recognizes the layers of a graph.
#include <set>

#include "plugins/cpu/fusion/overrides.h"
#include "plugins/cpu/network/layer.h"
#include "plugins/cpu/network/tail.h"

namespace keyrail::cpu::network {
namespace {

using fusion::Arrangement;
using fusion::CountElements;
using LayerKind = Layer::Kind;

// With fewer rows a product only streams its weights, which the plain kernel does as well.
constexpr int64_t kFewestProductRows = 5;
constexpr int64_t kFewestProducts = 1 << 18;
constexpr int64_t kMostElements = int64_t{1} << 34;
constexpr int64_t kLargestWindow = 1 << 16;
constexpr int32_t kFurthestPad = 16;

int32_t ValueIn(const KrValue& term) {
  return term.tag == KR_GRAPH_VALUE ? static_cast<int32_t>(term.as.i) : kNoValue;
}

// Of (images, channels, rows, cols), or of just the first two.
Arrangement AsImages(const KrLayout& layout) {
  const KrSize* shape = layout.shape;
  if (layout.ndim == 2) return {{shape[0], 1, shape[1]}, {shape[0], shape[1]}, {shape[1], 1}};
  const int64_t area = shape[2] * shape[3];
  return {{shape[0], area, shape[1]},
          {shape, shape + 4},
          {area * shape[1], 1, shape[3] * shape[1], shape[1]}};
}

class LayerFinder {
 public:
  explicit LayerFinder(GraphView graph) : graph_(graph), claimed_(graph.num_nodes()) {}

  std::vector<Layer> Run() {
    for (int32_t index = 0; index < graph_.num_nodes(); ++index) {
      const KrGraphNode node = graph_.NodeAt(index);
      if (claimed_[index] || !graph_.IsFree(index, node)) continue;
      if (std::optional<Layer> layer = HeadAt(index, node)) Complete(std::move(*layer));
    }
    return std::move(layers_);
  }

 private:
  KrLayout LayoutOf(const KrValue& term) const { return graph_.ValueAt(term.as.i).layout; }

  // Whether this plugin's kernel would run it, on nothing but float32 elements.
  bool IsPlainFloat(const KrGraphNode& node) const {
    const auto suits = [&](const KrValue& term) {
      if (term.tag != KR_GRAPH_VALUE) return true;
      const KrLayout layout = LayoutOf(term);
      const int64_t count = CountElements(layout);
      return layout.dtype == kFloat && count > 0 && count < kMostElements;
    };
    return node.op->schema->num_results == 1 && node.results[0].tag == KR_GRAPH_VALUE &&
           !HasTag(node.op, KR_OP_VIEW | KR_OP_MUTATES) && suits(node.results[0]) &&
           std::all_of(node.args, node.args + node.op->schema->num_args, suits) &&
           KernelOwnerOf(node.op) == KernelOwner::kThisPlugin;
  }

  std::optional<Layer> HeadAt(int32_t index, const KrGraphNode& node) {
    const std::string_view name = node.op->name;
    const bool is_product = name == "linear" || name == "matmul";
    const int32_t image = is_product ? kNoValue : ImageAmong(node);
    if ((!is_product && name != "conv2d" && image == kNoValue) || !IsPlainFloat(node)) return {};
    Layer layer = {.input = ValueIn(node.args[0]), .nodes = {index}};
    layer.head = {index, ValueIn(node.results[0])};
    const KrLayout result = LayoutOf(node.results[0]);
    if (is_product) return AsProduct(node, result, layer) ? std::optional(layer) : std::nullopt;
    if (result.ndim != 4 && (name != "mean" || result.ndim != 2)) return {};
    layer.head.arrangement = AsImages(result);
    layer.width = result.ndim == 4 ? result.shape[3] : 1;
    bool suits = false;
    if (name == "conv2d") {
      suits = AsConvolution(node, layer);
    } else if (name == "max_pool2d" || name == "avg_pool2d") {
      suits = AsPool(node, layer);
    } else if (name == "mean") {
      suits = AsMean(node, layer);
    } else if (fusion::SameShape(graph_.ValueAt(image).layout, result)) {
      layer = {.kind = LayerKind::kMap, .input = image};
      layer.head = {index, image, AsImages(result), /*is_operand=*/true};
      suits = layer.head.arrangement.StridesOf(graph_.ValueAt(image).layout).has_value();
    }
    suits = suits && layer.grid().cols / layer.groups >= kFewestCols;
    return suits ? std::optional(layer) : std::nullopt;
  }

  // The largest argument that a layer of images has made.
  int32_t ImageAmong(const KrGraphNode& node) const {
    int32_t found = kNoValue;
    int64_t largest = 0;
    for (const KrValue& arg : std::span(node.args, node.op->schema->num_args)) {
      if (!images_.contains(ValueIn(arg)) || CountElements(LayoutOf(arg)) <= largest) continue;
      found = ValueIn(arg);
      largest = CountElements(LayoutOf(arg));
    }
    return found;
  }

  bool AsProduct(const KrGraphNode& node, const KrLayout& result, Layer& layer) const {
    const KrLayout left = LayoutOf(node.args[0]);
    if (left.ndim < 2 || LayoutOf(node.args[1]).ndim != 2 || !RowStrideOf(left)) return false;
    layer.kind = LayerKind::kProduct;
    layer.weight = ValueIn(node.args[1]);
    layer.has_inputs_first = node.op == "matmul"_op.get();
    if (!layer.has_inputs_first) layer.bias = ValueIn(node.args[2]);
    const int64_t cols = result.shape[result.ndim - 1];
    const int64_t rows = CountElements(result) / cols;
    Arrangement& arrangement = layer.head.arrangement;
    arrangement = {{1, rows, cols}, {result.shape, result.shape + result.ndim}};
    arrangement.places.assign(result.ndim, 1);
    for (int i = result.ndim - 1; i > 0; --i) {
      arrangement.places[i - 1] = arrangement.places[i] * result.shape[i];
    }
    return rows >= kFewestProductRows && cols >= kFewestCols &&
           left.shape[left.ndim - 1] >= CeilDiv(kFewestProducts, rows * cols);
  }

  bool AsConvolution(const KrGraphNode& node, Layer& layer) const {
    const KrValue* args = node.args;
    const KrSize* filter = LayoutOf(args[1]).shape;
    const bool is_depthwise = filter[1] == 1 && filter[0] == args[6].as.i;
    layer.kind = is_depthwise ? LayerKind::kDepthwise : LayerKind::kConvolution;
    layer.groups = is_depthwise ? 1 : args[6].as.i;
    layer.weight = ValueIn(args[1]);
    layer.bias = ValueIn(args[2]);
    layer.rows = Window::Of(0, filter[2], args[3], args[4], args[5]);
    layer.cols = Window::Of(1, filter[3], args[3], args[4], args[5]);
    FoldPad(layer);
    return HasModestWindows(layer);
  }

  // Takes the `pad` that makes the input, if it only puts zeros around images, for this layer.
  void FoldPad(Layer& layer) const {
    const KrGraphValue padded = graph_.ValueAt(layer.input);
    const int32_t head = layer.head.node;
    if (padded.producer < std::max(0, head - kFurthestPad) || padded.last_use != head ||
        layer.input == layer.weight) {
      return;
    }
    const KrGraphNode pad = graph_.NodeAt(padded.producer);
    if (pad.op != "pad"_op.get() || !graph_.IsFree(padded.producer, pad) ||
        StringOf(pad.args[2]) != "constant") {
      return;
    }
    const auto is_zero = [](const KrValue& number) {
      return number.tag == KR_FLOAT ? number.as.f == 0 : number.tag == KR_INT && number.as.i == 0;
    };
    const std::span<const KrValue> widths = ItemsOf(pad.args[1]);
    if (!std::ranges::all_of(widths.first(4), is_zero) ||
        !std::ranges::all_of(ItemsOf(pad.args[3]), is_zero) ||
        CountElements(LayoutOf(pad.args[0])) == 0) {
      return;
    }
    for (int32_t index = padded.producer + 1; index < head; ++index) {
      const KrGraphNode other = graph_.NodeAt(index);
      if ((other.flags & KR_NODE_OFFERED) == 0 || HasTag(other.op, KR_OP_MUTATES) ||
          fusion::Mentions(std::span(other.args, other.op->schema->num_args), layer.input)) {
        return;
      }
    }
    layer.input = ValueIn(pad.args[0]);
    layer.nodes.insert(layer.nodes.begin(), padded.producer);
    layer.rows.before += widths[4].as.i;
    layer.rows.after += widths[5].as.i;
    layer.cols.before += widths[6].as.i;
    layer.cols.after += widths[7].as.i;
  }

  bool AsPool(const KrGraphNode& node, Layer& layer) const {
    const KrValue* args = node.args;
    const bool is_max = node.op == "max_pool2d"_op.get();
    const KrValue dilation = is_max ? args[4] : kr_none();
    layer.kind = is_max ? LayerKind::kMaxPool : LayerKind::kMeanPool;
    layer.rows = Window::OfPool(0, args[1], args[2], args[3], dilation);
    layer.cols = Window::OfPool(1, args[1], args[2], args[3], dilation);
    if (is_max) return HasModestWindows(layer);
    // Every window has to have the same divisor.
    const bool counts_all = args[5].as.i != 0 || layer.rows.before + layer.cols.before == 0;
    return counts_all && args[4].as.i == 0 && args[6].tag == KR_NONE && HasModestWindows(layer);
  }

  bool AsMean(const KrGraphNode& node, Layer& layer) const {
    const std::span<const KrValue> axes = ItemsOf(node.args[1]);
    if (axes.size() != 2 || AxisOf(axes[0], 4) < 2 || AxisOf(axes[1], 4) < 2) return false;
    const KrSize* shape = LayoutOf(node.args[0]).shape;
    layer.kind = LayerKind::kMeanPool;
    layer.rows.taps = shape[2];
    layer.cols.taps = shape[3];
    return HasModestWindows(layer);
  }

  // A layer spells its padding out, which must not dwarf the image.
  bool HasModestWindows(const Layer& layer) const {
    const KrSize* shape = graph_.ValueAt(layer.input).layout.shape;
    const auto is_modest = [](const Window& w, int64_t size) {
      const int64_t limit = size + 8;
      return w.before <= limit && w.after <= limit && w.stride <= limit && w.dilation <= limit;
    };
    return is_modest(layer.rows, shape[2]) && is_modest(layer.cols, shape[3]) &&
           layer.rows.taps <= kLargestWindow / layer.cols.taps;
  }

  // The plain kernels suit thin products, and filters that lie as PyTorch's do but meet few pixels.
  bool IsBetterPlain(const Layer& layer) const {
    constexpr int64_t kThin = 32;
    constexpr int64_t kFewPixels = 16;
    if (layer.weight == kNoValue) return false;
    const KrGraphValue weight = graph_.ValueAt(layer.weight);
    const fusion::Grid& grid = layer.grid();
    if (layer.kind == LayerKind::kProduct) {
      return layer.epilogue.calls.empty() &&
             std::min(weight.layout.shape[0], weight.layout.shape[1]) < kThin;
    }
    return layer.kind == LayerKind::kConvolution && grid.images * grid.rows < kFewPixels &&
           weight.layout.strides[0] != 1 && (weight.flags & KR_VALUE_CACHEABLE) == 0;
  }

  void Complete(Layer layer) {
    // A norm along the channels needs all of a pixel's at once. A product's rows lie dense already.
    const bool takes_norm =
        layer.kind == LayerKind::kDepthwise ||
        (layer.kind == LayerKind::kConvolution && layer.groups == 1 && layer.grid().rows >= 256 &&
         !SuitsWinograd(layer, graph_.ValueAt(layer.input).layout.shape[1]));
    layer.epilogue =
        fusion::FindEpilogue(graph_, layer.head, [&](int32_t index, const KrGraphNode& node) {
          return !claimed_[index] && IsPlainFloat(node) && Tail::Applies(graph_, index) &&
                 (takes_norm || node.op != "layer_norm"_op.get());
        });
    const Epilogue& epilogue = layer.epilogue;
    layer.nodes.insert(layer.nodes.end(), epilogue.nodes.begin(), epilogue.nodes.end());
    const KrGraphValue result = graph_.ValueAt(epilogue.result);
    if (layer.nodes.empty() || result.last_use <= layer.nodes.back() ||
        !epilogue.arrangement.StridesOf(result.layout)) {
      return;
    }
    if (IsBetterPlain(layer)) return;
    for (const int32_t index : layer.nodes) claimed_[index] = true;
    const Arrangement& arrangement = epilogue.arrangement;
    if (layer.kind != LayerKind::kProduct && arrangement.shape.size() == 4 &&
        arrangement.HasColsAt(1)) {
      images_.insert(epilogue.result);
    }
    layers_.push_back(std::move(layer));
  }

  GraphView graph_;
  std::vector<bool> claimed_;
  std::set<int32_t> images_;
  std::vector<Layer> layers_;
};

}  // namespace

std::optional<int64_t> RowStrideOf(const KrLayout& left) {
  const int last = left.ndim - 1;
  if (left.shape[last] > 1 && left.strides[last] != 1) return {};
  Nest<1> rows;
  for (int i = 0; i < last; ++i) rows.Push({left.shape[i], {left.strides[i]}});
  rows.Coalesce();
  if (rows.rank() > 1) return {};
  return rows.TakeInnermost().strides[0];
}

std::vector<Layer> FindLayers(GraphView graph) { return LayerFinder(graph).Run(); }

}  // namespace keyrail::cpu::network
