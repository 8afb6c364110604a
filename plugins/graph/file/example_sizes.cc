#include "plugins/graph/file/example_sizes.h"

#include <algorithm>
#include <numeric>

#include "libs/symbolic/arithmetic.h"

namespace keyrail::graph {
namespace {

constexpr size_t kMaxGuesses = 32;

KrValue TryCompute(KrSymOp op, const KrValue& a, const KrValue& b) {
  if (a.tag == KR_NONE || b.tag == KR_NONE) return kr_none();
  try {
    return symbolic::Compute(op, a, b);
  } catch (const Error&) {
    return kr_none();
  }
}

}  // namespace

ExampleSizes::ExampleSizes(const Graph& graph)
    : graph_(graph),
      ready_(FindBindings(graph)),
      order_(graph.expressions.size()),
      known_(graph.expressions.size(), kr_none()) {
  std::iota(order_.begin(), order_.end(), 0);
  std::ranges::sort(order_, {}, [&](ExpressionId id) { return std::pair(ready_[id], id); });
}

bool ExampleSizes::Try(std::span<const ExpressionId> fresh, std::span<const Checkpoint> checks,
                       int64_t guess) {
  for (const ExpressionId id : fresh) {
    const auto& [op, a, b] = graph_.expressions[id];
    if (op != KR_SYM_VARIABLE) {
      known_[id] = TryCompute(op, Evaluate(a), Evaluate(b));
    } else {
      const KrValue& example = graph_.variables[a.as.i].example;
      known_[id] = example.tag != KR_NONE ? example : kr_int(guess);
    }
  }
  return std::ranges::all_of(checks, [&](const Checkpoint& check) {
    return Identical(known_[check.condition], kr_bool(1));
  });
}

void ExampleSizes::Advance(int32_t node, Bounds bounds) {
  const std::span<const ExpressionId> fresh =
      std::ranges::equal_range(order_, node, {}, [&](ExpressionId id) { return ready_[id]; });
  if (fresh.empty()) return;
  const std::span<const Checkpoint> checks =
      std::ranges::equal_range(graph_.checkpoints, node, {}, &Checkpoint::after);

  // Small numbers, then the neighbours of those with which the new variables are combined.
  std::vector<int64_t> guesses = {2, 3, 1, 0};
  for (const ExpressionId id : fresh) {
    const auto& [op, a, b] = graph_.expressions[id];
    for (const KrValue& operand : {Evaluate(a), Evaluate(b)}) {
      const int64_t number = operand.as.i;
      if (op == KR_SYM_VARIABLE || operand.tag != KR_INT || number <= INT32_MIN ||
          number >= INT32_MAX || guesses.size() >= kMaxGuesses) {
        continue;
      }
      guesses.insert(guesses.end(), {number, number + 1, number - 1, -number});
    }
  }
  for (const int64_t guess : guesses) {
    if (guess >= bounds.min && guess <= bounds.max && Try(fresh, checks, guess)) return;
  }
  for (const ExpressionId id : fresh) known_[id] = kr_none();
}

}  // namespace keyrail::graph
