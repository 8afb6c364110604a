#include "libs/fourier/bundle_plan.h"

#include <algorithm>

#include "libs/fourier/roots.h"

namespace keyrail::fourier {

template <typename T>
BundlePlan<T>::BundlePlan(const BundleLoops<T>& loops, const Transform& transform)
    : loops_(loops),
      transform_(transform),
      chirp_(HasSmallFactors(transform.length)
                 ? std::nullopt
                 : std::make_optional<Chirp<T>>(loops, Transform{ComplexLength()}, /*unit=*/1)),
      passes_(loops, chirp_ ? chirp_->padded_length() : ComplexLength()) {
  if (!IsFolded()) return;
  const Roots<T> roots(transform.length);
  for (int64_t k = 0; 4 * k <= transform.length; ++k) folding_roots_.push_back(roots[k]);
}

template <typename T>
int64_t BundlePlan<T>::table_bytes() const {
  return (passes_.length() + folding_roots_.size()) * 2 * sizeof(T) +
         (chirp_ ? chirp_->table_bytes() : 0);
}

template <typename T>
void BundlePlan<T>::Convolve(T*& points, T*& spare) const {
  const int64_t length = ComplexLength();
  const int64_t longer = passes_.length();
  loops_.multiply(points, chirp_->factors.data(), length);
  std::fill(points + length * loops_.bundle(), points + longer * loops_.bundle(), 0);
  passes_.Run(points, spare);
  loops_.multiply(points, chirp_->spectrum.data(), longer);
  loops_.scale(points, points, longer, {1, -1});
  passes_.Run(points, spare);
  loops_.scale(points, points, length, {1, -1});
  loops_.multiply(points, chirp_->factors.data(), length);
}

template <typename T>
T* BundlePlan<T>::Run(T* points, T* spare) const {
  const int64_t length = ComplexLength();
  const int64_t bundle = loops_.bundle();
  if (transform_.inverse && IsFolded()) {
    loops_.fold(points, folding_roots_.data(), length);
  } else if (transform_.inverse && transform_.real) {
    std::fill(points + loops_.lanes, points + bundle, 0);
    for (int64_t k = 1; 2 * k < length; ++k) {
      loops_.scale(points + (length - k) * bundle, points + k * bundle, 1, {1, -1});
    }
  }
  chirp_ ? Convolve(points, spare) : passes_.Run(points, spare);
  if (!transform_.inverse && IsFolded()) {
    loops_.unfold(points, folding_roots_.data(), length);
  } else if (!transform_.inverse && transform_.real) {
    std::fill(points + loops_.lanes, points + bundle, 0);
  }
  return points;
}

template class BundlePlan<float>;
template class BundlePlan<double>;

}  // namespace keyrail::fourier
