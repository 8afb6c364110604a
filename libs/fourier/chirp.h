#pragma once

#include "libs/fourier/bundle_loops.h"
#include "libs/fourier/transform.h"

namespace keyrail::fourier {

// The tables of Bluestein's algorithm, which takes any length. It multiplies by a chirp, convolves
// with the chirp's conjugate, and multiplies by the chirp again. The convolution goes through
// transforms of a longer length that has small factors.
template <typename T>
struct Chirp {
  // The longer length is a multiple of `unit`.
  Chirp(const BundleLoops<T>& loops, const Transform& transform, int64_t unit);

  int64_t padded_length() const { return spectrum.size(); }
  int64_t table_bytes() const { return (factors.size() + spectrum.size()) * 2 * sizeof(T); }

  std::vector<std::complex<T>> factors;
  std::vector<std::complex<T>> spectrum;  // Divided by its length.
};

}  // namespace keyrail::fourier
