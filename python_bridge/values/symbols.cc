// Whatever a symbol cannot express is done on its present value, with a guard. So the answer is
// always the one that a plain number gives.
#include "python_bridge/values/symbols.h"

#include <optional>
#include <vector>

#include "keyrail/sdk/format.h"
#include "python_bridge/call/arguments.h"

namespace keyrail::python {
namespace {

State& StateOfEitherSymbol(PyObject* a, PyObject* b) {
  return *HandleOf(ValueInHandle(a) != nullptr ? a : b).state;
}

// None unless it is a symbol, or a number that symbols combine with.
KrValue OperandIn(const State& state, PyObject* object) {
  if (const KrValue* symbol = SymbolIn(state, object)) return *symbol;
  if (PyBool_Check(object)) return kr_bool(object == Py_True);
  if (PyFloat_CheckExact(object)) return kr_float(PyFloat_AsDouble(object));
  KrValue integer;
  return ConvertSmallInteger(object, integer) ? integer : kr_none();
}

bool IsInt(const KrValue& value) { return value.tag == KR_INT || value.tag == KR_SYM_INT; }
bool IsBool(const KrValue& value) { return value.tag == KR_BOOL || value.tag == KR_SYM_BOOL; }

// Nothing if the result is too large for a symbol, or is not real.
std::optional<KrValue> Apply(KrSymOp op, const KrValue& a, const KrValue& b) {
  if (a.tag == KR_NONE || b.tag == KR_NONE) return std::nullopt;
  try {
    return internal::ApplySymbolic(op, a, b);
  } catch (const Error& error) {
    if (error.code() != KR_ERROR_OVERFLOW && error.code() != KR_ERROR_VALUE) throw;
    return std::nullopt;
  }
}

// `symbolic(a, b)` on values may give nothing, and then `plain(a, b)` on objects decides.
template <typename Symbolic, typename Plain>
PyObject* Combine(PyObject* a, PyObject* b, Symbolic symbolic, Plain plain) {
  State& state = StateOfEitherSymbol(a, b);
  return Boundary(state, "symbol", [&] {
    // A tensor takes the symbol as it is.
    if (IsTensor(state, a) || IsTensor(state, b)) return PyRef::Share(Py_NotImplemented);
    if (const std::optional<KrValue> result = symbolic(OperandIn(state, a), OperandIn(state, b))) {
      return ToPython(state, *result);
    }
    if (!PyNumber_Check(a) || !PyNumber_Check(b)) return PyRef::Share(Py_NotImplemented);
    const PyRef first = Specialized(state, a);
    return PyRef::Adopt(plain(first.get(), Specialized(state, b).get()));
  });
}

template <KrSymOp kOp>
std::optional<KrValue> Arithmetic(const KrValue& a, const KrValue& b) {
  return Apply(kOp, a, b);
}

template <KrSymOp kOp>
std::optional<KrValue> Logic(const KrValue& a, const KrValue& b) {
  return IsBool(a) && IsBool(b) ? Apply(kOp, a, b) : std::nullopt;
}

// `n & 7` is `n % 8`.
std::optional<KrValue> And(const KrValue& a, const KrValue& b) {
  const auto& [symbol, mask] = IsSymbolic(a) ? std::pair(a, b) : std::pair(b, a);
  const bool low_bits =
      mask.tag == KR_INT && mask.as.u < uint64_t{1} << 62 && (mask.as.u & (mask.as.u + 1)) == 0;
  if (IsInt(symbol) && low_bits) return Apply(KR_SYM_MODULO, symbol, kr_int(mask.as.i + 1));
  return Logic<KR_SYM_AND>(a, b);
}

template <KrSymOp kOp>
std::optional<KrValue> Shift(const KrValue& a, const KrValue& b) {
  if (!IsInt(a) || b.tag != KR_INT || b.as.u > 62) return std::nullopt;
  return Apply(kOp, a, kr_int(int64_t{1} << b.as.i));
}

template <auto kSymbolic, binaryfunc kPlain>
PyObject* Binary(PyObject* a, PyObject* b) {
  return Combine(a, b, kSymbolic, kPlain);
}

PyObject* Power(PyObject* base, PyObject* exponent, PyObject* modulus) {
  if (modulus != Py_None) {
    PyObject* symbol = ValueInHandle(base) != nullptr ? base : exponent;
    State& state = StateOfEitherSymbol(symbol, modulus);
    return Boundary(state, "pow", [&] {
      return PyRef::Adopt(PyNumber_Power(Specialized(state, base).get(),
                                         Specialized(state, exponent).get(),
                                         Specialized(state, modulus).get()));
    });
  }
  return Combine(base, exponent, Arithmetic<KR_SYM_POWER>,
                 [](PyObject* a, PyObject* b) { return PyNumber_Power(a, b, Py_None); });
}

PyObject* CompareSymbols(PyObject* self, PyObject* other, int comparison) {
  // In the order of Py_LT to Py_GE.
  static constexpr KrSymOp kOps[] = {KR_SYM_LESS,      KR_SYM_LESS_EQUAL, KR_SYM_EQUAL,
                                     KR_SYM_NOT_EQUAL, KR_SYM_LESS,       KR_SYM_LESS_EQUAL};
  const KrSymOp op = kOps[comparison];
  if (PyLong_CheckExact(other) && HandleOf(self).value.tag == KR_SYM_INT &&
      IntegerValue(other).tag != KR_INT) {
    // It lies beyond every value that the symbol can have.
    return Boundary(*HandleOf(self).state, "symbol", [&] {
      return PyRef::Adopt(PyObject_RichCompare(NewInt(0).get(), other, comparison));
    });
  }
  return Combine(
      self, other,
      [&](KrValue a, KrValue b) { return comparison >= Py_GT ? Apply(op, b, a) : Apply(op, a, b); },
      [&](PyObject* a, PyObject* b) { return PyObject_RichCompare(a, b, comparison); });
}

template <unaryfunc kPlain>
PyObject* OnNumber(PyObject* self) {
  State& state = *HandleOf(self).state;
  return Boundary(state, "symbol",
                  [&] { return PyRef::Adopt(kPlain(Specialized(state, self).get())); });
}

template <auto kSymbolic, unaryfunc kPlain>
PyObject* Unary(PyObject* self) {
  return Combine(
      self, self, [](const KrValue& a, const KrValue& /*same*/) { return kSymbolic(a); },
      [](PyObject* a, PyObject* /*same*/) { return kPlain(a); });
}

std::optional<KrValue> Positive(const KrValue& a) { return Apply(KR_SYM_MULTIPLY, kr_int(1), a); }
std::optional<KrValue> Negative(const KrValue& a) { return Apply(KR_SYM_MULTIPLY, kr_int(-1), a); }
std::optional<KrValue> Inverse(const KrValue& a) {
  return IsInt(a) ? Apply(KR_SYM_SUBTRACT, kr_int(-1), a) : std::nullopt;
}
std::optional<KrValue> Magnitude(const KrValue& a) {
  return IsInt(a) ? Apply(KR_SYM_MAX, a, Negative(a).value_or(kr_none())) : std::nullopt;
}

// `math.ceil(n / 4)` stays symbolic.
template <bool kUp>
std::optional<KrValue> Rounded(const KrValue& value) {
  if (IsInt(value)) return value;
  KrSymOp op = KR_SYM_VARIABLE;
  KrValue a = kr_none();
  KrValue b = kr_none();
  Check(value.as.sym->table->explain(value.as.sym, &op, &a, &b));
  if (op != KR_SYM_DIVIDE || !IsInt(a) || !IsInt(b)) return std::nullopt;
  const Size dividend = Size::Of(a);
  const Size divisor = Size::Of(b);
  // Past 2^53, far beyond any size, a float would round first.
  constexpr int64_t kExact = int64_t{1} << 53;
  const int64_t now = dividend.Hint().value_or(0);
  if (now >= kExact || now <= -kExact || !Require(divisor > 0)) return std::nullopt;
  return ((kUp ? dividend + divisor - 1 : dividend) / divisor).AsValue();
}

template <bool kUp>
PyObject* RoundPlain(PyObject* number) {
  return PyObject_CallMethod(number, kUp ? "__ceil__" : "__floor__", nullptr);
}

template <bool kUp>
PyObject* Round(PyObject* self, PyObject* /*unused*/) {
  return Unary<Rounded<kUp>, RoundPlain<kUp>>(self);
}

Condition IsNonZero(const KrValue& symbol) {
  return Condition(IsBool(symbol) ? symbol
                                  : internal::ApplySymbolic(KR_SYM_NOT_EQUAL, symbol, kr_int(0)));
}

int ToBool(PyObject* self) {
  return Boundary(*HandleOf(self).state, "bool",
                  [&] { return Guard(IsNonZero(HandleOf(self).value)) ? 1 : 0; });
}

Py_hash_t Hash(PyObject* self) {
  State& state = *HandleOf(self).state;
  return Boundary(state, "hash", [&] { return PyObject_Hash(Specialized(state, self).get()); });
}

PyRef Expression(HandleObject& self) { return NewString(FormatValue(self.value)); }
PyObject* Repr(PyObject* self) {
  return Getter<HandleObject, Expression>(self, const_cast<char*>("repr"));
}

PyRef Hint(HandleObject& self) {
  KrValue number = kr_none();
  Check(self.value.as.sym->table->hint(self.value.as.sym, &number));
  return ToPython(*self.state, number);
}

PyRef PlainType(HandleObject& self) {
  PyTypeObject* type =
      IsInt(self.value) ? &PyLong_Type : (IsBool(self.value) ? &PyBool_Type : &PyFloat_Type);
  return PyRef::Share(reinterpret_cast<PyObject*>(type));
}

PyObject* Itself(PyObject* number) { return Py_NewRef(number); }
PyObject* Specialize(PyObject* self, PyObject* /*unused*/) { return OnNumber<Itself>(self); }

PyTypeObject* AddSymbolType(PyObject* module, const char* name, const char* doc, bool is_whole) {
  static PyGetSetDef properties[] = {
      Property<HandleObject, Hint>("hint", "Its value now, with no guard; None if data decides."),
      // So that `isinstance(n, int)` takes the branch that it takes for a plain number.
      Property<HandleObject, PlainType>("__class__", nullptr),
      {},
  };
  static PyMethodDef methods[] = {
      {"specialize", Specialize, METH_NOARGS,
       "specialize($self, /)\n--\n\nIts value now, as a plain number, with a guard on it."},
      {"__ceil__", Round<true>, METH_NOARGS, nullptr},
      {"__floor__", Round<false>, METH_NOARGS, nullptr},
      {},
  };
  std::vector<PyType_Slot> slots = {
      {Py_tp_doc, const_cast<char*>(doc)},
      {Py_tp_getset, properties},
      {Py_tp_methods, methods},
      Slot(Py_tp_dealloc, DeallocHandle),
      Slot(Py_tp_repr, Repr),
      Slot(Py_tp_hash, Hash),
      Slot(Py_tp_richcompare, CompareSymbols),
      Slot(Py_nb_add, Binary<Arithmetic<KR_SYM_ADD>, PyNumber_Add>),
      Slot(Py_nb_subtract, Binary<Arithmetic<KR_SYM_SUBTRACT>, PyNumber_Subtract>),
      Slot(Py_nb_multiply, Binary<Arithmetic<KR_SYM_MULTIPLY>, PyNumber_Multiply>),
      Slot(Py_nb_true_divide, Binary<Arithmetic<KR_SYM_DIVIDE>, PyNumber_TrueDivide>),
      Slot(Py_nb_floor_divide, Binary<Arithmetic<KR_SYM_FLOOR_DIVIDE>, PyNumber_FloorDivide>),
      Slot(Py_nb_remainder, Binary<Arithmetic<KR_SYM_MODULO>, PyNumber_Remainder>),
      Slot(Py_nb_power, Power),
      Slot(Py_nb_positive, Unary<Positive, PyNumber_Positive>),
      Slot(Py_nb_negative, Unary<Negative, PyNumber_Negative>),
      Slot(Py_nb_absolute, Unary<Magnitude, PyNumber_Absolute>),
      Slot(Py_nb_bool, ToBool),
      Slot(Py_nb_int, OnNumber<PyNumber_Long>),
      Slot(Py_nb_float, OnNumber<PyNumber_Float>),
  };
  if (is_whole) {
    slots.insert(slots.end(),
                 {Slot(Py_nb_and, Binary<And, PyNumber_And>),
                  Slot(Py_nb_or, Binary<Logic<KR_SYM_OR>, PyNumber_Or>),
                  Slot(Py_nb_xor, Binary<Logic<KR_SYM_NOT_EQUAL>, PyNumber_Xor>),
                  Slot(Py_nb_lshift, Binary<Shift<KR_SYM_MULTIPLY>, PyNumber_Lshift>),
                  Slot(Py_nb_rshift, Binary<Shift<KR_SYM_FLOOR_DIVIDE>, PyNumber_Rshift>),
                  Slot(Py_nb_invert, Unary<Inverse, PyNumber_Invert>),
                  Slot(Py_nb_index, OnNumber<PyNumber_Long>)});
  }
  slots.push_back({});
  return AddType(module, name, sizeof(HandleObject), slots.data());
}

PyRef Extreme(State& state, KrSymOp op, PyObject* a, PyObject* b) {
  const KrValue first = OperandIn(state, a);
  const KrValue second = OperandIn(state, b);
  if (IsInt(first) && IsInt(second) && (IsSymbolic(first) || IsSymbolic(second))) {
    return ToPython(state, internal::ApplySymbolic(op, first, second));
  }
  const int wins = Checked(PyObject_RichCompareBool(b, a, op == KR_SYM_MIN ? Py_LT : Py_GT));
  return PyRef::Share(wins != 0 ? b : a);
}

}  // namespace

void AddSymbolTypes(State& state, PyObject* module) {
  state.symbol_types[0] = AddSymbolType(
      module, "keyrail.SymInt", "An int that stands for a size, an argument or an element.", true);
  state.symbol_types[KR_SYM_BOOL - KR_SYM_INT] = AddSymbolType(
      module, "keyrail.SymBool", "A condition on SymInts. A branch on it records a guard.", true);
  state.symbol_types[KR_SYM_FLOAT - KR_SYM_INT] =
      AddSymbolType(module, "keyrail.SymFloat", "A float that is computed from SymInts.", false);
}

PyRef Specialized(State& state, PyObject* object) {
  const KrValue* symbol = SymbolIn(state, object);
  if (symbol == nullptr) return PyRef::Share(object);
  KrValue number = kr_none();
  Check(symbol->as.sym->table->specialize(symbol->as.sym, &number));
  return ToPython(state, number);
}

PyRef Assume(State& state, PyObject* condition) {
  const KrValue* symbol = SymbolIn(state, condition);
  return NewBool(symbol != nullptr ? Require(IsNonZero(*symbol))
                                   : Checked(PyObject_IsTrue(condition)) != 0);
}

PyRef SymbolicMin(State& state, PyObject* a, PyObject* b) {
  return Extreme(state, KR_SYM_MIN, a, b);
}
PyRef SymbolicMax(State& state, PyObject* a, PyObject* b) {
  return Extreme(state, KR_SYM_MAX, a, b);
}

}  // namespace keyrail::python
