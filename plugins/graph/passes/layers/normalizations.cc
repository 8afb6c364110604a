// Layer norm, RMS norm and softmax.
#include <cmath>

#include "plugins/graph/passes/layers/matcher.h"

namespace keyrail::graph {
namespace {

// A kernel for RMS norm pays for each row. Fused maps and reductions do better on many short ones.
constexpr double kLongRow = 256;
constexpr double kFewRows = 32;

// The arguments of a reduction along the last axis that keeps it, or is given it back; or null.
const Term* OpenReduction(Matcher& m, const Term& term, std::string_view op) {
  const Term* args = nullptr;
  const auto open = [&] {
    const Term* restored = m.Open(term, "unsqueeze");
    if (restored == nullptr) restored = m.Open(term, "slice");
    args = m.Open(restored != nullptr ? restored[0] : term, op);
    if (args == nullptr || !m.IsLastAxis(args[1], args[0]) || !m.AreAlike(args[0], term)) {
      return false;
    }
    Shape kept = m.ShapeOf(args[0]);
    kept.back() = 1;
    if (restored == nullptr) return m.ShapeOf(term) == kept;
    const bool in_order = restored[1].tag == KR_INT || HasUnitSteps(restored[1]);
    return in_order && m.ShapeOf(term) == kept && m.RankOf(restored[0]) + 1 == m.RankOf(term);
  };
  return m.Try(open) ? args : nullptr;
}

// RMS norm is layer norm without the centring and the bias.
class NormMatcher {
 public:
  NormMatcher(Matcher& matcher, const Term& root) : m_(matcher), root_(root) {}

  bool ReplaceByLayerNorm() {
    const auto with_bias = [&](const Term& a, const Term& b) {
      bias_ = b;
      return Weighted(a) && FinishLayerNorm();
    };
    if (m_.Either(root_, "add", with_bias)) return true;
    bias_ = kr_none();
    return Weighted(root_) && FinishLayerNorm();
  }

  bool ReplaceByRmsNorm() {
    centres_ = false;
    if (!Weighted(OpenCasts(root_)) || HasManyShortRows()) return false;
    const Term x = Unwidened(x_);
    const Term weight = Unwidened(weight_);
    // The operator gives the dtype of its operands together, which a cast may have narrowed.
    const bool weight_suits =
        weight.tag == KR_NONE || !IsHalf(m_.DTypeOf(root_)) || m_.AreAlike(weight, root_);
    const auto is_exact = [&](const Term& made) {
      return (m_.AreAlike(made, root_) || IsWidened(made)) && m_.RankOf(made) <= m_.RankOf(x);
    };
    return m_.AreAlike(x, root_) && weight_suits && m_.ShapeOf(root_) == m_.ShapeOf(x) &&
           m_.AllOpened(is_exact) && m_.IsRowMajor(root_) && m_.IsReplaceable({{x, weight}}) &&
           m_.Finish("rms_norm"_op, {x, weight, kr_float(eps_)});
  }

 private:
  bool IsVector(const Term& term) const {
    // Its dtype may be narrower: Finish checks that it has not widened any result.
    return Matcher::IsTensor(term) && KindOf(m_.DTypeOf(term)) == Kind::kFloat &&
           m_.ShapeOf(term) == Shape{m_.ShapeOf(x_).back()};
  }

  bool HasManyShortRows() {
    const Shape shape = m_.ShapeOf(x_);
    if (m_.ExampleOf(shape.back()) >= kLongRow) return false;
    double rows = 1;
    for (const KrSize size : std::span(shape).first(shape.size() - 1)) {
      if (kr_size_is_symbolic(size)) return true;
      rows *= static_cast<double>(size);
    }
    return rows > kFewRows;
  }

  bool IsWidened(const Term& term) const {
    return IsHalf(m_.DTypeOf(root_)) && m_.DTypeOf(term) == KR_DTYPE_FLOAT32;
  }

  // Models in a half type spell out the casts to float32 and back that RMS norm makes by itself.
  Term OpenCasts(Term term) {
    for (int step = 0; step < 2 && !centres_ && IsHalf(m_.DTypeOf(root_)); ++step) {
      const Term* args = m_.Open(term, "cast");
      if (args == nullptr) break;
      term = args[0];
    }
    return term;
  }

