#include "plugins/graph/passes/equal_sizes.h"

#include <algorithm>
#include <map>

namespace keyrail::graph {
namespace {

bool IsSize(const KrValue& term) {
  return term.tag == kExpression || (term.tag == KR_INT && !kr_size_is_symbolic(term.as.i));
}

class Classes {
 public:
  explicit Classes(size_t count) {
    for (size_t id = 0; id < count; ++id) parents_.push_back(ExpressionSize(id));
  }

  KrSize Find(const KrValue& term) {
    KrSize size = term.tag == kExpression ? ExpressionSize(term.as.i) : term.as.i;
    while (kr_size_is_symbolic(size) && Parent(size) != size) {
      KrSize& parent = Parent(size);
      if (kr_size_is_symbolic(parent)) parent = Parent(parent);
      size = parent;
    }
    return size;
  }

  // A number leads its class, or else the earliest expression.
  void Join(const KrValue& a, const KrValue& b) {
    const auto [low, high] = std::minmax({Find(a), Find(b)});
    if (kr_size_is_symbolic(high)) {
      Parent(high) = low;
    } else if (kr_size_is_symbolic(low)) {
      Parent(low) = high;
    }
  }

 private:
  KrSize& Parent(KrSize size) { return parents_[TermOfSize(size).as.i]; }

  std::vector<KrSize> parents_;
};

}  // namespace

std::vector<KrSize> FindEqualSizes(const Graph& graph) {
  const size_t count = graph.expressions.size();
  std::vector<bool> holds(count);
  for (const Checkpoint& checkpoint : graph.checkpoints) {
    if (checkpoint.after == kNobody) holds[checkpoint.condition] = true;
  }
  Classes classes(count);
  for (size_t id = count; id-- > 0;) {
    const auto& [op, a, b] = graph.expressions[id];
    if (!holds[id]) continue;
    if (op == KR_SYM_AND)
      ForEachExpression({{a, b}}, [&](ExpressionId part) { holds[part] = true; });
    if (op == KR_SYM_EQUAL && IsSize(a) && IsSize(b)) classes.Join(a, b);
  }
  // The same arithmetic on equal sizes.
  std::map<std::tuple<KrSymOp, KrSize, KrSize>, ExpressionId> seen;
  for (ExpressionId id = 0; id < std::ssize(graph.expressions); ++id) {
    const auto& [op, a, b] = graph.expressions[id];
    if (op == KR_SYM_VARIABLE || op > KR_SYM_MAX || !IsSize(a) || !IsSize(b)) continue;
    KrSize left = classes.Find(a);
    KrSize right = classes.Find(b);
    if ((op == KR_SYM_ADD || op == KR_SYM_MULTIPLY) && left > right) std::swap(left, right);
    classes.Join(ExpressionTerm(id),
                 ExpressionTerm(seen.try_emplace({op, left, right}, id).first->second));
  }
  std::vector<KrSize> sizes(count);
  for (ExpressionId id = 0; id < std::ssize(graph.expressions); ++id) {
    sizes[id] = classes.Find(ExpressionTerm(id));
  }
  return sizes;
}

}  // namespace keyrail::graph
