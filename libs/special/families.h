// The families of orthogonal polynomials. It is both C++ and the kernel language.
#pragma once

#include <cstdint>

namespace keyrail::special {

enum Family : uint8_t {
  kChebyshevT,
  kChebyshevU,
  kChebyshevV,
  kChebyshevW,
  kHermiteH,
  kHermiteHe,
  kLaguerre,
  kLegendre,
};

}  // namespace keyrail::special
