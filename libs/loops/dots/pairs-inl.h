// Vectors whose 32-bit lanes each hold a pair of 16-bit numbers.
#if defined(KEYRAIL_LOOPS_DOTS_PAIRS_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef KEYRAIL_LOOPS_DOTS_PAIRS_INL_H_
#undef KEYRAIL_LOOPS_DOTS_PAIRS_INL_H_
#else
#define KEYRAIL_LOOPS_DOTS_PAIRS_INL_H_
#endif

#include "libs/loops/dots/dots.h"
#include "libs/loops/widening-inl.h"

HWY_BEFORE_NAMESPACE();
namespace keyrail::loops::HWY_NAMESPACE {

using Pairs = Vec<int16_t>;
inline constexpr Tag<int16_t> kPairs;
inline constexpr int64_t kVectorBytes = 2 * kLanes<int16_t>;

HWY_INLINE Pairs LoadPairs(const void* from) {
  return hn::BitCast(kPairs, hn::LoadU(Tag<uint8_t>(), static_cast<const uint8_t*>(from)));
}

// sums + a[0] b[0] + a[1] b[1] in each lane: of integers, or of bfloat16 if the sums are floats.
template <typename Sums>
HWY_INLINE Sums AddPairProducts(Sums sums, Pairs a, Pairs b) {
  const hn::DFromV<Sums> d;
  const Tag<std::conditional_t<hwy::IsFloat<hn::TFromV<Sums>>(), hwy::bfloat16_t, int16_t>> narrow;
  if constexpr (HWY_TARGET <= (hwy::IsFloat<hn::TFromV<Sums>>() ? HWY_AVX3_ZEN4 : HWY_AVX3_DL)) {
    Sums odd = hn::Zero(d);
    sums =
        hn::ReorderWidenMulAccumulate(d, hn::BitCast(narrow, a), hn::BitCast(narrow, b), sums, odd);
    return hn::RearrangeToOddPlusEven(sums, odd);
  } else {
    return hn::Add(sums,
                   hn::WidenMulPairwiseAdd(d, hn::BitCast(narrow, a), hn::BitCast(narrow, b)));
  }
}

// Each 16 bits of codes hold this many. A *plane* has the same one of those from every lane.
template <int kBits>
inline constexpr int kPlanes = 16 / kBits;
// What a plane's numbers exceed their codes by.
template <int kBits>
inline constexpr int16_t kExcess = kBits == 4 ? 8 : 0;

template <int kBits>
HWY_INLINE Pairs PlaneOf(Pairs packed, int plane) {
  if constexpr (kBits == 8) {
    return hn::ShiftRight<8>(plane == 0 ? hn::ShiftLeft<8>(packed) : packed);
  } else {
    const auto shifted = hn::ShiftRightSame(hn::BitCast(Tag<uint16_t>(), packed), 4 * plane);
    if (plane == 0) return hn::And(packed, hn::Set(kPairs, 15));
    if (plane == 3) return hn::BitCast(kPairs, shifted);
    return hn::And(hn::BitCast(kPairs, shifted), hn::Set(kPairs, 15));
  }
}

}  // namespace keyrail::loops::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
