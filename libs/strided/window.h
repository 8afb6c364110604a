// A window that slides along one axis of an image, as in convolution and pooling.
#pragma once

#include <algorithm>
#include <cstdint>

#include "keyrail/keyrail.h"

namespace keyrail::strided {

struct Span {
  int64_t begin;
  int64_t end;

  int64_t size() const { return end - begin; }
};

// From a list of one number for both axes of an image, or of one for each.
inline int64_t ForAxis(const KrValue& list, int axis) {
  return list.as.items[list.count == 1 ? 0 : axis].as.i;
}

struct Window {
  int64_t taps;
  int64_t stride;
  int64_t dilation;
  int64_t before;  // The padding.
  int64_t after;

  // Padding may also be four numbers: top, bottom, left and right. No dilation means 1.
  static Window Of(int axis, int64_t taps, const KrValue& stride, const KrValue& padding,
                   const KrValue& dilation) {
    const auto side = [&](int end) {
      return ForAxis(padding, padding.count == 4 ? 2 * axis + end : axis);
    };
    return {taps, ForAxis(stride, axis), dilation.tag == KR_NONE ? 1 : ForAxis(dilation, axis),
            side(0), side(1)};
  }

  // For pooling, whose stride is by default the size of its kernel.
  static Window OfPool(int axis, const KrValue& kernel_size, const KrValue& stride,
                       const KrValue& padding, const KrValue& dilation) {
    return Of(axis, ForAxis(kernel_size, axis), stride.tag == KR_NONE ? kernel_size : stride,
              padding, dilation);
  }

  int64_t Extent() const { return (taps - 1) * dilation + 1; }

  // Where a tap of an output reads. It may be in the padding.
  int64_t Source(int64_t output, int64_t tap) const {
    return output * stride + tap * dilation - before;
  }

  // Those of `outputs` whose `tap` reads inside an axis of `size` elements.
  Span Inside(Span outputs, int64_t tap, int64_t size) const {
    const auto first_from = [&](int64_t source) {
      const int64_t distance = source - Source(0, tap);
      const int64_t first = stride == 1 ? distance : (distance + stride - 1) / stride;
      return std::clamp(first, outputs.begin, outputs.end);
    };
    return {first_from(0), first_from(size)};
  }

  // Taps outside of these read only padding, for all of the first `outputs` outputs.
  Span UsefulTaps(int64_t outputs, int64_t size) const {
    return {std::max<int64_t>(0, -Source(outputs - 1, 0) / dilation),
            std::min(taps, (before + size - 1) / dilation + 1)};
  }
};

}  // namespace keyrail::strided
