// Both GELUs. People group and order their factors in every way, so this multiplies a formula out
// and compares coefficients.
#include <array>
#include <cmath>
#include <limits>
#include <numbers>

#include "plugins/graph/passes/layers/matcher.h"

namespace keyrail::graph {
namespace {

constexpr std::string_view kArithmetic[] = {"add",      "subtract", "multiply", "divide",
                                            "negative", "square",   "pow"};
// In nodes: from the end of a formula to its curve, and from there to x.
constexpr int kOuterDepth = 4;
constexpr int kInnerDepth = 6;

// The coefficient of x^i times curve^j is at 4j + i, for i up to 3 and j up to 1.
using Polynomial = std::array<double, 8>;
constexpr int kX = 1;
constexpr int kCube = 3;
constexpr int kCurve = 4;

std::optional<Polynomial> Multiply(const Polynomial& a, const Polynomial& b) {
  Polynomial product{};
  for (int i = 0; i < 8; ++i) {
    for (int j = 0; j < 8; ++j) {
      if (a[i] == 0 || b[j] == 0) continue;
      if (i % kCurve + j % kCurve > kCube || i + j >= 8) return {};
      product[i + j] += a[i] * b[j];
    }
  }
  return product;
}

// Whether `visit` accepts the term, or one that arithmetic makes it from.
template <typename Visit>
bool AnyOperand(Matcher& m, const Term& term, int depth, const Visit& visit) {
  if (!Matcher::IsTensor(term)) return false;
  if (m.Try([&] { return visit(term); })) return true;
  for (const std::string_view op : kArithmetic) {
    const Term* args = depth > 0 ? m.Inspect(term, op) : nullptr;
    if (args == nullptr) continue;
    const bool is_binary = op != "negative" && op != "square";
    return AnyOperand(m, args[0], depth - 1, visit) ||
           (is_binary && AnyOperand(m, args[1], depth - 1, visit));
  }
  return false;
}

struct Expander {
  std::optional<Polynomial> Expand(const Term& term, int depth) const {
    Polynomial result{};
    if (Same(term, x) || Same(term, curve)) {
      result[Same(term, x) ? kX : kCurve] = 1;
      return result;
    }
    if (const std::optional<double> number = m.NumberOf(term)) return Polynomial{*number};
    for (const std::string_view op : kArithmetic) {
      if (const Term* args = depth > 0 ? m.Open(term, op) : nullptr) return Apply(op, args, depth);
    }
    return {};
  }

  std::optional<Polynomial> Apply(std::string_view op, const Term* args, int depth) const {
    std::optional<Polynomial> a = Expand(args[0], depth - 1);
    if (!a) return {};
    if (op == "negative") return Multiply(*a, {-1});
    if (op == "square" || (op == "pow" && m.Is(args[1], 2))) return Multiply(*a, *a);
    if (op == "pow") {
      const auto square = m.Is(args[1], 3) ? Multiply(*a, *a) : std::nullopt;
      return square ? Multiply(*square, *a) : std::nullopt;
    }
    if (op == "divide") {
      const std::optional<double> divisor = m.NumberOf(args[1]);
      return divisor ? Multiply(*a, {1 / *divisor}) : std::nullopt;
    }
    const std::optional<Polynomial> b = Expand(args[1], depth - 1);
    if (!b) return {};
    if (op == "multiply") return Multiply(*a, *b);
    for (int i = 0; i < 8; ++i) (*a)[i] += op == "add" ? (*b)[i] : -(*b)[i];
    return a;
  }

  // The value of a term that Expand accepts.
  double Evaluate(const Term& term, double at_x, double at_curve) const {
    if (Same(term, x) || Same(term, curve)) return Same(term, x) ? at_x : at_curve;
    if (const std::optional<double> number = m.NumberOf(term)) return *number;
    for (const std::string_view op : kArithmetic) {
      const Term* args = m.Inspect(term, op);
      if (args == nullptr) continue;
      const double a = Evaluate(args[0], at_x, at_curve);
      if (op == "negative" || op == "square") return op == "square" ? a * a : -a;
      const double b = Evaluate(args[1], at_x, at_curve);
      if (op == "add" || op == "subtract") return op == "add" ? a + b : a - b;
      return op == "multiply" ? a * b : op == "divide" ? a / b : std::pow(a, b);
    }
    return NAN;
  }

