// What the kernels that take arrays of indices share.
#pragma once

#include <algorithm>

#include "keyrail/sdk/error.h"
#include "plugins/cpu/common/libraries.h"

namespace keyrail::cpu {

// The positions that indices pick along one axis.
struct Picks {
  const int64_t* indices;
  int64_t size;
  int64_t stride;

  int64_t Offset(int64_t i) const {
    int64_t index = indices[i];
    if (__builtin_expect_with_probability(index < 0, 1, 0.0)) index += size;
    return index * stride;
  }
};

// Unsigned indices that look negative as int64_t are huge.
inline void CheckIndices(const Picks& picks, int64_t count, bool is_signed, int axis) {
  const auto low = static_cast<uint64_t>(is_signed ? -picks.size : 0);
  const uint64_t width = picks.size - low;
  // The top bit says whether an index is outside. With no comparison in it, this vectorizes.
  const auto misfit = [=](uint64_t index) { return (index - low) | (width - 1 - (index - low)); };
  ParallelFor(count, 1, [&](int64_t begin, int64_t end) {
    uint64_t any = 0;
    for (int64_t i = begin; i < end; ++i) any |= misfit(picks.indices[i]);
    if (any >> 63 == 0) return;
    // Whichever thread gets here, the message names the first.
    const int64_t index = *std::find_if(picks.indices, picks.indices + end - 1,
                                        [&](int64_t each) { return misfit(each) >> 63 != 0; });
    Fail(KR_ERROR_INDEX, "index ", is_signed ? Concat(index) : Concat(static_cast<uint64_t>(index)),
         " is out of range for axis ", axis, " of size ", picks.size);
  });
}

// Calls `body.operator()<kSize>()` with an element's size in bytes.
template <typename Body>
void VisitItemSize(uint32_t itemsize, const Body& body) {
  // clang-format off
  switch (itemsize) {
    case 1: return body.template operator()<1>();
    case 2: return body.template operator()<2>();
    case 4: return body.template operator()<4>();
    case 8: return body.template operator()<8>();
    default: return body.template operator()<16>();
  }
  // clang-format on
}

}  // namespace keyrail::cpu
