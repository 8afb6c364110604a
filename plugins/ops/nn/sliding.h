// Where a window lies as it slides over the last one to three axes of a tensor. Convolution and
// pooling share this, and their decompositions see all the windows at once through `Unfold`.
#pragma once

#include "libs/strided/window.h"
#include "plugins/ops/common/definition.h"
#include "plugins/ops/nn/layers.h"

namespace keyrail::ops {

using strided::Window;

inline constexpr int kMostWindowAxes = 3;
// Keeps products of two such numbers within 64 bits.
inline constexpr int64_t kLargestSetting = INT32_MAX;

// Fails unless x has a channel axis and then `rank` more, after an optional batch axis.
void CheckImages(Sizes x, int rank);
// Fails unless the list is none, or has one number for all `rank` axes or one for each.
void CheckSetting(const char* name, const KrValue& list, int rank, int64_t least);

// x's shape with other sizes at its end.
inline SizeVector EndingWith(const KrTensor* x, Sizes sizes) {
  SizeVector shape(ShapeOf(x).first(RankOf(x) - sizes.size()));
  shape.Append(sizes);
  return shape;
}

// A view in which an axis counts windows, and a new last axis counts every `dilation`th element of
// each. The first window begins at `start`.
Tensor WindowsAlong(const Tensor& x, int axis, Size start, Size count, Size extent, int64_t stride,
                    int64_t dilation);

struct Sliding {
  // Checks the settings. The padding may also be two numbers for each axis: before and after.
  Sliding(Sizes taps, const KrValue& stride, const KrValue& padding, const KrValue& dilation);

  // Finds `counts`, and fails if no window fits. With `ceil_mode` the last may overhang.
  void SlideOver(Sizes x, bool ceil_mode = false);
  // Turns the first `axes` of the sliding axes into windows, and appends their taps' axes.
  Tensor Unfold(const Tensor& x, const KrValue& fill, int axes) const;

  int rank;
  Window windows[kMostWindowAxes];  // Their taps are left out, since those may be symbolic.
  SizeVector extents;               // From a window's first tap to its last.
  SizeVector counts;
};

// DefineWindows calls these.
void DefineConvolutions(const Registrar& registrar);
void DefineResampling(const Registrar& registrar);

}  // namespace keyrail::ops
