#include "plugins/codegen/products/epilogues.h"

#include <map>

#include "libs/fusion/epilogue.h"
#include "plugins/codegen/products/products.h"

namespace keyrail::codegen {
namespace {

// What a launch's parameters have room for, beside those of the product.
constexpr int kMostEpilogueWords = 44;
constexpr int kWordsOfTensor = 6;

// What runs one part. It keeps nothing of the compilation.
struct ProductPart {
  struct Operand {
    int32_t value;
    fusion::GridStrides strides;  // In elements.
  };

  void Run(const KrPartCall& call) const {
    absl::InlinedVector<KrValue, 8> args;
    for (const Value& setting : settings) args.push_back(*setting);
    for (const auto& [index, value] : tensors) args[index] = kr_tensor(call.tensors[value]);
    Destination destination = {.epilogue = text, .numbers = numbers};
    for (const auto& [value, strides] : operands) {
      const KrTensor* x = call.tensors[value];
      const int64_t size = x->itemsize;
      destination.operands.push_back(
          {x, DTypeOf(x), {strides.image * size, strides.row * size, strides.col * size}});
    }
    kernel({call.device, call.stream}, args.data(), {shape.data(), static_cast<int>(shape.size())},
           destination);
  }

  ProductKernel kernel;
  std::vector<int64_t> shape;
  std::vector<Value> settings;  // The product's arguments, with none for each tensor.
  std::vector<std::pair<int, int32_t>> tensors;  // Which value each of those is.
  std::vector<Operand> operands;                 // As in a Destination.
  std::string text;
  std::vector<int64_t> numbers;
};

bool IsRowMajor(const KrLayout& layout) {
  int64_t step = 1;
  for (int i = layout.ndim - 1; i >= 0; step *= layout.shape[i--]) {
    if (layout.shape[i] > 1 && layout.strides[i] != step) return false;
  }
  return true;
}

// The grid of a Destination.
fusion::Arrangement ArrangementOf(const KrLayout& result, bool is_convolution) {
  const int rank = result.ndim;
  fusion::Arrangement arrangement = {.shape = {result.shape, result.shape + rank},
                                     .places = std::vector<int64_t>(rank)};
  const int col_axis = rank - (is_convolution ? 3 : 1);
  const int64_t cols = result.shape[col_axis];
  int64_t place = cols;
  for (int i = rank - 1; i >= 0; --i) {
    arrangement.places[i] = i == col_axis ? 1 : std::exchange(place, place * result.shape[i]);
  }
  const int64_t images = is_convolution && rank == 4 ? result.shape[0] : 1;
  arrangement.grid = {images, place / cols / images, cols};
  return arrangement;
}

class EpilogueFuser {
 public:
  EpilogueFuser(fusion::GraphView graph, NodeJudge& judge) : graph_(graph), judge_(judge) {}

  void TryAt(int32_t index) {
    const KrGraphNode node = graph_.NodeAt(index);
    const ProductOperator* op = graph_.IsFree(index, node) ? OperatorOf(node) : nullptr;
    if (op == nullptr) return;
    const auto value = static_cast<int32_t>(node.results[0].as.i);
    const KrLayout layout = graph_.ValueAt(value).layout;
    const fusion::Epilogue epilogue =
        Find({index, value, ArrangementOf(layout, op->run == RunConvolution)});
    if (epilogue.calls.empty()) return;
    const KrGraphValue result = graph_.ValueAt(epilogue.result);
    const auto strides = epilogue.arrangement.StridesOf(result.layout);
    if (result.last_use <= epilogue.nodes.back() || !strides) return;

    auto part = std::make_unique<ProductPart>();
    part->kernel = op->run;
    part->shape.assign(layout.shape, layout.shape + layout.ndim);
    for (int i = 0; i < op->num_args; ++i) {
      const bool is_tensor = node.args[i].tag == KR_GRAPH_VALUE;
      part->settings.push_back(is_tensor ? Value() : Value::Copy(node.args[i]));
      if (is_tensor) part->tensors.emplace_back(i, node.args[i].as.i);
    }
    part->operands.push_back({epilogue.result, *strides});
    Print(epilogue, layout.dtype, *part);
    std::vector<int32_t> nodes = {index};
    nodes.insert(nodes.end(), epilogue.nodes.begin(), epilogue.nodes.end());
    graph_.Take({.size = sizeof(KrPartDef),
                 .name = op->name,
                 .nodes = nodes.data(),
                 .num_nodes = static_cast<int32_t>(nodes.size()),
                 .run =
                     [](const KrPartCall* call) {
                       return Protect([&] { static_cast<ProductPart*>(call->data)->Run(*call); });
                     },
                 .data = part.release(),
                 .destroy = [](void* data) { delete static_cast<ProductPart*>(data); }});
  }

