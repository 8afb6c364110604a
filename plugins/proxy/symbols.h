// Turns the symbols that a trace meets into its graph's expressions.
#pragma once

#include <string>
#include <vector>

#include "libs/hash_table/hash_table.h"
#include "plugins/proxy/graph_names.h"

namespace keyrail::proxy {

// A symbol is *foreign* if it has no variable that was declared here. It belongs to an outer trace,
// or to a call that this one did not see, so no run could bind it. The graph gets its number, and
// its owner a guard.
class SymbolTable {
 public:
  explicit SymbolTable(Graph& graph) : graph_(graph) {}

  // Whether it is a variable that has not been met before.
  bool IsNewVariable(const KrValue& value) const;
  // The label is the owner's text for it, unless it depends on data.
  void Declare(const KrValue& variable, std::string name);

  KrValue TermOf(const KrValue& symbol);
  KrSize SizeOf(KrSize size) { return kr_size_is_symbolic(size) ? Translate(size) : size; }
  // The way back from a size in the graph.
  Size Recall(KrSize recorded) const {
    const KrValue term = TermOfSize(recorded);
    return Size::Of(term.tag == kExpression ? symbols_[term.as.i] : term);
  }
  // Whether a size in the graph is provably that of a tensor.
  bool Same(KrSize recorded, KrSize size) {
    return recorded == size || SameSymbolic(recorded, size);
  }
  // Adds a symbolic bool to the graph's conditions, unless it is foreign.
  void Assume(const KrValue& condition);

 private:
  void HoldOwner(const KrValue& symbol);
  KrValue Visit(const KrValue& symbol);
  KrValue Add(const KrValue& symbol, const Expression& expression);
  KrSize Translate(KrSize size);
  bool SameSymbolic(KrSize recorded, KrSize size);

  Graph& graph_;
  HashMap<const KrSym*, KrValue> terms_;  // None for a foreign one.
  std::vector<KrValue> symbols_;          // One for each expression.
  std::vector<Object> owners_;            // So that no address is reused.
};

}  // namespace keyrail::proxy
