// Loops that give one row of a layer.
#define HWY_TARGET_INCLUDE "libs/loops/layer.cc"
#include "hwy/foreach_target.h"
// Headers that are compiled for each target have to follow that one.
#include "libs/loops/fold-inl.h"
#include "libs/loops/math-inl.h"

HWY_BEFORE_NAMESPACE();
namespace keyrail::loops::HWY_NAMESPACE {
namespace {

struct SumOfSquares : Sum {
  template <typename D, typename V>
  static HWY_INLINE V Take(D, V total, V x) {
    return hn::MulAdd(x, x, total);
  }
};

// out = in * scale + shift
template <typename T>
void Rescale(T* out, const T* in, T scale, T shift, int64_t count) {
  ForEachVector<T>(count, [&](auto place) KEYRAIL_INLINE_LAMBDA {
    const Tag<T> d;
    place.Store(hn::MulAdd(place.Load(d, in), hn::Set(d, scale), hn::Set(d, shift)), d, out);
  });
}

// Writes exp(in - largest), and returns its sum.
template <typename T>
T Exponentiate(T* out, const T* in, T largest, int64_t count) {
  ForEachVector<T>(count, [&](auto place) KEYRAIL_INLINE_LAMBDA {
    const Tag<T> d;
    place.Store(Exp::Apply(d, hn::Sub(place.Load(d, in), hn::Set(d, largest))), d, out);
  });
  return FoldRun<Sum>(out, count);
}

template <typename T>
void Softmax(void* target, const void* source, int64_t count) {
  auto* out = static_cast<T*>(target);
  const auto* in = static_cast<const T*>(source);
  const T total = Exponentiate(out, in, FoldRun<Extreme<true>>(in, count), count);
  Rescale<T>(out, out, 1 / total, 0, count);
}

template <typename T>
void LogSoftmax(void* target, const void* source, int64_t count) {
  auto* out = static_cast<T*>(target);
  const auto* in = static_cast<const T*>(source);
  const T largest = FoldRun<Extreme<true>>(in, count);
  const T log_total = std::log(Exponentiate(out, in, largest, count));
  ForEachVector<T>(count, [&](auto place) KEYRAIL_INLINE_LAMBDA {
    const Tag<T> d;
    // Two steps, or a large `largest` would swallow the logarithm.
    const Vec<T> shifted = hn::Sub(place.Load(d, in), hn::Set(d, largest));
    place.Store(hn::Sub(shifted, hn::Set(d, log_total)), d, out);
  });
}

template <typename T>
void AttentionWeights(void* row, const void* bias, double scale, int64_t count) {
  auto* scores = static_cast<T*>(row);
  ForEachVector<T>(count, [&](auto place) KEYRAIL_INLINE_LAMBDA {
    const Tag<T> d;
    const Vec<T> shift = bias != nullptr ? place.Load(d, static_cast<const T*>(bias)) : hn::Zero(d);
    place.Store(hn::MulAdd(place.Load(d, scores), hn::Set(d, scale), shift), d, scores);
  });
  const T largest = FoldRun<Extreme<true>>(scores, count);
  if (largest == -kInfinity<T>) {
    std::fill_n(scores, count, T{0});
  } else {
    Rescale<T>(scores, scores, 1 / Exponentiate(scores, scores, largest, count), 0, count);
  }
}

// out = (deviation * scale) * weight + bias
template <typename T, typename Deviation>
HWY_INLINE void FinishNorm(T* out, const Deviation& deviation, T variance, const void* weight,
                           const void* bias, double eps, int64_t count) {
  const T scale = 1 / std::sqrt(variance + static_cast<T>(eps));
  ForEachVector<T>(count, [&](auto place) KEYRAIL_INLINE_LAMBDA {
    const Tag<T> d;
    Vec<T> x = hn::Mul(deviation(place), hn::Set(d, scale));
    if (weight != nullptr) x = hn::Mul(x, place.Load(d, static_cast<const T*>(weight)));
    if (bias != nullptr) x = hn::Add(x, place.Load(d, static_cast<const T*>(bias)));
    place.Store(x, d, out);
  });
}

// For a few vectors, which are added in sequence.
template <typename Op, typename T, typename Term>
HWY_INLINE T ShortMean(const Term& term, int64_t count) {
  const Tag<T> d;
  Vec<T> total = hn::Zero(d);
  int64_t i = 0;
  for (; i + kLanes<T> <= count; i += kLanes<T>) total = Op::Take(d, total, term(Whole{i}));
  if (i < count) {
    const Vec<T> last = term(Part{i, count - i});
    total = Op::Take(d, total, hn::IfThenElseZero(hn::FirstN(d, count - i), last));
  }
  return hn::ReduceSum(d, total) / count;
}

// Each step of a short row waits for the one before. With few instructions and nothing stored on
// the way, the processor can start on the next row meanwhile.
template <typename T>
HWY_INLINE void ShortLayerNorm(T* out, const T* in, const void* weight, const void* bias,
                               double eps, int64_t count) {
  const Tag<T> d;
  const auto element = [&](auto place) KEYRAIL_INLINE_LAMBDA { return place.Load(d, in); };
  const T mean = ShortMean<Sum, T>(element, count);
  const auto deviation = [&](auto place) KEYRAIL_INLINE_LAMBDA {
    return hn::Sub(element(place), hn::Set(d, mean));
  };
  const T variance = ShortMean<SumOfSquares, T>(deviation, count);
  if (mean * mean < variance) return FinishNorm(out, deviation, variance, weight, bias, eps, count);
  // The mean's rounding error may rival the spread. It is the mean of what is left.
  const T error = ShortMean<Sum, T>(deviation, count);
  const auto corrected = [&](auto place) KEYRAIL_INLINE_LAMBDA {
    return hn::Sub(deviation(place), hn::Set(d, error));
  };
  FinishNorm(out, corrected, ShortMean<SumOfSquares, T>(corrected, count), weight, bias, eps,
             count);
}

template <typename T>
HWY_NOINLINE void LongLayerNorm(T* out, const T* in, const void* weight, const void* bias,
                                double eps, int64_t count) {
  const T mean = FoldRun<Sum>(in, count) / count;
  Rescale<T>(out, in, 1, -mean, count);
  T variance = FoldRun<SumOfSquares>(out, count) / count;
  if (mean * mean >= variance) {  // As for a short row.
    Rescale<T>(out, out, 1, -FoldRun<Sum>(out, count) / count, count);
    variance = FoldRun<SumOfSquares>(out, count) / count;
  }
  const auto deviation = [&](auto place)
                             KEYRAIL_INLINE_LAMBDA { return place.Load(Tag<T>(), out); };
  FinishNorm(out, deviation, variance, weight, bias, eps, count);
}

template <typename T>
void LayerNorm(void* target, const void* source, const void* weight, const void* bias, double eps,
               int64_t count) {
  auto* out = static_cast<T*>(target);
  const auto* in = static_cast<const T*>(source);
  if (count <= 16 * kLanes<T>) return ShortLayerNorm(out, in, weight, bias, eps, count);
  LongLayerNorm(out, in, weight, bias, eps, count);
}

template <typename T>
void Standardize(void* out, const void* in, const void* const* mean_scale_bias, bool repeated,
                 int64_t count) {
  const Tag<T> d;
  const auto* mean = static_cast<const T*>(mean_scale_bias[0]);
  const auto* scale = static_cast<const T*>(mean_scale_bias[1]);
  const auto* bias = static_cast<const T*>(mean_scale_bias[2]);
  const auto apply = [=](auto place, Vec<T> m, Vec<T> s, Vec<T> b) KEYRAIL_INLINE_LAMBDA {
    const Vec<T> x = place.Load(d, static_cast<const T*>(in));
    place.Store(hn::MulAdd(hn::Sub(x, m), s, b), d, static_cast<T*>(out));
  };
  if (repeated) {
    const Vec<T> same[] = {hn::Set(d, *mean), hn::Set(d, *scale), hn::Set(d, *bias)};
    ForEachVector<T>(
        count, [&](auto place) KEYRAIL_INLINE_LAMBDA { apply(place, same[0], same[1], same[2]); });
  } else {
    ForEachVector<T>(count, [&](auto place) KEYRAIL_INLINE_LAMBDA {
      apply(place, place.Load(d, mean), place.Load(d, scale), place.Load(d, bias));
    });
  }
}

// kVectors of a weighted sum, from the one at `place`. `terms` says where each row is.
template <int kVectors, typename T, typename Terms, typename Place>
HWY_INLINE void WeighStrip(T* out, T start, const Terms& terms, int64_t num_rows, Place place) {
  const Tag<T> d;
  Vec<T> sums[kVectors];
  KEYRAIL_UNROLL
  for (Vec<T>& sum : sums) sum = hn::Set(d, start);
  for (int64_t k = 0; k < num_rows; ++k) {
    terms.template FetchAhead<kVectors * kLanes<T>>(k, place.index);
    const Vec<T> weight = hn::Set(d, terms.Weight(k));
    KEYRAIL_UNROLL
    for (int j = 0; j < kVectors; ++j) {
      sums[j] = hn::MulAdd(weight, place.Load(d, terms.Row(k) + j * kLanes<T>), sums[j]);
    }
  }
  KEYRAIL_UNROLL
  for (int j = 0; j < kVectors; ++j) place.Store(sums[j], d, out + j * kLanes<T>);
}

template <typename T, typename Terms>
HWY_INLINE void WeighRows(T* out, T start, const Terms terms, int64_t num_rows, int64_t count) {
  const auto strip = [&]<int kVectors>(auto place) KEYRAIL_INLINE_LAMBDA {
    WeighStrip<kVectors>(out, start, terms, num_rows, place);
  };
  int64_t i = 0;
  for (; i + 8 * kLanes<T> <= count; i += 8 * kLanes<T>) strip.template operator()<8>(Whole{i});
  for (; i + 4 * kLanes<T> <= count; i += 4 * kLanes<T>) strip.template operator()<4>(Whole{i});
  for (; i + 2 * kLanes<T> <= count; i += 2 * kLanes<T>) strip.template operator()<2>(Whole{i});
  for (; i < count; i += kLanes<T>) {
    strip.template operator()<1>(Part{i, std::min(kLanes<T>, count - i)});
  }
}

template <typename T>
struct ListedTerms {
  const void* const* rows;
  const T* weights;

