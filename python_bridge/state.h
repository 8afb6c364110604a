// What the extension keeps for one interpreter, and the boundary at which errors become Python's.
#pragma once

#include <deque>
#include <string>
#include <type_traits>
#include <vector>

#include "keyrail/sdk/call.h"
#include "python_bridge/callback/release_queue.h"
#include "python_bridge/python.h"

namespace keyrail::python {

class HeldObject;
struct Mirrors;

inline constexpr int kMaxOperatorMethods = 256;

// A function or method that was made at run time from an operator.
struct Definition {
  std::string name;
  std::string doc;
  PyMethodDef method;
};

// Which of an operator's arguments may be passed by position.
enum class Positions : uint8_t {
  kAsInSchema,
  kAll,
  kSpread,  // As in the schema, and its list of integers may be spread out: `x.reshape(4, 1)`.
};

struct OperatorMethod {
  const KrOp* op;
  Positions positions;
};

// Like the plugins whose operators it names, it is never destroyed. So objects may point to it, and
// the references below are never dropped.
struct State {
  PyTypeObject* tensor_type = nullptr;
  PyTypeObject* device_type = nullptr;
  PyTypeObject* operator_type = nullptr;
  PyTypeObject* object_type = nullptr;
  PyTypeObject* symbol_types[3] = {};  // By tag, from KR_SYM_INT.
  Py_ssize_t slice_fields[3] = {};     // Where a slice keeps its start, stop and step.
  PyObject* dtypes[kNumDTypes] = {};
  PyObject* interned = nullptr;  // From the address of a device or an operator to its object.
  PyObject* errors[KR_ERROR_DECLINED + 1] = {};  // The class for each KrErrorCode.
  PyObject* numpy_scalar_type = nullptr;         // Null until the program has imported NumPy.

  PyObject* dlpack_name = nullptr;      // "__dlpack__"
  PyObject* dlpack_version = nullptr;   // (1, 3)
  PyObject* dlpack_keywords = nullptr;  // ("max_version",)
  // The last producer whose `__dlpack__` is C code that no instance can override.
  PyTypeObject* producer_type = nullptr;
  FastFunction producer_function = nullptr;

  // The memory of dead tensor objects. Most live for one expression, so a few are enough.
  void* spare_objects[16] = {};
  size_t num_spare_objects = 0;

  Mirrors* mirrors = nullptr;
  bool keeps_objects = false;  // Some tensor has had attributes or a class of its own.
  PyObject* subclass_dispatch_name = nullptr;
  PyObject* subclass_read_name = nullptr;

  ReleaseQueue releases;
  std::deque<Definition> definitions;
  OperatorMethod methods[kMaxOperatorMethods] = {};
  int num_methods = 0;

  // What the interpreter takes back when it closes.
  int64_t interpreter = 0;  // Its ID.
  HeldObject* held_objects = nullptr;
  std::vector<KrRegistration> registrations;
  PyObject* dispatch_name = nullptr;  // "dispatch"
};

inline State& StateOfModule(PyObject* module) {
  return **static_cast<State**>(PyModule_GetState(module));
}

void AddErrorClasses(State& state, PyObject* module);

// An object as an error message quotes it: its repr if that is short, and otherwise its type.
std::string Quote(PyObject* object);

// Call only inside a catch block. `name` stands in for the operator if the error names none.
[[gnu::cold]] void RaiseCurrentError(State& state, const char* name);

// Runs `body`, which gives a PyRef or a number, for a function that Python called.
template <typename Body>
[[gnu::always_inline]] inline auto Boundary(State& state, const char* name, Body&& body) {
  constexpr bool kGivesObject = std::is_same_v<decltype(body()), PyRef>;
  try {
    if constexpr (kGivesObject) {
      return body().Release();
    } else {
      return body();
    }
  } catch (const std::exception&) {
    RaiseCurrentError(state, name);
    if constexpr (kGivesObject) {
      return static_cast<PyObject*>(nullptr);
    } else {
      return decltype(body()){-1};
    }
  }
}

// Takes the GIL back after a wait or a long kernel.
inline void Resume(State& state, PyThreadState* saved) {
  ParkIfEnded([&] { PyEval_RestoreThread(saved); });
  state.releases.Drain();
}

// Runs a call of the C ABI that may wait.
template <typename Body>
void WithoutGil(State& state, Body&& body) {
  PyThreadState* saved = PyEval_SaveThread();
  KrError* error = body();
  Resume(state, saved);
  Check(error);
}

}  // namespace keyrail::python
