// A graph's expressions: their numbers in one run, and their text.
#pragma once

#include <string>
#include <vector>

#include "plugins/graph/ir/graph.h"

namespace keyrail::graph {

// What the variables stand for in one run. Under another trace that may be that trace's symbols.
// Each expression is computed at most once, when it is first needed.
class Bindings {
 public:
  explicit Bindings(const Graph& graph)
      : graph_(graph), known_(graph.expressions.size(), kr_none()) {}

  bool IsBound(ExpressionId variable) const { return known_[variable].tag != KR_NONE; }
  void Bind(ExpressionId variable, const KrValue& number);
  // Binds each variable that has an example to it.
  void BindExamples();

  // Any other term than an expression stands for itself. Fails on overflow, on a division by zero,
  // and for a variable that is not bound.
  KrValue Evaluate(const KrValue& term) {
    if (term.tag != kExpression) return term;
    const KrValue& known = known_[term.as.i];
    return known.tag != KR_NONE ? known : Compute(static_cast<ExpressionId>(term.as.i));
  }

  // Binds a variable that is not bound yet. Otherwise says whether the two are equal, which for a
  // symbol becomes an assumption of its owner's.
  bool Match(const KrValue& term, const KrValue& found);
  bool MatchSize(KrSize recorded, KrSize found) {
    return recorded == found || Match(TermOfSize(recorded), Size(found).AsValue());
  }
  // False too if it cannot be computed.
  bool Holds(ExpressionId condition);

  // "x.shape[0] is 3 and n is 4", for the variables in the term.
  std::string Describe(const KrValue& term) const;

 private:
  KrValue Compute(ExpressionId wanted);

  const Graph& graph_;
  std::vector<KrValue> known_;
  std::vector<Value> symbols_;  // Keeps their owners alive.
};

// "+", "<=", "min", "and"; "variable" for one.
const char* SignOf(KrSymOp op);

// As Python would write it, with each variable's name or label. A very large one is cut short.
std::string FormatExpression(const Graph& graph, const KrValue& term,
                             std::string Variable::* spelling = &Variable::name);

}  // namespace keyrail::graph
