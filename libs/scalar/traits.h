// What the scalar math needs of C++ and cannot say in the kernel language. For generated kernels,
// plugins/codegen has its own versions of these.
#pragma once

#include <cstdint>
#include <limits>
#include <type_traits>

namespace keyrail::scalar {

// The type of a complex number's parts.
template <typename C>
using PartOf = typename C::value_type;

// The type in which an integer wraps.
template <typename T>
using UnsignedOf = std::conditional_t<sizeof(T) <= 4, uint32_t, uint64_t>;

template <typename T>
constexpr T Epsilon() {
  return std::numeric_limits<T>::epsilon();
}

template <typename T>
constexpr T SmallestNormal() {
  return std::numeric_limits<T>::min();
}

template <typename T>
constexpr T Largest() {
  return std::numeric_limits<T>::max();
}

// The library's product, which may recover infinities.
template <typename C>
C LibraryProduct(C a, C b) {
  return a * b;
}

}  // namespace keyrail::scalar