  Term Unwidened(const Term& term) {
    const Term* args = Matcher::IsTensor(term) && IsWidened(term) ? m_.Peek(term, "cast") : nullptr;
    return args != nullptr && m_.AreAlike(args[0], root_) ? args[0] : term;
  }

  bool FinishLayerNorm() {
    const auto is_alike = [&](const Term& made) {
      return m_.AreAlike(made, x_) && m_.RankOf(made) <= m_.RankOf(x_);
    };
    return (bias_.tag == KR_NONE || IsVector(bias_)) && m_.ShapeOf(root_) == m_.ShapeOf(x_) &&
           m_.AllOpened(is_alike) && m_.IsRowMajor(root_) &&
           m_.IsReplaceable({{x_, weight_, bias_}}) &&
           m_.Finish("layer_norm"_op, {x_, weight_, bias_, kr_float(eps_)});
  }

  // The weight may come before or after the division.
  bool Weighted(const Term& term) {
    const auto centred = [&](const Term& a) { return FindCentred(a); };
    const auto weighted = [&](const Term& product, const auto& other) {
      return m_.Either(product, "multiply", [&](const Term& a, const Term& b) {
        weight_ = b;
        return other(a) && IsVector(b);
      });
    };
    if (weighted(term, [&](const Term& a) { return Divided(OpenCasts(a), centred); }) ||
        Divided(term, [&](const Term& a) { return weighted(a, centred); })) {
      return true;
    }
    weight_ = kr_none();
    return Divided(term, centred);
  }

  // A numerator over the deviation.
  template <typename Numerator>
  bool Divided(const Term& term, const Numerator& numerator) {
    return m_.Try([&] {
      const Term* args = m_.Open(term, "divide");
      return args != nullptr && numerator(args[0]) && IsDeviation(args[1]);
    }) || m_.Either(term, "multiply", [&](const Term& a, const Term& b) {
      return numerator(a) && IsInverseDeviation(b);
    });
  }

  // Takes its innermost minuend for x.
  bool FindCentred(const Term& term) {
    if (!centres_) {
      x_ = term;
      return Matcher::IsTensor(term) && m_.RankOf(term) > 0;
    }
    const Term* args = m_.Inspect(term, "subtract");
    if (args == nullptr || !Matcher::IsTensor(args[0]) || m_.RankOf(args[0]) == 0) return false;
    const auto centres = [&](const Term& x) {
      x_ = x;
      return m_.Try([&] { return IsCentred(term); });
    };
    const Term* inner = m_.Inspect(args[0], "subtract");
    const bool nested = inner != nullptr && Matcher::IsTensor(inner[0]) && m_.RankOf(inner[0]) > 0;
    return (nested && centres(inner[0])) || centres(args[0]);
  }

  // Keyrail's decompositions centre twice, to take off the rounding error of the first mean.
  bool IsCentred(const Term& term, int times = 2) {
    if (!centres_) return Same(term, x_);
    const Term* args = m_.Open(term, "subtract");
    const Term* averaged = args != nullptr ? OpenMean(args[1]) : nullptr;
    return averaged != nullptr && Same(*averaged, args[0]) &&
           (Same(args[0], x_) || (times > 1 && IsCentred(args[0], times - 1)));
  }

  bool IsCount(const Term& term) {
    const KrSize count = m_.ShapeOf(x_).back();
    // The decomposition of `var` takes the correction from a tensor.
    if (const Term* args = m_.Inspect(term, "subtract"); args != nullptr && m_.Is(args[1], 0)) {
      const Term* filled = m_.Inspect(args[0], "full");
      return filled != nullptr && m_.RankOf(term) == 0 && m_.AreAlike(term, x_) &&
             m_.IsSize(filled[1], count);
    }
    return m_.IsSize(term, count) || (count > 0 && m_.Is(term, static_cast<double>(count)));
  }

