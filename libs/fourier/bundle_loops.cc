#include "libs/fourier/bundle_loops.h"

#include <algorithm>
#include <numbers>

#define HWY_TARGET_INCLUDE "libs/fourier/bundle_loops.cc"
#include "hwy/foreach_target.h"
// Headers that are compiled for each target have to follow that one.
#include "hwy/highway.h"

// Arrays of vectors stay in registers only if every index is a constant.
#define KEYRAIL_UNROLL _Pragma("GCC unroll 8")

HWY_BEFORE_NAMESPACE();
namespace keyrail::fourier::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;

template <typename T>
using Tag = hn::ScalableTag<T>;
template <typename T>
using Vec = hn::Vec<Tag<T>>;
template <typename T>
constexpr int64_t kLanes = hn::MaxLanes(Tag<T>());

template <typename T>
struct Bundle {
  static HWY_INLINE Bundle At(const T* array, int64_t i) {
    array += 2 * kLanes<T> * i;
    return {hn::Load(Tag<T>(), array), hn::Load(Tag<T>(), array + kLanes<T>)};
  }
  static HWY_INLINE Bundle Of(const std::complex<T>& z) {
    return {hn::Set(Tag<T>(), z.real()), hn::Set(Tag<T>(), z.imag())};
  }
  HWY_INLINE void Put(T* array, int64_t i) const {
    array += 2 * kLanes<T> * i;
    hn::Store(re, Tag<T>(), array);
    hn::Store(im, Tag<T>(), array + kLanes<T>);
  }

  HWY_INLINE Bundle operator+(Bundle b) const { return {hn::Add(re, b.re), hn::Add(im, b.im)}; }
  HWY_INLINE Bundle operator-(Bundle b) const { return {hn::Sub(re, b.re), hn::Sub(im, b.im)}; }
  HWY_INLINE Bundle operator*(Bundle b) const {
    return {hn::NegMulAdd(im, b.im, hn::Mul(re, b.re)), hn::MulAdd(re, b.im, hn::Mul(im, b.re))};
  }
  // Plus and minus i * b.
  HWY_INLINE Bundle PlusI(Bundle b) const { return {hn::Sub(re, b.im), hn::Add(im, b.re)}; }
  HWY_INLINE Bundle MinusI(Bundle b) const { return {hn::Add(re, b.im), hn::Sub(im, b.re)}; }
  HWY_INLINE Bundle PlusTimes(Bundle b, T factor) const {
    const Vec<T> f = hn::Set(Tag<T>(), factor);
    return {hn::MulAdd(b.re, f, re), hn::MulAdd(b.im, f, im)};
  }
  HWY_INLINE Bundle Scaled(T real, T imaginary) const {
    return {hn::Mul(re, hn::Set(Tag<T>(), real)), hn::Mul(im, hn::Set(Tag<T>(), imaginary))};
  }
  HWY_INLINE Bundle Conjugate() const { return {re, hn::Neg(im)}; }

  Vec<T> re;
  Vec<T> im;
};

// Points r and radix - r share a cosine, and a sine but for its sign.
template <int kRadix, typename T>
HWY_INLINE void OddButterfly(Bundle<T>* a, int radix, const std::complex<T>* unit) {
  constexpr int kPairs = (kRadix > 0 ? kRadix : kLargestFactor) / 2;
  Bundle<T> sums[kPairs];
  Bundle<T> differences[kPairs];
  const Bundle<T> first = a[0];
  const int pairs = radix / 2;
#pragma GCC unroll 3
  for (int r = 1; r <= pairs; ++r) {
    sums[r - 1] = a[r] + a[radix - r];
    differences[r - 1] = a[r] - a[radix - r];
    a[0] = a[0] + sums[r - 1];
  }
#pragma GCC unroll 3
  for (int k = 1; k <= pairs; ++k) {
    Bundle<T> even = first.PlusTimes(sums[0], unit[k].real());
    Bundle<T> odd = differences[0].Scaled(unit[k].imag(), unit[k].imag());
    int turn = k;
#pragma GCC unroll 2
    for (int r = 1; r < pairs; ++r) {
      turn += turn + k >= radix ? k - radix : k;
      even = even.PlusTimes(sums[r], unit[turn].real());
      odd = odd.PlusTimes(differences[r], unit[turn].imag());
    }
    a[k] = even.PlusI(odd);
    a[radix - k] = even.MinusI(odd);
  }
}

