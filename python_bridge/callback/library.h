// Operators, kernels and modes that Python defines. `keyrail.library` decides what is allowed.
#pragma once

#include "python_bridge/values/objects.h"

namespace keyrail::python {

// The key on which `DispatchMode`s are pushed, each as a held object.
void AddPythonModes(State& state);

// Functions of the module. A registration lasts until it is undone or its interpreter closes.
PyRef DefineOp(State& state, PyObject* schema, PyObject* doc, PyObject* tags, PyObject* derive);
PyRef DescribeOp(State& state, PyObject* op);
PyRef RegisterKernel(State& state, PyObject* op, PyObject* role, PyObject* target,
                     PyObject* function);
PyRef RegisterAttribute(State& state, PyObject* op, PyObject* name, PyObject* value);
void Unregister(State& state, PyObject* registration);

}  // namespace keyrail::python
