#include "libs/fourier/split_plan.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "libs/fourier/roots.h"

namespace keyrail::fourier {
namespace {

// Up to this length, every element's root of unity is in a table.
constexpr int64_t kLongestTable = 1 << 15;

// The number of rows that wastes the fewest lanes, and keeps both sides short.
int64_t BestHeight(const Transform& transform, int64_t lanes) {
  const auto blocks = [](int64_t count, int64_t size) { return RoundUp(count, size) / size; };
  const auto passes = [](double points) { return points * (std::log2(points) + 3 + points / 512); };
  int64_t best = 1;
  double least = std::numeric_limits<double>::infinity();
  for (int64_t divisor = 1; divisor * divisor <= transform.length; ++divisor) {
    if (transform.length % divisor != 0) continue;
    for (const int64_t height : {divisor, transform.length / divisor}) {
      const int64_t width = transform.length / height;
      const int64_t row_blocks = blocks(transform.real ? height / 2 + 1 : height, lanes);
      const double cost = blocks(width, transform.real ? 2 * lanes : lanes) * passes(height) +
                          row_blocks * (passes(width) + 3 * RoundUp(width, lanes));
      if (cost >= least) continue;
      least = cost;
      best = height;
    }
  }
  return best;
}

}  // namespace

template <typename T>
struct SplitPlan<T>::Terms {
  int64_t start;  // In reals.
  Strip strip;
  int64_t mirror_start;
  Strip mirror;
};

template <typename T>
SplitPlan<T>::SplitPlan(const BundleLoops<T>& loops, const Transform& transform)
    : loops_(loops),
      transform_(transform),
      down_(loops, BestHeight(transform, loops.lanes)),
      across_(loops, transform.length / down_.length()),
      rows_(transform.real ? down_.length() / 2 + 1 : down_.length()),
      row_blocks_(RoundUp(rows_, loops.lanes) / loops.lanes),
      padded_cols_(RoundUp(across_.length(), loops.lanes)),
      room_(std::max(row_blocks_ * ColumnsPerTask(), across_.length()) * loops.bundle()) {
  MakeTwists();
}

// A long line has fine factors only for its first columns. They are near 1, and are kept as their
// differences from it, so that their products with the coarse ones lose almost nothing.
template <typename T>
void SplitPlan<T>::MakeTwists() {
  const int64_t lanes = loops_.lanes;
  const bool whole = transform_.length <= kLongestTable;
  const int64_t cols = whole ? across_.length() : std::min(lanes, across_.length());
  const Roots<T> roots(transform_.length);
  fine_.resize(RoundUp(cols, lanes) * rows_ * 2);
  for (int64_t col = 0; col < cols; ++col) {
    T* parts = &fine_[col / lanes * rows_ * loops_.bundle() + col % lanes];
    for (int64_t row = 0; row < rows_; ++row, parts += loops_.bundle()) {
      const auto root = roots.Unrounded(row * col);
      parts[0] = static_cast<T>(root.real() - (whole ? 0 : 1));
      parts[lanes] = static_cast<T>(root.imag());
    }
  }
  if (whole) return;
  coarse_.reserve(padded_cols_ / lanes * rows_);
  for (int64_t col = 0; col < padded_cols_; col += lanes) {
    for (int64_t row = 0; row < rows_; ++row) coarse_.push_back(roots[row * col]);
  }
}

template <typename T>
void SplitPlan<T>::Twist(T* points, int64_t col) const {
  const int64_t first = col / loops_.lanes * rows_;
  if (coarse_.empty()) return loops_.twist(points, &fine_[first * loops_.bundle()], nullptr, rows_);
  loops_.twist(points, fine_.data(), &coarse_[first], rows_);
}

// Between the steps, each block of rows is an array of bundles.
template <typename T>
T* SplitPlan<T>::Square(T* between, int64_t row, int64_t col) const {
  return between + 2 * (row * padded_cols_ + col * loops_.lanes);
}

template <typename T>
Strip SplitPlan<T>::ColumnsFrom(int64_t col) const {
  const int64_t cols = across_.length();
  return {transform_.real ? Strip::kReal : Strip::kComplex, down_.length(),
          transform_.real ? cols : 2 * cols, std::min(ColumnsPerTask(), cols - col)};
}

// Term k of row r is term r + k * height of the line.
template <typename T>
auto SplitPlan<T>::TermsFrom(int64_t row) const -> Terms {
  const int64_t height = down_.length();
  const int64_t width = std::min(loops_.lanes, rows_ - row);
  const int64_t mirrored = transform_.real ? across_.length() / 2 : 0;
  return {2 * row,
          {Strip::kComplex, across_.length() - mirrored, 2 * height, width},
          mirrored > 0 ? 2 * (mirrored * height - (row + width - 1)) : 0,
          {Strip::kComplexBackwards, mirrored, -2 * height, width}};
}

template <typename T>
void SplitPlan<T>::ReadColumns(T* between, const T* in, int64_t col, T* work) const {
  const int64_t bundle = loops_.bundle();
  const int64_t padded_rows = row_blocks_ * loops_.lanes;
  const Strip strip = ColumnsFrom(col);
  T* points = work;
  T* spare = work + room_;
  loops_.gather(points, in + (transform_.real ? col : 2 * col), strip, transform_.inverse ? -1 : 1);
  down_.Run(points, spare);
  if (transform_.real) {
    loops_.separate(spare, spare + padded_rows * bundle, points, down_.length());
    points = spare;
  }
  for (int64_t first = col; first < col + strip.width; first += loops_.lanes) {
    Twist(points, first);
    std::fill(points + rows_ * bundle, points + padded_rows * bundle, 0);
    for (int64_t row = 0; row < rows_; row += loops_.lanes) {
      loops_.transpose(Square(between, row, first), points + row * bundle);
    }
    points += padded_rows * bundle;
  }
}

template <typename T>
void SplitPlan<T>::WriteRows(T* out, T* between, int64_t row, T scale, T* work) const {
  const auto [start, strip, mirror_start, mirror] = TermsFrom(row);
  T* points = work;
  T* spare = work + room_;
  across_.RunFrom(Square(between, row, 0), points, spare);
  if (transform_.real) {
    loops_.scatter(out + mirror_start, points + strip.count * loops_.bundle(), mirror,
                   {scale, -scale});
  }
  loops_.scatter(out + start, points, strip, {scale, transform_.inverse ? -scale : scale});
}

template <typename T>
void SplitPlan<T>::ReadRows(T* between, const T* in, int64_t row, T* work) const {
  const auto [start, strip, mirror_start, mirror] = TermsFrom(row);
  const int64_t bundle = loops_.bundle();
  T* points = work;
  T* spare = work + room_;
  loops_.gather(points, in + start, strip, -1);
  loops_.gather(points + strip.count * bundle, in + mirror_start, mirror, 1);
  // These terms of a real signal are real, whatever is given.
  for (const int64_t term : {int64_t{0}, transform_.length % 2 == 0 ? transform_.length / 2 : 0}) {
    const int64_t lane = term % down_.length() - row;
    if (lane < 0 || lane >= loops_.lanes) continue;
    points[term / down_.length() * bundle + loops_.lanes + lane] = 0;
  }
  across_.Run(points, spare);
  T* end = std::copy_n(points, across_.length() * bundle, Square(between, row, 0));
  std::fill(end, Square(between, row, padded_cols_), 0);
}

template <typename T>
void SplitPlan<T>::WriteColumns(T* out, T* between, int64_t col, T scale, T* work) const {
  const int64_t half = row_blocks_ * loops_.lanes * loops_.bundle();
  const Strip strip = ColumnsFrom(col);
  T* points = work;
  T* spare = work + room_;
  T* terms = spare;
  for (int64_t first = col; first < col + strip.width; first += loops_.lanes, terms += half) {
    for (int64_t row = 0; row < rows_; row += loops_.lanes) {
      loops_.transpose(terms + row * loops_.bundle(), Square(between, row, first));
    }
    Twist(terms, first);
  }
  std::fill(terms, spare + 2 * half, 0);
  loops_.combine(points, spare, spare + half, down_.length());
  down_.Run(points, spare);
  loops_.scatter(out + col, points, strip, {scale, scale});
}

template <typename T>
void SplitPlan<T>::Run(T* out, const T* in, T scale, T* between, const Share<T>& share) const {
  const int64_t width = ColumnsPerTask();
  const int64_t lanes = loops_.lanes;
  const int64_t col_blocks = RoundUp(across_.length(), width) / width;
  const auto step = [&](int64_t count, const auto& task) { share(count, std::cref(task)); };
  if (transform_.real && transform_.inverse) {
    step(row_blocks_, [&](int64_t i, T* work) { ReadRows(between, in, i * lanes, work); });
    step(col_blocks,
         [&](int64_t i, T* work) { WriteColumns(out, between, i * width, scale, work); });
    return;
  }
  step(col_blocks, [&](int64_t i, T* work) { ReadColumns(between, in, i * width, work); });
  step(row_blocks_, [&](int64_t i, T* work) { WriteRows(out, between, i * lanes, scale, work); });
  if (!transform_.real) return;
  out[1] = 0;
  if (transform_.length % 2 == 0) out[transform_.length + 1] = 0;
}

template class SplitPlan<float>;
template class SplitPlan<double>;

}  // namespace keyrail::fourier