// The transform of `radix` points, in place.
template <int kRadix, typename T>
HWY_INLINE void Butterfly(Bundle<T>* a, int radix, const std::complex<T>* unit) {
  using B = Bundle<T>;
  if constexpr (kRadix == 2) {
    const B difference = a[0] - a[1];
    a[0] = a[0] + a[1];
    a[1] = difference;
  } else if constexpr (kRadix == 4) {
    const B sums[] = {a[0] + a[2], a[1] + a[3]};
    const B differences[] = {a[0] - a[2], a[1] - a[3]};
    a[0] = sums[0] + sums[1];
    a[1] = differences[0].MinusI(differences[1]);
    a[2] = sums[0] - sums[1];
    a[3] = differences[0].PlusI(differences[1]);
  } else if constexpr (kRadix == 8) {
    constexpr T kRootOfHalf = std::numbers::sqrt2_v<T> / 2;
    B sums[] = {a[0] + a[4], a[1] + a[5], a[2] + a[6], a[3] + a[7]};
    const B differences[] = {a[0] - a[4], a[1] - a[5], a[2] - a[6], a[3] - a[7]};
    Butterfly<4>(sums, 4, unit);
    KEYRAIL_UNROLL
    for (int k = 0; k < 4; ++k) a[2 * k] = sums[k];
    const B straight[] = {differences[0].MinusI(differences[2]),
                          differences[0].PlusI(differences[2])};
    const B slanted[] = {differences[1].MinusI(differences[3]),
                         differences[1].PlusI(differences[3])};
    const B turned[] = {slanted[0].MinusI(slanted[0]), slanted[1].PlusI(slanted[1])};
    a[1] = straight[0].PlusTimes(turned[0], kRootOfHalf);
    a[3] = straight[1].PlusTimes(turned[1], -kRootOfHalf);
    a[5] = straight[0].PlusTimes(turned[0], -kRootOfHalf);
    a[7] = straight[1].PlusTimes(turned[1], kRootOfHalf);
  } else {
    OddButterfly<kRadix>(a, radix, unit);
  }
}

// kRadix 0 takes any odd one.
template <int kRadix, typename T>
HWY_NOINLINE void PassOfRadix(const Pass<T>& pass, T* HWY_RESTRICT to, const T* HWY_RESTRICT from) {
  const int radix = kRadix > 0 ? kRadix : pass.radix;
  const int64_t stride = pass.stride;
  const int64_t span = pass.groups * stride;
  const std::complex<T>* HWY_RESTRICT unit = pass.unit.data();
  const std::complex<T>* HWY_RESTRICT twiddles = pass.twiddles.data();
  Bundle<T> points[kRadix > 0 ? kRadix : kLargestFactor];
  for (int64_t i = 0; i < stride; ++i) {
    KEYRAIL_UNROLL
    for (int r = 0; r < radix; ++r) points[r] = Bundle<T>::At(from, i + r * span);
    Butterfly<kRadix>(points, radix, unit);
    KEYRAIL_UNROLL
    for (int k = 0; k < radix; ++k) points[k].Put(to, i + k * stride);
  }
  for (int64_t start = stride; start < span; start += stride, twiddles += radix - 1) {
    for (int64_t i = 0; i < stride; ++i) {
      KEYRAIL_UNROLL
      for (int r = 0; r < radix; ++r) points[r] = Bundle<T>::At(from, start + i + r * span);
      Butterfly<kRadix>(points, radix, unit);
      const int64_t first = start * radix + i;
      points[0].Put(to, first);
      KEYRAIL_UNROLL
      for (int k = 1; k < radix; ++k) {
        (points[k] * Bundle<T>::Of(twiddles[k - 1])).Put(to, first + k * stride);
      }
    }
  }
}

