#include "plugins/cpu/index/order.h"

#include <algorithm>
#include <bit>
#include <numeric>
#include <span>
#include <vector>

#include "hwy/contrib/sort/vqsort.h"
#include "hwy/highway.h"
#include "plugins/cpu/common/libraries.h"

namespace keyrail::cpu {
namespace {

constexpr int64_t kKeysPerThread = 16 * 1024;
constexpr int64_t kFewKeys = 8;

// For keys whose equals cannot be told apart, so that neither stability nor the number of threads
// can show. It halves the run about its median until each thread has a part.
template <typename Key, typename Direction>
void SortKeys(Key* keys, int64_t count, Direction direction) {
  const int64_t most = count / kKeysPerThread;
  if (most < 2) return hwy::VQSort(keys, count, direction);
  const int64_t parts = std::bit_floor<uint64_t>(std::min<int64_t>(most, NumThreads()));
  for (int64_t pieces = 1; pieces <= parts; pieces *= 2) {
    const auto start = [&](int64_t half) { return count * half / (2 * pieces); };
    ParallelFor(pieces, count, [&](int64_t begin, int64_t end) {
      for (int64_t i = 2 * begin; i < 2 * end; i += 2) {
        const int64_t size = start(i + 2) - start(i);
        if (pieces == parts) {
          hwy::VQSort(keys + start(i), size, direction);
        } else {
          hwy::VQSelect(keys + start(i), size, start(i + 1) - start(i), direction);
        }
      }
    });
  }
}

template <typename Key>
void SortKeysEitherWay(Key* keys, int64_t count, bool descending) {
  if (descending) return SortKeys(keys, count, hwy::SortDescending());
  SortKeys(keys, count, hwy::SortAscending());
}

template <typename T>
void SortBytes(T* out, const void* in, int64_t count, bool descending) {
  if (count < 64) {
    for (int64_t i = 0; i < count; ++i) out[i] = ElementAt<T>(in, i);
    std::sort(out, out + count);
  } else {
    constexpr int kLowest = std::numeric_limits<T>::min();
    int64_t tally[256] = {};
    for (int64_t i = 0; i < count; ++i) ++tally[ElementAt<T>(in, i) - kLowest];
    T* next = out;
    for (int i = 0; i < 256; ++i) next = std::fill_n(next, tally[i], static_cast<T>(i + kLowest));
  }
  if (descending) std::reverse(out, out + count);
}

// Neither a zero nor a NaN.
template <typename T>
bool IsOrdinary(T x) {
  return std::abs(x) > 0;
}

// Copies, and says whether every element is ordinary. The baseline instruction set is enough.
template <typename T>
HWY_ATTR bool CopyAndCheck(T* out, const T* in, int64_t count) {
  namespace hn = hwy::HWY_NAMESPACE;
  const hn::ScalableTag<T> d;
  const auto lanes = static_cast<int64_t>(hn::Lanes(d));
  auto ordinary = hn::FirstN(d, lanes);
  int64_t i = 0;
  for (; i + lanes <= count; i += lanes) {
    const auto x = hn::LoadU(d, in + i);
    hn::StoreU(x, d, out + i);
    ordinary = hn::And(ordinary, hn::Gt(hn::Abs(x), hn::Zero(d)));
  }
  std::copy(in + i, in + count, out + i);
  return hn::AllTrue(d, ordinary) && std::all_of(in + i, in + count, IsOrdinary<T>);
}

// Zeros of both signs are equal but not alike, and so are NaNs. They are kept from the unstable
// sort.
template <typename T>
void SortFloats(T* out, const T* in, int64_t count, bool descending) {
  if (CopyAndCheck(out, in, count)) return SortKeysEitherWay(out, count, descending);

  T* rest = out + count;
  T* next = out;
  for (const T x : std::span(in, count)) *(IsOrdinary(x) ? next++ : --rest) = x;
  SortKeysEitherWay(out, rest - out, descending);
  std::reverse(rest, out + count);
  T* nans = std::stable_partition(rest, out + count, [](T x) { return x == 0; });
  std::rotate(std::partition_point(out, rest, [&](T x) { return (x > 0) == descending; }), rest,
              nans);
}

// An unsigned number that ascends as `x` comes later in the order.
template <typename T>
uint64_t KeyOf(T x, bool descending) {
  if constexpr (std::is_floating_point_v<T>) {
    using Bits = std::conditional_t<sizeof(T) == 4, int32_t, int64_t>;
    const auto magnitude = std::bit_cast<Bits>(std::abs(x));
    const Bits key = (x < 0) != descending ? -magnitude : magnitude;
    return KeyOf(std::isnan(x) ? std::numeric_limits<Bits>::max() : key, false);
  } else {
    const auto key = static_cast<uint64_t>(+x) ^ (std::is_signed_v<decltype(+x)> ? 1ULL << 63 : 0);
    return descending ? ~key : key;
  }
}

// Sorts ascending indices by their keys, with no other memory. Each index gets as many of its key's
// leading bits as fit above it, and those that then tie are sorted again by the bits that did not.
template <typename KeyAt>
void SortIndices(uint64_t* slots, int64_t count, int index_bits, const KeyAt& key_at) {
  if (count <= kFewKeys) {
    for (int64_t i = 1; i < count; ++i) {
      for (int64_t j = i; j > 0 && key_at(slots[j]) < key_at(slots[j - 1]); --j) {
        std::swap(slots[j], slots[j - 1]);
      }
    }
    return;
  }
  uint64_t lowest = UINT64_MAX;
  uint64_t highest = 0;
  for (int64_t i = 0; i < count; ++i) {
    const uint64_t key = key_at(slots[i]);
    lowest = std::min(lowest, key);
    highest = std::max(highest, key);
  }
  if (lowest == highest) return;
  const int dropped = std::max<int>(0, std::bit_width(highest - lowest) + index_bits - 64);
  for (int64_t i = 0; i < count; ++i) {
    slots[i] |= (key_at(slots[i]) - lowest) >> dropped << index_bits;
  }
  SortKeys(slots, count, hwy::SortAscending());
  const uint64_t mask = (uint64_t{1} << index_bits) - 1;
  for (int64_t begin = 0, end = 0; begin < count; begin = end) {
    const uint64_t last_tie = dropped == 0 ? UINT64_MAX : slots[begin] | mask;
    for (; end < count && slots[end] <= last_tie; ++end) slots[end] &= mask;
    if (dropped > 0 && end - begin > 1) SortIndices(slots + begin, end - begin, index_bits, key_at);
  }
}

}  // namespace

void SortRun(KrDType dtype, void* out, const void* in, int64_t count, bool descending) {
  VisitDType(dtype, [&]<typename T>() {
    T* to = static_cast<T*>(out);
    const T* from = static_cast<const T*>(in);
    if constexpr (sizeof(T) == 1) {
      SortBytes(to, in, count, descending);
    } else if constexpr (std::is_integral_v<T>) {
      std::copy_n(from, count, to);
      SortKeysEitherWay(to, count, descending);
    } else if constexpr (std::is_floating_point_v<T>) {
      SortFloats(to, from, count, descending);
    } else {
      std::vector<int64_t> order(count);
      ArgSortRun(dtype, order.data(), in, count, descending);
      for (int64_t i = 0; i < count; ++i) to[i] = from[order[i]];
    }
  });
}

void ArgSortRun(KrDType dtype, int64_t* out, const void* in, int64_t count, bool descending) {
  std::iota(out, out + count, int64_t{0});
  VisitDType(dtype, [&]<typename T>() {
    if constexpr (kIsComplex<T>) {
      std::stable_sort(out, out + count, [&](int64_t a, int64_t b) {
        return Before(ElementAt<T>(in, a), ElementAt<T>(in, b));
      });
    } else {
      SortIndices(reinterpret_cast<uint64_t*>(out), count, std::bit_width<uint64_t>(count),
                  [=](uint64_t index) { return KeyOf(ElementAt<T>(in, index), descending); });
    }
  });
}

}  // namespace keyrail::cpu
