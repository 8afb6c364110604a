#include "plugins/cpu/nn/volumes.h"

namespace keyrail::cpu {

Volumes::Volumes(const KrTensor* x, int rank)
    : images(RankOf(x) == rank + 2 ? x->dl.shape[0] : 1),
      channels(x->dl.shape[RankOf(x) - rank - 1]) {
  std::copy_n(x->dl.shape + RankOf(x) - rank, rank, sizes.end() - rank);
}

Windows WindowsOf(Sizes weight, const KrValue& stride, const KrValue& padding,
                  const KrValue& dilation) {
  using strided::ForAxis;
  const int rank = weight.size() - 2;
  const int sides = std::ssize(ItemsOf(padding)) == int64_t{2} * rank ? 2 : 1;
  Windows windows;
  windows.fill({1, 1, 1, 0, 0});
  for (int i = 0; i < rank; ++i) {
    windows[3 - rank + i] = {weight[2 + i].raw(), ForAxis(stride, i), ForAxis(dilation, i),
                             ForAxis(padding, sides * i), ForAxis(padding, sides * i + sides - 1)};
  }
  return windows;
}

ChannelsLast::ChannelsLast(KrTensor* x, int rank, KrDType dtype, const Windows* padded_for) {
  const Volumes shape(x, rank);
  const Tensor dense = RowMajor(x, dtype);
  const int64_t bytes = shape.channels * ItemSize(dtype);
  Size stride = bytes % 512 == 0 ? OddLines(bytes) : bytes;  // A Size checks for overflow.
  Triple before = {};
  for (int axis = 2; axis >= 0; --axis) {
    strides[axis] = stride.raw();
    if (padded_for != nullptr) before[axis] = (*padded_for)[axis].before;
    stride *= shape.sizes[axis] + before[axis] + (padded_for ? (*padded_for)[axis].after : 0);
  }
  image_stride = stride.raw();
  buffer = NewBuffer(KR_DTYPE_UINT8, (stride * shape.images).raw());
  origin = DataOf<std::byte>(buffer.get()) + OffsetOf(before);

  const bool is_padded = image_stride != shape.area() * strides[2];
  const int64_t run = is_padded ? shape.sizes[2] : std::min<int64_t>(shape.area(), 1024);
  const int64_t runs = CeilDiv(shape.area(), run);
  if (is_padded) {
    ParallelFor(shape.images, image_stride / 8, [&](int64_t begin, int64_t end) {
      std::fill_n(DataOf<std::byte>(buffer.get()) + begin * image_stride,
                  (end - begin) * image_stride, std::byte{});
    });
  }
  const Matrix all = RowsOf(dense.get(), shape.area());
  ParallelFor(shape.images * runs, 2 * run * (shape.channels + 8), [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      const int64_t first = i % runs * run;
      const Matrix from = all.Block(i / runs * shape.channels, first, shape.channels, run);
      std::byte* to = origin + i / runs * image_stride + OffsetOf(shape.PlaceOf(first));
      Transpose({to, dtype, from.cols, from.rows, strides[2], ItemSize(dtype)}, from);
    }
  });
}

}  // namespace keyrail::cpu
