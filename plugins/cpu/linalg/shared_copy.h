#pragma once

#include "plugins/cpu/common/staging.h"

namespace keyrail::cpu {

// CopyMatrix on threads, in tiles that stay in the cache even if the copy transposes them.
inline void CopyOnThreads(const Matrix& to, const Matrix& from) {
  constexpr int64_t kArea = 16 * 1024;
  constexpr int64_t kSide = 128;
  if (to.rows * to.cols <= kArea) return CopyMatrix(to, from);
  const int64_t height = std::min(to.rows, std::max(kSide, kArea / to.cols));
  const int64_t width = kArea / height;
  const int64_t across = CeilDiv(to.cols, width);
  ParallelFor(CeilDiv(to.rows, height) * across, kArea, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      const int64_t row = i / across * height;
      const int64_t col = i % across * width;
      CopyMatrix(to.Block(row, col, height, width), from.Block(row, col, height, width));
    }
  });
}

}  // namespace keyrail::cpu
