// From Python objects to the borrowed values of one call.
#pragma once

#include <array>
#include <span>
#include <vector>

#include "python_bridge/objects.h"

namespace keyrail::python {

// The commonest cases, which need no storage: a tensor, a float, and an int that fits 64 bits.
[[gnu::always_inline]] inline bool ConvertQuickly(const State& state, PyObject* object,
                                                  KrValue& value) {
  if (IsTensor(state, object)) {
    value = kr_tensor(TensorIn(object));
  } else if (PyLong_CheckExact(object)) {
    int overflow = 0;
    value = kr_int(PyLong_AsLongLongAndOverflow(object, &overflow));
    return overflow == 0;
  } else if (PyFloat_CheckExact(object)) {
    value = kr_float(PyFloat_AsDouble(object));
  } else {
    return false;
  }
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
    if (ConvertQuickly(state_, object, value) && ((param.tags >> value.tag) & 1) != 0) return value;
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
