// Finds a formula among a graph's nodes, from its last node backwards, and puts others in its
// place.
#pragma once

#include <optional>
#include <string_view>
#include <vector>

#include "plugins/graph/ir/expression.h"
#include "plugins/graph/passes/effects.h"
#include "plugins/graph/passes/overrides.h"
#include "plugins/graph/passes/rewriter.h"

namespace keyrail::graph {

using Term = KrValue;
using Shape = std::vector<KrSize>;

inline bool Same(const Term& a, const Term& b) { return Identical(a, b); }
inline Shape BatchOf(const Shape& shape) { return {shape.begin(), shape.end() - 2}; }

// Whether a `slice` with these indices takes neighbours in order. If it also leaves as many
// elements as there were, it has changed none of them.
bool HasUnitSteps(const Term& indices);

// The number as a tensor of that dtype holds it.
std::optional<double> RoundedTo(KrDType dtype, std::optional<double> number);

class Matcher {
 public:
  // Matches the formula that ends in `root` and, if it `IsReplaceable`, emits nodes whose last
  // gives the same tensor. False if it emitted nothing.
  using Rule = bool (*)(Matcher& matcher, const Term& root);

  // Tries the rule on each node, from the last, so that the longest form of a formula wins. Gives
  // null if it never applied. Nodes that only fed a formula are left for RemoveDeadNodes.
  static Object Apply(const Graph& graph, Rule rule);

  // ---- Reading. Sizes compare equal if the guards make them so.

  static bool IsTensor(const Term& term) { return term.tag == kReference; }
  const ValueInfo& InfoOf(const Term& tensor) const;
  KrDType DTypeOf(const Term& tensor) const { return InfoOf(tensor).layout.dtype; }
  int RankOf(const Term& tensor) const { return InfoOf(tensor).layout.ndim; }
  Shape ShapeOf(const Term& tensor) const;
  // What one of those sizes was in the trace.
  double ExampleOf(KrSize size);
  // Whether the term is a number or an expression that equals this one of a shape's sizes.
  bool IsSize(const Term& term, KrSize size) const;
  // Whether both are tensors of one floating-point dtype, on one device.
  bool AreAlike(const Term& a, const Term& b) const;
  bool IsRowMajor(const Term& tensor);
  // Whether an axis, or a list of just one, is the last of that tensor's.
  bool IsLastAxis(const Term& axis, const Term& tensor) const;
  // Of a number, or of a tensor that is made to hold the same one everywhere.
  std::optional<double> NumberOf(const Term& term);
  bool Is(const Term& term, double number) { return NumberOf(term) == number; }
  // Whether the guards keep a number or an expression above zero.
  bool IsPositive(const Term& term, int depth = 8) const;

  // ---- Matching. Each gives the arguments of the call of `op` that made the term, or null.

  // For a node that the formula replaces, which nothing else may use.
  const Term* Open(const Term& term, std::string_view op);
  // For one that may stay, but whose arguments are to be read in its place.
  const Term* Peek(const Term& term, std::string_view op);
  // For one that only has to be known, since nothing is computed from its arguments afresh.
  const Term* Inspect(const Term& term, std::string_view op) const;
  // The tensor whose last two axes a view exchanges, or none.
  Term Untransposed(const Term& term);

  // Forgets what `attempt` opened unless it returns true.
  template <typename Attempt>
  bool Try(const Attempt& attempt) {
    const size_t count = opened_.size();
    if (attempt()) return true;
    opened_.resize(count);
    return false;
  }
  // Gives what `find` gives, and lets the nodes that it opened stay for their other uses.
  template <typename Find>
  auto Sparing(const Find& find) {
    const size_t count = opened_.size();
    const auto found = find();
    opened_.resize(count);
    return found;
  }
  // Opens a commutative operator, and tries `attempt(a, b)` on its operands in both orders.
  template <typename Attempt>
  bool Either(const Term& term, std::string_view op, const Attempt& attempt) {
    return Try([&] {
      const Term* args = Open(term, op);
      return args != nullptr && (Try([&] { return attempt(args[0], args[1]); }) ||
                                 Try([&] { return attempt(args[1], args[0]); }));
    });
  }
  // Whether `holds(term)` for the result of each node that has been opened.
  template <typename Predicate>
  bool AllOpened(const Predicate& holds) const {
    return std::ranges::all_of(
        opened_, [&](int32_t index) { return holds(graph_.nodes[index].results[0]); });
  }
  // Whether some opened node has only arguments for which `holds(term)`.
  template <typename Predicate>
  bool AnyOpenedTakesOnly(const Predicate& holds) const {
    return std::ranges::any_of(opened_, [&](int32_t index) {
      return std::ranges::all_of(graph_.nodes[index].args, holds);
    });
  }

  // Whether the opened nodes serve only the root, and the `inputs`, which may include nones, are
  // at the root what they were when those nodes read them.
  bool IsReplaceable(std::span<const Term> inputs);

  // ---- Emitting

  // A call with a row-major result.
  Term Emit(const Op& op, std::initializer_list<Term> args, KrDType dtype, const Shape& shape);
  // The last call, whose result stands for the root's.
  bool Finish(const Op& op, std::initializer_list<Term> args);
  // The same, for a call whose row-major result has another shape, which a view then changes.
  bool FinishAs(const Op& op, std::initializer_list<Term> args, const Shape& shape);
  Term Transposed(const Term& tensor);
  Term Compute(KrSymOp op, const Term& a, const Term& b);
  Term List(std::span<const Term> items);

 private:
  struct Call {
    const KrOp* op;
    std::vector<Term> args;
    ValueId result;
  };

  explicit Matcher(const Graph& graph);
  Object Run(Rule rule);
  // Whether the node means what its operator's name says. If so, the formula now relies on that.
  bool Trusts(int32_t index) const;
  KrSize Canonical(KrSize size) const;
  // Whether a size that varies is 0 or 1 in the example.
  bool HasShortAxis(const Shape& shape);
  Term Declare(const Op& op, std::initializer_list<Term> args, KrDType dtype, const Shape& shape,
               const Shape& strides);

  const Graph& graph_;
  mutable CustomCalls custom_;
  mutable Effects effects_;
  Bindings examples_;
  Bindings larger_examples_;
  Rewriter rewriter_;
  std::vector<KrSize> equal_sizes_;   // By expression.
  std::vector<int32_t> uses_;         // By value.
  std::vector<int32_t> last_writes_;  // By node: the latest before it that writes.

  int32_t root_ = kNobody;
  int32_t earliest_ = kNobody;  // Of the nodes that this attempt has looked into.
  std::vector<int32_t> opened_;
  mutable std::vector<int32_t> trusted_;
  std::vector<std::pair<int32_t, Call>> calls_;  // With the index of their root.
  std::deque<ValueInfo> new_values_;             // Their ids follow the graph's.
};

// The rules, which Recognize applies in this order.
bool MatchSoftmax(Matcher& matcher, const Term& root);
bool MatchAttention(Matcher& matcher, const Term& root);
bool MatchSharedHeads(Matcher& matcher, const Term& root);
bool MatchLayerNorm(Matcher& matcher, const Term& root);
bool MatchRmsNorm(Matcher& matcher, const Term& root);
bool MatchGelu(Matcher& matcher, const Term& root);
bool MatchLinear(Matcher& matcher, const Term& root);
bool MatchQuantizedLinear(Matcher& matcher, const Term& root);

}  // namespace keyrail::graph
