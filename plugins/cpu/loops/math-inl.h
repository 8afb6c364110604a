// Elementary functions of vectors, over the whole range of their type.
#if defined(KEYRAIL_CPU_MATH_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef KEYRAIL_CPU_MATH_INL_H_
#undef KEYRAIL_CPU_MATH_INL_H_
#else
#define KEYRAIL_CPU_MATH_INL_H_
#endif

#include "hwy/contrib/math/math-inl.h"
#include "plugins/cpu/loops/vector-inl.h"

HWY_BEFORE_NAMESPACE();
namespace keyrail::cpu::HWY_NAMESPACE {

// Highway's functions are the fastest, but leave large and special arguments to their caller.

struct Exp {
  template <typename D, typename V>
  static HWY_INLINE V Apply(D d, V x) {
    constexpr bool kFloat = sizeof(hn::TFromD<D>) == 4;
    const V overflows = hn::Set(d, kFloat ? 89 : 710);
    // Arguments that give zero are kept out of the arithmetic, where underflow can be slow.
    const auto vanishes = hn::Lt(x, hn::Set(d, kFloat ? -104 : -746));
    const V bounded = hn::IfThenZeroElse(vanishes, hn::Min(x, overflows));
    return hn::IfThenElse(hn::IsNaN(x), x, hn::IfThenZeroElse(vanishes, hn::Exp(d, bounded)));
  }
};

struct Log {
  template <typename D, typename V>
  static HWY_INLINE V Apply(D d, V x) {
    const V zero = hn::Zero(d);
    const V infinity = hn::Inf(d);
    const auto ordinary = hn::And(hn::Gt(x, zero), hn::Lt(x, infinity));
    V special = hn::IfThenElse(hn::Eq(x, zero), hn::Neg(infinity), x);
    special = hn::IfThenElse(hn::Lt(x, zero), hn::NaN(d), special);
    return hn::IfThenElse(ordinary, hn::Log(d, hn::IfThenElse(ordinary, x, hn::Set(d, 1))),
                          special);
  }
};

KEYRAIL_VECTOR_OP(Tanh, (D d, V x), hn::IfThenElse(hn::IsNaN(x), x, hn::Tanh(d, x)));

// Defines `Op::Apply` by SLEEF's function `name` of one or two vectors, accurate to 1 ULP. sleef.h
// declares only what the whole file's instruction set allows, so this has its own declarations.
#undef KEYRAIL_SLEEF_OP
#if HWY_TARGET == HWY_AVX3
#define KEYRAIL_SLEEF_OP(Op, name, arity) \
  KEYRAIL_SLEEF(Op, Sleef_##name##f16_u10avx512f, Sleef_##name##d8_u10avx512f, arity)
#elif HWY_TARGET == HWY_AVX2
#define KEYRAIL_SLEEF_OP(Op, name, arity) \
  KEYRAIL_SLEEF(Op, Sleef_##name##f8_u10avx2, Sleef_##name##d4_u10avx2, arity)
#else
#define KEYRAIL_SLEEF_OP(Op, name, arity) \
  KEYRAIL_SLEEF(Op, Sleef_##name##f4_u10, Sleef_##name##d2_u10, arity)
#endif
#define KEYRAIL_RAW_1(T) decltype(Vec<T>().raw)
#define KEYRAIL_RAW_2(T) KEYRAIL_RAW_1(T), KEYRAIL_RAW_1(T)
#define KEYRAIL_SLEEF(Op, for_float, for_double, arity)                                  \
  extern "C" KEYRAIL_RAW_1(float) for_float(KEYRAIL_RAW_##arity(float));                 \
  extern "C" KEYRAIL_RAW_1(double) for_double(KEYRAIL_RAW_##arity(double));              \
  struct Op {                                                                            \
    template <typename D, typename... V>                                                 \
      requires(sizeof...(V) == arity)                                                    \
    static HWY_INLINE hn::Vec<D> Apply(D, V... v) {                                      \
      if constexpr (sizeof(hn::TFromD<D>) == 4) return hn::Vec<D>{for_float(v.raw...)};  \
      if constexpr (sizeof(hn::TFromD<D>) == 8) return hn::Vec<D>{for_double(v.raw...)}; \
    }                                                                                    \
  }

KEYRAIL_SLEEF_OP(Erf, erf, 1);
KEYRAIL_SLEEF_OP(Pow, pow, 2);

}  // namespace keyrail::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
