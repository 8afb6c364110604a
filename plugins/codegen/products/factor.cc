#include "plugins/codegen/products/factor.h"

#include <bit>

namespace keyrail::codegen {

std::array<int64_t, kImageMeasures> MeasuresOfImage(const KrTensor* images, int axis,
                                                    const strided::Window& window) {
  const int own = RankOf(images) - 2 + axis;
  return {images->dl.shape[own], strided::ByteStride(images, own), window.stride, window.dilation,
          window.before};
}

Factor Factor::Strided(const KrTensor* tensor, int64_t line_stride, int64_t depth_stride) {
  const bool is_deep =
      line_stride == 0 || (depth_stride != 0 && std::abs(depth_stride) <= std::abs(line_stride));
  return {.place = tensor,
          .form = {kStridedFactor, DTypeOf(tensor)},
          .is_deep = is_deep,
          .is_dense = (is_deep ? depth_stride : line_stride) == tensor->itemsize,
          .measures = {line_stride, depth_stride}};
}

Factor Factor::Patches(const KrTensor* images, Sizes result, int64_t depth,
                       const strided::Window& rows, const strided::Window& cols) {
  const int rank = RankOf(images);
  const int64_t* sizes = images->dl.shape + rank - 2;
  const int64_t windows[] = {result[rank - 2].raw(), result[rank - 1].raw()};
  const int64_t channel_stride = strided::ByteStride(images, rank - 3);
  const int64_t col_stride = strided::ByteStride(images, rank - 1);
  // Then the next window is one column on, even from the end of a row.
  const bool is_linear =
      cols.stride == 1 &&
      (windows[0] == 1 || (rows.stride == 1 && windows[1] == sizes[1] &&
                           strided::ByteStride(images, rank - 2) == sizes[1] * col_stride));
  if (is_linear && rows.taps * cols.taps == 1 &&
      (rows.before | rows.after | cols.before | cols.after) == 0) {
    return Strided(images, col_stride, channel_stride);
  }
  constexpr int64_t kMost = 1 << 30;
  if (std::max({depth, windows[0] * windows[1], sizes[0] + rows.before + rows.after,
                sizes[1] + cols.before + cols.after, rows.stride, cols.stride, rows.dilation,
                cols.dilation}) >= kMost) {
    Fail(KR_ERROR_DECLINED, "a generated convolution takes fewer than 2^30 taps and pixels");
  }
  const bool is_dense =
      is_linear && col_stride == images->itemsize &&
      (sizes[0] == 1 || strided::ByteStride(images, rank - 2) == sizes[1] * col_stride);
  Factor factor = {
      .place = images,
      .form = {kPatchFactor, DTypeOf(images)},
      .is_dense = is_dense,
      .measures = {0, channel_stride, 0, 0, rows.taps * cols.taps, cols.taps, windows[1]}};
  std::ranges::copy(MeasuresOfImage(images, 0, rows), &factor.measures[kImageAxes]);
  std::ranges::copy(MeasuresOfImage(images, 1, cols),
                    &factor.measures[+kImageAxes + kImageMeasures]);
  return factor;
}

Factor Factor::Codes(const KrValue* args) {
  constexpr int64_t kLongestRun = 32;  // Of the codes that a kernel reads with one scale.
  const KrTensor* codes = args[0].as.tensor;
  const KrTensor* scales = args[1].as.tensor;
  const KrTensor* offsets = TensorOf(args[3]);
  const int last = RankOf(codes) - 1;
  const int64_t length = codes->dl.shape[last] * (8 / args[2].as.i);
  const int64_t group = length == 0 ? 1 : length / scales->dl.shape[last];
  const auto bits = static_cast<uint64_t>(group);
  const Place place = codes;
  return {.place = place,
          .scales = scales,
          .offsets = offsets,
          .form = {args[2].as.i == 8 ? kByteCodeFactor : kNibbleCodeFactor, DTypeOf(scales),
                   offsets != nullptr ? DTypeOf(offsets) : KrDType{KR_DTYPE_NONE}},
          .is_deep = true,
          .is_dense = group % kLongestRun == 0 && place.alignment_bits % kPackBytes == 0,
          .measures = {length, 1, group, std::has_single_bit(bits) ? std::countr_zero(bits) : -1}};
}

void Factor::Settle(const Dialect& dialect, uint64_t batch_strides) {
  if (dialect.is_serial() || form[kFactorKind] >= kByteCodeFactor) return;
  const uint64_t misfit =
      place.alignment_bits | batch_strides | measures[is_deep ? kLineStride : kDepthStride];
  if (!is_strided() || misfit % kPackBytes != 0) is_dense = false;
}

}  // namespace keyrail::codegen
