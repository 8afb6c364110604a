// The vector loops of the Fourier transforms. They work on bundles. A bundle is one point of each
// of several sequences: a vector of real parts, and then one of imaginary parts. Arrays of bundles
// are aligned as vectors are.
#pragma once

#include <complex>
#include <cstdint>
#include <string_view>
#include <vector>

namespace keyrail::fourier {

inline constexpr int kLargestFactor = 31;
template <typename T>
inline constexpr int kShortestRow = 16 / sizeof(T);

// One pass of Stockham's algorithm over radix * groups * stride bundles. It splits `stride`
// interleaved transforms into `radix` times as many.
template <typename T>
struct Pass {
  int radix;  // 2, 4, 8, or an odd prime.
  int64_t groups;
  int64_t stride;
  std::vector<std::complex<T>> unit;      // The roots of unity of order `radix`.
  std::vector<std::complex<T>> twiddles;  // radix - 1 for each group after the first.
};

// Where the numbers of `count` bundles lie in an ordinary array.
struct Strip {
  enum Packing : uint8_t {
    kComplex,
    kComplexBackwards,  // The first lane has the last number.
    kReal,              // The numbers that the real parts have no room for are the imaginary ones.
  };

  Packing packing;
  int64_t count;
  int64_t step;   // In reals, from one bundle's numbers to the next one's.
  int64_t width;  // How many neighbouring numbers a bundle takes. Its other lanes are zeros.
};

template <typename T>
struct Scale {
  T real;
  T imaginary;
};

template <typename T>
struct BundleLoops {
  using Complex = std::complex<T>;

  int64_t bundle() const { return 2 * lanes; }  // In reals.

  int64_t lanes;
  const BundleLoops<double>& (*in_double)();  // For the same instruction set.
  void (*pass)(const Pass<T>& pass, T* to, const T* from);
  // `sign` multiplies the imaginary parts.
  void (*gather)(T* to, const T* from, const Strip& strip, T sign);
  void (*scatter)(T* to, const T* from, const Strip& strip, Scale<T> scale);
  // Between `lanes` rows of `count` reals, at least kShortestRow, and a vector for each column. The
  // steps are in reals.
  void (*read_rows)(T* to, int64_t step, const T* rows, int64_t row_step, int64_t count);
  void (*write_rows)(T* rows, int64_t row_step, const T* from, int64_t step, int64_t count);
  // Exchanges lanes and points in a square of `lanes` bundles.
  void (*transpose)(T* to, const T* from);
  void (*scale)(T* to, const T* from, int64_t count, Scale<T> scale);
  // Multiplies each bundle by one factor.
  void (*multiply)(T* points, const Complex* factors, int64_t count);
  // Multiplies by the bundles `fine`, or if there are `coarse` factors by coarse * (1 + fine).
  void (*twist)(T* points, const T* fine, const Complex* coarse, int64_t count);
  // From the spectrum of a + i b, for real a and b, to the first length / 2 + 1 terms of theirs.
  void (*separate)(T* a, T* b, const T* both, int64_t length);
  void (*combine)(T* both, const T* a, const T* b, int64_t length);
  // In place, from the spectrum of even points + i * odd points to the first half + 1 terms of the
  // real sequence's. `roots` are those of order 2 * half. `fold` comes before a forward transform
  // that goes the other way.
  void (*unfold)(T* points, const Complex* roots, int64_t half);
  void (*fold)(T* points, const Complex* roots, int64_t half);
  // to = a * b * scale, for ordinary arrays.
  void (*multiply_arrays)(Complex* to, const Complex* a, const Complex* b, int64_t count, T scale);
};

// `target` is Highway's name for an instruction set that this processor has. T is float or double.
template <typename T>
const BundleLoops<T>& BundleLoopsFor(std::string_view target);

}  // namespace keyrail::fourier
