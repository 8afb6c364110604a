// Making tensors from Python objects.
#pragma once

#include <optional>

#include "python_bridge/values/objects.h"

namespace keyrail::python {

enum class Source : uint8_t {
  kTensor,
  kNumber,       // Python's own, which have no dtype, and symbols.
  kNumPyScalar,  // These have one, although some are subclasses of Python's.
  kSequence,
  kArray,  // Has a buffer, `__dlpack__` or `__array__`.
  kOther,
};

Source Classify(State& state, PyObject* object);

enum class Copy : uint8_t { kIfNeeded, kAlways, kNever };

Copy ToCopy(PyObject* none_or_bool);

struct ArrayRequest {
  KrDType dtype = KR_DTYPE_NONE;
  // If null, a tensor stays where it is, and other data on the host goes to the default device.
  const KrDevice* device = nullptr;
  Copy copy = Copy::kIfNeeded;
  bool stay = false;    // The default device does not apply.
  bool shares = false;  // The program asked for a tensor on an array's memory.
};

PyRef AsArray(State& state, PyObject* object, const ArrayRequest& request);

// A tensor that came in without being dispatched.
struct Imported {
  PyRef tensor;
  bool is_copy = false;  // Nobody else can see its memory.
};

// Gives it the dtype and device that were asked for, copies it if need be, and shows it to modes.
PyRef Deliver(State& state, Imported imported, const ArrayRequest& request);

// From nested.cc. Nothing if the sequence holds tensors, arrays or symbols, which have to be
// stacked.
std::optional<Imported> ImportNumbers(State& state, PyObject* object, KrDType dtype);
// From buffer.cc. `dtype`, unless none, overrides the buffer's own. Nothing if the object refuses.
std::optional<Imported> ImportBuffer(State& state, PyObject* object, Copy copy,
                                     KrDType dtype = KR_DTYPE_NONE);
// From dlpack.cc. Takes a producer or a capsule.
Imported ImportDLPack(State& state, PyObject* object, const KrDevice* device, Copy copy);

// A real tensor on the host with the one element of a NumPy scalar.
PyRef ImportScalar(State& state, PyObject* scalar);

// The Python number or the symbol in a number, a NumPy scalar or a 0-d array. Empty for anything
// else.
PyRef AsNumber(State& state, PyObject* object);

// Of a Python int or float.
double ToDouble(PyObject* number);

// A new row-major tensor on the host, undispatched.
PyRef NewHostTensor(State& state, KrDType dtype, Sizes shape);

}  // namespace keyrail::python
