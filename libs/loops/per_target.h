// What the files that Highway compiles once for each target share, and need only once.
#pragma once

#include <algorithm>
#include <cstring>
#include <limits>
#include <utility>

#include "keyrail/sdk/element.h"
#include "libs/loops/loops.h"

// Defines `name(target, loops)`, which calls that target's `AddLoops(loops)`.
#define KEYRAIL_EXPORT_LOOPS(name)                                                    \
  namespace keyrail::loops {                                                          \
  void name(int64_t target, Loops& loops) { HWY_VISIT_TARGETS(KEYRAIL_ADD_LOOPS_IF) } \
  }
#define KEYRAIL_ADD_LOOPS_IF(candidate, space) \
  if (target == (candidate)) space::AddLoops(loops);

// For loops over arrays of vectors, which stay in registers only if every index is a constant.
#define KEYRAIL_UNROLL _Pragma("GCC unroll 16")

namespace keyrail::loops {

template <typename... T>
struct Types {};

using Floats = Types<float, double>;
using Signed = Types<int8_t, int16_t, int32_t, int64_t>;
using Unsigned = Types<uint8_t, uint16_t, uint32_t, uint64_t>;

template <typename T, typename... All>
constexpr KrDType PlaceAmong() {
  KrDType place = 1;
  static_cast<void>(((std::is_same_v<T, All> || (++place, false)) || ...));
  return place;
}

template <typename T>
inline constexpr KrDType kDTypeOf =
    PlaceAmong<T, bool, int8_t, int16_t, int32_t, int64_t, uint8_t, uint16_t, uint32_t, uint64_t,
               Float16, BFloat16, float, double, std::complex<float>, std::complex<double>,
               Float8E4M3FN, Float8E5M2>();
static_assert(kDTypeOf<Float8E5M2> == kNumDTypes - 1);

// How a T lies in memory. A foreign bool may hold any byte, which C++'s may not.
template <typename T>
using Stored = std::conditional_t<std::is_same_v<T, bool>, uint8_t, T>;

template <typename To, typename From>
[[gnu::always_inline]] inline Stored<To> ConvertStored(Stored<From> from) {
  if constexpr (std::is_same_v<From, bool>) {
    return ConvertElement<To>(static_cast<uint8_t>(from != 0));
  } else {
    return ConvertElement<To>(from);
  }
}

}  // namespace keyrail::loops
