// Pointwise loops that round, clip, shift, classify, and handle signs.
#define HWY_TARGET_INCLUDE "libs/loops/piecewise.cc"
#include "hwy/foreach_target.h"
// Headers that are compiled for each target have to follow that one.
#include "libs/loops/map-inl.h"

HWY_BEFORE_NAMESPACE();
namespace keyrail::loops::HWY_NAMESPACE {
namespace {

// Where Highway emulates rounding, a zero may lose its sign.
KEYRAIL_VECTOR_OP(Floor, (D, V x), hn::CopySign(hn::Floor(x), x));
KEYRAIL_VECTOR_OP(Ceil, (D, V x), hn::CopySign(hn::Ceil(x), x));
KEYRAIL_VECTOR_OP(Trunc, (D, V x), hn::CopySign(hn::Trunc(x), x));
KEYRAIL_VECTOR_OP(Round, (D, V x), hn::CopySign(hn::Round(x), x));

KEYRAIL_VECTOR_OP(IsInf, (D, V x), hn::IsInf(x));
KEYRAIL_VECTOR_OP(IsFinite, (D, V x), hn::IsFinite(x));
KEYRAIL_VECTOR_OP(SignBit, (D, V x), hn::IsNegative(x));
KEYRAIL_VECTOR_OP(CopySign, (D, V a, V b), hn::CopySign(a, b));
KEYRAIL_VECTOR_OP(Clip, (D d, V x, V low, V high),
                  Minimum::Apply(d, Maximum::Apply(d, x, low), high));

struct Sign {
  template <typename D, typename V>
  static HWY_INLINE V Apply(D d, V x) {
    const V zero = hn::Zero(d);
    const V one = hn::Set(d, 1);
    const V sign =
        hn::Sub(hn::IfThenElseZero(hn::Gt(x, zero), one), hn::IfThenElseZero(hn::Lt(x, zero), one));
    return KeepNan(d, x, x, sign);
  }
};

// Counts are taken as unsigned, so a negative one is out of range too, and shifts every bit out.
template <bool kLeft>
struct Shift {
  template <typename D, typename V>
  static HWY_INLINE V Apply(D d, V x, V count) {
    const hn::RebindToUnsigned<D> bits;
    const auto most = hn::Set(bits, 8 * sizeof(hn::TFromD<D>) - 1);
    const V bounded = hn::BitCast(d, hn::Min(hn::BitCast(bits, count), most));
    if constexpr (hwy::IsSigned<hn::TFromD<D>>()) {
      return hn::Shr(x, bounded);
    } else if constexpr (kLeft) {
      return hn::IfThenElseZero(hn::Eq(count, bounded), hn::Shl(x, bounded));
    } else {
      return hn::IfThenElseZero(hn::Eq(count, bounded), hn::Shr(x, bounded));
    }
  }
};

template <typename... T>
void AddClipAndSign(Loops& loops, Types<T...> types) {
  ((loops.map("clip", kDTypeOf<T>) = MapVectors<Clip, T, 0, 1, 2>), ...);
  AddMap<Sign>(loops, "sign", types);
}

void AddLoops(Loops& loops) {
  AddMap<Floor>(loops, "floor", Floats());
  AddMap<Ceil>(loops, "ceil", Floats());
  AddMap<Trunc>(loops, "trunc", Floats());
  AddMap<Round>(loops, "round", Floats());
  AddMap<IsInf>(loops, "isinf", Floats());
  AddMap<IsFinite>(loops, "isfinite", Floats());
  AddMap<SignBit>(loops, "signbit", Signed());
  AddMap<SignBit>(loops, "signbit", Floats());
  AddMap<CopySign>(loops, "copysign", Floats());
  AddClipAndSign(loops, Signed());
  AddClipAndSign(loops, Unsigned());
  AddClipAndSign(loops, Floats());
  AddIntegerMap<Shift<true>>(loops, "bitwise_left_shift");
  AddMap<Shift<false>>(loops, "bitwise_right_shift", Signed());
  AddMap<Shift<false>>(loops, "bitwise_right_shift", Unsigned());
}

}  // namespace
}  // namespace keyrail::loops::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
KEYRAIL_EXPORT_LOOPS(AddPiecewiseLoops)
#endif