template <typename T>
void RunPass(const Pass<T>& pass, T* to, const T* from) {
  // clang-format off
  switch (pass.radix) {
    case 2: return PassOfRadix<2>(pass, to, from);
    case 3: return PassOfRadix<3>(pass, to, from);
    case 4: return PassOfRadix<4>(pass, to, from);
    case 5: return PassOfRadix<5>(pass, to, from);
    case 7: return PassOfRadix<7>(pass, to, from);
    case 8: return PassOfRadix<8>(pass, to, from);
    default: return PassOfRadix<0>(pass, to, from);
  }
  // clang-format on
}

// Two vectors of neighbouring reals, of which only the first `count` are in memory.
template <typename T>
HWY_INLINE Bundle<T> LoadReals(const T* from, int64_t count) {
  const Tag<T> d;
  if (count <= kLanes<T>) return {hn::LoadN(d, from, count), hn::Zero(d)};
  if (count < 2 * kLanes<T>) {
    return {hn::LoadU(d, from), hn::LoadN(d, from + kLanes<T>, count - kLanes<T>)};
  }
  return {hn::LoadU(d, from), hn::LoadU(d, from + kLanes<T>)};
}

template <typename T>
HWY_INLINE void StoreReals(Bundle<T> reals, T* to, int64_t count) {
  const Tag<T> d;
  if (count <= kLanes<T>) return hn::StoreN(reals.re, d, to, count);
  hn::StoreU(reals.re, d, to);
  if (count < 2 * kLanes<T>) return hn::StoreN(reals.im, d, to + kLanes<T>, count - kLanes<T>);
  hn::StoreU(reals.im, d, to + kLanes<T>);
}

template <typename T>
HWY_INLINE Bundle<T> Deinterleaved(Bundle<T> reals) {
  const Tag<T> d;
  return {hn::ConcatEven(d, reals.im, reals.re), hn::ConcatOdd(d, reals.im, reals.re)};
}

template <typename T>
HWY_INLINE Bundle<T> Interleaved(Bundle<T> z) {
  const Tag<T> d;
  return {hn::InterleaveWholeLower(d, z.re, z.im), hn::InterleaveWholeUpper(d, z.re, z.im)};
}

// Reverses the first `count` lanes, and leaves the others.
template <typename T>
HWY_INLINE auto Reversal(int64_t count) {
  const hn::RebindToSigned<Tag<T>> d;
  const auto lanes = hn::Iota(d, 0);
  const auto mirrored = hn::Sub(hn::Set(d, count - 1), lanes);
  return hn::IndicesFromVec(Tag<T>(), hn::IfThenElse(hn::FirstN(d, count), mirrored, lanes));
}

// The processor does not foresee short runs that lie far apart.
constexpr int64_t kRunsAhead = 8;

template <int kWillWrite, typename T>
HWY_INLINE void Prefetch(const T* run) {
  constexpr int64_t kLast = 2 * kLanes<T> - 1;
  KEYRAIL_UNROLL
  for (int64_t i = 0; i < kLast; i += 64 / sizeof(T)) __builtin_prefetch(run + i, kWillWrite);
  __builtin_prefetch(run + kLast, kWillWrite);
}

template <typename T>
void Gather(T* to, const T* from, const Strip& strip, T sign) {
  const auto [packing, count, step, width] = strip;
  const int64_t reals = packing == Strip::kReal ? width : 2 * width;
  const int64_t foreseen = std::abs(step) * sizeof(T) > 1024 ? count - kRunsAhead : 0;
  const auto reversal = Reversal<T>(std::min(width, kLanes<T>));
  for (int64_t i = 0; i < count; ++i) {
    if (i < foreseen) Prefetch<0>(from + (i + kRunsAhead) * step);
    Bundle<T> z = LoadReals(from + i * step, reals);
    if (packing != Strip::kReal) z = Deinterleaved(z);
    if (packing == Strip::kComplexBackwards) {
      z = {hn::TableLookupLanes(z.re, reversal), hn::TableLookupLanes(z.im, reversal)};
    }
    z.im = hn::Mul(z.im, hn::Set(Tag<T>(), sign));
    z.Put(to, i);
  }
}

