// Tensors from numbers, and from nested sequences of them.
#include <cmath>
#include <vector>

#include "keyrail/sdk/element.h"
#include "keyrail/sdk/format.h"
#include "python_bridge/call/call.h"
#include "python_bridge/interop/asarray.h"
#include "python_bridge/values/symbols.h"

namespace keyrail::python {
namespace {

// The operators own the promotion table, so ask them what a sum would be.
KrDType Promote(KrDType a, KrDType b) {
  const auto sample = [](KrDType dtype) {
    return NewTensor(api->device_host(), MakeLayout(dtype, {}), KR_STORAGE_NO_DATA);
  };
  const Tensor operands[] = {sample(a), sample(b)};
  const KrValue args[] = {Borrow(operands[0]), Borrow(operands[1])};
  Value sum;
  Check(api->infer("add"_op.get(), args, nullptr, sum.Out()));
  return DTypeOf(sum->as.tensor);
}

// Refuses what NumPy refuses: a number that the dtype could only mangle.
template <typename T>
T CheckedElement(const KrValue& number, KrDType dtype) {
  if constexpr (!kIsComplex<T> && !std::is_same_v<T, bool>) {
    if (number.tag == KR_COMPLEX) {
      Fail(KR_ERROR_TYPE, "cannot convert ", FormatValue(number), " to ", DTypeName(dtype));
    }
  }
  if constexpr (std::is_integral_v<T> && !std::is_same_v<T, bool>) {
    const bool is_float = number.tag == KR_FLOAT;
    const double end = std::ldexp(1.0, std::numeric_limits<T>::digits);
    const bool fits =
        is_float ? std::trunc(number.as.f) >= (std::is_signed_v<T> ? -end : 0) && number.as.f < end
                 : IntegerFits(number, dtype);
    if (!fits) {
      Fail(is_float && std::isnan(number.as.f) ? KR_ERROR_VALUE : KR_ERROR_OVERFLOW,
           FormatValue(number), " does not fit in ", DTypeName(dtype));
    }
  }
  return NumberAs<T>(number);
}

class Flattener {
 public:
  explicit Flattener(State& state) : state_(state) {}

  // False if it meets a tensor, an array or a symbol.
  bool Visit(PyObject* object, int depth) {
    const Source source = Classify(state_, object);
    if (source == Source::kTensor || source == Source::kArray || SymbolIn(state_, object)) {
      if (!shape_known_) FinishShape();
      return false;
    }
    if (source == Source::kOther) Fail(KR_ERROR_TYPE, Quote(object), " is not a number");
    if (source == Source::kSequence) return VisitSequence(object, depth);
    if (!shape_known_) FinishShape();
    if (depth != shape_.size()) FailRagged(depth);
    if (source == Source::kNumber) {
      AddNumber(object);
    } else {
      const PyRef tensor = ImportScalar(state_, object);
      const KrTensor* scalar = TensorIn(tensor);
      Add(LoadElement(DTypeOf(scalar), kr_tensor_data(scalar)), DTypeOf(scalar));
    }
    return true;
  }

  PyRef Build(KrDType dtype) {
    if (dtype == KR_DTYPE_NONE) dtype = common_dtype_;
    if (huge_integer_ && !IsInexact(dtype) && dtype != KR_DTYPE_BOOL) {
      Fail(KR_ERROR_OVERFLOW, Quote(huge_integer_.get()), " does not fit in ", DTypeName(dtype));
    }
    PyRef tensor = NewHostTensor(state_, dtype, shape_);
    VisitStoredDType(dtype, [&]<typename T>() {
      T* element = DataOf<T>(TensorIn(tensor));
      for (const Value& number : numbers_) *element++ = CheckedElement<T>(*number, dtype);
    });
    return tensor;
  }

 private:
  bool VisitSequence(PyObject* sequence, int depth) {
    const Py_ssize_t length = Checked(PySequence_Size(sequence));
    if (!shape_known_) {
      if (depth == KR_MAX_RANK) Fail(KR_ERROR_VALUE, "sequences are nested more than 64 deep");
      shape_.push_back(length);
      if (length == 0) FinishShape();
    } else if (depth >= shape_.size() || shape_[depth].raw() != length) {
      FailRagged(depth);
    }
    if (length == 0) Checked(PyErr_CheckSignals());  // Memory does not bound how many there are.
    for (Py_ssize_t i = 0; i < length; ++i) {
      if (!Visit(PyRef::Adopt(PySequence_GetItem(sequence, i)).get(), depth + 1)) return false;
    }
    return true;
  }

  // The first items down give the shape. Reserving at once refuses a hopeless size quickly.
  void FinishShape() {
    shape_known_ = true;
    const auto count = static_cast<size_t>(Product(shape_).raw());
    if (count > numbers_.max_size()) throw std::bad_alloc();
    numbers_.reserve(count);
  }

  [[noreturn]] void FailRagged(int depth) const {
    Fail(KR_ERROR_VALUE, "the sequences are ragged: the first items have the shape ", Sizes(shape_),
         ", and a later one differs at depth ", depth);
  }

  void AddNumber(PyObject* number) {
    if (PyBool_Check(number)) {
      Add(Value::Adopt(kr_bool(number == Py_True)), KR_DTYPE_BOOL);
    } else if (PyFloat_CheckExact(number) || (!PyLong_Check(number) && PyFloat_Check(number))) {
      Add(Value::Adopt(kr_float(PyFloat_AsDouble(number))), KR_DTYPE_FLOAT64);
    } else if (PyLong_Check(number)) {
      KrValue value = IntegerValue(number);
      if (value.tag == KR_NONE) {
        huge_integer_ = PyRef::Share(number);
        value = kr_float(ToDouble(number));
      }
      Add(Value::Adopt(value), value.tag == KR_UINT ? KR_DTYPE_UINT64 : KR_DTYPE_INT64);
    } else {
      const double parts[] = {PyComplex_RealAsDouble(number), PyComplex_ImagAsDouble(number)};
      Add(Value::Copy(kr_complex(parts)), KR_DTYPE_COMPLEX128);
    }
  }

  void Add(Value number, KrDType dtype) {
    numbers_.push_back(std::move(number));
    if ((dtypes_seen_ & KR_DTYPE_BIT(dtype)) != 0) return;
    common_dtype_ = dtypes_seen_ == 0 ? dtype : Promote(common_dtype_, dtype);
    dtypes_seen_ |= KR_DTYPE_BIT(dtype);
  }

  State& state_;
  SizeVector shape_;
  bool shape_known_ = false;
  std::vector<Value> numbers_;
  uint64_t dtypes_seen_ = 0;
  KrDType common_dtype_ = KR_DTYPE_FLOAT64;
  PyRef huge_integer_;
};

}  // namespace

std::optional<Imported> ImportNumbers(State& state, PyObject* object, KrDType dtype) {
  Flattener flattener(state);
  if (!flattener.Visit(object, 0)) return std::nullopt;
  return Imported{flattener.Build(dtype), true};
}

}  // namespace keyrail::python
