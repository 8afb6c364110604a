#include "libs/fourier/plan.h"

#include <algorithm>
#include <bit>
#include <numbers>

namespace keyrail::fourier {
namespace {

constexpr int kLargestFactor = 31;

template <typename T>
[[gnu::always_inline]] inline Bundle<T> operator+(const Bundle<T>& a, const Bundle<T>& b) {
  return {a.re + b.re, a.im + b.im};
}

template <typename T>
[[gnu::always_inline]] inline Bundle<T> operator-(const Bundle<T>& a, const Bundle<T>& b) {
  return {a.re - b.re, a.im - b.im};
}

template <typename T>
[[gnu::always_inline]] inline Bundle<T> operator*(const Bundle<T>& a, T b) {
  return {a.re * b, a.im * b};
}

// Without the standard operator's slow rescue of infinities.
template <typename Point, typename T>
[[gnu::always_inline]] inline Point Times(const Point& a, std::complex<T> b) {
  return {a.real() * b.real() - a.imag() * b.imag(), a.real() * b.imag() + a.imag() * b.real()};
}

template <typename Point>
[[gnu::always_inline]] inline Point TimesMinusI(const Point& a) {
  return {a.imag(), -a.real()};
}

template <typename Point>
Point Conjugate(const Point& a) {
  return {a.real(), -a.imag()};
}

// exp(-2 pi i k / n), as the product of entries of two tables of about sqrt(n).
class Roots {
 public:
  explicit Roots(int64_t n) : shift_(static_cast<int>(std::bit_width<uint64_t>(n) / 2)) {
    const auto root = [n](int64_t k) {
      return std::complex<double>(std::polar(1.0L, -2 * std::numbers::pi_v<long double> * k / n));
    };
    for (int64_t k = 0; k >> shift_ == 0; ++k) fine_.push_back(root(k));
    for (int64_t k = 0; k < n; k += int64_t{1} << shift_) coarse_.push_back(root(k));
  }

  std::complex<double> operator[](int64_t k) const {
    return Times(coarse_[k >> shift_], fine_[k & ((int64_t{1} << shift_) - 1)]);
  }

