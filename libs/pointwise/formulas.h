// The formulas of table.h as functions of single numbers: `Hypot::Of(3.0, 4.0)`. Generated kernels
// are made from the same text, so a formula keeps to the kernel language
// (docs/reference/kernel-language.md).
//
// A formula has a clause for each kind of number, as in `FLOAT(tan(x)) COMPLEX(ComplexTan(x))`. The
// operands are x, y and z, of type T, and the caller converts the result. Half types compute in
// float. What needs more than an expression is a function in functions.h.
#pragma once

#include <bit>

#include "libs/pointwise/functions.h"

namespace keyrail::pointwise {

// These two need more than the kernel language, so plugins/codegen has its own.

template <typename T>
T NextFloat(T from, T to) {
  using Bits = scalar::UnsignedOf<T>;
  return std::bit_cast<T>(scalar::NextAfter(std::bit_cast<Bits>(from), std::bit_cast<Bits>(to),
                                            std::bit_cast<Bits>(T(INFINITY))));
}

// In double, since float would lose its digits near the zeros at negative arguments.
template <typename T>
T LogGamma(T x) {
  int sign = 0;  // std::lgamma would put it in a global variable, on which threads race.
  return static_cast<T>(lgamma_r(x, &sign));
}

// clang-format off
#define KEYRAIL_CLAUSE(condition, ...) if constexpr (condition) { return __VA_ARGS__; }
#define INTEGER(...) KEYRAIL_CLAUSE(is_integral_v<T>, __VA_ARGS__)
#define FLOAT(...) KEYRAIL_CLAUSE(is_floating_point_v<T>, __VA_ARGS__)
#define COMPLEX(...) KEYRAIL_CLAUSE(!is_integral_v<T> && !is_floating_point_v<T>, __VA_ARGS__)
#define REAL(...) INTEGER(__VA_ARGS__) FLOAT(__VA_ARGS__)
#define INEXACT(...) FLOAT(__VA_ARGS__) COMPLEX(__VA_ARGS__)
#define ANY(...) return __VA_ARGS__;
// clang-format on

// `Of` returns void for a kind of number that the formula has no clause for.
#define KEYRAIL_ROW(Name, name, arity, kinds, typing, cost, python, doc, ...)                    \
  struct Name {                                                                                  \
    template <typename T>                                                                        \
    static auto Of([[maybe_unused]] T x, [[maybe_unused]] T y = {}, [[maybe_unused]] T z = {}) { \
      using namespace std;                                                                       \
      using namespace scalar;                                                                    \
      __VA_ARGS__                                                                                \
    }                                                                                            \
  };
#include "libs/pointwise/table.h"

#undef KEYRAIL_CLAUSE
#undef INTEGER
#undef FLOAT
#undef COMPLEX
#undef REAL
#undef INEXACT
#undef ANY

template <typename Formula, typename T>
inline constexpr bool kHasClause = !std::is_same_v<decltype(Formula::Of(T())), void>;

}  // namespace keyrail::pointwise
