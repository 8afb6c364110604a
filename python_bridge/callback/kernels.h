// An operator's call as Python code sees it, and the checks on what that code returns.
#pragma once

#include "python_bridge/callback/callbacks.h"

namespace keyrail::python {

// How many of the arguments are not keyword-only.
int NumPositional(const KrSchema& schema);

// The rest run inside RunInPython. Those that give a bool give false, and leave `results` as they
// were, if the Python code returned NotImplemented.

// Calls `function(*args, **kwargs)`, with keyword-only arguments by name, and checks the number and
// the types of its results. A result that the schema calls a written argument is that argument.
// A shape rule may give None for any result that is not a tensor.
enum class Required : bool { kAll, kTensors };
bool CallKernel(State& state, PyObject* function, const KrCall& call, const KrValue* args,
                KrValue* results, Required required = Required::kAll);

// Calls `self.method(op, args, kwargs)`, and checks the shapes of its results too.
bool CallDispatcher(State& state, PyObject* self, PyObject* method_name, const KrCall& call,
                    const KrValue* args, KrValue* results);

// False if there is no rule, or Python code has given a meaning to a call that the rule rejects.
bool TryRule(const KrCall& call, const KrValue* args, Results& planned);

// The host checks a device's kernel against the shape rule, but takes a mode at its word.
enum class Devices : bool { kAny, kAsInRule };
void CheckAgainstRule(const KrCall& call, const KrValue* args, const KrValue* results,
                      Devices devices);

void CheckDevice(const KrTensor* result, const KrDevice* expected);

}  // namespace keyrail::python
