#pragma once

#include <optional>

#include "libs/fourier/chirp.h"
#include "libs/fourier/split_plan.h"

namespace keyrail::fourier {

// The transform of one dense line of any length, in tasks that threads can share.
template <typename T>
class LinePlan {
 public:
  LinePlan(const BundleLoops<T>& loops, const Transform& transform);

  // In reals: of the aligned memory that Run needs, and of that which each task needs.
  int64_t between_size() const;
  int64_t work_size() const { return split_.work_size(); }
  int64_t table_bytes() const;

  // A complex number is two reals.
  void Run(T* out, const T* in, T scale, T* between, const Share<T>& share) const;

 private:
  using Complex = std::complex<T>;

  void Modulate(Complex* padded, const T* in, int64_t begin, int64_t end) const;
  void Demodulate(T* out, const Complex* padded, T scale, int64_t begin, int64_t end) const;

  const BundleLoops<T>& loops_;
  Transform transform_;
  std::optional<Chirp<T>> chirp_;
  SplitPlan<T> split_;  // With a chirp, the forward transform of the longer length.
  std::optional<SplitPlan<T>> back_;
};

}  // namespace keyrail::fourier
