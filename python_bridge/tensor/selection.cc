#include "python_bridge/tensor/selection.h"

#include <algorithm>
#include <vector>

#include "python_bridge/call/call.h"

namespace keyrail::python {
namespace {

constexpr KrValue kWholeAxis[3] = {};

bool IsMask(const KrTensor* array) { return DTypeOf(array) == KR_DTYPE_BOOL; }
bool IsArray(const KrValue& item) { return item.tag == KR_TENSOR || item.tag == KR_BOOL; }

// How many axes of the tensor an item uses up, unless it is an ellipsis.
int AxesUsedBy(const KrValue& item) {
  if (item.tag == KR_TENSOR) return IsMask(item.as.tensor) ? RankOf(item.as.tensor) : 1;
  return IsPosition(item) || item.tag == KR_SLICE ? 1 : 0;
}

// Whether a slice, an ellipsis or None lies between two of the arrays and integers.
bool AreApart(std::span<const KrValue> items) {
  const auto picks = [](const KrValue& item) { return IsArray(item) || IsPosition(item); };
  const auto gap = std::find_if_not(std::ranges::find_if(items, picks), items.end(), picks);
  return std::any_of(gap, items.end(), picks);
}

// They were counted at the start, but other code may run during each call.
void CheckHasAxes(const KrTensor* x, int64_t count) {
  if (RankOf(x) < count) Fail(KR_ERROR_RUNTIME, "an in-place view changed it while it was indexed");
}

// An index, reduced to a view of the tensor and arrays for consecutive axes of that view.
class Selection {
 public:
  Selection(State& state, const KrTensor* x, std::span<const KrValue> items)
      : state_(state), view_(Wrap(state, Tensor::Share(const_cast<KrTensor*>(x)))) {
    int64_t unused = RankOf(x);
    for (const KrValue& item : items) unused -= AxesUsedBy(item);
    if (unused < 0) {
      Fail(KR_ERROR_INDEX, "too many indices for shape ", ShapeOf(x), ": ", RankOf(x) - unused,
           " axes are indexed");
    }
    if (std::ranges::count(items, KR_ELLIPSIS, &KrValue::tag) > 1) {
      Fail(KR_ERROR_INDEX, "an index can have only one ellipsis");
    }

    std::vector<KrValue> basic;
    std::vector<int64_t> axes;  // Of the view, that arrays index.
    int own_axis = 0;
    int64_t view_axis = 0;
    bool whole = true;
    for (const KrValue& item : items) {
      const int used = item.tag == KR_ELLIPSIS ? static_cast<int>(unused) : AxesUsedBy(item);
      if (IsArray(item)) {
        AddArray(item, x, own_axis);
        // A 0-d mask acts on a new axis.
        basic.insert(basic.end(), std::max(used, 1), used > 0 ? kr_slice(kWholeAxis) : kr_none());
        for (int i = 0; i < std::max(used, 1); ++i) axes.push_back(view_axis++);
      } else {
        basic.push_back(item);
        view_axis += item.tag == KR_ELLIPSIS ? used : (IsPosition(item) ? 0 : 1);
      }
      whole &= item.tag == KR_ELLIPSIS || Identical(basic.back(), kr_slice(kWholeAxis));
      own_axis += used;
    }
    if (!whole) view_ = Call(state, "slice"_op, x, ListValue(basic));
    axis_ = axes.front();
    if (AreApart(items)) MoveToFront(axes);
  }

  PyRef Read() {
    const KrTensor* first = TensorIn(arrays_[0]);
    if (arrays_.size() == 1 && !IsMask(first))
      return Call(state_, "gather"_op, view(), first, axis_);
    if (HasOneMask() && RankOf(first) == RankOf(view())) {
      return Call(state_, "masked_select"_op, view(), first);
    }
    const PyRef indices = Indices();
    if (Py_SIZE(indices.get()) == 1) {
      return Call(state_, "gather"_op, view(), TensorIn(PyList_GetItem(indices.get(), 0)), axis_);
    }
    return CallWith("index"_op, view_, indices, NewInt(axis_));
  }