  // Equal polynomials can differ at an infinity, where terms that cancel give NaN. The operator
  // gives inf at inf, and NaN at -inf. The curve runs from `lowest` to 1.
  bool HasGelusLimits(const Term& argument, const Term& root, double lowest) const {
    constexpr double kInfinity = std::numeric_limits<double>::infinity();
    return Evaluate(argument, kInfinity, 1) == kInfinity &&
           Evaluate(root, kInfinity, 1) == kInfinity &&
           std::isnan(Evaluate(root, -kInfinity, lowest));
  }

  // To the digits that people write for a constant, and that the dtype can tell apart.
  bool Equals(const Term& term, int depth, const Polynomial& wanted) const {
    const std::optional<Polynomial> found = Expand(term, depth);
    const double tolerance = m.DTypeOf(x) == KR_DTYPE_FLOAT64 ? 1e-9 : 1e-6;
    return found && std::ranges::equal(*found, wanted, [&](double a, double b) {
             return std::abs(a - b) <= tolerance * std::abs(b);
           });
  }

  Matcher& m;
  Term x;
  Term curve;
};

// The argument of a sigmoid, or of its decomposition; null for anything else.
const Term* OpenSigmoid(Matcher& m, const Term& term) {
  if (const Term* args = m.Open(term, "sigmoid")) return args;
  const Term* quotient = m.Open(term, "divide");
  const Term* choice = quotient ? m.Open(quotient[0], "where") : nullptr;
  const Term* sum = choice ? m.Open(quotient[1], "add") : nullptr;
  const Term* test = sum ? m.Open(choice[0], "less") : nullptr;
  const Term* small = test ? m.Open(choice[1], "exp") : nullptr;
  const Term* negated = small ? m.Open(small[0], "multiply") : nullptr;
  const Term* magnitude = negated ? m.Open(negated[0], "abs") : nullptr;
  const bool matches = magnitude && Same(magnitude[0], test[0]) && Same(sum[0], choice[1]) &&
                       m.Is(test[1], 0) && m.Is(negated[1], -1) && m.Is(choice[2], 1) &&
                       m.Is(sum[1], 1);
  return matches ? magnitude : nullptr;
}

// Whether gelu(x) lies as the root does. It lies as any function of x alone, whereas a constant
// with axes of its own has a say in their order.
bool KeepsLayout(Matcher& m, const Term& root, const Term& x) {
  const auto has_roots_strides = [&](const Term& tensor) {
    return std::ranges::equal(m.InfoOf(tensor).strides(), m.InfoOf(root).strides());
  };
  const auto lies_like_root = [&](const Term& made) {
    return (m.AreAlike(made, x) || m.DTypeOf(made) == KR_DTYPE_BOOL) &&
           m.ShapeOf(made) == m.ShapeOf(x) && has_roots_strides(made);
  };
  const auto is_x_or_number = [&](const Term& arg) {
    return Same(arg, x) || !Matcher::IsTensor(arg) ||
           std::ranges::count(m.ShapeOf(arg), 1) == m.RankOf(arg);
  };
  return m.AllOpened(lies_like_root) &&
         (has_roots_strides(x) || m.AnyOpenedTakesOnly(is_x_or_number));
}

bool ReplaceByGelu(Matcher& m, const Term& root, const Term& curve) {
  constexpr double kSlope = std::numbers::sqrt2 * std::numbers::inv_sqrtpi;
  Polynomial inner = {0, kSlope, 0, kSlope * 0.044715};
  Polynomial outer = {0, 0.5, 0, 0, 0, 0.5};
  const char* approximate = "tanh";
  double lowest = -1;
  const Term* argument = m.Open(curve, "tanh");
  if (const Term* of_erf = m.Open(curve, "erf")) {
    argument = of_erf;
    inner = {0, std::numbers::sqrt2 / 2};
    approximate = "none";
  } else if (argument == nullptr) {
    argument = OpenSigmoid(m, curve);
    inner = *Multiply(inner, {2});
    outer = {0, 0, 0, 0, 0, 1};
    lowest = 0;
  }
  return argument != nullptr && AnyOperand(m, *argument, kInnerDepth, [&](const Term& x) {
           const Expander expander = {m, x, curve};
           return m.AreAlike(x, root) && expander.Equals(*argument, kInnerDepth, inner) &&
                  expander.Equals(root, kOuterDepth, outer) &&
                  expander.HasGelusLimits(*argument, root, lowest) && KeepsLayout(m, root, x) &&
                  m.IsReplaceable({{x}}) && m.Finish("gelu"_op, {x, StringValue(approximate)});
         });
}

}  // namespace

bool MatchGelu(Matcher& m, const Term& root) {
  return AnyOperand(m, root, kOuterDepth,
                    [&](const Term& curve) { return ReplaceByGelu(m, root, curve); });
}

}  // namespace keyrail::graph
