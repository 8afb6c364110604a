// Loops that take one element at a time, for the cases that are too rare to earn vector code.
#include <array>

#include "libs/loops/per_target.h"
#include "libs/loops/scalar_map.h"
#include "libs/scalar/arithmetic.h"

namespace keyrail::loops {
namespace {

template <typename To, typename From>
void Convert(void* to, const void* from, int64_t count) {
  for (int64_t i = 0; i < count; ++i) {
    static_cast<Stored<To>*>(to)[i] =
        ConvertStored<To, From>(static_cast<const Stored<From>*>(from)[i]);
  }
}

// Looking up each of so few numbers is quicker than working it out.
template <typename Narrow>
void WidenFloat8(void* to, const void* from, int64_t count) {
  static const std::array<float, 256> numbers = [] {
    std::array<float, 256> all;
    for (size_t bits = 0; bits < all.size(); ++bits) {
      all[bits] = static_cast<float>(std::bit_cast<Narrow>(static_cast<uint8_t>(bits)));
    }
    return all;
  }();
#pragma GCC unroll 8
  for (int64_t i = 0; i < count; ++i) {
    static_cast<float*>(to)[i] = numbers[static_cast<const uint8_t*>(from)[i]];
  }
}

template <typename C>
C SumPairwise(const Matrix& in, int64_t row, int64_t begin, int64_t end) {
  if (end - begin > 16) {
    const int64_t middle = begin + (end - begin) / 2;
    return SumPairwise<C>(in, row, begin, middle) + SumPairwise<C>(in, row, middle, end);
  }
  C total = 0;
  for (int64_t col = begin; col < end; ++col) total += *in.At<C>(row, col);
  return total;
}

template <typename C>
void SumRows(const Matrix& in, int64_t /*first*/, Partials out) {
  for (int64_t row = 0; row < in.rows; ++row) {
    static_cast<C*>(out.values)[row] = SumPairwise<C>(in, row, 0, in.cols);
  }
}

template <typename C>
void AddLoopsOfComplex(Loops& loops) {
  loops.map("where", kDTypeOf<C>) =
      kScalarMap<[](uint8_t truth, C a, C b) { return truth != 0 ? a : b; }>;
  loops.fold(Fold::kSum, kDTypeOf<C>) = {SumRows<C>,
                                         [](const Matrix& in, int64_t first, Partials out) {
                                           SumRows<C>(in.Transposed(), first, out);
                                         },
                                         [](Partials earlier, Partials later, int64_t count) {
                                           for (int64_t i = 0; i < count; ++i) {
                                             static_cast<C*>(earlier.values)[i] +=
                                                 static_cast<const C*>(later.values)[i];
                                           }
                                         }};
}

template <uint16_t kInfinity>
uint16_t NextHalf(uint16_t from, uint16_t to) {
  return scalar::NextAfter(from, to, kInfinity);
}

void MultiplyIntegers(const Matrix& c, const Matrix& a, const Matrix& b, bool accumulate) {
  const int64_t cols = c.cols;
  for (int64_t row = 0; row < c.rows; ++row) {
    auto* out = c.At<uint64_t>(row);
    if (!accumulate) std::fill_n(out, cols, 0);
    for (int64_t k = 0; k < b.rows; ++k) {
      const uint64_t factor = a.At<uint64_t>(row)[k];
      const uint64_t* line = b.At<uint64_t>(k);
      for (int64_t col = 0; col < cols; ++col) out[col] += factor * line[col];
    }
  }
}

}  // namespace

void AddScalarLoops(Loops& loops) {
  for (KrDType to = 1; to < kNumDTypes; ++to) {
    for (KrDType from = 1; from < kNumDTypes; ++from) {
      loops.convert[to][from] = VisitStoredDType(to, [&]<typename To>() {
        return VisitStoredDType(from,
                                []<typename From>() -> ConvertLoop { return Convert<To, From>; });
      });
    }
  }
  loops.convert[KR_DTYPE_FLOAT32][KR_DTYPE_FLOAT8_E4M3FN] = WidenFloat8<Float8E4M3FN>;
  loops.convert[KR_DTYPE_FLOAT32][KR_DTYPE_FLOAT8_E5M2] = WidenFloat8<Float8E5M2>;
  AddLoopsOfComplex<std::complex<float>>(loops);
  AddLoopsOfComplex<std::complex<double>>(loops);
  loops.map("nextafter", KR_DTYPE_FLOAT16) = kScalarMap<NextHalf<0x7C00>>;
  loops.map("nextafter", KR_DTYPE_BFLOAT16) = kScalarMap<NextHalf<0x7F80>>;
  loops.product[KR_DTYPE_INT64].general = MultiplyIntegers;
  loops.product[KR_DTYPE_UINT64].general = MultiplyIntegers;
}

}  // namespace keyrail::loops
