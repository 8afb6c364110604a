#pragma once

#include <bit>
#include <complex>
#include <cstdint>
#include <numbers>
#include <type_traits>
#include <vector>

namespace keyrail::fourier {

// exp(-2 pi i k / n) with more digits than a T has, from two tables of about sqrt(n).
template <typename T>
class Roots {
 public:
  using Wide = std::conditional_t<std::is_same_v<T, float>, double, long double>;

  explicit Roots(int64_t n) : shift_(static_cast<int>(std::bit_width<uint64_t>(n) / 2)) {
    const auto root = [n](int64_t k) {
      return std::polar<Wide>(1, -2 * std::numbers::pi_v<Wide> * k / n);
    };
    for (int64_t k = 0; k >> shift_ == 0; ++k) fine_.push_back(root(k));
    for (int64_t k = 0; k < n; k += int64_t{1} << shift_) coarse_.push_back(root(k));
  }

  // k is below n.
  std::complex<Wide> Unrounded(int64_t k) const {
    const std::complex<Wide>& a = coarse_[k >> shift_];
    const std::complex<Wide>& b = fine_[k & ((int64_t{1} << shift_) - 1)];
    return {a.real() * b.real() - a.imag() * b.imag(), a.real() * b.imag() + a.imag() * b.real()};
  }
  std::complex<T> operator[](int64_t k) const { return std::complex<T>(Unrounded(k)); }

 private:
  int shift_;
  std::vector<std::complex<Wide>> fine_;
  std::vector<std::complex<Wide>> coarse_;
};

}  // namespace keyrail::fourier
