#include "libs/loops/deviations.h"

#define HWY_TARGET_INCLUDE "libs/loops/deviations.cc"
#include "hwy/foreach_target.h"
// Headers that are compiled for each target have to follow that one.
#include "libs/loops/vector-inl.h"

HWY_BEFORE_NAMESPACE();
namespace keyrail::loops::HWY_NAMESPACE {
namespace {

// Lanes past the end of a row are zeros in both.
template <typename T, typename Place>
HWY_INLINE Vec<T> DeviationAt(Place place, const T* x, Vec<T> centre) {
  const Tag<T> d;
  const Vec<T> deviation = hn::Sub(place.Load(d, x), centre);
  if constexpr (std::is_same_v<Place, Part>) {
    return hn::IfThenElseZero(hn::FirstN(d, place.count), deviation);
  }
  return deviation;
}

template <typename T, typename Place>
HWY_INLINE Vec<T> GradientAt(Place place, const T* gradient, const T* weight) {
  const Tag<T> d;
  const Vec<T> g = place.Load(d, gradient);
  return weight != nullptr ? hn::Mul(g, place.Load(d, weight)) : g;
}

template <typename T, bool kOfGradient>
DeviationSums SumsAs(const Deviations given) {
  constexpr int64_t kChain = 32 * kLanes<T>;  // After so many, the sums go on in float64.
  const Tag<T> d;
  const Vec<T> centre = hn::Set(d, given.centre);
  DeviationSums totals = {0, 0};
  Vec<T> plain = hn::Zero(d);
  Vec<T> weighted = hn::Zero(d);
  const auto flush = [&]() KEYRAIL_INLINE_LAMBDA {
    totals.plain += hn::ReduceSum(d, plain);
    totals.times_deviation += hn::ReduceSum(d, weighted);
    plain = weighted = hn::Zero(d);
  };
  int64_t taken = 0;
  for (int64_t row = 0; row < given.x.rows; ++row) {
    for (int64_t col = 0; col < given.x.cols; col += kChain) {
      if (taken >= kChain) flush(), taken = 0;
      const int64_t count = std::min(kChain, given.x.cols - col);
      const T* x = given.x.At<T>(row) + col;
      const T* gradient = kOfGradient ? given.gradient.At<T>(row) + col : nullptr;
      const T* weight =
          given.weight != nullptr ? static_cast<const T*>(given.weight) + col : nullptr;
      ForEachVector<T>(count, [&](auto place) KEYRAIL_INLINE_LAMBDA {
        const Vec<T> deviation = DeviationAt(place, x, centre);
        const Vec<T> term = kOfGradient ? GradientAt(place, gradient, weight) : deviation;
        plain = hn::Add(plain, term);
        weighted = hn::MulAdd(term, deviation, weighted);
      });
      taken += std::max(count, kLanes<T>);
    }
  }
  flush();
  return totals;
}

template <typename T>
void CombineAs(const Matrix out, const Deviations given, double factor, Affine affine,
               double scale) {
  const Tag<T> d;
  const Vec<T> centre = hn::Set(d, given.centre);
  const Vec<T> inner = hn::Set(d, factor);
  const Vec<T> outer = hn::Set(d, scale);
  const Vec<T> slope = hn::Set(d, affine.slope);
  const Vec<T> offset = hn::Set(d, affine.offset);
  for (int64_t row = 0; row < out.rows; ++row) {
    ForEachVector<T>(out.cols, [&](auto place) KEYRAIL_INLINE_LAMBDA {
      const Vec<T> g =
          GradientAt(place, given.gradient.At<T>(row), static_cast<const T*>(given.weight));
      const Vec<T> rest = hn::MulAdd(DeviationAt(place, given.x.At<T>(row), centre), slope, offset);
      place.Store(hn::Mul(hn::MulAdd(g, inner, rest), outer), d, out.At<T>(row));
    });
  }
}

template <typename T>
void AddAs(void* of_weight, void* of_bias, const Deviations given, Affine affine) {
  const Tag<T> d;
  const Vec<T> centre = hn::Set(d, given.centre);
  const Vec<T> slope = hn::Set(d, affine.slope);
  const Vec<T> offset = hn::Set(d, affine.offset);
  auto* weights = static_cast<T*>(of_weight);
  auto* biases = static_cast<T*>(of_bias);
  for (int64_t row = 0; row < given.x.rows; ++row) {
    ForEachVector<T>(given.x.cols, [&](auto place) KEYRAIL_INLINE_LAMBDA {
      const Vec<T> g = place.Load(d, given.gradient.At<T>(row));
      const Vec<T> y = hn::MulAdd(DeviationAt(place, given.x.At<T>(row), centre), slope, offset);
      place.Store(hn::MulAdd(g, y, place.Load(d, weights)), d, weights);
      place.Store(hn::Add(g, place.Load(d, biases)), d, biases);
    });
  }
}

bool HasSingles(const Deviations& given) { return given.x.dtype == KR_DTYPE_FLOAT32; }

DeviationSums GradientSumsLoop(const Deviations& given) {
  return (HasSingles(given) ? SumsAs<float, true> : SumsAs<double, true>)(given);
}

DeviationSums DeviationSumsLoop(const Deviations& given) {
  return (HasSingles(given) ? SumsAs<float, false> : SumsAs<double, false>)(given);
}

void CombineLoop(const Matrix& out, const Deviations& given, double factor, Affine affine,
                 double scale) {
  (HasSingles(given) ? CombineAs<float> : CombineAs<double>)(out, given, factor, affine, scale);
}

void ParametersLoop(void* of_weight, void* of_bias, const Deviations& given, Affine affine) {
  (HasSingles(given) ? AddAs<float> : AddAs<double>)(of_weight, of_bias, given, affine);
}

}  // namespace
}  // namespace keyrail::loops::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace keyrail::loops {

HWY_EXPORT(GradientSumsLoop);
HWY_EXPORT(DeviationSumsLoop);
HWY_EXPORT(CombineLoop);
HWY_EXPORT(ParametersLoop);

DeviationSums SumGradients(const Deviations& given) {
  return HWY_DYNAMIC_DISPATCH(GradientSumsLoop)(given);
}

DeviationSums SumDeviations(const Deviations& given) {
  return HWY_DYNAMIC_DISPATCH(DeviationSumsLoop)(given);
}

void CombineGradients(const Matrix& out, const Deviations& given, double factor, Affine affine,
                      double scale) {
  HWY_DYNAMIC_DISPATCH(CombineLoop)(out, given, factor, affine, scale);
}

void AddParameterGradients(void* of_weight, void* of_bias, const Deviations& given, Affine affine) {
  HWY_DYNAMIC_DISPATCH(ParametersLoop)(of_weight, of_bias, given, affine);
}

}  // namespace keyrail::loops
#endif
