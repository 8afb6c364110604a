// The life of a tensor's Python object.
//
// A plain object has nothing to lose, so it dies with its last reference, and the next trip into
// Python makes another. One with a class or attributes of its own goes to sleep instead, if the
// runtime still uses the tensor: the tensor then holds it until `Wrap` wakes it.
#pragma once

#include <vector>

#include "python_bridge/values/objects.h"

namespace keyrail::python {

inline TensorObject& ObjectIn(PyObject* tensor) { return *reinterpret_cast<TensorObject*>(tensor); }

// Whether it has to last as long as its tensor, which does not hold it at present.
bool NeedsKeeping(const TensorObject& self);

// An instance of a subclass, which from now on is the tensor's object.
PyRef NewSubclassObject(State& state, PyTypeObject* type, KrTensor* tensor, uint32_t traits);

void AddLifeCycleSlots(std::vector<PyType_Slot>& slots);
PyObject* GetAttributes(PyObject* self, void* context);

}  // namespace keyrail::python
