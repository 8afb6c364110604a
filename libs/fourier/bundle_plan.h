#pragma once

#include <optional>

#include "libs/fourier/chirp.h"
#include "libs/fourier/passes.h"

namespace keyrail::fourier {

// The transforms of as many lines as a bundle has lanes, of any length. A line's result does not
// depend on its lane, or on the other lines.
template <typename T>
class BundlePlan {
 public:
  BundlePlan(const BundleLoops<T>& loops, const Transform& transform);

  // In reals, of each of the two arrays.
  int64_t room() const { return (passes_.length() + 1) * loops_.bundle(); }
  // From one vector of a real signal to the next. Whatever lies between them has to be zero.
  int64_t real_step() const { return IsFolded() ? loops_.lanes : loops_.bundle(); }
  int64_t table_bytes() const;

  // Gives the array that holds the result. The exponent is always negative: for an inverse, the
  // caller conjugates the input and the result.
  T* Run(T* points, T* spare) const;

 private:
  // A real line of even length is a complex one of half the length.
  bool IsFolded() const { return transform_.real && transform_.length % 2 == 0; }
  int64_t ComplexLength() const { return transform_.length / (IsFolded() ? 2 : 1); }
  void Convolve(T*& points, T*& spare) const;

  const BundleLoops<T>& loops_;
  Transform transform_;
  std::optional<Chirp<T>> chirp_;
  Passes<T> passes_;
  std::vector<std::complex<T>> folding_roots_;
};

}  // namespace keyrail::fourier
