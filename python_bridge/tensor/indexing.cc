// `x[index]`, `x[index] = value`, `len(x)` and iteration.
#include <algorithm>
#include <vector>

#include "python_bridge/call/call.h"
#include "python_bridge/interop/asarray.h"
#include "python_bridge/tensor/questions.h"
#include "python_bridge/tensor/selection.h"
#include "python_bridge/tensor/tensor_slots.h"
#include "python_bridge/values/symbols.h"

namespace keyrail::python {
namespace {

// The items of an index into one tensor.
class Index {
 public:
  Index(State& state, const KrTensor* x, PyObject* key) : state_(state), x_(x), converter_(state) {
    const bool is_tuple = !PySlice_Check(key) && !PyLong_CheckExact(key) && PyTuple_Check(key);
    const size_t count = is_tuple ? Py_SIZE(key) : 1;
    items_ = {converter_.Allocate(count), count};
    for (Py_ssize_t i = 0; i < std::ssize(items_); ++i) {
      PyObject* item = is_tuple ? PyTuple_GetItem(key, i) : key;
      const bool has_axes = IsTensor(state, item) && RankOf(TensorIn(item)) > 0;
      if (has_axes || !converter_.ConvertIndex(item, items_[i])) items_[i] = ConvertArray(item);
    }
  }

  PyRef Read() {
    if (!is_basic_) [[unlikely]] {
      return ReadSelection(state_, x_, items_);
    }
    PyRef view = View();
    // One element is a copy, so that `x[0], x[1] = x[1], x[0]` swaps.
    const bool element = RankOf(TensorIn(view)) == 0 && std::ranges::all_of(items_, IsPosition);
    return element ? Call(state_, "copy"_op, TensorIn(view)) : std::move(view);
  }

  void Write(PyObject* source) {
    const Source kind = Classify(state_, source);
    PyRef converted;
    if (kind == Source::kSequence || (!is_basic_ && kind != Source::kNumber)) {
      const KrDType dtype = kind == Source::kSequence ? DTypeOf(x_) : KR_DTYPE_NONE;
      converted = AsArray(state_, source, {.dtype = dtype, .device = x_->device});
      source = converted.get();
    }
    if (!is_basic_) return WriteSelection(state_, x_, items_, source);
    const PyRef view = View();
    PyObject* const objects[] = {view.get(), source};
    CallInOrder(state_, "copy_"_op.get(), objects);
  }

 private:
  PyRef View() { return Call(state_, "slice"_op, x_, ListValue(items_)); }

  [[gnu::noinline]] KrValue ConvertArray(PyObject* item) {
    is_basic_ = false;
    if (PyBool_Check(item)) return kr_bool(item == Py_True);
    if (const KrValue* symbol = SymbolIn(state_, item); symbol && symbol->tag == KR_SYM_BOOL) {
      return kr_bool(Guard(Condition(*symbol)));
    }
    const Source kind = Classify(state_, item);
    PyRef array;
    try {
      if (kind != Source::kOther) array = AsArray(state_, item, {.stay = true});
    } catch (const Error& error) {
      if (error.code() == KR_ERROR_OVERFLOW) {
        Fail(KR_ERROR_INDEX, "an index is out of range: ", error.what());
      }
      if (error.code() != KR_ERROR_TYPE) throw;
    }
    if (array && kind == Source::kSequence && TensorIn(array)->numel == 0) {
      array = AsArray(state_, item, {.dtype = KR_DTYPE_INT64, .stay = true});
    }
    if (!array || IsInexact(DTypeOf(TensorIn(array)))) {
      Fail(KR_ERROR_INDEX, "an index is made of integers, slices, an ellipsis, None, and arrays ",
           "of integers or bools, not ", Quote(item));
    }
    if (IsHost(TensorIn(array)->device)) {
      array = AsArray(state_, array.get(), {.device = x_->device});
    }
    return kr_tensor(TensorIn(arrays_.emplace_back(std::move(array))));
  }

  State& state_;
  const KrTensor* x_;
  std::span<KrValue> items_;
  bool is_basic_ = true;
  std::vector<PyRef> arrays_;
  Converter converter_;
};

[[gnu::noinline]] PyRef Read(State& state, const KrTensor* x, PyObject* key) {
  return Index(state, x, key).Read();
}

PyObject* GetItem(PyObject* self, PyObject* key) {
  State& state = StateOfTensor(self);
  return Boundary(state, "getitem", [&]() __attribute__((always_inline)) {
    if (PySlice_Check(key)) {  // The commonest index needs none of the machinery.
      KrValue parts[3];
      const KrValue slice = kr_slice(parts);
      if (UnpackSlice(state, key, parts)) {
        return Call(state, "slice"_op, TensorIn(self), kr_list(&slice, 1));
      }
    }
    return Read(state, TensorIn(self), key);
  });
}

int SetItem(PyObject* self, PyObject* key, PyObject* value) {
  State& state = StateOfTensor(self);
  return Boundary(state, "setitem", [&] {
    if (value == nullptr) Fail(KR_ERROR_VALUE, "cannot delete elements of a tensor");
    Index(state, TensorIn(self), key).Write(value);
    return 0;
  });
}

Py_ssize_t Length(PyObject* self) {
  return Boundary(StateOfTensor(self), "len", [&]() -> Py_ssize_t {
    NoteQuestion(TensorIn(self));
    if (RankOf(TensorIn(self)) == 0) Fail(KR_ERROR_TYPE, "a 0-d tensor has no first axis");
    return ShapeOf(TensorIn(self))[0].Specialize();
  });
}

// Iteration ends with an IndexError, which is raised here so that no mode sees a failed call.
PyObject* GetRow(PyObject* self, Py_ssize_t row) {
  const Py_ssize_t length = Length(self);
  if (length < 0) return nullptr;
  if (row < 0 || row >= length) {
    return PyErr_Format(PyExc_IndexError, "getitem: index %zd is out of range", row);
  }
  State& state = StateOfTensor(self);
  return Boundary(state, "getitem", [&] { return Read(state, TensorIn(self), NewInt(row).get()); });
}

PyObject* Iterate(PyObject* self) {
  if (RankOf(TensorIn(self)) > 0) return PySeqIter_New(self);
  return PyErr_Format(PyExc_TypeError, "iter: cannot iterate over a 0-d tensor");
}

}  // namespace

void AddIndexingSlots(std::vector<PyType_Slot>& slots) {
  slots.insert(slots.end(),
               {Slot(Py_mp_subscript, GetItem), Slot(Py_mp_ass_subscript, SetItem),
                Slot(Py_sq_length, Length), Slot(Py_sq_item, GetRow), Slot(Py_tp_iter, Iterate)});
}

}  // namespace keyrail::python
