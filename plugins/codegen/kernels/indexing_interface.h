// What the host and the kernels that index, join and sort agree on. It is both C++ and the kernel
// language.
#pragma once

#include <cstdint>

namespace keyrail::codegen {

enum SortOrder : uint8_t {
  kAscendingOrder,
  kDescendingOrder,    // With NaNs last, as in ascending order.
  kLargestFirstOrder,  // With NaNs first.
};

// What a search in sorted elements gives.
enum SearchQuestion : uint8_t {
  kPlaceBeforeEquals,
  kPlaceAfterEquals,
  kWhetherFound,
  kWhetherMissing,
};

enum BagMode : uint8_t { kSumOfBag, kMeanOfBag, kMaxOfBag };

// A block of a long bag holds 2 ** kBagLevelBits rows, or as many blocks of the level below.
inline constexpr int kBagLevelBits = 6;
// How many columns of a bag one thread folds at a time, on a CPU and elsewhere.
inline constexpr int kSerialBagColumns = 256;
inline constexpr int kParallelBagColumns = 4;

// How many tensors one launch joins.
inline constexpr int kJoinedParts = 4;

}  // namespace keyrail::codegen
