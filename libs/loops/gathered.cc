#include "libs/loops/gathered.h"

#define HWY_TARGET_INCLUDE "libs/loops/gathered.cc"
#include "hwy/foreach_target.h"
// Headers that are compiled for each target have to follow that one.
#include "libs/loops/vector-inl.h"

HWY_BEFORE_NAMESPACE();
namespace keyrail::loops::HWY_NAMESPACE {
namespace {

constexpr int kMostVectors = HWY_ARCH_X86 && HWY_TARGET > HWY_AVX3 ? 2 : 4;
// So many rows of b stay in the first-level cache. Sums start afresh after them, which also keeps
// rounding errors from growing with the number of terms.
constexpr int64_t kMostTerms = 128;

// kVectors of up to kRows rows of c, from `first` on. Missing rows repeat the last, unstored.
template <typename T, int kRows, int kVectors>
HWY_INLINE void MultiplyRows(const GatheredProduct& p, int64_t first, bool accumulate) {
  const Tag<T> d;
  const Places* rows = p.rows.data() + first;
  const int64_t last = std::ssize(p.rows) - 1 - first;
  const std::byte* a_rows[kRows];
  Vec<T> sums[kRows][kVectors];
  KEYRAIL_UNROLL
  for (int i = 0; i < kRows; ++i) {
    a_rows[i] = p.a + rows[std::min<int64_t>(i, last)].in_a;
    KEYRAIL_UNROLL
    for (int j = 0; j < kVectors; ++j) sums[i][j] = hn::Zero(d);
  }
  const std::byte* b = p.b;
  for (const Places term : p.terms) {
    Vec<T> b_row[kVectors];
    KEYRAIL_UNROLL
    for (int j = 0; j < kVectors; ++j) {
      b_row[j] = hn::LoadU(d, reinterpret_cast<const T*>(b + term.in_other) + j * kLanes<T>);
    }
    KEYRAIL_UNROLL
    for (int i = 0; i < kRows; ++i) {
      const Vec<T> factor = hn::Set(d, *reinterpret_cast<const T*>(a_rows[i] + term.in_a));
      KEYRAIL_UNROLL
      for (int j = 0; j < kVectors; ++j) sums[i][j] = hn::MulAdd(factor, b_row[j], sums[i][j]);
    }
  }
  std::byte* c = p.c;
  KEYRAIL_UNROLL
  for (int i = 0; i < kRows; ++i) {
    if (i > last) break;
    T* out = reinterpret_cast<T*>(c + rows[i].in_other);
    KEYRAIL_UNROLL
    for (int j = 0; j < kVectors; ++j) {
      if (accumulate) sums[i][j] = hn::Add(sums[i][j], hn::LoadU(d, out + j * kLanes<T>));
      hn::StoreU(sums[i][j], d, out + j * kLanes<T>);
    }
  }
}

template <typename T, int kVectors>
HWY_NOINLINE void MultiplyStrip(const GatheredProduct& p, bool accumulate) {
  constexpr int kRows = kVectors == kMostVectors ? 6 : 8;
  const int64_t count = std::ssize(p.rows);
  int64_t row = 0;
  // Tiles of four rows waste less at the end.
  for (; count - row > 4 && (kRows == 8 || count - row > 8 || count - row < 7); row += kRows) {
    MultiplyRows<T, kRows, kVectors>(p, row, accumulate);
  }
  for (; row < count; row += 4) MultiplyRows<T, 4, kVectors>(p, row, accumulate);
}

template <typename T>
void MultiplyAs(const GatheredProduct& whole, bool accumulate) {
  const int64_t depth = std::ssize(whole.terms);
  const int64_t parts = std::max<int64_t>(1, (depth + kMostTerms - 1) / kMostTerms);
  for (int64_t i = 0; i < parts; ++i, accumulate = true) {
    GatheredProduct p = whole;
    p.terms = whole.terms.first(depth * (i + 1) / parts).subspan(depth * i / parts);
    for (int64_t left = (p.cols + kLanes<T> - 1) / kLanes<T>; left > 0;) {
      // A strip of one vector is slow, so five are three and two.
      const int64_t vectors = std::min<int64_t>(left == 5 ? 3 : left, kMostVectors);
      if (vectors == 1) MultiplyStrip<T, 1>(p, accumulate);
      if (vectors == 2) MultiplyStrip<T, 2>(p, accumulate);
      if constexpr (kMostVectors == 4) {
        if (vectors == 3) MultiplyStrip<T, 3>(p, accumulate);
        if (vectors == 4) MultiplyStrip<T, 4>(p, accumulate);
      }
      left -= vectors;
      p.b += vectors * sizeof(Vec<T>);
      p.c += vectors * sizeof(Vec<T>);
    }
  }
}

// Up to a square of kLanes. A round of perfect shuffles turns each element's index by one bit.
template <typename T, bool kWholeFrom, bool kWholeTo>
HWY_INLINE void TransposeSquare(std::byte* to, int64_t to_stride, const std::byte* from,
                                int64_t from_stride, int64_t rows, int64_t cols) {
  const Tag<T> d;
  constexpr int kSide = kLanes<T>;
  Vec<T> v[kSide];
  KEYRAIL_UNROLL
  for (int i = 0; i < kSide; ++i, from += from_stride) {
    const auto* row = reinterpret_cast<const T*>(from);
    if (!kWholeTo && i >= rows) {
      v[i] = hn::Zero(d);
    } else {
      v[i] = kWholeFrom ? hn::LoadU(d, row) : LoadFirst(d, row, cols);
    }
  }
  KEYRAIL_UNROLL
  for (int round = 1; round < kSide; round *= 2) {
    Vec<T> shuffled[kSide];
    KEYRAIL_UNROLL
    for (int i = 0; i < kSide / 2; ++i) {
      shuffled[2 * i] = hn::InterleaveWholeLower(d, v[i], v[i + kSide / 2]);
      shuffled[2 * i + 1] = hn::InterleaveWholeUpper(d, v[i], v[i + kSide / 2]);
    }
    KEYRAIL_UNROLL
    for (int i = 0; i < kSide; ++i) v[i] = shuffled[i];
  }
  KEYRAIL_UNROLL
  for (int i = 0; i < kSide; ++i, to += to_stride) {
    if (!kWholeFrom && i >= cols) break;
    if constexpr (kWholeTo) {
      hn::StoreU(v[i], d, reinterpret_cast<T*>(to));
    } else {
      StoreFirst(v[i], d, reinterpret_cast<T*>(to), rows);
    }
  }
}

template <typename T>
void TransposeAs(const Matrix to, const Matrix from) {
  constexpr int64_t kSide = kLanes<T>;
  // A last square overlaps the one before it, if there is one, so as to be whole.
  const auto all = [&]<bool kWholeFrom, bool kWholeTo>() KEYRAIL_INLINE_LAMBDA {
    for (int64_t j = 0; j < from.cols; j += kSide) {
      const int64_t col = kWholeFrom ? std::min(j, from.cols - kSide) : 0;
      for (int64_t i = 0; i < from.rows; i += kSide) {
        const int64_t row = kWholeTo ? std::min(i, from.rows - kSide) : 0;
        TransposeSquare<T, kWholeFrom, kWholeTo>(
            to.data + col * to.row_stride + row * int64_t{sizeof(T)}, to.row_stride,
            from.data + row * from.row_stride + col * int64_t{sizeof(T)}, from.row_stride,
            from.rows, from.cols);
      }
    }
  };
  if (from.cols >= kSide) {
    from.rows >= kSide ? all.template operator()<true, true>()
                       : all.template operator()<true, false>();
  } else {
    from.rows >= kSide ? all.template operator()<false, true>()
                       : all.template operator()<false, false>();
  }
}

template <typename T>
bool IsWithinAs(const Matrix matrix, double limit) {
  const Tag<T> d;
  const hn::RebindToSigned<Tag<T>> bits;
  // As integers, sizes keep their order, and infinities and NaNs are the largest.
  const auto bound =
      hn::BitCast(bits, hn::Set(d, std::min<double>(limit, std::numeric_limits<T>::max())));
  auto margins = hn::Zero(bits);
  for (int64_t row = 0; row < matrix.rows; ++row) {
    ForEachVector<T>(matrix.cols, [&](auto place) KEYRAIL_INLINE_LAMBDA {
      const auto size = hn::BitCast(bits, hn::Abs(place.Load(d, matrix.At<T>(row))));
      margins = hn::Or(margins, hn::Sub(bound, size));
    });
  }
  return hn::AllFalse(bits, hn::Lt(margins, hn::Zero(bits)));
}

void GatheredLoop(const GatheredProduct& product, bool accumulate) {
  (product.dtype == KR_DTYPE_FLOAT32 ? MultiplyAs<float> : MultiplyAs<double>)(product, accumulate);
}

void TransposeLoop(const Matrix& to, const Matrix& from) {
  (to.dtype == KR_DTYPE_FLOAT32 ? TransposeAs<float> : TransposeAs<double>)(to, from);
}

bool WithinLoop(const Matrix& matrix, double limit) {
  return (matrix.dtype == KR_DTYPE_FLOAT32 ? IsWithinAs<float> : IsWithinAs<double>)(matrix, limit);
}

}  // namespace
}  // namespace keyrail::loops::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace keyrail::loops {

