// The Tensor type: its metadata, and the methods that are not simply operators.
#include <Python.h>
#include <structmember.h>

#include <cstddef>

#include "keyrail/sdk/element.h"
#include "python_bridge/call/call.h"
#include "python_bridge/tensor/questions.h"
#include "python_bridge/tensor/tensor_object.h"
#include "python_bridge/tensor/tensor_slots.h"

namespace keyrail::python {
namespace {

Py_hash_t Hash(PyObject* self) {
  return static_cast<Py_hash_t>(reinterpret_cast<uintptr_t>(self) >> 4);
}

PyRef SizeToPython(State& state, Size size) {
  if (!size.is_symbolic()) return NewInt(size.raw());
  // Arithmetic brings it up to date with the guards.
  return ToPython(state, internal::ApplySymbolic(KR_SYM_ADD, size.AsValue(), kr_int(0)));
}
PyRef SizesToPython(State& state, Sizes sizes, Size scale = 1) {
  return NewTuple(sizes.size(), [&](int i) { return SizeToPython(state, sizes[i] * scale); });
}

PyRef Shape(TensorObject& self) { return SizesToPython(*self.state, ShapeOf(self.tensor)); }
PyRef Rank(TensorObject& self) { return NewInt(RankOf(self.tensor)); }
PyRef NumElements(TensorObject& self) { return SizeToPython(*self.state, self.tensor->numel); }
PyRef ElementBytes(TensorObject& self) { return NewInt(self.tensor->itemsize); }
PyRef Bytes(TensorObject& self) {
  return SizeToPython(*self.state, Size(self.tensor->numel) * self.tensor->itemsize);
}
PyRef ByteStrides(TensorObject& self) {
  return SizesToPython(*self.state, StridesOf(self.tensor), self.tensor->itemsize);
}
PyRef ElementStrides(TensorObject& self) {
  return SizesToPython(*self.state, StridesOf(self.tensor));
}
PyRef Offset(TensorObject& self) {
  // That of an empty tensor is as free as its strides.
  if (!Known(Size(self.tensor->numel) > 0)) NoteQuestion(self.tensor, Topic::kStrides);
  if (api->keys_active() != 0)
    Call(*self.state, "note_offset"_op, self.tensor);  // A trace must guard.
  return SizeToPython(*self.state, self.tensor->layout.offset);
}
PyRef Contiguous(TensorObject& self) { return NewBool(IsContiguous(self.tensor)); }
PyRef DType(TensorObject& self) { return PyRef::Share(self.state->dtypes[DTypeOf(self.tensor)]); }
PyRef Device(TensorObject& self) { return ToPython(*self.state, kr_device(self.tensor->device)); }
PyRef ReadOnly(TensorObject& self) {
  return NewBool((self.tensor->flags & KR_TENSOR_READ_ONLY) != 0);
}
PyRef Fake(TensorObject& self) { return NewBool(IsFake(self.tensor)); }
PyRef Transposed(TensorObject& self) { return Call(*self.state, "transpose"_op, self.tensor); }
PyRef MatrixTransposed(TensorObject& self) {
  return Call(*self.state, "matrix_transpose"_op, self.tensor);
}
PyRef DLPackDevice(TensorObject& self) {
  const DLDevice device = self.tensor->device->dl;
  return PyRef::Adopt(Py_BuildValue("ii", device.device_type, device.device_id));
}

// A getter whose answer a trace has to guard.
template <auto Function, Topic kTopic = Topic::kLayout>
PyRef Asked(TensorObject& self) {
  NoteQuestion(self.tensor, kTopic);
  return Function(self);
}

PyRef Nest(State& state, const KrTensor* tensor, int axis, const std::byte*& element) {
  if (axis < RankOf(tensor)) {
    return NewList(tensor->layout.shape[axis],
                   [&](Py_ssize_t) { return Nest(state, tensor, axis + 1, element); });
  }
  return ToPython(
      state, *LoadElement(DTypeOf(tensor), std::exchange(element, element + tensor->itemsize)));
}

PyRef ToList(TensorObject& self) {
  const PyRef data = Call(*self.state, "read_data"_op, self.tensor);
  const auto* element = DataOf<const std::byte>(TensorIn(data));
  return Nest(*self.state, TensorIn(data), 0, element);
}

template <auto Function, const char* kName>
PyObject* Method(PyObject* self, PyObject* /*unused*/) {
  return Getter<TensorObject, Function>(self, const_cast<char*>(kName));
}
template <auto Function, const char* kName>
PyMethodDef MethodWithoutArguments(const char* doc) {
  return {kName, Method<Function, kName>, METH_NOARGS, doc};
}

constexpr char kStride[] = "stride", kStorageOffset[] = "storage_offset",
               kIsContiguous[] = "is_contiguous", kToList[] = "tolist",
               kDLPackDevice[] = "__dlpack_device__";

PyObject* To(PyObject* self, PyObject* const* args, Py_ssize_t count, PyObject* keywords) {
  State& state = StateOfTensor(self);
  return Boundary(state, "to", [&] {
    auto [device, dtype] = Bind({args, count, keywords}, {"device", "dtype"}, 0, 2);
    if (count == 1 && dtype == Py_None && FindDType(device) != KR_DTYPE_NONE) {
      std::swap(device, dtype);
    }
    PyObject* const objects[] = {self, device, dtype};
    return CallInOrder(state, "to"_op.get(), objects);
  });
}

}  // namespace

void AddTensorType(State& state, PyObject* module) {
  static PyGetSetDef properties[] = {
      Property<TensorObject, Asked<Shape>>("shape", "The size of each axis."),
      Property<TensorObject, Asked<Rank>>("ndim", "The number of axes."),
      Property<TensorObject, Asked<NumElements>>("size", "The number of elements."),
      Property<TensorObject, Asked<ElementBytes>>("itemsize", "The bytes in one element."),
      Property<TensorObject, Asked<Bytes>>("nbytes", "The bytes in all the elements."),
      Property<TensorObject, Asked<ByteStrides, Topic::kStrides>>(
          "strides", "The step along each axis, in bytes."),
      Property<TensorObject, Asked<DType>>("dtype", "The type of the elements."),
      Property<TensorObject, Asked<Device>>("device", "Where the elements are."),
      Property<TensorObject, Asked<ReadOnly, Topic::kReadOnly>>("readonly",
                                                                "Whether writes are refused."),
      Property<TensorObject, Fake>("is_fake", "Whether fake mode made it, with no data."),
      Property<TensorObject, Transposed>("T", "A view with the axes reversed."),
      Property<TensorObject, MatrixTransposed>("mT", "A view with the last two axes swapped."),
      {"__dict__", GetAttributes, nullptr, nullptr, nullptr},
      {},
  };
  static PyMethodDef methods[] = {
      MethodWithoutArguments<Asked<ElementStrides, Topic::kStrides>, kStride>(
          "stride($self, /)\n--\n\nThe step along each axis, in elements."),
      MethodWithoutArguments<Offset, kStorageOffset>(
          "storage_offset($self, /)\n--\n\nHow many elements into its storage it starts."),
      MethodWithoutArguments<Asked<Contiguous>, kIsContiguous>(
          "is_contiguous($self, /)\n--\n\nWhether it is row-major with no gaps."),
      MethodWithoutArguments<ToList, kToList>(
          "tolist($self, /)\n--\n\nThe elements, as nested lists of Python numbers."),
      MethodWithoutArguments<Asked<DLPackDevice>, kDLPackDevice>(
          "__dlpack_device__($self, /)\n--\n\nDLPack's type and index for its device."),
      FastMethod("to", To,
                 "to($self, /, device=None, dtype=None)\n--\n\nThe tensor on that device or with "
                 "that dtype; itself if nothing changes."),
      FastMethod("__dlpack__", ExportCapsule,
                 "__dlpack__($self, /, *, stream=None, max_version=None, dl_device=None, "
                 "copy=None)\n--\n\nA DLPack capsule, for another library's from_dlpack."),
      {},
  };
  static PyMemberDef members[] = {
      {"__weaklistoffset__", T_PYSSIZET, offsetof(TensorObject, weak_references), READONLY,
       nullptr},
      {"__dictoffset__", T_PYSSIZET, offsetof(TensorObject, attributes), READONLY, nullptr},
      {},
  };
  std::vector<PyType_Slot> slots = {
      {Py_tp_doc, const_cast<char*>("An n-dimensional array on a device. Make one with "
                                    "`asarray`, `from_dlpack` or a factory such as `zeros`.")},
      Slot(Py_tp_hash, Hash),
      {Py_tp_getset, properties},
      {Py_tp_methods, methods},
      {Py_tp_members, members},
  };
  AddQuestions(module);
  AddLifeCycleSlots(slots);
  AddArithmeticSlots(slots);
  AddIndexingSlots(slots);
  AddBufferSlots(slots);
  slots.push_back({});
  state.tensor_type =
      AddType(module, "keyrail.Tensor", sizeof(TensorObject), slots.data(),
              Py_TPFLAGS_DISALLOW_INSTANTIATION | Py_TPFLAGS_BASETYPE | Py_TPFLAGS_HAVE_GC);
}

}  // namespace keyrail::python