template <typename T>
void Scatter(T* to, const T* from, const Strip& strip, Scale<T> scale) {
  const auto [packing, count, step, width] = strip;
  const int64_t reals = packing == Strip::kReal ? width : 2 * width;
  const int64_t foreseen = std::abs(step) * sizeof(T) > 1024 ? count - kRunsAhead : 0;
  const auto reversal = Reversal<T>(std::min(width, kLanes<T>));
  for (int64_t i = 0; i < count; ++i) {
    if (i < foreseen) Prefetch<1>(to + (i + kRunsAhead) * step);
    Bundle<T> z = Bundle<T>::At(from, i).Scaled(scale.real, scale.imaginary);
    if (packing == Strip::kComplexBackwards) {
      z = {hn::TableLookupLanes(z.re, reversal), hn::TableLookupLanes(z.im, reversal)};
    }
    StoreReals(packing == Strip::kReal ? z : Interleaved(z), to + i * step, reals);
  }
}

// A vector whose blocks of 16 bytes lie `step` apart.
template <typename D>
HWY_INLINE hn::Vec<D> LoadBlocks(D d, const hn::TFromD<D>* from, int64_t step) {
  if constexpr (D().MaxBlocks() == 1) {
    return hn::LoadU(d, from);
  } else {
    const hn::Half<D> half;
    const auto upper = LoadBlocks(half, from + half.MaxBlocks() * step, step);
    return hn::Combine(d, upper, LoadBlocks(half, from, step));
  }
}

template <typename D>
HWY_INLINE void StoreBlocks(hn::Vec<D> v, D d, hn::TFromD<D>* to, int64_t step) {
  if constexpr (D().MaxBlocks() == 1) {
    hn::StoreU(v, d, to);
  } else {
    const hn::Half<D> half;
    StoreBlocks(hn::LowerHalf(half, v), half, to, step);
    StoreBlocks(hn::UpperHalf(half, v), half, to + half.MaxBlocks() * step, step);
  }
}

// Transposes the square that the vectors have in each block.
template <typename T>
HWY_INLINE void TransposeBlocks(Vec<T>* square) {
  constexpr int kSide = kShortestRow<T>;
  const Tag<T> d;
  KEYRAIL_UNROLL
  for (int round = 0; round < kSide / 2; ++round) {
    Vec<T> next[kSide];
    KEYRAIL_UNROLL
    for (int i = 0; i < kSide / 2; ++i) {
      next[2 * i] = hn::InterleaveLower(d, square[i], square[i + kSide / 2]);
      next[2 * i + 1] = hn::InterleaveUpper(d, square[i], square[i + kSide / 2]);
    }
    KEYRAIL_UNROLL
    for (int i = 0; i < kSide; ++i) square[i] = next[i];
  }
}

// The loads put each block in its place, which leaves only the cheap shuffles inside blocks. The
// last square may overlap the one before.
template <typename T>
HWY_INLINE void ReadRows(T* HWY_RESTRICT to, int64_t step, const T* HWY_RESTRICT rows,
                         int64_t row_step, int64_t count) {
  constexpr int kSide = kShortestRow<T>;
  const Tag<T> d;
  for (int64_t next = 0; next < count; next += kSide) {
    const int64_t col = std::min(next, count - kSide);
    Vec<T> square[kSide];
    KEYRAIL_UNROLL
    for (int i = 0; i < kSide; ++i) {
      square[i] = LoadBlocks(d, rows + i * row_step + col, kSide * row_step);
    }
    TransposeBlocks<T>(square);
    KEYRAIL_UNROLL
    for (int i = 0; i < kSide; ++i) hn::Store(square[i], d, to + (col + i) * step);
  }
}

