#include "plugins/proxy/text.h"

#include <algorithm>

#include "absl/strings/str_join.h"
#include "keyrail/sdk/element.h"
#include "keyrail/sdk/format.h"

namespace keyrail::proxy {
namespace {

constexpr int64_t kMaxElementsShown = 8;

// "a, b, c", from the string `format(item)` of each.
template <typename Items, typename Format>
std::string Join(const Items& items, Format&& format) {
  return absl::StrJoin(items, ", ",
                       [&](std::string* text, const auto& item) { *text += format(item); });
}

// In row-major order.
std::string FormatElements(const KrTensor* tensor) {
  if (!IsHostBlock(tensor)) return "...";
  std::string text;
  for (int64_t i = 0; i < std::min(tensor->numel, kMaxElementsShown); ++i) {
    const Value element = LoadElement(DTypeOf(tensor), DataOf<char>(tensor) + i * tensor->itemsize);
    text += Concat(i > 0 ? ", " : "", FormatValue(*element));
  }
  if (RankOf(tensor) == 0) return text;
  return Concat("[", text, tensor->numel > kMaxElementsShown ? ", ...]" : "]");
}

std::string FormatTerm(const Graph& graph, const KrValue& term) {
  if (term.tag == kReference) return NameOf(graph, static_cast<ValueId>(term.as.i));
  if (term.tag == KR_TENSOR) return FormatElements(term.as.tensor);
  if (term.tag != kOpenList) return FormatValue(term);
  return "[" + Join(TermsIn(term), [&](const KrValue& item) { return FormatTerm(graph, item); }) +
         "]";
}

std::string FormatTerms(const Graph& graph, std::span<const KrValue> terms) {
  return Join(terms, [&](const KrValue& term) { return FormatTerm(graph, term); });
}

// "x: float32[2, 3]", with the device unless it is the host.
std::string Declare(const Graph& graph, ValueId id) {
  const ValueInfo& info = graph.values[id];
  return Concat(NameOf(graph, id), ": ", FormatType(info.layout.dtype, info.shape()),
                IsHost(info.device) ? "" : Concat(" @ ", info.device->label));
}

std::string FormatNode(const Graph& graph, const Node& node) {
  if (ReadsValues(node)) return "assert " + FormatRead(graph, node);
  std::vector<ValueId> results;
  ForEachReference(node.results, [&](ValueId id) { results.push_back(id); });
  // An in-place call whose result nothing uses is a statement, as it was in the program.
  const bool unused = std::ranges::all_of(
      results, [&](ValueId id) { return std::ranges::count(node.last_uses, id) > 0; });
  if (results.empty() || (unused && HasTag(node.op, KR_OP_MUTATES))) return FormatCall(graph, node);
  return Concat(Join(results, [&](ValueId id) { return Declare(graph, id); }), " = ",
                FormatCall(graph, node));
}

}  // namespace

std::string NameOf(const Graph& graph, ValueId id) {
  const ValueInfo& info = graph.values[id];
  if (info.producer == kNobody) return graph.sources[info.source].name;
  int count = 0;
  int position = 0;
  ForEachReference(graph.nodes[info.producer].results, [&](ValueId result) {
    if (result == id) position = count;
    ++count;
  });
  return count == 1 ? Concat("v", info.producer) : Concat("v", info.producer, "_", position);
}

std::string FormatCall(const Graph& graph, const Node& node) {
  std::vector<std::string> args;
  for (size_t i = 0; i < node.args.size(); ++i) {
    const KrParam& param = node.op->schema->args[i];
    const bool has_default = (param.flags & KR_PARAM_DEFAULT) != 0;
    if (has_default && Identical(param.default_value, node.args[i])) continue;
    const bool named = has_default || (param.flags & KR_PARAM_KEYWORD) != 0;
    args.push_back(Concat(named ? Concat(param.name, "=") : "", FormatTerm(graph, node.args[i])));
  }
  return Concat(node.op->name, "(", absl::StrJoin(args, ", "), ")");
}

bool ReadsValues(const Node& node) {
  return std::ranges::any_of(node.results, [](const KrValue& term) {
    return term.tag != kReference && term.tag != kOpenList && term.tag != KR_NONE &&
           !(term.tag == KR_LIST && term.count == 0);
  });
}

std::string FormatRead(const Graph& graph, const Node& node) {
  const std::string seen = FormatTerms(graph, node.results);
  return Concat(FormatCall(graph, node), " == ", node.results.size() > 1 ? "(" + seen + ")" : seen);
}

std::string FormatGraph(const Graph& graph) {
  const std::span inputs(graph.sources.data(), graph.num_inputs);
  std::string text = Concat(
      "def graph(", Join(inputs, [&](const Source& input) { return Declare(graph, input.value); }),
      "):\n");
  for (const Source& source : graph.sources) {
    if (!source.tensor) continue;
    const bool literal = source.kind == Source::Kind::kLiteral;
    text += Concat("    ", Declare(graph, source.value),
                   literal ? " = " + FormatElements(source.tensor.get()) : "  # captured", "\n");
  }
  for (const Node& node : graph.nodes) text += Concat("    ", FormatNode(graph, node), "\n");
  return Concat(text, "    return", graph.outputs.empty() ? "" : " ",
                Join(graph.outputs, [&](ValueId id) { return NameOf(graph, id); }));
}

}  // namespace keyrail::proxy
