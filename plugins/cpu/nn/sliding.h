// What convolution and pooling share. Both cut the result into tiles that fit the cache, and copy
// out what each tap of the window reads for one tile at a time.
#pragma once

#include "libs/strided/window.h"
#include "plugins/cpu/common/staging.h"

namespace keyrail::cpu {

using strided::Span;
using strided::Window;

// An input, and the windows that slide over it to give a result that is `width` wide.
class Sliding {
 public:
  Sliding(const KrTensor* in, int64_t width, const Window& rows, const Window& cols)
      : rows_(rows),
        cols_(cols),
        image_(FirstMatrix(in)),
        channel_stride_(ByteStride(in, RankOf(in) - 3)),
        batch_stride_(BroadcastStride(in, 0, 4)),
        width_(width) {}

  // Row i of `to` gets what one tap reads in `channel + i`, for the result's row-major positions
  // from `first` on. Padding reads as the element at `fill`, which has the dtype of `to`.
  void CopyTap(const Matrix& to, int64_t image, int64_t channel, int64_t first, int64_t tap_row,
               int64_t tap_col, std::byte* fill) const;

 private:
  Window rows_;
  Window cols_;
  Matrix image_;
  int64_t channel_stride_;
  int64_t batch_stride_;
  int64_t width_;
};

// A row-major result with a row for each channel of each image.
inline Matrix ChannelsOf(const KrTensor* out) {
  const int64_t area = keyrail::Product(ShapeOf(out).last(2)).raw();
  return Matrix::Dense(kr_tensor_data(out), DTypeOf(out), out->numel / area, area);
}

}  // namespace keyrail::cpu
