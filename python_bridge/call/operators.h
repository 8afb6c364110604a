// Python functions and tensor methods made from operators.
#pragma once

#include "python_bridge/state.h"

namespace keyrail::python {

PyRef NewFunction(State& state, const KrOp* op, PyObject* module_name);
void AddTensorMethod(State& state, const KrOp* op, const char* name, bool variadic);

// The reverse of `Operator.tags` and `Operator.kernels`. They fail on an unknown name.
uint64_t TagNamed(std::string_view name);
KrRole RoleNamed(std::string_view name);

}  // namespace keyrail::python