 private:
  KrLayout LayoutOf(const KrValue& term) const { return graph_.ValueAt(term.as.i).layout; }

  // Null unless the node is a product that its kernel can take with no cast and no copy.
  const ProductOperator* OperatorOf(const KrGraphNode& node) {
    const auto* op = std::ranges::find(kProductOperators, std::string_view(node.op->name),
                                       [](const auto& its) { return std::string_view(its.name); });
    if (op == std::end(kProductOperators) || node.results[0].tag != KR_GRAPH_VALUE ||
        !judge_.MayTake(node, op->num_args)) {
      return nullptr;
    }
    const KrLayout result = LayoutOf(node.results[0]);
    constexpr int64_t kMostResults = int64_t{1} << 34;
    const int64_t count = fusion::CountElements(result);
    if (KindOf(result.dtype) != Kind::kFloat || count == 0 || count > kMostResults ||
        (op->run == RunMatmul && LayoutOf(node.args[1]).ndim < 2)) {
      return nullptr;
    }
    for (int i = 0; i < op->num_args; ++i) {
      if (node.args[i].tag != KR_GRAPH_VALUE) continue;
      const KrLayout layout = LayoutOf(node.args[i]);
      const bool is_quantized = op->run == RunQuantizedLinear && i > 0 && i < 5;
      if (is_quantized ? !IsRowMajor(layout) : layout.dtype != result.dtype) return nullptr;
    }
    return op;
  }

  fusion::Epilogue Find(const fusion::Head& head) {
    int words = kWordsOfTensor;
    return fusion::FindEpilogue(graph_, head, [&](int32_t index, const KrGraphNode& node) {
      std::optional<MapNode> map = judge_.AsMap(node);
      if (!map) return false;
      words -= kWordsOfTensor;  // At least one comes from the epilogue itself.
      for (const MapNode::Operand& operand : map->arguments) {
        words += operand.value.tag == KR_GRAPH_VALUE ? kWordsOfTensor : 1;
      }
      maps_.insert_or_assign(index, *std::move(map));
      return words <= kWordsOfTensor + kMostEpilogueWords;
    });
  }

  // Writes the part's `ApplyEpilogue`, and lists what that reads.
  void Print(const fusion::Epilogue& epilogue, KrDType dtype, ProductPart& part) const {
    Expressions terms;
    std::vector<int> made = {terms.Rounded(terms.Given(ComputeType(dtype), "value"), dtype)};
    for (const fusion::Epilogue::Call& call : epilogue.calls) {
      const KrGraphNode node = graph_.NodeAt(call.node);
      const MapNode& map = maps_.at(call.node);
      std::vector<int> tensors;
      for (int i = 0; i < std::ssize(map.arguments); ++i) {
        if (node.args[i].tag != KR_GRAPH_VALUE) continue;
        if (const auto inner = call.inner.find(i); inner != call.inner.end()) {
          tensors.push_back(made[inner->second]);
          continue;
        }
        const KrLayout layout = LayoutOf(node.args[i]);
        const fusion::GridStrides of_channels = {0, 0, layout.ndim == 1 ? layout.strides[0] : 0};
        part.operands.push_back({static_cast<int32_t>(node.args[i].as.i),
                                 map.kind == MapNode::Kind::kBatchNorm
                                     ? of_channels
                                     : call.arrangement.StridesOf(layout).value_or(of_channels)});
        // The bias has the place after the result's.
        tensors.push_back(terms.Given(
            ComputeType(layout.dtype),
            Concat("Load<@>(places[", part.operands.size(), "], ", int{layout.dtype}, ")")));
      }
      made.push_back(map.AddTo(terms, tensors));
    }
    part.text = Concat(
        "template <typename T>\n"
        "void ApplyEpilogue(T value, int dtype, global char* const* places, const int64_t* "
        "numbers) {",
        terms.Statements(), "\n  Store<", TypeName(terms.TypeOf(made.back()).dtype),
        ">(places[0], ", int{graph_.ValueAt(epilogue.result).layout.dtype}, ", ",
        Expressions::NameOf(made.back()), ");\n}\n");
    part.numbers = terms.numbers();
  }

  fusion::GraphView graph_;
  NodeJudge& judge_;
  std::map<int32_t, MapNode> maps_;  // By the index of the node.
};

}  // namespace

void FuseEpilogues(fusion::GraphView graph, NodeJudge& judge) {
  EpilogueFuser fuser(graph, judge);
  for (int32_t index = 0; index < graph.num_nodes(); ++index) fuser.TryAt(index);
}

}  // namespace keyrail::codegen
