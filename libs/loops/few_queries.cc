#include "libs/loops/few_queries.h"

#define HWY_TARGET_INCLUDE "libs/loops/few_queries.cc"
#include "hwy/foreach_target.h"
// Headers that are compiled for each target have to follow that one.
#include "libs/loops/math-inl.h"
#include "libs/loops/widening-inl.h"

HWY_BEFORE_NAMESPACE();
namespace keyrail::loops::HWY_NAMESPACE {
namespace {

constexpr int64_t kWidth = kLanes<float>;
// The sums of so many queries, by four keys or four vectors of a value, fill the registers.
constexpr int kMostQueries = 3;

template <int kRows, int kCols>
HWY_INLINE void Clear(Vec<float> (&sums)[kRows][kCols]) {
  KEYRAIL_UNROLL
  for (int i = 0; i < kRows * kCols; ++i) sums[i / kCols][i % kCols] = hn::Zero(Tag<float>());
}

template <typename Key, int kRows>
HWY_NOINLINE void AddScores(const Matrix scores, const Matrix queries, const Matrix keys,
                            float scale, const Matrix values) {
  const Tag<float> d;
  const hn::Full128<float> four;
  for (int64_t first = 0; first < keys.rows; first += 4) {
    const Key* key[4];
    KEYRAIL_UNROLL
    for (int j = 0; j < 4; ++j) {
      const int64_t row = std::min(first + j, keys.rows - 1);
      key[j] = keys.At<Key>(row);
      for (int64_t i = 0; i < values.cols * values.col_stride; i += 64) {
        __builtin_prefetch(values.At(row) + i);
      }
    }
    Vec<float> sums[kRows][4];
    Clear(sums);
    for (int64_t k = 0; k < keys.cols; k += kWidth) {
      KEYRAIL_UNROLL
      for (int j = 0; j < 4; ++j) {
        const Vec<float> wide = LoadWide(key[j] + k);
        KEYRAIL_UNROLL
        for (int i = 0; i < kRows; ++i) {
          sums[i][j] = hn::MulAdd(wide, hn::LoadU(d, queries.At<float>(i) + k), sums[i][j]);
        }
      }
    }
    KEYRAIL_UNROLL
    for (int i = 0; i < kRows; ++i) {
      float* to = scores.At<float>(i) + first;
      hn::StoreU(hn::MulAdd(SumsOfFour(sums[i]), hn::Set(four, scale), hn::LoadU(four, to)), four,
                 to);
    }
  }
}

// Turns scores into weights, and writes their sum and the largest score.
void Weigh(float* scores, int64_t count, float* total_and_largest) {
  const Tag<float> d;
  const int64_t whole = (count + kWidth - 1) / kWidth * kWidth;
  std::fill(scores + count, scores + whole, -kInfinity<float>);
  Vec<float> largest = hn::Set(d, std::numeric_limits<float>::lowest());
  for (int64_t i = 0; i < whole; i += kWidth) largest = hn::Max(largest, hn::LoadU(d, scores + i));
  largest = hn::MaxOfLanes(d, largest);
  Vec<float> total = hn::Zero(d);
  for (int64_t i = 0; i < whole; i += kWidth) {
    const Vec<float> weight = Exp::Apply(d, hn::Sub(hn::LoadU(d, scores + i), largest));
    hn::StoreU(weight, d, scores + i);
    total = hn::Add(total, weight);
  }
  total_and_largest[0] = hn::ReduceSum(d, total);
  total_and_largest[1] = hn::GetLane(largest);
}

template <typename Value, int kRows, int kVectors>
HWY_NOINLINE void MixValues(const Matrix out, const Matrix weights, const Matrix values) {
  const Tag<float> d;
  Vec<float> sums[kRows][kVectors];
  Clear(sums);
  for (int64_t row = 0; row < weights.cols; ++row) {
    KEYRAIL_UNROLL
    for (int j = 0; j < kVectors; ++j) {
      const Vec<float> wide = LoadWide(values.At<Value>(row) + j * kWidth);
      KEYRAIL_UNROLL
      for (int i = 0; i < kRows; ++i) {
        sums[i][j] = hn::MulAdd(wide, hn::Set(d, weights.At<float>(i)[row]), sums[i][j]);
      }
    }
  }
  KEYRAIL_UNROLL
  for (int i = 0; i < kRows; ++i) {
    KEYRAIL_UNROLL
    for (int j = 0; j < kVectors; ++j) hn::StoreU(sums[i][j], d, out.At<float>(i) + j * kWidth);
  }
}

// By the bits, whose largest magnitude is that of an infinity or NaN if there is one.
template <typename Value>
bool AreFinite(const Matrix values) {
  using Bits = hwy::SignedFromSize<sizeof(Value)>;
  const hn::CappedTag<Bits, 16> d;
  const auto magnitude = hn::Set(d, std::numeric_limits<Bits>::max());
  auto largest = hn::Zero(d);
  for (int64_t row = 0; row < values.rows; ++row) {
    for (int64_t col = 0; col < values.cols; col += hn::MaxLanes(d)) {
      largest = hn::Max(largest, hn::And(hn::LoadU(d, values.At<Bits>(row) + col), magnitude));
    }
  }
  return hn::ReduceMax(d, largest) < std::bit_cast<Bits>(Value(kInfinity<float>));
}

template <int kRows>
void AttendRows(const Stretch& stretch, int64_t first) {
  const Matrix& keys = stretch.keys;
  const Matrix& values = stretch.values;
  const Matrix scores = stretch.scores.Block(first, 0, kRows, keys.rows);
  const Matrix sums = stretch.sums.Rows(first, kRows);
  VisitSingleOrHalf(keys.dtype, [&]<typename Key>() KEYRAIL_INLINE_LAMBDA {
    AddScores<Key, kRows>(scores, stretch.queries.Rows(first, kRows), keys, stretch.scale, values);
  });
  for (int i = 0; i < kRows; ++i) {
    Weigh(scores.At<float>(i), keys.rows, sums.At<float>(i, values.cols));
  }
  VisitSingleOrHalf(values.dtype, [&]<typename Value>() KEYRAIL_INLINE_LAMBDA {
    for (int64_t col = 0; col < values.cols;) {
      const bool is_wide = col + 4 * kWidth <= values.cols;
      const int64_t cols = is_wide ? 4 * kWidth : kWidth;
      (is_wide ? MixValues<Value, kRows, 4>
               : MixValues<Value, kRows, 1>)(sums.Cols(col, cols), scores, values.Cols(col, cols));
      col += cols;
    }
  });
}

void StretchLoop(const Stretch& stretch) {
  constexpr decltype(&AttendRows<1>) kByRows[] = {AttendRows<1>, AttendRows<2>, AttendRows<3>};
  for (int64_t first = 0; first < stretch.queries.rows; first += kMostQueries) {
    kByRows[std::min<int64_t>(kMostQueries, stretch.queries.rows - first) - 1](stretch, first);
  }
  if (stretch.keys.rows == stretch.values.rows) return;
  const Matrix unweighted = stretch.values.Rows(stretch.keys.rows, stretch.values.rows);
  VisitSingleOrHalf(unweighted.dtype, [&]<typename Value>() KEYRAIL_INLINE_LAMBDA {
    if (AreFinite<Value>(unweighted)) return;
    for (int64_t i = 0; i < stretch.sums.rows; ++i) *stretch.sums.At<float>(i) = NAN;
  });
}

}  // namespace
}  // namespace keyrail::loops::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace keyrail::loops {

HWY_EXPORT(StretchLoop);

void AttendToStretch(const Stretch& stretch) { HWY_DYNAMIC_DISPATCH(StretchLoop)(stretch); }

}  // namespace keyrail::loops
#endif
