#include "libs/loops/winners.h"

#define HWY_TARGET_INCLUDE "libs/loops/winners.cc"
#include "hwy/foreach_target.h"
// Headers that are compiled for each target have to follow that one.
#include "libs/loops/vector-inl.h"

HWY_BEFORE_NAMESPACE();
namespace keyrail::loops::HWY_NAMESPACE {
namespace {

template <int kStride, bool kPlaces>
bool WinnersOf(const Matrix out, const PoolWindows windows) {
  const Tag<float> d;
  const Tag<int32_t> di;
  const Tag<int64_t> wide;
  const Vec<float> lowest = hn::Set(d, -kInfinity<float>);
  const auto lanes = hn::Mul(hn::Iota(di, 0), hn::Set(di, kStride));
  for (int64_t row = 0; row < out.rows; ++row) {
    for (int64_t col = 0; col < out.cols; col += kLanes<float>) {
      const float* first = windows.image + row * windows.row_step.offset + col * kStride;
      Vec<float> best = lowest;
      Vec<int32_t> place = hn::Zero(di);
      auto is_odd = hn::IsNaN(best);
      for (const PoolTap tap : windows.taps) {
        Vec<float> x = hn::LoadU(d, first + tap.offset);
        if (kStride == 2)
          x = hn::ConcatEven(d, hn::LoadU(d, first + tap.offset + kLanes<float>), x);
        place = hn::IfThenElse(hn::RebindMask(di, hn::Gt(x, best)), hn::Set(di, tap.place), place);
        is_odd = hn::Or(is_odd, hn::IsNaN(x));
        best = hn::Max(best, x);
      }
      const int64_t count = std::min(kLanes<float>, out.cols - col);
      if (!hn::AllFalse(d, hn::And(hn::Or(is_odd, hn::Eq(best, lowest)), hn::FirstN(d, count)))) {
        return false;
      }
      if constexpr (kPlaces) {
        const int64_t corner = windows.first_place + row * windows.row_step.place + col * kStride;
        place = hn::Add(hn::Add(place, lanes), hn::Set(di, static_cast<int32_t>(corner)));
        int64_t* to = out.At<int64_t>(row) + col;
        StoreFirst(hn::PromoteLowerTo(wide, place), wide, to, std::min(count, kLanes<int64_t>));
        if (count <= kLanes<int64_t>) continue;
        StoreFirst(hn::PromoteUpperTo(wide, place), wide, to + kLanes<int64_t>,
                   count - kLanes<int64_t>);
      } else {
        StoreFirst(best, d, out.At<float>(row) + col, count);
      }
    }
  }
  return true;
}

bool WinnersLoop(const Matrix& out, const PoolWindows& windows) {
  if (out.dtype == KR_DTYPE_INT64) {
    return (windows.stride == 1 ? WinnersOf<1, true> : WinnersOf<2, true>)(out, windows);
  }
  return (windows.stride == 1 ? WinnersOf<1, false> : WinnersOf<2, false>)(out, windows);
}

}  // namespace
}  // namespace keyrail::loops::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace keyrail::loops {

HWY_EXPORT(WinnersLoop);

bool FindWinners(const Matrix& out, const PoolWindows& windows) {
  return HWY_DYNAMIC_DISPATCH(WinnersLoop)(out, windows);
}

}  // namespace keyrail::loops
#endif
