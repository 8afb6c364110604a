// softmax(mask(query @ key.mT * scale)) @ value.
#include <cmath>
#include <limits>

#include "plugins/graph/passes/layers/matcher.h"

namespace keyrail::graph {
namespace {

constexpr double kInfinity = std::numeric_limits<double>::infinity();
constexpr int kMostSteps = 16;

// One step from the scaled scores to those that the softmax gets.
struct Mask {
  Term tensor;
  bool is_added;
  bool keeps_where_true = true;  // Otherwise a bool mask says what is hidden.
  double fill = 0;
};

class AttentionMatcher {
 public:
  AttentionMatcher(Matcher& matcher, const Term& root) : m_(matcher), root_(root) {}

  bool Replace() {
    const Term* product = m_.Open(OpenZeroedRows(), "matmul");
    if (product == nullptr || m_.RankOf(product[0]) < 2 || m_.RankOf(product[1]) < 2) return false;
    const Term weights = SkipReshapes(product[0]);
    shape_ = m_.ShapeOf(weights);
    const Term scores = OpenSoftmax(weights);
    const Term* first = Matcher::IsTensor(scores) ? OpenScores(scores) : nullptr;
    if (first == nullptr || !ZeroesTheRightRows(scores, product[1])) return false;

    const Term query = InBatch(first[0], first_shape_);
    const Term keys = InBatch(first[1], first_shape_);
    const Term value = InBatch(product[1], m_.ShapeOf(product[0]));
    std::vector<Term> inputs = {query, keys, value};
    const auto is_alike = [&](const Term& input) { return m_.AreAlike(input, root_); };
    if (!std::ranges::all_of(inputs, is_alike) || !IsComputedInRootsDType()) return false;
    if (!std::ranges::all_of(masks_, [&](const Mask& mask) { return Suits(mask); })) return false;
    const bool is_causal = TakeCausalMask();
    for (const Mask& mask : masks_) inputs.push_back(mask.tensor);
    if (!HasModestScale() || !m_.IsReplaceable(inputs)) return false;
    return Emit(query, m_.Transposed(keys), value, is_causal, m_.ShapeOf(product[0]) != shape_);
  }

 private:
  bool HasSameMatrices(const Term& a, const Term& b) const {
    const Shape x = m_.ShapeOf(a);
    const Shape y = m_.ShapeOf(b);
    return x.size() >= 2 && y.size() >= 2 && std::equal(x.end() - 2, x.end(), y.end() - 2);
  }

  // The argument of a node that changes only the dtype, the strides, or how the batch is shaped.
  template <auto kLook>
  const Term* Reshaped(const Term& term) {
    for (const std::string_view op : {"view", "copy", "cast", "broadcast_to"}) {
      const Term* args = m_.Inspect(term, op);
      if (args == nullptr) continue;
      const bool keeps =
          op == "view" ? HasSameMatrices(args[0], term) : m_.ShapeOf(args[0]) == m_.ShapeOf(term);
      return keeps ? (m_.*kLook)(term, op) : nullptr;
    }
    return nullptr;
  }

  Term SkipReshapes(Term term) {
    for (int step = 0; step < kMostSteps; ++step) {
      const Term* args = Reshaped<&Matcher::Open>(term);
      if (args == nullptr) break;
      term = args[0];
    }
    return term;
  }

  // A product's operand, where the product has this shape, with the batch axes of the softmax; or
  // none. Frameworks flatten them for each product, with a copy if need be.
  Term InBatch(Term operand, const Shape& product) {
    if (BatchOf(product) == BatchOf(shape_)) return operand;
    if (BatchOf(m_.ShapeOf(operand)) != BatchOf(product)) return kr_none();
    Term found = kr_none();
    for (int step = 0; step < kMostSteps; ++step) {
      const Term* args = Reshaped<&Matcher::Peek>(operand);
      if (args == nullptr || !m_.AreAlike(args[0], operand)) break;
      operand = args[0];
      if (BatchOf(m_.ShapeOf(operand)) == BatchOf(shape_)) found = operand;
    }
    return found;
  }

