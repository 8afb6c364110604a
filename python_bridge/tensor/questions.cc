#include "python_bridge/tensor/questions.h"

#include <algorithm>

#include "libs/contracts/fake.h"
#include "libs/contracts/proxy.h"
#include "python_bridge/call/call.h"
#include "python_bridge/callback/callbacks.h"

namespace keyrail::python {
namespace {

// These modules look at strides and sharing only to choose between ways that give the same values,
// or check them again at each call.
bool CallerNeedsNoGuard() {
  const std::string_view module = CallingModule();
  return module.starts_with("keyrail.torch.") || module == "keyrail._tensors.subclasses" ||
         module == "keyrail._tensors.unwrapping" || module == "keyrail._tracing.questions";
}

bool SharesStorage(KrTensor* a, KrTensor* b) {
  if (KrObject* trace = keys::kProxy.top(); trace != nullptr && !CallerNeedsNoGuard()) {
    return contracts::kSharesStorage(trace, a, b);
  }
  const KrStorage& first = *a->storage;
  const KrStorage& second = *b->storage;
  if (&first == &second) return true;
  // An address holds only for the example, so a symbolic size counts with the example's value too.
  const auto end_of = [](const KrStorage& storage) {
    return storage.address + Size(storage.nbytes).Hint().value_or(0);
  };
  // Separate imports of the same memory. A fake twin has its original's address but not its data.
  return first.device == second.device && HasData(a) == HasData(b) && first.address != 0 &&
         second.address != 0 &&
         std::max(first.address, second.address) < std::min(end_of(first), end_of(second));
}

KrTensor* ToTensor(const State& state, PyObject* object) {
  if (!IsTensor(state, object)) Fail(KR_ERROR_TYPE, "expected a tensor, not ", Quote(object));
  return TensorIn(object);
}

PyObject* SharesStorageFunction(PyObject* module, PyObject* const* args, Py_ssize_t count,
                                PyObject* keywords) {
  State& state = StateOfModule(module);
  return Boundary(state, "shares_storage", [&] {
    if (count != 2 || CallArguments{args, count, keywords}.num_keywords() != 0) {
      Fail(KR_ERROR_TYPE, "takes 2 positional arguments");
    }
    return NewBool(SharesStorage(ToTensor(state, args[0]), ToTensor(state, args[1])));
  });
}

PyObject* CountTraces(PyObject* /*module*/, PyObject* begins) {
  num_traces += begins == Py_True ? 1 : -1;
  return Py_NewRef(Py_None);
}

// `parts` are the service and the listener.
PyObject* AskAndTell(PyObject* parts, PyObject* tensor) {
  PyObject* service = PyTuple_GetItem(parts, 0);
  const HandleObject& handle = *reinterpret_cast<HandleObject*>(service);
  State& state = *handle.state;
  return Boundary(state, handle.value.as.op->name, [&] {
    const KrValue argument = kr_tensor(ToTensor(state, tensor));
    PyRef answer = Dispatch(state, handle.value.as.op, &argument, 1);
    if (num_traces != 0) {
      AdoptFromPython([&] {
        return PyObject_CallFunctionObjArgs(PyTuple_GetItem(parts, 1), tensor, answer.get(),
                                            nullptr);
      });
    }
    return answer;
  });
}

PyObject* Overheard(PyObject* module, PyObject* parts) {
  static PyMethodDef definition = {"ask", AskAndTell, METH_O, nullptr};
  return Boundary(StateOfModule(module), "overheard", [&] {
    const KrValue* service = Py_SIZE(parts) == 2 ? ValueInHandle(ItemAt(parts, 0)) : nullptr;
    if (service == nullptr || service->tag != KR_OP) {
      Fail(KR_ERROR_TYPE, "takes a service and a function");
    }
    return PyRef::Adopt(PyCFunction_NewEx(&definition, parts, nullptr));
  });
}

// What NumPy's views and memoryviews lead back to.
PyRef OwnerOfMemory(PyObject* exporter) {
  constexpr int kLongestChain = 16;
  PyRef owner = PyRef::Share(exporter);
  for (int i = 0; i < kLongestChain; ++i) {
    PyRef base = FindAttribute(owner.get(), PyMemoryView_Check(owner.get()) ? "obj" : "base");
    if (!base || base.get() == Py_None) break;
    owner = std::move(base);
  }
  return owner;
}

}  // namespace

std::string_view CallingModule() {
  PyObject* globals = PyEval_GetGlobals();
  PyObject* name = globals != nullptr ? PyDict_GetItemString(globals, "__name__") : nullptr;
  return name != nullptr && PyUnicode_Check(name) ? TextOf(name) : "";
}

void TellTrace(KrTensor* tensor, Topic topic) {
  KrObject* trace = keys::kProxy.top();
  if (trace == nullptr) {
    // A fake mode inside a trace tells it, afterwards, of each tensor that has got a twin.
    KrObject* fake_mode = keys::kFakeTwins.top();
    if (fake_mode != nullptr && HasData(tensor) &&
        (tensor->keys & keys::kPythonSubclasses.mask()) == 0) {
      contracts::kTwin(fake_mode, tensor);
    }
    return;
  }
  const contracts::TensorNote& note = topic == Topic::kLayout || CallerNeedsNoGuard()
                                          ? contracts::kNoteLayout
                                      : topic == Topic::kStrides ? contracts::kNoteStrides
                                                                 : contracts::kNoteReadOnly;
  note(trace, tensor);
}

void TellTraceOfDefaultDevice() {
  if (KrObject* trace = keys::kProxy.top()) contracts::kNoteDefaultDevice(trace);
}

void TellIfMapped(const KrTensor* tensor, PyObject* exporter) {
  if ((tensor->storage->flags & KR_STORAGE_IMPORTED) == 0) return;
  const PyRef owner = OwnerOfMemory(exporter);
  if (!contracts::kNoteMapped.IsProvided() ||
      (!PyBytes_Check(owner.get()) && TypeName(owner.get()) != "mmap"))
    return;
  Py_buffer whole;
  Checked(PyObject_GetBuffer(owner.get(), &whole, PyBUF_SIMPLE));
  const bool read_only = whole.readonly != 0;
  PyBuffer_Release(&whole);
  if (read_only) contracts::kNoteMapped(tensor);
}

void AddQuestions(PyObject* module) {
  static PyMethodDef functions[] = {
      FastMethod("shares_storage", SharesStorageFunction,
                 "shares_storage($module, a, b, /)\n--\n\n"
                 "Whether two tensors are views of one storage, or of imported memory that "
                 "overlaps."),
      {"count_traces", CountTraces, METH_O, nullptr},
      {"overheard", Overheard, METH_VARARGS, nullptr},
      {},
  };
  Checked(PyModule_AddFunctions(module, functions));
}

}  // namespace keyrail::python
