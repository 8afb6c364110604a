// Python's operators on tensors, and the conversions of a tensor to a number.
#include <cmath>

#include "libs/contracts/keys.h"
#include "python_bridge/call/call.h"
#include "python_bridge/interop/asarray.h"
#include "python_bridge/tensor/tensor_slots.h"

namespace keyrail::python {
namespace {

// In the order of Py_LT to Py_GE.
constinit const Op kComparisons[] = {Op("less"),      Op("less_equal"), Op("equal"),
                                     Op("not_equal"), Op("greater"),    Op("greater_equal")};

bool IsHugeInteger(PyObject* object) {
  return PyLong_Check(object) && IntegerValue(object).tag == KR_NONE;
}

[[gnu::noinline]] PyRef ApplySlowly(State& state, const KrOp* op, PyObject* a, PyObject* b) {
  if (Classify(state, a) == Source::kOther || Classify(state, b) == Source::kOther) {
    return PyRef::Share(Py_NotImplemented);
  }
  PyObject* objects[] = {a, b};
  PyRef divisor_or_dividend;
  for (PyObject*& object : objects) {
    if (op != "divide"_op.get() || !IsHugeInteger(object)) continue;
    divisor_or_dividend = PyRef::Adopt(PyFloat_FromDouble(ToDouble(object)));
    object = divisor_or_dividend.get();
  }
  return CallInOrder(state, op, objects);
}

PyObject* Apply(State& state, const KrOp* op, PyObject* a, PyObject* b) {
  return Boundary(state, op->name, [&] {
    KrValue args[2];
    if (ConvertQuickly(state, a, args[0]) && ConvertQuickly(state, b, args[1])) [[likely]] {
      return Dispatch(state, op, args, 2);
    }
    return ApplySlowly(state, op, a, b);
  });
}

template <const Op& kOp>
PyObject* Binary(PyObject* a, PyObject* b) {
  // With equal types, or after a plain number, there is no need to ask which is the tensor.
  State& state = Py_TYPE(a) == Py_TYPE(b) || PyFloat_CheckExact(b) || PyLong_CheckExact(b)
                     ? StateOfTensor(a)
                 : PyFloat_CheckExact(a) || PyLong_CheckExact(a) ? StateOfTensor(b)
                                                                 : StateOfEither(a, b);
  return Apply(state, kOp.get(), a, b);
}

template <const Op& kOp>
PyObject* InPlace(PyObject* self, PyObject* other) {
  const KrSchema* schema = kOp.get()->schema;
  return Apply(StateOfTensor(self), schema != nullptr ? schema->in_place : kOp.get(), self, other);
}

// It takes no numbers, so anything else has to become a tensor first.
PyObject* Matmul(PyObject* a, PyObject* b) {
  if (Py_TYPE(a) == Py_TYPE(b)) return Apply(StateOfTensor(a), "matmul"_op.get(), a, b);
  State& state = StateOfEither(a, b);
  return Boundary(state, "matmul", [&] { return ApplySlowly(state, "matmul"_op.get(), a, b); });
}

PyObject* InPlaceMatmul(PyObject* self, PyObject* other) {
  State& state = StateOfTensor(self);
  return Boundary(state, "matmul", [&] {
    if (Classify(state, other) == Source::kOther) return PyRef::Share(Py_NotImplemented);
    PyObject* const objects[] = {self, self, other};
    return CallInOrder(state, "matmul.out"_op.get(), objects);
  });
}

PyObject* DivMod(PyObject* a, PyObject* b) {
  PyObject* quotient = Binary<"floor_divide"_op>(a, b);
  if (quotient == nullptr || quotient == Py_NotImplemented) return quotient;
  return Py_BuildValue("NN", quotient, Binary<"remainder"_op>(a, b));  // Null if either is.
}

template <binaryfunc kBinary>
PyObject* Power(PyObject* base, PyObject* exponent, PyObject* modulus) {
  return modulus == Py_None ? kBinary(base, exponent) : Py_NewRef(Py_NotImplemented);
}

template <const Op& kOp>
PyObject* Unary(PyObject* self) {
  State& state = StateOfTensor(self);
  return Boundary(state, kOp.get()->name, [&] { return Call(state, kOp, TensorIn(self)); });
}

PyObject* Compare(PyObject* self, PyObject* other, int comparison) {
  State& state = StateOfTensor(self);
  const Op& op = kComparisons[comparison];
  if (IsHugeInteger(other) && !IsInexact(DTypeOf(TensorIn(self)))) [[unlikely]] {
    // It lies beyond every element, as an infinity does. Rounded, it might equal one.
    int sign = 0;
    PyLong_AsLongLongAndOverflow(other, &sign);
    return Boundary(state, op.get()->name,
                    [&] { return Call(state, op, TensorIn(self), sign * HUGE_VAL); });
  }
  return Apply(state, op.get(), self, other);
}

PyRef OnlyElement(PyObject* self, KrErrorCode code) {
  const KrTensor* tensor = TensorIn(self);
  if (!Require(Size(tensor->numel) == 1)) {
    Fail(code, "needs a tensor with one element, not one of shape ", ShapeOf(tensor),
         code == KR_ERROR_VALUE ? "; use any() or all()" : "");
  }
  return Call(StateOfTensor(self), "item"_op, tensor);
}

PyRef OnlyRealElement(PyObject* self) {
  const KrDType dtype = DTypeOf(TensorIn(self));
  if (KindOf(dtype) == Kind::kComplex) Fail(KR_ERROR_TYPE, "cannot convert ", DTypeName(dtype));
  return OnlyElement(self, KR_ERROR_TYPE);
}

// For a result that is constant between its steps, and so has no gradient to lose.
template <typename Read>
PyRef Unrecorded(PyObject* self, const Read& read) {
  const KrTensor* tensor = TensorIn(self);
  if ((tensor->keys | tensor->storage->keys) == 0) return read();
  const ExcludeScope off(keys::kAutograd.mask());
  return read();
}

int ToBool(PyObject* self) {
  return Boundary(StateOfTensor(self), "bool", [&] {
    return PyObject_IsTrue(
        Unrecorded(self, [&] { return OnlyElement(self, KR_ERROR_VALUE); }).get());
  });
}

PyObject* ToInt(PyObject* self) {
  return Boundary(StateOfTensor(self), "int", [&] {
    return PyRef::Adopt(
        PyNumber_Long(Unrecorded(self, [&] { return OnlyRealElement(self); }).get()));
  });
}

PyObject* ToFloat(PyObject* self) {
  return Boundary(StateOfTensor(self), "float",
                  [&] { return PyRef::Adopt(PyNumber_Float(OnlyRealElement(self).get())); });
}

PyObject* ToIndex(PyObject* self) {
  return Boundary(StateOfTensor(self), "index", [&] {
    const KrTensor* tensor = TensorIn(self);
    if (RankOf(tensor) != 0 || !IsInteger(DTypeOf(tensor))) {
      Fail(KR_ERROR_TYPE, "needs a 0-d integer tensor, not ", DTypeName(DTypeOf(tensor)),
           " of shape ", ShapeOf(tensor));
    }
    return PyRef::Adopt(PyNumber_Index(OnlyElement(self, KR_ERROR_TYPE).get()));
  });
}

}  // namespace

void AddArithmeticSlots(std::vector<PyType_Slot>& slots) {
  slots.insert(slots.end(), {
                                Slot(Py_nb_add, Binary<"add"_op>),
                                Slot(Py_nb_subtract, Binary<"subtract"_op>),
                                Slot(Py_nb_multiply, Binary<"multiply"_op>),
                                Slot(Py_nb_true_divide, Binary<"divide"_op>),
                                Slot(Py_nb_power, Power<Binary<"pow"_op>>),
                                Slot(Py_nb_matrix_multiply, Matmul),
                                Slot(Py_nb_and, Binary<"bitwise_and"_op>),
                                Slot(Py_nb_or, Binary<"bitwise_or"_op>),
                                Slot(Py_nb_xor, Binary<"bitwise_xor"_op>),
                                Slot(Py_nb_floor_divide, Binary<"floor_divide"_op>),
                                Slot(Py_nb_remainder, Binary<"remainder"_op>),
                                Slot(Py_nb_lshift, Binary<"bitwise_left_shift"_op>),
                                Slot(Py_nb_rshift, Binary<"bitwise_right_shift"_op>),
                                Slot(Py_nb_divmod, DivMod),
                                Slot(Py_nb_inplace_add, InPlace<"add"_op>),
                                Slot(Py_nb_inplace_subtract, InPlace<"subtract"_op>),
                                Slot(Py_nb_inplace_multiply, InPlace<"multiply"_op>),
                                Slot(Py_nb_inplace_true_divide, InPlace<"divide"_op>),
                                Slot(Py_nb_inplace_power, Power<InPlace<"pow"_op>>),
                                Slot(Py_nb_inplace_matrix_multiply, InPlaceMatmul),
                                Slot(Py_nb_inplace_and, InPlace<"bitwise_and"_op>),
                                Slot(Py_nb_inplace_or, InPlace<"bitwise_or"_op>),
                                Slot(Py_nb_inplace_xor, InPlace<"bitwise_xor"_op>),
                                Slot(Py_nb_inplace_floor_divide, InPlace<"floor_divide"_op>),
                                Slot(Py_nb_inplace_remainder, InPlace<"remainder"_op>),
                                Slot(Py_nb_inplace_lshift, InPlace<"bitwise_left_shift"_op>),
                                Slot(Py_nb_inplace_rshift, InPlace<"bitwise_right_shift"_op>),
                                Slot(Py_nb_negative, Unary<"negative"_op>),
                                Slot(Py_nb_positive, Unary<"positive"_op>),
                                Slot(Py_nb_absolute, Unary<"abs"_op>),
                                Slot(Py_nb_invert, Unary<"bitwise_invert"_op>),
                                Slot(Py_tp_richcompare, Compare),
                                Slot(Py_nb_bool, ToBool),
                                Slot(Py_nb_int, ToInt),
                                Slot(Py_nb_float, ToFloat),
                                Slot(Py_nb_index, ToIndex),
                            });
}

}  // namespace keyrail::python
