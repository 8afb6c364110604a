// The discrete Fourier transform of dense lines, in n log n time at every length.
#pragma once

#include <complex>
#include <cstdint>
#include <memory>
#include <vector>

namespace keyrail::fourier {

// One point of each of several lines, which a transform takes for little more than the cost of one.
// Every line gets the very bits that it would get alone.
template <typename T>
struct Bundle {
  static constexpr int kLines = 32 / sizeof(T);
  // NOLINTNEXTLINE(modernize-use-using): an alias would lose the attributes.
  typedef T Lanes __attribute__((vector_size(32), aligned(16)));

  const Lanes& real() const { return re; }
  const Lanes& imag() const { return im; }

  Lanes re;
  Lanes im;
};

// Immutable, so threads can share it. T is float or double.
template <typename T>
class Plan {
 public:
  using Complex = std::complex<T>;

  explicit Plan(int64_t length);

  int64_t length() const { return length_; }
  // How many elements `work` must have.
  int64_t work_length() const { return padded_ != nullptr ? 2 * padded_->length() : length_; }

  // line[k] = the sum of line[j] * exp(-2 pi i j k / length). The inverse is this between two
  // conjugations.
  void Forward(Complex* line, Complex* work) const;
  void Forward(Bundle<T>* lines, Bundle<T>* work) const;

 private:
  // A Point is a Complex or a Bundle.
  template <typename Point>
  void RunPasses(Point* line, Point* work) const;
  template <typename Point>
  void Convolve(Point* line, Point* work) const;

  int64_t length_;
  // A length with small factors takes one Stockham pass for each.
  std::vector<int> factors_;
  std::vector<Complex> roots_;
  // Any other is Bluestein's convolution with a chirp, at a longer length that has small factors.
  std::unique_ptr<const Plan> padded_;
  std::vector<Complex> chirp_;
  std::vector<Complex> chirp_spectrum_;
};

}  // namespace keyrail::fourier
