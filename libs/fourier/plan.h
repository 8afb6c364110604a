// The discrete Fourier transform of one dense line, in n log n time at every length.
#pragma once

#include <complex>
#include <cstdint>
#include <memory>
#include <vector>

namespace keyrail::fourier {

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

 private:
  void RunPasses(Complex* line, Complex* work) const;
  void Convolve(Complex* line, Complex* work) const;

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
