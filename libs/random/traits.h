// What this library needs of C++ and cannot say in the kernel language. For generated kernels,
// plugins/codegen has its own versions of these.
#pragma once

#include <bit>
#include <cstdint>

// A C++ compiler needs no hint to unroll this library's short loops.
#define KR_UNROLL

namespace keyrail::random {

template <typename To, typename From>
To BitCast(From from) {
  return std::bit_cast<To>(from);
}

// The high 64 bits of the whole product.
inline uint64_t HighProduct(uint64_t a, uint64_t b) {
  return static_cast<uint64_t>(__uint128_t{a} * b >> 64);
}

}  // namespace keyrail::random
