// Python functions and tensor methods made from operators.
#pragma once

#include "python_bridge/state.h"

namespace keyrail::python {

PyRef NewFunction(State& state, const KrOp* op, PyObject* module_name);
// Calls the operator if every argument is a plain tensor or None, and otherwise the Python function
// `general`, which the caller keeps alive.
PyRef NewShortcut(State& state, const KrOp* op, PyObject* module_name, PyObject* general);
void AddTensorMethod(State& state, const KrOp* op, const char* name, bool variadic);

// The reverse of `Operator.tags` and `Operator.kernels`. They fail on an unknown name.
uint64_t TagNamed(std::string_view name);
KrRole RoleNamed(std::string_view name);

}  // namespace keyrail::python
