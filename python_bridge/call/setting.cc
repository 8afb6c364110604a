// Python can raise KeyboardInterrupt between any two steps of a function that is written in Python,
// but not between an `__enter__` in C and its block, or between the block and such an `__exit__`.
// So a subclass only lists its changes, and they are made and undone here. See _core.pyi.
#include "python_bridge/call/setting.h"

#include "python_bridge/callback/callbacks.h"

namespace keyrail::python {
namespace {

KrObject* ToInstance(PyObject* object) {
  const KrValue* value = ValueInHandle(object);
  if (value == nullptr || value->tag != KR_OBJECT) {
    Fail(KR_ERROR_TYPE, "expected a runtime object, not ", Quote(object));
  }
  return value->as.object;
}

// Each step that undoes a block is (switch, earlier value), or (key, instance, whether to push it).
class Steps {
 public:
  Steps(State& state, PyObject* list) : state_(state), list_(list) {}

  void Make(PyObject* what, PyObject* value) const {
    if (!PyUnicode_Check(what)) {
      const PyRef earlier = Switch(what, value);
      return Add(PyTuple_Pack(2, what, earlier.get()));
    }
    const KrKey* key = GetKey(ToName(what));
    if (value != Py_None) {
      Check(api->mode_push(key, ToInstance(value)));
      return Add(PyTuple_Pack(3, what, value, Py_False));
    }
    while (KrObject* top = api->mode_top(key)) {
      Add(PyTuple_Pack(3, what, ToPython(state_, kr_object(top)).get(), Py_True));
      Check(api->mode_pop(key, top));
    }
  }

  // A step that fails stays in the list, with those before it.
  void Undo() const {
    for (Py_ssize_t i = PyList_Size(list_); i-- > 0;) {
      PyObject* step = PyList_GetItem(list_, i);
      PyObject* what = PyTuple_GetItem(step, 0);
      PyObject* value = PyTuple_GetItem(step, 1);
      if (PyUnicode_Check(what)) {
        const auto change = PyTuple_GetItem(step, 2) == Py_True ? api->mode_push : api->mode_pop;
        Check(change(GetKey(ToName(what)), ToInstance(value)));
      } else {
        Switch(what, value);
      }
      Checked(PySequence_DelItem(list_, i));
    }
  }

 private:
  static PyRef Switch(PyObject* function, PyObject* value) {
    return AdoptFromPython([&] { return PyObject_CallFunctionObjArgs(function, value, nullptr); });
  }
  void Add(PyObject* step) const { Checked(PyList_Append(list_, PyRef::Adopt(step).get())); }

  State& state_;
  PyObject* list_;
};

std::pair<PyObject*, PyObject*> Unpack(PyObject* pair) {
  if (!PyTuple_Check(pair) || Py_SIZE(pair) != 2) Fail(KR_ERROR_TYPE, "expected a pair");
  return {PyTuple_GetItem(pair, 0), PyTuple_GetItem(pair, 1)};
}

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

PyRef Enter(State& state, PyObject* self, PyTypeObject* type) {
  const PyRef name = PyRef::Adopt(PyUnicode_InternFromString("_keyrail_changes"));
  const PyRef plan =
      AdoptFromPython([&] { return PyObject_CallMethodObjArgs(self, name.get(), nullptr); });
  const auto [result, changes] = Unpack(plan.get());
  const Py_ssize_t count = Checked(PyTuple_Size(changes));
  const PyRef list = PyRef::Adopt(PyList_New(0));
  const Steps steps(state, list.get());
  try {
    for (Py_ssize_t i = 0; i < count; ++i) {
      const auto [what, value] = Unpack(PyTuple_GetItem(changes, i));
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

PyRef Exit(State& state, PyObject* self, PyTypeObject* type) {
  PyObject* blocks = OpenBlocks(type);
  for (Py_ssize_t i = PyList_Size(blocks); i-- > 0;) {
    const PyRef block = PyRef::Share(PyList_GetItem(blocks, i));
    if (PyTuple_GetItem(block.get(), 0) != self) continue;
    Steps(state, PyTuple_GetItem(block.get(), 1)).Undo();
    Checked(PySequence_DelItem(blocks, i));
    return None();
  }
  Fail(KR_ERROR_RUNTIME, "cannot leave this ", TypeName(self),
       ": it is not the one that this thread entered last");
}

template <auto kFunction>
PyObject* Method(PyObject* self, PyTypeObject* type, PyObject* const* /*args*/, size_t /*count*/,
                 PyObject* /*keywords*/) {
  State& state = StateOfModule(PyType_GetModule(type));
  return Boundary(state, "", [&] { return kFunction(state, self, type); });
}

PyMethodDef SettingMethod(const char* name, PyCMethod function, const char* doc) {
  return {name, reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(function)),
          METH_METHOD | METH_FASTCALL | METH_KEYWORDS, doc};
}

}  // namespace

void AddSettingType(PyObject* module) {
  static PyMethodDef methods[] = {
      SettingMethod("__enter__", Method<Enter>,
                    "__enter__(self)\n--\n\nTurns it on, for this thread."),
      SettingMethod("__exit__", Method<Exit>,
                    "__exit__(self, *exception)\n--\n\nUndoes __enter__."),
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