  HWY_INLINE const T* Row(int64_t k) const { return static_cast<const T*>(rows[k]); }
  HWY_INLINE T Weight(int64_t k) const { return weights[k]; }
  template <int kCount>
  HWY_INLINE void FetchAhead(int64_t /*k*/, int64_t /*col*/) const {}
};

template <typename T>
struct PickedTerms {
  static constexpr int64_t kAhead = 24;

  Matrix table;
  const int64_t* picks;
  const T* weights;
  int64_t foreseen;

  HWY_INLINE const T* Row(int64_t k) const { return table.At<T>(picks[k]); }
  HWY_INLINE T Weight(int64_t k) const { return weights != nullptr ? weights[k] : 1; }
  template <int kCount>
  HWY_INLINE void FetchAhead(int64_t k, int64_t col) const {
    if (k + kAhead >= foreseen) return;
    KEYRAIL_UNROLL
    for (int i = 0; i < kCount; i += 64 / sizeof(T)) __builtin_prefetch(Row(k + kAhead) + col + i);
  }
};

template <typename T>
void WeightedSum(void* out, const void* start, const void* const* rows, const void* weights,
                 int64_t num_rows, int64_t count) {
  WeighRows(static_cast<T*>(out), *static_cast<const T*>(start),
            ListedTerms<T>{rows, static_cast<const T*>(weights)}, num_rows, count);
}

template <typename T>
void SumOfRows(void* out, const Matrix& table, const int64_t* picks, const void* weights,
               int64_t count, int64_t foreseen) {
  WeighRows(static_cast<T*>(out), -T{0},
            PickedTerms<T>{table, picks, static_cast<const T*>(weights), foreseen}, count,
            table.cols);
}

template <typename T>
constexpr LayerLoops kLayer = {Softmax<T>,     LogSoftmax<T>,  AttentionWeights<T>, LayerNorm<T>,
                               Standardize<T>, WeightedSum<T>, SumOfRows<T>};

void AddLoops(Loops& loops) {
  loops.layer[KR_DTYPE_FLOAT32] = kLayer<float>;
  loops.layer[KR_DTYPE_FLOAT64] = kLayer<double>;
}

}  // namespace
}  // namespace keyrail::loops::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
KEYRAIL_EXPORT_LOOPS(AddLayerLoops)
#endif
