// From Python objects to the borrowed values of one call.
#pragma once

#include <array>
#include <span>
#include <vector>

#include "python_bridge/values/objects.h"

namespace keyrail::python {

inline bool Accepts(uint32_t tags, KrTag tag) { return ((tags >> tag) & 1) != 0; }

inline constexpr KrParam kAnyValue = {.name = "value", .type = KR_TYPE_ANY};

// False unless it is a plain int that fits 64 bits.
[[gnu::always_inline]] inline bool ConvertSmallInteger(PyObject* object, KrValue& value) {
  if (!PyLong_CheckExact(object)) return false;
  int overflow;
  value = kr_int(PyLong_AsLongLongAndOverflow(object, &overflow));
  return overflow == 0;
}

// The commonest cases, which need no storage: a tensor, a float, and such an int.
[[gnu::always_inline]] inline bool ConvertQuickly(const State& state, PyObject* object,
                                                  KrValue& value) {
  if (Py_TYPE(object) != state.tensor_type) {
    if (PyFloat_CheckExact(object)) {
      value = kr_float(PyFloat_AsDouble(object));
      return true;
    }
    if (PyLong_CheckExact(object)) return ConvertSmallInteger(object, value);
    if (!IsTensor(state, object)) return false;
  }
  value = kr_tensor(TensorIn(object));
  return true;
}

// The limited API's own way to read a slice would turn a symbol into a number.
void FindSliceFields(State& state);
inline PyObject* SliceField(const State& state, PyObject* slice, int index) {
  return *reinterpret_cast<PyObject**>(reinterpret_cast<char*>(slice) + state.slice_fields[index]);
}

// `x[0:n:1]` and `x[:n]` are one call to a mode.
inline void DropSliceDefaults(KrValue* parts) {
  if (parts[2].tag == KR_INT && parts[2].as.i == 1) parts[2] = kr_none();
  const bool up = parts[2].tag == KR_NONE || (parts[2].tag == KR_INT && parts[2].as.i > 0);
  if (up && parts[0].tag == KR_INT && parts[0].as.i == 0) parts[0] = kr_none();
}

// Fills in the start, stop and step. False unless each is None or a plain int.
[[gnu::always_inline]] inline bool UnpackSlice(const State& state, PyObject* slice,
                                               KrValue* parts) {
  for (int i = 0; i < 3; ++i) {
    PyObject* part = SliceField(state, slice, i);
    parts[i] = kr_none();
    if (part != Py_None && !ConvertSmallInteger(part, parts[i])) return false;
  }
  DropSliceDefaults(parts);
  return true;
}

// A Python int as a KR_INT or a KR_UINT, or none if it fits neither.
KrValue IntegerValue(PyObject* integer);

// Holds whatever the converted values point to. The objects passed to it must outlive it.
class Converter {
 public:
  // Lists and NumPy arrays become tensors that can join `neighbours`, the call's other arguments.
  explicit Converter(State& state, std::span<PyObject* const> neighbours = {})
      : state_(state), neighbours_(neighbours) {}

  KrValue Convert(PyObject* object, const KrParam& param) {
    KrValue value;
    if (ConvertQuickly(state_, object, value) && Accepts(param.tags, value.tag)) return value;
    return ConvertSlowly(object, param);
  }

  // For a list parameter whose items were passed one by one.
  KrValue ConvertItems(std::span<PyObject* const> objects, const KrParam& param);

  // An integer, a slice, an ellipsis or None. False for anything else.
  bool ConvertIndex(PyObject* object, KrValue& value);

  // An int that is too large for 64 bits travels as a float. Refuses it unless the arithmetic is
  // inexact anyway.
  void CheckHugeIntegers(std::span<const KrValue> args) const {
    if (huge_integer_ != nullptr) [[unlikely]] {
      RequireInexact(args);
    }
  }

  KrValue* Allocate(size_t count) {
    if (count > kRoom - used_) return AllocateOnHeap(count);
    return room_ + std::exchange(used_, used_ + count);
  }

 private:
  static constexpr size_t kRoom = 64;

