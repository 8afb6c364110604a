// A tensor's elements as Python's bytes, and back, with as few copies as can be.
#pragma once

#include "python_bridge/values/objects.h"

namespace keyrail::python {

// The elements in row-major order. With `may_share` that is a uint8 view if they lie so on the
// host, and otherwise a bytearray; without, it is a bytes object. Autograd does not see it.
PyRef RowMajorBytes(State& state, PyObject* tensor, PyObject* may_share);

// A uint8 tensor that owns the memory of a bytearray, so that it can grow. None under a mode, which
// has to see a tensor being made.
PyRef AdoptBytes(State& state, PyObject* bytearray);

}  // namespace keyrail::python
