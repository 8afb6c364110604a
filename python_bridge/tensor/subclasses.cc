#include "python_bridge/tensor/subclasses.h"

#include <algorithm>
#include <vector>

#include "keyrail/sdk/format.h"
#include "keyrail/sdk/plugin.h"
#include "libs/contracts/fake.h"
#include "python_bridge/call/arguments.h"
#include "python_bridge/callback/kernels.h"
#include "python_bridge/tensor/tensor_object.h"

namespace keyrail::python {
namespace {

constexpr uint32_t kClassTraits = kWrapper | kDispatches | kOwnLayout;

TensorObject& ToTensorObject(const State& state, PyObject* object) {
  if (!IsTensor(state, object)) Fail(KR_ERROR_TYPE, "expected a tensor, not ", Quote(object));
  return ObjectIn(object);
}

// Zero unless this interpreter has made the tensor an instance of a subclass.
uint32_t TraitsIn(const State& state, const KrTensor* tensor) {
  const auto* bound = static_cast<const TensorObject*>(tensor->binding);
  return bound != nullptr && bound->state == &state ? bound->traits & kClassTraits : 0;
}

PyObject* ClassOf(const PyRef& object) {
  return reinterpret_cast<PyObject*>(Py_TYPE(object.get()));
}

// ---- Dispatch

// One operand of each class that dispatches: from left to right, but a subclass before its base.
std::vector<PyRef> Claimants(State& state, std::span<const KrValue> args) {
  std::vector<PyRef> claimants;
  ForEachTensor(args, [&](KrTensor* tensor) {
    if ((TraitsIn(state, tensor) & kDispatches) == 0) return;
    PyRef object = ToPython(state, kr_tensor(tensor));
    const auto base = std::ranges::find_if(claimants, [&](const PyRef& other) {
      return PyType_IsSubtype(Py_TYPE(object.get()), Py_TYPE(other.get())) != 0;
    });
    if (base == claimants.end() || ClassOf(*base) != ClassOf(object)) {
      claimants.insert(base, std::move(object));
    }
  });
  return claimants;
}

bool SameView(const KrTensor* a, const KrTensor* b) {
  return a->storage == b->storage && DTypeOf(a) == DTypeOf(b) &&
         Known(Equal(ShapeOf(a), ShapeOf(b))) && Known(Equal(StridesOf(a), StridesOf(b))) &&
         a->layout.offset == b->layout.offset;
}

void BecomeView(KrTensor* tensor, const KrTensor* view) {
  Check(api->tensor_set_view(tensor, view->storage, &view->layout,
                             view->flags & KR_TENSOR_READ_ONLY));
}

// A wrapper's view shares the wrapper's storage and has the rule's layout, like any other.
void ConformViews(const State& state, const KrCall& call, const KrValue* args,
                  const KrValue* results) {
  Results planned(call.num_results);
  if (!TryRule(call, args, planned)) return;
  const auto conform = [&](const KrValue& made, const KrValue& plan) {
    KrTensor* view = TensorOf(made);
    if (view != nullptr && view != TensorOf(args[0]) && plan.tag == KR_TENSOR &&
        (TraitsIn(state, view) & (kWrapper | kOwnLayout)) == kWrapper &&
        view->device == plan.as.tensor->device && DTypeOf(view) == DTypeOf(plan.as.tensor)) {
      BecomeView(view, plan.as.tensor);
    }
  };
  for (int i = 0; i < call.num_results; ++i) {
    conform(results[i], planned[i]);
    for (size_t j = 0; j < std::min(ItemsOf(results[i]).size(), ItemsOf(planned[i]).size()); ++j) {
      conform(results[i].as.items[j], planned[i].as.items[j]);
    }
  }
}

// The class has dealt with what its tensors hold. This does the same for the tensors themselves.
// `before` is the first argument as it was, for an in-place view.
void UpdateOuterTensors(State& state, const KrCall& call, const KrValue* args,
                        const KrValue* results, const KrTensor* before) {
  const KrTensor* first = call.num_args > 0 ? TensorOf(args[0]) : nullptr;
  const uint32_t traits = first != nullptr ? TraitsIn(state, first) : 0;
  if (before != nullptr) {
    if ((traits & (kDispatches | kOwnLayout)) == kDispatches && SameView(first, before)) {
      const ExcludeScope no_modes(~uint64_t{0});
      Results unused(call.num_results);
      Continue(call, args, unused.data());
    }
  } else if (HasTag(call.op, KR_OP_VIEW)) {
    if ((traits & kWrapper) != 0) ConformViews(state, call, args, results);
  } else {
    ForEachWrittenTensor(*call.op->schema, args, [&](KrTensor* written) {
      if ((TraitsIn(state, written) & kWrapper) == 0) return;
      __atomic_fetch_add(&written->storage->version, 1, __ATOMIC_RELAXED);
    });
  }
  const auto refresh = [&](KrTensor* tensor) {
    if ((TraitsIn(state, tensor) & kOwnLayout) == 0) return;
    const PyRef object = ToPython(state, kr_tensor(tensor));
    AdoptFromPython([&] { return PyObject_CallMethod(object.get(), "refresh_layout", nullptr); });
  };
  ForEachTensor(ArgsOf(call, args), refresh);
  ForEachTensor(std::span(results, call.num_results), refresh);
}

// False if the tensors themselves are to take the call.
bool OfferToClasses(State& state, const KrCall& call, const KrValue* args, KrValue* results) {
  const std::vector<PyRef> claimants = Claimants(state, ArgsOf(call, args));
  const KrTensor* wrapper = nullptr;
  ForEachTensor(ArgsOf(call, args), [&](KrTensor* tensor) {
    if ((TraitsIn(state, tensor) & kWrapper) != 0) wrapper = tensor;
  });
  if (HasTag(call.op, KR_OP_SHARES_DATA) && wrapper != nullptr) {
    Fail(KR_ERROR_BUFFER, "a wrapper has no memory of its own to share; x.numpy() makes a copy");
  }
  // These only tell the modes what the program is about to do with the tensor itself.
  if (call.num_results == 0 && HasTag(call.op, KR_OP_SHARES_DATA | KR_OP_USES_OFFSET) &&
      !HasTag(call.op, KR_OP_MUTATES)) {
    return wrapper != nullptr;
  }
  const KrTensor* relaid = HasTag(call.op, KR_OP_IN_PLACE_VIEW) ? TensorOf(args[0]) : nullptr;
  const Tensor before = relaid != nullptr ? NewView(relaid, relaid->layout) : nullptr;
  PyObject* method =
      HasTag(call.op, KR_OP_READS_DATA) ? state.subclass_read_name : state.subclass_dispatch_name;
  for (const PyRef& claimant : claimants) {
    if (CallDispatcher(state, ClassOf(claimant), method, call, args, results)) {
      UpdateOuterTensors(state, call, args, results, before.get());
      return true;
    }
  }
  if (wrapper == nullptr) return false;
  std::string names;
  for (const PyRef& claimant : claimants) {
    names += (names.empty() ? "" : " or ") + TypeName(claimant.get());
  }
  Fail(KR_ERROR_TYPE, "not implemented for ", names,
       ": __keyrail_dispatch__ returned NotImplemented");
}

// To another interpreter the tensors are plain, and a wrapper is one with no data.
void Handle(KrCall& call, const KrValue* args, KrValue* results) {
  bool handled = false;
  RunInPython([&](State& state) { handled = OfferToClasses(state, call, args, results); });
  if (handled) return;
  const ExcludeScope plainly(keys::kPythonSubclasses.mask());
  Continue(call, args, results);
}

// A subclass's twin has to dispatch as it does now. Whoever asks for another fake dresses that.
void DressTwin(KrTensor* fake, KrTensor* real, std::optional<KrObject*> fake_mode) {
  if (!fake_mode) return;
  RunInPython([&](State& state) {
    if (TraitsIn(state, real) == 0) return;
    const PyRef mode = ToPython(state, kr_object(*fake_mode));
    const PyRef twin = ToPython(state, kr_tensor(fake));
    const PyRef original = ToPython(state, kr_tensor(real));
    AdoptFromPython([&] {
      return PyObject_CallMethod(original.get(), "_keyrail_dress", "OO", twin.get(), mode.get());
    });
  });
}

// ---- Layouts

KrValue ToSizes(Converter& converter, PyObject* object, const char* name) {
  constexpr uint32_t kIntegers = (1 << KR_INT) | (1 << KR_SYM_INT);
  const KrParam param = {.name = name,
                         .type = KR_TYPE_SYM_INT,
                         .flags = KR_PARAM_LIST,
                         .tags = 1 << KR_LIST,
                         .item_tags = kIntegers};
  return converter.Convert(object, param);
}

// The least at which no element lies before the storage.
Size LeastOffset(Sizes shape, Sizes strides) {
  Size offset = 0;
  for (int i = 0; i < strides.size(); ++i) {
    if (strides[i].Hint().value_or(0) < 0) offset += Max(shape[i] - 1, 0) * -strides[i];
  }
  return offset;
}

}  // namespace

void AddSubclasses(State& state) {
  state.subclass_dispatch_name =
      PyRef::Adopt(PyUnicode_InternFromString("__keyrail_dispatch__")).Release();
  state.subclass_read_name = PyRef::Adopt(PyUnicode_InternFromString("_keyrail_read")).Release();
  if (keys::kPythonSubclasses.mask() != 0) return;
  const Registrar registrar;
  registrar.Mode("python_subclasses", "decompose functional proxy estimate fake",
                 "fake_twins autocast autograd python_modes", kKernel<Handle>, KR_KEY_REENTRANT);
  contracts::ProvideFakeHook<DressTwin>(
      registrar, keys::kPythonSubclasses, "python::dress_twin",
      "Gives a fake twin the Python class and attributes that its original has now.");
}

PyRef NewShell(State& state, PyObject* shape, PyObject* strides, PyObject* offset, PyObject* dtype,
               PyObject* device) {
  Converter converter(state);
  const SizeVector sizes = SizeVector::Of(ToSizes(converter, shape, "shape"));
  SizeVector steps;
  if (strides != Py_None) {
    steps = SizeVector::Of(ToSizes(converter, strides, "strides"));
    if (steps.size() != sizes.size()) {
      Fail(KR_ERROR_VALUE, "strides ", Sizes(steps), " do not go with shape ", Sizes(sizes));
    }
  }
  Size start = LeastOffset(sizes, steps);
  if (offset != Py_None) {
    const PyRef list = NewTuple(1, [&](Py_ssize_t) { return PyRef::Share(offset); });
    start = Size::Of(ToSizes(converter, list.get(), "storage_offset").as.items[0]);
  }
  return Wrap(state, NewTensor(ToDevice(device), MakeLayout(ToDType(dtype), sizes, steps, start),
                               KR_STORAGE_NO_DATA));
}

PyRef BindSubclass(State& state, PyObject* type, PyObject* tensor, PyObject* traits) {
  auto* subclass = reinterpret_cast<PyTypeObject*>(type);
  if (!PyType_Check(type) || PyType_IsSubtype(subclass, state.tensor_type) == 0) {
    Fail(KR_ERROR_TYPE, "expected a subclass of Tensor, not ", Quote(type));
  }
  KrTensor* bare = ToTensorObject(state, tensor).tensor;
  const auto bits = static_cast<uint32_t>(Checked(PyLong_AsLong(traits))) & kClassTraits;
  PyRef object = NewSubclassObject(state, subclass, bare, bits);
  if ((bits & kDispatches) != 0) bare->keys |= keys::kPythonSubclasses.mask();
  return object;
}

PyRef TraitsOf(State& state, PyObject* tensor) {
  return NewInt(ToTensorObject(state, tensor).traits & kClassTraits);
}

void TakeLayout(State& state, PyObject* tensor, PyObject* shell) {
  const TensorObject& self = ToTensorObject(state, tensor);
  const KrTensor* model = ToTensorObject(state, shell).tensor;
  KrStorage* storage = self.tensor->storage;
  const bool moves = model->device != self.tensor->device;
  if ((self.traits & kWrapper) == 0) {
    if (moves) {
      Fail(KR_ERROR_VALUE, TypeName(tensor), " says that it is on ", model->device->label,
           ", but its data is on ", storage->device->label, "; only a wrapper can pretend");
    }
  } else if (moves) {
    storage = model->storage;
  } else if (!Known(Size(model->storage->nbytes) <= storage->nbytes)) {
    Check(api->storage_grow(storage, model->storage->nbytes));
  }
  Check(api->tensor_set_view(self.tensor, storage, &model->layout,
                             self.tensor->flags & KR_TENSOR_READ_ONLY));
}

PyRef CallPlainly(State& /*state*/, PyObject* function, PyObject* args) {
  const PyRef tuple = PyRef::Adopt(PySequence_Tuple(args));
  const ExcludeScope plainly(keys::kPythonSubclasses.mask());
  return AdoptFromPython([&] { return PyObject_CallObject(function, tuple.get()); });
}

void WatchTensor(State& state, PyObject* tensor) { Watch(ToTensorObject(state, tensor)); }

}  // namespace keyrail::python
