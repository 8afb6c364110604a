#include "plugins/cpu/tests/support.h"

#include <algorithm>
#include <numeric>

#include "keyrail/sdk/element.h"
#include "keyrail/sdk/format.h"

namespace keyrail::cpu {
namespace {

constinit const Op kSetThreads("cpu::set_num_threads");

Number Load(KrDType dtype, const void* address) {
  const Value value = LoadElement(dtype, address);
  if (value->tag == KR_COMPLEX) return {value->as.parts[0], value->as.parts[1]};
  if (value->tag == KR_FLOAT) return value->as.f;
  return value->tag == KR_UINT ? static_cast<long double>(value->as.u) : value->as.i;
}

void Store(Number number, KrDType dtype, void* address) {
  const double parts[] = {static_cast<double>(number.real()), static_cast<double>(number.imag())};
  KrValue value = kr_complex(parts);
  if (IsInteger(dtype)) {
    const long double real = number.real();
    value = real < 0 ? kr_int(static_cast<int64_t>(real)) : kr_uint(static_cast<uint64_t>(real));
  }
  StoreElement(value, dtype, address);
}

// The address of the element at a row-major position of `shape`, to which the tensor broadcasts.
std::byte* AddressOf(const Tensor& tensor, const Shape& shape, int64_t position) {
  int64_t offset = 0;
  auto size = shape.rbegin();
  for (int axis = tensor->dl.ndim - 1; axis >= 0; --axis, position /= *size++) {
    if (tensor->dl.shape[axis] > 1) offset += position % *size * tensor->dl.strides[axis];
  }
  return DataOf<std::byte>(tensor.get()) + offset * tensor->itemsize;
}

Shape ShapeVector(const Tensor& tensor) {
  return {tensor->dl.shape, tensor->dl.shape + tensor->dl.ndim};
}
Sizes AsSizes(const Shape& shape) { return {shape.data(), static_cast<int>(shape.size())}; }

bool IsClose(long double actual, long double expected, long double tolerance) {
  if (!std::isfinite(expected))
    return std::isnan(expected) ? std::isnan(actual) : actual == expected;
  return actual == expected || std::abs(actual - expected) <= tolerance;
}

}  // namespace

int64_t CountOf(const Shape& shape) {
  return std::accumulate(shape.begin(), shape.end(), int64_t{1}, std::multiplies());
}

Array Tabulate(const Shape& shape, const std::function<Number(int64_t)>& element) {
  Array array = {shape, std::vector<Number>(CountOf(shape))};
  for (int64_t i = 0; i < std::ssize(array.values); ++i) array.values[i] = element(i);
  return array;
}

Array Read(const Tensor& tensor, const Shape& shape) {
  return Tabulate(
      shape, [&](int64_t i) { return Load(DTypeOf(tensor.get()), AddressOf(tensor, shape, i)); });
}

Array Read(const Tensor& tensor) { return Read(tensor, ShapeVector(tensor)); }

Number Cast(Number number, KrDType dtype) {
  std::byte element[16];
  Store(number, dtype, element);
  return Load(dtype, element);
}

double Epsilon(KrDType dtype) {
  if (IsHalf(dtype)) return dtype == KR_DTYPE_FLOAT16 ? 0x1p-10 : 0x1p-7;
  if (dtype == KR_DTYPE_FLOAT32 || dtype == KR_DTYPE_COMPLEX64) return 0x1p-23;
  return IsInexact(dtype) ? 0x1p-52 : 0;
}

testing::AssertionResult Matches(const Tensor& actual, const Array& expected, double ulps,
                                 double scale) {
  const Array got = Read(actual);
  const KrDType dtype = DTypeOf(actual.get());
  if (got.shape != expected.shape) {
    return testing::AssertionFailure() << "got " << FormatValue(Borrow(actual)) << ", not "
                                       << ToString(AsSizes(expected.shape));
  }
  // Half types round just once, at the end.
  const double epsilon = Epsilon(dtype) * (IsHalf(dtype) ? std::min(ulps, 1.0) : ulps);
  for (size_t i = 0; i < got.values.size(); ++i) {
    const Number wanted = Cast(expected.values[i], dtype);
    if (got.values[i] == wanted) continue;
    const long double tolerance = epsilon * std::max<long double>(scale, std::abs(wanted));
    if (!IsClose(got.values[i].real(), wanted.real(), tolerance) ||
        !IsClose(got.values[i].imag(), wanted.imag(), tolerance)) {
      return testing::AssertionFailure() << "element " << i << " of " << FormatValue(Borrow(actual))
                                         << " is " << got.values[i] << ", not " << wanted;
    }
  }
  return testing::AssertionSuccess();
}

testing::AssertionResult Fails(KrErrorCode code, const std::string& text,
                               const std::function<void()>& call) {
  try {
    call();
  } catch (const Error& error) {
    return testing::AssertionResult(error.code() == code &&
                                    error.Text().find(text) != std::string::npos)
           << "error " << error.code() << ", " << error.Text();
  }
  return testing::AssertionFailure() << "there was no error";
}

std::vector<std::string> KernelTest::Targets() {
  api = keyrail_get_api(KR_ABI_VERSION);
  Check(api->plugin_load_default());
  const Value targets = Op("cpu::targets").Invoke();
  std::vector<std::string> names;
  for (const KrValue& name : ItemsOf(*targets)) names.emplace_back(StringOf(name));
  return names;
}

void KernelTest::SetUp() {
  Op("cpu::set_target").Invoke(GetParam().c_str());
  kSetThreads.Invoke(2);
}

Shape KernelTest::AnyShape(int min_rank, int max_rank, int64_t max_count) {
  Shape shape(Pick(min_rank, max_rank));
  do {
    for (int64_t& size : shape)
      size = OneOf<int64_t>({1, 1, 2, 3, 4, 7, 8, 16, 17, 33, 64, 70, 131, 1030});
  } while (CountOf(shape) > max_count);
  return shape;
}

Shape KernelTest::Narrowed(Shape shape) {
  if (Pick(0, 1) == 0) return shape;
  for (int64_t& size : shape) size = Pick(0, 2) == 0 ? 1 : size;
  if (!shape.empty() && Pick(0, 2) == 0) shape.erase(shape.begin());
  return shape;
}

Tensor KernelTest::Dense(KrDType dtype, const Array& array) {
  Tensor tensor = NewTensor(api->device_host(), MakeLayout(dtype, AsSizes(array.shape)));
  for (int64_t i = 0; i < tensor->numel; ++i)
    Store(array.values[i], dtype, AddressOf(tensor, array.shape, i));
  return tensor;
}

Tensor KernelTest::Scattered(KrDType dtype, const Array& array) {
  const Shape& shape = array.shape;
  if (array.values.empty()) return Dense(dtype, array);
  std::vector<size_t> inner_first(shape.size());
  std::iota(inner_first.rbegin(), inner_first.rend(), 0);
  if (Pick(0, 1) == 0) std::ranges::shuffle(inner_first, random_);
  const bool stepped = Pick(0, 2) == 0;
  Shape strides(shape.size());
  int64_t span = 1;
  int64_t offset = 0;
  for (const size_t axis : inner_first) {
    strides[axis] = span * (stepped ? OneOf<int64_t>({1, 1, 1, 2, 3, -1}) : 1);
    if (strides[axis] < 0) offset += (shape[axis] - 1) * span;
    span = std::abs(strides[axis]) * shape[axis];
  }
  const Tensor base = NewTensor(api->device_host(), MakeLayout(dtype, AsSizes({span})));
  Tensor tensor = NewView(base.get(), MakeLayout(dtype, AsSizes(shape), AsSizes(strides), offset));
  for (int64_t i = 0; i < tensor->numel; ++i) {
    std::byte* address = AddressOf(tensor, shape, i);
    Store(array.values[i], dtype, address);
    if (dtype == KR_DTYPE_BOOL && *address != std::byte{0})
      *address = static_cast<std::byte>(Pick(1, 255));
  }
  return tensor;
}

Tensor KernelTest::Random(KrDType dtype, const Shape& shape, int range) {
  const int parts = IsInexact(dtype) ? 4 : 1;
  const int high = dtype == KR_DTYPE_BOOL ? 1 : range * parts;
  const int low = KindOf(dtype) <= Kind::kUnsigned ? 0 : -high;
  const auto draw = [&] { return static_cast<long double>(Pick(low, high)) / parts; };
  return Scattered(dtype, Tabulate(shape, [&](int64_t) {
                     return Number{draw(), KindOf(dtype) == Kind::kComplex ? draw() : 0};
                   }));
}

Tensor KernelTest::OnAnyThreads(const std::function<Tensor()>& compute) {
  kSetThreads.Invoke(1);
  const Tensor alone = compute();
  kSetThreads.Invoke(3);
  Tensor shared = compute();
  EXPECT_EQ(std::memcmp(DataOf<void>(alone.get()), DataOf<void>(shared.get()),
                        alone->numel * alone->itemsize),
            0);
  return shared;
}

}  // namespace keyrail::cpu