template <typename T>
void WriteRows(T* HWY_RESTRICT rows, int64_t row_step, const T* HWY_RESTRICT from, int64_t step,
               int64_t count) {
  constexpr int kSide = kShortestRow<T>;
  const Tag<T> d;
  for (int64_t next = 0; next < count; next += kSide) {
    const int64_t col = std::min(next, count - kSide);
    Vec<T> square[kSide];
    KEYRAIL_UNROLL
    for (int i = 0; i < kSide; ++i) square[i] = hn::Load(d, from + (col + i) * step);
    TransposeBlocks<T>(square);
    KEYRAIL_UNROLL
    for (int i = 0; i < kSide; ++i) {
      StoreBlocks(square[i], d, rows + i * row_step + col, kSide * row_step);
    }
  }
}

template <typename T>
void Transpose(T* HWY_RESTRICT to, const T* HWY_RESTRICT from) {
  constexpr int64_t kRow = 2 * kLanes<T>;
  for (int64_t part = 0; part < kRow; part += kLanes<T>) {
    ReadRows(to + part, kRow, from + part, kRow, kLanes<T>);
  }
}

template <typename T>
void ScaleBundles(T* to, const T* from, int64_t count, Scale<T> scale) {
  for (int64_t i = 0; i < count; ++i) {
    Bundle<T>::At(from, i).Scaled(scale.real, scale.imaginary).Put(to, i);
  }
}

template <typename T>
void Multiply(T* points, const std::complex<T>* factors, int64_t count) {
  for (int64_t i = 0; i < count; ++i) {
    (Bundle<T>::At(points, i) * Bundle<T>::Of(factors[i])).Put(points, i);
  }
}

template <typename T>
void Twist(T* points, const T* fine, const std::complex<T>* coarse, int64_t count) {
  for (int64_t i = 0; i < count; ++i) {
    Bundle<T> factor = Bundle<T>::At(fine, i);
    if (coarse != nullptr) factor = Bundle<T>::Of(coarse[i]) + Bundle<T>::Of(coarse[i]) * factor;
    (Bundle<T>::At(points, i) * factor).Put(points, i);
  }
}

// Term k of the spectra of a and b, from terms k and -k of that of a + i b.
template <typename T>
HWY_INLINE void SeparateTerm(Bundle<T> term, Bundle<T> opposite, Bundle<T>& a, Bundle<T>& b) {
  const Bundle<T> x = term.Scaled(0.5, 0.5);
  const Bundle<T> y = opposite.Scaled(0.5, 0.5);
  a = {hn::Add(x.re, y.re), hn::Sub(x.im, y.im)};
  b = {hn::Add(x.im, y.im), hn::Sub(y.re, x.re)};
}

template <typename T>
void Separate(T* a, T* b, const T* both, int64_t length) {
  for (int64_t k = 0; 2 * k <= length; ++k) {
    Bundle<T> terms[2];
    SeparateTerm(Bundle<T>::At(both, k), Bundle<T>::At(both, k == 0 ? 0 : length - k), terms[0],
                 terms[1]);
    terms[0].Put(a, k);
    terms[1].Put(b, k);
  }
}

template <typename T>
void Combine(T* both, const T* a, const T* b, int64_t length) {
  for (int64_t k = 0; 2 * k <= length; ++k) {
    const Bundle<T> x = Bundle<T>::At(a, k);
    const Bundle<T> y = Bundle<T>::At(b, k);
    if (k == 0 || 2 * k == length) {
      Bundle<T>{x.re, y.re}.Put(both, k);
    } else {
      x.PlusI(y).Put(both, k);
      x.MinusI(y).Conjugate().Put(both, length - k);
    }
  }
}

