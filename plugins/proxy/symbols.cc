#include "plugins/proxy/symbols.h"

#include <algorithm>

#include "keyrail/sdk/format.h"

namespace keyrail::proxy {
namespace {

Expression Explain(const KrSym* symbol) {
  Expression parts = {KR_SYM_VARIABLE, kr_none(), kr_none()};
  Check(symbol->table->explain(symbol, &parts.op, &parts.a, &parts.b));
  return parts;
}

KrValue Specialize(const KrValue& symbol) {
  KrValue number = kr_none();
  Check(symbol.as.sym->table->specialize(symbol.as.sym, &number));
  return number;
}

}  // namespace

bool SymbolTable::IsNewVariable(const KrValue& value) const {
  return IsSymbolic(value) && !terms_.contains(value.as.sym) &&
         Explain(value.as.sym).op == KR_SYM_VARIABLE;
}

void SymbolTable::Declare(const KrValue& variable, std::string name) {
  KrValue example = kr_none();
  Check(variable.as.sym->table->hint(variable.as.sym, &example));
  std::string label = example.tag != KR_NONE ? FormatValue(variable) : name;
  graph_.variables.push_back({std::move(name), std::move(label), example});
  const KrValue index = kr_int(std::ssize(graph_.variables) - 1);
  HoldOwner(variable);
  terms_[variable.as.sym] = Add(variable, {KR_SYM_VARIABLE, index, kr_none()});
}

void SymbolTable::HoldOwner(const KrValue& symbol) {
  KrObject* owner = symbol.as.sym->owner;
  if (std::ranges::find(owners_, owner, &Object::get) == owners_.end()) {
    owners_.push_back(Object::Share(owner));
  }
}

KrValue SymbolTable::Add(const KrValue& symbol, const Expression& expression) {
  symbols_.push_back(symbol);
  graph_.expressions.push_back(expression);
  return ExpressionTerm(static_cast<ExpressionId>(graph_.expressions.size() - 1));
}

// With no recursion, since a symbol can be as deep as the program is long.
KrValue SymbolTable::Visit(const KrValue& symbol) {
  if (const auto found = terms_.find(symbol.as.sym); found != terms_.end()) return found->second;
  HoldOwner(symbol);

  const auto is_new = [&](const KrValue& x) { return IsSymbolic(x) && !terms_.contains(x.as.sym); };
  const auto is_own = [&](const KrValue& x) {
    return IsSymbolic(x) && terms_.at(x.as.sym).tag != KR_NONE;
  };
  const auto operand = [&](const KrValue& x) { return IsSymbolic(x) ? TermOf(x) : x; };
  std::vector<KrValue> pending = {symbol};
  while (!pending.empty()) {
    const KrValue next = pending.back();
    const auto [op, a, b] = Explain(next.as.sym);
    if (op != KR_SYM_VARIABLE && (is_new(a) || is_new(b))) {
      pending.push_back(is_new(a) ? a : b);
      continue;
    }
    const bool own = op != KR_SYM_VARIABLE && (is_own(a) || is_own(b));
    const KrValue term = own ? Add(next, {op, operand(a), operand(b)}) : kr_none();
    terms_[next.as.sym] = term;
    pending.pop_back();
  }
  return terms_.at(symbol.as.sym);
}

KrValue SymbolTable::TermOf(const KrValue& symbol) {
  const KrValue term = Visit(symbol);
  return term.tag != KR_NONE ? term : Specialize(symbol);
}

KrSize SymbolTable::Translate(KrSize size) {
  const KrValue term = TermOf(Size(size).AsValue());
  return term.tag == kExpression ? ExpressionSize(static_cast<ExpressionId>(term.as.i))
                                 : Size::Of(term).raw();
}

bool SymbolTable::SameSymbolic(KrSize recorded, KrSize size) {
  return Known(Recall(recorded) == size);
}

void SymbolTable::Assume(const KrValue& condition) {
  const KrValue term = IsSymbolic(condition) ? Visit(condition) : kr_none();
  if (term.tag == kExpression) graph_.conditions.push_back(static_cast<ExpressionId>(term.as.i));
}

}  // namespace keyrail::proxy
