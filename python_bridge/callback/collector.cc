#include "python_bridge/callback/collector.h"

#include <algorithm>
#include <unordered_map>
#include <vector>

#include "python_bridge/callback/callbacks.h"
#include "python_bridge/tensor/tensor_object.h"

namespace keyrail::python {

struct Mirrors {
  PyTypeObject* holder_type = nullptr;
  PyObject* get_objects = nullptr;
  std::unordered_map<PyObject*, PyRef> by_owner;
  std::vector<PyRef> held_from_outside;  // With room for all of the others.
};

namespace {

constexpr long kOldestGeneration = 2;
// How far a collection of young objects follows the runtime's references. What lies beyond counts
// as in use until a full one.
constexpr size_t kYoungReach = 2048;

// ---- The mirror of a `Hold`. Every other one is a list.

int TraverseHolder(PyObject* object, visitproc visit, void* arg) {
  const auto& self = *reinterpret_cast<HandleObject*>(object);
  PyObject* held = HeldIn(*self.state, self.value.as.object);
  Py_VISIT(held);
  return 0;
}

int ClearHolder(PyObject* object) {
  const auto& self = *reinterpret_cast<HandleObject*>(object);
  DropHeld(*self.state, self.value.as.object);
  return 0;
}

PyRef NewHolderMirror(State& state, const Object& holder) {
  PyRef mirror = PyRef::Adopt(PyType_GenericAlloc(state.mirrors->holder_type, 0));
  auto& self = *reinterpret_cast<HandleObject*>(mirror.get());
  self.state = &state;
  self.value = Value(holder).Release();
  return mirror;
}

// ---- The runtime's objects

std::vector<Object> ReferencesOf(KrObject* object) {
  std::vector<Object> found;
  if (object->type->visit == nullptr) return found;
  const auto note = [](KrObject* held, void* list) {
    if (held == nullptr) return;
    try {
      static_cast<std::vector<Object>*>(list)->push_back(Object::Share(held));
    } catch (const std::bad_alloc&) {  // NOLINT(bugprone-empty-catch): it counts as in use.
    }
  };
  object->type->visit(object, note, &found);
  return found;
}

// The runtime's objects that some Python objects lead to.
class Survey {
 public:
  explicit Survey(State& state) : state_(state) {}

  void AddOwner(PyObject* object) {
    if (Py_TYPE(object) == state_.object_type) {
      owners_.emplace_back(object, Refer(ValueInHandle(object)->as.object));
    } else if (IsTensor(state_, object)) {
      const size_t node = Refer(AsObject(TensorIn(object)));
      owners_.emplace_back(object, node);
      if (NeedsKeeping(ObjectIn(object))) nodes_[node].kept = object;
    }
  }

  void Explore(bool fully) {
    const size_t limit = fully ? SIZE_MAX : nodes_.size() + kYoungReach;
    for (; num_explored_ < std::min(nodes_.size(), limit); ++num_explored_) {
      for (const Object& held : ReferencesOf(nodes_[num_explored_].object.get())) {
        const size_t child = Refer(held.get());
        nodes_[num_explored_].children.push_back(child);
        nodes_[child].parents.push_back(num_explored_);
      }
    }
    for (Node& node : nodes_) node.uses = kr_use_count(node.object.get());
  }

  void MakeMirrors() {
    const std::vector<size_t> mirrored = LeadingToPython();
    if (mirrored.empty() || !StoodStill()) return;
    // Nothing shows until all is made, so a failure leaves the collector merely cautious.
    std::unordered_map<PyObject*, PyRef> by_owner;
    std::vector<PyRef> held_from_outside;
    held_from_outside.reserve(mirrored.size() + owners_.size());
    for (const size_t i : mirrored) {
      Node& node = nodes_[i];
      node.mirror = HeldIn(state_, node.object.get()) != nullptr
                        ? NewHolderMirror(state_, node.object)
                        : PyRef::Adopt(PyList_New(0));
    }
    for (const size_t i : mirrored) {
      const Node& node = nodes_[i];
      PyObject* mirror = node.mirror.get();
      for (const size_t child : node.children) {
        if (nodes_[child].mirror) Checked(PyList_Append(mirror, nodes_[child].mirror.get()));
      }
      if (node.kept != nullptr) Checked(PyList_Append(mirror, node.kept));
      if (node.uses != node.uses_found) held_from_outside.push_back(PyRef::Share(mirror));
    }
    for (const auto& [owner, i] : owners_) {
      if (nodes_[i].mirror) by_owner.emplace(owner, PyRef::Share(nodes_[i].mirror.get()));
    }
    state_.mirrors->by_owner = std::move(by_owner);
    state_.mirrors->held_from_outside = std::move(held_from_outside);
  }

 private:
  struct Node {
    Object object;
    uint32_t uses = 0;
    uint32_t uses_found = 1;   // The first is `object`.
    PyObject* kept = nullptr;  // The Python object that has to last as long as this tensor.
    std::vector<size_t> children;
    std::vector<size_t> parents;
    PyRef mirror;
  };

