#include "plugins/fake/symbolic/symbols.h"
#include "libs/per_thread/per_thread.h"

#include <array>

namespace keyrail::fake {
namespace {

uint64_t NewStamp() {
  static std::atomic<uint64_t> next = 1;
  return next.fetch_add(1, std::memory_order_relaxed);
}

// Shape rules ask the same few questions again and again, so each thread keeps recent answers.
struct Answer {
  uint64_t stamp;
  uint64_t signature;
  uint64_t a;
  uint64_t b;
  KrValue result;
};
constexpr int kAnswerBits = 11;
using Answers = std::array<Answer, 1 << kAnswerBits>;

// The table is called only with its own owners and symbols.
Symbols& OwnerAt(KrObject* owner) { return *internal::Boxed<Symbols>::Of(owner)->get(); }
Symbols& OwnerOf(const KrSym* symbol) { return OwnerAt(symbol->owner); }
KrValue ValueOf(const KrSym* symbol) { return NodeOf(symbol)->value(); }

}  // namespace

const KrSymTable Symbols::kTable = {
    .size = sizeof(KrSymTable),
    .apply = [](KrObject* owner, KrSymOp op, const KrValue* a, const KrValue* b,
                KrValue* out) { return Protect([&] { *out = OwnerAt(owner).Apply(op, *a, *b); }); },
    .test =
        [](const KrSym* condition, KrSymTest test, int32_t* holds) {
          return Protect([&] { *holds = OwnerOf(condition).Test(ValueOf(condition), test); });
        },
    .specialize =
        [](const KrSym* symbol, KrValue* number) {
          return Protect([&] {
            const std::lock_guard lock(OwnerOf(symbol).mutex_);
            *number = OwnerOf(symbol).Specialize(ValueOf(symbol));
          });
        },
    .fresh =
        [](KrObject* owner, KrSize min, KrSize max, KrSize* out) {
          return Protect([&] {
            *out =
                Size::Of(OwnerAt(owner).NewUnknown(Size(min).AsValue(), Size(max).AsValue())).raw();
          });
        },
    .describe =
        [](const KrSym* symbol, KrValue* text) {
          return Protect([&] {
            const std::lock_guard lock(OwnerOf(symbol).mutex_);
            const std::string written = OwnerOf(symbol).pool_.Describe(ValueOf(symbol));
            *text = Value::Copy(StringValue(written)).Release();
          });
        },
    .hint = [](const KrSym* symbol, KrValue* number) -> KrError* {
      *number = NodeOf(symbol)->hint;
      return nullptr;
    },
    .explain =
        [](const KrSym* symbol, KrSymOp* op, KrValue* a, KrValue* b) {
          return Protect([&] {
            const std::lock_guard lock(OwnerOf(symbol).mutex_);
            const Pool::Parts parts = OwnerOf(symbol).pool_.Explain(*NodeOf(symbol));
            std::tie(*op, *a, *b) = std::tie(parts.op, parts.a, parts.b);
          });
        },
};

Symbols::Symbols() : anchor_{&kTable, ObjectOf(this)}, stamp_(NewStamp()) {}

// ---- Variables

Size Symbols::NewInput(std::string source, int64_t example, std::optional<int64_t> least) {
  const std::lock_guard lock(mutex_);
  // No size, stride or count of bytes reaches 2^62.
  const Interval range = least ? Interval{.high = -KR_SIZE_MIN} : Interval();
  const KrValue input = pool_.NewVariable(std::move(source), kr_int(example), range)->value();
  if (least) Record(algebra_.Apply(KR_SYM_LESS_EQUAL, kr_int(*least), input));
  return Size::Of(input);
}

KrValue Symbols::NewUnknown(const KrValue& least, const KrValue& most) {
  const std::lock_guard lock(mutex_);
  Facts& facts = algebra_.facts();
  const auto range_of = [&](const KrValue& bound) {
    return Owns(bound) || !IsSymbolic(bound) ? facts.RangeOf(bound) : Interval{.low = 0};
  };
  Node* unknown = pool_.NewVariable(Concat("u", num_unknowns_++), kr_none(),
                                    {range_of(least).low, range_of(most).high});
  // Nothing else mentions it yet, so no remembered answer is out of date.
  unknown->relations = std::make_unique<Relations>();
  if (Owns(least)) unknown->relations->lower.push_back({1, Polynomial::Of(least)});
  if (Owns(most)) unknown->relations->upper.push_back({1, Polynomial::Of(most)});
  return unknown->value();
}

void Symbols::NoteOrigin(const KrValue& size, const KrOp* op) {
  if (!Owns(size) || NodeOf(size)->variable == nullptr) return;
  const std::lock_guard lock(mutex_);
  const char*& origin = NodeOf(size)->variable->origin;
  if (origin == nullptr) origin = op->name;
}

// ---- Arithmetic

template <typename Compute>
KrValue Symbols::Remembered(uint64_t signature, uint64_t a, uint64_t b, Compute compute) {
  const uint64_t hash = ((a + signature) * 0x9E3779B97F4A7C15 + b) * 0xD6E8FEB86659FD93;
  Answer& answer = PerThread<Answers>()[hash >> (64 - kAnswerBits)];
  const uint64_t stamp = stamp_.load(std::memory_order_acquire);
  if (answer.stamp != stamp || answer.signature != signature || answer.a != a || answer.b != b)
      [[unlikely]] {
    const std::lock_guard lock(mutex_);
    answer = {stamp, signature, a, b, compute()};
  }
  return answer.result;
}

KrValue Symbols::Apply(KrSymOp op, const KrValue& a, const KrValue& b) {
  return Remembered(Signature(op, a, b), a.as.u, b.as.u, [&] { return Evaluate(op, a, b); });
}

void Symbols::CheckOperand(const KrValue& operand) {
  if (Owns(operand) || operand.tag == KR_BOOL || operand.tag == KR_INT || operand.tag == KR_FLOAT) {
    return;
  }
  if (!IsSymbolic(operand)) {
    Fail(operand.tag == KR_UINT ? KR_ERROR_OVERFLOW : KR_ERROR_TYPE,
         "cannot combine a symbol with ",
         operand.tag == KR_UINT ? FormatValue(operand) : "that value");
  }
  // Describing the other symbol would take its owner's lock inside this one's.
  Fail(KR_ERROR_RUNTIME,
       "cannot combine symbolic sizes from two different traces, or from a trace and a fake mode; "
       "pass the tensor or the integer to the traced function as an argument");
}

KrValue Symbols::Evaluate(KrSymOp op, KrValue a, KrValue b) {
  const bool connective = op == KR_SYM_AND || op == KR_SYM_OR;
  const bool logical =
      IsBool(a) && IsBool(b) && (connective || op == KR_SYM_EQUAL || op == KR_SYM_NOT_EQUAL);
  if (op < KR_SYM_ADD || op > KR_SYM_POWER || (connective && !logical)) {
    Fail(KR_ERROR_TYPE, "cannot apply the operation ", op, " to such symbols");
  }
  for (KrValue* operand : {&a, &b}) {
    CheckOperand(*operand);
    *operand = !logical && IsBool(*operand) ? kr_int(Decide(*operand, KR_SYM_GUARD) ? 1 : 0)
                                            : algebra_.Simplify(*operand);
  }
  if (op == KR_SYM_FLOOR_DIVIDE || op == KR_SYM_MODULO || op == KR_SYM_DIVIDE) {
    // A float's division is never simplified away, so a replay would fail by itself.
    const bool may_be_zero =
        b.tag != KR_SYM_FLOAT || (NodeOf(b)->has_hint() && HintOf(b).as.f == 0);
    if (may_be_zero && !Decide(algebra_.Apply(KR_SYM_NOT_EQUAL, b, kr_int(0)), KR_SYM_REQUIRE)) {
      Fail(KR_ERROR_ZERO_DIVISION, "cannot divide ", pool_.Describe(a), " by zero");
    }
  }
  if (op == KR_SYM_POWER && IsInt(a) && IsInt(b) &&
      !Decide(algebra_.Apply(KR_SYM_LESS_EQUAL, kr_int(0), b), KR_SYM_REQUIRE)) {
    b = algebra_.Apply(KR_SYM_MULTIPLY, b, kr_float(1));
  }
  return algebra_.Apply(op, a, b);
}

// ---- Guards

bool Symbols::Test(const KrValue& condition, KrSymTest test) {
  if (condition.tag != KR_SYM_BOOL) Fail(KR_ERROR_TYPE, "only a condition can be tested");
  // No operation has operands that are none.
  return Remembered(Signature(test, kr_none(), kr_none()), condition.as.u, 0, [&] {
           return kr_bool(Decide(condition, test));
         }).as.i != 0;
}

bool Symbols::Decide(const KrValue& given, KrSymTest test) {
  const KrValue condition = algebra_.Simplify(given);
  const Node* node = NodeOf(condition);
  if (node == nullptr) return condition.as.i != 0;
  if (test == KR_SYM_KNOWN) return false;
  if (node->has_hint()) {
    const bool holds = node->hint.as.i != 0;
    Record(holds ? condition : algebra_.Not(condition));
    return holds;
  }
  if (test == KR_SYM_REQUIRE) {
    if (node->Is(KR_SYM_AND)) return Decide(node->a, test) && Decide(node->b, test);
    Record(condition);
    return true;
  }
  // The first operand has the lower rank, so it has a hint if either does.
  if ((node->Is(KR_SYM_AND) || node->Is(KR_SYM_OR)) && NodeOf(node->a)->has_hint()) {
    const bool first = Decide(node->a, test);
    return first == (node->op == KR_SYM_OR) ? first : Decide(node->b, test);
  }
  FailUnknown("cannot decide whether ", condition,
              "if you know the answer, state it first with kr.assume(...)");
}

KrValue Symbols::Specialize(const KrValue& given) {
  if (given.tag == KR_SYM_BOOL) return kr_bool(Decide(given, KR_SYM_GUARD));
  const KrValue value = algebra_.Simplify(given);
  const KrValue number = HintOf(value);
  if (number.tag == KR_NONE) {
    FailUnknown("cannot get a plain number for ", value,
                "use it as a size, an index or an operand, where it stays symbolic");
  }
  const bool nan = number.tag == KR_FLOAT && std::isnan(number.as.f);
  Record(nan ? algebra_.Apply(KR_SYM_NOT_EQUAL, value, value)
             : algebra_.Apply(KR_SYM_EQUAL, value, number));
  return number;
}

void Symbols::Record(const KrValue& given, int consequences) {
  Node* condition = NodeOf(algebra_.Simplify(given));
  if (condition == nullptr) return;
  if (condition->Is(KR_SYM_AND)) {
    Record(condition->a);
    Record(condition->b);
    return;
  }
  // What is left of the condition afterwards is simpler, and often true.
  if (const KrValue first = consequences > 0 ? algebra_.Consequence(*condition) : kr_bool(true);
      IsSymbolic(first)) {
    Record(first, consequences - 1);
    Record(given, consequences - 1);
    return;
  }
  guards_.push_back(condition->value());
  guard_count_.store(guards_.size(), std::memory_order_release);
  algebra_.Assume(*condition);
  stamp_.store(NewStamp(), std::memory_order_release);
}

Value Symbols::Guards(size_t start) {
  const std::lock_guard lock(mutex_);
  start = std::min(start, guards_.size());
  return Value::Copy(ListValue(std::span(guards_).subspan(start)));
}

void Symbols::FailUnknown(const std::string& what, const KrValue& value, const char* advice) {
  std::string unknowns;
  for (const Node* unknown : pool_.UnknownsIn(value)) {
    const auto& [name, origin] = *unknown->variable;
    const Interval range = unknown->assumed;
    unknowns += Concat(unknowns.empty() ? " (" : "; ", name, " comes from ",
                       origin != nullptr ? origin : "an operator");
    if (range.has_low()) unknowns += Concat(", at least ", range.low);
    if (range.high < -KR_SIZE_MIN - 1) unknowns += Concat(", at most ", range.high);
  }
  Fail(KR_ERROR_DATA_DEPENDENT, what, pool_.Describe(value),
       ": it depends on the data of a fake tensor", unknowns, unknowns.empty() ? "; " : "); ",
       advice);
}

}  // namespace keyrail::fake
