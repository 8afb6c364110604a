// What the loops of tiles.h share: their vectors, and the way from a sum to its Output.
#if defined(KEYRAIL_LOOPS_TILES_FINISH_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef KEYRAIL_LOOPS_TILES_FINISH_INL_H_
#undef KEYRAIL_LOOPS_TILES_FINISH_INL_H_
#else
#define KEYRAIL_LOOPS_TILES_FINISH_INL_H_
#endif

#include "libs/loops/tiles/tiles.h"
#include "libs/loops/vector-inl.h"

// As KEYRAIL_EXPORT_LOOPS.
#define KEYRAIL_EXPORT_TILE_LOOPS(name)                                \
  void keyrail::loops::tiles::name(int64_t target, TileLoops& loops) { \
    HWY_VISIT_TARGETS(KEYRAIL_ADD_LOOPS_IF)                            \
  }

HWY_BEFORE_NAMESPACE();
namespace keyrail::loops::HWY_NAMESPACE {

using tiles::kStrip;
using tiles::Output;
using tiles::Rows;
using tiles::TileLoops;

using Floats32 = Vec<float>;
inline constexpr Tag<float> kFloats;
inline constexpr int64_t kWidth = kLanes<float>;
static_assert(kWidth <= tiles::kFewestCols);

// Calls `body(col)` for vectors that cover `cols`. The last may overlap the one before it.
template <typename Body>
HWY_INLINE void CoverWithVectors(int64_t cols, Body body) {
  for (int64_t col = 0; col < cols; col += kWidth) body(std::min(col, cols - kWidth));
}

// It keeps a NaN. On x86 both instructions give their second operand if either is one.
HWY_INLINE Floats32 Clipped(Floats32 x, float low, float high) {
#if HWY_ARCH_X86
  return hn::Min(hn::Set(kFloats, high), hn::Max(hn::Set(kFloats, low), x));
#else
  return Minimum::Apply(kFloats, Maximum::Apply(kFloats, x, hn::Set(kFloats, low)),
                        hn::Set(kFloats, high));
#endif
}

// One vector of each of kRows rows.
template <int kRows>
HWY_INLINE void FinishColumn(const Output& out, int64_t row, int64_t col, Floats32 (&sums)[kRows]) {
  const Floats32 scale = hn::LoadU(kFloats, out.scale + col);
  const Floats32 shift = hn::LoadU(kFloats, out.shift + col);
  KEYRAIL_UNROLL
  for (int i = 0; i < kRows; ++i) sums[i] = hn::MulAdd(sums[i], scale, shift);
  if (out.residual != nullptr) {
    const float* added = out.residual + row * out.residual_stride + col;
    KEYRAIL_UNROLL
    for (int i = 0; i < kRows; ++i, added += out.residual_stride) {
      sums[i] = hn::Add(sums[i], hn::LoadU(kFloats, added));
    }
  }
  KEYRAIL_UNROLL
  for (int i = 0; i < kRows; ++i) sums[i] = Clipped(sums[i], out.low, out.high);
  const int64_t stride = out.stride;
  float* to = out.data + row * stride + col;
  KEYRAIL_UNROLL
  for (int i = 0; i < kRows; ++i, to += stride) hn::StoreU(sums[i], kFloats, to);
}

}  // namespace keyrail::loops::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
