#include "plugins/graph/ir/expression.h"

#include "absl/container/inlined_vector.h"
#include "absl/strings/str_join.h"
#include "keyrail/sdk/format.h"
#include "libs/symbolic/arithmetic.h"

namespace keyrail::graph {
namespace {

// Shared parts can make an expression's text exponentially longer than the expression.
constexpr int kMaxOperationsShown = 200;

enum Precedence { kLoosest, kOr, kAnd, kNot, kComparison, kSum, kProduct, kPower, kAtom };

struct Notation {
  const char* sign;
  Precedence precedence;
};

// In the order of KrSymOp.
constexpr Notation kNotations[] = {
    {"variable", kAtom}, {"+", kSum},         {"-", kSum},        {"*", kProduct},
    {"//", kProduct},    {"%", kProduct},     {"min", kAtom},     {"max", kAtom},
    {"==", kComparison}, {"!=", kComparison}, {"<", kComparison}, {"<=", kComparison},
    {"and", kAnd},       {"or", kOr},         {"/", kProduct},    {"**", kPower},
};
static_assert(std::size(kNotations) == KR_SYM_POWER + 1);

KrValue Apply(KrSymOp op, const KrValue& a, const KrValue& b) {
  if (!IsSymbolic(a) && !IsSymbolic(b)) return symbolic::Compute(op, a, b);
  const KrSym* symbol = IsSymbolic(a) ? a.as.sym : b.as.sym;
  KrValue result = kr_none();
  Check(symbol->table->apply(symbol->owner, op, &a, &b, &result));
  return result;
}

class Printer {
 public:
  Printer(const Graph& graph, std::string Variable::* spelling)
      : graph_(graph), spelling_(spelling) {}

  // In brackets if it binds less tightly than `least`.
  std::string Print(const KrValue& term, int least) {
    if (term.tag != kExpression) {
      const std::string number = FormatValue(term);
      return number.starts_with('-') && least > kPower ? "(" + number + ")" : number;
    }
    const auto& [op, a, b] = graph_.expressions[term.as.i];
    if (op == KR_SYM_VARIABLE) return graph_.variables[a.as.i].*spelling_;
    if (--budget_ < 0) return "...";
    const bool negation = op == KR_SYM_EQUAL && b.tag == KR_BOOL && b.as.i == 0;
    const std::string text = negation ? "not " + Print(a, kAtom) : PrintOperation(op, a, b);
    return (negation ? kNot : kNotations[op].precedence) < least ? "(" + text + ")" : text;
  }

 private:
  std::string PrintOperation(KrSymOp op, KrValue a, KrValue b) {
    auto [sign, precedence] = kNotations[op];
    if (precedence == kComparison && a.tag != kExpression) {
      std::swap(a, b);
      sign = op == KR_SYM_LESS ? ">" : op == KR_SYM_LESS_EQUAL ? ">=" : sign;
    } else if (op == KR_SYM_ADD && b.tag == KR_INT && b.as.i < 0 && b.as.i != INT64_MIN) {
      b.as.i = -b.as.i;
      sign = "-";
    }
    if (precedence == kAtom) {
      const std::string first = Print(a, kLoosest);
      return Concat(sign, "(", first, ", ", Print(b, kLoosest), ")");
    }
    const bool groups_left = precedence != kComparison && precedence != kPower;
    const std::string left = Print(a, groups_left ? precedence : precedence + 1);
    return Concat(left, " ", sign, " ", Print(b, precedence + 1));
  }

  const Graph& graph_;
  std::string Variable::* const spelling_;
  int budget_ = kMaxOperationsShown;
};

}  // namespace

void Bindings::Bind(ExpressionId variable, const KrValue& number) {
  if (IsSymbolic(number)) {
    symbols_.push_back(Value::Copy(number));
  } else if (number.tag < KR_BOOL || number.tag > KR_FLOAT) {
    Fail(KR_ERROR_TYPE, FormatExpression(graph_, ExpressionTerm(variable), &Variable::label),
         " has to be a real number, not ", FormatValue(number));
  }
  known_[variable] = number;
}

void Bindings::BindExamples() {
  for (size_t id = 0; id < known_.size(); ++id) {
    const Expression& expression = graph_.expressions[id];
    if (expression.op == KR_SYM_VARIABLE) known_[id] = graph_.variables[expression.a.as.i].example;
  }
}

// With no recursion, since an expression can be as deep as the program was long.
KrValue Bindings::Compute(ExpressionId wanted) {
  absl::InlinedVector<ExpressionId, 16> pending = {wanted};
  const auto is_unknown = [&](const KrValue& term) {
    return term.tag == kExpression && known_[term.as.i].tag == KR_NONE;
  };
  while (!pending.empty()) {
    const auto& [op, a, b] = graph_.expressions[pending.back()];
    if (op == KR_SYM_VARIABLE) {
      Fail(KR_ERROR_VALUE, "the variable ", graph_.variables[a.as.i].name, " has no value yet");
    }
    if (is_unknown(a) || is_unknown(b)) {
      pending.push_back(static_cast<ExpressionId>((is_unknown(a) ? a : b).as.i));
    } else {
      known_[pending.back()] = Apply(op, Evaluate(a), Evaluate(b));
      pending.pop_back();
    }
  }
  return known_[wanted];
}

bool Bindings::Match(const KrValue& term, const KrValue& found) {
  const auto id = static_cast<ExpressionId>(term.as.i);
  if (term.tag == kExpression && !IsBound(id) && graph_.expressions[id].op == KR_SYM_VARIABLE) {
    Bind(id, found);
    return true;
  }
  const KrValue expected = Evaluate(term);
  if (Identical(expected, found)) return true;
  return (IsSymbolic(expected) || IsSymbolic(found)) &&
         Require(Condition(Apply(KR_SYM_EQUAL, expected, found)));
}

bool Bindings::Holds(ExpressionId condition) {
  try {
    return Require(Condition(Evaluate(ExpressionTerm(condition))));
  } catch (const Error& error) {
    if (error.code() == KR_ERROR_DATA_DEPENDENT || error.code() == KR_ERROR_MEMORY) throw;
    return false;
  }
}

std::string Bindings::Describe(const KrValue& term) const {
  std::vector<bool> inside(known_.size());
  const auto note = [&](ExpressionId id) { inside[id] = true; };
  ForEachExpression({&term, 1}, note);
  for (size_t id = inside.size(); id-- > 0;) {
    if (!inside[id]) continue;
    ForEachExpression({{graph_.expressions[id].a, graph_.expressions[id].b}}, note);
  }
  std::vector<std::string> parts;
  for (size_t id = 0; id < inside.size(); ++id) {
    const Expression& expression = graph_.expressions[id];
    if (!inside[id] || expression.op != KR_SYM_VARIABLE) continue;
    parts.push_back(
        Concat(graph_.variables[expression.a.as.i].label, " is ", FormatValue(known_[id])));
  }
  return absl::StrJoin(parts, " and ");
}

const char* SignOf(KrSymOp op) { return kNotations[op].sign; }

std::string FormatExpression(const Graph& graph, const KrValue& term,
                             std::string Variable::* spelling) {
  return Printer(graph, spelling).Print(term, kLoosest);
}

}  // namespace keyrail::graph
