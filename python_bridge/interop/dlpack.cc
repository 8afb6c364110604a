// DLPack's Python protocol, in both directions.
#include <cstring>
#include <memory>

#include "python_bridge/call/call.h"
#include "python_bridge/interop/asarray.h"
#include "python_bridge/interop/dlpack_streams.h"
#include "python_bridge/tensor/tensor_slots.h"

namespace keyrail::python {
namespace {

template <typename Managed>
constexpr bool kVersioned = std::is_same_v<Managed, DLManagedTensorVersioned>;
template <typename Managed>
constexpr const char* kFreshName = kVersioned<Managed> ? "dltensor_versioned" : "dltensor";
template <typename Managed>
constexpr const char* kUsedName = kVersioned<Managed> ? "used_dltensor_versioned" : "used_dltensor";

// ---- Import

template <typename Managed>
class CapsuleLoan final : public Loan {
 public:
  using Loan::Loan;
  ~CapsuleLoan() override {
    if (managed == nullptr || managed->deleter == nullptr) return;
    ParkIfEnded([&] { managed->deleter(managed); });
  }

  Managed* managed = nullptr;  // Null while the capsule still owns it.
};

// A capsule that is refused keeps its name, so its own destructor calls the deleter.
template <typename Managed>
Imported Consume(State& state, PyObject* capsule, const char* name, Copy copy) {
  auto* managed = static_cast<Managed*>(PyCapsule_GetPointer(capsule, name));
  uint64_t flags = DLPACK_FLAG_BITMASK_READ_ONLY;  // A legacy capsule cannot say.
  if constexpr (kVersioned<Managed>) {
    if (managed->version.major != DLPACK_MAJOR_VERSION) {
      Fail(KR_ERROR_BUFFER, "DLPack version ", managed->version.major, ".", managed->version.minor,
           " is not supported");
    }
    flags = managed->flags;
  }
  const bool read_only = (flags & DLPACK_FLAG_BITMASK_READ_ONLY) != 0;
  const bool is_copy = (flags & DLPACK_FLAG_BITMASK_IS_COPIED) != 0 && !read_only;
  if (copy == Copy::kNever && (flags & DLPACK_FLAG_BITMASK_IS_COPIED) != 0) {
    Fail(KR_ERROR_BUFFER, "the producer made a copy, but copy is False");
  }

  Tensor tensor;
  Check(api->dlpack_recognize(managed, kVersioned<Managed>, tensor.Out()));
  if (tensor) {
    PyCapsule_SetName(capsule, kUsedName<Managed>);
    managed->deleter(managed);
    return {Wrap(state, std::move(tensor)), is_copy};
  }

  auto loan = std::make_unique<CapsuleLoan<Managed>>(state.releases);
  const uint32_t options =
      (read_only ? KR_IMPORT_READ_ONLY : 0) | (copy != Copy::kNever ? KR_IMPORT_MAY_COPY : 0);
  KrError* error = nullptr;
  state.releases.DrainAfter([&] {
    error = api->dlpack_import(&managed->dl_tensor, options, Loan::Return,
                               static_cast<Loan*>(loan.get()), tensor.Out());
    if (error != nullptr) return;
    PyCapsule_SetName(capsule, kUsedName<Managed>);
    loan.release()->managed = managed;
  });
  Check(error);
  const bool realigned = (tensor->storage->flags & KR_STORAGE_IMPORTED) == 0;
  return {Wrap(state, std::move(tensor)), is_copy || realigned};
}

// Remembers a producer's `__dlpack__` if it is C code that is the same for every instance. The
// limited API has no other way to pass keywords without building a dict.
void RememberProducer(State& state, PyObject* producer, PyObject* method) {
  PyTypeObject* type = Py_TYPE(producer);
  if (!PyCFunction_Check(method) || PyCFunction_GetSelf(method) != producer ||
      PyCFunction_GetFlags(method) != (METH_FASTCALL | METH_KEYWORDS) ||
      (PyType_GetFlags(type) & Py_TPFLAGS_IMMUTABLETYPE) == 0 ||
      PyType_GetSlot(type, Py_tp_getattro) != reinterpret_cast<void*>(PyObject_GenericGetAttr) ||
      PyObject_HasAttrString(producer, "__dict__")) {
    return;
  }
  Py_INCREF(reinterpret_cast<PyObject*>(type));
  state.producer_function =
      reinterpret_cast<FastFunction>(reinterpret_cast<void (*)()>(PyCFunction_GetFunction(method)));
  Py_XDECREF(reinterpret_cast<PyObject*>(std::exchange(state.producer_type, type)));
}

Imported Open(State& state, PyObject* capsule, Copy copy) {
  if (!PyCapsule_CheckExact(capsule)) {
    Fail(KR_ERROR_BUFFER, "__dlpack__ gave ", Quote(capsule), ", not a capsule");
  }
  const char* name = PyCapsule_GetName(capsule);
  if (name == nullptr) name = "";
  if (std::strcmp(name, kFreshName<DLManagedTensorVersioned>) == 0) {
    return Consume<DLManagedTensorVersioned>(state, capsule, name, copy);
  }
  if (std::strcmp(name, kFreshName<DLManagedTensor>) == 0) {
    return Consume<DLManagedTensor>(state, capsule, name, copy);
  }
  Fail(KR_ERROR_BUFFER, "the capsule is named '", name, "': it ",
       std::string_view(name).starts_with("used_") ? "has been consumed" : "is not DLPack's");
}

PyRef RequestCapsule(State& state, PyObject* producer, bool to_host, Copy copy) {
  const PyRef method =
      PyRef::AdoptUnless(PyObject_GetAttr(producer, state.dlpack_name), PyExc_AttributeError);
  if (!method) {
    PyErr_Format(PyExc_AttributeError, "from_dlpack: %s has no __dlpack__ method; use asarray",
                 Quote(producer).c_str());
    ThrowPythonError();
  }
  const PyRef old_keywords = PyRef::Adopt(PyDict_New());
  const std::optional<int64_t> stream = StreamForProducer(state, producer);
  if (stream) Checked(PyDict_SetItemString(old_keywords.get(), "stream", NewInt(*stream).get()));
  const PyRef keywords = PyRef::Adopt(to_host ? PyDict_New() : PyDict_Copy(old_keywords.get()));
  Checked(PyDict_SetItemString(keywords.get(), "max_version", state.dlpack_version));
  if (to_host) {
    const PyRef host = PyRef::Adopt(Py_BuildValue("ii", kDLCPU, 0));
    Checked(PyDict_SetItemString(keywords.get(), "dl_device", host.get()));
  }
  if (copy != Copy::kIfNeeded) {
    Checked(PyDict_SetItemString(keywords.get(), "copy", NewBool(copy == Copy::kAlways).get()));
  }
  const PyRef no_args = PyRef::Adopt(PyTuple_New(0));
  const auto request = [&](PyObject* with) {
    return ParkIfEnded([&] { return PyObject_Call(method.get(), no_args.get(), with); });
  };
  PyRef capsule = PyRef::AdoptUnless(request(keywords.get()), PyExc_TypeError);
  if (!capsule) return PyRef::Adopt(request(old_keywords.get()));  // It predates the others.
  if (!stream) RememberProducer(state, producer, method.get());
  return capsule;
}

// PyTorch negates some views lazily, and exports them with the wrong sign. Gives a copy of such a
// view, and nothing for any other producer.
PyRef WithSignResolved(PyObject* producer, Copy copy) {
  const PyRef is_neg = FindAttribute(producer, "is_neg");
  if (!is_neg || PyRef::Adopt(PyObject_CallNoArgs(is_neg.get())).get() != Py_True) return {};
  if (copy == Copy::kNever) {
    Fail(KR_ERROR_BUFFER, "the tensor's negation has to be resolved, but copy is False");
  }
  return PyRef::Adopt(PyObject_CallMethod(producer, "resolve_neg", nullptr));
}

// ---- Export

template <typename Managed>
PyRef NewCapsule(Managed* managed) {
  // Each library has its own meaning for kDLExtDev, and would take our handle for its address. None
  // accepts opaque elements, and Keyrail knows its own export without reading the description.
  if (DLTensor& described = managed->dl_tensor; described.device.device_type == kDLExtDev) {
    described.dtype.code = kDLOpaqueHandle;
    described.data = nullptr;
  }
  PyObject* capsule = PyCapsule_New(managed, kFreshName<Managed>, [](PyObject* self) {
    if (!PyCapsule_IsValid(self, kFreshName<Managed>)) return;  // A consumer took it.
    auto* unused = static_cast<Managed*>(PyCapsule_GetPointer(self, kFreshName<Managed>));
    unused->deleter(unused);
  });
  if (capsule == nullptr) managed->deleter(managed);
  return PyRef::Adopt(capsule);
}

}  // namespace

Imported ImportDLPack(State& state, PyObject* object, const KrDevice* device, Copy copy) {
  if (PyCapsule_CheckExact(object)) return Open(state, object, copy);
  // Other devices get their data from our own kernels, so only the host is asked for.
  const bool to_host = device != nullptr && IsHost(device);
  if (Py_TYPE(object) == state.producer_type && !to_host && copy == Copy::kIfNeeded) {
    const PyRef capsule = PyRef::AdoptUnless(
        state.producer_function(object, &state.dlpack_version, 0, state.dlpack_keywords),
        PyExc_TypeError);
    if (capsule) {
      Imported imported = Open(state, capsule.get(), copy);
      // Anywhere else the producer has to be asked again, and told our stream.
      if (IsHost(TensorIn(imported.tensor)->device)) return imported;
    }
  }
  if (const PyRef resolved = WithSignResolved(object, copy)) {
    return Open(state, RequestCapsule(state, resolved.get(), to_host, copy).get(), copy);
  }
  return Open(state, RequestCapsule(state, object, to_host, copy).get(), copy);
}

PyObject* ExportCapsule(PyObject* self, PyObject* const* args, Py_ssize_t count,
                        PyObject* keywords) {
  State& state = StateOfTensor(self);
  return Boundary(state, "__dlpack__", [&] {
    const auto [stream, max_version, dl_device, copy_argument] =
        Bind({args, count, keywords}, {"stream", "max_version", "dl_device", "copy"}, 0, 0);
    const KrTensor* tensor = TensorIn(self);
    const Copy copy = ToCopy(copy_argument);
    const bool versioned = max_version != Py_None && ToPair(max_version, "max_version").first >= 1;

    const KrDevice* target = tensor->device;
    if (dl_device != Py_None) {
      const auto [type, index] = ToPair(dl_device, "dl_device");
      if (type != target->dl.device_type || index != target->dl.device_id) {
        if (type != kDLCPU || index != 0) {
          Fail(KR_ERROR_BUFFER, "cannot export from ", target->label, " to the device ",
               Quote(dl_device));
        }
        target = api->device_host();
      }
    }
    const bool must_wait = ConsumerWaits(stream, target);
    const bool hides_read_only = !versioned && (tensor->flags & KR_TENSOR_READ_ONLY) != 0;
    const bool copies = copy == Copy::kAlways || hides_read_only || target != tensor->device;
    if (copies && copy == Copy::kNever) {
      Fail(KR_ERROR_BUFFER,
           hides_read_only ? "a legacy capsule cannot say that the tensor is read-only"
                           : "the tensor is not on the CPU",
           ", and copy is False");
    }
    // So asks a consumer, such as mpi4py, that takes any device's handle for an address.
    if (target->dl.device_type == kDLExtDev && !must_wait && copy == Copy::kNever) {
      Fail(KR_ERROR_BUFFER, "other libraries cannot read the memory of ", target->label,
           "; use x.to('cpu')");
    }
    if (IsFake(tensor)) Fail(KR_ERROR_BUFFER, "a fake tensor has no data to export");

    PyRef copied;
    if (copies) {
      copied = Call(state, IsHost(target) ? "read_data"_op : "copy"_op, tensor);
      tensor = TensorIn(copied);
    }
    if (!copies || !IsHost(target)) AnnounceExport(copies ? copied.get() : self);
    if (must_wait) OrderBeforeConsumer(state, stream, target);

    if (versioned) {
      DLManagedTensorVersioned* managed = nullptr;
      Check(api->dlpack_export(tensor, copies ? DLPACK_FLAG_BITMASK_IS_COPIED : 0, &managed));
      return NewCapsule(managed);
    }
    DLManagedTensor* managed = nullptr;
    Check(api->dlpack_export_legacy(tensor, &managed));
    return NewCapsule(managed);
  });
}

}  // namespace keyrail::python
