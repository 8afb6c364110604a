// A batch of images with any strides, and copies of it whose channels lie side by side.
#pragma once

#include "plugins/cpu/network/layer.h"

namespace keyrail::cpu::network {

struct Images {
  // For a layout of (images, channels, rows, cols). It has no data yet.
  static Images Of(const KrLayout& layout);
  // Dense, with its channels last.
  static Images Dense(int64_t count, int64_t channels, int64_t height, int64_t width);

  Images At(const float* first) const {
    Images placed = *this;
    placed.data = first;
    return placed;
  }
  const float* Pixel(int64_t image, int64_t y, int64_t x) const {
    return data + image * image_stride + y * row_stride + x * pixel_stride;
  }
  bool HasChannelsLast() const { return channel_stride == 1; }

  const float* data;
  int64_t count;
  int64_t channels;
  int64_t height;
  int64_t width;
  int64_t image_stride;
  int64_t channel_stride;
  int64_t row_stride;
  int64_t pixel_stride;
};

// Between two of one shape.
void CopyImages(const Images& to, const Images& from);

// `from` itself if it has its channels last, or else a copy in `memory` that has.
Images WithChannelsLast(const Images& from, Storage& memory);

// How `from` lies with the padding of the windows around it.
Images PaddedLike(const Images& from, const Window& rows, const Window& cols);
// A copy in `memory` that lies so.
Images Padded(const Images& from, const Window& rows, const Window& cols, Storage& memory);

// Writes the address of each pixel of a rectangle, row by row. Those outside the image get `fill`.
void ListPixels(const Images& images, int64_t image, Span ys, Span xs, const float* fill,
                const float** table);

}  // namespace keyrail::cpu::network
