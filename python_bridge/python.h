// Owned references to Python objects, and Python's errors as a C++ exception.
#pragma once

#include <Python.h>
#include <unistd.h>

#include <exception>
#include <string>
#include <string_view>
#include <utility>

namespace keyrail::python {

// Thrown while Python's error indicator is set.
class PythonError : public std::exception {};

[[noreturn, gnu::cold, gnu::noinline]] inline void ThrowPythonError() { throw PythonError(); }

// For the functions of the C API that fail with a negative number.
template <typename T>
T Checked(T status) {
  if (status < 0) ThrowPythonError();
  return status;
}

// Runs a C call that may take the GIL. Once the interpreter is finalizing, Python ends a daemon
// thread there by unwinding it, which would run our destructors without the GIL: park it instead.
template <typename Body>
[[gnu::always_inline]] inline auto ParkIfEnded(Body&& body) {
  struct Parker {
    bool returned = false;
    ~Parker() {
      while (!returned) pause();
    }
  } parker;
  if constexpr (std::is_void_v<decltype(body())>) {
    body();
    parker.returned = true;
  } else {
    auto result = body();
    parker.returned = true;
    return result;
  }
}

class PyRef {
 public:
  PyRef() = default;
  PyRef(PyRef&& other) noexcept : object_(other.Release()) {}
  PyRef& operator=(PyRef other) noexcept {
    std::swap(object_, other.object_);
    return *this;
  }
  ~PyRef() { Py_XDECREF(object_); }

  // Takes the result of a call, and throws if the call failed.
  static PyRef Adopt(PyObject* owned) {
    if (owned == nullptr) [[unlikely]] {
      ThrowPythonError();
    }
    return PyRef(owned);
  }
  // The same, but gives an empty reference if the call raised `tolerated`.
  static PyRef AdoptUnless(PyObject* owned, PyObject* tolerated) {
    if (owned != nullptr || !PyErr_ExceptionMatches(tolerated)) return Adopt(owned);
    PyErr_Clear();
    return {};
  }
  static PyRef Share(PyObject* borrowed) {
    Py_INCREF(borrowed);
    return PyRef(borrowed);
  }

  PyObject* get() const { return object_; }
  explicit operator bool() const { return object_ != nullptr; }
  PyObject* Release() { return std::exchange(object_, nullptr); }

 private:
  explicit PyRef(PyObject* owned) : object_(owned) {}

  PyObject* object_ = nullptr;
};

inline PyRef None() { return PyRef::Share(Py_None); }
inline PyRef NewBool(bool truth) { return PyRef::Share(truth ? Py_True : Py_False); }
inline PyRef NewInt(int64_t number) { return PyRef::Adopt(PyLong_FromLongLong(number)); }
inline PyRef NewString(std::string_view text) {
  return PyRef::Adopt(PyUnicode_DecodeUTF8(text.data(), text.size(), "surrogateescape"));
}
inline PyRef NewStringOrNone(const char* text) {
  return text != nullptr ? NewString(text) : None();
}

// A tuple, or a list, whose item i is the PyRef `make(i)`.
template <typename Make>
PyRef NewTuple(Py_ssize_t size, Make&& make) {
  PyRef tuple = PyRef::Adopt(PyTuple_New(size));
  for (Py_ssize_t i = 0; i < size; ++i) PyTuple_SetItem(tuple.get(), i, make(i).Release());
  return tuple;
}
template <typename Make>
PyRef NewList(Py_ssize_t size, Make&& make) {
  PyRef list = PyRef::Adopt(PyList_New(size));
  for (Py_ssize_t i = 0; i < size; ++i) PyList_SetItem(list.get(), i, make(i).Release());
  return list;
}

// The UTF-8 of a str, which lasts as long as the str.
inline std::string_view TextOf(PyObject* text) {
  Py_ssize_t size = 0;
  const char* chars = PyUnicode_AsUTF8AndSize(text, &size);
  if (chars == nullptr) ThrowPythonError();
  return {chars, static_cast<size_t>(size)};
}

inline bool IsListOrTuple(PyObject* object) {
  return PyTuple_Check(object) || PyList_Check(object);
}

// Borrowed, from a list or a tuple.
inline PyObject* ItemAt(PyObject* sequence, Py_ssize_t i) {
  return PyList_Check(sequence) ? PyList_GetItem(sequence, i) : PyTuple_GetItem(sequence, i);
}

// Empty if there is no such attribute.
inline PyRef FindAttribute(PyObject* object, const char* name) {
  return PyRef::AdoptUnless(PyObject_GetAttrString(object, name), PyExc_AttributeError);
}

inline std::string TypeName(PyObject* object) {
  return std::string(TextOf(PyRef::Adopt(PyType_GetName(Py_TYPE(object))).get()));
}

template <typename Function>
PyType_Slot Slot(int id, Function* function) {
  return {id, reinterpret_cast<void*>(function)};
}

using FastFunction = PyObject* (*)(PyObject*, PyObject* const*, Py_ssize_t, PyObject*);

inline PyMethodDef FastMethod(const char* name, FastFunction function, const char* doc) {
  return {name, reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(function)),
          METH_FASTCALL | METH_KEYWORDS, doc};
}

}  // namespace keyrail::python
