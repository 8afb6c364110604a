#include "libs/loops/pair_sums.h"

#define HWY_TARGET_INCLUDE "libs/loops/pair_sums.cc"
#include "hwy/foreach_target.h"
// Headers that are compiled for each target have to follow that one.
#include "libs/loops/vector-inl.h"

HWY_BEFORE_NAMESPACE();
namespace keyrail::loops::HWY_NAMESPACE {
namespace {

constexpr int kWays = 4;

// Adds the terms at one place of a row to `total`. A product is rounded first, so that one which
// overflows still meets an infinity of the other sign.
template <PairTerm kTerm, bool kRepeats, typename T, typename Place>
HWY_INLINE Vec<T> AddTerms(Vec<T> total, const T* a, const T* b, Place place) {
  const Tag<T> d;
  const Vec<T> x = place.Load(d, a);
  const Vec<T> y = kRepeats ? hn::Set(d, *b) : place.Load(d, b);
  if constexpr (kTerm == PairTerm::kProduct) {
    return hn::Add(total, hn::Mul(x, y));
  } else {
    return hn::MulAdd(hn::Sub(x, y), hn::Sub(x, y), total);
  }
}

template <PairTerm kTerm, bool kRepeats, typename T>
void SumRows(const Matrix a, const Matrix b, T* sums) {
  const Tag<T> d;
  for (int64_t row = 0; row < a.rows; ++row) {
    const T* x = a.At<T>(row);
    const T* y = b.At<T>(row);
    Vec<T> ways[kWays] = {hn::Zero(d), hn::Zero(d), hn::Zero(d), hn::Zero(d)};
    int64_t i = 0;
    for (; i + kWays * kLanes<T> <= a.cols; i += kWays * kLanes<T>) {
      KEYRAIL_UNROLL
      for (int k = 0; k < kWays; ++k) {
        ways[k] = AddTerms<kTerm, kRepeats>(ways[k], x, y, Whole{i + k * kLanes<T>});
      }
    }
    for (; i + kLanes<T> <= a.cols; i += kLanes<T>) {
      ways[0] = AddTerms<kTerm, kRepeats>(ways[0], x, y, Whole{i});
    }
    Vec<T> total = hn::Add(hn::Add(ways[0], ways[1]), hn::Add(ways[2], ways[3]));
    if (i < a.cols) {
      const Vec<T> more = AddTerms<kTerm, kRepeats>(total, x, y, Part{i, a.cols - i});
      total = hn::IfThenElse(hn::FirstN(d, a.cols - i), more, total);
    }
    sums[row] = hn::ReduceSum(d, total);
  }
}

// Long rows go a few to a pass: memory comes faster in a few long streams than in many side by
// side.
template <PairTerm kTerm, bool kRepeats, typename T>
void SumColumns(const Matrix a, const Matrix b, T* sums) {
  const Tag<T> d;
  const int64_t rows_each = a.cols * int64_t{sizeof(T)} > 1024 ? 4 : a.rows;
  for (int64_t begin = 0; begin < a.rows; begin += rows_each) {
    const int64_t end = std::min(begin + rows_each, a.rows);
    const auto add_up = [&](auto... places) KEYRAIL_INLINE_LAMBDA {
      Vec<T> totals[] = {(begin == 0 ? hn::Zero(d) : places.Load(d, sums))...};
      for (int64_t row = begin; row < end; ++row) {
        Vec<T>* total = totals;
        ((*total = AddTerms<kTerm, kRepeats>(*total, a.At<T>(row), b.At<T>(row), places), ++total),
         ...);
      }
      const Vec<T>* total = totals;
      (places.Store(*total++, d, sums), ...);
    };
    constexpr int64_t kStep = kLanes<T>;
    int64_t i = 0;
    for (; i + kWays * kStep <= a.cols; i += kWays * kStep) {
      add_up(Whole{i}, Whole{i + kStep}, Whole{i + 2 * kStep}, Whole{i + 3 * kStep});
    }
    for (; i + kStep <= a.cols; i += kStep) add_up(Whole{i});
    if (i < a.cols) add_up(Part{i, a.cols - i});
  }
}

template <PairTerm kTerm, bool kByRows, typename T>
void SumPairs(const Matrix& a, const Matrix& b, void* sums) {
  const bool repeats = b.col_stride == 0;
  const auto loop = kByRows ? (repeats ? SumRows<kTerm, true, T> : SumRows<kTerm, false, T>)
                            : (repeats ? SumColumns<kTerm, true, T> : SumColumns<kTerm, false, T>);
  loop(a, b, static_cast<T*>(sums));
}

template <typename T>
PairSumLoop PairSumLoopOf(PairTerm term, bool by_rows) {
  using enum PairTerm;
  if (term == kProduct) return by_rows ? SumPairs<kProduct, true, T> : SumPairs<kProduct, false, T>;
  return by_rows ? SumPairs<kSquaredGap, true, T> : SumPairs<kSquaredGap, false, T>;
}

}  // namespace
}  // namespace keyrail::loops::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace keyrail::loops {

PairSumLoop FindPairSumLoop(const Loops& loops, KrDType dtype, PairTerm term, bool by_rows) {
  const std::string_view name = loops.target;
#define KEYRAIL_RETURN_IF_NAMED(target, space)                                      \
  if (name == hwy::TargetName(target)) {                                            \
    return dtype == KR_DTYPE_FLOAT32 ? space::PairSumLoopOf<float>(term, by_rows)   \
                                     : space::PairSumLoopOf<double>(term, by_rows); \
  }
  HWY_VISIT_TARGETS(KEYRAIL_RETURN_IF_NAMED)
#undef KEYRAIL_RETURN_IF_NAMED
  return nullptr;
}

}  // namespace keyrail::loops
#endif
