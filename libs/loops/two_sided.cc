#include "libs/loops/two_sided.h"

#define HWY_TARGET_INCLUDE "libs/loops/two_sided.cc"
#include "hwy/foreach_target.h"
// Headers that are compiled for each target have to follow that one.
#include "hwy/highway.h"

#define KEYRAIL_UNROLL _Pragma("GCC unroll 8")

HWY_BEFORE_NAMESPACE();
namespace keyrail::loops::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;

constexpr int kGroup = 4;  // The columns that share the loads of the vectors.

template <int kCols, typename T>
HWY_INLINE void AddColumns(T* HWY_RESTRICT y, const T* a, int64_t leading, int64_t rows,
                           const T* x) {
  using V = hn::Vec<hn::ScalableTag<T>>;
  const hn::ScalableTag<T> d;
  constexpr int64_t kLanes = hn::MaxLanes(d);
  V factors[kCols];
  V dots[kCols];
  KEYRAIL_UNROLL
  for (int j = 0; j < kCols; ++j) {
    factors[j] = hn::Set(d, x[j]);
    dots[j] = hn::Zero(d);
  }
  const auto sums = [&](int64_t i, auto load) HWY_ATTR {
    const V along = load(x + i);
    V sum = hn::Zero(d);
    KEYRAIL_UNROLL
    for (int j = 0; j < kCols; ++j) {
      const V column = load(a + j * leading + i);
      dots[j] = hn::MulAdd(column, along, dots[j]);
      sum = hn::MulAdd(column, factors[j], sum);
    }
    return hn::Add(sum, load(y + i));
  };
  int64_t i = kCols;
  for (; i + kLanes <= rows; i += kLanes) {
    hn::StoreU(sums(i, [&](const T* from) HWY_ATTR { return hn::LoadU(d, from); }), d, y + i);
  }
  if (const int64_t rest = rows - i; rest > 0) {
    const V last = sums(i, [&](const T* from) HWY_ATTR { return hn::LoadN(d, from, rest); });
    hn::StoreN(last, d, y + i, rest);
  }
  KEYRAIL_UNROLL
  for (int j = 0; j < kCols; ++j) {
    T sum = hn::ReduceSum(d, dots[j]);
    KEYRAIL_UNROLL
    for (int k = 0; k < kCols; ++k) sum += a[k < j ? k * leading + j : j * leading + k] * x[k];
    y[j] += sum;
  }
}

template <typename T>
void AddProduct(T* y, const T* a, int64_t leading, int64_t rows, int64_t cols, const T* x) {
  int64_t j = 0;
  for (; j + kGroup <= cols; j += kGroup) {
    AddColumns<kGroup>(y + j, a + j * leading + j, leading, rows - j, x + j);
  }
  for (; j < cols; ++j) AddColumns<1>(y + j, a + j * leading + j, leading, rows - j, x + j);
}

// Finishes the elements of y and of the row for the kAhead columns from `col` on. Meanwhile it adds
// to z the kBehind columns before them, which are in the nearest cache.
template <int kAhead, int kBehind, typename T>
HWY_NOINLINE void StepChain(const ChainedProducts<T> chain, const T* a, int64_t leading,
                            int64_t rows, int64_t col) {
  using V = hn::Vec<hn::ScalableTag<T>>;
  const hn::ScalableTag<T> d;
  constexpr int64_t kLanes = hn::MaxLanes(d);
  a += (col - kBehind) * leading;
  V held[kBehind + kAhead];  // The factors of the columns behind, and the sums of those ahead.
  KEYRAIL_UNROLL
  for (int j = 0; j < kBehind + kAhead; ++j) {
    held[j] = hn::Set(d, j < kBehind ? chain.row[col - kBehind + j] : 0);
  }
  const auto sums = [&](int64_t i, auto load) HWY_ATTR {
    const V along = load(chain.u + i);
    V sum = hn::Zero(d);
    KEYRAIL_UNROLL
    for (int j = 0; j < kBehind + kAhead; ++j) {
      const V column = load(a + j * leading + i);
      if (j < kBehind) {
        sum = hn::MulAdd(column, held[j], sum);
      } else {
        held[j] = hn::MulAdd(column, along, held[j]);
      }
    }
    return hn::Add(sum, load(chain.z + i));
  };
  int64_t i = 0;
  for (; i + kLanes <= rows; i += kLanes) {
    hn::StoreU(sums(i, [&](const T* from) HWY_ATTR { return hn::LoadU(d, from); }), d, chain.z + i);
  }
  if (const int64_t rest = rows - i; rest > 0) {
    const V last = sums(i, [&](const T* from) HWY_ATTR { return hn::LoadN(d, from, rest); });
    hn::StoreN(last, d, chain.z + i, rest);
  }
  KEYRAIL_UNROLL
  for (int j = 0; j < kAhead; ++j) {
    chain.y[col + j] = chain.scale * (chain.y[col + j] + hn::ReduceSum(d, held[kBehind + j]));
    chain.row[col + j] -= chain.y[col + j];
  }
}

template <typename T>
void RunChain(const ChainedProducts<T>& chain, const T* a, int64_t leading, int64_t rows,
              int64_t cols) {
  int64_t j = 0;
  if (cols >= kGroup) {
    StepChain<kGroup, 0>(chain, a, leading, rows, 0);
    for (j = kGroup; j + kGroup <= cols; j += kGroup) {
      StepChain<kGroup, kGroup>(chain, a, leading, rows, j);
    }
    StepChain<0, kGroup>(chain, a, leading, rows, j);
  }
  for (; j < cols; ++j) {
    StepChain<1, 0>(chain, a, leading, rows, j);
    StepChain<0, 1>(chain, a, leading, rows, j + 1);
  }
}

}  // namespace
}  // namespace keyrail::loops::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace keyrail::loops {

template <typename T>
void AddSymmetricProduct(T* y, const T* a, int64_t leading, int64_t rows, int64_t cols,
                         const T* x) {
  HWY_EXPORT_AND_DYNAMIC_DISPATCH_T(AddProduct<T>)(y, a, leading, rows, cols, x);
}

template <typename T>
void RunChainedProducts(const ChainedProducts<T>& chain, const T* a, int64_t leading, int64_t rows,
                        int64_t cols) {
  HWY_EXPORT_AND_DYNAMIC_DISPATCH_T(RunChain<T>)(chain, a, leading, rows, cols);
}

#define KEYRAIL_INSTANTIATE(T)                                                          \
  template void AddSymmetricProduct(T*, const T*, int64_t, int64_t, int64_t, const T*); \
  template void RunChainedProducts(const ChainedProducts<T>&, const T*, int64_t, int64_t, int64_t);
KEYRAIL_INSTANTIATE(float)
KEYRAIL_INSTANTIATE(double)

}  // namespace keyrail::loops
#endif
