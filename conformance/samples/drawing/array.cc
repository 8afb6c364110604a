#include "conformance/samples/drawing/array.h"

#include <algorithm>
#include <cstring>

#include "keyrail/sdk/element.h"
#include "keyrail/sdk/tensor.h"

namespace keyrail::samples {
namespace {

SizeVector ToSizes(const Ints& numbers) {
  SizeVector sizes;
  for (const int64_t number : numbers) sizes.push_back(number);
  return sizes;
}

char* Address(const Array& x, int64_t place) {
  return static_cast<char*>(x.tensor->storage->data) + place * ItemSize(x.dtype);
}

// Calls `visit(place)` for each element, in row-major order.
template <typename Visit>
void Walk(const Shape& shape, const Ints& strides, size_t axis, int64_t place, Visit&& visit) {
  if (axis == shape.size()) return visit(place);
  const int64_t extent = shape[axis], stride = strides[axis];
  if (axis + 1 == shape.size()) {
    for (int64_t i = 0; i < extent; ++i) visit(place + i * stride);
  } else {
    for (int64_t i = 0; i < extent; ++i) Walk(shape, strides, axis + 1, place + i * stride, visit);
  }
}

template <size_t kBytes>
void AssignItems(const Array& to, const char* from) {
  char* const base = Address(to, 0);
  Walk(to.shape, to.strides, 0, to.offset, [&](int64_t place) {
    std::memcpy(base + place * kBytes, from, kBytes);
    from += kBytes;
  });
}

}  // namespace

int64_t Count(const Shape& shape) {
  int64_t count = 1;
  for (const int64_t extent : shape) count *= extent;
  return count;
}

Shape WithExtent(Shape shape, int64_t axis, int64_t extent) {
  shape[axis < 0 ? axis + std::ssize(shape) : axis] = extent;
  return shape;
}

Array::Array(Tensor view)
    : tensor(std::move(view)),
      dtype(static_cast<DType>(tensor->layout.dtype)),
      ndim(tensor->layout.ndim),
      size(tensor->numel),
      offset(tensor->layout.offset),
      shape(tensor->layout.shape, tensor->layout.shape + ndim),
      strides(tensor->layout.strides, tensor->layout.strides + ndim) {}

Array Array::New(const Shape& shape, DType dtype) {
  if (api->device_host() == nullptr) Fail(KR_ERROR_DEVICE, "samples need the CPU plugin");
  return Array(NewTensor(api->device_host(), MakeLayout(dtype, ToSizes(shape))));
}

int64_t Array::StorageSize() const { return tensor->storage->nbytes / ItemSize(dtype); }

Array Array::View(const Shape& new_shape, const Ints& new_strides, int64_t new_offset) const {
  return Array(NewView(tensor.get(),
                       MakeLayout(dtype, ToSizes(new_shape), ToSizes(new_strides), new_offset)));
}

Array Array::At(int64_t index) const {
  return View(Shape(shape.begin() + 1, shape.end()), Ints(strides.begin() + 1, strides.end()),
              offset + index * strides[0]);
}

Array Array::Rows(int64_t start, int64_t count, int64_t step) const {
  Shape fewer = shape;
  Ints stepped = strides;
  fewer[0] = count;
  stepped[0] *= step;
  return View(fewer, stepped, offset + start * strides[0]);
}

Array Array::Transposed() const {
  return View(Shape(shape.rbegin(), shape.rend()), Ints(strides.rbegin(), strides.rend()), offset);
}

Array Array::BroadcastTo(const Shape& larger) const {
  const SizeVector spread = BroadcastStrides(tensor.get(), ToSizes(larger));
  return View(larger, Ints(spread.raw(), spread.raw() + spread.size()), offset);
}

Arg::Arg(const KrValue& borrowed) : value(Value::Copy(borrowed)) {}
Arg::Arg(bool truth) : Arg(kr_bool(truth)) {}
Arg::Arg(int number) : Arg(kr_int(number)) {}
Arg::Arg(int64_t number) : Arg(kr_int(number)) {}
Arg::Arg(uint64_t number) : Arg(kr_uint(number)) {}
Arg::Arg(double number) : Arg(kr_float(number)) {}
Arg::Arg(Complex number) : Arg(kr_complex(reinterpret_cast<const double*>(&number))) {}
Arg::Arg(const char* text) : Arg(StringValue(text)) {}
Arg::Arg(DType dtype) : Arg(kr_dtype(dtype)) {}
Arg::Arg(const Array& array) : value(array.tensor) {}
Arg::Arg(const Arrays& arrays) : Arg(List(Args(arrays.begin(), arrays.end()))) {}
Arg::Arg(const Ints& numbers) : Arg(List(Args(numbers.begin(), numbers.end()))) {}

Arg Named(const char* name, Arg arg) {
  arg.name = name;
  return arg;
}

Arg List(const Args& items) {
  Arg list;
  list.value = Value::List(items.size(), [&](size_t i) { return items[i].value; });
  return list;
}

Arg Slice(const Arg& start, const Arg& stop, const Arg& step) {
  const KrValue parts[] = {*start.value, *stop.value, *step.value};
  return Arg(kr_slice(parts));
}

Arg Ellipsis() { return Arg(kr_ellipsis()); }
Arg Host() { return Arg(kr_device(api->device_host())); }

Arg Lowest(DType dtype) {
  return KindOf(dtype) == Kind::kSigned ? INT64_MIN >> (64 - 8 * ItemSize(dtype)) : 0;
}

Arg Highest(DType dtype) {
  return UINT64_MAX >> (64 - 8 * ItemSize(dtype) + (KindOf(dtype) == Kind::kSigned ? 1 : 0));
}

Array Tabulate(const Shape& shape, DType dtype, const std::function<Arg(int64_t)>& element) {
  Array x = Array::New(shape, dtype);
  for (int64_t i = 0; i < x.size; ++i) StoreElement(*element(i).value, dtype, Address(x, i));
  return x;
}

Array Full(const Shape& shape, const Arg& number, DType dtype) {
  Array x = Array::New(shape, dtype);
  VisitStoredDType(dtype, [&]<typename T>() {
    std::fill_n(DataOf<T>(x.tensor.get()), x.size, NumberAs<T>(*number.value));
  });
  return x;
}

Array Vector(const Args& numbers, DType dtype) {
  return Tabulate({std::ssize(numbers)}, dtype, [&](int64_t i) { return numbers[i]; });
}

Array Matrix(const std::vector<Args>& rows, DType dtype) {
  const int64_t width = std::ssize(rows[0]);
  return Tabulate({std::ssize(rows), width}, dtype,
                  [&](int64_t i) { return rows[i / width][i % width]; });
}

Array Map(const Array& x, const std::function<Complex(Complex)>& function) {
  const std::vector<Complex> numbers = Numbers(x);
  return Tabulate(x.shape, x.dtype, [&](int64_t i) { return function(numbers[i]); });
}

Array Take(const Array& x, const Ints& positions) {
  const Ints places = Places(x.shape, x.strides, x.offset);
  Array taken = Array::New({std::ssize(positions)}, x.dtype);
  for (int64_t i = 0; i < taken.size; ++i) {
    std::memcpy(Address(taken, i), Address(x, places[positions[i]]), ItemSize(x.dtype));
  }
  return taken;
}

Array FromInts(const Ints& numbers, DType dtype) {
  return Vector(Args(numbers.begin(), numbers.end()), dtype);
}

std::vector<Complex> Numbers(const Array& x) {
  std::vector<Complex> numbers;
  for (const int64_t place : Places(x.shape, x.strides, x.offset)) {
    numbers.push_back(NumberAs<Complex>(*LoadElement(x.dtype, Address(x, place))));
  }
  return numbers;
}

Ints SortingOrder(const Array& x) {
  std::vector<long double> keys;  // Wide enough for every 64-bit integer.
  for (const int64_t place : Places(x.shape, x.strides, x.offset)) {
    keys.push_back(NumberAs<long double>(*LoadElement(x.dtype, Address(x, place))));
  }
  Ints order = Range(0, x.size);
  std::ranges::stable_sort(order, [&](int64_t a, int64_t b) {
    return !std::isnan(keys[a]) && (std::isnan(keys[b]) || keys[a] < keys[b]);
  });
  return order;
}

Ints Places(const Shape& shape, const Ints& strides, int64_t offset) {
  Ints places;
  places.reserve(Count(shape));
  Walk(shape, strides, 0, offset, [&](int64_t place) { places.push_back(place); });
  return places;
}

Ints Range(int64_t start, int64_t stop, int64_t step) {
  Ints numbers;
  for (int64_t number = start; number < stop; number += step) numbers.push_back(number);
  return numbers;
}

void Assign(const Array& to, const Array& from) {
  const char* first = Address(from, from.offset);
  // clang-format off
  switch (ItemSize(to.dtype)) {
    case 1: return AssignItems<1>(to, first);
    case 2: return AssignItems<2>(to, first);
    case 4: return AssignItems<4>(to, first);
    case 8: return AssignItems<8>(to, first);
    default: return AssignItems<16>(to, first);
  }
  // clang-format on
}

}  // namespace keyrail::samples
