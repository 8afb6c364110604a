// The parts of the Tensor type that have files of their own.
#pragma once

#include <vector>

#include "python_bridge/python.h"

namespace keyrail::python {

void AddArithmeticSlots(std::vector<PyType_Slot>& slots);
void AddIndexingSlots(std::vector<PyType_Slot>& slots);
void AddBufferSlots(std::vector<PyType_Slot>& slots);

// Tells modes, which may object, and autograd that another library is about to get the memory.
void AnnounceExport(PyObject* tensor);

PyObject* ExportCapsule(PyObject* self, PyObject* const* args, Py_ssize_t count,
                        PyObject* keywords);

}  // namespace keyrail::python