HWY_EXPORT(GatheredLoop);
HWY_EXPORT(TransposeLoop);
HWY_EXPORT(WithinLoop);

void MultiplyGathered(const GatheredProduct& product, bool accumulate) {
  HWY_DYNAMIC_DISPATCH(GatheredLoop)(product, accumulate);
}

void MultiplyGathered(const Matrix& c, const Matrix& a, const Matrix& b, bool accumulate) {
  constexpr int64_t kRows = 120;
  constexpr int64_t kTerms = 128;
  Places rows[kRows];
  Places terms[kTerms];
  for (int64_t i = 0; i < std::min(kRows, c.rows); ++i) {
    rows[i] = {i * a.row_stride, i * c.row_stride};
  }
  for (int64_t k = 0; k < std::min(kTerms, a.cols); ++k) {
    terms[k] = {k * a.col_stride, k * b.row_stride};
  }
  for (int64_t k = 0; k == 0 || k < a.cols; k += kTerms, accumulate = true) {
    for (int64_t i = 0; i < c.rows; i += kRows) {
      MultiplyGathered(
          {c.dtype, c.At(i), a.At(i, k), b.At(k), std::span(rows, std::min(kRows, c.rows - i)),
           std::span(terms, std::min(kTerms, a.cols - k)), c.cols},
          accumulate);
    }
  }
}

void Transpose(const Matrix& to, const Matrix& from) {
  HWY_DYNAMIC_DISPATCH(TransposeLoop)(to, from);
}

bool IsWithin(const Matrix& matrix, double limit) {
  return HWY_DYNAMIC_DISPATCH(WithinLoop)(matrix, limit);
}

}  // namespace keyrail::loops
#endif
