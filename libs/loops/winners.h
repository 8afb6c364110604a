// Max pooling of a float32 image, for windows that are one or two columns apart.
#pragma once

#include <cstdint>
#include <span>

#include "libs/loops/matrix.h"

namespace keyrail::loops {

// So many elements past the end of the image may be read.
inline constexpr int64_t kWinnersSlack = 32;

// Where a window's tap lies from its first: in the padded image, and in the numbering of places.
struct PoolTap {
  int32_t offset;
  int32_t place;
};

struct PoolWindows {
  const float* image;  // Padded with -inf.
  int64_t stride;      // From one window to the next in a row.
  PoolTap row_step;    // From one row of windows to the next.
  int32_t first_place;
  std::span<const PoolTap> taps;
};

// `out` has dense rows. It gets the largest of each window if it is float32, and the place of the
// first largest if it is int64. False if it met a NaN, or a window of -inf: `out` is then garbage.
bool FindWinners(const Matrix& out, const PoolWindows& windows);

}  // namespace keyrail::loops