  // The scores whose rows it tests for being all minus infinity, or none.
  Term OpenBlindness(const Term& term) {
    const Term* all = m_.Open(term, "all");
    const Term* equal = m_.Open(all != nullptr ? all[0] : term, "equal");
    if (equal == nullptr || !m_.Is(equal[1], -kInfinity)) return kr_none();
    const Term* reduction = all != nullptr ? all : m_.Open(equal[0], "max");
    if (reduction == nullptr || !m_.IsLastAxis(reduction[1], reduction[0]) ||
        m_.RankOf(term) != m_.RankOf(reduction[0])) {
      return kr_none();
    }
    return all != nullptr ? equal[0] : reduction[0];
  }

  // The decomposition without a mask ends in where(blind, sum(value * 0), product). Gives the
  // product of that form, and otherwise the root.
  Term OpenZeroedRows() {
    const Term* choice = m_.Open(root_, "where");
    if (choice == nullptr) return root_;
    const Term* sum = m_.Open(choice[1], "sum");
    const Term* zeroed = sum != nullptr ? m_.Open(sum[0], "multiply") : nullptr;
    if (zeroed == nullptr || !m_.Is(zeroed[1], 0) || !Same(sum[1], Borrow({kr_int(-2)})) ||
        !Same(sum[3], kr_bool(true)) || !Matcher::IsTensor(choice[2]) ||
        m_.ShapeOf(choice[2]) != m_.ShapeOf(root_) || !m_.IsRowMajor(root_)) {
      return kr_none();
    }
    zeroed_rows_ = {{OpenBlindness(choice[0]), zeroed[0]}};
    is_safe_ = true;
    return choice[2];
  }

  bool ZeroesTheRightRows(const Term& scores, const Term& value) const {
    return !zeroed_rows_ ||
           (Same(zeroed_rows_->first, scores) && Same(zeroed_rows_->second, value));
  }

  // Gives the scores, or none. The safe forms give zeros for a row that sees nothing.
  Term OpenSoftmax(const Term& weights) {
    const Term* outer = m_.Open(weights, "where");
    const Term* softmax = m_.Open(outer != nullptr ? outer[2] : weights, "softmax");
    if (softmax == nullptr || !m_.IsLastAxis(softmax[1], softmax[0])) return kr_none();
    if (outer == nullptr) return softmax[0];
    is_safe_ = true;
    const Term scores = OpenBlindness(outer[0]);
    if (!m_.Is(outer[1], 0) || !Matcher::IsTensor(scores)) return kr_none();
    if (Same(scores, softmax[0])) return scores;
    const Term* inner = m_.Open(softmax[0], "where");
    const bool matches = inner != nullptr && Same(inner[0], outer[0]) && Same(inner[2], scores);
    return matches ? scores : kr_none();
  }

  // Gives the operands of the first product, or null. Masks have to come after all the scaling.
  const Term* OpenScores(const Term& scores) {
    const Term* operands = nullptr;
    OpenStep(scores, /*may_mask=*/true, kMostSteps / 2, operands);
    return operands;
  }

  bool OpenStep(const Term& given, bool may_mask, int depth, const Term*& operands) {
    if (depth == 0 || !Matcher::IsTensor(given) || m_.RankOf(given) < 2) return false;
    const Term term = SkipReshapes(given);
    const Shape shape = m_.ShapeOf(term);
    const auto from = [&](const Term& earlier, bool may_still_mask) {
      return Matcher::IsTensor(earlier) && m_.ShapeOf(earlier) == shape &&
             OpenStep(earlier, may_still_mask, depth - 1, operands);
    };
    const auto scaled = [&](const Term& earlier, const Term& by, KrSymOp op) {
      const std::optional<double> number = m_.NumberOf(by);
      if (by.tag != kExpression && (!number || !std::isnormal(*number))) return false;
      // A tensor can be divided by zero, but the scale cannot.
      if (!number && op == KR_SYM_DIVIDE && !m_.IsPositive(by)) return false;
      if (!from(earlier, false)) return false;
      factors_.emplace_back(op, number ? kr_float(*number) : by);
      return true;
    };
    const auto masked = [&](const Term& earlier, const Mask& mask) {
      if (!may_mask || shape != shape_ || !from(earlier, true)) return false;
      masks_.push_back(mask);
      return true;
    };
    if (const Term* args = m_.Open(term, "matmul")) {
      if (m_.RankOf(args[0]) < 2 || m_.RankOf(args[1]) < 2) return false;
      first_shape_ = shape;
      operands = args;
      return true;
    }
    if (const Term* args = m_.Open(term, "divide")) return scaled(args[0], args[1], KR_SYM_DIVIDE);
    if (const Term* args = m_.Open(term, "where")) {
      const auto fill_of = [&](const Term& x) {
        return RoundedTo(m_.DTypeOf(term), m_.NumberOf(x));
      };
      if (const auto fill = fill_of(args[2])) return masked(args[1], {args[0], false, true, *fill});
      const auto fill = fill_of(args[1]);
      return fill && masked(args[2], {args[0], false, false, *fill});
    }
    return m_.Either(term, "multiply", [&](const Term& a, const Term& b) {
      return scaled(a, b, KR_SYM_MULTIPLY);
    }) || m_.Either(term, "add", [&](const Term& a, const Term& b) {
      return Matcher::IsTensor(b) && masked(a, {b, true});
    });
  }

