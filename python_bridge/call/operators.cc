#include "python_bridge/call/operators.h"

#include <algorithm>
#include <array>
#include <vector>

#include "keyrail/sdk/format.h"
#include "python_bridge/call/call.h"

namespace keyrail::python {
namespace {

// In the order of their bits.
constexpr const char* kTagNames[] = {
    "pointwise",     "view",         "in_place_view",   "mutates",
    "factory",       "host_scalars", "device_argument", "cross_device",
    "dynamic_shape", "reads_data",   "shares_data",     "random",
    "literal",       "service",      "host_copy",       "uses_offset",
    "checks_data",
};
static_assert(KR_OP_CHECKS_DATA == 1 << (std::size(kTagNames) - 1));

constexpr const char* kRoleNames[] = {"device", "rule", "decomposition", "mode"};

int IndexOf(std::span<const char* const> names, std::string_view name) {
  const auto found = std::find(names.begin(), names.end(), name);
  if (found == names.end()) Fail(KR_ERROR_VALUE, "'", name, "' is not a known name");
  return static_cast<int>(found - names.begin());
}

const KrOp* OpIn(PyObject* self) { return reinterpret_cast<HandleObject*>(self)->value.as.op; }
State& StateOf(PyObject* self) { return *reinterpret_cast<HandleObject*>(self)->state; }
const KrSchema& SchemaIn(const HandleObject& self) { return SchemaOf(self.value.as.op); }

PyRef Name(HandleObject& self) { return NewString(self.value.as.op->name); }
PyRef Schema(HandleObject& self) { return NewString(SchemaIn(self).text); }
PyRef Doc(HandleObject& self) { return NewStringOrNone(SchemaIn(self).doc); }
PyRef Plugin(HandleObject& self) { return NewStringOrNone(SchemaIn(self).plugin); }

template <uint64_t kTag>
PyRef Tagged(HandleObject& self) {
  return NewBool((SchemaIn(self).tags & kTag) != 0);
}

PyRef Tags(HandleObject& self) {
  PyRef tags = PyRef::Adopt(PyFrozenSet_New(nullptr));
  for (size_t bit = 0; bit < std::size(kTagNames); ++bit) {
    if (((SchemaIn(self).tags >> bit) & 1) == 0) continue;
    Checked(PySet_Add(tags.get(), NewString(kTagNames[bit]).get()));
  }
  return tags;
}

PyRef Parameters(HandleObject& self) {
  const KrSchema& schema = SchemaIn(self);
  return NewTuple(schema.num_args, [&](Py_ssize_t i) { return NewString(schema.args[i].name); });
}

PyRef Kernels(HandleObject& self) {
  Value kernels;
  Check(api->op_kernels(self.value.as.op, kernels.Out()));
  return NewList(kernels->count, [&](Py_ssize_t i) {
    const KrValue* fields = kernels->as.items[i].as.items;
    return NewTuple(3, [&](Py_ssize_t field) {
      return field == 0 ? NewString(kRoleNames[fields[0].as.i])
                        : ToPython(*self.state, fields[field]);
    });
  });
}

PyObject* RegisteredAttribute(PyObject* self, PyObject* name) {
  return Boundary(StateOf(self), OpIn(self)->name, [&] {
    Value value;
    Check(api->attribute_get(OpIn(self), std::string(TextOf(name)).c_str(), value.Out()));
    return ToPython(StateOf(self), *value);
  });
}

PyObject* Repr(PyObject* self) { return PyUnicode_FromFormat("<operator %s>", OpIn(self)->name); }
PyObject* Str(PyObject* self) { return PyUnicode_FromString(OpIn(self)->name); }

// `add.out` is the operator of that name.
PyObject* GetAttribute(PyObject* self, PyObject* name) {
  PyObject* found = PyObject_GenericGetAttr(self, name);
  if (found != nullptr || !PyErr_ExceptionMatches(PyExc_AttributeError)) return found;
  PyErr_Clear();
  return Boundary(StateOf(self), OpIn(self)->name, [&] {
    const KrOp* form = api->op_find(Concat(OpIn(self)->name, ".", TextOf(name)).c_str());
    if (form != nullptr) return ToPython(StateOf(self), kr_op(form));
    return PyRef::Adopt(PyErr_Format(PyExc_AttributeError, "%R has no attribute %R", self, name));
  });
}

PyObject* CallFunction(PyObject* self, PyObject* const* args, Py_ssize_t count,
                       PyObject* keywords) {
  State& state = StateOf(self);
  return Boundary(state, OpIn(self)->name, [&]() __attribute__((always_inline)) {
    return CallQuickly(state, OpIn(self), nullptr, {args, count, keywords}, Positions::kAsInSchema);
  });
}

// Before Python 3.12 the limited API gives a type no quicker way to be called than this one.
PyObject* CallWithTuple(PyObject* self, PyObject* args, PyObject* keywords) {
  return Boundary(StateOf(self), OpIn(self)->name, [&] {
    // A mode's `op(*args, **kwargs)` usually has an empty dictionary.
    if (Py_SIZE(args) <= KR_MAX_ARGS && (keywords == nullptr || PyDict_Size(keywords) == 0)) {
      PyObject* objects[KR_MAX_ARGS];
      for (Py_ssize_t i = 0; i < Py_SIZE(args); ++i) objects[i] = PyTuple_GetItem(args, i);
      return CallQuickly(StateOf(self), OpIn(self), nullptr, {objects, Py_SIZE(args), nullptr},
                         Positions::kAll);
    }
    std::vector<PyObject*> objects(Py_SIZE(args));
    for (Py_ssize_t i = 0; i < Py_SIZE(args); ++i) objects[i] = PyTuple_GetItem(args, i);
    PyRef names;
    PyRef values;
    if (keywords != nullptr) {
      names = PyRef::Adopt(PySequence_Tuple(keywords));
      values = PyRef::Adopt(PyDict_Values(keywords));
      for (Py_ssize_t i = 0; i < Py_SIZE(values.get()); ++i) {
        objects.push_back(PyList_GetItem(values.get(), i));
      }
    }
    return CallAsWritten(StateOf(self), OpIn(self), nullptr,
                         {objects.data(), Py_SIZE(args), names.get()}, Positions::kAll);
  });
}

[[gnu::noinline]] PyObject* CallMethod(PyObject* self, PyObject* const* args, Py_ssize_t count,
                                       PyObject* keywords, size_t index) {
  State& state = StateOfTensor(self);
  const OperatorMethod& method = state.methods[index];
  return Boundary(state, method.op->name, [&]() __attribute__((always_inline)) {
    return CallQuickly(state, method.op, self, {args, count, keywords}, method.positions);
  });
}

// A C method is not told which one it is, so each needs an entry point of its own.
constexpr auto kMethodEntries = []<size_t... kIndex>(std::index_sequence<kIndex...>) {
  return std::array<FastFunction, sizeof...(kIndex)>{
      [](PyObject* self, PyObject* const* args, Py_ssize_t count, PyObject* keywords) {
        return CallMethod(self, args, count, keywords, kIndex);
      }...};
}(std::make_index_sequence<kMaxOperatorMethods>());

// What `inspect.signature` reads: "sum($self, /, axis=None, *, out=None)".
std::string Signature(const char* name, const KrSchema& schema, int first, bool variadic) {
  std::string text = Concat(name, "($self, /");
  bool keyword_only = false;
  const auto append = [&](std::string_view parameter, bool by_keyword) {
    if (by_keyword && !std::exchange(keyword_only, true)) text += ", *";
    text += Concat(", ", parameter);
  };
  for (int i = first; i < schema.num_args; ++i) {
    const KrParam& param = schema.args[i];
    if (variadic && i == 1) {
      append(Concat("*", param.name), false);
      keyword_only = true;
      continue;
    }
    append(param.name, (param.flags & KR_PARAM_KEYWORD) != 0);
    if ((param.flags & KR_PARAM_DEFAULT) != 0) text += "=" + FormatValue(param.default_value);
  }
  if (schema.out != nullptr) append("out=None", true);
  return text + ")\n--\n\n";
}

PyMethodDef* Define(State& state, const char* name, const std::string& doc, FastFunction function) {
  Definition& definition = state.definitions.emplace_back(Definition{name, doc, {}});
  definition.method = FastMethod(definition.name.c_str(), function, definition.doc.c_str());
  return &definition.method;
}

// The `__self__` of a function. Python pickles a built-in function as an attribute of that, so it
// is pickled as the function's module.
struct FunctionOwner {
  HandleObject op;
  PyObject* module_name;
  // A shortcut's Python function, or null. It is weak, since this type takes no part in collection.
  PyObject* general;
};

PyObject*& GeneralIn(PyObject* self) { return reinterpret_cast<FunctionOwner*>(self)->general; }

PyObject* CallShortcut(PyObject* self, PyObject* const* args, Py_ssize_t count,
                       PyObject* keywords) {
  State& state = StateOf(self);
  const Py_ssize_t named = keywords != nullptr ? Py_SIZE(keywords) : 0;
  const auto is_plain = [&](PyObject* x) {
    return Py_IS_TYPE(x, state.tensor_type) || x == Py_None;
  };
  if (std::all_of(args, args + count + named, is_plain)) {
    return CallFunction(self, args, count, keywords);
  }
  return Boundary(state, OpIn(self)->name, [&] {
    const PyRef general = PyRef::Adopt(PyObject_CallNoArgs(GeneralIn(self)));
    const PyRef in_order = NewTuple(count, [&](Py_ssize_t i) { return PyRef::Share(args[i]); });
    const PyRef by_name = named > 0 ? PyRef::Adopt(PyDict_New()) : PyRef();
    for (Py_ssize_t i = 0; i < named; ++i) {
      Checked(PyDict_SetItem(by_name.get(), PyTuple_GetItem(keywords, i), args[count + i]));
    }
    return PyRef::Adopt(PyObject_Call(general.get(), in_order.get(), by_name.get()));
  });
}

PyObject*& ModuleNameIn(PyObject* self) {
  return reinterpret_cast<FunctionOwner*>(self)->module_name;
}

PyObject* ReduceOwner(PyObject* self, PyObject* /*unused*/) {
  return Boundary(StateOf(self), "pickle", [&] {
    const PyRef importlib = PyRef::Adopt(PyImport_ImportModule("importlib"));
    const PyRef import = PyRef::Adopt(PyObject_GetAttrString(importlib.get(), "import_module"));
    return PyRef::Adopt(Py_BuildValue("O(O)", import.get(), ModuleNameIn(self)));
  });
}

void DeallocOwner(PyObject* self) {
  Py_CLEAR(ModuleNameIn(self));
  Py_CLEAR(GeneralIn(self));
  DeallocHandle(self);
}

void AddOwnerType(PyObject* module) {
  static PyMethodDef methods[] = {{"__reduce__", ReduceOwner, METH_NOARGS, nullptr}, {}};
  PyType_Slot slots[] = {Slot(Py_tp_dealloc, DeallocOwner), {Py_tp_methods, methods}, {}};
  AddType(module, "keyrail._core._Function", sizeof(FunctionOwner), slots);
}

PyRef NewOwner(State& state, const KrOp* op, PyObject* module_name) {
  const PyRef type =
      PyRef::Adopt(PyObject_GetAttrString(PyType_GetModule(state.operator_type), "_Function"));
  PyRef self = PyRef::Adopt(PyType_GenericAlloc(reinterpret_cast<PyTypeObject*>(type.get()), 0));
  auto& owner = *reinterpret_cast<FunctionOwner*>(self.get());
  owner.op.value = kr_op(op);
  owner.op.state = &state;
  owner.module_name = Py_NewRef(module_name);
  return self;
}

// Broken into lines, since `help` prints it as it is.
std::string DocOf(const KrSchema& schema) {
  constexpr size_t kWidth = 80;
  if (schema.doc == nullptr) return schema.origin != nullptr ? DocOf(SchemaOf(schema.origin)) : "";
  std::string doc = schema.doc;
  for (size_t start = 0; start + kWidth < doc.size();) {
    const size_t space = doc.rfind(' ', start + kWidth);
    if (space == std::string::npos || space < start) break;
    doc[space] = '\n';
    start = space + 1;
  }
  return doc;
}

}  // namespace

uint64_t TagNamed(std::string_view name) { return uint64_t{1} << IndexOf(kTagNames, name); }
KrRole RoleNamed(std::string_view name) { return IndexOf(kRoleNames, name); }

void AddOperatorType(State& state, PyObject* module) {
  static PyGetSetDef properties[] = {
      Property<HandleObject, Name>("name", "Such as 'add', 'add.out' or 'demo::square'."),
      Property<HandleObject, Schema>("schema", "Its arguments and results, as text."),
      Property<HandleObject, Doc>("doc", "What it does, or None."),
      Property<HandleObject, Plugin>("plugin", "The plugin that defines it, or None."),
      Property<HandleObject, Tags>("tags", "What modes know of it, such as 'pointwise'."),
      Property<HandleObject, Tagged<KR_OP_MUTATES>>("mutates", "Whether it changes an argument."),
      Property<HandleObject, Tagged<KR_OP_VIEW>>("is_view", "Whether it gives a view."),
      Property<HandleObject, Parameters>("parameters", "The names of its arguments, in order."),
      Property<HandleObject, Kernels>("kernels", "(role, device or key, plugin) for each kernel."),
      {},
  };
  static PyMethodDef methods[] = {
      {"attribute", RegisteredAttribute, METH_O,
       "attribute($self, name, /)\n--\n\nWhat a plugin has attached under this name, or None."},
      {},
  };
  PyType_Slot slots[] = {
      {Py_tp_doc, const_cast<char*>("An operator of the registry. Find one in `keyrail.ops`.")},
      Slot(Py_tp_dealloc, DeallocHandle),
      Slot(Py_tp_repr, Repr),
      Slot(Py_tp_str, Str),
      Slot(Py_tp_call, CallWithTuple),
      Slot(Py_tp_getattro, GetAttribute),
      {Py_tp_getset, properties},
      {Py_tp_methods, methods},
      {},
  };
  state.operator_type = AddType(module, "keyrail.Operator", sizeof(HandleObject), slots);
  AddOwnerType(module);
}

PyRef NewFunction(State& state, const KrOp* op, PyObject* module_name) {
  const KrSchema& schema = SchemaOf(op);
  const std::string text = Signature(op->name, schema, 0, false) + DocOf(schema);
  return PyRef::Adopt(PyCFunction_NewEx(Define(state, op->name, text, CallFunction),
                                        NewOwner(state, op, module_name).get(), module_name));
}

PyRef NewShortcut(State& state, const KrOp* op, PyObject* module_name, PyObject* general) {
  const PyRef doc = PyRef::Adopt(PyObject_GetAttrString(general, "__doc__"));
  std::string text = Signature(op->name, SchemaOf(op), 0, false);
  if (doc.get() != Py_None) text += TextOf(doc.get());
  const PyRef owner = NewOwner(state, op, module_name);
  GeneralIn(owner.get()) = PyRef::Adopt(PyWeakref_NewRef(general, nullptr)).Release();
  return PyRef::Adopt(
      PyCFunction_NewEx(Define(state, op->name, text, CallShortcut), owner.get(), module_name));
}

void AddTensorMethod(State& state, const KrOp* op, const char* name, bool variadic) {
  const KrSchema& schema = SchemaOf(op);
  if (schema.num_args == 0) Fail(KR_ERROR_TYPE, op->name, " takes no tensor");
  if (state.num_methods == kMaxOperatorMethods) Fail(KR_ERROR_RUNTIME, "too many tensor methods");
  if (variadic && (schema.num_args < 2 || (schema.args[1].flags & KR_PARAM_LIST) == 0)) {
    Fail(KR_ERROR_TYPE, "the second argument of ", op->name, " is not a list");
  }
  const int index = state.num_methods++;
  state.methods[index] = {op, variadic ? Positions::kSpread : Positions::kAsInSchema};
  const std::string doc = Signature(name, schema, 1, variadic) +
                          (schema.form == KR_FORM_IN_PLACE ? "In place. " : "") + DocOf(schema);
  const PyRef method = PyRef::Adopt(
      PyDescr_NewMethod(state.tensor_type, Define(state, name, doc, kMethodEntries[index])));
  Checked(
      PyObject_SetAttrString(reinterpret_cast<PyObject*>(state.tensor_type), name, method.get()));
}

}  // namespace keyrail::python
