// DType, Device and Object, and the conversion of any value to Python.
#include <cstring>

#include "python_bridge/callback/collector.h"

namespace keyrail::python {
namespace {

PyRef NewHandle(State& state, PyTypeObject* type, const KrValue& value) {
  PyRef self = PyRef::Adopt(PyType_GenericAlloc(type, 0));
  HandleOf(self.get()).state = &state;
  HandleOf(self.get()).value = Value::Copy(value).Release();
  return self;
}

PyRef InternedHandle(State& state, PyTypeObject* type, const KrValue& value) {
  const PyRef address = NewInt(value.as.i);
  if (PyObject* known = PyDict_GetItem(state.interned, address.get())) return PyRef::Share(known);
  PyRef self = NewHandle(state, type, value);
  Checked(PyDict_SetItem(state.interned, address.get(), self.get()));
  return self;
}

// `equal(other)` says whether the other object names the same thing.
template <typename Equal>
PyObject* Compare(PyObject* self, int comparison, Equal&& equal) {
  return Boundary(*HandleOf(self).state, "==", [&] {
    if ((comparison != Py_EQ && comparison != Py_NE) || !equal()) {
      return PyRef::Share(Py_NotImplemented);
    }
    return NewBool(comparison == Py_EQ);
  });
}

Py_hash_t HashAsText(PyObject* self) {
  return Boundary(*HandleOf(self).state, "hash",
                  [&] { return PyObject_Hash(PyRef::Adopt(PyObject_Str(self)).get()); });
}

// ---- DType

KrDType DTypeIn(const HandleObject& self) { return static_cast<KrDType>(self.value.as.i); }
PyRef NameOfDType(HandleObject& self) { return NewString(DTypeName(DTypeIn(self))); }
PyRef SizeOfDType(HandleObject& self) { return NewInt(ItemSize(DTypeIn(self))); }
PyRef KindOfDType(HandleObject& self) {
  return NewString({&"buifc"[static_cast<int>(KindOf(DTypeIn(self)))], 1});
}

PyObject* DTypeStr(PyObject* self) {
  return PyUnicode_FromString(DTypeName(DTypeIn(HandleOf(self))));
}
PyObject* DTypeRepr(PyObject* self) { return PyUnicode_FromFormat("keyrail.%S", self); }
PyObject* DTypeCompare(PyObject* self, PyObject* other, int comparison) {
  return Compare(self, comparison, [&] { return FindDType(other) == DTypeIn(HandleOf(self)); });
}
// A dtype is a global of the package, so copying or pickling one gives that global.
PyObject* DTypeReduce(PyObject* self, PyObject* /*unused*/) { return DTypeStr(self); }

KrDType DTypeNamed(PyObject* name) {
  if (name == nullptr || !PyUnicode_Check(name)) return KR_DTYPE_NONE;
  for (KrDType dtype = 1; dtype < kNumDTypes; ++dtype) {
    if (PyUnicode_CompareWithASCIIString(name, DTypeName(dtype)) == 0) return dtype;
  }
  return PyUnicode_CompareWithASCIIString(name, "bool_") == 0 ? KR_DTYPE_BOOL : KR_DTYPE_NONE;
}

// NumPy's other spellings: "float", or a kind and a size such as "f4".
KrDType DTypeSpelled(PyObject* text) {
  if (const KrDType dtype = DTypeNamed(text); dtype != KR_DTYPE_NONE) return dtype;
  constexpr std::pair<const char*, KrDType> kSpellings[] = {
      {"int", KR_DTYPE_INT64},          {"float", KR_DTYPE_FLOAT64},  {"double", KR_DTYPE_FLOAT64},
      {"complex", KR_DTYPE_COMPLEX128}, {"i1", KR_DTYPE_INT8},        {"i2", KR_DTYPE_INT16},
      {"i4", KR_DTYPE_INT32},           {"i8", KR_DTYPE_INT64},       {"u1", KR_DTYPE_UINT8},
      {"u2", KR_DTYPE_UINT16},          {"u4", KR_DTYPE_UINT32},      {"u8", KR_DTYPE_UINT64},
      {"f2", KR_DTYPE_FLOAT16},         {"f4", KR_DTYPE_FLOAT32},     {"f8", KR_DTYPE_FLOAT64},
      {"c8", KR_DTYPE_COMPLEX64},       {"c16", KR_DTYPE_COMPLEX128},
  };
  for (const auto& [spelling, dtype] : kSpellings) {
    if (PyUnicode_CompareWithASCIIString(text, spelling) == 0) return dtype;
  }
  return KR_DTYPE_NONE;
}

// NumPy 2.4 and later ask for this, as in `np.zeros(3, x.dtype)`.
PyRef AsNumPyDType(HandleObject& self) {
  const PyRef numpy = PyRef::Adopt(PyImport_ImportModule("numpy"));
  return PyRef::Adopt(PyObject_CallMethod(numpy.get(), "dtype", "s", DTypeName(DTypeIn(self))));
}

void AddDTypes(State& state, PyObject* module) {
  static PyGetSetDef properties[] = {
      Property<HandleObject, NameOfDType>("name", "Such as 'float32'."),
      Property<HandleObject, SizeOfDType>("itemsize", "The bytes in one element."),
      Property<HandleObject, KindOfDType>("kind", "'b', 'u', 'i', 'f' or 'c', as in NumPy."),
      Property<HandleObject, AsNumPyDType>("__numpy_dtype__", "NumPy's dtype of the same name."),
      {},
  };
  static PyMethodDef methods[] = {{"__reduce__", DTypeReduce, METH_NOARGS, nullptr}, {}};
  PyType_Slot slots[] = {
      {Py_tp_doc, const_cast<char*>("The type of a tensor's elements.")},
      Slot(Py_tp_dealloc, DeallocHandle),
      Slot(Py_tp_str, DTypeStr),
      Slot(Py_tp_repr, DTypeRepr),
      Slot(Py_tp_hash, HashAsText),
      Slot(Py_tp_richcompare, DTypeCompare),
      {Py_tp_getset, properties},
      {Py_tp_methods, methods},
      {},
  };
  PyTypeObject* type = AddType(module, "keyrail.DType", sizeof(HandleObject), slots);
  for (KrDType dtype = 1; dtype < kNumDTypes; ++dtype) {
    state.dtypes[dtype] = NewHandle(state, type, kr_dtype(dtype)).Release();
    Checked(PyModule_AddObjectRef(module, DTypeName(dtype), state.dtypes[dtype]));
  }
}

// ---- Device

PyRef TypeOfDevice(HandleObject& self) { return NewString(self.value.as.device->type); }
PyRef IndexOfDevice(HandleObject& self) { return NewInt(self.value.as.device->index); }

PyObject* DeviceNew(PyTypeObject* type, PyObject* args, PyObject* keywords) {
  State& state = StateOfModule(PyType_GetModule(type));
  return Boundary(state, "Device", [&] {
    if (PyTuple_Size(args) != 1 || (keywords != nullptr && PyDict_Size(keywords) != 0)) {
      Fail(KR_ERROR_TYPE, "takes one positional argument, such as 'cpu' or 'cuda:1'");
    }
    return ToPython(state, kr_device(ToDevice(PyTuple_GetItem(args, 0))));
  });
}
PyObject* DeviceStr(PyObject* self) {
  return PyUnicode_FromString(HandleOf(self).value.as.device->label);
}
PyObject* DeviceRepr(PyObject* self) { return PyUnicode_FromFormat("Device('%S')", self); }
PyObject* DeviceCompare(PyObject* self, PyObject* other, int comparison) {
  return Compare(self, comparison, [&] {
    if (!PyUnicode_Check(other)) return other == self;
    const KrDevice* device = HandleOf(self).value.as.device;
    const std::string_view label = TextOf(other);
    return label == Concat(device->type, ":", device->index) ||
           (label == device->type && device->index == 0);
  });
}
PyObject* DeviceReduce(PyObject* self, PyObject* /*unused*/) {
  return Py_BuildValue("O(N)", Py_TYPE(self), DeviceStr(self));
}

PyTypeObject* AddDeviceType(PyObject* module) {
  static PyGetSetDef properties[] = {
      Property<HandleObject, TypeOfDevice>("type", "The kind of device, such as 'cuda'."),
      Property<HandleObject, IndexOfDevice>("index", "Which one of its kind it is."),
      {},
  };
  static PyMethodDef methods[] = {{"__reduce__", DeviceReduce, METH_NOARGS, nullptr}, {}};
  PyType_Slot slots[] = {
      {Py_tp_doc, const_cast<char*>("Device(label, /)\n--\n\nA device, such as 'cpu' or 'cuda:1'. "
                                    "It can be named even if it is not present.")},
      Slot(Py_tp_new, DeviceNew),
      Slot(Py_tp_dealloc, DeallocHandle),
      Slot(Py_tp_str, DeviceStr),
      Slot(Py_tp_repr, DeviceRepr),
      Slot(Py_tp_hash, HashAsText),
      Slot(Py_tp_richcompare, DeviceCompare),
      {Py_tp_getset, properties},
      {Py_tp_methods, methods},
      {},
  };
  return AddType(module, "keyrail.Device", sizeof(HandleObject), slots, 0);
}

// ---- Object

PyRef TypeOfObject(HandleObject& self) { return NewString(self.value.as.object->type->name); }

PyObject* ObjectRepr(PyObject* self) {
  const KrObject* object = HandleOf(self).value.as.object;
  return PyUnicode_FromFormat("<%s at %p>", object->type->name, object);
}
Py_hash_t ObjectHash(PyObject* self) {
  return static_cast<Py_hash_t>(HandleOf(self).value.as.u >> 4);
}
PyObject* ObjectCompare(PyObject* self, PyObject* other, int comparison) {
  return Compare(self, comparison, [&] {
    return Py_TYPE(other) == Py_TYPE(self) &&
           Identical(HandleOf(self).value, HandleOf(other).value);
  });
}

int ObjectTraverse(PyObject* self, visitproc visit, void* arg) {
  PyObject* mirror = MirrorOf(*HandleOf(self).state, self);
  Py_VISIT(mirror);
  return 0;
}

PyTypeObject* AddObjectType(PyObject* module) {
  static PyGetSetDef properties[] = {
      Property<HandleObject, TypeOfObject>("type_name", "What its plugin calls it."),
      {},
  };
  PyType_Slot slots[] = {
      {Py_tp_doc, const_cast<char*>("An object that only a plugin's services can look into.")},
      Slot(Py_tp_dealloc, DeallocHandle),
      Slot(Py_tp_traverse, ObjectTraverse),
      Slot(Py_tp_repr, ObjectRepr),
      Slot(Py_tp_hash, ObjectHash),
      Slot(Py_tp_richcompare, ObjectCompare),
      {Py_tp_getset, properties},
      {},
  };
  return AddType(module, "keyrail._core.Object", sizeof(HandleObject), slots,
                 Py_TPFLAGS_DISALLOW_INSTANTIATION | Py_TPFLAGS_HAVE_GC);
}

}  // namespace

PyTypeObject* AddType(PyObject* module, const char* name, int size, PyType_Slot* slots,
                      unsigned flags) {
  PyType_Spec spec = {name, size, 0, static_cast<unsigned>(Py_TPFLAGS_DEFAULT | flags), slots};
  PyRef type = PyRef::Adopt(PyType_FromModuleAndSpec(module, &spec, nullptr));
  Checked(PyModule_AddObjectRef(module, std::strrchr(name, '.') + 1, type.get()));
  return reinterpret_cast<PyTypeObject*>(type.Release());
}

void AddHandleTypes(State& state, PyObject* module) {
  state.interned = PyRef::Adopt(PyDict_New()).Release();
  AddDTypes(state, module);
  state.device_type = AddDeviceType(module);
  state.object_type = AddObjectType(module);
}

void DeallocHandle(PyObject* self) {
  HandleObject& handle = HandleOf(self);
  PyTypeObject* type = Py_TYPE(self);
  const bool collected = PyType_IS_GC(type);
  if (collected) {
    PyObject_GC_UnTrack(self);
    ForgetMirror(*handle.state, self);
  }
  handle.state->releases.DrainAfter([&] { ReleaseValue(handle.value); });
  (collected ? PyObject_GC_Del : PyObject_Free)(self);
  Py_DECREF(type);
}

const KrValue* ValueInHandle(PyObject* object) {
  const bool is_handle =
      PyType_GetSlot(Py_TYPE(object), Py_tp_dealloc) == reinterpret_cast<void*>(DeallocHandle);
  return is_handle ? &HandleOf(object).value : nullptr;
}

PyRef ToPython(State& state, const KrValue& value) {
  const auto item = [&](Py_ssize_t i) { return ToPython(state, value.as.items[i]); };
  switch (value.tag) {
    case KR_NONE:
      return None();
    case KR_BOOL:
      return NewBool(value.as.i != 0);
    case KR_INT:
      return NewInt(value.as.i);
    case KR_UINT:
      return PyRef::Adopt(PyLong_FromUnsignedLongLong(value.as.u));
    case KR_FLOAT:
      return PyRef::Adopt(PyFloat_FromDouble(value.as.f));
    case KR_COMPLEX:
      return PyRef::Adopt(PyComplex_FromDoubles(value.as.parts[0], value.as.parts[1]));
    case KR_STRING:
      return NewString(StringOf(value));
    case KR_ELLIPSIS:
      return PyRef::Share(Py_Ellipsis);
    case KR_DTYPE:
      if (!IsDType(value.as.i)) Fail(KR_ERROR_TYPE, "there is no dtype number ", value.as.i);
      return PyRef::Share(state.dtypes[value.as.i]);
    case KR_DEVICE:
      return InternedHandle(state, state.device_type, value);
    case KR_OP:
      return InternedHandle(state, state.operator_type, value);
    case KR_TENSOR:
      return Wrap(state, Tensor::Share(value.as.tensor));
    case KR_STORAGE:
    case KR_OBJECT:
      return NewHandle(state, state.object_type, value);
    case KR_LIST:
      return NewList(value.count, item);
    case KR_SLICE:
      return PyRef::Adopt(PySlice_New(item(0).get(), item(1).get(), item(2).get()));
    default: {
      if (!IsSymbolic(value)) Fail(KR_ERROR_TYPE, "a value has the unknown tag ", value.tag);
      return NewHandle(state, state.symbol_types[value.tag - KR_SYM_INT], value);
    }
  }
}

KrDType FindDType(PyObject* object) {
  if (const KrValue* value = ValueInHandle(object)) {
    return value->tag == KR_DTYPE ? static_cast<KrDType>(value->as.i) : KR_DTYPE_NONE;
  }
  if (PyUnicode_Check(object)) return DTypeSpelled(object);
  if (PyType_Check(object)) {
    auto* type = reinterpret_cast<PyTypeObject*>(object);
    if (type == &PyLong_Type) return KR_DTYPE_INT64;
    if (type == &PyFloat_Type) return KR_DTYPE_FLOAT64;
    if (type == &PyComplex_Type) return KR_DTYPE_COMPLEX128;
    return DTypeNamed(PyRef::Adopt(PyType_GetName(type)).get());
  }
  return DTypeNamed(FindAttribute(object, "name").get());
}

KrDType ToDType(PyObject* object) {
  const KrDType dtype = FindDType(object);
  if (dtype == KR_DTYPE_NONE) {
    Fail(KR_ERROR_TYPE, Quote(object), " is not a dtype that Keyrail has",
         PyLong_Check(object) ? "; a shape is one argument, as in zeros((2, 3))" : "");
  }
  return dtype;
}

const KrDevice* ToDevice(PyObject* object) {
  const KrValue* value = ValueInHandle(object);
  if (value != nullptr && value->tag == KR_DEVICE) return value->as.device;
  if (!PyUnicode_Check(object)) {
    Fail(KR_ERROR_TYPE, "a device is a Device or a string such as 'cpu', not ", Quote(object));
  }
  return GetDevice(ToName(object));
}

const char* ToName(PyObject* object) {
  if (!PyUnicode_Check(object)) Fail(KR_ERROR_TYPE, "expected a string, not ", Quote(object));
  if (TextOf(object).find('\0') != std::string_view::npos) {
    Fail(KR_ERROR_VALUE, Quote(object), " holds a NUL");
  }
  return PyUnicode_AsUTF8AndSize(object, nullptr);
}

}  // namespace keyrail::python
