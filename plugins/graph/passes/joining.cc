// A rewritten graph and its original as one list of nodes, so that they are saved or moved together
// and go on sharing their captured tensors. docs/reference/graph-files.md specifies the note
// between them.
#include <algorithm>

#include "libs/hash_table/hash_table.h"
#include "plugins/graph/passes/notes.h"
#include "plugins/graph/passes/overrides.h"
#include "plugins/graph/passes/rewriter.h"

namespace keyrail::graph {
namespace {

constexpr std::string_view kWord = "rewritten";
enum Field : uint8_t { kName, kOutputs, kChanged, kChangedInOriginal, kMayRound, kNumFields };

bool BringsNoMemory(const Graph& original, const Graph& graph) {
  HashSet<const KrStorage*> held;
  for (const Source& source : graph.sources) {
    if (source.tensor) held.insert(source.tensor->storage);
  }
  return std::ranges::all_of(original.sources, [&](const Source& source) {
    return source.kind != Source::Kind::kCaptured || !source.tensor ||
           held.contains(source.tensor->storage);
  });
}

// A file has to load wherever the operators of the graph's own nodes are defined.
bool BringsNoOperator(const Graph& original, const Graph& graph) {
  HashSet<const KrOp*> called;
  for (const Node& node : graph.nodes) called.insert(node.op);
  return std::ranges::all_of(original.nodes, [&](const Node& node) {
    const char* plugin = node.op->schema->plugin;
    return called.contains(node.op) || (plugin != nullptr && std::string_view(plugin) == "ops");
  });
}

// Operators go by name, for the same reason.
Value Describe(std::span<const ChangedCall> calls) {
  return Value::List(calls.size(), [&](size_t i) {
    const ChangedCall& call = calls[i];
    const bool has_own = call.had_own_derivative || DerivativeOf(call.op) == Derivative::kForeign;
    return Value::Copy(
        Borrow({StringValue(call.op->name), call.device ? kr_device(call.device) : kr_none(),
                kr_bool(call.is_decomposed), kr_int(call.overrides), kr_bool(has_own)}));
  });
}

std::span<const KrValue> ListIn(const KrValue& term) {
  if (term.tag != KR_LIST && term.tag != kOpenList) {
    Fail(KR_ERROR_VALUE, "the note on its original is malformed");
  }
  return TermsIn(term);
}

std::vector<ChangedCall> ParseCalls(const KrValue& list, const KrDevice* device) {
  std::vector<ChangedCall> calls;
  for (const KrValue& item : ListIn(list)) {
    const std::span<const KrValue> fields = ListIn(item);
    if (fields.size() != 5 || fields[0].tag != KR_STRING ||
        (fields[1].tag != KR_DEVICE && fields[1].tag != KR_NONE) || fields[2].tag != KR_BOOL ||
        fields[3].tag != KR_INT || fields[4].tag != KR_BOOL) {
      Fail(KR_ERROR_VALUE, "the note on its original has a malformed call");
    }
    // Nobody can have overridden an operator that is not defined here.
    const KrOp* op = api->op_find(std::string(StringOf(fields[0])).c_str());
    const KrDevice* recorded = fields[1].tag == KR_DEVICE ? fields[1].as.device : nullptr;
    calls.push_back({op != nullptr ? op : kNote.get(), device != nullptr ? device : recorded,
                     fields[2].as.i != 0, static_cast<int32_t>(fields[3].as.i),
                     fields[4].as.i != 0});
  }
  return calls;
}

bool IsBetween(const Node& node) {
  if (node.op != kNote.get() || (node.args[0].tag != KR_LIST && node.args[0].tag != kOpenList)) {
    return false;
  }
  const std::span<const KrValue> note = TermsIn(node.args[0]);
  return (note.size() == kMayRound || note.size() == kNumFields) &&
         Identical(note[kName], StringValue(kWord));
}

bool IsOutput(const KrValue& term) {
  return term.tag == kReference || term.tag == kExpression ||
         (term.tag >= KR_BOOL && term.tag <= KR_FLOAT);
}

}  // namespace

Object JoinOriginal(const Graph& graph, bool is_for_file) {
  const Graph* original = TryUnwrap<Graph>(graph.rewrite.original.get());
  if (original != nullptr &&
      (!BringsNoMemory(*original, graph) || (is_for_file && !BringsNoOperator(*original, graph)))) {
    original = nullptr;
  }
  Rewriter rewriter(graph);
  rewriter.graph().rewrite.changed.clear();
  rewriter.graph().rewrite.may_round = false;
  rewriter.graph().rewrite.moved.clear();
  for (const Node& node : graph.nodes) rewriter.Add(node);
  const Value changed = Describe(graph.rewrite.changed);
  const Value in_original = original != nullptr ? Describe(original->rewrite.changed) : Value();
  const KrValue fields[] = {StringValue(kWord), ListValue(graph.outputs), *changed, *in_original,
                            kr_bool(true)};
  const KrValue note = kr_list(fields, graph.rewrite.may_round ? kNumFields : kMayRound);
  rewriter.Add({kNote.get(), {&note, 1}, {}, {}});
  if (original != nullptr) {
    rewriter.SwitchTo(*original);
    for (const Node& node : original->nodes) rewriter.Add(node);
  }
  return rewriter.Finish();
}

Object SeparateOriginal(const Graph& joined, const KrDevice* device) {
  const auto between = std::ranges::find_if(joined.nodes, IsBetween);
  if (between == joined.nodes.end()) return nullptr;
  const std::span<const KrValue> note = TermsIn(between->args[0]);
  const std::span<const KrValue> outputs = ListIn(note[kOutputs]);
  const auto is_alike = [](const KrValue& ours, const KrValue& theirs) {
    return IsOutput(ours) && ours.tag == theirs.tag;
  };
  if (!std::ranges::equal(outputs, joined.outputs, is_alike)) {
    Fail(KR_ERROR_VALUE, "its original has other outputs");
  }
  Rewriter rewritten(joined);
  std::for_each(joined.nodes.begin(), between, [&](const Node& node) { rewritten.Add(node); });
  rewritten.graph().rewrite.changed = ParseCalls(note[kChanged], device);
  rewritten.graph().rewrite.may_round =
      note.size() > kMayRound && Identical(note[kMayRound], kr_bool(true));
  if (note[kChangedInOriginal].tag != KR_NONE) {
    Rewriter original(joined);
    std::for_each(between + 1, joined.nodes.end(), [&](const Node& node) { original.Add(node); });
    original.graph().rewrite.changed = ParseCalls(note[kChangedInOriginal], device);
    rewritten.graph().rewrite.original = original.Finish();
  }
  return rewritten.Finish(outputs);
}

}  // namespace keyrail::graph
