#include "plugins/cpu/nn/sliding.h"

namespace keyrail::cpu {
namespace {

// Matrices at even distances from each other.
struct Planes {
  Matrix first;
  int64_t count;
  int64_t stride;

  Planes Block(int64_t row, int64_t col, int64_t rows, int64_t cols) const {
    return {first.Block(row, col, rows, cols), count, stride};
  }
  // One row of each.
  Matrix Row(int64_t row) const {
    return {first.At(row), first.dtype, count, first.cols, stride, first.col_stride};
  }
  Planes Transposed() const { return {first.Transposed(), count, stride}; }
};

// Loops over the shortest of the three axes.
void CopyPlanes(const Planes& to, const Planes& from) {
  const Matrix& plane = to.first;
  if (plane.rows == 0 || plane.cols == 0) return;
  if (to.count <= std::min(plane.rows, plane.cols)) {
    for (int64_t i = 0; i < to.count; ++i) {
      CopyMatrix(plane.Shifted(i * to.stride), from.first.Shifted(i * from.stride));
    }
  } else if (plane.rows <= plane.cols) {
    for (int64_t row = 0; row < plane.rows; ++row) CopyMatrix(to.Row(row), from.Row(row));
  } else {
    CopyPlanes(to.Transposed(), from.Transposed());
  }
}

}  // namespace

void Sliding::CopyTap(const Matrix& to, int64_t image, int64_t channel, int64_t first,
                      int64_t tap_row, int64_t tap_col, std::byte* fill) const {
  const Matrix plane = image_.Shifted(image * batch_stride_ + channel * channel_stride_);
  const Planes padding = {{fill, to.dtype, 0, 0, 0, 0}, to.rows, 0};
  // The positions make up to three rectangles: the end of a row, whole rows, and a beginning.
  for (int64_t done = 0; done < to.cols;) {
    const int64_t top = (first + done) / width_;
    const int64_t left = (first + done) % width_;
    const int64_t cols = std::min(width_ - left, to.cols - done);
    const int64_t rows = cols == width_ ? (to.cols - done) / width_ : 1;
    const Planes target = {Matrix::Dense(to.At(0, done), to.dtype, rows, cols), to.rows,
                           to.row_stride};
    done += rows * cols;

    const Span ys = rows_.Inside({top, top + rows}, tap_row, image_.rows);
    const Span xs = cols_.Inside({left, left + cols}, tap_col, image_.cols);
    const auto copy = [&](Span y, Span x, Planes from) {
      from.first.rows = y.size();
      from.first.cols = x.size();
      CopyPlanes(target.Block(y.begin - top, x.begin - left, y.size(), x.size()), from);
    };
    copy({top, ys.begin}, {left, left + cols}, padding);
    copy({ys.end, top + rows}, {left, left + cols}, padding);
    copy(ys, {left, xs.begin}, padding);
    copy(ys, {xs.end, left + cols}, padding);
    if (ys.size() == 0 || xs.size() == 0 || to.rows == 0) continue;
    Matrix read = plane;
    read.data = plane.At(rows_.Source(ys.begin, tap_row), cols_.Source(xs.begin, tap_col));
    read.row_stride *= ys.size() > 1 ? rows_.stride : 1;
    read.col_stride *= xs.size() > 1 ? cols_.stride : 1;
    copy(ys, xs, {read, to.rows, channel_stride_});
  }
}

}  // namespace keyrail::cpu
