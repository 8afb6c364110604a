#include "plugins/cpu/network/images.h"

namespace keyrail::cpu::network {
namespace {

Matrix PixelsOf(const Images& images, int64_t image, int64_t y, int64_t count) {
  return FloatMatrix(images.Pixel(image, y, 0), count, images.channels, images.pixel_stride,
                     images.channel_stride);
}

bool HasJoinedRows(const Images& images) {
  return images.row_stride == images.width * images.pixel_stride;
}

// Only the loop that copies one long run goes as fast as memory does.
void CopyPixels(const Matrix& to, const Matrix& from) {
  if (!to.IsDense() || !from.IsDense()) return CopyMatrix(to, from);
  std::memcpy(to.data, from.data, to.rows * to.cols * kFloatBytes);
}

}  // namespace

Images Images::Of(const KrLayout& layout) {
  const KrSize* shape = layout.shape;
  // The stride of an axis of size 1 is free, so it becomes what a dense image would have.
  const int64_t channel = shape[1] > 1 ? layout.strides[1] : 1;
  const int64_t pixel = shape[3] > 1 ? layout.strides[3] : shape[1];
  const int64_t row = shape[2] > 1 ? layout.strides[2] : shape[3] * pixel;
  return {nullptr, shape[0], shape[1], shape[2], shape[3], layout.strides[0], channel, row, pixel};
}

Images Images::Dense(int64_t count, int64_t channels, int64_t height, int64_t width) {
  return {nullptr,          count,   channels, height, width, height * width * channels, 1,
          width * channels, channels};
}

void CopyImages(const Images& to, const Images& from) {
  constexpr int64_t kPixelsAtOnce = 64;
  const bool is_joined = HasJoinedRows(to) && HasJoinedRows(from);
  const int64_t lines = is_joined ? 1 : to.height;
  const int64_t length = is_joined ? to.height * to.width : to.width;
  const int64_t piece = std::max(kPixelsAtOnce, 4096 / to.channels / kPixelsAtOnce * kPixelsAtOnce);
  const int64_t pieces = CeilDiv(length, piece);
  const int64_t work = 2 * std::min(piece, length) * to.channels;
  ParallelFor(to.count * lines * pieces, work, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      const auto part = [&](const Images& images) {
        return PixelsOf(images, i / pieces / lines, i / pieces % lines, length)
            .Rows(i % pieces * piece, piece);
      };
      CopyPixels(part(to), part(from));
    }
  });
}

Images WithChannelsLast(const Images& from, Storage& memory) {
  if (from.HasChannelsLast()) return from;
  Images to = Images::Dense(from.count, from.channels, from.height, from.width);
  to.data = NewFloats(to.count * to.image_stride, memory);
  CopyImages(to, from);
  return to;
}

Images PaddedLike(const Images& from, const Window& rows, const Window& cols) {
  return Images::Dense(from.count, from.channels, rows.before + from.height + rows.after,
                       cols.before + from.width + cols.after);
}

Images Padded(const Images& from, const Window& rows, const Window& cols, Storage& memory) {
  // A short row does not transpose well, so that is done first, for whole images.
  constexpr int64_t kLongRow = 64;
  Storage transposed;
  const bool has_padding = rows.before + rows.after + cols.before + cols.after > 0;
  const bool by_rows = !has_padding || from.width >= kLongRow || from.channels < kFewestCols;
  const Images source = by_rows ? from : WithChannelsLast(from, transposed);
  Images to = PaddedLike(from, rows, cols);
  to.data = NewFloats(to.count * to.image_stride, memory);
  if (!has_padding) {
    CopyImages(to, source);
    return to;
  }
  ParallelFor(to.count * to.height, 2 * to.row_stride, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      const int64_t image = i / to.height;
      const int64_t y = i % to.height - rows.before;
      const Matrix row = PixelsOf(to, image, i % to.height, to.width);
      const auto clear = [&](int64_t x, int64_t count) {
        std::fill_n(row.At<float>(x), count * to.channels, 0.0F);
      };
      if (y < 0 || y >= from.height) {
        clear(0, to.width);
        continue;
      }
      clear(0, cols.before);
      CopyPixels(row.Rows(cols.before, from.width), PixelsOf(source, image, y, from.width));
      clear(cols.before + from.width, cols.after);
    }
  });
  return to;
}

void ListPixels(const Images& images, int64_t image, Span ys, Span xs, const float* fill,
                const float** table) {
  const int64_t begin = std::clamp<int64_t>(0, xs.begin, xs.end);
  const int64_t end = std::clamp(images.width, begin, xs.end);
  const int64_t step = images.pixel_stride;
  for (int64_t y = ys.begin; y < ys.end; ++y) {
    if (y < 0 || y >= images.height) {
      table = std::fill_n(table, xs.size(), fill);
      continue;
    }
    table = std::fill_n(table, begin - xs.begin, fill);
    const float* row = images.Pixel(image, y, 0);
    for (int64_t x = begin; x < end; ++x) *table++ = row + x * step;
    table = std::fill_n(table, xs.end - end, fill);
  }
}

}  // namespace keyrail::cpu::network
