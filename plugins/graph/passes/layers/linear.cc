// x @ w + b and x @ w.T, and such a layer whose weight is dequantized only for it.
#include "plugins/graph/passes/layers/matcher.h"

namespace keyrail::graph {
namespace {

bool ReplaceByLinear(Matcher& m, const Term& root, Term product, const Term& bias) {
  if (!m.AreAlike(product, root) || m.ShapeOf(product) != m.ShapeOf(root)) return false;
  // Frameworks multiply a flattened batch, and give it its shape back before they add.
  if (const Term* view = bias.tag != KR_NONE ? m.Open(product, "view") : nullptr) product = view[0];
  const Term* args = m.Open(product, "matmul");
  if (args == nullptr || m.RankOf(args[1]) != 2 || m.RankOf(root) == 0) return false;
  const Shape columns = {m.ShapeOf(args[1])[1]};
  const bool suits = bias.tag == KR_NONE ? Matcher::IsTensor(m.Untransposed(args[1]))
                                         : Matcher::IsTensor(bias) && m.ShapeOf(bias) == columns &&
                                               m.ShapeOf(root).back() == columns[0] &&
                                               KindOf(m.DTypeOf(bias)) == Kind::kFloat;
  // Promotion is not associative where integers and floats meet.
  const auto is_float = [&](const Term& x) { return KindOf(m.DTypeOf(x)) == Kind::kFloat; };
  return suits && is_float(args[0]) && is_float(args[1]) &&
         m.IsReplaceable({{args[0], args[1], bias}}) &&
         m.FinishAs("linear"_op, {args[0], m.Transposed(args[1]), bias}, m.ShapeOf(product));
}

}  // namespace

bool MatchLinear(Matcher& m, const Term& root) {
  return m.Either(root, "add", [&](const Term& a, const Term& b) {
    return ReplaceByLinear(m, root, a, b);
  }) || ReplaceByLinear(m, root, root, kr_none());
}

bool MatchQuantizedLinear(Matcher& m, const Term& root) {
  const Term* layer = m.Open(root, "linear");
  if (layer == nullptr || m.RankOf(layer[1]) != 2) return false;
  const Term& input = layer[0];
  const Term& bias = layer[2];
  const Term* weight = m.Peek(layer[1], "dequantize");
  return weight != nullptr && m.AreAlike(input, root) && m.AreAlike(layer[1], root) &&
         (bias.tag == KR_NONE || m.AreAlike(bias, root)) &&
         m.IsReplaceable({{input, weight[0], weight[1], weight[3], bias}}) &&
         m.Finish("quantized_linear"_op, {input, weight[0], weight[1], weight[2], weight[3], bias});
}

}  // namespace keyrail::graph
