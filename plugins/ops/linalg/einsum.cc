// einsum, which comes down to diagonals, sums and matrix products.

#include <array>

#include "plugins/ops/common/calls.h"
#include "plugins/ops/common/definition.h"
#include "plugins/ops/common/promotion.h"
#include "plugins/ops/common/shapes.h"

namespace keyrail::ops {
namespace {

// One character for each axis: a letter, or for an axis of an ellipsis a number that counts from
// its end, so that those broadcast.
using AxisLabels = std::string;
static_assert(KR_MAX_RANK < 'A');

constexpr std::string_view kDots = "...";

bool HasLabel(std::string_view labels, char label) { return labels.find(label) != labels.npos; }
bool IsAxisLetter(char c) { return (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z'); }

// Those of `labels` that are among `others`, or that are not, once each.
AxisLabels PickLabels(const AxisLabels& labels, const AxisLabels& others, bool among = true) {
  AxisLabels picked;
  for (const char label : labels) {
    if (HasLabel(others, label) == among && !HasLabel(picked, label)) picked += label;
  }
  return picked;
}

AxisLabels ReadLabels(std::string_view term, int64_t dots) {
  AxisLabels labels(term);
  const size_t at = labels.find(kDots);
  if (at != labels.npos) labels.erase(at, kDots.size());
  if (!std::ranges::all_of(labels, IsAxisLetter)) {
    Fail(KR_ERROR_VALUE, "'", term, "' must be letters, with at most one '...'");
  }
  for (char i = 1; at != labels.npos && i <= dots; ++i) labels.insert(at, 1, i);
  return labels;
}

// One product of batches of matrices: (batch, rows, summed) times (batch, summed, columns).
struct Contraction {
  AxisLabels batch, rows, summed, columns;

  AxisLabels made() const { return batch + rows + columns; }
};

// The subscripts of one call, checked against its operands.
struct Equation {
  explicit Equation(const KrValue* args) {
    std::string text(StringOf(args[0]));
    std::erase(text, ' ');
    const size_t arrow = text.find("->");
    const std::string inputs = text.substr(0, arrow);
    if (const int64_t count = std::ranges::count(inputs, ',') + 1; count != args[1].count) {
      Fail(KR_ERROR_VALUE, "'", StringOf(args[0]), "' needs ", count, " operands, not ",
           args[1].count);
    }
    sizes.fill(1);
    int64_t most_dots = 0;
    size_t start = 0;
    ForEachTensor(args[1], [&](const KrTensor* x) {
      const std::string term = inputs.substr(start, inputs.find(',', start) - start);
      start += term.size() + 1;
      const int64_t dots = RankOf(x) - std::ranges::count_if(term, IsAxisLetter);
      if (std::ssize(terms.emplace_back(ReadLabels(term, dots))) != RankOf(x)) {
        Fail(KR_ERROR_VALUE, "'", term, "' does not match shape ", ShapeOf(x));
      }
      most_dots = std::max(most_dots, dots);
      NoteSizes(terms.back(), ShapeOf(x));
    });
    const std::string output = arrow != text.npos ? text.substr(arrow + 2) : Implied(inputs);
    result = ReadLabels(output, most_dots);
    const auto is_unknown = [&](char label) { return label >= 'A' && !HasLabel(inputs, label); };
    if (PickLabels(result, result) != result || std::ranges::any_of(result, is_unknown) ||
        (most_dots > 0 && !HasLabel(output, '.'))) {
      Fail(KR_ERROR_VALUE, "the result '", output, "' does not follow from '", inputs, "'");
    }
  }

  // The ellipsis, and then in ASCII order the letters that occur once.
  static std::string Implied(const std::string& inputs) {
    std::string output(kDots);
    for (const char c : inputs) {
      if (IsAxisLetter(c) && std::ranges::count(inputs, c) == 1) output += c;
    }
    std::ranges::sort(output);
    return output;
  }

  void NoteSizes(const AxisLabels& labels, Sizes shape) {
    for (int i = 0; i < shape.size(); ++i) {
      const char label = labels[i];
      const auto name = [&] { return label < 'A' ? Concat(kDots, label) : std::string(1, label); };
      if (!Require(shape[static_cast<int>(labels.find(label))] == shape[i])) {
        Fail(KR_ERROR_VALUE, "the axes '", name(), "' of shape ", shape, " differ");
      }
      SizeVector common = {sizes[label]};
      if (!BroadcastWith(common, SizeVector{shape[i]})) {
        Fail(KR_ERROR_VALUE, "the axis '", name(), "' has sizes ", sizes[label], " and ", shape[i]);
      }
      sizes[label] = common[0];
    }
  }

  SizeVector ShapeFor(const AxisLabels& labels) const {
    SizeVector shape;
    for (const char label : labels) shape.push_back(sizes[label]);
    return shape;
  }

  // How the product so far, whose axes are `held`, meets an operand.
  Contraction Step(const AxisLabels& held, size_t operand) const {
    AxisLabels needed = result;
    for (size_t i = operand + 1; i < terms.size(); ++i) needed += terms[i];
    const AxisLabels shared = PickLabels(held, terms[operand]);
    return {PickLabels(shared, needed), PickLabels(PickLabels(held, shared, false), needed),
            PickLabels(shared, needed, false),
            PickLabels(PickLabels(terms[operand], shared, false), needed)};
  }

  std::vector<AxisLabels> terms;
  AxisLabels result;
  std::array<Size, 'z' + 1> sizes;
};

// The result lies in memory as the last product leaves it, which saves a copy.
void EinsumRule(KrCall& call, const KrValue* args, KrValue* results) {
  const Equation equation(args);
  AxisLabels held = equation.terms[0];
  for (size_t i = 1; i < equation.terms.size(); ++i) held = equation.Step(held, i).made();
  held = PickLabels(held, equation.result);
  const SizeVector shape = equation.ShapeFor(equation.result);
  SizeVector strides = shape;
  Size step = 1;
  for (size_t i = held.size(); i-- > 0;) {
    strides[static_cast<int>(equation.result.find(held[i]))] = step;
    step *= Max(equation.sizes[held[i]], 1);
  }
  MarkPromoted(call, 0b10, ResultType({args + 1, 1}));
  results[0] = NewResult(call, call.promoted_dtype, shape, strides);
}

struct LabelledTensor {
  // Takes the diagonal of each label that repeats, and broadcasts to the equation's sizes.
  void Prepare(const Equation& equation, KrDType dtype) {
    for (size_t first = 0; first < labels.size();) {
      const char label = labels[first];
      if (const size_t second = labels.find(label, first + 1); second != labels.npos) {
        x = "diagonal"_op(x, 0, first, second);
        labels.erase(second, 1).erase(first, 1) += label;
      } else {
        ++first;
      }
    }
    x = CastTo(x.get(), dtype);
    const SizeVector shape = equation.ShapeFor(labels);
    if (!GuardIfTrue(Equal(shape, ShapeOf(x.get())))) x = "broadcast_to"_op(x, SizeList(shape));
  }

  // With these axes in this order, and summed over the others.
  Tensor Arranged(const AxisLabels& kept) const {
    const auto places = [](const AxisLabels& some, const AxisLabels& all) {
      SizeVector axes;
      for (const char label : some) axes.push_back(static_cast<KrSize>(all.find(label)));
      return SizeList(axes);
    };
    const AxisLabels summed = PickLabels(labels, kept, false);
    const Tensor total =
        summed.empty() ? x : "sum"_op(x, places(summed, labels), kr_dtype(DTypeOf(x.get())));
    return "transpose"_op(total, places(kept, PickLabels(labels, kept)));
  }

  Tensor x;
  AxisLabels labels;
};

Tensor Einsum(const KrValue* args) {
  const Equation equation(args);
  const KrDType dtype = ResultType({args + 1, 1});
  const auto operand = [&](size_t i) {
    LabelledTensor term = {Tensor::Share(args[1].as.items[i].as.tensor), equation.terms[i]};
    term.Prepare(equation, dtype);
    return term;
  };
  LabelledTensor total = operand(0);
  AxisLabels held = equation.terms[0];
  for (size_t i = 1; i < equation.terms.size(); ++i) {
    const Contraction step = equation.Step(held, i);
    const auto matrices = [&](const LabelledTensor& term, const AxisLabels& rows,
                              const AxisLabels& columns) {
      const auto count = [&](const AxisLabels& axes) { return Product(equation.ShapeFor(axes)); };
      return "reshape"_op(term.Arranged((step.batch + rows).append(columns)),
                          SizeList(SizeVector{count(step.batch), count(rows), count(columns)}));
    };
    const Tensor left = matrices(total, step.rows, step.summed);
    const Tensor right = matrices(operand(i), step.summed, step.columns);
    const Tensor product = (step.summed.empty() ? "multiply"_op : "matmul"_op)(left, right);
    held = step.made();
    total = {"reshape"_op(product, SizeList(equation.ShapeFor(held))), held};
  }
  return total.Arranged(equation.result);
}

}  // namespace

void DefineEinsum(const Registrar& registrar) {
  Define(registrar,
         {.schema = "einsum(str subscripts, Tensor[] operands) -> Tensor",
          .doc = "Sums products as NumPy's `einsum` does. `subscripts`, such as `\"ij,jk->ik\"`, "
                 "names the axes of each operand and of the result by letters. Axes with one "
                 "letter run together, and those that the result lacks are summed. Sizes of 1 "
                 "broadcast, and `...` stands for the remaining axes. Without `->`, the result has "
                 "those, and then the letters that occur once, in ASCII order. Operands are "
                 "multiplied from left to right. The result is dense, but need not be row-major.",
          .rule = kKernel<EinsumRule>,
          .decomposition = kReturns<Einsum>,
          .autocast = Autocast::kHalf,
          .attributes = {RecordedInParts()}});
}

}  // namespace keyrail::ops
