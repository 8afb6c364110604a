// The three transforms of Winograd's F(4x4, 3x3). A row of a tile is a product of polynomials,
// which are evaluated at 0, a, -a, b, -b and infinity. The same then happens down the columns.
#define HWY_TARGET_INCLUDE "libs/loops/tiles/winograd.cc"
#include "hwy/foreach_target.h"
// Headers that are compiled for each target have to follow that one.
#include "libs/loops/tiles/finish-inl.h"

HWY_BEFORE_NAMESPACE();
namespace keyrail::loops::HWY_NAMESPACE {
namespace {

using tiles::kPatchSide;
using tiles::kTileSide;
using tiles::Points;

// Nearly reciprocal points keep the transforms' numbers small, and these have exact squares.
constexpr double kA = 0.625;
constexpr double kB = 1.5;
constexpr double kA2 = kA * kA;
constexpr double kB2 = kB * kB;

struct Six {
  Floats32 v[kPatchSide];
};

// x factor + y
HWY_INLINE Floats32 Plus(Floats32 x, double factor, Floats32 y) {
  return hn::MulAdd(x, hn::Set(kFloats, static_cast<float>(factor)), y);
}
HWY_INLINE Floats32 Minus(Floats32 x, double factor, Floats32 y) {
  return hn::NegMulAdd(x, hn::Set(kFloats, static_cast<float>(factor)), y);
}
HWY_INLINE Floats32 Times(Floats32 x, double factor) {
  return hn::Mul(x, hn::Set(kFloats, static_cast<float>(factor)));
}

HWY_INLINE Six OfFilter(Floats32 g0, Floats32 g1, Floats32 g2) {
  const Floats32 even_a = Plus(g2, kA2, g0);
  const Floats32 even_b = Plus(g2, kB2, g0);
  return {
      g0, Plus(g1, kA, even_a), Minus(g1, kA, even_a), Plus(g1, kB, even_b), Minus(g1, kB, even_b),
      g2};
}

// Each point's coefficients are those of the polynomial whose roots are the other finite points.
HWY_INLINE Six OfPixels(const Six& pixels) {
  const Floats32* d = pixels.v;
  const Floats32 even_a = Minus(d[2], kB2, d[4]);
  const Floats32 odd_a = Minus(d[1], kB2, d[3]);
  const Floats32 even_b = Minus(d[2], kA2, d[4]);
  const Floats32 odd_b = Minus(d[1], kA2, d[3]);
  return {Plus(d[0], kA2 * kB2, Minus(d[2], kA2 + kB2, d[4])),
          Plus(odd_a, kA, even_a),
          Minus(odd_a, kA, even_a),
          Plus(odd_b, kB, even_b),
          Minus(odd_b, kB, even_b),
          Plus(d[1], kA2 * kB2, Minus(d[3], kA2 + kB2, d[5]))};
}

// It also divides each point by the value of that polynomial there, which spares the filters.
HWY_INLINE void OfSums(const Six& sums, Floats32 (&y)[kTileSide]) {
  constexpr double kAtA = 2 * kA2 * (kA2 - kB2);
  constexpr double kAtB = 2 * kB2 * (kB2 - kA2);
  const Floats32* m = sums.v;
  const Floats32 even_a = Times(hn::Add(m[1], m[2]), 1 / kAtA);
  const Floats32 odd_a = Times(hn::Sub(m[1], m[2]), kA / kAtA);
  const Floats32 even_b = Times(hn::Add(m[3], m[4]), 1 / kAtB);
  const Floats32 odd_b = Times(hn::Sub(m[3], m[4]), kB / kAtB);
  y[0] = Plus(m[0], 1 / (kA2 * kB2), hn::Add(even_a, even_b));
  y[1] = hn::Add(odd_a, odd_b);
  y[2] = Plus(even_a, kA2, Times(even_b, kB2));
  y[3] = Plus(odd_a, kA2, Plus(odd_b, kB2, m[5]));
}

HWY_INLINE void StoreColumn(const Six& column, float* to, int64_t gap) {
  KEYRAIL_UNROLL
  for (int i = 0; i < kPatchSide; ++i) hn::StoreU(column.v[i], kFloats, to + gap * kPatchSide * i);
}

void TransformPatch(Points to, const float* const* patch, int64_t cols) {
  CoverWithVectors(cols, [&](int64_t col) KEYRAIL_INLINE_LAMBDA {
    Six rows[kPatchSide];
    for (int i = 0; i < kPatchSide; ++i) {
      Six row;
      KEYRAIL_UNROLL
      for (int j = 0; j < kPatchSide; ++j) {
        row.v[j] = hn::LoadU(kFloats, patch[i * kPatchSide + j] + col);
      }
      row = OfPixels(row);
      KEYRAIL_UNROLL
      for (int j = 0; j < kPatchSide; ++j) rows[j].v[i] = row.v[j];
    }
    for (int j = 0; j < kPatchSide; ++j) {
      StoreColumn(OfPixels(rows[j]), to.first + j * to.gap + col, to.gap);
    }
  });
}

void TransformFilters(Points to, Rows filters, int64_t tap_stride, int64_t cols) {
  for (int64_t k = 0; k < filters.count; ++k) {
    CoverWithVectors(cols, [&](int64_t col) KEYRAIL_INLINE_LAMBDA {
      const auto tap = [&](int i) KEYRAIL_INLINE_LAMBDA {
        return hn::LoadU(kFloats, filters.first + k * filters.stride + i * tap_stride + col);
      };
      const Six rows[] = {OfFilter(tap(0), tap(1), tap(2)), OfFilter(tap(3), tap(4), tap(5)),
                          OfFilter(tap(6), tap(7), tap(8))};
      KEYRAIL_UNROLL
      for (int j = 0; j < kPatchSide; ++j) {
        StoreColumn(OfFilter(rows[0].v[j], rows[1].v[j], rows[2].v[j]),
                    to.first + j * to.gap + k * kStrip + col, to.gap);
      }
    });
  }
}

bool TransformSums(float* to, int64_t row_stride, Points from, int64_t cols) {
  Floats32 zeros = hn::Zero(kFloats);  // Or NaNs.
  // A product leaves an overlapping vector after the one before it.
  for (int64_t col = 0; col < cols; col += kWidth) {
    Six rows[kTileSide];
    KEYRAIL_UNROLL
    for (int j = 0; j < kPatchSide; ++j) {
      Six column;
      KEYRAIL_UNROLL
      for (int i = 0; i < kPatchSide; ++i) {
        column.v[i] = hn::LoadU(kFloats, from.first + (i * kPatchSide + j) * from.gap + col);
      }
      Floats32 y[kTileSide];
      OfSums(column, y);
      KEYRAIL_UNROLL
      for (int i = 0; i < kTileSide; ++i) rows[i].v[j] = y[i];
    }
    KEYRAIL_UNROLL
    for (int i = 0; i < kTileSide; ++i) {
      Floats32 y[kTileSide];
      OfSums(rows[i], y);
      float* row = to + i * row_stride + std::min(col, cols - kWidth);
      KEYRAIL_UNROLL
      for (int j = 0; j < kTileSide; ++j) hn::StoreU(y[j], kFloats, row + j * kStrip);
      const Floats32 all = hn::Add(hn::Add(y[0], y[1]), hn::Add(y[2], y[3]));
      zeros = hn::MulAdd(all, hn::Zero(kFloats), zeros);
    }
  }
  return hn::AllFalse(kFloats, hn::IsNaN(zeros));
}

void AddLoops(TileLoops& loops) {
  loops.transform_patch = TransformPatch;
  loops.transform_filters = TransformFilters;
  loops.transform_sums = TransformSums;
}

}  // namespace
}  // namespace keyrail::loops::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
KEYRAIL_EXPORT_TILE_LOOPS(AddWinogradLoops)
#endif
