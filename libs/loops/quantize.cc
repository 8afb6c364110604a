#include "libs/loops/quantize.h"

#include "libs/quantized/search.h"

#define HWY_TARGET_INCLUDE "libs/loops/quantize.cc"
#include "hwy/foreach_target.h"
// Headers that are compiled for each target have to follow that one.
#include "libs/loops/vector-inl.h"

HWY_BEFORE_NAMESPACE();
namespace keyrail::loops::HWY_NAMESPACE {
namespace {

using quantized::kProposals;
using quantized::Search;

// Long runs are taken so many elements at a time.
constexpr int64_t kPiece = 512;

// The first element of the largest magnitude, or NaN if any is not below the limit.
HWY_INLINE float PeakOf(const float* x, int64_t count, float limit) {
  const Tag<float> d;
  Vec<float> highest = hn::Zero(d);
  Vec<float> lowest = hn::Zero(d);
  auto fits = hn::Eq(lowest, lowest);
  ForEachVector<float>(count, [&](auto place) KEYRAIL_INLINE_LAMBDA {
    const Vec<float> v = place.Load(d, x);
    highest = hn::Max(highest, v);
    lowest = hn::Min(lowest, v);
    fits = hn::And(fits, hn::Lt(hn::Abs(v), hn::Set(d, limit)));
  });
  if (!hn::AllTrue(d, fits)) return std::numeric_limits<float>::quiet_NaN();
  const float high = hn::ReduceMax(d, highest);
  const float low = hn::ReduceMin(d, lowest);
  if (high != -low) return high > -low ? high : low;
  return *std::find_if(x, x + count, [&](float each) { return std::abs(each) == high; });
}

// For numbers that are not negative. A sum with a large power of two drops the bits that float16
// lacks.
template <typename D, typename V>
HWY_INLINE V RoundedToFloat16(D d, V x) {
  const V power = hn::Max(hn::And(x, hn::Set(d, kInfinity<float>)), hn::Set(d, 0x1p-14F));
  const V large = hn::Mul(power, hn::Set(d, 0x1p13F));
  return hn::Sub(hn::Add(x, large), large);
}

// A scale is 0 only for elements so small that they round to 0 themselves.
template <typename D, typename V>
HWY_INLINE V DivisorFor(D d, V scale) {
  return hn::IfThenElse(hn::Eq(scale, hn::Zero(d)), hn::Set(d, 1), scale);
}

template <typename D, typename V>
HWY_INLINE V CodeOf(D d, V x, V divisor, const Search& search) {
  return hn::Round(hn::Clamp(hn::Div(x, divisor), hn::Set(d, search.lowest_code),
                             hn::Set(d, search.highest_code)));
}

// Each proposal has a lane, so that no sum crosses a vector.
HWY_INLINE float BestScale(const float* x, int64_t count, float peak, const Search& search) {
  const hn::CappedTag<float, kProposals> d;
  const hn::RebindToSigned<decltype(d)> di;
  constexpr int kWidth = hn::MaxLanes(d);
  const float step = std::max(std::abs(peak) / search.divisors[0], quantized::kSmallestStep);
  const auto units = hn::Set(d, quantized::kUnitsPerStep / step);
  const auto sign = hn::Set(d, search.is_signed && peak > 0 ? -1.0F : 1.0F);
  float scales[kProposals];
  int64_t errors[kProposals] = {};
  for (int first = 0; first < kProposals; first += kWidth) {
    const auto exact = hn::Div(hn::Set(d, std::abs(peak)), hn::LoadU(d, &search.divisors[first]));
    const auto bounded = hn::Clamp(exact, hn::Set(d, quantized::kSmallestScale),
                                   hn::Set(d, quantized::kLargestScale));
    const auto proposed = hn::IfThenElse(hn::FirstN(d, first == 0 ? 1 : 0), exact, bounded);
    const auto scale = hn::Mul(RoundedToFloat16(d, proposed), sign);
    const auto divisor = DivisorFor(d, scale);
    hn::StoreU(scale, d, scales + first);
    for (int64_t start = 0; start < count; start += kPiece) {  // So that 32 bits hold the sums.
      auto total = hn::Zero(di);
      for (int64_t i = start; i < std::min(start + kPiece, count); ++i) {
        const auto v = hn::Set(d, x[i]);
        // The product is exact, so fusing it changes nothing.
        const auto miss = hn::Mul(hn::NegMulAdd(CodeOf(d, v, divisor, search), scale, v), units);
        total = hn::Add(total, hn::ConvertInRangeTo(di, hn::Mul(miss, miss)));
      }
      int32_t totals[kWidth];
      hn::StoreU(total, di, totals);
      for (int k = 0; k < kWidth; ++k) errors[first + k] += totals[k];
    }
  }
  // With its number in the low bits, the least error is found with no branch.
  errors[0] -= quantized::kHandicap * count;
  int64_t least = std::numeric_limits<int64_t>::max();
  for (int k = 0; k < kProposals; ++k) least = std::min(least, errors[k] * kProposals + k);
  return scales[static_cast<uint64_t>(least) % kProposals];
}

// Bytes that widen to one vector of floats.
template <typename T>
using Narrow = hn::Rebind<T, Tag<float>>;

template <int kBits>
HWY_INLINE void WriteCodes(std::byte* out, const float* x, int64_t count, float scale) {
  const Tag<float> d;
  const Vec<float> divisor = DivisorFor(d, hn::Set(d, scale));
  const auto codes = [&](Vec<float> v) KEYRAIL_INLINE_LAMBDA {
    return CodeOf(d, v, divisor, quantized::SearchFor(kBits));
  };
  const auto integers = [](Vec<float> v) KEYRAIL_INLINE_LAMBDA {
    return hn::ConvertInRangeTo(Tag<int32_t>(), v);
  };
  if constexpr (kBits == 8) {
    ForEachVector<float>(count, [&](auto place) KEYRAIL_INLINE_LAMBDA {
      place.Store(hn::DemoteTo(Narrow<int8_t>(), integers(codes(place.Load(d, x)))),
                  Narrow<int8_t>(), reinterpret_cast<int8_t*>(out));
    });
  } else {
    int64_t i = 0;
    for (; i + 2 * kLanes<float> <= count; i += 2 * kLanes<float>) {
      Vec<float> low, high;
      hn::LoadInterleaved2(d, x + i, low, high);
      const Vec<float> both = hn::MulAdd(codes(high), hn::Set(d, 16), codes(low));
      hn::StoreU(hn::DemoteTo(Narrow<uint8_t>(), integers(hn::Add(both, hn::Set(d, 0x88)))),
                 Narrow<uint8_t>(), reinterpret_cast<uint8_t*>(out) + i / 2);
    }
    for (; i < count; i += 2) {
      const float low = hn::GetLane(codes(hn::Set(d, x[i])));
      const float high = hn::GetLane(codes(hn::Set(d, x[i + 1])));
      out[i / 2] = static_cast<std::byte>(static_cast<int>(low + 16 * high) + 0x88);
    }
  }
}

template <int kBits>
int64_t QuantizeTo(const Matrix groups, KrDType dtype, std::byte* codes, Float16* scales) {
  constexpr Search kSearch = quantized::SearchFor(kBits);
  const float limit = quantized::LimitOf(kSearch, dtype == KR_DTYPE_FLOAT16);
  const int64_t count = groups.cols;
  for (int64_t row = 0; row < groups.rows; ++row) {
    const float* x = groups.At<float>(row);
    const float peak = PeakOf(x, count, limit);
    if (std::isnan(peak)) {
      const auto fits = [&](float each) { return std::abs(each) < limit; };
      return row * count + (std::find_if_not(x, x + count, fits) - x);
    }
    const float scale = BestScale(x, count, peak, kSearch);
    scales[row] = Float16(scale);
    WriteCodes<kBits>(codes + row * (count * kBits / 8), x, count, scale);
  }
  return -1;
}

int64_t QuantizeLoop(const Matrix& groups, KrDType dtype, int bits, std::byte* codes,
                     Float16* scales) {
  return (bits == 4 ? QuantizeTo<4> : QuantizeTo<8>)(groups, dtype, codes, scales);
}

// Gives each code of 4 bits a byte.
HWY_INLINE void UnpackPairs(int8_t* out, const uint8_t* pairs, int64_t count) {
  const Tag<uint8_t> d;
  const Tag<int8_t> di;
  const auto centred = [&](Vec<uint8_t> half) KEYRAIL_INLINE_LAMBDA {
    return hn::Sub(hn::BitCast(di, half), hn::Set(di, 8));
  };
  ForEachVector<uint8_t>(count, [&](auto place) KEYRAIL_INLINE_LAMBDA {
    const Vec<uint8_t> v = place.Load(d, pairs);
    hn::StoreInterleaved2(centred(hn::And(v, hn::Set(d, 15))), centred(hn::ShiftRight<4>(v)), di,
                          out + 2 * place.index);
  });
}

HWY_INLINE float FactorAt(const Matrix& factors, int64_t index) {
  if (factors.dtype == KR_DTYPE_FLOAT16) return static_cast<float>(*factors.At<Float16>(0, index));
  if (factors.dtype == KR_DTYPE_FLOAT32) return *factors.At<float>(0, index);
  return static_cast<float>(*factors.At<BFloat16>(0, index));
}

// `codes` has a byte for each of the weights from `first` on.
HWY_INLINE void ScaleCodes(float* out, const int8_t* codes, const QuantizedWeight& weight,
                           int64_t first, int64_t count) {
  const Tag<float> d;
  int64_t group = first / weight.group_size;
  for (int64_t done = 0; done < count; ++group) {
    const int64_t end = std::min((group + 1) * weight.group_size - first, count);
    const Vec<float> scale = hn::Set(d, FactorAt(weight.scales, group));
    // Adding -0 changes no number, not even the sign of a zero.
    const Vec<float> offset =
        hn::Set(d, weight.offsets.data != nullptr ? FactorAt(weight.offsets, group) : -0.0F);
    ForEachVector<float>(end - done, [&](auto place) KEYRAIL_INLINE_LAMBDA {
      const auto wide = hn::PromoteTo(Tag<int32_t>(), place.Load(Narrow<int8_t>(), codes + done));
      place.Store(hn::Add(hn::Mul(hn::ConvertTo(d, wide), scale), offset), d, out + done);
    });
    done = end;
  }
}

void DequantizeLoop(float* out, const QuantizedWeight& weight, int64_t first, int64_t count) {
  if (weight.bits == 8) {
    const auto* codes = reinterpret_cast<const int8_t*>(weight.codes);
    return ScaleCodes(out, codes + first, weight, first, count);
  }
  const auto* pairs = reinterpret_cast<const uint8_t*>(weight.codes);
  int8_t codes[kPiece];
  for (int64_t done = 0; done < count; done += kPiece) {
    const int64_t size = std::min(kPiece, count - done);
    UnpackPairs(codes, pairs + (first + done) / 2, size / 2);
    ScaleCodes(out + done, codes, weight, first + done, size);
  }
}

}  // namespace
}  // namespace keyrail::loops::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace keyrail::loops {

HWY_EXPORT(QuantizeLoop);
HWY_EXPORT(DequantizeLoop);

int64_t QuantizeGroups(const Matrix& groups, KrDType dtype, int bits, std::byte* codes,
                       Float16* scales) {
  return HWY_DYNAMIC_DISPATCH(QuantizeLoop)(groups, dtype, bits, codes, scales);
}

void DequantizeRun(float* out, const QuantizedWeight& weight, int64_t first, int64_t count) {
  HWY_DYNAMIC_DISPATCH(DequantizeLoop)(out, weight, first, count);
}

}  // namespace keyrail::loops
#endif
