// Shape rules that are written in Python, as functions of fake tensors.
#pragma once

#include "python_bridge/values/objects.h"

namespace keyrail::python {

// Runs inside RunInPython. False if the function returned NotImplemented.
bool CallShapeRule(State& state, PyObject* function, KrCall& call, const KrValue* args,
                   KrValue* results);

// A function of the module, for the rule that this thread is running.
PyRef UnknownSize(State& state, PyObject* min, PyObject* max);

}  // namespace keyrail::python