  KrValue ConvertSlowly(PyObject* object, const KrParam& param);
  KrValue ConvertList(PyObject* object, const KrParam& param);
  KrValue ConvertItem(PyObject* object, const KrParam& param);
  KrValue ConvertAny(PyObject* object, int depth);
  KrValue ConvertNumber(PyObject* number);
  KrValue ConvertArray(PyObject* object, const KrParam& param);
  KrValue ConvertSlice(PyObject* slice);
  KrValue ConvertSliceExactly(PyObject* slice);
  KrValue ConvertInteger(PyRef integer);
  void RequireInexact(std::span<const KrValue> args) const;
  KrValue* AllocateOnHeap(size_t count);
  PyObject* Keep(PyRef object) { return kept_.emplace_back(std::move(object)).get(); }
  PyObject* Snapshot(PyObject* sequence);

  State& state_;
  std::span<PyObject* const> neighbours_;
  PyObject* huge_integer_ = nullptr;
  std::vector<PyRef> kept_;
  size_t used_ = 0;
  KrValue room_[kRoom];
};

// The arguments of a METH_FASTCALL | METH_KEYWORDS function.
struct CallArguments {
  PyObject* const* objects;  // The positional ones, then the values of the keywords.
  Py_ssize_t num_positional;
  PyObject* keywords;  // A tuple of names, or null.

  Py_ssize_t num_keywords() const { return keywords != nullptr ? Py_SIZE(keywords) : 0; }
  std::string_view keyword(Py_ssize_t i) const { return TextOf(PyTuple_GetItem(keywords, i)); }
};

// Converts positional arguments that need no checks beyond their types, and nothing kept alive.
class QuickArguments {
 public:
  // False for any other call, a wrong one included: Converter then decides.
  [[gnu::always_inline]] bool Convert(const State& state, const KrSchema& schema, PyObject* self,
                                      const CallArguments& call, Positions positions) {
    const KrParam* param = schema.args;
    const KrParam* const end = param + schema.num_args;
    KrValue* value = values_;
    if (self != nullptr) {
      *value++ = kr_tensor(TensorIn(self));
      ++param;
    }
    Py_ssize_t taken = 0;
    if (positions == Positions::kSpread && call.num_positional > 1) {
      taken = call.num_positional;
      if (!ConvertIntegers(taken, [&](int i) { return call.objects[i]; }, *value++)) return false;
      ++param;
    }
    for (; taken < call.num_positional; ++taken, ++param, ++value) {
      if (param == end || (param->flags & KR_PARAM_KEYWORD) != 0 ||
          !ConvertOne(state, call.objects[taken], *param, *value)) {
        return false;
      }
    }
    for (; param != end; ++param) {
      if ((param->flags & KR_PARAM_DEFAULT) == 0) return false;
      *value++ = param->default_value;
    }
    return true;
  }

  const KrValue* values() const { return values_; }

 private:
  [[gnu::always_inline]] bool ConvertOne(const State& state, PyObject* object, const KrParam& param,
                                         KrValue& value) {
    if ((param.flags & KR_PARAM_LIST) == 0) {
      return ConvertQuickly(state, object, value) && Accepts(param.tags, value.tag);
    }
    if (param.type != KR_TYPE_INT && param.type != KR_TYPE_SYM_INT) return false;
    if (!PyTuple_CheckExact(object)) return ConvertIntegers(1, [&](int) { return object; }, value);
    return ConvertIntegers(
        Py_SIZE(object), [&](int i) { return PyTuple_GetItem(object, i); }, value);
  }

  template <typename Item>
  [[gnu::always_inline]] bool ConvertIntegers(Py_ssize_t count, Item&& item, KrValue& list) {
    if (count > std::ssize(integers_) || std::exchange(integers_used_, true)) return false;
    for (int i = 0; i < count; ++i) {
      if (!ConvertSmallInteger(item(i), integers_[i])) return false;
    }
    list = kr_list(integers_, count);
    return true;
  }

  KrValue values_[KR_MAX_ARGS];
  KrValue integers_[8];
  bool integers_used_ = false;
};

// Matches arguments to `names`, of which the first `max_positional` may be passed by position and
// the first `num_required` must be passed. The others default to None.
void Bind(const CallArguments& call, std::span<const char* const> names, int num_required,
          int max_positional, PyObject** bound);

template <size_t N>
std::array<PyObject*, N> Bind(const CallArguments& call, const char* const (&names)[N],
                              int num_required, int max_positional) {
  std::array<PyObject*, N> bound{};
  Bind(call, names, num_required, max_positional, bound.data());
  return bound;
}

[[noreturn]] void FailTooManyArguments(Py_ssize_t allowed, Py_ssize_t given);
[[noreturn]] void FailKeyword(std::string_view keyword, bool repeated);
[[noreturn]] void FailMissingArgument(const char* name);

}  // namespace keyrail::python