  // Half types may be widened on the way, as the operator widens them.
  bool IsComputedInRootsDType() const {
    const KrDType dtype = m_.DTypeOf(root_);
    return m_.AllOpened([&](const Term& made) {
      const KrDType own = m_.DTypeOf(made);
      const bool is_test = own == KR_DTYPE_BOOL && m_.Inspect(made, "cast") == nullptr;
      return own == dtype || is_test || (IsHalf(dtype) && own == KR_DTYPE_FLOAT32);
    });
  }

  // The scores take the factors in turn, and must not overflow or vanish on the way or in the end.
  bool HasModestScale() const {
    const double limit = factors_.size() > 1 ? 1e9 : 1e37;
    double scale = 1;
    return std::ranges::all_of(factors_, [&](const auto& entry) {
      const auto& [op, factor] = entry;
      if (factor.tag == KR_FLOAT) scale *= op == KR_SYM_DIVIDE ? 1 / factor.as.f : factor.as.f;
      return std::abs(scale) >= 1 / limit && std::abs(scale) <= limit;
    });
  }

  // Whether it counts 0, 1, 2, ... along the scores' last axis, or down the one before.
  bool Counts(Term term, bool down) {
    const Shape wanted = down ? Shape{shape_[shape_.size() - 2], 1} : Shape{shape_.back()};
    if (!Matcher::IsTensor(term) || m_.ShapeOf(term) != wanted) return false;
    if (const Term* args = m_.Inspect(term, "unsqueeze")) term = args[0];
    const Term* range = m_.Inspect(term, "arange");
    return range != nullptr && range[1].tag == KR_NONE && Same(range[2], kr_int(1)) &&
           m_.DTypeOf(term) == KR_DTYPE_INT64;
  }

  // Whether it is true just where the key is no later than the query, or with `seen` false, later.
  bool IsTriangle(const Term& term, bool seen) {
    if (m_.RankOf(term) != 2 || !std::ranges::equal(m_.ShapeOf(term), std::span(shape_).last(2))) {
      return false;
    }
    if (const Term* args = m_.Inspect(term, seen ? "tril" : "triu")) {
      return m_.Is(args[0], 1) && Same(args[1], kr_int(seen ? 0 : 1));
    }
    const Term* test = m_.Inspect(term, seen ? "less_equal" : "greater");
    if (test == nullptr) return false;
    const Term* sides = m_.Is(test[1], 0) ? m_.Inspect(test[0], "subtract") : test;
    return sides != nullptr && Counts(sides[0], false) && Counts(sides[1], true);
  }

  // Beside another mask, a causal one stays a tensor.
  bool TakeCausalMask() {
    if (masks_.size() != 1 || masks_[0].is_added ||
        !IsTriangle(masks_[0].tensor, masks_[0].keeps_where_true)) {
      return false;
    }
    fill_ = masks_[0].fill;
    masks_.clear();
    return true;
  }

  bool Suits(const Mask& mask) {
    if (m_.RankOf(mask.tensor) == 0) return false;
    if (mask.is_added) return m_.AreAlike(mask.tensor, root_);
    // A later cast to a half type could make it infinite.
    return std::isfinite(mask.fill) == std::isfinite(*RoundedTo(m_.DTypeOf(root_), mask.fill));
  }

  // A new pointwise result is row-major only if its operands are.
  Term RowMajor(const Term& tensor) {
    const bool is_new =
        m_.InfoOf(tensor).producer == kNobody && m_.InfoOf(tensor).source == kNobody;
    if (is_new || m_.RankOf(tensor) < 2 || m_.IsRowMajor(tensor)) return tensor;
    return m_.Emit("copy"_op, {tensor}, m_.DTypeOf(tensor), m_.ShapeOf(tensor));
  }

