// The operands of a convolution of any rank, as if it had three axes, and with the channels last.
#pragma once

#include <array>

#include "libs/strided/window.h"
#include "plugins/cpu/nn/dense.h"

namespace keyrail::cpu {

using Triple = std::array<int64_t, 3>;

struct Volumes {
  // A tensor with an optional batch, channels, and `rank` more axes.
  Volumes(const KrTensor* x, int rank);

  int64_t area() const { return sizes[0] * sizes[1] * sizes[2]; }
  Triple PlaceOf(int64_t position) const {
    return {position / sizes[2] / sizes[1], position / sizes[2] % sizes[1], position % sizes[2]};
  }
  // Moves on to the next place. True if that is the first of another image.
  bool Advance(Triple& place) const {
    for (int axis = 2; axis >= 0; --axis) {
      if (++place[axis] < sizes[axis]) return false;
      place[axis] = 0;
    }
    return true;
  }

  int64_t images;
  int64_t channels;
  Triple sizes = {1, 1, 1};
};

using Windows = std::array<strided::Window, 3>;
// From a weight's shape and the settings of a convolution.
Windows WindowsOf(Sizes weight, const KrValue& stride, const KrValue& padding,
                  const KrValue& dilation);

// A copy of a tensor in which the channels of each place are neighbours.
struct ChannelsLast {
  // With windows, it has their padding as zeros.
  ChannelsLast(KrTensor* x, int rank, KrDType dtype, const Windows* padded_for = nullptr);

  int64_t OffsetOf(const Triple& place) const {
    return place[0] * strides[0] + place[1] * strides[1] + place[2] * strides[2];
  }

  Tensor buffer;
  std::byte* origin;  // The first element that is not padding.
  Triple strides;     // In bytes.
  int64_t image_stride;
};

// Calls `body(row, part)` for each image's part of `count` positions from `first` on, which number
// the places of all images. `part` has a row for each channel, and `row` counts from `first`.
template <typename Body>
void ForEachImagePart(const KrTensor* x, const Volumes& shape, int64_t first, int64_t count,
                      const Body& body) {
  const int64_t area = shape.area();
  const Matrix all = RowsOf(x, area);
  int64_t image = first / area;
  for (int64_t row = 0, col = first % area; row < count; row += area - col, col = 0, ++image) {
    body(row, all.Block(image * shape.channels, col, shape.channels, count - row));
  }
}

}  // namespace keyrail::cpu
