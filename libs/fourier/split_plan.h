#pragma once

#include "libs/fourier/passes.h"
#include "libs/fourier/transform.h"

namespace keyrail::fourier {

// The transform of one dense line whose length has small factors. The signal is seen as a matrix:
// its columns are transformed, its elements multiplied by roots of unity, and its rows transformed.
// Neighbouring columns or rows make a bundle and a task, which stays in the cache.
//
// Two real columns are transformed as one complex one, and then half of the rows are enough.
template <typename T>
class SplitPlan {
 public:
  SplitPlan(const BundleLoops<T>& loops, const Transform& transform);

  // In reals, and multiples of a bundle.
  int64_t between_size() const { return row_blocks_ * padded_cols_ * loops_.bundle(); }
  int64_t work_size() const { return 2 * room_; }
  int64_t table_bytes() const { return (fine_.size() + 2 * coarse_.size()) * sizeof(T); }

  // A complex number is two reals. `out` may be `in`.
  void Run(T* out, const T* in, T scale, T* between, const Share<T>& share) const;

 private:
  void MakeTwists();
  void Twist(T* points, int64_t col) const;
  T* Square(T* between, int64_t row, int64_t col) const;
  int64_t ColumnsPerTask() const { return transform_.real ? loops_.bundle() : loops_.lanes; }
  Strip ColumnsFrom(int64_t col) const;
  // The rows from `row` on, as a strip of the spectrum and a mirrored one for the terms that it
  // lacks.
  struct Terms;
  Terms TermsFrom(int64_t row) const;

  void ReadColumns(T* between, const T* in, int64_t col, T* work) const;
  void WriteRows(T* out, T* between, int64_t row, T scale, T* work) const;
  // A real inverse goes through the same steps backwards.
  void ReadRows(T* between, const T* in, int64_t row, T* work) const;
  void WriteColumns(T* out, T* between, int64_t col, T scale, T* work) const;

  const BundleLoops<T>& loops_;
  Transform transform_;
  Passes<T> down_;
  Passes<T> across_;
  int64_t rows_;  // Those that are transformed.
  int64_t row_blocks_;
  int64_t padded_cols_;
  int64_t room_;  // Of each of a task's two arrays.
  AlignedVector<T> fine_;
  std::vector<std::complex<T>> coarse_;
};

}  // namespace keyrail::fourier
