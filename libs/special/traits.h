// What this library needs of C++ and cannot say in the kernel language. For generated kernels,
// plugins/codegen has its own version.
#pragma once

#include <cmath>

namespace keyrail::special {

template <typename T>
T LogGamma(T x) {
  int unused = 0;  // std::lgamma would put the sign in a global variable, on which threads race.
  return lgamma_r(x, &unused);
}

}  // namespace keyrail::special
