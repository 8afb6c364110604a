// Windows that slide over each channel by itself: depthwise convolution, and pooling.
#define HWY_TARGET_INCLUDE "libs/loops/tiles/windows.cc"
#include "hwy/foreach_target.h"
// Headers that are compiled for each target have to follow that one.
#include "libs/loops/tiles/finish-inl.h"

HWY_BEFORE_NAMESPACE();
namespace keyrail::loops::HWY_NAMESPACE {
namespace {

using tiles::Windows;

// Takes kCount neighbouring windows at a time, so that each pixel that they share is loaded once.
template <int kTaps, int kStride, int kCount>
void WeighNeighbours(const Output& output, const Windows& given, Rows weights) {
  const Output out = output;
  const Windows windows = given;
  for (int64_t next = 0; next < windows.count; next += kCount) {
    const int64_t first = std::min(next, windows.count - kCount);
    CoverWithVectors(windows.cols, [&](int64_t col) KEYRAIL_INLINE_LAMBDA {
      Floats32 sums[kCount];
      KEYRAIL_UNROLL
      for (Floats32& sum : sums) sum = hn::Zero(kFloats);
      const float* const* pixels = windows.pixels + first * kStride;
      const float* weight = weights.first + col;
      for (int64_t y = 0; y < windows.taps_down; ++y, pixels += windows.step_down) {
        Floats32 taps[kTaps];
        KEYRAIL_UNROLL
        for (int x = 0; x < kTaps; ++x, weight += weights.stride) {
          taps[x] = hn::LoadU(kFloats, weight);
        }
#pragma GCC unroll 32
        for (int p = 0; p < (kCount - 1) * kStride + kTaps; ++p) {
          const Floats32 pixel = hn::LoadU(kFloats, pixels[p] + col);
          KEYRAIL_UNROLL
          for (int i = 0; i < kCount; ++i) {
            const int x = p - i * kStride;
            if (x >= 0 && x < kTaps) sums[i] = hn::MulAdd(pixel, taps[x], sums[i]);
          }
        }
      }
      FinishColumn(out, first, col, sums);
    });
  }
}

// Any windows, one at a time. `take(total, pixel, tap, col)` adds a tap to the total of its row.
template <typename Merge, typename Take>
HWY_INLINE void FoldWindows(const Output out, const Windows windows, float neutral, Take take) {
  for (int64_t i = 0; i < windows.count; ++i) {
    CoverWithVectors(windows.cols, [&](int64_t col) KEYRAIL_INLINE_LAMBDA {
      Floats32 total[] = {hn::Set(kFloats, neutral)};
      for (int64_t y = 0; y < windows.taps_down; ++y) {
        const float* const* pixels = windows.pixels + i * windows.stride + y * windows.step_down;
        Floats32 of_row = hn::Set(kFloats, neutral);
        for (int64_t x = 0; x < windows.taps_across; ++x) {
          const Floats32 pixel = hn::LoadU(kFloats, pixels[x * windows.step_across] + col);
          of_row = take(of_row, pixel, y * windows.taps_across + x, col);
        }
        total[0] = Merge::Apply(kFloats, total[0], of_row);
      }
      FinishColumn(out, i, col, total);
    });
  }
}

template <int kTaps, int kStride>
bool TryNeighbours(const Output& out, const Windows& windows, Rows weights) {
  constexpr int kMany = 7;  // With the taps of one row, they fit 16 registers.
  constexpr int kFew = 4;
  if (windows.taps_across != kTaps || windows.stride != kStride || windows.step_across != 1 ||
      windows.count < kFew) {
    return false;
  }
  const int64_t repeated = (kMany - windows.count % kMany) % kMany;
  const bool many_fit = windows.count >= kMany && repeated <= windows.count / 4;
  (many_fit ? WeighNeighbours<kTaps, kStride, kMany>
            : WeighNeighbours<kTaps, kStride, kFew>)(out, windows, weights);
  return true;
}

void WeighWindows(const Output& out, const Windows& windows, Rows weights) {
  for (const auto attempt : {TryNeighbours<3, 1>, TryNeighbours<3, 2>, TryNeighbours<5, 1>,
                             TryNeighbours<5, 2>, TryNeighbours<7, 1>}) {
    if (attempt(out, windows, weights)) return;
  }
  FoldWindows<Add>(out, windows, 0,
                   [&](Floats32 total, Floats32 pixel, int64_t tap, int64_t col)
                       KEYRAIL_INLINE_LAMBDA {
                         const float* weight = weights.first + tap * weights.stride + col;
                         return hn::MulAdd(pixel, hn::LoadU(kFloats, weight), total);
                       });
}

void LargestOfWindows(const Output& out, const Windows& windows) {
  FoldWindows<Maximum>(out, windows, -kInfinity<float>,
                       [](Floats32 total, Floats32 pixel, int64_t, int64_t)
                           KEYRAIL_INLINE_LAMBDA { return Maximum::Apply(kFloats, total, pixel); });
}

void AddLoops(TileLoops& loops) {
  loops.weigh_windows = WeighWindows;
  loops.largest_of_windows = LargestOfWindows;
}

}  // namespace
}  // namespace keyrail::loops::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
KEYRAIL_EXPORT_TILE_LOOPS(AddWindowLoops)
#endif