template <typename T>
void Unfold(T* points, const std::complex<T>* roots, int64_t half) {
  const Bundle<T> first = Bundle<T>::At(points, 0);
  Bundle<T>{hn::Add(first.re, first.im), hn::Zero(Tag<T>())}.Put(points, 0);
  Bundle<T>{hn::Sub(first.re, first.im), hn::Zero(Tag<T>())}.Put(points, half);
  for (int64_t k = 1; 2 * k <= half; ++k) {
    Bundle<T> even;
    Bundle<T> odd;
    SeparateTerm(Bundle<T>::At(points, k), Bundle<T>::At(points, half - k), even, odd);
    odd = odd * Bundle<T>::Of(roots[k]);
    Bundle<T>{hn::Sub(even.re, odd.re), hn::Sub(odd.im, even.im)}.Put(points, half - k);
    (even + odd).Put(points, k);
  }
}

template <typename T>
void Fold(T* points, const std::complex<T>* roots, int64_t half) {
  const Vec<T> first = Bundle<T>::At(points, 0).re;
  const Vec<T> last = Bundle<T>::At(points, half).re;
  Bundle<T>{hn::Add(first, last), hn::Sub(first, last)}.Put(points, 0);
  for (int64_t k = 1; 2 * k <= half; ++k) {
    const Bundle<T> term = Bundle<T>::At(points, k);
    const Bundle<T> opposite = Bundle<T>::At(points, half - k).Conjugate();
    const Bundle<T> even = term + opposite;
    const Bundle<T> odd = (term - opposite) * Bundle<T>::Of(roots[k]);
    even.MinusI(odd).Conjugate().Put(points, half - k);
    even.PlusI(odd).Put(points, k);
  }
}

template <typename T>
void MultiplyArrays(std::complex<T>* to, const std::complex<T>* a, const std::complex<T>* b,
                    int64_t count, T scale) {
  for (int64_t i = 0; i < count; i += kLanes<T>) {
    const int64_t reals = 2 * std::min(count - i, kLanes<T>);
    const Bundle<T> x = Deinterleaved(LoadReals(reinterpret_cast<const T*>(a + i), reals));
    const Bundle<T> y = Deinterleaved(LoadReals(reinterpret_cast<const T*>(b + i), reals));
    StoreReals(Interleaved((x * y).Scaled(scale, scale)), reinterpret_cast<T*>(to + i), reals);
  }
}

const BundleLoops<double>& DoubleLoops();

template <typename T>
constexpr BundleLoops<T> kLoops = {.lanes = kLanes<T>,
                                   .in_double = DoubleLoops,
                                   .pass = RunPass<T>,
                                   .gather = Gather<T>,
                                   .scatter = Scatter<T>,
                                   .read_rows = ReadRows<T>,
                                   .write_rows = WriteRows<T>,
                                   .transpose = Transpose<T>,
                                   .scale = ScaleBundles<T>,
                                   .multiply = Multiply<T>,
                                   .twist = Twist<T>,
                                   .separate = Separate<T>,
                                   .combine = Combine<T>,
                                   .unfold = Unfold<T>,
                                   .fold = Fold<T>,
                                   .multiply_arrays = MultiplyArrays<T>};

const BundleLoops<double>& DoubleLoops() { return kLoops<double>; }

}  // namespace
}  // namespace keyrail::fourier::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace keyrail::fourier {

template <typename T>
const BundleLoops<T>& BundleLoopsFor(std::string_view target) {
#define KEYRAIL_RETURN_IF(candidate, space) \
  if (target == hwy::TargetName(candidate)) return space::kLoops<T>;
  HWY_VISIT_TARGETS(KEYRAIL_RETURN_IF)
  // A build for one instruction set may know it by another name than the caller's does.
  return HWY_STATIC_NAMESPACE::kLoops<T>;
}

template const BundleLoops<float>& BundleLoopsFor(std::string_view);
template const BundleLoops<double>& BundleLoopsFor(std::string_view);

}  // namespace keyrail::fourier
#endif
