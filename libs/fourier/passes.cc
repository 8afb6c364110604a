#include "libs/fourier/passes.h"

#include <algorithm>
#include <bit>

#include "libs/fourier/roots.h"

namespace keyrail::fourier {
namespace {

constexpr int kOddPrimes[] = {3, 5, 7, 11, 13, 17, 19, 23, 29, kLargestFactor};

std::vector<int> RadicesOf(int64_t length) {
  std::vector<int> radices;
  for (int twos = std::countr_zero<uint64_t>(length); twos > 0;) {
    const int taken = twos == 4 ? 2 : std::min(twos, 3);  // Two 4s are better than 8 and 2.
    radices.push_back(1 << taken);
    twos -= taken;
  }
  for (const int prime : kOddPrimes) {
    for (; length % prime == 0; length /= prime) radices.push_back(prime);
  }
  return radices;
}

}  // namespace

bool HasSmallFactors(int64_t length) {
  length >>= std::countr_zero<uint64_t>(length);
  for (const int prime : kOddPrimes) {
    while (length >= prime && length % prime == 0) length /= prime;
  }
  return length == 1;
}

template <typename T>
Passes<T>::Passes(const BundleLoops<T>& loops, int64_t length) : loops_(loops), length_(length) {
  const Roots<T> roots(length);
  int64_t stride = 1;
  for (const int radix : RadicesOf(length)) {
    Pass<T> pass = {radix, length / radix / stride, stride};
    for (int k = 0; k < radix; ++k) pass.unit.push_back(roots[length / radix * k]);
    pass.twiddles.reserve((pass.groups - 1) * (radix - 1));
    for (int64_t group = 1; group < pass.groups; ++group) {
      for (int k = 1; k < radix; ++k) pass.twiddles.push_back(roots[group * stride * k]);
    }
    passes_.push_back(std::move(pass));
    stride *= radix;
  }
}

template <typename T>
void Passes<T>::Run(T*& points, T*& spare) const {
  std::swap(points, spare);
  RunFrom(spare, points, spare);
}

template <typename T>
void Passes<T>::RunFrom(const T* from, T*& points, T*& spare) const {
  if (passes_.empty()) std::copy_n(from, loops_.bundle(), points);
  for (const Pass<T>& pass : passes_) {
    if (from == points) std::swap(points, spare);
    loops_.pass(pass, points, from);
    from = points;
  }
}

template class Passes<float>;
template class Passes<double>;

}  // namespace keyrail::fourier
