// SymInt, SymBool and SymFloat: handles on symbols that act like Python's numbers.
#pragma once

#include "python_bridge/values/objects.h"

namespace keyrail::python {

void AddSymbolTypes(State& state, PyObject* module);

// Null unless the object is one of the three.
inline const KrValue* SymbolIn(const State& state, PyObject* object) {
  for (const PyTypeObject* type : state.symbol_types) {
    if (Py_TYPE(object) == type) return &reinterpret_cast<HandleObject*>(object)->value;
  }
  return nullptr;
}

// The plain number that a symbol stands for now, with a guard. Any other object is given back.
PyRef Specialized(State& state, PyObject* object);

// Functions of the module.
PyRef Assume(State& state, PyObject* condition);
PyRef SymbolicMin(State& state, PyObject* a, PyObject* b);
PyRef SymbolicMax(State& state, PyObject* a, PyObject* b);

}  // namespace keyrail::python
