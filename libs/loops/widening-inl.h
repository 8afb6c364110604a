// For loops that read half types, and widen them in registers.
#if defined(KEYRAIL_LOOPS_WIDENING_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef KEYRAIL_LOOPS_WIDENING_INL_H_
#undef KEYRAIL_LOOPS_WIDENING_INL_H_
#else
#define KEYRAIL_LOOPS_WIDENING_INL_H_
#endif

#include "libs/loops/vector-inl.h"

HWY_BEFORE_NAMESPACE();
namespace keyrail::loops::HWY_NAMESPACE {

// The type in which arithmetic on an `Element` is done.
template <typename Element>
using Wide = std::conditional_t<sizeof(Element) == 2, float, Element>;

// A whole vector, from an address that may be misaligned.
template <typename Element>
HWY_INLINE Vec<Wide<Element>> LoadWide(const Element* from) {
  const Tag<Wide<Element>> d;
  if constexpr (sizeof(Element) > 2) {
    return hn::LoadU(d, from);
  } else {
    const Tag<uint32_t> words;
    const auto bits =
        hn::LoadU(hn::Rebind<uint16_t, Tag<float>>(), reinterpret_cast<const uint16_t*>(from));
    if constexpr (std::is_same_v<Element, BFloat16>) {
      return hn::BitCast(d, hn::ShiftLeft<16>(hn::PromoteTo(words, bits)));
    } else if constexpr (HWY_TARGET == HWY_SSE2) {  // Highway's emulation there has no infinities.
      const auto wide = hn::PromoteTo(words, bits);
      const auto shifted = hn::ShiftRight<4>(hn::ShiftLeft<17>(wide));
      const auto size = hn::Mul(hn::BitCast(d, shifted), hn::Set(d, 0x1p112F));
      const auto special = hn::IfThenElseZero(hn::Ge(size, hn::Set(d, 0x1p16F)), hn::Inf(d));
      return hn::CopySignToAbs(hn::Or(size, special), hn::BitCast(d, hn::ShiftLeft<16>(wide)));
    } else {
      return hn::PromoteTo(d, hn::BitCast(hn::Rebind<hwy::float16_t, Tag<float>>(), bits));
    }
  }
}

template <typename Element>
HWY_NOINLINE Vec<Wide<Element>> LoadCopyOfPart(const void* from, int64_t count) {
  alignas(64) Element elements[kLanes<Wide<Element>>] = {};
  std::memcpy(elements, from, count * sizeof(Element));
  return LoadWide(elements);
}

template <typename Element>
HWY_INLINE Vec<Wide<Element>> LoadWide(Whole place, const Element* array) {
  return LoadWide(array + place.index);
}

// The other lanes are zeros. Only a whole vector can be loaded straight from any address.
template <typename Element>
HWY_INLINE Vec<Wide<Element>> LoadWide(Part place, const Element* array) {
  if constexpr (sizeof(Element) > 2) {
    if (HWY_LIKELY(reinterpret_cast<uintptr_t>(array) % alignof(Element) == 0)) {
      return place.Load(Tag<Element>(), array);
    }
  }
  return LoadCopyOfPart<Element>(array + place.index, place.count);
}

// Calls `body.template operator()<Element>()` for float32 or a half type.
template <typename Body>
HWY_INLINE void VisitSingleOrHalf(KrDType dtype, Body body) {
  if (dtype == KR_DTYPE_FLOAT16) return body.template operator()<Float16>();
  if (dtype == KR_DTYPE_BFLOAT16) return body.template operator()<BFloat16>();
  body.template operator()<float>();
}

template <typename D>
HWY_INLINE hn::Vec<hn::Full128<float>> SumOfBlocks(D, hn::Vec<D> v) {
  if constexpr (hn::MaxLanes(D()) == 4) {
    return v;
  } else {
    const hn::Half<D> half;
    return SumOfBlocks(half, hn::Add(hn::LowerHalf(half, v), hn::UpperHalf(half, v)));
  }
}

// The sum of the lanes of each vector, with a third of the work that four separate sums take.
HWY_INLINE hn::Vec<hn::Full128<float>> SumsOfFour(const Vec<float> (&v)[4]) {
  const Tag<float> d;
  const auto merge = [&](Vec<float> a, Vec<float> b) KEYRAIL_INLINE_LAMBDA {
    return hn::Add(hn::InterleaveLower(d, a, b), hn::InterleaveUpper(d, a, b));
  };
  return SumOfBlocks(d, merge(merge(v[0], v[2]), merge(v[1], v[3])));
}

}  // namespace keyrail::loops::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
