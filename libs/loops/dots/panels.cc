// Multiplies many rows by a *panel* of weights: a row for each pair of terms, and a 32-bit column
// for each output.
#define HWY_TARGET_INCLUDE "libs/loops/dots/panels.cc"
#include "hwy/foreach_target.h"
// Headers that are compiled for each target have to follow that one.
#include "libs/loops/dots/pairs-inl.h"

HWY_BEFORE_NAMESPACE();
namespace keyrail::loops::HWY_NAMESPACE {
namespace {

using dots::Inputs;
using dots::kRun;
using dots::Weights;

// The sums of a tile, one row of the panel, one pair of inputs and one product fill the registers.
constexpr int kMostRows = 6;
constexpr int kVectors = HWY_ARCH_X86 && HWY_TARGET > HWY_AVX3 ? 2 : 4;
constexpr int64_t kWords = kLanes<int32_t>;
constexpr int64_t kCols = kVectors * kWords;
// A panel stays in the first-level cache.
constexpr int64_t kMostRuns = (kCols > 16 ? 32 : 24) * 1024 / (kRun * kCols * 2);

struct Panel {
  alignas(64) int32_t pairs[kMostRuns * kRun / 2][kCols];
  int32_t codes[kMostRuns * kRun / 4][kCols];  // On their way to `pairs`.
  float scales[kMostRuns][kCols];              // For each group that it has a part of.
  const float* scales_of_run[kMostRuns];
};
static_assert(sizeof(Panel) <= dots::kPanelBytes);

// Fills the rows of `to` with the columns of `from`, and then zeros.
template <typename T>
void LayAcross(T (*to)[kCols], const Matrix& from) {
  const Matrix whole = Matrix::Dense(to, kDTypeOf<T>, from.cols, kCols);
  if (from.rows < kCols) FillWithZeros(whole);
  CopyMatrix(whole.Cols(0, from.rows), from.Transposed());
}

Matrix AsWords(const Matrix& m) {
  return {m.data, KR_DTYPE_INT32, m.rows, m.cols * ItemSize(m.dtype) / 4, m.row_stride, 4};
}

template <int kBits>
void Unpack(Panel& panel, int64_t words) {
  constexpr int kHalf = kPlanes<kBits> / 2;
  for (int64_t word = 0; word < words; ++word) {
    KEYRAIL_UNROLL
    for (int64_t col = 0; col < kCols; col += kWords) {
      const Pairs packed = LoadPairs(&panel.codes[word][col]);
      const auto plane = [&](int p) KEYRAIL_INLINE_LAMBDA {
        return hn::Sub(PlaneOf<kBits>(packed, p), hn::Set(kPairs, kExcess<kBits>));
      };
      const auto put = [&](int pair, Pairs v) KEYRAIL_INLINE_LAMBDA {
        hn::Store(hn::BitCast(Tag<int32_t>(), v), Tag<int32_t>(),
                  &panel.pairs[word * kPlanes<kBits> + pair][col]);
      };
      KEYRAIL_UNROLL
      for (int i = 0; i < kHalf; ++i) {
        put(i, hn::InterleaveEven(kPairs, plane(2 * i), plane(2 * i + 1)));
        put(kHalf + i, hn::InterleaveOdd(kPairs, plane(2 * i), plane(2 * i + 1)));
      }
    }
  }
}

// One panel's part of a product.
struct Job {
  const Panel& panel;
  Matrix c;
  Matrix a;
  Matrix scales;  // Of the inputs, if they are integers.
  bool accumulate;
  Matrix upcoming;  // The weights of the next panel, to fetch meanwhile.
};

// Where the addition is an instruction of its own, GCC would put it off and run out of registers.
template <typename Sums>
HWY_INLINE Sums AddProductsNow(Sums sums, Pairs a, Pairs b) {
#if HWY_TARGET == HWY_AVX2 || HWY_TARGET == HWY_AVX3
  if constexpr (std::is_same_v<Sums, Vec<int32_t>>) {
    auto raw = sums.raw;
    const Sums products = hn::WidenMulPairwiseAdd(Tag<int32_t>(), a, b);
    asm volatile("vpaddd %1, %0, %0" : "+v"(raw) : "v"(products.raw));
    return Sums{raw};
  }
#endif
  return AddPairProducts(sums, a, b);
}

// Sum is int32_t for integers, and float for bfloat16.
template <typename Sum, int kRows>
HWY_NOINLINE void MultiplyTile(const Job& job, int64_t row) {
  const Tag<float> d;
  const int64_t pairs = job.a.cols / 2;
  const std::byte* a[kRows];
  KEYRAIL_UNROLL
  for (int i = 0; i < kRows; ++i) {
    a[i] = job.a.At(row + i);
    KEYRAIL_UNROLL
    for (int64_t col = 0; col < kCols; col += 16) __builtin_prefetch(job.c.At(row + i, col), 1);
  }
  alignas(64) float totals[kRows][kCols] = {};
  constexpr int64_t kChain = std::is_same_v<Sum, float> ? kRun : kRun / 2;
  for (int64_t k = 0, run = 0; k < pairs; ++run) {
    Vec<Sum> sums[kRows][kVectors];
    KEYRAIL_UNROLL
    for (int i = 0; i < kRows; ++i) {
      KEYRAIL_UNROLL
      for (int j = 0; j < kVectors; ++j) sums[i][j] = hn::Zero(Tag<Sum>());
    }
    const int64_t end = std::min(k + kChain, pairs);
    do {
      Pairs line[kVectors];
      KEYRAIL_UNROLL
      for (int j = 0; j < kVectors; ++j) line[j] = LoadPairs(&job.panel.pairs[k][j * kWords]);
      KEYRAIL_UNROLL
      for (int i = 0; i < kRows; ++i) {
        int32_t pair = 0;
        std::memcpy(&pair, a[i] + k * sizeof(pair), sizeof(pair));
        const Pairs x = hn::BitCast(kPairs, hn::Set(Tag<int32_t>(), pair));
        KEYRAIL_UNROLL
        for (int j = 0; j < kVectors; ++j) sums[i][j] = AddProductsNow(sums[i][j], x, line[j]);
      }
    } while (++k < end);
    KEYRAIL_UNROLL
    for (int i = 0; i < kRows; ++i) {
      KEYRAIL_UNROLL
      for (int j = 0; j < kVectors; ++j) {
        float* total = totals[i] + j * kWords;
        if constexpr (std::is_same_v<Sum, float>) {
          hn::Store(hn::Add(sums[i][j], hn::Load(d, total)), d, total);
        } else {
          const Vec<float> scale = hn::Mul(hn::Set(d, job.scales.At<float>(row + i)[run]),
                                           hn::Load(d, job.panel.scales_of_run[run] + j * kWords));
          hn::Store(hn::MulAdd(hn::ConvertTo(d, sums[i][j]), scale, hn::Load(d, total)), d, total);
        }
      }
    }
  }
  for (int i = 0; i < kRows; ++i) {
    float* out = job.c.At<float>(row + i);
    ForEachVector<float>(job.c.cols, [&](auto place) KEYRAIL_INLINE_LAMBDA {
      const Vec<float> total = hn::Load(d, totals[i] + place.index);
      place.Store(job.accumulate ? hn::Add(total, place.Load(d, out)) : total, d, out);
    });
  }
}

template <typename Sum>
void MultiplyPanel(const Job& job) {
  const int64_t rows = job.c.rows;
  const int64_t lines_each = job.upcoming.rows / (rows / kMostRows + 1) + 1;
  const int64_t line_bytes = job.upcoming.cols * job.upcoming.col_stride;
  for (int64_t row = 0, line = 0; row < rows;) {
    for (const int64_t end = std::min(line + lines_each, job.upcoming.rows); line < end; ++line) {
      for (int64_t i = 0; i < line_bytes; i += 64) {
        __builtin_prefetch(job.upcoming.At(line) + i, 0, /*to L2*/ 2);
      }
    }
    const auto tile = [&]<int kRows>() KEYRAIL_INLINE_LAMBDA {
      if (rows - row < kRows) return false;
      MultiplyTile<Sum, kRows>(job, row);
      row += kRows;
      return true;
    };
    tile.template operator()<kMostRows>() || tile.template operator()<4>() ||
        tile.template operator()<2>() || tile.template operator()<1>();
  }
}

// Calls `body(col, k, block, upcoming)` for each panel of `w`, whose columns hold `per_col` terms.
template <typename Body>
void ForEachPanel(const Matrix& w, int64_t per_col, Body body) {
  const int64_t depth = w.cols * per_col;
  const int64_t runs = (depth + kRun - 1) / kRun;
  const int64_t parts = (runs + kMostRuns - 1) / kMostRuns;
  const int64_t most = (runs + parts - 1) / parts * kRun;
  for (int64_t k = 0; k < depth; k += most) {
    const auto block = [&](int64_t row, int64_t first) {
      return w.Block(row, first / per_col, kCols, most / per_col);
    };
    for (int64_t col = 0; col < w.rows; col += kCols) {
      const Matrix upcoming = col + kCols < w.rows ? block(col + kCols, k)
                              : k + most < depth   ? block(0, k + most)
                                                   : Matrix{};
      body(col, k, block(col, k), upcoming);
    }
  }
}

void QuantizedLoop(const Matrix& c, const Inputs& a, const Weights& w, bool accumulate,
                   void* memory) {
  Panel& panel = *static_cast<Panel*>(memory);
  const int64_t runs_per_group = a.scales.cols / w.scales.cols;
  const auto multiply = [&](int64_t col, int64_t k, const Matrix& codes,
                            const Matrix& upcoming) HWY_ATTR {
    const int64_t first = k / kRun;
    const int64_t runs = codes.cols * 8 / w.bits / kRun;
    const int64_t first_group = first / runs_per_group;
    const int64_t groups = (first + runs - 1) / runs_per_group + 1 - first_group;
    LayAcross(panel.scales, w.scales.Block(col, first_group, kCols, groups));
    for (int64_t run = 0; run < runs; ++run) {
      panel.scales_of_run[run] = panel.scales[(first + run) / runs_per_group - first_group];
    }
    LayAcross(panel.codes, AsWords(codes));
    (w.bits == 4 ? Unpack<4> : Unpack<8>)(panel, codes.cols / 4);
    MultiplyPanel<int32_t>({panel, c.Cols(col, kCols), a.numbers.Cols(k, runs * kRun),
                            a.scales.Cols(first, runs), accumulate || k > 0, upcoming});
  };
  ForEachPanel(w.codes, 8 / w.bits, multiply);
}

void Bfloat16Loop(const Matrix& c, const Matrix& a, const Matrix& w, bool accumulate,
                  void* memory) {
  Panel& panel = *static_cast<Panel*>(memory);
  const auto multiply = [&](int64_t col, int64_t k, const Matrix& block,
                            const Matrix& upcoming) HWY_ATTR {
    LayAcross(panel.pairs, AsWords(block));
    MultiplyPanel<float>(
        {panel, c.Cols(col, kCols), a.Cols(k, block.cols), {}, accumulate || k > 0, upcoming});
  };
  ForEachPanel(w, 1, multiply);
}

bool IsNativeLoop() { return HWY_NATIVE_DOT_BF16 != 0; }

}  // namespace
}  // namespace keyrail::loops::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace keyrail::loops {

HWY_EXPORT(QuantizedLoop);
HWY_EXPORT(Bfloat16Loop);
HWY_EXPORT(IsNativeLoop);

void dots::MultiplyQuantized(const Matrix& c, const Inputs& a, const Weights& w, bool accumulate,
                             void* panel) {
  HWY_DYNAMIC_DISPATCH(QuantizedLoop)(c, a, w, accumulate, panel);
}

void dots::MultiplyBfloat16(const Matrix& c, const Matrix& a, const Matrix& w, bool accumulate,
                            void* panel) {
  HWY_DYNAMIC_DISPATCH(Bfloat16Loop)(c, a, w, accumulate, panel);
}

bool dots::HasBfloat16Dots() { return HWY_DYNAMIC_DISPATCH(IsNativeLoop)(); }

}  // namespace keyrail::loops
#endif
