// Sums and products that take one element at a time. Each is made from its first element.
#pragma once

#include <cmath>

#include "keyrail/sdk/element.h"
#include "libs/scalar/arithmetic.h"

namespace keyrail::cpu {

// Integers wrap, and float32 adds up in float64.
template <typename T>
struct Total {
  std::conditional_t<std::is_same_v<T, float>, double, T> sum;

  explicit Total(T first) : sum(first) {}
  void Take(T x) { sum += x; }
  T value() const { return static_cast<T>(sum); }
};

// Nothing is wider than float64, so it keeps count of its rounding errors (Knuth's two-sum).
template <>
struct Total<double> {
  double sum;
  double excess = 0;

  explicit Total(double first) : sum(first) {}
  void Take(double x) {
    const double next = sum + x;
    const double taken = next - sum;
    excess -= (sum - (next - taken)) + (x - taken);
    sum = next;
  }
  double value() const { return sum - (std::isnan(excess) ? 0 : excess); }
};

template <typename T>
struct Total<std::complex<T>> {
  Total<T> real;
  Total<T> imag;

  explicit Total(std::complex<T> first) : real(first.real()), imag(first.imag()) {}
  void Take(std::complex<T> x) {
    real.Take(x.real());
    imag.Take(x.imag());
  }
  std::complex<T> value() const { return {real.value(), imag.value()}; }
};

template <typename T>
struct RunningProduct {
  T product;

  explicit RunningProduct(T first) : product(first) {}
  void Take(T x) {
    if constexpr (kIsComplex<T>) {
      product = scalar::ComplexMultiply(product, x);
    } else {
      product *= x;
    }
  }
  T value() const { return product; }
};

// Calls `body.operator()<T>(wide)` with the type and the dtype in which `dtype` accumulates.
template <typename Body>
auto VisitAccumulator(KrDType dtype, const Body& body) {
  if (!IsInexact(dtype)) return body.template operator()<uint64_t>(KR_DTYPE_INT64);
  if (dtype == KR_DTYPE_FLOAT64) return body.template operator()<double>(dtype);
  if (dtype == KR_DTYPE_COMPLEX64) return body.template operator()<std::complex<float>>(dtype);
  if (dtype == KR_DTYPE_COMPLEX128) return body.template operator()<std::complex<double>>(dtype);
  return body.template operator()<float>(KR_DTYPE_FLOAT32);
}

}  // namespace keyrail::cpu
