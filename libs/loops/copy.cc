// Loops that move elements: strided copies, and the common conversions.
#define HWY_TARGET_INCLUDE "libs/loops/copy.cc"
#include "hwy/foreach_target.h"
// Headers that are compiled for each target have to follow that one.
#include "libs/loops/vector-inl.h"

HWY_BEFORE_NAMESPACE();
namespace keyrail::loops::HWY_NAMESPACE {
namespace {

struct SixteenBytes {
  uint64_t halves[2];
};

// Elements go through memcpy, since T stands for every type of its size.
template <typename T>
HWY_NOINLINE void CopyOneByOne(Matrix to, Matrix from) {
  if (to.cols < 8 && to.rows > to.cols) {
    to = to.Transposed();
    from = from.Transposed();
  }
  for (int64_t row = 0; row < to.rows; ++row) {
#pragma GCC unroll 4
    for (int64_t col = 0; col < to.cols; ++col) {
      std::memcpy(to.At(row, col), from.At(row, col), sizeof(T));
    }
  }
}

// `to` has dense rows, and those of `from` take every kStep-th element, or run backwards.
template <typename T, int kStep>
HWY_NOINLINE void CopyStepped(const Matrix to, const Matrix from) {
  const Tag<T> d;
  // A vector also reads the gap after its last element, which the last of a row does not have.
  const int64_t last = to.cols - 1 - kLanes<T>;
  if (last < 0) return CopyOneByOne<T>(to, from);
  for (int64_t row = 0; row < to.rows; ++row) {
    std::memcpy(to.At(row, to.cols - 1), from.At(row, to.cols - 1), sizeof(T));
    for (int64_t next = 0; next < to.cols - 1; next += kLanes<T>) {
      const int64_t col = std::min(next, last);
      const T* source = from.At<T>(row) + col * kStep;
      Vec<T> v[4];
      if constexpr (kStep == -1) v[0] = hn::Reverse(d, hn::LoadU(d, source - (kLanes<T> - 1)));
      if constexpr (kStep == 2) hn::LoadInterleaved2(d, source, v[0], v[1]);
      if constexpr (kStep == 3) hn::LoadInterleaved3(d, source, v[0], v[1], v[2]);
      if constexpr (kStep == 4) hn::LoadInterleaved4(d, source, v[0], v[1], v[2], v[3]);
      hn::StoreU(v[0], d, to.At<T>(row) + col);
    }
  }
}

// `to` has dense rows and `from` dense columns.
template <typename T>
void Transpose(const Matrix to, const Matrix from) {
  using D = hn::CappedTag<T, 16>;
  constexpr int kSide = hn::MaxLanes(D());
  constexpr int kRounds = std::countr_zero<unsigned>(kSide);
  const int64_t rows = to.rows / kSide * kSide;
  const int64_t cols = to.cols / kSide * kSide;
  for (int64_t col = 0; col < cols; col += kSide) {
    for (int64_t row = 0; row < rows; row += kSide) {
      hn::Vec<D> square[kSide];
      KEYRAIL_UNROLL
      for (int i = 0; i < kSide; ++i) square[i] = hn::LoadU(D(), from.At<T>(row, col + i));
      // Each perfect shuffle turns the bits of an element's index by one place.
      KEYRAIL_UNROLL
      for (int round = 0; round < kRounds; ++round) {
        hn::Vec<D> next[kSide];
        KEYRAIL_UNROLL
        for (int i = 0; i < kSide / 2; ++i) {
          next[2 * i] = hn::InterleaveWholeLower(D(), square[i], square[i + kSide / 2]);
          next[2 * i + 1] = hn::InterleaveWholeUpper(D(), square[i], square[i + kSide / 2]);
        }
        KEYRAIL_UNROLL
        for (int i = 0; i < kSide; ++i) square[i] = next[i];
      }
      KEYRAIL_UNROLL
      for (int i = 0; i < kSide; ++i) hn::StoreU(square[i], D(), to.At<T>(row + i, col));
    }
  }
  if (cols < to.cols) CopyOneByOne<T>(to.Cols(cols, to.cols), from.Cols(cols, to.cols));
  if (rows < to.rows) {
    CopyOneByOne<T>(to.Block(rows, 0, to.rows, cols), from.Block(rows, 0, to.rows, cols));
  }
}

HWY_NOINLINE void CopyRows(const Matrix to, const Matrix from, int64_t nbytes) {
  constexpr int64_t kWorthACall = 1024;
  for (int64_t row = 0; row < to.rows; ++row) {
    uint8_t* target = to.At<uint8_t>(row);
    const uint8_t* source = from.At<uint8_t>(row);
    if (nbytes >= kWorthACall || nbytes < kLanes<uint8_t>) {
      std::memcpy(target, source, nbytes);
      continue;
    }
    // The processor does not foresee short rows that lie far apart.
    const uint8_t* ahead = from.At<uint8_t>(std::min(row + 8, to.rows - 1));
    for (int64_t i = 0; i < nbytes; i += 64) __builtin_prefetch(ahead + i);
    const Tag<uint8_t> d;
    const int64_t last = nbytes - kLanes<uint8_t>;
    for (int64_t i = 0; i < last; i += kLanes<uint8_t>) {
      hn::StoreU(hn::LoadU(d, source + i), d, target + i);
    }
    hn::StoreU(hn::LoadU(d, source + last), d, target + last);
  }
}

template <typename T>
void FillRows(const Matrix to, const Matrix from) {
  for (int64_t row = 0; row < to.rows; ++row) {
    T element;
    std::memcpy(&element, from.At(row), sizeof(T));
    const Vec<T> copies = hn::Set(Tag<T>(), element);
    ForEachVector<T>(to.cols, [&](auto place) KEYRAIL_INLINE_LAMBDA {
      place.Store(copies, Tag<T>(), to.At<T>(row));
    });
  }
}

// The quickest way to make dense rows of those of `from`, which are not.
template <typename T>
auto GatherFor(const Matrix& from) -> void (*)(Matrix, Matrix) {
  const int64_t step = from.col_stride / int64_t{sizeof(T)};
  if (step == 0) return FillRows<T>;
  if constexpr (sizeof(T) >= 4) {
    if (step == -1) return CopyStepped<T, -1>;
    if (step == 2) return CopyStepped<T, 2>;
    if (step == 3) return CopyStepped<T, 3>;
    if (step == 4) return CopyStepped<T, 4>;
  }
  return from.row_stride == sizeof(T) ? Transpose<T> : CopyOneByOne<T>;
}

template <typename T>
void Copy(const Matrix& to, const Matrix& from) {
  constexpr int64_t kSize = sizeof(T);
  if (to.col_stride != kSize) {
    if (to.row_stride == kSize && to.rows > 1) return Copy<T>(to.Transposed(), from.Transposed());
  } else if (to.cols >= 8 || to.rows < 8) {
    if (from.col_stride == kSize) return CopyRows(to, from, to.cols * kSize);
    // Complex numbers are aligned only as their parts are, which vectors of T may not assume.
    if constexpr (std::is_integral_v<T>) {
      if (KindOf(to.dtype) != Kind::kComplex) return GatherFor<T>(from)(to, from);
    }
  }
  CopyOneByOne<T>(to, from);
}

// The compiler makes vector code of a loop of constant length.
constexpr int kRun = 64;

template <typename To, typename From>
HWY_INLINE void ConvertRun(Stored<To>* HWY_RESTRICT to, const Stored<From>* HWY_RESTRICT from) {
  if constexpr (std::is_floating_point_v<From> && std::is_integral_v<To> &&
                !std::is_same_v<To, bool>) {
    static_assert(std::is_same_v<To, uint8_t> || (std::is_signed_v<To> && sizeof(To) >= 4));
    int large = 0;
    for (int i = 0; i < kRun; ++i) large |= std::abs(from[i]) < From{0x1p31} ? 0 : 1;
    if (large == 0) {
      for (int i = 0; i < kRun; ++i) {
        int32_t whole = static_cast<int32_t>(from[i]);
        if constexpr (std::is_same_v<To, uint8_t>) whole = std::clamp(whole, 0, 255);
        to[i] = static_cast<To>(whole);
      }
      return;
    }
  }
  for (int i = 0; i < kRun; ++i) to[i] = ConvertStored<To, From>(from[i]);
}

template <typename To, typename From>
void Convert(void* target, const void* source, int64_t count) {
  auto* to = static_cast<Stored<To>*>(target);
  const auto* from = static_cast<const Stored<From>*>(source);
  int64_t i = 0;
  for (; i + kRun <= count; i += kRun) ConvertRun<To, From>(to + i, from + i);
  for (; i < count; ++i) to[i] = ConvertStored<To, From>(from[i]);
}

// Looks at the range of a whole piece, by the magnitudes' bits, while it converts.
void TruncateToInt32(void* target, const void* source, int64_t count) {
  constexpr int64_t kPiece = 1024;
  const Tag<int32_t> d;
  for (int64_t first = 0; first < count; first += kPiece) {
    int32_t* to = static_cast<int32_t*>(target) + first;
    const float* from = static_cast<const float*>(source) + first;
    const int64_t length = std::min(kPiece, count - first);
    Vec<int32_t> largest = hn::Zero(d);
    ForEachVector<float>(length, [&](auto place) KEYRAIL_INLINE_LAMBDA {
      const Vec<float> x = place.Load(Tag<float>(), from);
      largest = hn::Max(largest, hn::BitCast(d, hn::Abs(x)));
      place.Store(hn::ConvertInRangeTo(d, x), d, to);
    });
    if (hn::ReduceMax(d, largest) >= std::bit_cast<int32_t>(0x1p31F)) {
      Convert<int32_t, float>(to, from, length);
    }
  }
}

template <typename Half>
void Widen(void* to, const void* from, int64_t count) {
  ForEachVector<float>(count, [&](auto place) KEYRAIL_INLINE_LAMBDA {
    const auto bits =
        place.Load(hn::Rebind<uint16_t, Tag<float>>(), static_cast<const uint16_t*>(from));
    const auto halves = hn::BitCast(hn::Rebind<Half, Tag<float>>(), bits);
    place.Store(hn::PromoteTo(Tag<float>(), halves), Tag<float>(), static_cast<float*>(to));
  });
}

[[maybe_unused]] void NarrowToFloat16(void* to, const void* from, int64_t count) {
  ForEachVector<float>(count, [&](auto place) KEYRAIL_INLINE_LAMBDA {
    const hn::Rebind<uint16_t, Tag<float>> bits;
    const auto halves = hn::DemoteTo(hn::Rebind<hwy::float16_t, Tag<float>>(),
                                     place.Load(Tag<float>(), static_cast<const float*>(from)));
    place.Store(hn::BitCast(bits, halves), bits, static_cast<uint16_t*>(to));
  });
}

template <typename To, typename... From>
void AddConversionsTo(Loops& loops, Types<From...>) {
  ((loops.convert[kDTypeOf<To>][kDTypeOf<From>] = Convert<To, From>), ...);
}

void AddLoops(Loops& loops) {
  constexpr CopyLoop kBySize[] = {Copy<uint8_t>, Copy<uint16_t>, Copy<uint32_t>, Copy<uint64_t>,
                                  Copy<SixteenBytes>};
  for (KrDType dtype = 1; dtype < kNumDTypes; ++dtype) {
    loops.copy[dtype] = kBySize[std::countr_zero<unsigned>(ItemSize(dtype))];
  }
  AddConversionsTo<bool>(loops, Types<int32_t, int64_t, float, double>());
  AddConversionsTo<uint8_t>(loops, Types<bool, float>());
  AddConversionsTo<int32_t>(loops, Types<bool, int8_t, uint8_t, int16_t, int64_t, double>());
  loops.convert[KR_DTYPE_INT32][KR_DTYPE_FLOAT32] = TruncateToInt32;
  AddConversionsTo<int64_t>(loops, Types<bool, int8_t, uint8_t, int32_t, float, double>());
  AddConversionsTo<float>(loops, Types<bool, int8_t, uint8_t, int16_t, int32_t, int64_t, double>());
  AddConversionsTo<double>(loops, Types<bool, uint8_t, int32_t, int64_t, float>());
  AddConversionsTo<BFloat16>(loops, Types<float>());
  AddConversionsTo<Float8E4M3FN>(loops, Types<float>());
  AddConversionsTo<Float8E5M2>(loops, Types<float>());
  loops.convert[KR_DTYPE_FLOAT32][KR_DTYPE_BFLOAT16] = Widen<hwy::bfloat16_t>;
#if HWY_TARGET != HWY_SSE2  // Highway's emulation there has no infinities.
  loops.convert[KR_DTYPE_FLOAT32][KR_DTYPE_FLOAT16] = Widen<hwy::float16_t>;
  loops.convert[KR_DTYPE_FLOAT16][KR_DTYPE_FLOAT32] = NarrowToFloat16;
#endif
}

}  // namespace
}  // namespace keyrail::loops::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
KEYRAIL_EXPORT_LOOPS(AddCopyLoops)
#endif