  size_t Refer(KrObject* object) {
    const auto [place, added] = places_.try_emplace(object, nodes_.size());
    if (added) nodes_.emplace_back().object = Object::Share(object);
    ++nodes_[place->second].uses_found;
    return place->second;
  }

  std::vector<size_t> LeadingToPython() const {
    std::vector<size_t> found;
    std::vector<bool> seen(nodes_.size());
    const auto add = [&](size_t i) {
      if (!seen[i]) found.push_back(i);
      seen[i] = true;
    };
    for (size_t i = 0; i < nodes_.size(); ++i) {
      if (nodes_[i].kept != nullptr || HeldIn(state_, nodes_[i].object.get()) != nullptr) add(i);
    }
    for (size_t next = 0; next < found.size();) {
      for (const size_t parent : nodes_[found[next++]].parents) add(parent);
    }
    return found;
  }

  // A thread that runs without the GIL may have moved a reference while they were counted.
  bool StoodStill() const {
    for (size_t i = 0; i < num_explored_; ++i) {
      const auto same = [&](const Object& held, size_t child) {
        return held.get() == nodes_[child].object.get();
      };
      if (!std::ranges::equal(ReferencesOf(nodes_[i].object.get()), nodes_[i].children, same)) {
        return false;
      }
    }
    return std::ranges::all_of(
        nodes_, [](const Node& node) { return kr_use_count(node.object.get()) == node.uses; });
  }

  State& state_;
  std::vector<Node> nodes_;
  size_t num_explored_ = 0;
  std::unordered_map<const KrObject*, size_t> places_;
  std::vector<std::pair<PyObject*, size_t>> owners_;
};

// ---- Collections

void Start(State& state, long generation) {
  std::vector<PyRef> generations;  // They keep the owners alive.
  Survey survey(state);
  for (long i = 0; i <= generation; ++i) {
    generations.push_back(PyRef::Adopt(PyObject_CallFunction(state.mirrors->get_objects, "l", i)));
    PyObject* objects = generations.back().get();
    for (Py_ssize_t j = 0; j < Py_SIZE(objects); ++j) survey.AddOwner(PyList_GetItem(objects, j));
  }
  survey.Explore(/*fully=*/generation == kOldestGeneration);
  survey.MakeMirrors();
}

void Stop(Mirrors& mirrors) {
  // Both are emptied before any destructor runs.
  const auto by_owner = std::exchange(mirrors.by_owner, {});
  const auto held_from_outside = std::exchange(mirrors.held_from_outside, {});
}

PyObject* OnCollection(PyObject* capsule, PyObject* args) {
  State& state = *static_cast<State*>(PyCapsule_GetPointer(capsule, nullptr));
  return Boundary(state, "gc", [&] {
    const char* phase = nullptr;
    PyObject* info = nullptr;
    if (PyArg_ParseTuple(args, "sO", &phase, &info) == 0) ThrowPythonError();
    Stop(*state.mirrors);
    if (std::string_view(phase) == "start" && (state.keeps_objects || MayHoldCycles(state))) {
      const PyRef generation = PyRef::Adopt(PyMapping_GetItemString(info, "generation"));
      Start(state, Checked(PyLong_AsLong(generation.get())));
    }
    return None();
  });
}

}  // namespace

PyObject* MirrorOf(const State& state, PyObject* object) {
  const auto& by_owner = state.mirrors->by_owner;
  if (by_owner.empty()) return nullptr;
  const auto found = by_owner.find(object);
  return found != by_owner.end() ? found->second.get() : nullptr;
}

void ForgetMirror(State& state, PyObject* object) {
  Mirrors& mirrors = *state.mirrors;
  if (mirrors.by_owner.empty()) return;
  // It may have handed its reference to the runtime since they were counted.
  if (auto entry = mirrors.by_owner.extract(object)) {
    mirrors.held_from_outside.push_back(std::move(entry.mapped()));
  }
}

void AddCollector(State& state, PyObject* module) {
  state.mirrors = new Mirrors();
  PyType_Slot slots[] = {Slot(Py_tp_dealloc, DeallocHandle),
                         Slot(Py_tp_traverse, TraverseHolder),
                         Slot(Py_tp_clear, ClearHolder),
                         {}};
  state.mirrors->holder_type = AddType(module, "keyrail._core._Mirror", sizeof(HandleObject), slots,
                                       Py_TPFLAGS_DISALLOW_INSTANTIATION | Py_TPFLAGS_HAVE_GC);

  static PyMethodDef method = {"keyrail_mirrors", OnCollection, METH_VARARGS, nullptr};
  const PyRef gc = PyRef::Adopt(PyImport_ImportModule("gc"));
  state.mirrors->get_objects =
      PyRef::Adopt(PyObject_GetAttrString(gc.get(), "get_objects")).Release();
  const PyRef capsule = PyRef::Adopt(PyCapsule_New(&state, nullptr, nullptr));
  const PyRef callback = PyRef::Adopt(PyCFunction_New(&method, capsule.get()));
  const PyRef callbacks = PyRef::Adopt(PyObject_GetAttrString(gc.get(), "callbacks"));
  Checked(PyList_Append(callbacks.get(), callback.get()));
}

}  // namespace keyrail::python