  void Write(PyObject* source) {
    const PyRef values = PyRef::Share(source);
    if (HasOneMask()) {
      // If every selected slice gets the same values, nothing depends on how many there are.
      const int64_t after = RankOf(view()) - axis_ - RankOf(TensorIn(arrays_[0]));
      if (!IsTensor(state_, source) || RankOf(TensorIn(source)) <= after) {
        PyRef mask = std::move(arrays_[0]);
        for (int64_t i = 0; i < after; ++i) mask = Call(state_, "unsqueeze"_op, TensorIn(mask), -1);
        CallWith("masked_fill_"_op, view_, mask, values);
        return;
      }
    }
    CallWith("index_put_"_op, view_, Indices(), values, NewInt(axis_));
  }

 private:
  const KrTensor* view() const { return TensorIn(view_); }

  template <typename... Refs>
  PyRef CallWith(const Op& op, const Refs&... args) {
    PyObject* const objects[] = {args.get()...};
    return CallInOrder(state_, op.get(), objects);
  }

  void AddArray(const KrValue& item, const KrTensor* x, int axis) {
    if (item.tag == KR_BOOL) {  // It picks the new axis's one position, or none.
      arrays_.push_back(Call(state_, "zeros"_op, Borrow({kr_int(item.as.i)}),
                             kr_dtype(KR_DTYPE_INT64), x->device));
      return;
    }
    const KrTensor* array = item.as.tensor;
    const bool is_mask = IsMask(array);
    if (is_mask) CheckHasAxes(x, axis + RankOf(array));
    for (int i = 0; is_mask && i < RankOf(array); ++i) {
      const Size size = ShapeOf(array)[i];
      // As in NumPy, an empty axis of a mask matches any.
      if (!Known(size == 0) && !Require(size == ShapeOf(x)[axis + i]) && !Require(size == 0)) {
        Fail(KR_ERROR_INDEX, "a mask of shape ", ShapeOf(array), " does not match shape ",
             ShapeOf(x), " along axis ", axis + i);
      }
    }
    arrays_.push_back(is_mask && RankOf(array) == 0 ? Call(state_, "unsqueeze"_op, array, 0)
                                                    : ToPython(state_, item));
  }

  void MoveToFront(const std::vector<int64_t>& axes) {
    std::vector<KrValue> order(RankOf(view()));
    for (size_t i = 0; i < order.size(); ++i) order[i] = Borrow(i);
    std::ranges::stable_partition(
        order, [&](const KrValue& axis) { return std::ranges::binary_search(axes, axis.as.i); });
    view_ = Call(state_, "transpose"_op, view(), ListValue(order));
    axis_ = 0;
  }

  // Whether the one array is a mask of exactly the shape of its axes.
  bool HasOneMask() const {
    const KrTensor* mask = TensorIn(arrays_[0]);
    if (arrays_.size() > 1 || !IsMask(mask)) return false;
    CheckHasAxes(view(), axis_ + RankOf(mask));
    const Sizes covered = ShapeOf(view()).last(RankOf(view()) - static_cast<int>(axis_));
    return Guard(Equal(ShapeOf(mask), covered.first(RankOf(mask))));
  }

  // A list with an integer array for each indexed axis.
  PyRef Indices() {
    PyRef indices = PyRef::Adopt(PyList_New(0));
    for (const PyRef& array : arrays_) {
      if (IsMask(TensorIn(array))) {
        const PyRef found = Call(state_, "nonzero"_op, TensorIn(array));
        Checked(PyList_SetSlice(indices.get(), PY_SSIZE_T_MAX, PY_SSIZE_T_MAX, found.get()));
      } else {
        Checked(PyList_Append(indices.get(), array.get()));
      }
    }
    return indices;
  }

  State& state_;
  PyRef view_;
  std::vector<PyRef> arrays_;
  int64_t axis_ = 0;
};

}  // namespace

PyRef ReadSelection(State& state, const KrTensor* x, std::span<const KrValue> items) {
  return Selection(state, x, items).Read();
}

void WriteSelection(State& state, const KrTensor* x, std::span<const KrValue> items,
                    PyObject* source) {
  Selection(state, x, items).Write(source);
}

}  // namespace keyrail::python
