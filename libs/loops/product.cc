// Loops for real matrix products.
#define HWY_TARGET_INCLUDE "libs/loops/product.cc"
#include "hwy/foreach_target.h"
// Headers that are compiled for each target have to follow that one.

#include "libs/loops/widening-inl.h"

HWY_BEFORE_NAMESPACE();
namespace keyrail::loops::HWY_NAMESPACE {
namespace {

// The sums of a tile of c, one row of b's panel and one element of a fill the registers.
constexpr int kTileRows = 6;
constexpr int kTileVectors = HWY_ARCH_X86 && HWY_TARGET > HWY_AVX3 ? 2 : 4;

// Sums start afresh after this many products. Rounding errors grow with the length of a chain, and
// whole rows would make a float32 model's results twice as far off.
constexpr int64_t kChain = 64;
constexpr int kTermsPerStep = 2;

// Asks memory for a matrix a little at a time, so that it arrives while the arithmetic goes on.
class Prefetcher {
 public:
  HWY_INLINE Prefetcher() {}
  // It will be through after `steps` steps.
  Prefetcher(const Matrix& matrix, int64_t steps) {
    if (matrix.cols == 0) return;
    const Matrix lines = matrix.HasDenseRows() ? matrix : matrix.Transposed();
    if (!lines.HasDenseRows()) return;
    // Where rows start inside a cache line, that line came with the end of the last panel.
    line_ = lines.data + 63;
    stride_ = lines.row_stride;
    length_ = lines.cols * ItemSize(lines.dtype);
    lines_left_ = lines.rows;
    wait_ = 1;
    period_ = std::max<int64_t>(1, steps / (lines.rows * ((length_ + kBurst - 1) / kBurst)));
  }

  HWY_INLINE void Step() {
    if (HWY_LIKELY(--wait_ != 0)) return;
    KEYRAIL_UNROLL
    for (int i = 0; i < kBurst; i += 64) __builtin_prefetch(line_ + done_ + i, 0, /*to L2*/ 2);
    done_ += kBurst;
    if (done_ >= length_) {
      if (--lines_left_ == 0) return;
      done_ = 0;
      line_ += stride_;
    }
    wait_ = period_;
  }

 private:
  static constexpr int kBurst = 256;  // In bytes.

