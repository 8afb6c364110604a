// Pooling over the last two axes. `rows` and `cols` have each ImageMeasure, and then the numbers of
// taps and of windows.

// The taps of a window that lie in the image.
struct PoolSpan {
  int64_t start;  // Where the window's first tap is, even in the padding.
  int64_t first;
  int64_t end;
};

PoolSpan SpanOfWindow(const int64_t* axis, int64_t window) {
  const int64_t start = window * axis[kWindowStride] - axis[kWindowPadding];
  const int64_t dilation = axis[kWindowDilation];
  const int64_t end = Lesser(start + (axis[kImageMeasures] - 1) * dilation + 1, axis[kImageSize]);
  const PoolSpan span = {
      start, start < 0 ? start + (dilation - 1 - start) / dilation * dilation : start, end};
  return span;
}

int64_t TapsThatCount(const int64_t* axis, PoolSpan span, bool counts_padding) {
  if (!counts_padding) return span.end - span.first;
  return Lesser(axis[kImageMeasures], axis[kImageSize] + axis[kWindowPadding] - span.start);
}

// `averages` is 0 for the largest element, or for its place if the result is of int64. Otherwise it
// is 1, or 2 if the padding counts. Each thread takes up to `share` windows of one row, a tap at a
// time.
template <typename T>
void PoolWindows(int64_t group, global const char* input, int dtype, Loops planes,
                 const int64_t* rows, const int64_t* cols, int averages, int64_t divisor,
                 global char* result, int result_dtype, int64_t shares, int64_t share) {
  constexpr int kMost = kThreads == 1 ? kMostPooledWindows : 1;
  const int64_t position = group * kThreads + KR_THREAD;
  if (position >= shares) return;
  const int64_t width = cols[kImageMeasures + 1];
  const int64_t across = (width + share - 1) / share;
  const int64_t row = position / across;
  const int64_t first = (position - row * across) * share;
  const int count = kMost == 1 ? 1 : Lesser(share, width - first);
  const int64_t plane = row / rows[kImageMeasures + 1];
  global const char* image = input + OffsetAt(planes, plane);
  const PoolSpan ys = SpanOfWindow(rows, row - plane * rows[kImageMeasures + 1]);
  const PoolSpan left = SpanOfWindow(cols, first);
  const PoolSpan right = SpanOfWindow(cols, first + count - 1);
  const int64_t nowhere = rows[kImageSize] * cols[kImageSize];
  int64_t places[kMost];
  T found[kMost];
  T lost[kMost];  // What a sum's roundings have dropped.
  for (int j = 0; j < count; ++j) {
    places[j] = nowhere;
    found[j] = averages != 0 ? T(0) : T(-INFINITY);
    lost[j] = 0;
  }
  for (int64_t y = ys.first; y < ys.end; y += rows[kWindowDilation]) {
    for (int64_t tap = left.start + right.first - right.start; tap < left.end;
         tap += cols[kWindowDilation]) {
      int begin = 0;
      int end = count;
      while (begin < end && tap + begin * cols[kWindowStride] < 0) ++begin;
      while (begin < end && tap + (end - 1) * cols[kWindowStride] >= cols[kImageSize]) --end;
      for (int j = kMost == 1 ? 0 : begin; j < (kMost == 1 ? 1 : end); ++j) {
        const int64_t x = tap + j * cols[kWindowStride];
        const T value = Load(image + y * rows[kImageStride] + x * cols[kImageStride], dtype);
        if (averages != 0) {
          const T sum = found[j] + value;
          const T taken = sum - found[j];
          lost[j] += (found[j] - (sum - taken)) + (value - taken);
          found[j] = sum;
        } else if (result_dtype != kInt64) {
          const T larger = value > found[j] ? value : found[j];
          found[j] = value != value ? value : larger;
        } else if (found[j] == found[j] && (places[j] == nowhere || !(value <= found[j]))) {
          found[j] = value;
          places[j] = y * cols[kImageSize] + x;
        }
      }
    }
  }
  for (int j = 0; j < count; ++j) {
    if (averages != 0) {
      const int64_t taps = TapsThatCount(rows, ys, averages == 2) *
                           TapsThatCount(cols, SpanOfWindow(cols, first + j), averages == 2);
      if (lost[j] == lost[j]) found[j] += lost[j];
      found[j] /= T(divisor != 0 ? divisor : taps);
    }
    if (result_dtype == kInt64) {
      reinterpret_cast<global int64_t*>(result)[row * width + first + j] = places[j];
    } else {
      StoreAt(result, row * width + first + j, result_dtype, found[j]);
    }
  }
}
