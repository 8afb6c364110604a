#include "python_bridge/call/arguments.h"

#include <structmember.h>

#include <algorithm>

#include "libs/contracts/autograd.h"
#include "python_bridge/call/call.h"
#include "python_bridge/interop/asarray.h"
#include "python_bridge/values/symbols.h"

namespace keyrail::python {
namespace {

constexpr int kMaxNesting = 200;
constexpr std::string_view kSliceFields[] = {"start", "stop", "step"};

const char* Describe(const KrParam& param) {
  // clang-format off
  switch (param.type) {
    case KR_TYPE_TENSOR: return "a tensor";
    case KR_TYPE_OPERAND: return "a tensor or a number";
    case KR_TYPE_SCALAR: return "a number";
    case KR_TYPE_FLOAT: return "a real number";
    case KR_TYPE_BOOL: return "True or False";
    case KR_TYPE_STRING: return "a string";
    case KR_TYPE_INDEX: return "an integer, a slice, an ellipsis or None";
    case KR_TYPE_OP: return "an operator of kr.ops";
    case KR_TYPE_OBJECT: return "a plugin's object";
    default: return "an integer";
  }
  // clang-format on
}

[[noreturn]] void FailType(PyObject* object, const KrParam& param) {
  Fail(KR_ERROR_TYPE, (param.flags & KR_PARAM_LIST) != 0 ? "each item of '" : "'", param.name,
       "' must be ", Describe(param), ", not ", Quote(object));
}

// The int or the SymInt that an object stands for, or nothing. A bool is not one.
PyRef AsInteger(State& state, PyObject* object) {
  if (const KrValue* symbol = SymbolIn(state, object)) {
    return symbol->tag == KR_SYM_INT ? PyRef::Share(object) : PyRef();
  }
  if (IsTensor(state, object)) {
    const KrTensor* tensor = TensorIn(object);
    return RankOf(tensor) == 0 && IsInteger(DTypeOf(tensor)) ? Call(state, "item"_op, tensor)
                                                             : PyRef();
  }
  if (PyBool_Check(object) || !PyIndex_Check(object)) return {};
  return PyRef::AdoptUnless(PyNumber_Index(object), PyExc_TypeError);
}

const KrDevice* FirstDevice(const State& state, std::span<PyObject* const> objects) {
  for (PyObject* object : objects) {
    if (object == nullptr) continue;
    if (IsTensor(state, object)) return TensorIn(object)->device;
    for (Py_ssize_t i = 0; IsListOrTuple(object) && i < Py_SIZE(object); ++i) {
      PyObject* item = ItemAt(object, i);
      if (IsTensor(state, item)) return TensorIn(item)->device;
    }
  }
  return api->device_default();
}

}  // namespace

KrValue IntegerValue(PyObject* integer) {
  int overflow = 0;
  const int64_t number = PyLong_AsLongLongAndOverflow(integer, &overflow);
  if (overflow == 0) return kr_int(number);
  const uint64_t large = PyLong_AsUnsignedLongLong(integer);
  if (PyErr_Occurred() == nullptr) return kr_uint(large);
  PyErr_Clear();
  return kr_none();
}

void FindSliceFields(State& state) {
  const auto* member = static_cast<PyMemberDef*>(PyType_GetSlot(&PySlice_Type, Py_tp_members));
  for (; member != nullptr && member->name != nullptr; ++member) {
    const auto index = std::ranges::find(kSliceFields, member->name) - kSliceFields;
    if (index < 3) state.slice_fields[index] = member->offset;
  }
  if (std::ranges::count(state.slice_fields, 0) > 0) {
    Fail(KR_ERROR_RUNTIME, "this Python's slices have no start, stop and step members");
  }
}

KrValue* Converter::AllocateOnHeap(size_t count) {
  if (count > UINT32_MAX) Fail(KR_ERROR_VALUE, "a list of ", count, " items is too long");
  const auto bytes = static_cast<Py_ssize_t>(count * sizeof(KrValue));
  return reinterpret_cast<KrValue*>(
      PyByteArray_AsString(Keep(PyRef::Adopt(PyByteArray_FromStringAndSize(nullptr, bytes)))));
}

// A list could lose its items to another thread while the call runs without the GIL.
PyObject* Converter::Snapshot(PyObject* sequence) {
  return PyTuple_CheckExact(sequence) ? sequence : Keep(PyRef::Adopt(PySequence_Tuple(sequence)));
}

KrValue Converter::ConvertSlowly(PyObject* object, const KrParam& param) {
  if (object == Py_None && (param.flags & KR_PARAM_OPTIONAL) != 0) return kr_none();
  if ((param.flags & KR_PARAM_LIST) != 0) return ConvertList(object, param);
  return ConvertItem(object, param);
}

KrValue Converter::ConvertList(PyObject* object, const KrParam& param) {
  if (!PyTuple_CheckExact(object) && !PyList_CheckExact(object)) {
    const bool of_integers = param.type == KR_TYPE_INT || param.type == KR_TYPE_SYM_INT;
    const bool is_sequence = PySequence_Check(object) && !PyUnicode_Check(object);
    // One integer stands for a list of one, as in `axis=0`.
    if (of_integers && !is_sequence) return ConvertItems({&object, 1}, param);
    if (PyObject* integer = of_integers ? Keep(AsInteger(state_, object)) : nullptr) {
      return ConvertItems({&integer, 1}, param);
    }
    if (!is_sequence) {
      Fail(KR_ERROR_TYPE, "'", param.name, "' must be a list or a tuple, not ", Quote(object));
    }
  }
  PyObject* tuple = Snapshot(object);
  const Py_ssize_t count = Py_SIZE(tuple);
  KrValue* items = Allocate(count);
  for (Py_ssize_t i = 0; i < count; ++i) {
    PyObject* item = PyTuple_GetItem(tuple, i);
    if (!ConvertQuickly(state_, item, items[i]) || !Accepts(param.item_tags, items[i].tag)) {
      items[i] = ConvertItem(item, param);
    }
  }
  return kr_list(items, static_cast<uint32_t>(count));
}

KrValue Converter::ConvertItems(std::span<PyObject* const> objects, const KrParam& param) {
  KrValue* items = Allocate(objects.size());
  for (size_t i = 0; i < objects.size(); ++i) {
    items[i] = ConvertItem(objects[i], param);
  }
  return ListValue({items, objects.size()});
}

KrValue Converter::ConvertItem(PyObject* object, const KrParam& param) {
  switch (param.type) {
    case KR_TYPE_TENSOR:
      return ConvertArray(object, param);
    case KR_TYPE_OPERAND:
      if (Classify(state_, object) == Source::kNumber) return ConvertNumber(object);
      return ConvertArray(object, param);
    case KR_TYPE_SCALAR:
    case KR_TYPE_FLOAT: {
      if (IsTensor(state_, object) && contracts::IsRecorded(TensorIn(object))) {
        Fail(KR_ERROR_TYPE, "'", param.name, "' is a number, so no gradient could reach ",
             Quote(object), ", which requires one; detach it");
      }
      PyObject* number = Keep(AsNumber(state_, object));
      if (number == nullptr) break;
      if (param.type == KR_TYPE_SCALAR) return ConvertNumber(number);
      if (PyComplex_Check(number)) break;
      return kr_float(ToDouble(number));
    }
    case KR_TYPE_SYM_INT:
    case KR_TYPE_INT: {
      PyRef integer = AsInteger(state_, object);
      if (!integer) break;
      if (param.type == KR_TYPE_INT) integer = Specialized(state_, integer.get());
      const KrValue value = ConvertInteger(std::move(integer));
      if (value.tag == KR_INT || value.tag == KR_SYM_INT) return value;
      Fail(param.type == KR_TYPE_INT ? KR_ERROR_OVERFLOW : KR_ERROR_VALUE, "'", param.name,
           "' cannot be as large as ", Quote(object));
    }
    case KR_TYPE_BOOL: {
      if (PyBool_Check(object)) return kr_bool(object == Py_True);
      PyRef number = AsNumber(state_, object);
      if (number) number = Specialized(state_, number.get());
      if (!number || !PyLong_Check(number.get())) break;
      return kr_bool(PyObject_IsTrue(number.get()));
    }
    case KR_TYPE_STRING:
      if (!PyUnicode_Check(object)) break;
      return ConvertAny(object, 0);
    case KR_TYPE_DTYPE:
      return kr_dtype(ToDType(object));
    case KR_TYPE_DEVICE:
      return kr_device(ToDevice(object));
    case KR_TYPE_INDEX:
      if (KrValue value; ConvertIndex(object, value)) return value;
      break;
    case KR_TYPE_OP:
    case KR_TYPE_OBJECT: {
      const KrValue* value = ValueInHandle(object);
      if (value == nullptr || !Accepts(param.tags | param.item_tags, value->tag)) break;
      return *value;
    }
    default:
      return ConvertAny(object, 0);
  }
  FailType(object, param);
}

KrValue Converter::ConvertArray(PyObject* object, const KrParam& param) {
  const Source source = Classify(state_, object);
  if (source == Source::kTensor) return kr_tensor(TensorIn(object));
  // A write to a converted copy would be lost.
  if (source == Source::kOther || (param.flags & KR_PARAM_MUTATED) != 0) FailType(object, param);
  ArrayRequest request = {.device = FirstDevice(state_, neighbours_)};
  if (source == Source::kNumPyScalar && param.type == KR_TYPE_OPERAND) {
    request.device = api->device_host();
  } else if (source == Source::kArray && request.device != api->device_default()) {
    request = {.stay = true};  // Only the default device draws arrays to itself.
  }
  return kr_tensor(TensorIn(Keep(AsArray(state_, object, request))));
}

KrValue Converter::ConvertInteger(PyRef integer) {
  const KrValue* symbol = SymbolIn(state_, integer.get());
  if (symbol == nullptr) return IntegerValue(integer.get());
  Keep(std::move(integer));
  return *symbol;
}

KrValue Converter::ConvertNumber(PyObject* number) {
  if (const KrValue* symbol = SymbolIn(state_, number)) return *symbol;
  if (PyBool_Check(number)) return kr_bool(number == Py_True);
  if (PyComplex_Check(number)) {
    auto* parts =
        new (Allocate(1)) double[2]{PyComplex_RealAsDouble(number), PyComplex_ImagAsDouble(number)};
    return kr_complex(parts);
  }
  if (PyLong_Check(number)) {
    if (const KrValue value = IntegerValue(number); value.tag != KR_NONE) return value;
    huge_integer_ = number;
  }
  return kr_float(ToDouble(number));
}

void Converter::RequireInexact(std::span<const KrValue> args) const {
  const auto is_inexact = [](const KrValue& arg) {
    return (arg.tag == KR_TENSOR && IsInexact(DTypeOf(arg.as.tensor))) ||
           (arg.tag == KR_DTYPE && IsInexact(static_cast<KrDType>(arg.as.i)));
  };
  if (std::ranges::none_of(args, is_inexact)) {
    Fail(KR_ERROR_OVERFLOW, Quote(huge_integer_), " does not fit in 64 bits");
  }
}

KrValue Converter::ConvertAny(PyObject* object, int depth) {
  if (KrValue value; ConvertQuickly(state_, object, value)) return value;
  if (object == Py_None) return kr_none();
  if (object == Py_Ellipsis) return kr_ellipsis();
  if (const KrValue* value = ValueInHandle(object)) return *value;
  if (PySlice_Check(object)) return ConvertSliceExactly(object);
  if (PyUnicode_Check(object)) {
    PyObject* bytes =
        Keep(PyRef::Adopt(PyUnicode_AsEncodedString(object, "utf-8", "surrogateescape")));
    if (Py_SIZE(bytes) > UINT32_MAX) Fail(KR_ERROR_VALUE, "a string is too long");
    return kr_string(PyBytes_AsString(bytes), static_cast<uint32_t>(Py_SIZE(bytes)));
  }
  if (IsListOrTuple(object)) {
    if (depth == kMaxNesting) Fail(KR_ERROR_VALUE, "lists are nested more than ", depth, " deep");
    PyObject* tuple = Snapshot(object);
    KrValue* items = Allocate(Py_SIZE(tuple));
    for (Py_ssize_t i = 0; i < Py_SIZE(tuple); ++i) {
      items[i] = ConvertAny(PyTuple_GetItem(tuple, i), depth + 1);
    }
    return kr_list(items, static_cast<uint32_t>(Py_SIZE(tuple)));
  }
  switch (Classify(state_, object)) {
    case Source::kNumber:
    case Source::kNumPyScalar:
      if (PyObject* number = Keep(AsNumber(state_, object))) return ConvertNumber(number);
      break;
    case Source::kArray:
      return kr_tensor(TensorIn(Keep(AsArray(state_, object, {}))));
    default:
      break;
  }
  Fail(KR_ERROR_TYPE, "cannot pass ", Quote(object), " to an operator");
}

bool Converter::ConvertIndex(PyObject* object, KrValue& value) {
  if (PySlice_Check(object)) {
    value = ConvertSlice(object);
  } else if (object == Py_None || object == Py_Ellipsis) {
    value = object == Py_None ? kr_none() : kr_ellipsis();
  } else if (!ConvertSmallInteger(object, value)) {
    PyRef integer = AsInteger(state_, object);
    if (!integer) return false;
    value = ConvertInteger(std::move(integer));
    if (value.tag != KR_INT && value.tag != KR_SYM_INT) {
      Fail(KR_ERROR_INDEX, "index ", Quote(object), " is out of range");
    }
  }
  return true;
}

KrValue Converter::ConvertSlice(PyObject* slice) {
  const KrValue exact = ConvertSliceExactly(slice);
  DropSliceDefaults(const_cast<KrValue*>(exact.as.items));
  return exact;
}

KrValue Converter::ConvertSliceExactly(PyObject* slice) {
  KrValue* parts = Allocate(3);
  for (int i = 0; i < 3; ++i) {
    PyObject* part = SliceField(state_, slice, i);
    parts[i] = kr_none();
    if (part == Py_None || ConvertSmallInteger(part, parts[i])) continue;
    PyRef integer = AsInteger(state_, part);
    if (!integer && !IsTensor(state_, part) && PyIndex_Check(part)) {  // A bool will do here.
      integer = PyRef::AdoptUnless(PyNumber_Index(part), PyExc_TypeError);
    }
    if (!integer) {
      Fail(KR_ERROR_TYPE, "a slice's ", kSliceFields[i], " must be an integer or None, not ",
           Quote(part));
    }
    parts[i] = SymbolIn(state_, integer.get()) != nullptr
                   ? ConvertInteger(std::move(integer))
                   : kr_int(PyNumber_AsSsize_t(integer.get(), nullptr));
  }
  return kr_slice(parts);
}

void FailTooManyArguments(Py_ssize_t allowed, Py_ssize_t given) {
  Fail(KR_ERROR_TYPE, "takes at most ", allowed, " positional argument", allowed == 1 ? "" : "s",
       ", but got ", given);
}

void FailKeyword(std::string_view keyword, bool repeated) {
  if (repeated) Fail(KR_ERROR_TYPE, "got two values for '", keyword, "'");
  const char* advice = "";
  if (keyword == "dim") advice = "; Keyrail says 'axis'";
  if (keyword == "keepdim") advice = "; Keyrail says 'keepdims'";
  if (keyword == "requires_grad") advice = "; call .requires_grad_() on the result";
  Fail(KR_ERROR_TYPE, "has no argument named '", keyword, "'", advice);
}

void FailMissingArgument(const char* name) {
  Fail(KR_ERROR_TYPE, "the argument '", name, "' is missing");
}

void Bind(const CallArguments& call, std::span<const char* const> names, int num_required,
          int max_positional, PyObject** bound) {
  if (call.num_positional > max_positional) {
    FailTooManyArguments(max_positional, call.num_positional);
  }
  for (Py_ssize_t i = 0; i < call.num_positional; ++i) bound[i] = call.objects[i];
  for (Py_ssize_t i = 0; i < call.num_keywords(); ++i) {
    const std::string_view keyword = call.keyword(i);
    const size_t place = std::find(names.begin(), names.end(), keyword) - names.begin();
    const bool known = place < names.size();
    if (!known || bound[place] != nullptr) FailKeyword(keyword, known);
    bound[place] = call.objects[call.num_positional + i];
  }
  for (int i = 0; i < std::ssize(names); ++i) {
    if (bound[i] != nullptr) continue;
    if (i < num_required) FailMissingArgument(names[i]);
    bound[i] = Py_None;
  }
}

}  // namespace keyrail::python
