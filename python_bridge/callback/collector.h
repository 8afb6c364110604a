// Shows Python's cycle collector the references that pass through the runtime.
//
// Many Python objects may share one runtime object, such as a node with a hook, so none of them can
// report its references as its own. Instead, for the length of a collection, each runtime object
// that leads back to Python has a mirror: a Python object with the same references. The mirrors of
// those that something else uses too are held from outside, and Python works out the rest.
#pragma once

#include "python_bridge/values/objects.h"

namespace keyrail::python {

// Adds the function that makes and drops the mirrors to `gc.callbacks`.
void AddCollector(State& state, PyObject* module);

// The mirror that a tensor's object or a handle has to report. Borrowed, and usually null.
PyObject* MirrorOf(const State& state, PyObject* object);
// For such an object as it dies.
void ForgetMirror(State& state, PyObject* object);

}  // namespace keyrail::python
