// The arguments of samples: arrays in host memory, and every other kind of value.
// Nothing here calls an operator, so samples do not depend on the kernels that they test.
#pragma once

#include <complex>
#include <cstdint>
#include <functional>
#include <limits>
#include <vector>

#include "keyrail/sdk/dtype.h"
#include "keyrail/sdk/value.h"

namespace keyrail::samples {

// Unlike a KrDType, this is no integer to an overload.
enum DType : KrDType {
  kBool = KR_DTYPE_BOOL,
  kInt8 = KR_DTYPE_INT8,
  kInt16 = KR_DTYPE_INT16,
  kInt32 = KR_DTYPE_INT32,
  kInt64 = KR_DTYPE_INT64,
  kUInt8 = KR_DTYPE_UINT8,
  kUInt16 = KR_DTYPE_UINT16,
  kUInt32 = KR_DTYPE_UINT32,
  kUInt64 = KR_DTYPE_UINT64,
  kFloat16 = KR_DTYPE_FLOAT16,
  kBFloat16 = KR_DTYPE_BFLOAT16,
  kFloat32 = KR_DTYPE_FLOAT32,
  kFloat64 = KR_DTYPE_FLOAT64,
  kComplex64 = KR_DTYPE_COMPLEX64,
  kComplex128 = KR_DTYPE_COMPLEX128,
  kFloat8E4M3FN = KR_DTYPE_FLOAT8_E4M3FN,
  kFloat8E5M2 = KR_DTYPE_FLOAT8_E5M2,
};

constexpr bool IsComplex(DType dtype) { return KindOf(dtype) == Kind::kComplex; }

using Complex = std::complex<double>;
using DTypes = std::vector<DType>;
using Ints = std::vector<int64_t>;
using Shape = Ints;
using Shapes = std::vector<Shape>;

inline constexpr double kInf = std::numeric_limits<double>::infinity();
inline constexpr double kNan = std::numeric_limits<double>::quiet_NaN();

constexpr int64_t Pow2(int exponent) { return int64_t{1} << exponent; }
int64_t Count(const Shape& shape);
Shape WithExtent(Shape shape, int64_t axis, int64_t extent);

template <typename T>
std::vector<T> operator+(std::vector<T> first, const std::vector<T>& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

// A tensor on the host device. Its methods make views, and take axis 0 where they need one.
struct Array {
  explicit Array(Tensor view);
  // Row-major and uninitialised, on a storage that just holds it.
  static Array New(const Shape& shape, DType dtype);

  int64_t Extent(int64_t axis) const { return shape[axis < 0 ? axis + ndim : axis]; }
  int64_t StorageSize() const;  // In elements.

  Array View(const Shape& new_shape, const Ints& new_strides, int64_t new_offset) const;
  Array At(int64_t index) const;
  Array Rows(int64_t start, int64_t count, int64_t step = 1) const;
  Array Reversed() const { return Rows(shape[0] - 1, shape[0], -1); }
  Array Transposed() const;
  Array BroadcastTo(const Shape& larger) const;

  Tensor tensor;
  DType dtype;
  int64_t ndim, size, offset;
  Shape shape;
  Ints strides;
};

using Arrays = std::vector<Array>;

// One argument, which is none by default.
struct Arg {
  Arg() = default;
  Arg(bool truth);
  Arg(int number);
  Arg(int64_t number);
  Arg(uint64_t number);
  Arg(double number);
  Arg(Complex number);
  Arg(const char* text);
  Arg(DType dtype);
  Arg(const Array& array);
  Arg(const Arrays& arrays);
  Arg(const Ints& numbers);
  explicit Arg(const KrValue& borrowed);

  Value value;
  const char* name = nullptr;
};

using Args = std::vector<Arg>;

inline const Arg kNone;
// Passes an argument by name. Those that it skips take their defaults.
Arg Named(const char* name, Arg arg);
Arg List(const Args& items);
Arg Slice(const Arg& start, const Arg& stop, const Arg& step = kNone);
Arg Ellipsis();
Arg Host();
// The limits of an integer dtype.
Arg Lowest(DType dtype);
Arg Highest(DType dtype);

// These make row-major arrays with no margins. Positions count in row-major order.
Array Tabulate(const Shape& shape, DType dtype, const std::function<Arg(int64_t)>& element);
Array Full(const Shape& shape, const Arg& number, DType dtype = kFloat64);
Array Vector(const Args& numbers, DType dtype = kInt64);
Array Matrix(const std::vector<Args>& rows, DType dtype = kInt64);
Array Map(const Array& x, const std::function<Complex(Complex)>& function);
Array Take(const Array& x, const Ints& positions);
Array FromInts(const Ints& numbers, DType dtype = kInt64);

std::vector<Complex> Numbers(const Array& x);
// The positions of real elements from the least up, with NaN last.
Ints SortingOrder(const Array& x);
// Where each element lies in the storage.
Ints Places(const Shape& shape, const Ints& strides, int64_t offset);
Ints Range(int64_t start, int64_t stop, int64_t step = 1);
// Writes a row-major array to a view of the same shape and dtype.
void Assign(const Array& to, const Array& from);

}  // namespace keyrail::samples
