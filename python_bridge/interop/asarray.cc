#include "python_bridge/interop/asarray.h"

#include "keyrail/sdk/element.h"
#include "python_bridge/call/call.h"
#include "python_bridge/tensor/questions.h"
#include "python_bridge/values/symbols.h"

namespace keyrail::python {
namespace {

bool IsNumPyScalar(State& state, PyObject* object) {
  if (state.numpy_scalar_type == nullptr) {
    PyObject* numpy = PyDict_GetItemString(PyImport_GetModuleDict(), "numpy");
    PyRef type = numpy != nullptr ? FindAttribute(numpy, "generic") : PyRef();
    if (!type || !PyType_Check(type.get())) return false;
    state.numpy_scalar_type = type.Release();
  }
  return PyObject_TypeCheck(object, reinterpret_cast<PyTypeObject*>(state.numpy_scalar_type));
}

bool TypeHas(PyObject* object, const char* name) {
  return PyObject_HasAttrString(reinterpret_cast<PyObject*>(Py_TYPE(object)), name) != 0;
}

PyRef CallMethod(PyObject* object, const char* name, const char* argument = nullptr) {
  return PyRef::Adopt(ParkIfEnded(
      [&] { return PyObject_CallMethod(object, name, argument ? "s" : nullptr, argument); }));
}

// The buffer protocol comes first: unlike a legacy capsule, it says whether writes are allowed.
Imported ImportArray(State& state, PyObject* object, const ArrayRequest& request,
                     bool may_ask_for_array = true) {
  if (IsTensor(state, object)) return {PyRef::Share(object)};
  if (PyObject_CheckBuffer(object)) {
    if (auto imported = ImportBuffer(state, object, request.copy)) {
      NoteIfMapped(TensorIn(imported->tensor), object);
      return std::move(*imported);
    }
    if (const PyRef dtype = FindAttribute(object, "dtype")) {
      // No buffer format describes the types of ml_dtypes, so ask for their bits.
      const KrDType own = ToDType(dtype.get());
      if ((own == KR_DTYPE_BFLOAT16 || IsFloat8(own)) && TypeHas(object, "view")) {
        const PyRef bits = CallMethod(object, "view", IsFloat8(own) ? "uint8" : "uint16");
        auto imported = ImportBuffer(state, bits.get(), request.copy, own);
        if (imported) return std::move(*imported);
      }
    }
  }
  if (TypeHas(object, "__dlpack__")) {
    return ImportDLPack(state, object, request.device,
                        request.copy == Copy::kNever ? Copy::kNever : Copy::kIfNeeded);
  }
  if (may_ask_for_array && TypeHas(object, "__array__")) {
    return ImportArray(state, CallMethod(object, "__array__").get(), request, false);
  }
  Fail(KR_ERROR_BUFFER, "cannot get at the data of ", Quote(object));
}

PyRef Convert(State& state, PyObject* object, const ArrayRequest& request, int depth);

// Dispatched, so that tensors inside a list stay inside a trace.
PyRef StackItems(State& state, PyObject* sequence, ArrayRequest request, int depth) {
  if (depth == KR_MAX_RANK) Fail(KR_ERROR_VALUE, "sequences are nested more than 64 deep");
  const PyRef items = PyRef::Adopt(PySequence_Tuple(sequence));
  const Py_ssize_t count = Py_SIZE(items.get());
  for (Py_ssize_t i = 0; i < count && request.device == nullptr; ++i) {
    PyObject* item = PyTuple_GetItem(items.get(), i);
    if (IsTensor(state, item)) request.device = TensorIn(item)->device;
  }
  request.copy = Copy::kIfNeeded;
  const PyRef tensors = NewTuple(count, [&](Py_ssize_t i) {
    return Convert(state, PyTuple_GetItem(items.get(), i), request, depth + 1);
  });
  PyObject* const objects[] = {tensors.get()};
  return CallInOrder(state, "stack"_op.get(), objects);
}

PyRef Convert(State& state, PyObject* object, const ArrayRequest& request, int depth) {
  const Source source = Classify(state, object);
  if (source == Source::kTensor) return Deliver(state, {PyRef::Share(object)}, request);
  if (source == Source::kOther) Fail(KR_ERROR_TYPE, "cannot make a tensor from ", Quote(object));
  if (source != Source::kArray && request.copy == Copy::kNever) {
    Fail(KR_ERROR_VALUE, "a ", TypeName(object), " has no memory to share, but copy is False");
  }

  if (const KrValue* symbol = SymbolIn(state, object)) {
    const KrDevice* device = request.stay && !request.device ? api->device_host() : request.device;
    return Call(state, "full"_op, ListValue({}), *symbol,
                request.dtype != KR_DTYPE_NONE ? kr_dtype(request.dtype) : kr_none(),
                device != nullptr ? kr_device(device) : kr_none());
  }

  std::optional<Imported> imported;
  if (source == Source::kArray) {
    imported = ImportArray(state, object, request);
    // Autograd checks what it saves of pinned memory for writes. A pin changes nothing else here.
    KrStorage* storage = TensorIn(imported->tensor)->storage;
    if (!request.shares && (storage->flags & KR_STORAGE_IMPORTED) != 0)
      api->storage_pin(storage, 1);
  } else if (source == Source::kNumPyScalar) {
    imported = {ImportScalar(state, object), true};
  } else {
    imported = ImportNumbers(state, object, request.dtype);
  }
  if (!imported) return StackItems(state, object, request, depth);

  ArrayRequest placed = request;
  if (request.device == nullptr && !request.stay && request.copy != Copy::kNever &&
      IsHost(TensorIn(imported->tensor)->device)) {
    placed.device = AskDefaultDevice();
  }
  return Deliver(state, std::move(*imported), placed);
}

}  // namespace

Source Classify(State& state, PyObject* object) {
  if (IsTensor(state, object)) return Source::kTensor;
  if (PyFloat_CheckExact(object) || PyLong_Check(object)) return Source::kNumber;
  if (IsListOrTuple(object)) return Source::kSequence;
  if (object == Py_None || PyUnicode_Check(object)) return Source::kOther;
  if (SymbolIn(state, object) != nullptr) return Source::kNumber;
  if (PyObject_CheckBuffer(object)) {
    return IsNumPyScalar(state, object) ? Source::kNumPyScalar : Source::kArray;
  }
  if (PyFloat_Check(object) || PyComplex_Check(object)) return Source::kNumber;
  if (IsNumPyScalar(state, object)) return Source::kNumPyScalar;
  if (TypeHas(object, "__dlpack__") || TypeHas(object, "__array__")) return Source::kArray;
  const bool is_sequence = PySequence_Check(object) && TypeHas(object, "__len__");
  return is_sequence ? Source::kSequence : Source::kOther;
}

Copy ToCopy(PyObject* none_or_bool) {
  if (none_or_bool == Py_None) return Copy::kIfNeeded;
  if (!PyBool_Check(none_or_bool)) {
    Fail(KR_ERROR_TYPE, "'copy' must be True, False or None, not ", Quote(none_or_bool));
  }
  return none_or_bool == Py_True ? Copy::kAlways : Copy::kNever;
}

PyRef AsArray(State& state, PyObject* object, const ArrayRequest& request) {
  return Convert(state, object, request, 0);
}

PyRef Deliver(State& state, Imported imported, const ArrayRequest& request) {
  PyRef tensor = std::move(imported.tensor);
  const KrDType own_dtype = DTypeOf(TensorIn(tensor));
  const KrDevice* own_device = TensorIn(tensor)->device;
  const KrDType dtype = request.dtype != KR_DTYPE_NONE ? request.dtype : own_dtype;
  const KrDevice* device = request.device != nullptr ? request.device : own_device;

  // A mode must learn that the tensor is new, or a trace would reuse it at every replay.
  if (imported.is_copy && IsHost(own_device) && (device != own_device || api->keys_active() != 0)) {
    if (dtype == own_dtype) return Call(state, "literal"_op, TensorIn(tensor), device);
    tensor = Call(state, "literal"_op, TensorIn(tensor), own_device);
  }
  const bool must_copy = request.copy == Copy::kAlways && !imported.is_copy;
  if (dtype == own_dtype && device == own_device && !must_copy) return tensor;
  if (request.copy == Copy::kNever) {
    Fail(KR_ERROR_VALUE, "going from ", DTypeName(own_dtype), " on ", own_device->label, " to ",
         DTypeName(dtype), " on ", device->label, " needs a copy, but copy is False");
  }
  return Call(state, "astype"_op, TensorIn(tensor), kr_dtype(dtype), true, device);
}

PyRef ImportScalar(State& state, PyObject* scalar) {
  // The scalars of types that have no buffer format show their raw bytes, as a 1-D buffer.
  std::optional<Imported> imported = ImportBuffer(state, scalar, Copy::kAlways);
  if (imported && RankOf(TensorIn(imported->tensor)) == 0) return std::move(imported->tensor);
  return ImportArray(state, CallMethod(scalar, "__array__").get(), {.copy = Copy::kAlways}).tensor;
}

PyRef AsNumber(State& state, PyObject* object) {
  switch (Classify(state, object)) {
    case Source::kNumber:
      return PyRef::Share(object);
    case Source::kNumPyScalar: {
      const PyRef tensor = ImportScalar(state, object);
      const KrTensor* scalar = TensorIn(tensor);
      return ToPython(state, *LoadElement(DTypeOf(scalar), kr_tensor_data(scalar)));
    }
    case Source::kTensor:
    case Source::kArray: {
      const PyRef tensor = AsArray(state, object, {.stay = true});
      return RankOf(TensorIn(tensor)) == 0 ? Call(state, "item"_op, TensorIn(tensor)) : PyRef();
    }
    default:
      return {};
  }
}

double ToDouble(PyObject* number) {
  const double value = PyFloat_AsDouble(number);
  if (value == -1.0 && PyErr_Occurred() != nullptr) {
    if (!PyErr_ExceptionMatches(PyExc_OverflowError)) ThrowPythonError();
    PyErr_Clear();
    Fail(KR_ERROR_OVERFLOW, "an integer is too large even for a float");
  }
  return value;
}

PyRef NewHostTensor(State& state, KrDType dtype, Sizes shape) {
  const KrDevice* host = api->device_host();
  if (host == nullptr) Fail(KR_ERROR_DEVICE, "no plugin provides the CPU");
  return Wrap(state, NewTensor(host, MakeLayout(dtype, shape)));
}

}  // namespace keyrail::python
