#include "plugins/graph/passes/effects.h"

#include <algorithm>
#include <numeric>

#include "plugins/graph/passes/calls.h"
#include "plugins/graph/passes/overrides.h"

namespace keyrail::graph {
namespace {

bool HoldsObject(const KrValue& term) {
  if (term.tag == KR_OBJECT || term.tag == KR_STORAGE) return true;
  return (HasItems(term) || IsOpen(term)) && std::ranges::any_of(TermsIn(term), HoldsObject);
}

bool HasIntegers(const Graph& graph, std::span<const KrValue> terms) {
  bool found = false;
  ForEachReference(terms, [&](ValueId id) { found |= IsInteger(graph.values[id].layout.dtype); });
  return found;
}

// No guard says that a symbolic number fits the dtype in which it is used.
bool MayOverflow(const Graph& graph, const Node& node) {
  bool has_symbolic_number = false;
  for (size_t i = 0; i < node.args.size(); ++i) {
    const KrType type = node.op->schema->args[i].type;
    if (type == KR_TYPE_SYM_INT || type == KR_TYPE_INDEX) continue;
    ForEachExpression(node.args.subspan(i, 1), [&](ExpressionId) { has_symbolic_number = true; });
  }
  if (!has_symbolic_number) return false;
  if (std::string_view(node.op->name) == "arange") {
    const KrDType dtype = graph.values[node.results[0].as.i].layout.dtype;
    return IsInteger(dtype) && dtype != KR_DTYPE_INT64;
  }
  return HasIntegers(graph, node.args) || HasIntegers(graph, node.results);
}

}  // namespace

bool IsBuiltIn(const KrOp* op) {
  return op->schema->plugin != nullptr && std::string_view(op->schema->plugin) == "ops";
}

bool MayRaise(const Graph& graph, const Node& node) {
  const KrSchema& schema = *node.op->schema;
  // Nothing makes the author of another operator say that it checks its data.
  if (!IsBuiltIn(node.op) || HasTag(node.op, KR_OP_CHECKS_DATA)) return true;
  Value may_raise;  // True, or the name of an argument that is checked if it holds integers.
  Check(api->attribute_get(PlainForm(node.op), "may_raise", may_raise.Out()));
  if (Identical(*may_raise, kr_bool(true))) return true;
  for (int i = 0; i < schema.num_args; ++i) {
    const bool is_checked = Identical(*may_raise, StringValue(schema.args[i].name));
    if (is_checked && HasIntegers(graph, node.args.subspan(i, 1))) return true;
  }
  return MayOverflow(graph, node);
}

bool HasHiddenEffects(const Node& node) {
  const bool shows_nothing = node.results.empty() && !HasTag(node.op, KR_OP_MUTATES);
  const bool has_own_generator = HasTag(node.op, KR_OP_RANDOM) && !HasTensorArguments(node);
  return shows_nothing || has_own_generator || node.DependsOnData() ||
         std::ranges::any_of(node.args, HoldsObject);
}

Effects::Effects(const Graph& graph)
    : storage_of_(graph.values.size()),
      storages_(graph.values.size()),
      returned_(graph.values.size()) {
  std::iota(storage_of_.begin(), storage_of_.end(), 0);
  tensor_of_ = storage_of_;
  for (const Source& source : graph.sources) {
    // The guards see to it that what is written overlaps nothing else.
    const int32_t first = source.same_as != kNobody ? source.same_as : source.placement.leader;
    if (first != kNobody) storage_of_[source.value] = storage_of_[graph.sources[first].value];
    On(source.value).is_source = true;
  }
  const auto lose_track = [&](ValueId id) { On(id).relaid = On(id).escapes = true; };
  for (const Node& node : graph.nodes) {
    const bool relays = HasTag(node.op, KR_OP_IN_PLACE_VIEW);
    ForEachWrittenValue(node,
                        [&](ValueId id) { (relays ? On(id).relaid : On(id).written) = true; });
    if (relays && node.op->schema->origin == nullptr) {
      // The tensor that takes on this storage may be the caller's.
      ForEachReference(node.args.subspan(1), lose_track);
    }
    for (int i = 0; i < std::ssize(node.results); ++i) {
      const ValueId aliased = node.Aliased(i);
      if (aliased == kNobody) {
        // With a list, the schema does not say which result goes with which argument.
        if (const int alias = node.op->schema->results[i].alias; alias >= 0) {
          ForEachReference(node.args.subspan(alias, 1), lose_track);
          ForEachReference(node.results.subspan(i, 1), lose_track);
        }
        continue;
      }
      const bool is_same_tensor = HasTag(node.op, KR_OP_MUTATES) && !relays;
      ForEachReference(node.results.subspan(i, 1), [&](ValueId id) {
        storage_of_[id] = storage_of_[aliased];
        if (is_same_tensor) tensor_of_[id] = tensor_of_[aliased];
      });
    }
  }
  ForEachReference(graph.outputs, [&](ValueId id) {
    On(id).escapes = true;
    MarkReturned(id);
  });
}

}  // namespace keyrail::graph
