#include "libs/loops/scores.h"

#define HWY_TARGET_INCLUDE "libs/loops/scores.cc"
#include "hwy/foreach_target.h"
// Headers that are compiled for each target have to follow that one.
#include "libs/loops/math-inl.h"

HWY_BEFORE_NAMESPACE();
namespace keyrail::loops::HWY_NAMESPACE {
namespace {

// One vector of each row of a matrix.
template <typename T>
class Columns {
 public:
  HWY_INLINE Columns(const Matrix& matrix, int64_t col)
      : first_(matrix.data + col * int64_t{sizeof(T)}), stride_(matrix.row_stride) {}

  HWY_INLINE Vec<T> operator[](int64_t row) const { return hn::LoadU(Tag<T>(), At(row)); }
  HWY_INLINE void Set(int64_t row, Vec<T> v) const { hn::StoreU(v, Tag<T>(), At(row)); }

 private:
  HWY_INLINE T* At(int64_t row) const { return reinterpret_cast<T*>(first_ + row * stride_); }

  std::byte* first_;
  int64_t stride_;
};

// In short chains, whose rounding errors stay small.
template <typename T, typename Term>
HWY_INLINE Vec<T> SumOverRows(int64_t rows, Term term) {
  constexpr int64_t kChain = 32;
  Vec<T> total = hn::Zero(Tag<T>());
  for (int64_t row = 0; row < rows;) {
    Vec<T> sum = hn::Zero(Tag<T>());
    for (const int64_t end = std::min(row + kChain, rows); row < end; ++row) {
      sum = hn::Add(sum, term(row));
    }
    total = hn::Add(total, sum);
  }
  return total;
}

// Calls `body(row, scale * scores + added)`.
template <typename T, typename Body>
HWY_INLINE void ForEachScore(const Matrix& scores, const Weighing& weighing, int64_t col,
                             Body body) {
  const Columns<T> given(scores, col);
  const Vec<T> scale = hn::Set(Tag<T>(), weighing.scale);
  const int64_t rows = scores.rows;
  const int64_t plain = rows - weighing.added.rows;
  for (int64_t row = 0; row < plain; ++row) body(row, hn::Mul(given[row], scale));
  if (plain == rows) return;
  const Columns<T> added(weighing.added, col);
  for (int64_t row = plain; row < rows; ++row) {
    body(row, hn::MulAdd(given[row], scale, added[row - plain]));
  }
}

// For an x that is not positive. It gives 0 where the result would be subnormal.
template <typename T>
HWY_INLINE Vec<T> Decay(Vec<T> x) {
  const Tag<T> d;
  const auto vanishes = hn::Lt(x, hn::Set(d, sizeof(T) == 4 ? -87 : -708));
  const SplitExp<T> split(hn::IfThenZeroElse(vanishes, x));
  return hn::IfThenZeroElse(vanishes, split.Scale(hn::Add(split.fraction(), hn::Set(d, 1))));
}

template <typename T>
void Weigh(const Matrix& scores, const Weighing& weighing, void* shifts, void* totals) {
  const Tag<T> d;
  const int64_t rows = scores.rows;
  const Vec<T> lowest = hn::Set(d, -kInfinity<T>);
  for (int64_t col = 0; col < scores.cols; col += kLanes<T>) {
    const Columns<T> x(scores, col);
    Vec<T> largest = lowest;
    ForEachScore<T>(scores, weighing, col, [&](int64_t row, Vec<T> score) KEYRAIL_INLINE_LAMBDA {
      x.Set(row, score);
      largest = hn::Max(largest, score);
    });
    largest = hn::IfThenZeroElse(hn::Eq(largest, lowest), largest);
    const Vec<T> total = SumOverRows<T>(rows, [&](int64_t row) KEYRAIL_INLINE_LAMBDA {
      const Vec<T> power = Decay<T>(hn::Sub(x[row], largest));
      x.Set(row, power);
      return power;
    });
    const Vec<T> factor =
        hn::IfThenZeroElse(hn::Eq(total, hn::Zero(d)), hn::Div(hn::Set(d, 1), total));
    for (int64_t row = 0; row < rows; ++row) x.Set(row, hn::Mul(x[row], factor));
    hn::StoreU(largest, d, static_cast<T*>(shifts) + col);
    hn::StoreU(total, d, static_cast<T*>(totals) + col);
  }
}

template <typename T>
void WeighBy(const Matrix& scores, const Weighing& weighing, const void* log_totals) {
  const Tag<T> d;
  for (int64_t col = 0; col < scores.cols; col += kLanes<T>) {
    const Columns<T> x(scores, col);
    const Vec<T> shift = hn::LoadU(d, static_cast<const T*>(log_totals) + col);
    ForEachScore<T>(scores, weighing, col, [&](int64_t row, Vec<T> score) KEYRAIL_INLINE_LAMBDA {
      x.Set(row, Exp::Apply(d, hn::Sub(score, shift)));
    });
  }
}

template <typename T>
void Through(const Matrix& slopes, const Matrix& weights, double scale, const void* expected) {
  const Tag<T> d;
  const int64_t rows = slopes.rows;
  const Vec<T> factor = hn::Set(d, scale);
  for (int64_t col = 0; col < slopes.cols; col += kLanes<T>) {
    const Columns<T> g(slopes, col);
    const Columns<T> w(weights, col);
    const auto product = [&](int64_t row) KEYRAIL_INLINE_LAMBDA { return hn::Mul(g[row], w[row]); };
    const Vec<T> mean = expected != nullptr ? hn::LoadU(d, static_cast<const T*>(expected) + col)
                                            : SumOverRows<T>(rows, product);
    for (int64_t row = 0; row < rows; ++row) {
      g.Set(row, hn::Mul(hn::Mul(hn::Sub(g[row], mean), w[row]), factor));
    }
  }
}

template <typename T>
AddedRows FindAdded(const Matrix& added, double gap) {
  const Tag<T> d;
  const Vec<T> lowest = hn::Set(d, -kInfinity<T>);
  AddedRows found = {added.rows, 0};
  for (int64_t col = 0; col < added.cols; col += kLanes<T>) {
    const Columns<T> x(added, col);
    const auto is_spare = hn::Not(hn::FirstN(d, added.cols - col));
    Vec<T> largest = lowest;
    for (int64_t row = 0; row < added.rows; ++row) largest = hn::Max(largest, x[row]);
    const Vec<T> bound = hn::Sub(largest, hn::Set(d, gap));
    int64_t end = added.rows;
    for (; end > found.end; --end) {
      const auto vanishes = hn::Or(hn::Lt(x[end - 1], bound), hn::Eq(x[end - 1], lowest));
      if (!hn::AllTrue(d, hn::Or(vanishes, is_spare))) break;
    }
    int64_t begin = 0;
    while (begin < found.begin && hn::AllTrue(d, hn::Or(hn::Eq(x[begin], hn::Zero(d)), is_spare))) {
      ++begin;
    }
    found = {begin, end};
  }
  return {std::min(found.begin, found.end), found.end};
}

bool IsSingle(const Matrix& matrix) { return matrix.dtype == KR_DTYPE_FLOAT32; }

void WeighLoop(const Matrix& scores, const Weighing& weighing, void* largest, void* totals) {
  (IsSingle(scores) ? Weigh<float> : Weigh<double>)(scores, weighing, largest, totals);
}

void WeighByLoop(const Matrix& scores, const Weighing& weighing, const void* log_totals) {
  (IsSingle(scores) ? WeighBy<float> : WeighBy<double>)(scores, weighing, log_totals);
}

void ThroughLoop(const Matrix& slopes, const Matrix& weights, double scale, const void* expected) {
  (IsSingle(slopes) ? Through<float> : Through<double>)(slopes, weights, scale, expected);
}

AddedRows AddedLoop(const Matrix& added, double gap) {
  return (IsSingle(added) ? FindAdded<float> : FindAdded<double>)(added, gap);
}

}  // namespace
}  // namespace keyrail::loops::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace keyrail::loops {

HWY_EXPORT(WeighLoop);
HWY_EXPORT(WeighByLoop);
HWY_EXPORT(ThroughLoop);
HWY_EXPORT(AddedLoop);

void WeighColumns(const Matrix& scores, const Weighing& weighing, void* largest, void* totals) {
  HWY_DYNAMIC_DISPATCH(WeighLoop)(scores, weighing, largest, totals);
}

void WeighColumnsBy(const Matrix& scores, const Weighing& weighing, const void* log_totals) {
  HWY_DYNAMIC_DISPATCH(WeighByLoop)(scores, weighing, log_totals);
}

void ThroughWeights(const Matrix& slopes, const Matrix& weights, double scale,
                    const void* expected) {
  HWY_DYNAMIC_DISPATCH(ThroughLoop)(slopes, weights, scale, expected);
}

AddedRows FindAddedRows(const Matrix& added, double gap) {
  return HWY_DYNAMIC_DISPATCH(AddedLoop)(added, gap);
}

}  // namespace keyrail::loops
#endif