  // Points to what it is the mean of, or is null.
  const Term* OpenMean(const Term& term) {
    if (const Term* args = OpenReduction(m_, term, "mean")) return args;
    if (const Term* args = m_.Open(term, "divide")) {
      return IsCount(args[1]) ? OpenReduction(m_, args[0], "sum") : nullptr;
    }
    const KrSize count = m_.ShapeOf(x_).back();
    const Term* summed = nullptr;
    m_.Either(term, "multiply", [&](const Term& a, const Term& b) {
      if (count <= 0 || !m_.Is(b, 1.0 / static_cast<double>(count))) return false;
      return (summed = OpenReduction(m_, a, "sum")) != nullptr;
    });
    return summed;
  }

  bool IsVariance(Term term) {
    if (const Term* args = OpenReduction(m_, term, "var")) {
      return centres_ && m_.Is(args[2], 0) && (Same(args[0], x_) || IsCentred(args[0]));
    }
    // The decomposition of `var` gives NaN for no elements, where the result has none either.
    if (const Term* choice = m_.Open(term, "where")) {
      const Term* test = m_.Inspect(choice[0], "greater");
      if (test == nullptr || !IsCount(test[0]) || !m_.Is(test[1], 0)) return false;
      term = choice[1];
    }
    const Term* squares = OpenMean(term);
    if (squares == nullptr) return false;
    if (const Term* args = m_.Open(*squares, "square")) return IsCentred(args[0]);
    if (const Term* args = m_.Open(*squares, "pow")) return m_.Is(args[1], 2) && IsCentred(args[0]);
    const Term* args = m_.Open(*squares, "multiply");
    return args != nullptr && IsCentred(args[0]) && IsCentred(args[1]);
  }

  bool IsPaddedVariance(const Term& term) {
    eps_ = 0;
    return m_.Try([&] { return IsVariance(term); }) ||
           m_.Either(term, "add", [&](const Term& a, const Term& b) {
             eps_ = m_.NumberOf(b).value_or(-1);
             return eps_ >= 0 && IsVariance(a);
           });
  }

  bool IsDeviation(const Term& term) {
    if (const Term* args = m_.Open(term, "sqrt")) return IsPaddedVariance(args[0]);
    const Term* args = m_.Open(term, "pow");
    return args != nullptr && m_.Is(args[1], 0.5) && IsPaddedVariance(args[0]);
  }

  bool IsInverseDeviation(const Term& term) {
    if (const Term* args = m_.Open(term, "reciprocal")) return IsDeviation(args[0]);
    if (const Term* args = m_.Open(term, "divide"))
      return m_.Is(args[0], 1) && IsDeviation(args[1]);
    const Term* args = m_.Open(term, "pow");
    return args != nullptr && m_.Is(args[1], -0.5) && IsPaddedVariance(args[0]);
  }

  Matcher& m_;
  const Term& root_;
  bool centres_ = true;
  Term x_ = kr_none();
  Term weight_ = kr_none();
  Term bias_ = kr_none();
  double eps_ = 0;
};

}  // namespace

bool MatchLayerNorm(Matcher& m, const Term& root) {
  return NormMatcher(m, root).ReplaceByLayerNorm();
}

bool MatchRmsNorm(Matcher& m, const Term& root) { return NormMatcher(m, root).ReplaceByRmsNorm(); }

// Only with the largest element taken off first: without that, large ones give NaN.
bool MatchSoftmax(Matcher& m, const Term& root) {
  const Term* quotient = m.Open(root, "divide");
  const Term* total = quotient ? OpenReduction(m, quotient[1], "sum") : nullptr;
  const Term* power = total && Same(total[0], quotient[0]) ? m.Open(quotient[0], "exp") : nullptr;
  const Term* shifted = power ? m.Open(power[0], "subtract") : nullptr;
  // Attention also uses it, to find the rows that see nothing.
  const Term* largest =
      shifted ? m.Sparing([&] { return OpenReduction(m, shifted[1], "max"); }) : nullptr;
  return largest && Same(largest[0], shifted[0]) && m.AreAlike(root, largest[0]) &&
         m.IsRowMajor(root) && m.IsReplaceable({{largest[0]}}) &&
         m.Finish("softmax"_op, {largest[0], kr_int(-1)});
}

}  // namespace keyrail::graph
