// Keeps a dtype from the code that was written before it. Such code would index its tables of
// dtypes out of bounds.
#pragma once

#include <bit>
#include <span>

#include "keyrail/sdk/tensor.h"

namespace keyrail::core {

// The KR_DTYPE_BITs that came after the first release.
inline constexpr uint64_t kLaterDTypes = kFloat8DTypes;

constexpr uint64_t DTypesOfVersion(uint64_t abi_version) {
  return abi_version >= 3 ? kEveryDType : kEveryDType & ~kFloat8DTypes;
}

// Takes one dtype, or the bitwise or of several, and is then true if any of them is.
constexpr bool IsLater(KrDType dtypes) { return dtypes > KR_DTYPE_COMPLEX128; }
static_assert(std::has_single_bit(KR_DTYPE_COMPLEX128 + 1U));

// Those of the tensors and dtypes among the values, in lists too.
inline uint64_t LaterDTypesIn(std::span<const KrValue> values) {
  uint64_t found = 0;
  for (const KrValue& value : values) {
    if (value.tag == KR_TENSOR) {
      found |= KR_DTYPE_BIT(DTypeOf(value.as.tensor));
    } else if (value.tag == KR_DTYPE) {
      found |= KR_DTYPE_BIT(value.as.i);
    } else if (value.tag == KR_LIST) {
      found |= LaterDTypesIn(ItemsOf(value));
    }
  }
  return found & kLaterDTypes;
}

}  // namespace keyrail::core