  Shape Broadcast(const Term& a, const Term& b) const {
    Shape longer = m_.ShapeOf(m_.RankOf(a) >= m_.RankOf(b) ? a : b);
    const Shape shorter = m_.ShapeOf(m_.RankOf(a) >= m_.RankOf(b) ? b : a);
    for (size_t i = 1; i <= shorter.size(); ++i) {
      const KrSize size = shorter[shorter.size() - i];
      KrSize& joined = longer[longer.size() - i];
      // Two sizes that differ and are not 1 broadcast to the scores' own.
      if (size != 1 && size != joined) joined = joined == 1 ? size : shape_[shape_.size() - i];
    }
    return longer;
  }

  // True where no mask fills the score. None if no mask fills any.
  Term EmitSeen() {
    Term seen = kr_none();
    for (const Mask& mask : masks_) {
      if (mask.is_added) continue;
      Term own = mask.tensor;
      if (!mask.keeps_where_true) {
        own = m_.Emit("logical_not"_op, {RowMajor(own)}, KR_DTYPE_BOOL, m_.ShapeOf(own));
      }
      seen = !Matcher::IsTensor(seen) ? own
                                      : m_.Emit("bitwise_and"_op, {RowMajor(seen), RowMajor(own)},
                                                KR_DTYPE_BOOL, Broadcast(seen, own));
    }
    return seen;
  }

  // What the masks would make of scores of zero.
  Term EmitBias() {
    const Mask& first = masks_[0];
    const KrDType dtype = m_.DTypeOf(root_);
    const Term device = kr_device(m_.InfoOf(root_).device);
    Term bias =
        first.is_added
            ? first.tensor
            : m_.Emit("full"_op, {m_.List({}), kr_int(0), kr_dtype(dtype), device}, dtype, {});
    for (const Mask& mask : std::span(masks_).subspan(first.is_added ? 1 : 0)) {
      const Term tensor = RowMajor(mask.tensor);
      const Term kept = RowMajor(bias);
      const Term fill = kr_float(mask.fill);
      const Shape shape = Broadcast(kept, tensor);
      bias = mask.is_added           ? m_.Emit("add"_op, {kept, tensor}, dtype, shape)
             : mask.keeps_where_true ? m_.Emit("where"_op, {tensor, kept, fill}, dtype, shape)
                                     : m_.Emit("where"_op, {tensor, fill, kept}, dtype, shape);
    }
    return bias;
  }

  bool Emit(const Term& query, const Term& key, const Term& value, bool is_causal, bool is_flat) {
    Term scale = kr_float(1);
    for (const auto& [op, factor] : factors_) scale = m_.Compute(op, scale, factor);
    Shape shape = is_flat ? shape_ : m_.ShapeOf(root_);
    shape.back() = m_.ShapeOf(root_).back();
    Term mask = EmitSeen();
    Term bias = kr_none();
    if (!Matcher::IsTensor(mask)) {
      if (!masks_.empty()) mask = EmitBias();
    } else if (masks_.size() == 1) {
      fill_ = masks_[0].fill;
    } else {
      // A hidden score becomes zero, so the bias alone decides what stands in its place.
      fill_ = 0;
      bias = EmitBias();
    }
    const Term fill = fill_ == -kInfinity ? kr_none() : kr_float(fill_);
    return m_.FinishAs(
        "scaled_dot_product_attention"_op,
        {query, key, value, mask, kr_bool(is_causal), scale, fill,
         /*add_fill=*/kr_bool(false), bias, kr_bool(is_safe_), /*enable_gqa=*/kr_bool(false)},
        shape);
  }

  Matcher& m_;
  const Term& root_;
  Shape shape_;        // Of the scores at the softmax.
  Shape first_shape_;  // Of the first product.
  bool is_safe_ = false;
  double fill_ = -kInfinity;
  std::optional<std::pair<Term, Term>> zeroed_rows_;  // The scores and the values that it reads.
  std::vector<std::pair<KrSymOp, Term>> factors_;
  std::vector<Mask> masks_;  // In the order in which they apply.
};

}  // namespace

bool MatchAttention(Matcher& m, const Term& root) { return AttentionMatcher(m, root).Replace(); }

}  // namespace keyrail::graph
