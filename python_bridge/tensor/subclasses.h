// Subclasses of Tensor: their key, and what keyrail/_tensors/subclasses.py builds them from.
#pragma once

#include "python_bridge/values/objects.h"

namespace keyrail::python {

void AddSubclasses(State& state);

// The module's functions. _core.pyi documents them.
PyRef NewShell(State& state, PyObject* shape, PyObject* strides, PyObject* offset, PyObject* dtype,
               PyObject* device);
PyRef BindSubclass(State& state, PyObject* type, PyObject* tensor, PyObject* traits);
PyRef TraitsOf(State& state, PyObject* tensor);
void TakeLayout(State& state, PyObject* tensor, PyObject* shell);
PyRef CallPlainly(State& state, PyObject* function, PyObject* args);
void WatchTensor(State& state, PyObject* tensor);

}  // namespace keyrail::python
