#include "plugins/graph/ir/text.h"

#include <algorithm>

#include "absl/strings/str_join.h"
#include "keyrail/sdk/element.h"
#include "keyrail/sdk/format.h"
#include "plugins/graph/ir/expression.h"

namespace keyrail::graph {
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
  if (term.tag == kExpression) return FormatExpression(graph, term);
  if (term.tag == kOpenSlice) {
    const auto part = [&](int i) {
      return term.as.items[i].tag == KR_NONE ? "" : FormatTerm(graph, term.as.items[i]);
    };
    return Concat(part(0), ":", part(1), part(2).empty() ? "" : ":", part(2));
  }
  if (term.tag != kOpenList) return FormatValue(term);
  return "[" + Join(TermsIn(term), [&](const KrValue& item) { return FormatTerm(graph, item); }) +
         "]";
}

std::string FormatTerms(const Graph& graph, std::span<const KrValue> terms) {
  return Join(terms, [&](const KrValue& term) { return FormatTerm(graph, term); });
}

// "x: float32[2, s0]", with the device unless it is the host; or "n: int".
std::string Declare(const Graph& graph, const KrValue& term) {
  if (term.tag != kReference) return FormatTerm(graph, term) + ": int";
  const ValueInfo& info = graph.values[term.as.i];
  const std::string shape =
      Join(info.shape(), [&](KrSize size) { return FormatTerm(graph, TermOfSize(size)); });
  return Concat(FormatTerm(graph, term), ": ", DTypeName(info.layout.dtype), "[", shape, "]",
                IsHost(info.device) ? "" : Concat(" @ ", info.device->label));
}

std::string DeclareAll(const Graph& graph, std::span<const KrValue> terms) {
  return Join(terms, [&](const KrValue& term) { return Declare(graph, term); });
}

std::string FormatNode(const Graph& graph, const Node& node) {
  if (ReadsValues(node)) return "assert " + FormatRead(graph, node);
  std::vector<KrValue> results;
  // An in-place call whose result nothing uses is a statement, as it was in the program.
  bool is_statement = HasTag(node.op, KR_OP_MUTATES);
  ForEachReference(node.results, [&](ValueId id) {
    results.push_back(Reference(id));
    is_statement = is_statement && std::ranges::count(node.last_uses, id) > 0;
  });
  ForEachExpression(node.results, [&](ExpressionId id) {
    results.push_back(ExpressionTerm(id));
    is_statement = false;
  });
  if (results.empty() || is_statement) return FormatCall(graph, node);
  return Concat(DeclareAll(graph, results), " = ", FormatCall(graph, node));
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
    return IsPlain(term) && term.tag != KR_NONE && !(term.tag == KR_LIST && term.count == 0);
  });
}

std::string FormatRead(const Graph& graph, const Node& node) {
  const std::string seen = FormatTerms(graph, node.results);
  return Concat(FormatCall(graph, node), " == ", node.results.size() > 1 ? "(" + seen + ")" : seen);
}

std::string FormatGraph(const Graph& graph) {
  std::string text = Concat("def graph(", DeclareAll(graph, graph.inputs), "):\n");
  for (const Source& source : graph.sources) {
    if (!source.tensor) continue;
    const bool literal = source.kind == Source::Kind::kLiteral;
    text += Concat("    ", Declare(graph, Reference(source.value)),
                   literal ? " = " + FormatElements(source.tensor.get()) : "  # captured", "\n");
  }
  // Those that are checked at the start are among the guards, and are no part of the program.
  auto checkpoint = std::ranges::upper_bound(graph.checkpoints, kNobody, {}, &Checkpoint::after);
  for (int32_t i = 0; i < std::ssize(graph.nodes); ++i) {
    text += Concat("    ", FormatNode(graph, graph.nodes[i]), "\n");
    for (; checkpoint != graph.checkpoints.end() && checkpoint->after == i; ++checkpoint) {
      text += Concat("    assert ", FormatTerm(graph, ExpressionTerm(checkpoint->condition)), "\n");
    }
  }
  return Concat(text, "    return", graph.outputs.empty() ? "" : " ",
                FormatTerms(graph, graph.outputs));
}

}  // namespace keyrail::graph
