// Attention whose keys and values are first copied for each of the queries' heads that share them.
#include "plugins/graph/passes/layers/matcher.h"

namespace keyrail::graph {
namespace {

constexpr int kMostViews = 4;

// The tensor of that shape to which views have only added axes of size 1, or none.
Term Unexpanded(Matcher& m, Term term, const Shape& shape) {
  for (int step = 0; step < kMostViews; ++step) {
    const Term* args = m.Peek(term, "slice");
    if (args != nullptr && !HasUnitSteps(args[1])) break;
    if (args == nullptr) args = m.Peek(term, "unsqueeze");
    if (args == nullptr) args = m.Peek(term, "view");
    if (args == nullptr) break;
    term = args[0];
    if (m.ShapeOf(term) == shape) return term;
  }
  return kr_none();
}

// The tensor of which this one has each head several times in a row, or none. A single head is
// repeated with no copy.
Term Unrepeated(Matcher& m, const Term& term) {
  const Term* merged = m.Peek(term, "view");
  if (merged == nullptr) return kr_none();
  const Term* copied = m.Peek(merged[0], "copy");
  const Term& repeated = copied != nullptr ? copied[0] : merged[0];
  const Term* stretched = m.Peek(repeated, "broadcast_to");
  if (stretched == nullptr || m.RankOf(term) < 3 || m.RankOf(repeated) != m.RankOf(term) + 1) {
    return kr_none();
  }
  Shape shape = m.ShapeOf(repeated);  // (..., heads, repeats, length, width)
  const size_t heads_axis = shape.size() - 4;
  const KrSize heads = shape[heads_axis];
  const KrSize repeats = std::exchange(shape[heads_axis + 1], 1);
  if (heads <= 0 || repeats <= 0 || m.ShapeOf(stretched[0]) != shape) return kr_none();
  shape.erase(shape.end() - 3);
  Shape merged_shape = shape;
  if (__builtin_mul_overflow(heads, repeats, &merged_shape[heads_axis])) return kr_none();
  return m.ShapeOf(term) == merged_shape ? Unexpanded(m, stretched[0], shape) : kr_none();
}

KrSize HeadsOf(const Matcher& m, const Term& term) {
  return m.RankOf(term) < 3 ? 0 : m.ShapeOf(term)[m.RankOf(term) - 3];
}

}  // namespace

bool MatchSharedHeads(Matcher& m, const Term& root) {
  const Term* a = m.Open(root, "scaled_dot_product_attention");
  if (a == nullptr) return false;
  const Term& query = a[0];
  const Term key = Unrepeated(m, a[1]);
  const Term value = Unrepeated(m, a[2]);
  return Matcher::IsTensor(key) && Matcher::IsTensor(value) &&
         HeadsOf(m, key) == HeadsOf(m, value) && HeadsOf(m, query) == HeadsOf(m, a[1]) &&
         HeadsOf(m, query) == HeadsOf(m, a[2]) && HeadsOf(m, query) == HeadsOf(m, root) &&
         m.IsReplaceable({{query, key, value}}) &&
         m.Finish("scaled_dot_product_attention"_op,
                  {query, key, value, a[3], a[4], a[5], a[6], a[7], a[8], a[9],
                   /*enable_gqa=*/kr_bool(true)});
}

}  // namespace keyrail::graph
