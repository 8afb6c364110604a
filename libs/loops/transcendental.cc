// Pointwise loops for trigonometric and hyperbolic functions, and the kin of exp and log.
#define HWY_TARGET_INCLUDE "libs/loops/transcendental.cc"
#include "hwy/foreach_target.h"
// Headers that are compiled for each target have to follow that one.
#include "libs/loops/map-inl.h"
#include "libs/loops/math-inl.h"

HWY_BEFORE_NAMESPACE();
namespace keyrail::loops::HWY_NAMESPACE {

// SLEEF's usual three reduce a whole vector in the way that its largest element needs, so a result
// would depend on its neighbours. These variants do not.
#undef KEYRAIL_PERIODIC_OP
#if HWY_TARGET == HWY_AVX3
#define KEYRAIL_PERIODIC_OP(Op, name) \
  KEYRAIL_SLEEF(Op, Sleef_finz_##name##f16_u35avx512f, Sleef_finz_##name##d8_u35avx512f, 1)
#elif HWY_TARGET == HWY_AVX2
#define KEYRAIL_PERIODIC_OP(Op, name) \
  KEYRAIL_SLEEF(Op, Sleef_finz_##name##f8_u35avx2, Sleef_finz_##name##d4_u35avx2, 1)
#elif HWY_ARCH_X86
#define KEYRAIL_PERIODIC_OP(Op, name) \
  KEYRAIL_SLEEF(Op, Sleef_cinz_##name##f4_u35sse2, Sleef_cinz_##name##d2_u35sse2, 1)
#else
#define KEYRAIL_PERIODIC_OP(Op, name) \
  KEYRAIL_SLEEF(Op, Sleef_finz_##name##f4_u35advsimd, Sleef_finz_##name##d2_u35advsimd, 1)
#endif
KEYRAIL_PERIODIC_OP(Sin, sin);
KEYRAIL_PERIODIC_OP(Cos, cos);
KEYRAIL_PERIODIC_OP(Tan, tan);

KEYRAIL_SLEEF_OP(Asin, asin, 1, 35);
KEYRAIL_SLEEF_OP(Acos, acos, 1, 35);
KEYRAIL_SLEEF_OP(Atan, atan, 1, 35);
KEYRAIL_SLEEF_OP(Atan2, atan2, 2, 35);
KEYRAIL_SLEEF_OP(Atanh, atanh, 1, 10);
// The finer versions of these give whole answers exactly.
KEYRAIL_SLEEF_OP(Log2, log2, 1, 10);
KEYRAIL_SLEEF_OP(Log10, log10, 1, 10);
KEYRAIL_SLEEF_OP(Hypot, hypot, 2, 05);
// These overflow on the way for large arguments.
KEYRAIL_SLEEF_OP(ModestAsinh, asinh, 1, 10);
KEYRAIL_SLEEF_OP(ModestAcosh, acosh, 1, 10);
KEYRAIL_SLEEF_OP(SleefLog1p, log1p, 1, 10);

namespace {

// For a function that is log(kFactor x), to the last digit, for a large x.
template <typename Modest, int kFactor>
struct EndsAsLog {
  template <typename D, typename V>
  static HWY_INLINE V Apply(D d, V x) {
    const V modest = Modest::Apply(d, x);
    const auto large = hn::Gt(x, hn::Set(d, 0x1p60));
    if (hn::AllFalse(d, large)) return modest;
    return hn::IfThenElse(large, hn::Add(Log::Apply(d, x), hn::Set(d, std::log(kFactor))), modest);
  }
};

// SLEEF's also halves the smallest arguments away.
KEYRAIL_VECTOR_OP(ModestLog1p, (D d, V x),
                  hn::IfThenElse(hn::Lt(hn::Abs(x), hn::Set(d, 0x1p-60)), x,
                                 SleefLog1p::Apply(d, x)));

using Log1p = EndsAsLog<ModestLog1p, 1>;
using Acosh = EndsAsLog<ModestAcosh, 2>;
KEYRAIL_VECTOR_OP(Asinh, (D d, V x),
                  hn::CopySign(EndsAsLog<ModestAsinh, 2>::Apply(d, hn::Abs(x)), x));

// An argument for which even exp(x) / 2 is infinite.
template <typename D>
HWY_INLINE hn::Vec<D> Overflowing(D d) {
  return hn::Set(d, sizeof(hn::TFromD<D>) == 4 ? 90 : 711);
}

struct Expm1 {
  template <typename D, typename V>
  static HWY_INLINE V Apply(D d, V x) {
    const V one = hn::Set(d, 1);
    const V limit = hn::Set(d, 40);  // Beyond it, either exp(x) or 1 is too small to count.
    const V bounded = hn::Neg(AtMost(hn::Neg(AtMost(x, Overflowing(d))), limit));
    const SplitExp<hn::TFromD<D>> split(bounded);
    const V power = split.Scale(one);
    const V near = hn::CopySign(hn::MulAdd(power, split.fraction(), hn::Sub(power, one)), x);
    return hn::IfThenElse(hn::Gt(x, limit), split.Scale(hn::Add(split.fraction(), one)), near);
  }
};

// exp(x) / 2 for a positive x, which is finite for a little longer than exp(x) is.
template <typename D, typename V>
HWY_INLINE V HalfExp(D d, V x) {
  const V half = hn::Set(d, 0.5);
  const SplitExp<hn::TFromD<D>> split(AtMost(x, Overflowing(d)));
  return split.Scale(hn::MulAdd(split.fraction(), half, half));
}

struct Cosh {
  template <typename D, typename V>
  static HWY_INLINE V Apply(D d, V x) {
    const V half = HalfExp(d, hn::Abs(x));
    return hn::Add(half, hn::Div(hn::Set(d, 0.25), half));
  }
};

// Its series below 1, where exp(x) and exp(-x) would cancel.
struct Sinh {
  template <typename D, typename V>
  static HWY_INLINE V Apply(D d, V x) {
    constexpr int kTerms = sizeof(hn::TFromD<D>) == 4 ? 5 : 8;
    static constexpr auto kOddTerms = [] {
      std::array<double, kTerms> odd{};
      for (int i = 0; i < kTerms; ++i) odd[i] = InverseFactorials<2 * kTerms + 1, 3>()[2 * i];
      return odd;
    }();
    const V size = hn::Abs(x);
    const V square = hn::Mul(x, x);
    const V series = hn::MulAdd(hn::Mul(size, square), Polynomial(d, square, kOddTerms), size);
    const V half = HalfExp(d, size);
    const V difference = hn::Sub(half, hn::Div(hn::Set(d, 0.25), half));
    return hn::CopySign(hn::IfThenElse(hn::Lt(size, hn::Set(d, 1)), series, difference), x);
  }
};

struct LogAddExp {
  template <typename D, typename V>
  static HWY_INLINE V Apply(D d, V a, V b) {
    // Equal infinities have no difference.
    const V gap = hn::IfThenZeroElse(hn::Eq(a, b), hn::Neg(hn::Abs(hn::Sub(a, b))));
    return hn::Add(Maximum::Apply(d, a, b), ModestLog1p::Apply(d, Exp::Apply(d, gap)));
  }
};

void AddLoops(Loops& loops) {
  AddMap<Sin>(loops, "sin", Floats());
  AddMap<Cos>(loops, "cos", Floats());
  AddMap<Tan>(loops, "tan", Floats());
  AddMap<Asin>(loops, "asin", Floats());
  AddMap<Acos>(loops, "acos", Floats());
  AddMap<Atan>(loops, "atan", Floats());
  AddMap<Atan2>(loops, "atan2", Floats());
  AddMap<Sinh>(loops, "sinh", Floats());
  AddMap<Cosh>(loops, "cosh", Floats());
  AddMap<Asinh>(loops, "asinh", Floats());
  AddMap<Acosh>(loops, "acosh", Floats());
  AddMap<Atanh>(loops, "atanh", Floats());
  AddMap<Expm1>(loops, "expm1", Floats());
  AddMap<Log1p>(loops, "log1p", Floats());
  AddMap<Log2>(loops, "log2", Floats());
  AddMap<Log10>(loops, "log10", Floats());
  AddMap<LogAddExp>(loops, "logaddexp", Floats());
  AddMap<Hypot>(loops, "hypot", Floats());
}

}  // namespace
}  // namespace keyrail::loops::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
KEYRAIL_EXPORT_LOOPS(AddTranscendentalLoops)
#endif
