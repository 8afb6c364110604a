// Python can raise KeyboardInterrupt between any two steps of a function that is written in Python,
// but not between an `__enter__` in C and its block, or between the block and such an `__exit__`.
// So a subclass only lists its changes, and they are made and undone here. See _core.pyi.
#include "python_bridge/setting.h"

#include "python_bridge/callbacks.h"

namespace keyrail::python {
namespace {

// The steps that undo a block are tuples of a C function and its arguments.
class Steps {
 public:
  Steps(PyObject* module, PyObject* list) : module_(module), list_(list) {}

  void Make(PyObject* what, PyObject* value) const {
    if (!PyUnicode_Check(what)) {
      const PyRef earlier = PyRef::Adopt(PyObject_CallFunctionObjArgs(what, value, nullptr));
      Add(PyRef::Adopt(Py_BuildValue("O(O)", what, earlier.get())));
    } else if (value != Py_None) {
      ChangeStack("mode_push", "mode_pop", what, value);
    } else {
      const KrKey* key = GetKey(ToName(what));
      while (KrObject* top = api->mode_top(key)) {
        const PyRef instance = ToPython(StateOfModule(module_), kr_object(top));
        ChangeStack("mode_pop", "mode_push", what, instance.get());
      }
    }
  }

  // A step that fails stays in the list, with those before it.
  void Undo() const {
    for (Py_ssize_t i = PyList_Size(list_); i-- > 0;) {
      PyObject* step = PyList_GetItem(list_, i);
      PyRef::Adopt(PyObject_CallObject(PyTuple_GetItem(step, 0), PyTuple_GetItem(step, 1)));
      Checked(PySequence_DelItem(list_, i));
    }
  }

 private:
  void Add(const PyRef& step) const { Checked(PyList_Append(list_, step.get())); }

  void ChangeStack(const char* function, const char* inverse, PyObject* key,
                   PyObject* instance) const {
    const PyRef step = PyRef::Adopt(
        Py_BuildValue("N(OO)", PyObject_GetAttrString(module_, inverse), key, instance));
    PyRef::Adopt(PyObject_CallMethod(module_, function, "OO", key, instance));
    Add(step);
  }

  PyObject* module_;
  PyObject* list_;
};

// Borrowed: this thread's list of (setting, steps), outermost first.
PyObject* OpenBlocks(PyTypeObject* type) {
  PyObject* locals = PyThreadState_GetDict();
  if (locals == nullptr) throw std::bad_alloc();
  auto* key = reinterpret_cast<PyObject*>(type);
  if (PyObject* blocks = PyDict_GetItem(locals, key)) return blocks;
  const PyRef blocks = PyRef::Adopt(PyList_New(0));
  Checked(PyDict_SetItem(locals, key, blocks.get()));
  return blocks.get();
}

PyRef Enter(PyObject* self, PyTypeObject* type) {
  const PyRef plan =
      AdoptFromPython([&] { return PyObject_CallMethod(self, "_keyrail_changes", nullptr); });
  PyObject* result = nullptr;
  PyObject* changes = nullptr;
  if (PyArg_ParseTuple(plan.get(), "OO!", &result, &PyTuple_Type, &changes) == 0)
    ThrowPythonError();
  const PyRef list = PyRef::Adopt(PyList_New(0));
  const Steps steps(PyType_GetModule(type), list.get());
  try {
    for (Py_ssize_t i = 0; i < PyTuple_Size(changes); ++i) {
      PyObject* what = nullptr;
      PyObject* value = nullptr;
      if (PyArg_ParseTuple(PyTuple_GetItem(changes, i), "OO", &what, &value) == 0)
        ThrowPythonError();
      steps.Make(what, value);
    }
    Checked(PyList_Append(OpenBlocks(type), PyRef::Adopt(PyTuple_Pack(2, self, list.get())).get()));
  } catch (const std::exception&) {
    PyObject* pending[3] = {};
    PyErr_Fetch(&pending[0], &pending[1], &pending[2]);
    steps.Undo();
    PyErr_Restore(pending[0], pending[1], pending[2]);
    throw;
  }
  return PyRef::Share(result);
}

PyRef Exit(PyObject* self, PyTypeObject* type) {
  PyObject* blocks = OpenBlocks(type);
  for (Py_ssize_t i = PyList_Size(blocks); i-- > 0;) {
    const PyRef block = PyRef::Share(PyList_GetItem(blocks, i));
    if (PyTuple_GetItem(block.get(), 0) != self) continue;
    Steps(PyType_GetModule(type), PyTuple_GetItem(block.get(), 1)).Undo();
    Checked(PySequence_DelItem(blocks, i));
    return None();
  }
  Fail(KR_ERROR_RUNTIME, "cannot leave this ", TypeName(self),
       ": it is not the one that this thread entered last");
}

template <auto kFunction>
PyObject* Method(PyObject* self, PyTypeObject* type, PyObject* const* /*args*/, size_t /*count*/,
                 PyObject* /*keywords*/) {
  return Boundary(StateOfModule(PyType_GetModule(type)), "", [&] { return kFunction(self, type); });
}

PyMethodDef Define(const char* name, PyCMethod function, const char* doc) {
  return {name, reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(function)),
          METH_METHOD | METH_FASTCALL | METH_KEYWORDS, doc};
}

}  // namespace

void AddSettingType(PyObject* module) {
  static PyMethodDef methods[] = {
      Define("__enter__", Method<Enter>, "__enter__(self)\n--\n\nTurns it on, for this thread."),
      Define("__exit__", Method<Exit>, "__exit__(self, *exception)\n--\n\nUndoes __enter__."),
      {},
  };
  PyType_Slot slots[] = {
      {Py_tp_doc, const_cast<char*>("A context manager that Ctrl-C cannot leave half done.")},
      {Py_tp_methods, methods},
      {},
  };
  AddType(module, "keyrail._core.Setting", sizeof(PyObject), slots, Py_TPFLAGS_BASETYPE);
}

}  // namespace keyrail::python
