#include "python_bridge/tensor/tensor_object.h"

#include "python_bridge/callback/callbacks.h"
#include "python_bridge/callback/collector.h"

namespace keyrail::python {
namespace {

// The owner of the attachment through which a tensor holds its object.
struct Keeper {
  static constexpr char kTypeName[] = "keeper of Python objects";
};
KrObject* TheKeeper() {
  static KrObject* const keeper = MakeObject<Keeper>().Release();
  return keeper;
}

// What a sleeping object shows to `gc.get_objects`, the only way to reach it.
Tensor Placeholder() {
  static KrTensor* const empty =
      NewTensor(GetDevice("cpu"), MakeLayout(KR_DTYPE_BOOL, SizeVector{0}), KR_STORAGE_NO_DATA)
          .Release();
  return Tensor::Share(empty);
}

void LetTensorHold(TensorObject& self) {
  const Object holder = Hold(*self.state, &self.head);
  self.traits |= kHeld;
  SetAttachment(self.tensor, TheKeeper(), Borrow(holder));
}

// Brings a dying object back. It lets go of the tensor, so that the two die with the runtime's last
// reference. If a weak reference may hand it out it cannot, and the collector has to free the pair.
bool Sleep(TensorObject& self) {
  Tensor placeholder;
  try {
    if (self.weak_references == nullptr) placeholder = Placeholder();
    LetTensorHold(self);
  } catch (const std::exception&) {
    return (self.traits & kHeld) != 0;  // The release queue has it, and will end it.
  }
  self.traits |= kWatched;
  PyObject_GC_Track(&self);
  if (placeholder) {
    KrObject* tensor = &self.tensor->object;
    api->weak_retain(tensor);
    self.sleeps_in = std::exchange(self.tensor, placeholder.Release());
    self.state->releases.DrainAfter([&] { api->release(tensor); });
  }
  return true;
}

void Wake(TensorObject& self, Tensor tensor) {
  if (self.sleeps_in != nullptr) {
    api->weak_release(AsObject(std::exchange(self.sleeps_in, nullptr)));
    api->release(AsObject(std::exchange(self.tensor, tensor.Release())));
  }
  self.traits &= ~kHeld;
  const KrValue none = kr_none();
  self.state->releases.DrainAfter(
      [&] { api->error_free(api->attachment_set(&self.tensor->object, TheKeeper(), &none)); });
}

// Leaves it like a plain object, unless it gives false because the object lives on.
[[gnu::noinline]] bool Strip(TensorObject& self) {
  PyObject_GC_UnTrack(&self);
  ForgetMirror(*self.state, &self.head);
  if (NeedsKeeping(self) && kr_use_count(&self.tensor->object) > 1 && Sleep(self)) return false;
  if (self.tensor->binding == &self) self.tensor->binding = nullptr;
  if (self.sleeps_in != nullptr) {
    if (api->weak_lock(&self.sleeps_in->object) != 0) {
      const Tensor tensor = Tensor::Adopt(self.sleeps_in);
      if (tensor->binding == &self) tensor->binding = nullptr;
    }
    api->weak_release(AsObject(std::exchange(self.sleeps_in, nullptr)));
  }
  if (self.weak_references != nullptr) PyObject_ClearWeakRefs(&self.head);
  Py_CLEAR(self.attributes);
  self.traits = 0;
  return true;
}

void Dealloc(PyObject* object) {
  TensorObject& self = ObjectIn(object);
  const bool plain = self.traits == 0 && self.attributes == nullptr;
  if (!plain && !Strip(self)) [[unlikely]] {
    return;
  }
  KrTensor* tensor = self.tensor;
  State& state = *self.state;
  if (tensor->binding == &self) tensor->binding = nullptr;
  if (self.weak_references != nullptr) PyObject_ClearWeakRefs(object);
  PyTypeObject* type = Py_TYPE(object);
  if (type == state.tensor_type && state.num_spare_objects < std::size(state.spare_objects)) {
    state.spare_objects[state.num_spare_objects++] = object;
  } else {
    PyObject_GC_Del(object);
  }
  Py_DECREF(type);
  state.releases.DrainAfter([&] { api->release(&tensor->object); });
}

// Only a mirror can tell whether the runtime still needs what the object has.
bool MayCollect(PyObject* object) {
  const TensorObject& self = ObjectIn(object);
  return !NeedsKeeping(self) || MirrorOf(*self.state, object) != nullptr;
}

int Traverse(PyObject* object, visitproc visit, void* arg) {
  if (!MayCollect(object)) return 0;
  const TensorObject& self = ObjectIn(object);
  PyObject* mirror = MirrorOf(*self.state, object);
  Py_VISIT(Py_TYPE(object));
  Py_VISIT(self.attributes);
  Py_VISIT(mirror);
  return 0;
}

int Clear(PyObject* object) {
  if (!MayCollect(object)) return 0;
  TensorObject& self = ObjectIn(object);
  if (self.tensor->binding == &self) self.tensor->binding = nullptr;
  Py_CLEAR(self.attributes);
  return 0;
}

void NoteAttributes(PyObject* object) {
  TensorObject& self = ObjectIn(object);
  if (self.attributes == nullptr) return;
  self.state->keeps_objects = true;
  Watch(self);
}

int SetAttribute(PyObject* object, PyObject* name, PyObject* value) {
  if (PyUnicode_Check(name) && PyUnicode_CompareWithASCIIString(name, "__class__") == 0) {
    PyErr_SetString(PyExc_TypeError, "a tensor's class cannot change; use x.as_subclass(cls)");
    return -1;
  }
  const int status = PyObject_GenericSetAttr(object, name, value);
  NoteAttributes(object);
  return status;
}

// Python runs `__del__` and empties `__slots__` before `Dealloc` has a say.
bool CanSleep(PyTypeObject* type) {
  const PyRef size = FindAttribute(reinterpret_cast<PyObject*>(type), "__basicsize__");
  return size && PyLong_AsSize_t(size.get()) == sizeof(TensorObject) &&
         PyType_GetSlot(type, Py_tp_finalize) == nullptr;
}

}  // namespace

bool IsTensor(PyObject* object) {
  for (PyTypeObject* type = Py_TYPE(object); type != nullptr && type != &PyBaseObject_Type;
       type = static_cast<PyTypeObject*>(PyType_GetSlot(type, Py_tp_base))) {
    if (PyType_GetSlot(type, Py_tp_dealloc) == reinterpret_cast<void*>(Dealloc)) return true;
  }
  return false;
}

bool NeedsKeeping(const TensorObject& self) {
  return (self.traits & kHeld) == 0 && self.tensor->binding == &self &&
         (self.attributes != nullptr || self.head.ob_type != self.state->tensor_type);
}

void Watch(TensorObject& self) {
  if ((self.traits & kWatched) != 0) return;
  self.traits |= kWatched;
  PyObject_GC_Track(&self);
}

TensorObject* AllocateTensorObject(State& state) {
  TensorObject* self = PyObject_GC_New(TensorObject, state.tensor_type);
  if (self == nullptr) ThrowPythonError();
  self->weak_references = nullptr;
  self->attributes = nullptr;
  self->sleeps_in = nullptr;
  self->traits = 0;
  return self;
}

PyRef WrapAgain(TensorObject& self, Tensor tensor) {
  if (Py_REFCNT(&self.head) == 0) {
    // Python has put off its destruction, and nothing may refer to it until then.
    TensorObject* other = AllocateTensorObject(*self.state);
    other->state = self.state;
    other->tensor = tensor.Release();
    return PyRef::Adopt(&other->head);
  }
  PyRef object = PyRef::Share(&self.head);
  Watch(self);
  if ((self.traits & (kHeld | kAlwaysHeld)) == kHeld) Wake(self, std::move(tensor));
  return object;
}

PyRef NewSubclassObject(State& state, PyTypeObject* type, KrTensor* tensor, uint32_t traits) {
  const bool can_sleep = CanSleep(type);
  PyRef object = PyRef::Adopt(PyType_GenericAlloc(type, 0));
  TensorObject& self = ObjectIn(object.get());
  self.tensor = Tensor::Share(tensor).Release();
  self.state = &state;
  self.traits = traits | kWatched | (can_sleep ? 0 : uint32_t{kAlwaysHeld});
  tensor->binding = &self;
  state.keeps_objects = true;
  if (!can_sleep) LetTensorHold(self);
  return object;
}

PyObject* GetAttributes(PyObject* self, void* context) {
  PyObject* attributes = PyObject_GenericGetDict(self, context);
  NoteAttributes(self);
  return attributes;
}

void AddLifeCycleSlots(std::vector<PyType_Slot>& slots) {
  slots.insert(slots.end(), {Slot(Py_tp_dealloc, Dealloc), Slot(Py_tp_traverse, Traverse),
                             Slot(Py_tp_clear, Clear), Slot(Py_tp_setattro, SetAttribute)});
}

}  // namespace keyrail::python
