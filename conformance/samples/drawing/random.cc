#include "conformance/samples/drawing/random.h"

#include <algorithm>
#include <cfloat>

#include "keyrail/sdk/element.h"
#include "keyrail/sdk/tensor.h"

namespace keyrail::samples {
namespace {

template <typename T>
T Element(Random& random, Spread spread) {
  if constexpr (std::is_same_v<T, bool>) {
    return spread == kTame || spread == kOdd || (random.Bits() & 1) != 0;
  } else if constexpr (std::is_integral_v<T>) {
    const int64_t number = random.Int(std::is_signed_v<T> && spread != kPositive ? -5 : 0, 5);
    if (spread == kTame) return static_cast<T>(std::clamp<int64_t>(number, 1, 3));
    return static_cast<T>(spread == kOdd ? number | 1 : number);
  } else if constexpr (kIsComplex<T>) {
    using Part = T::value_type;
    return T{Element<Part>(random, spread), Element<Part>(random, spread)};
  } else {
    const double number = random.Bell();
    if (spread == kTame) return ConvertElement<T>(std::clamp(number, 1.0, 3.0));
    return ConvertElement<T>(spread == kPositive ? std::fabs(number) : number);
  }
}

struct FloatLimits {
  double largest, least_normal, least;
};

FloatLimits LimitsOf(DType dtype) {
  if (dtype == kFloat8E4M3FN) return {448, 0x1p-6, 0x1p-9};
  if (dtype == kFloat8E5M2) return {57344, 0x1p-14, 0x1p-16};
  if (dtype == kFloat16) return {65504, 0x1p-14, 0x1p-24};
  if (dtype == kBFloat16) return {0x1.FEp127, 0x1p-126, 0x1p-133};
  if (dtype == kFloat32) return {FLT_MAX, FLT_MIN, FLT_TRUE_MIN};
  return {DBL_MAX, DBL_MIN, DBL_TRUE_MIN};
}

}  // namespace

uint64_t Random::Bits() {
  uint64_t bits = state_ += 0x9E3779B97F4A7C15U;
  bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9U;
  bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EBU;
  return bits ^ (bits >> 31);
}

int64_t Random::Int(int64_t low, int64_t high) {
  const auto count = static_cast<__uint128_t>(__int128_t{high} - low + 1);
  return static_cast<int64_t>(low + static_cast<__int128_t>(Bits() * count >> 64));
}

double Random::Fraction() { return static_cast<double>(Bits() >> 11) * 0x1p-53; }

// A sum of uniform numbers needs no function of the C library, whose last digits vary.
double Random::Bell() {
  const uint64_t bits = Bits();
  int64_t sum = -2 * 0xFFFF;
  for (int shift = 0; shift < 64; shift += 16) sum += static_cast<int64_t>(bits >> shift & 0xFFFF);
  return static_cast<double>(sum * Pow2(40) + static_cast<int64_t>(bits >> 24)) * 0x1.BB67AEp-56;
}

Ints Random::Permutation(int64_t count) {
  Ints order = Range(0, count);
  for (int64_t i = count - 1; i > 0; --i) std::swap(order[i], order[Int(0, i)]);
  return order;
}

Args Random::Extremes(DType dtype) {
  if (IsInteger(dtype)) {
    const uint64_t highest = Highest(dtype).value->as.u;
    return {Lowest(dtype), highest, highest - 1, highest / 2, Bits(), Bits(), Bits(), Bits()};
  }
  const auto [largest, least_normal, least] = LimitsOf(dtype);
  Args numbers = {0.0, -0.0, 1.0, -1.0, 2.0, 0.5, kInf, -kInf, kNan};
  numbers.insert(numbers.end(), {largest, -largest, least_normal, least});
  for (int i = 0; i < 6; ++i) numbers.emplace_back(30 * Bell());
  return numbers;
}

Array Random::Values(const Shape& shape, DType dtype, Spread spread) {
  Array x = Array::New(shape, dtype);
  const bool mixed = spread == kExtreme && dtype != kBool && !IsComplex(dtype);
  const Array extremes = Vector(mixed ? Extremes(dtype) : Args(), dtype);
  VisitStoredDType(dtype, [&]<typename T>() {
    Random local = *this;  // It can stay in a register.
    T* elements = DataOf<T>(x.tensor.get());
    for (int64_t i = 0; i < x.size; ++i) elements[i] = Element<T>(local, spread);
    // One in three, on average.
    for (int64_t i = local.Int(0, 2); mixed && i < x.size; i += local.Int(1, 5)) {
      elements[i] = DataOf<T>(extremes.tensor.get())[local.Int(0, extremes.size - 1)];
    }
    *this = local;
  });
  return x;
}

}  // namespace keyrail::samples
