// Python objects that the runtime holds, and calls from the runtime back into Python.
#pragma once

#include "python_bridge/values/objects.h"

namespace keyrail::python {

// ---- These need the GIL.

// Any Python object as a runtime object, which any thread may release. The interpreter takes the
// Python object back when it closes.
enum class HeldBy : bool { kAnything, kRegistry };
Object Hold(State& state, PyObject* object, HeldBy by = HeldBy::kAnything);
// Whether the runtime holds a Python object other than through the registry, which is never
// garbage.
bool MayHoldCycles(const State& state);
// Borrowed. Null unless `holder` came from Hold in this interpreter, and still has its object.
PyObject* HeldIn(const State& state, KrObject* holder);
// Lets go of the Python object now, to break a cycle.
void DropHeld(State& state, KrObject* holder);

// Raises the exception that a callback left in the error. False if this interpreter has none there.
bool RaisePayload(State& state, const KrError& error);

// Makes the interpreter one that RunInPython can enter, until its modules are torn down.
void OpenInterpreter(State& state, PyObject* module);

// ---- This does not.

bool RunInPython(void (*body)(State& caller, void* context), void* context);

// From a kernel, on any thread: runs `body(State& caller)` with the GIL, in the interpreter that
// made the call, or in the main one if none did. A Python exception leaves as an Error that carries
// it. False, having run nothing, if Keyrail is not open in that interpreter.
template <typename Body>
bool RunInPython(Body body) {
  return RunInPython([](State& caller, void* context) { (*static_cast<Body*>(context))(caller); },
                     &body);
}

// Takes the result of `call()`, which runs Python code.
template <typename Call>
PyRef AdoptFromPython(Call&& call) {
  return PyRef::Adopt(ParkIfEnded(call));
}

}  // namespace keyrail::python
