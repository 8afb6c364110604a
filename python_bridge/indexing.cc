// `x[index]`, `x[index] = value`, `len(x)` and iteration.
#include <algorithm>

#include "python_bridge/asarray.h"
#include "python_bridge/call.h"
#include "python_bridge/tensor_slots.h"

namespace keyrail::python {
namespace {

constinit const Op kSlice("slice"), kGather("gather"), kCopyInto("copy_");
constexpr KrValue kWholeAxis[3] = {};

// An index: basic items, of which one may be a whole axis that stands in for an integer array.
class Index {
 public:
  Index(State& state, PyObject* key) : state_(state), converter_(state) {
    const bool is_tuple = !PySlice_Check(key) && !PyLong_CheckExact(key) && PyTuple_Check(key);
    count_ = is_tuple ? Py_SIZE(key) : 1;
    items_ = converter_.Allocate(count_);
    for (Py_ssize_t i = 0; i < count_; ++i) {
      PyObject* item = is_tuple ? PyTuple_GetItem(key, i) : key;
      if (!converter_.ConvertIndex(item, items_[i])) AddArray(item, i);
    }
  }

  PyRef Read(const KrTensor* x) {
    if (array_) [[unlikely]] {
      return Gather(x);
    }
    PyRef view = View(x);
    // One element is a copy, so that `x[0], x[1] = x[1], x[0]` swaps.
    const bool element = RankOf(TensorIn(view)) == 0 && Count(KR_INT, count_) == count_;
    return element ? Call(state_, kCopy, TensorIn(view)) : std::move(view);
  }

  void Write(const KrTensor* x, PyObject* source) {
    if (array_) {
      Fail(KR_ERROR_NOT_IMPLEMENTED, "writing through an array of indices is not supported yet");
    }
    const Source kind = Classify(state_, source);
    PyRef converted;
    if (kind == Source::kSequence) {
      converted = AsArray(state_, source, {.dtype = DTypeOf(x), .device = x->device});
    }
    const PyRef view = View(x);
    PyObject* const objects[] = {view.get(), converted ? converted.get() : source};
    CallInOrder(state_, kCopyInto.get(), objects);
  }

 private:
  PyRef View(const KrTensor* x) {
    return Call(state_, kSlice, x, kr_list(items_, static_cast<uint32_t>(count_)));
  }

  // How many of the first `end` items have the tag.
  Py_ssize_t Count(KrTag tag, Py_ssize_t end) const {
    return std::ranges::count(items_, items_ + end, tag, &KrValue::tag);
  }

  [[gnu::noinline]] void AddArray(PyObject* item, Py_ssize_t place) {
    const Source kind = Classify(state_, item);
    PyRef array;
    if (kind != Source::kOther) {
      array = AsArray(state_, item, {.stay = true});
      if (kind == Source::kSequence && TensorIn(array)->numel == 0) {
        array = AsArray(state_, item, {.dtype = KR_DTYPE_INT64, .stay = true});
      }
    }
    if (array && DTypeOf(TensorIn(array)) == KR_DTYPE_BOOL) {
      Fail(KR_ERROR_NOT_IMPLEMENTED, "indexing with booleans is not supported yet");
    }
    if (!array || !IsInteger(DTypeOf(TensorIn(array)))) {
      Fail(KR_ERROR_INDEX, "an index is made of integers, slices, an ellipsis, None and integer ",
           "arrays, not ", Quote(item));
    }
    if (array_) {
      Fail(KR_ERROR_NOT_IMPLEMENTED, "indexing with more than one array is not supported yet");
    }
    array_ = std::move(array);
    array_place_ = place;
    items_[place] = kr_slice(kWholeAxis);
  }

  [[gnu::noinline]] PyRef Gather(const KrTensor* x) {
    if (IsHost(TensorIn(array_)->device)) {
      array_ = AsArray(state_, array_.get(), {.device = x->device});
    }
    const auto is_whole = [](const KrValue& item) {
      return item.tag == KR_ELLIPSIS || Identical(item, kr_slice(kWholeAxis));
    };
    const Py_ssize_t ellipses = Count(KR_ELLIPSIS, count_);
    const Py_ssize_t skipped = RankOf(x) - Count(KR_INT, count_) - Count(KR_SLICE, count_);
    PyRef view;
    if (skipped < 0 || ellipses > 1 || !std::all_of(items_, items_ + count_, is_whole)) {
      view = View(x);
      x = TensorIn(view);
    }
    const Py_ssize_t axis = Count(KR_SLICE, array_place_) + Count(KR_NONE, array_place_) +
                            Count(KR_ELLIPSIS, array_place_) * skipped;
    PyRef result = Call(state_, kGather, x, TensorIn(array_), axis);
    if (axis == 0 || IntegersAdjoinArray()) return result;

    // NumPy's rule: the array's axes come first.
    const int rank = RankOf(TensorIn(result));
    KrValue axes[KR_MAX_RANK];
    for (int i = 0; i < rank; ++i) axes[i] = kr_int(i);
    std::rotate(axes, axes + axis, axes + axis + RankOf(TensorIn(array_)));
    return Call(state_, kTranspose, TensorIn(result), kr_list(axes, rank));
  }

  bool IntegersAdjoinArray() const {
    Py_ssize_t first = array_place_;
    Py_ssize_t last = array_place_;
    while (first > 0 && items_[first - 1].tag == KR_INT) --first;
    while (last + 1 < count_ && items_[last + 1].tag == KR_INT) ++last;
    return last - first == Count(KR_INT, count_);
  }

  State& state_;
  KrValue* items_;
  Py_ssize_t count_;
  PyRef array_;
  Py_ssize_t array_place_ = 0;
  Converter converter_;
};

[[gnu::noinline]] PyRef Read(State& state, const KrTensor* x, PyObject* key) {
  return Index(state, key).Read(x);
}

PyObject* GetItem(PyObject* self, PyObject* key) {
  State& state = StateOfTensor(self);
  return Boundary(state, "getitem", [&] {
    if (PySlice_Check(key)) {  // The commonest index needs none of the machinery.
      KrValue parts[3];
      const KrValue slice = kr_slice(parts);
      if (UnpackSlice(key, parts)) return Call(state, kSlice, TensorIn(self), kr_list(&slice, 1));
      ClearBadSlice();
    }
    return Read(state, TensorIn(self), key);
  });
}

int SetItem(PyObject* self, PyObject* key, PyObject* value) {
  State& state = StateOfTensor(self);
  return Boundary(state, "setitem", [&] {
    if (value == nullptr) Fail(KR_ERROR_VALUE, "cannot delete elements of a tensor");
    Index(state, key).Write(TensorIn(self), value);
    return 0;
  });
}

Py_ssize_t Length(PyObject* self) {
  return Boundary(StateOfTensor(self), "len", [&]() -> Py_ssize_t {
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
