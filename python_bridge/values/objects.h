// The Python objects that stand for the runtime's values.
#pragma once

#include "libs/contracts/keys.h"
#include "python_bridge/state.h"

namespace keyrail::python {

enum TensorTrait : uint32_t {
  // Those that its class decides. keyrail/_tensors/subclasses.py has the same numbers.
  kWrapper = 1 << 0,
  kDispatches = 1 << 1,
  kOwnLayout = 1 << 2,

  kWatched = 1 << 3,  // The cycle collector knows of it.
  kHeld = 1 << 4,     // Its tensor has taken a reference to it.
  kAlwaysHeld = 1 << 5,
};

// A tensor's `binding` points back to its object. tensor_object.h tells how long that lasts.
struct TensorObject {
  PyObject head;
  KrTensor* tensor;
  State* state;
  // The rest is zero for most tensors.
  PyObject* weak_references;
  PyObject* attributes;
  KrTensor* sleeps_in;  // Weak.
  uint32_t traits;
};

// A DType, a Device, an Operator, a symbol or an opaque Object.
struct HandleObject {
  PyObject head;
  KrValue value;  // Owned.
  State* state;
};

inline HandleObject& HandleOf(PyObject* self) { return *reinterpret_cast<HandleObject*>(self); }

inline bool IsTensor(const State& state, PyObject* object) {
  return PyObject_TypeCheck(object, state.tensor_type) != 0;
}
bool IsTensor(PyObject* object);  // Slower, for where the state is not at hand.
inline KrTensor* TensorIn(PyObject* tensor) {
  return reinterpret_cast<TensorObject*>(tensor)->tensor;
}
inline KrTensor* TensorIn(const PyRef& tensor) { return TensorIn(tensor.get()); }
inline State& StateOfTensor(PyObject* tensor) {
  return *reinterpret_cast<TensorObject*>(tensor)->state;
}
// For a binary slot, which does not know which operand is the tensor.
inline State& StateOfEither(PyObject* a, PyObject* b) { return StateOfTensor(IsTensor(a) ? a : b); }

inline bool IsFake(const KrTensor* tensor) { return (tensor->keys & keys::kFake.mask()) != 0; }

// Shows it to the cycle collector, which is spared the objects that cannot be in a cycle.
void Watch(TensorObject& self);
TensorObject* AllocateTensorObject(State& state);
PyRef WrapAgain(TensorObject& self, Tensor tensor);

// The tensor's object, which is made if it has none.
[[gnu::always_inline]] inline PyRef Wrap(State& state, Tensor tensor) {
  auto* bound = static_cast<TensorObject*>(tensor->binding);
  if (bound != nullptr && bound->state == &state) {
    if ((bound->traits | tensor->keys) != 0) return WrapAgain(*bound, std::move(tensor));
    return PyRef::Share(&bound->head);
  }
  TensorObject* self = nullptr;
  if (state.num_spare_objects > 0) [[likely]] {
    self = static_cast<TensorObject*>(state.spare_objects[--state.num_spare_objects]);
    PyObject_Init(&self->head, state.tensor_type);
  } else {
    self = AllocateTensorObject(state);
  }
  if (bound == nullptr) tensor->binding = self;
  self->tensor = tensor.Release();
  self->state = &state;
  // A mode's state on it may lead back to Python.
  if (self->tensor->keys != 0) [[unlikely]] {
    Watch(*self);
  }
  return PyRef::Adopt(&self->head);
}

// Null unless the object is a handle.
const KrValue* ValueInHandle(PyObject* object);

PyRef ToPython(State& state, const KrValue& value);

// Takes a DType, a name, a Python number type, or NumPy's dtypes and scalar types.
KrDType FindDType(PyObject* object);  // KR_DTYPE_NONE for anything else.
KrDType ToDType(PyObject* object);
// Takes a Device or its label.
const KrDevice* ToDevice(PyObject* object);

// A str as a C string, which lasts as long as the str.
const char* ToName(PyObject* object);

// Makes a type and adds it to the module.
PyTypeObject* AddType(PyObject* module, const char* name, int size, PyType_Slot* slots,
                      unsigned flags = Py_TPFLAGS_DISALLOW_INSTANTIATION);
void AddHandleTypes(State& state, PyObject* module);
void AddOperatorType(State& state, PyObject* module);
void AddTensorType(State& state, PyObject* module);
void DeallocHandle(PyObject* self);

// A getter or a method, from a function that may throw.
template <typename Object, auto Function>
PyObject* Getter(PyObject* self, void* name) {
  auto& object = *reinterpret_cast<Object*>(self);
  return Boundary(*object.state, static_cast<const char*>(name), [&] { return Function(object); });
}
template <typename Object, auto Function>
PyGetSetDef Property(const char* name, const char* doc) {
  return {name, Getter<Object, Function>, nullptr, doc, const_cast<char*>(name)};
}

}  // namespace keyrail::python
