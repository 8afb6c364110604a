// Rounds inputs, and multiplies a few rows of them by quantized weights where those lie.
#define HWY_TARGET_INCLUDE "libs/loops/dots/streams.cc"
#include "hwy/foreach_target.h"
// Headers that are compiled for each target have to follow that one.
#include "libs/loops/dots/pairs-inl.h"

HWY_BEFORE_NAMESPACE();
namespace keyrail::loops::HWY_NAMESPACE {
namespace {

using dots::Inputs;
using dots::kRun;
using dots::Weights;

constexpr int64_t kWords = kLanes<int32_t>;
constexpr int kBands = 4;

bool RoundLoop(const Inputs& to, const Matrix& from) {
  constexpr int kFraction = 23;
  constexpr int kBias = 127;
  const Tag<float> d;
  const Tag<int32_t> words;
  bool is_ordinary = true;
  for (int64_t row = 0; row < from.rows; ++row) {
    const float* x = from.At<float>(row);
    int16_t* numbers = to.numbers.At<int16_t>(row);
    float* scales = to.scales.At<float>(row);
    for (int64_t run = 0, runs = to.scales.cols; run < runs; ++run, x += kRun, numbers += kRun) {
      Vec<int32_t> sizes = hn::Zero(words);  // As bits, a NaN is the largest of all.
      KEYRAIL_UNROLL
      for (int64_t i = 0; i < kRun; i += kWords) {
        sizes = hn::Max(sizes, hn::BitCast(words, hn::Abs(hn::LoadU(d, x + i))));
      }
      const int32_t largest = hn::ReduceMax(words, sizes);
      const int exponent = (largest >> kFraction) - kBias;
      const int step = std::max(exponent, -80) - 14;
      is_ordinary &= exponent <= kBias && (exponent >= -80 || largest == 0);
      scales[run] = std::bit_cast<float>((kBias + step) << kFraction);
      const Vec<float> factor = hn::Set(d, std::bit_cast<float>((kBias - step) << kFraction));
      const auto rounded = [&](int64_t i) KEYRAIL_INLINE_LAMBDA {
        return hn::NearestInt(hn::Mul(hn::LoadU(d, x + i), factor));
      };
      KEYRAIL_UNROLL
      for (int64_t i = 0; i < kRun; i += 2 * kWords) {
        hn::StoreU(hn::OrderedDemote2To(kPairs, rounded(i), rounded(i + kWords)), kPairs,
                   numbers + i);
      }
    }
  }
  return is_ordinary;
}

// Every 16 bytes of codes have one scale, and fill one 128-bit block of a vector. A *chunk* is
// four vectors of codes. Its scales make one vector, in which lane j of each block is for that
// block of vector j, so that no shuffle in the loop has to cross blocks.
constexpr int kSteps = 4;
constexpr int64_t kBlocks = kVectorBytes / 16;

// What is spread for each chunk of a row of inputs. Inputs past the row's end are zeros.
template <int kBits>
struct Chunk {
  struct Step {
    alignas(kVectorBytes) int16_t planes[kPlanes<kBits>][2 * kWords];
    int32_t start[kWords];  // Takes the planes' excess off the sums.
  };
  Step steps[kSteps];
  float scales[kWords];
  int32_t groups[kWords];  // Whose scale each lane takes, counted from `first_group`.
  int64_t first_group;
};

int64_t ChunksOf(const Weights& w) {
  return (w.codes.cols + kSteps * kVectorBytes - 1) / (kSteps * kVectorBytes);
}

int64_t SpreadBytesLoop(int64_t rows, const Weights& w) {
  return rows * ChunksOf(w) *
         static_cast<int64_t>(w.bits == 4 ? sizeof(Chunk<4>) : sizeof(Chunk<8>));
}

template <int kBits>
HWY_INLINE void SpreadStep(typename Chunk<kBits>::Step& to, const int16_t* numbers) {
  Pairs planes[kPlanes<kBits>];
  if constexpr (kBits == 4) {
    hn::LoadInterleaved4(kPairs, numbers, planes[0], planes[1], planes[2], planes[3]);
  } else {
    hn::LoadInterleaved2(kPairs, numbers, planes[0], planes[1]);
  }
  Vec<int32_t> start = hn::Zero(Tag<int32_t>());
  KEYRAIL_UNROLL
  for (int p = 0; p < kPlanes<kBits>; ++p) {
    hn::Store(planes[p], kPairs, to.planes[p]);
    start = AddPairProducts(start, planes[p], hn::Set(kPairs, -kExcess<kBits>));
  }
  hn::Store(start, Tag<int32_t>(), to.start);
}

template <int kBits>
void SpreadRows(Chunk<kBits>* chunk, const Inputs& a, const Weights& w) {
  constexpr int64_t kPerBlock = 128 / kBits;
  constexpr int64_t kPerStep = kBlocks * kPerBlock;
  const int64_t depth = a.numbers.cols;
  const int64_t group_size = depth / w.scales.cols;
  for (int64_t row = 0; row < a.numbers.rows; ++row) {
    const int16_t* numbers = a.numbers.At<int16_t>(row);
    const float* scales = a.scales.At<float>(row);
    int64_t group = 0;
    for (int64_t k = 0; k < depth; ++chunk) {
      for (int j = 0; j < kSteps; ++j) {
        if (k + kPerStep <= depth) {
          SpreadStep<kBits>(chunk->steps[j], numbers + k);
        } else if (k < depth) {
          int16_t padded[kPerStep] = {};
          std::copy(numbers + k, numbers + depth, padded);
          SpreadStep<kBits>(chunk->steps[j], padded);
        }
        for (int64_t lane = j; lane < kWords; lane += kSteps, k += kPerBlock) {
          if (k < depth && k == (group + 1) * group_size) ++group;
          if (lane == 0) chunk->first_group = group;
          chunk->groups[lane] = static_cast<int32_t>(group - chunk->first_group);
          chunk->scales[lane] = k < depth ? scales[k / kRun] : 0;
        }
      }
    }
  }
}

void SpreadLoop(void* to, const Inputs& a, const Weights& w) {
  if (w.bits == 4) return SpreadRows(static_cast<Chunk<4>*>(to), a, w);
  SpreadRows(static_cast<Chunk<8>*>(to), a, w);
}

// sums[i] += (one row of inputs) (the weights' row first + i * gap). With one such row it reads
// nothing past that row's end. With more it reads up to a vector of the rows that follow.
template <int kBits, int kCount>
HWY_INLINE void DotRows(Vec<float> (&sums)[kCount], const Chunk<kBits>* chunk, const Weights& w,
                        int64_t first, int64_t gap) {
  const Tag<float> d;
  const int64_t length = w.codes.cols;
  const std::byte* codes = w.codes.At(first);
  const std::byte* scales = w.scales.At(first);
  const int64_t codes_gap = gap * w.codes.row_stride;
  const int64_t scales_gap = gap * w.scales.row_stride;
  for (int64_t done = 0; done < length; ++chunk) {
    Vec<float> factors[kCount];
    VisitSingleOrHalf(w.scales.dtype, [&]<typename Scale>() KEYRAIL_INLINE_LAMBDA {
      const auto groups = hn::IndicesFromVec(d, hn::Load(Tag<int32_t>(), chunk->groups));
      const Part rest = {chunk->first_group, std::min(kWords, w.scales.cols - chunk->first_group)};
      KEYRAIL_UNROLL
      for (int i = 0; i < kCount; ++i) {
        const auto* row = reinterpret_cast<const Scale*>(scales + i * scales_gap);
        const Vec<float> own = kCount == 1 ? LoadWide(rest, row) : LoadWide(row + rest.index);
        factors[i] = hn::Mul(hn::TableLookupLanes(own, groups), hn::Load(d, chunk->scales));
      }
    });
    const auto step = [&]<int kStep>() KEYRAIL_INLINE_LAMBDA {
      const auto& x = chunk->steps[kStep];
      KEYRAIL_UNROLL
      for (int i = 0; i < kCount; ++i) {
        const auto* from = reinterpret_cast<const uint8_t*>(codes + i * codes_gap + done);
        const Pairs packed =
            kCount > 1 ? LoadPairs(from)
                       : hn::BitCast(kPairs, LoadFirst(Tag<uint8_t>(), from, length - done));
        Vec<int32_t> sum =
            kBits == 4 ? hn::Load(Tag<int32_t>(), x.start) : hn::Zero(Tag<int32_t>());
        KEYRAIL_UNROLL
        for (int p = 0; p < kPlanes<kBits>; ++p) {
          sum = AddPairProducts(sum, PlaneOf<kBits>(packed, p), hn::Load(kPairs, x.planes[p]));
        }
        sums[i] = hn::MulAdd(hn::ConvertTo(d, sum), hn::Broadcast<kStep>(factors[i]), sums[i]);
      }
      done += kVectorBytes;
    };
    step.template operator()<0>();
    if (done < length) step.template operator()<1>();
    if (done < length) step.template operator()<2>();
    if (done < length) step.template operator()<3>();
  }
}

// The rows of each band. The few rows that are left are one last place.
int64_t BandOf(const Weights& w) {
  const int64_t near_end =
      std::max((kVectorBytes - 1) / w.codes.cols, (kWords - 1) / w.scales.cols) + 1;
  return std::max<int64_t>(0, w.codes.rows - near_end) / kBands;
}

template <int kBits>
void Stream(const Matrix c, const Chunk<kBits>* spread, const Weights w, bool accumulate,
            int64_t begin, int64_t end) {
  const Tag<float> d;
  const int64_t band = BandOf(w);
  const int64_t chunks = ChunksOf(w);
  const auto put = [&](int64_t row, int64_t col, float sum) {
    float& out = c.At<float>(row)[col];
    out = accumulate ? out + sum : sum;
  };
  for (int64_t place = begin; place < std::min(end, band); ++place) {
    for (int64_t row = 0; row < c.rows; ++row) {
      Vec<float> sums[kBands] = {hn::Zero(d), hn::Zero(d), hn::Zero(d), hn::Zero(d)};
      DotRows(sums, spread + row * chunks, w, place, band);
      float totals[kBands];
      hn::StoreU(SumsOfFour(sums), hn::Full128<float>(), totals);
      KEYRAIL_UNROLL
      for (int i = 0; i < kBands; ++i) put(row, place + i * band, totals[i]);
    }
  }
  for (int64_t col = band * kBands; col < c.cols && end > band; ++col) {
    for (int64_t row = 0; row < c.rows; ++row) {
      Vec<float> sum[] = {hn::Zero(d)};
      DotRows(sum, spread + row * chunks, w, col, 0);
      put(row, col, hn::GetLane(SumsOfFour({sum[0], sum[0], sum[0], sum[0]})));
    }
  }
}

void StreamLoop(const Matrix& c, const void* spread, const Weights& w, bool accumulate,
                int64_t begin, int64_t end) {
  if (w.bits == 4)
    return Stream(c, static_cast<const Chunk<4>*>(spread), w, accumulate, begin, end);
  Stream(c, static_cast<const Chunk<8>*>(spread), w, accumulate, begin, end);
}

}  // namespace
}  // namespace keyrail::loops::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace keyrail::loops {

HWY_EXPORT(RoundLoop);
HWY_EXPORT(SpreadBytesLoop);
HWY_EXPORT(SpreadLoop);
HWY_EXPORT(BandOf);
HWY_EXPORT(StreamLoop);

bool dots::RoundInputs(const Inputs& to, const Matrix& from) {
  return HWY_DYNAMIC_DISPATCH(RoundLoop)(to, from);
}

int64_t dots::SpreadBytes(int64_t rows, const Weights& w) {
  return HWY_DYNAMIC_DISPATCH(SpreadBytesLoop)(rows, w);
}

void dots::Spread(void* to, const Inputs& a, const Weights& w) {
  HWY_DYNAMIC_DISPATCH(SpreadLoop)(to, a, w);
}

int64_t dots::PlacesOf(const Weights& w) { return HWY_DYNAMIC_DISPATCH(BandOf)(w) + 1; }

void dots::StreamWeights(const Matrix& c, const void* spread, const Weights& w, bool accumulate,
                         int64_t begin, int64_t end) {
  HWY_DYNAMIC_DISPATCH(StreamLoop)(c, spread, w, accumulate, begin, end);
}

}  // namespace keyrail::loops
#endif
