#pragma once

#include "libs/fourier/bundle_loops.h"

namespace keyrail::fourier {

bool HasSmallFactors(int64_t length);

// The forward transform of bundles, in one Stockham pass for each factor of the length.
template <typename T>
class Passes {
 public:
  // The length has small factors.
  Passes(const BundleLoops<T>& loops, int64_t length);

  int64_t length() const { return length_; }

  // Swaps the two arrays as it goes, so that `points` leads to the result.
  void Run(T*& points, T*& spare) const;
  // The same for bundles that are elsewhere, and stay as they are.
  void RunFrom(const T* from, T*& points, T*& spare) const;

 private:
  const BundleLoops<T>& loops_;
  int64_t length_;
  std::vector<Pass<T>> passes_;
};

}  // namespace keyrail::fourier