  int64_t wait_ = 0;  // From 0 it counts down for ever.
  int64_t period_ = 0;
  const std::byte* line_ = nullptr;
  int64_t stride_ = 0;
  int64_t length_ = 0;
  int64_t done_ = 0;
  int64_t lines_left_ = 0;
};

// sums += (column k of a) (one row of b)
template <typename T, int kRows, int kVectors>
HWY_INLINE void AddTerm(Vec<T> (&sums)[kRows][kVectors], const T* const (&a_rows)[kRows], int64_t k,
                        const std::byte* line) {
  const Tag<T> d;
  Vec<T> b_row[kVectors];
  KEYRAIL_UNROLL
  for (int j = 0; j < kVectors; ++j) {
    b_row[j] = hn::LoadU(d, reinterpret_cast<const T*>(line) + j * kLanes<T>);
  }
  KEYRAIL_UNROLL
  for (int i = 0; i < kRows; ++i) {
    const Vec<T> factor = hn::Set(d, a_rows[i][k]);
    KEYRAIL_UNROLL
    for (int j = 0; j < kVectors; ++j) sums[i][j] = hn::MulAdd(factor, b_row[j], sums[i][j]);
  }
}

// kRows by kVectors of c, from `row` on. It reads whole vectors of b, whatever `place` keeps.
template <typename T, int kRows, int kVectors, typename Place>
HWY_INLINE void MultiplyTile(const Matrix& c, const Matrix& a, const Matrix& b, int64_t row,
                             Place place, bool accumulate, Prefetcher& prefetcher) {
  const Tag<T> d;
  const T* a_rows[kRows];
  KEYRAIL_UNROLL
  for (int i = 0; i < kRows; ++i) a_rows[i] = a.At<T>(row + i);
  const std::byte* line = b.data;
  for (int64_t k = 0; k < b.rows; accumulate = true) {
    Vec<T> sums[kRows][kVectors];
    KEYRAIL_UNROLL
    for (int i = 0; i < kRows; ++i) {
      KEYRAIL_UNROLL
      for (int j = 0; j < kVectors; ++j) sums[i][j] = hn::Zero(d);
    }
    const int64_t end = std::min(k + kChain, b.rows);
    for (; kVectors > 1 && k + kTermsPerStep <= end; k += kTermsPerStep) {
      prefetcher.Step();
      KEYRAIL_UNROLL
      for (int i = 0; i < kTermsPerStep; ++i, line += b.row_stride) {
        AddTerm<T>(sums, a_rows, k + i, line);
      }
    }
    for (; k < end; ++k, line += b.row_stride) AddTerm<T>(sums, a_rows, k, line);
    T* out = c.At<T>(row);
    KEYRAIL_UNROLL
    for (int i = 0; i < kRows; ++i, out += c.row_stride / int64_t{sizeof(T)}) {
      KEYRAIL_UNROLL
      for (int j = 0; j < kVectors; ++j) {
        if (accumulate) sums[i][j] = hn::Add(sums[i][j], place.Load(d, out + j * kLanes<T>));
        place.Store(sums[i][j], d, out + j * kLanes<T>);
      }
    }
  }
}

// The first kVectors of each row of c. Copies cannot alias the stores, so they stay in registers.
template <typename T, int kVectors, typename Place = Whole>
HWY_NOINLINE Prefetcher MultiplyStrip(const Matrix c, const Matrix& a, const Matrix b,
                                      bool accumulate, Prefetcher prefetcher = {},
                                      Place place = {}) {
  place.index = 0;
  int64_t row = 0;
  // Two tiles of four rows keep the arithmetic busy, where one of two would not.
  for (; row + kTileRows <= c.rows && c.rows - row != 8; row += kTileRows) {
    MultiplyTile<T, kTileRows, kVectors>(c, a, b, row, place, accumulate, prefetcher);
  }
  for (; row + 4 <= c.rows; row += 4) {
    MultiplyTile<T, 4, kVectors>(c, a, b, row, place, accumulate, prefetcher);
  }
  if (row + 2 <= c.rows) {
    MultiplyTile<T, 2, kVectors>(c, a, b, row, place, accumulate, prefetcher);
    row += 2;
  }
  if (row < c.rows) MultiplyTile<T, 1, kVectors>(c, a, b, row, place, accumulate, prefetcher);
  return prefetcher;
}

// c += (columns of a) (rows of b), for the kCount indices first, first + gap, ...
template <typename B, int kCount, typename T = Wide<B>>
HWY_INLINE void AddRows(const Matrix& c, const Matrix& a, const Matrix& b, int64_t first,
                        int64_t gap) {
  const Tag<T> d;
  for (int64_t row = 0; row < c.rows; ++row) {
    Vec<T> factors[kCount];
    const B* lines[kCount];
    KEYRAIL_UNROLL
    for (int i = 0; i < kCount; ++i) {
      factors[i] = hn::Set(d, a.At<T>(row)[first + i * gap]);
      lines[i] = b.At<B>(first + i * gap);
    }
    T* out = c.At<T>(row);
    ForEachVector<T>(c.cols, [&](auto place) KEYRAIL_INLINE_LAMBDA {
      Vec<T> sum = hn::Mul(factors[0], LoadWide(place, lines[0]));
      KEYRAIL_UNROLL
      for (int i = 1; i < kCount; ++i) sum = hn::MulAdd(factors[i], LoadWide(place, lines[i]), sum);
      place.Store(hn::Add(sum, place.Load(d, out)), d, out);
    });
  }
}

template <typename B, typename T = Wide<B>>
void StreamRows(const Matrix& c, const Matrix& a, const Matrix& b, bool accumulate) {
  for (int64_t row = 0; row < c.rows && !accumulate; ++row) std::fill_n(c.At<T>(row), c.cols, T{0});
  const int64_t band = b.rows / kStreams;
  for (int64_t k = 0; k < band; ++k) AddRows<B, kStreams>(c, a, b, k, band);
  for (int64_t k = band * kStreams; k < b.rows; ++k) AddRows<B, 1>(c, a, b, k, 0);
}

// The kCount columns first, first + gap, ... of c.
template <typename B, int kCount, typename T = Wide<B>>
HWY_INLINE void DotColumns(const Matrix& c, const Matrix& a, const Matrix& b, int64_t first,
                           int64_t gap, bool accumulate) {
  const Tag<T> d;
  for (int64_t row = 0; row < c.rows; ++row) {
    Vec<T> sums[kCount];
    const B* lines[kCount];
    KEYRAIL_UNROLL
    for (int i = 0; i < kCount; ++i) {
      sums[i] = hn::Zero(d);
      lines[i] = b.At<B>(0, first + i * gap);
    }
    ForEachVector<T>(a.cols, [&](auto place) KEYRAIL_INLINE_LAMBDA {
      const Vec<T> x = place.Load(d, a.At<T>(row));
      KEYRAIL_UNROLL
      for (int i = 0; i < kCount; ++i) sums[i] = hn::MulAdd(x, LoadWide(place, lines[i]), sums[i]);
    });
    KEYRAIL_UNROLL
    for (int i = 0; i < kCount; ++i) {
      T& out = *c.At<T>(row, first + i * gap);
      out = hn::ReduceSum(d, sums[i]) + (accumulate ? out : 0);
    }
  }
}

template <typename B>
void StreamBands(const Matrix& c, const Matrix& a, const Matrix& b, bool accumulate, int64_t begin,
                 int64_t end) {
  const int64_t band = b.cols / kStreams;
  for (int64_t j = begin; j < std::min(end, band); ++j) {
    DotColumns<B, kStreams>(c, a, b, j, band, accumulate);
  }
  for (int64_t j = band * kStreams; j < b.cols && end > band; ++j) {
    DotColumns<B, 1>(c, a, b, j, 0, accumulate);
  }
}

template <typename B>
void StreamColumns(const Matrix& c, const Matrix& a, const Matrix& b, bool accumulate) {
  StreamBands<B>(c, a, b, accumulate, 0, PlacesInBands(b));
}

// For a c that is narrower than a vector.
template <typename T>
HWY_NOINLINE void MultiplyEdge(const Matrix& c, const Matrix& a, const Matrix& b, bool accumulate) {
  constexpr int64_t kDepth = 2 * kChain;
  alignas(64) T buffer[kDepth * kLanes<T>];
  // With most lanes empty, it is quicker to lay the vectors along the sums.
  const bool by_dots = 2 * c.cols <= kLanes<T> && b.rows >= kChain;
  const int64_t depth = by_dots ? 2 * kDepth : kDepth;
  for (int64_t k = 0; k < b.rows; k += depth, accumulate = true) {
    const Matrix part = b.Rows(k, depth);
    if (by_dots) {
      const Matrix columns = Matrix::Dense(buffer, b.dtype, part.cols, part.rows);
      for (int64_t j = 0; j < part.cols; ++j) {
        for (int64_t i = 0; i < part.rows; ++i) columns.At<T>(j)[i] = part.At<T>(i)[j];
      }
      StreamColumns<T>(c.Transposed(), columns, a.Cols(k, depth).Transposed(), accumulate);
      continue;
    }
    for (int64_t i = 0; i < part.rows; ++i) {
      hn::Store(hn::LoadN(Tag<T>(), part.At<T>(i), c.cols), Tag<T>(), buffer + i * kLanes<T>);
    }
    MultiplyStrip<T, 1>(c, a.Cols(k, depth), Matrix::Dense(buffer, b.dtype, part.rows, kLanes<T>),
                        accumulate, {}, Part{0, c.cols});
  }
}

template <typename T>
void MultiplyPanel(const Matrix& c, const Matrix& a, const Matrix& b, bool accumulate,
                   const Matrix& upcoming) {
  constexpr int64_t kWidth = kTileVectors * kLanes<T>;
  int64_t col = 0;
  const auto rest = [&](const Matrix& m) { return m.Cols(col, c.cols); };
  const int64_t vectors_left = c.cols % kWidth / kLanes<T>;
  const int64_t strips = c.cols / kWidth + (vectors_left > 1 ? 1 : 0);
  if (strips > 0) {
    const int64_t tiles = (c.rows + kTileRows - 1) / kTileRows * strips;
    Prefetcher prefetcher(upcoming, tiles * b.rows / kTermsPerStep);
    const auto strip = [&]<int kVectors>() KEYRAIL_INLINE_LAMBDA {
      prefetcher = MultiplyStrip<T, kVectors>(rest(c), a, rest(b), accumulate, prefetcher);
      col += kVectors * kLanes<T>;
    };
    while (col + kWidth <= c.cols) strip.template operator()<kTileVectors>();
    if constexpr (kTileVectors > 3) {
      if (vectors_left == 3) strip.template operator()<3>();
      if (vectors_left == 2) strip.template operator()<2>();
    }
  }
  if (col + kLanes<T> <= c.cols) {
    MultiplyStrip<T, 1>(rest(c), a, rest(b), accumulate);
    col += kLanes<T>;
  }
  if (col < c.cols) MultiplyEdge<T>(rest(c), a, rest(b), accumulate);
}

template <typename B>
void AddLoopsOf(Loops& loops) {
  ProductLoops& own = loops.product[kDTypeOf<B>];
  own.stream_rows = StreamRows<B>;
  own.stream_columns = StreamColumns<B>;
  own.stream_bands = StreamBands<B>;
  if constexpr (std::is_same_v<B, Wide<B>>) {
    own.panel = MultiplyPanel<B>;
    own.panel_cols = kTileVectors * kLanes<B>;
  }
}

void AddLoops(Loops& loops) {
  AddLoopsOf<Float16>(loops);
  AddLoopsOf<BFloat16>(loops);
  AddLoopsOf<float>(loops);
  AddLoopsOf<double>(loops);
}

}  // namespace
}  // namespace keyrail::loops::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
KEYRAIL_EXPORT_LOOPS(AddProductLoops)
#endif