 private:
  int shift_;
  std::vector<std::complex<double>> fine_;
  std::vector<std::complex<double>> coarse_;
};

// The least product of 2s, 3s and 5s that is at least `least`.
int64_t SmoothLength(int64_t least) {
  auto best = static_cast<int64_t>(std::bit_ceil<uint64_t>(least));
  for (int64_t fives = 1; fives < best; fives *= 5) {
    for (int64_t odd = fives; odd < best; odd *= 3) {
      const auto twos = static_cast<int64_t>(std::bit_ceil<uint64_t>((least + odd - 1) / odd));
      best = std::min(best, odd * twos);
    }
  }
  return best;
}

// The transform of `radix` points, in place. `unit[k]` is exp(-2 pi i k / radix).
template <int kRadix, typename Point, typename T>
[[gnu::always_inline]] inline void Butterfly(Point* a, int radix, const std::complex<T>* unit) {
  if constexpr (kRadix == 2) {
    const Point difference = a[0] - a[1];
    a[0] = a[0] + a[1];
    a[1] = difference;
  } else if constexpr (kRadix == 4) {
    const Point sums[] = {a[0] + a[2], a[1] + a[3]};
    const Point differences[] = {a[0] - a[2], TimesMinusI(a[1] - a[3])};
    a[0] = sums[0] + sums[1];
    a[1] = differences[0] + differences[1];
    a[2] = sums[0] - sums[1];
    a[3] = differences[0] - differences[1];
  } else {
    // An odd radix: points r and radix - r share a cosine, and a sine but for its sign.
    constexpr int kPairs = (kRadix > 0 ? kRadix : kLargestFactor) / 2;
    Point sums[kPairs];
    Point differences[kPairs];
    const Point first = a[0];
    for (int r = 1; r <= radix / 2; ++r) {
      sums[r - 1] = a[r] + a[radix - r];
      differences[r - 1] = a[r] - a[radix - r];
      a[0] = a[0] + sums[r - 1];
    }
    for (int k = 1; k <= radix / 2; ++k) {
      Point even = first;
      Point odd{};
      for (int r = 1, turn = k; r <= radix / 2; ++r, turn += turn + k >= radix ? k - radix : k) {
        even = even + sums[r - 1] * unit[turn].real();
        odd = odd + differences[r - 1] * unit[turn].imag();
      }
      a[k] = even - TimesMinusI(odd);
      a[radix - k] = even + TimesMinusI(odd);
    }
  }
}

// Splits `stride` interleaved transforms into `radix` times as many. kRadix 0 takes any odd one.
template <int kRadix, typename Point, typename T>
[[gnu::always_inline]] inline void Split(int any_radix, int64_t length, int64_t stride,
                                         const std::complex<T>* roots, const Point* __restrict from,
                                         Point* __restrict to) {
  constexpr int kRoom = kRadix > 0 ? kRadix : kLargestFactor;
  const int radix = kRadix > 0 ? kRadix : any_radix;
  const int64_t span = length / radix;
  std::complex<T> unit[kRoom];
  std::complex<T> twiddles[kRoom];
  Point points[kRoom];
  for (int k = 0; k < radix; ++k) unit[k] = roots[k * span];
  for (int64_t start = 0; start < span; start += stride) {
    for (int k = 1; k < radix; ++k) twiddles[k] = roots[k * start];
    for (int64_t lane = 0; lane < stride; ++lane) {
#pragma GCC unroll 5
      for (int r = 0; r < radix; ++r) points[r] = from[start + lane + r * span];
      Butterfly<kRadix>(points, radix, unit);
      Point* out = to + start * radix + lane;
      out[0] = points[0];
#pragma GCC unroll 5
      for (int k = 1; k < radix; ++k) out[k * stride] = Times(points[k], twiddles[k]);
    }
  }
}

template <typename Point, typename T>
[[gnu::always_inline]] inline void Pass(int radix, int64_t length, int64_t stride,
                                        const std::complex<T>* roots, const Point* from,
                                        Point* to) {
  // clang-format off
  switch (radix) {
    case 2: return Split<2>(radix, length, stride, roots, from, to);
    case 3: return Split<3>(radix, length, stride, roots, from, to);
    case 4: return Split<4>(radix, length, stride, roots, from, to);
    case 5: return Split<5>(radix, length, stride, roots, from, to);
    default: return Split<0>(radix, length, stride, roots, from, to);
  }
  // clang-format on
}

template <typename T>
auto PassFor(const std::complex<T>* /*line*/) {
  return Pass<std::complex<T>, T>;
}

#ifdef __x86_64__
// Not FMA, which would round in another way.
template <typename T>
[[gnu::target("avx2")]] void WidePass(int radix, int64_t length, int64_t stride,
                                      const std::complex<T>* roots, const Bundle<T>* from,
                                      Bundle<T>* to) {
  Pass(radix, length, stride, roots, from, to);
}
#endif

template <typename T>
auto PassFor(const Bundle<T>* /*lines*/) {
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx2")) return WidePass<T>;
#endif
  return Pass<Bundle<T>, T>;
}

}  // namespace

template <typename T>
Plan<T>::Plan(int64_t length) : length_(length) {
  int64_t rest = length;
  for (const int factor : {4, 2, 3, 5, 7, 11, 13, 17, 19, 23, 29, kLargestFactor}) {
    for (; rest % factor == 0; rest /= factor) factors_.push_back(factor);
  }
  if (rest == 1) {
    roots_.resize(length);
    const Roots roots(length);
    for (int64_t k = 0; k < length; ++k) roots_[k] = Complex(roots[k]);
    return;
  }

  padded_ = std::make_unique<Plan>(SmoothLength(2 * length - 1));
  const int64_t longer = padded_->length();
  chirp_.resize(length);
  chirp_spectrum_.resize(longer);
  const Roots roots(2 * length);
  for (int64_t k = 0, square = 0; k < length; square = (square + 2 * k + 1) % (2 * length), ++k) {
    chirp_[k] = Complex(roots[square]);
    chirp_spectrum_[k] = chirp_spectrum_[(longer - k) % longer] =
        std::conj(chirp_[k]) / static_cast<T>(longer);
  }
  std::vector<Complex> work(longer);
  padded_->Forward(chirp_spectrum_.data(), work.data());
}

template <typename T>
void Plan<T>::Forward(Complex* line, Complex* work) const {
  padded_ != nullptr ? Convolve(line, work) : RunPasses(line, work);
}

template <typename T>
void Plan<T>::Forward(Bundle<T>* lines, Bundle<T>* work) const {
  padded_ != nullptr ? Convolve(lines, work) : RunPasses(lines, work);
}

template <typename T>
template <typename Point>
void Plan<T>::RunPasses(Point* line, Point* work) const {
  const auto pass = PassFor(line);
  Point* from = line;
  Point* to = work;
  int64_t stride = 1;
  for (const int radix : factors_) {
    pass(radix, length_, stride, roots_.data(), from, to);
    std::swap(from, to);
    stride *= radix;
  }
  if (from != line) std::copy_n(from, length_, line);
}

template <typename T>
template <typename Point>
void Plan<T>::Convolve(Point* line, Point* work) const {
  const int64_t longer = padded_->length();
  for (int64_t k = 0; k < length_; ++k) work[k] = Times(line[k], chirp_[k]);
  std::fill(work + length_, work + longer, Point{});
  padded_->Forward(work, work + longer);
  for (int64_t k = 0; k < longer; ++k) work[k] = Conjugate(Times(work[k], chirp_spectrum_[k]));
  padded_->Forward(work, work + longer);
  for (int64_t k = 0; k < length_; ++k) line[k] = Times(Conjugate(work[k]), chirp_[k]);
}

template class Plan<float>;
template class Plan<double>;

}  // namespace keyrail::fourier
