#include <cstring>
#include <iterator>

#include "keyrail/sdk/format.h"
#include "python_bridge/callback/callbacks.h"

namespace keyrail::python {
namespace {

// The package's own services and helpers, each with the name that its users know, if any.
constexpr std::pair<std::string_view, const char*> kPublicNames[] = {
    {"autocast::new_mode", "autocast"},
    {"autograd::backward", "backward"},
    {"autograd::grad", "grad"},
    {"autograd::hook_after", "register_hook"},
    {"autograd::hook_before", "register_prehook"},
    {"autograd::hook_tensor", "register_hook"},
    {"autograd::retain_grad", "retain_grad"},
    {"autograd::set_grad", "grad"},
    {"autograd::set_requires_grad", "requires_grad"},
    {"cpu::set_num_threads", "set_num_threads"},
    {"estimate::add_argument", "estimate"},
    {"estimate::totals", "estimate"},
    {"fake::symbol", "symbolic"},
    {"fake::symbolic", "symbolic"},
    {"functional::finish", "functionalize"},
    {"mode_push", ""},
    {"proxy::add_input", "make_graph"},
    {"proxy::begin", ""},
    {"proxy::check_results", ""},
    {"proxy::evaluate", ""},
    {"proxy::finish", "make_graph"},
    {"proxy::new_decomposer", "make_graph"},
    {"proxy::optimize", "optimize"},
    {"proxy::parts", "parts"},
    {"proxy::run", ""},
    {"proxy::set_outputs", "make_graph"},
    {"proxy::to", "to"},
    {"resolve_device", ""},
    {"traits", ""},
};

// What goes before the message, or "" for nothing. It allocates nothing, as memory may be short.
const char* Culprit(const KrError& error, const char* name) {
  if (error.op != nullptr) return error.op;
  for (const auto& [service, known_as] : kPublicNames) {
    if (service != name) continue;
    const std::string_view message = error.message;
    return message.substr(0, message.find(": ")) == known_as ? "" : known_as;
  }
  return name;
}

}  // namespace

void AddErrorClasses(State& state, PyObject* module) {
  const auto define = [&](const char* name, PyObject* bases, const char* doc) {
    PyRef type = PyRef::Adopt(PyErr_NewExceptionWithDoc(name, doc, bases, nullptr));
    Checked(PyModule_AddObjectRef(module, std::strrchr(name, '.') + 1, type.get()));
    return type.Release();
  };
  const PyRef axis_bases = PyRef::Adopt(PyTuple_Pack(2, PyExc_ValueError, PyExc_IndexError));

  auto& errors = state.errors;
  std::fill(std::begin(errors), std::end(errors), PyExc_RuntimeError);
  errors[KR_ERROR_VALUE] = PyExc_ValueError;
  errors[KR_ERROR_TYPE] = PyExc_TypeError;
  errors[KR_ERROR_INDEX] = PyExc_IndexError;
  errors[KR_ERROR_OVERFLOW] = PyExc_OverflowError;
  errors[KR_ERROR_ZERO_DIVISION] = PyExc_ZeroDivisionError;
  errors[KR_ERROR_MEMORY] = PyExc_MemoryError;
  errors[KR_ERROR_BUFFER] = PyExc_BufferError;
  errors[KR_ERROR_NOT_IMPLEMENTED] = PyExc_NotImplementedError;
  errors[KR_ERROR_RECURSION] = PyExc_RecursionError;
  errors[KR_ERROR_IO] = PyExc_OSError;
  errors[KR_ERROR_AXIS] = define("keyrail.AxisError", axis_bases.get(), "An axis is out of range.");
  errors[KR_ERROR_LINALG] = define("keyrail.linalg.LinAlgError", PyExc_ValueError,
                                   "A matrix does not suit the operation.");
  errors[KR_ERROR_PLUGIN] =
      define("keyrail.PluginError", PyExc_RuntimeError, "A plugin was refused, or misbehaved.");
  errors[KR_ERROR_DEVICE] =
      define("keyrail.DeviceError", PyExc_RuntimeError, "A device is missing, or cannot do this.");
  errors[KR_ERROR_GUARD] = define("keyrail.GuardError", PyExc_RuntimeError,
                                  "A graph's inputs are not what it was traced for.");
  errors[KR_ERROR_DATA_DEPENDENT] = define("keyrail.DataDependentError", PyExc_RuntimeError,
                                           "The program needs values that a mode does not have.");
}

std::string Quote(PyObject* object) {
  if (IsTensor(object)) return "the tensor " + FormatValue(kr_tensor(TensorIn(object)));
  // The repr of nested lists can take for ever, and that of a tensor reads its data.
  bool simple = !IsListOrTuple(object) || Py_SIZE(object) <= 8;
  for (Py_ssize_t i = 0; simple && IsListOrTuple(object) && i < Py_SIZE(object); ++i) {
    simple = !IsListOrTuple(ItemAt(object, i)) && !IsTensor(ItemAt(object, i));
  }
  const PyRef repr = simple ? PyRef::AdoptUnless(PyObject_ASCII(object), PyExc_Exception) : PyRef();
  const std::string_view text = repr ? TextOf(repr.get()) : "";
  const bool telling = !text.empty() && text.find('\n') == text.npos &&
                       (!text.starts_with('<') || PyType_Check(object));
  return telling && text.size() <= 60 ? std::string(text) : "an object of type " + TypeName(object);
}

void RaiseCurrentError(State& state, const char* name) {
  try {
    throw;
  } catch (const PythonError&) {
    return;
  } catch (const std::exception&) {
    KrError* error = CurrentError();
    if (RaisePayload(state, *error)) {
      state.releases.DrainAfter([&] { api->error_free(error); });
      return;
    }
    const bool known = error->code > 0 && error->code < std::ssize(state.errors);
    const char* culprit = Culprit(*error, name);
    PyObject* other =
        error->code == KR_ERROR_INTERRUPTED ? PyExc_KeyboardInterrupt : PyExc_RuntimeError;
    PyErr_Format(known ? state.errors[error->code] : other, "%s%s%s", culprit,
                 *culprit != '\0' ? ": " : "", error->message);
    api->error_free(error);
  }
}

}  // namespace keyrail::python
