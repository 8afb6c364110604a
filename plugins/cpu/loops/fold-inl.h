// Reduces a dense run to one number.
#if defined(KEYRAIL_CPU_FOLD_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef KEYRAIL_CPU_FOLD_INL_H_
#undef KEYRAIL_CPU_FOLD_INL_H_
#else
#define KEYRAIL_CPU_FOLD_INL_H_
#endif

#include "plugins/cpu/loops/vector-inl.h"

HWY_BEFORE_NAMESPACE();
namespace keyrail::cpu::HWY_NAMESPACE {

// A fold has an identity, `Take` to absorb elements, `Apply` to join two vectors of results, and
// `Across` to join the lanes of one.

struct Sum : Add {
  template <typename T>
  static constexpr T kIdentity = 0;
  template <typename D, typename V>
  static HWY_INLINE V Take(D, V total, V x) {
    return hn::Add(total, x);
  }
  template <typename D, typename V>
  static HWY_INLINE auto Across(D d, V v) {
    return hn::ReduceSum(d, v);
  }
};

template <bool kLargest>
struct Extreme : std::conditional_t<kLargest, Maximum, Minimum> {
  static constexpr bool kIsLargest = kLargest;
  template <typename T, typename Limits = std::numeric_limits<T>>
  static constexpr T kIdentity = Limits::has_infinity ? (kLargest ? -kInfinity<T> : kInfinity<T>)
                                                      : (kLargest ? Limits::min() : Limits::max());
  template <typename D, typename V>
  static HWY_INLINE V Take(D d, V best, V x) {
    return Extreme::Apply(d, best, x);
  }
  template <typename D, typename V>
  static HWY_INLINE hn::TFromD<D> Across(D d, V v) {
    if constexpr (hwy::IsFloat<hn::TFromD<D>>()) {
      if (!hn::AllFalse(d, hn::IsNaN(v))) return std::numeric_limits<hn::TFromD<D>>::quiet_NaN();
    }
    return kLargest ? hn::ReduceMax(d, v) : hn::ReduceMin(d, v);
  }
};

// Order does not matter to an extreme. Looking for NaNs on the side, two vectors at a time, keeps
// that test out of the chain that each step waits for. `count` is a multiple of four vectors.
template <typename Op, typename T>
HWY_INLINE Vec<T> FoldFloatExtreme(const T* in, int64_t count) {
  const Tag<T> d;
  const auto pick = [](Vec<T> a, Vec<T> b) KEYRAIL_INLINE_LAMBDA {
    return Op::kIsLargest ? hn::Max(a, b) : hn::Min(a, b);
  };
  Vec<T> front = hn::Set(d, Op::template kIdentity<T>);
  Vec<T> back = front;
  auto nan = hn::IsNaN(front);
  for (const T* end = in + count; in != end; in += 4 * kLanes<T>) {
    Vec<T> x[4];
    KEYRAIL_UNROLL
    for (int k = 0; k < 4; ++k) x[k] = hn::LoadU(d, in + k * kLanes<T>);
    nan = hn::Or(nan, hn::Or(hn::IsEitherNaN(x[0], x[1]), hn::IsEitherNaN(x[2], x[3])));
    front = pick(front, pick(x[0], x[1]));
    back = pick(back, pick(x[2], x[3]));
  }
  return hn::IfThenElse(nan, hn::Set(d, std::numeric_limits<T>::quiet_NaN()), pick(front, back));
}

// Sums are pairwise: no lane takes more than 16 elements in sequence.
template <typename Op, typename T>
Vec<T> FoldToVector(const T* in, int64_t count) {
  const Tag<T> d;
  constexpr int kWays = 4;
  constexpr int64_t kStep = kWays * kLanes<T>;
  constexpr bool kIsFloatExtreme = hwy::IsFloat<T>() && requires { Op::kIsLargest; };
  if (!kIsFloatExtreme && count > 16 * kStep) {
    const int64_t half = (count / kStep + 1) / 2 * kStep;
    const Vec<T> front = FoldToVector<Op>(in, half);
    return Op::Apply(d, front, FoldToVector<Op>(in + half, count - half));
  }
  const Vec<T> identity = hn::Set(d, Op::template kIdentity<T>);
  Vec<T> total = identity;
  int64_t i = 0;
  if constexpr (kIsFloatExtreme) {
    i = count / kStep * kStep;
    total = FoldFloatExtreme<Op>(in, i);
  } else if (count >= kStep) {
    Vec<T> ways[kWays] = {identity, identity, identity, identity};
    for (; i + kStep <= count; i += kStep) {
      KEYRAIL_UNROLL
      for (int k = 0; k < kWays; ++k) {
        ways[k] = Op::Take(d, ways[k], hn::LoadU(d, in + i + k * kLanes<T>));
      }
    }
    total = Op::Apply(d, Op::Apply(d, ways[0], ways[1]), Op::Apply(d, ways[2], ways[3]));
  }
  for (; i + kLanes<T> <= count; i += kLanes<T>) total = Op::Take(d, total, hn::LoadU(d, in + i));
  if (i == count) return total;
  const Vec<T> rest = LoadFirst(d, in + i, count - i);
  return Op::Take(d, total, hn::IfThenElse(hn::FirstN(d, count - i), rest, identity));
}

template <typename Op, typename T>
HWY_INLINE T FoldRun(const T* in, int64_t count) {
  return Op::Across(Tag<T>(), FoldToVector<Op>(in, count));
}

}  // namespace keyrail::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
