// A reduction multiplies the same matrix by one vector after another, as fast as the caches deliver
// it. So its columns are cut into parts, which stay with their threads from one pass to the next.
#pragma once

#include <bit>

#include "plugins/cpu/linalg/sharing.h"

namespace keyrail::cpu {

// A power of two.
template <typename T>
int64_t PartsFor(int64_t elements) {
  constexpr int64_t kLeastBytes = 96 * 1024;
  constexpr int64_t kFew = 8;  // Beyond these, a part has to repay the adding of its sums better.
  const int64_t most = elements * sizeof(T) / kLeastBytes;
  return std::bit_floor<uint64_t>(
      std::clamp<int64_t>(std::max(most / 8, std::min(most, kFew)), 1, 64));
}

// Where a part starts among `count` rows or columns.
inline int64_t EvenCut(int64_t count, int64_t part, int64_t parts) {
  return part == parts ? count : count * part / parts / 4 * 4;
}

// Going `backwards` every other time, each thread starts with the part that it read last, which is
// still in its cache.
template <typename Task>
void ShareParts(int64_t parts, bool backwards, const Task& task) {
  const int64_t each = parts / std::bit_ceil<uint64_t>(NumThreads());
  ShareTasks(parts, [&](int64_t i) { task(backwards && each > 1 ? i ^ (each - 1) : i); });
}

// Adds the other columns to the first. Column i holds nothing before the row `start(i)`.
template <typename T, typename Start>
void AddUpParts(Submatrix<T> sums, const Start& start) {
  const T one = 1;
  for (int64_t i = 1; i < sums.cols; ++i) {
    const int64_t row = start(i);
    KEYRAIL_BLAS(axpy)(sums.rows - row, BlasFactor(one), sums.At(row, i), 1, sums.At(row), 1);
  }
}

// An uninitialised matrix, unless there is no memory.
template <typename T>
class SpareMatrix : public Submatrix<T> {
 public:
  SpareMatrix(int64_t rows, int64_t cols)
      : Submatrix<T>{nullptr, static_cast<lapack_int>(rows), static_cast<lapack_int>(cols),
                     static_cast<lapack_int>(OddLines(rows * sizeof(T)) / sizeof(T))},
        memory_(this->leading * cols) {
    if (memory_) this->data = memory_.get();
  }

  explicit operator bool() const { return this->data != nullptr; }

 private:
  Spare<T> memory_;
};

}  // namespace keyrail::cpu
