#pragma once

#include "python_bridge/state.h"

namespace keyrail::python {

// Adds `Setting`, the base of the context managers that change a thread's modes.
void AddSettingType(PyObject* module);

}  // namespace keyrail::python
