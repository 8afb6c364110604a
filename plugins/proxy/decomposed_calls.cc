// Notes each call that a trace decomposes, so that the trace also gives the graph of whole calls.
#include <algorithm>

#include "libs/contracts/keys.h"
#include "plugins/graph/passes/calls.h"
#include "plugins/graph/passes/notes.h"
#include "plugins/graph/passes/passes.h"
#include "plugins/graph/passes/rewriter.h"
#include "plugins/proxy/decompose.h"
#include "plugins/proxy/trace.h"

namespace keyrail::proxy {
namespace {

// The items of a note. The last, which only a node has, are the results again, in the layouts that
// the operator gives for the arguments that the trace saw. Functional mode may have changed those.
enum Field : uint8_t { kOperator, kArgs, kResults, kAreCopies, kAsMade };

ValueId IdOf(const KrValue& reference) { return static_cast<ValueId>(reference.as.i); }

bool IsDecomposedCall(std::span<const KrValue> note) {
  if (note.size() != kAsMade || note[kOperator].tag != KR_OP) return false;
  const KrOp* op = note[kOperator].as.op;
  return op->schema != nullptr && CanNote(op) && note[kAreCopies].tag == KR_BOOL &&
         std::ssize(ItemsOf(note[kArgs])) == op->schema->num_args &&
         std::ssize(ItemsOf(note[kResults])) == op->schema->num_results &&
         std::ranges::all_of(ItemsOf(note[kResults]), TensorOf);
}

void RecordNote(KrCall& call, const KrValue* args, KrValue* results) {
  Trace& trace = Unwrap<Trace>(call.instance);
  const std::span<const KrValue> note = ItemsOf(args[0]);
  if (!IsDecomposedCall(note)) return trace.Record(call, args, results);
  const KrOp* op = note[kOperator].as.op;
  Results planned(op->schema->num_results);
  Check(api->infer(op, note[kArgs].as.items, nullptr, planned.data()));
  const Value as_made = Value::List(planned.size(), [&](size_t i) {
    KrTensor* result = note[kResults].as.items[i].as.tensor;
    const Sizes strides = StridesOf(planned[static_cast<int>(i)].as.tensor);
    if (HasTag(op, KR_OP_MUTATES) || Known(Equal(StridesOf(result), strides))) {
      return Tensor::Share(result);
    }
    const ModeScope recorded(keys::kProxy.get(), call.instance);
    return "restride"_op(result, SizeList(strides));
  });
  const KrValue items[] = {note[kOperator], note[kArgs], note[kResults], note[kAreCopies],
                           *as_made};
  const KrValue whole = ListValue(items);
  trace.Record(call, &whole, results);
  trace.Amend([](Graph& graph) {
    graph.rewrite.notes.push_back(static_cast<int32_t>(graph.nodes.size() - 1));
  });
}

// Whether the copy's operand can take its place: it lies alike, and nothing else sees its memory.
bool IsNeedless(const Graph& graph, std::span<const int32_t> uses, const Node& copy) {
  if (copy.op != "restride"_op.get()) return false;
  ValueId id = IdOf(copy.args[0]);
  if (!SameLayout(graph.values[id].layout, graph.values[IdOf(copy.results[0])].layout))
    return false;
  while (uses[id] == 1 && graph.values[id].producer != kNobody) {
    const Node& node = graph.nodes[graph.values[id].producer];
    if (!HasTag(node.op, KR_OP_VIEW | KR_OP_MUTATES)) return true;
    id = node.results.size() == 1 ? node.Aliased(0) : kNobody;
    if (id == kNobody) break;
  }
  return false;
}

Object WithoutNotes(const Graph& traced) {
  std::vector<int32_t> uses(traced.values.size());
  const auto use = [&](ValueId id) { ++uses[id]; };
  for (const Node& node : traced.nodes) ForEachReference(node.args, use);
  ForEachReference(traced.outputs, use);

  enum class Fate : uint8_t { kKept, kDropped, kBypassed };
  std::vector<Fate> fates(traced.nodes.size(), Fate::kKept);
  for (const int32_t index : traced.rewrite.notes) {
    fates[index] = Fate::kDropped;
    const std::span<const KrValue> note = TermsIn(traced.nodes[index].args[0]);
    for (uint32_t i = 0; i < note[kResults].count; ++i) {
      const int32_t maker = traced.values[IdOf(note[kResults].as.items[i])].producer;
      const int32_t remaker = traced.values[IdOf(note[kAsMade].as.items[i])].producer;
      if (remaker != maker) fates[remaker] = Fate::kDropped;
      if (note[kAreCopies].as.i != 0 && maker != kNobody &&
          IsNeedless(traced, uses, traced.nodes[maker])) {
        fates[maker] = Fate::kBypassed;
      }
    }
  }
  Rewriter rewriter(traced);
  for (size_t i = 0; i < fates.size(); ++i) {
    const Node& node = traced.nodes[i];
    if (fates[i] == Fate::kKept) rewriter.Add(node);
    if (fates[i] == Fate::kBypassed) rewriter.Replace(IdOf(node.results[0]), IdOf(node.args[0]));
  }
  for (const ChangedCall& call : traced.rewrite.noted) {
    AddOnce(rewriter.graph().rewrite.changed, call);
  }
  return rewriter.Finish();
}

void AddWholeCall(const Graph& traced, std::span<const KrValue> note, Rewriter& rewriter) {
  rewriter.Add({note[kOperator].as.op, TermsIn(note[kArgs]), TermsIn(note[kAsMade]), {}});
  for (uint32_t i = 0; i < note[kResults].count; ++i) {
    const KrValue& result = note[kResults].as.items[i];
    const KrValue& as_made = note[kAsMade].as.items[i];
    if (IdOf(result) == IdOf(as_made)) continue;
    std::vector<KrValue> strides;
    for (const KrSize stride : traced.values[IdOf(result)].strides()) {
      strides.push_back(TermOfSize(stride));
    }
    const KrValue args[] = {as_made, ListValue(strides)};
    rewriter.Add({"restride"_op.get(), args, {&result, 1}, {}});
  }
}

Object WithWholeCalls(const Graph& traced) {
  Rewriter rewriter(traced);
  std::vector<int32_t> whole_calls;
  auto next = traced.rewrite.notes.begin();
  for (int32_t index = 0; index < std::ssize(traced.nodes); ++index) {
    if (next == traced.rewrite.notes.end() || *next != index) {
      rewriter.Add(traced.nodes[index]);
      continue;
    }
    ++next;
    const std::span<const KrValue> note = TermsIn(traced.nodes[index].args[0]);
    const KrOp* op = note[kOperator].as.op;
    const bool writes = HasTag(op, KR_OP_MUTATES);
    if (writes &&
        (index + 1 == std::ssize(traced.nodes) || traced.nodes[index + 1].op != "copy_"_op.get())) {
      continue;
    }
    whole_calls.push_back(static_cast<int32_t>(rewriter.graph().nodes.size()));
    if (writes) {
      rewriter.Add({op, TermsIn(note[kArgs]), traced.nodes[++index].results, {}});
    } else {
      AddWholeCall(traced, note, rewriter);
    }
  }
  const Object with_both = rewriter.Finish();
  Object whole = RemoveDeadNodes(Unwrap<Graph>(with_both.get()), whole_calls);
  // The function itself never made the calls of the decompositions.
  Unwrap<Graph>(whole.get()).rewrite.changed = traced.rewrite.changed;
  return whole;
}

}  // namespace

bool CanNote(const KrOp* op) {
  const KrSchema& schema = *op->schema;
  if (schema.form == KR_FORM_IN_PLACE || schema.form == KR_FORM_OUT) return CanNote(schema.origin);
  constexpr uint64_t kUnsuitable = KR_OP_MUTATES | KR_OP_VIEW | KR_OP_DYNAMIC_SHAPE |
                                   KR_OP_READS_DATA | KR_OP_USES_OFFSET | KR_OP_SERVICE;
  const auto is_tensor = [](const KrParam& result) {
    return result.type == KR_TYPE_TENSOR &&
           (result.flags & (KR_PARAM_LIST | KR_PARAM_OPTIONAL)) == 0;
  };
  return schema.form == KR_FORM_PLAIN && !HasTag(op, kUnsuitable) && schema.num_results > 0 &&
         std::all_of(schema.results, schema.results + schema.num_results, is_tensor);
}

void NoteDecomposed(const KrOp* op, std::span<const KrValue> args, std::span<const KrValue> results,
                    bool are_copies) {
  kNote.Invoke(Borrow({kr_op(op), ListValue(args), ListValue(results), kr_bool(are_copies)}));
}

Object SeparateDecomposed(const Graph& traced) {
  Object decomposed = WithoutNotes(traced);
  Unwrap<Graph>(decomposed.get()).rewrite.original = WithWholeCalls(traced);
  return decomposed;
}

void RegisterNotes(const Registrar& registrar) {
  registrar.Register(KR_ROLE_MODE, kNote.get()->name, "proxy", kKernel<RecordNote>);
}

}  // namespace keyrail::proxy
