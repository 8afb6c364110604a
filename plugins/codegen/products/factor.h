// The host's description of one operand of a product. kernels/factors.h reads it.
#pragma once

#include <array>

#include "libs/strided/window.h"
#include "plugins/codegen/kernels/product_interface.h"
#include "plugins/codegen/runtime/launch.h"

namespace keyrail::codegen {

// Each ImageMeasure of one of the last two axes of `images`.
std::array<int64_t, kImageMeasures> MeasuresOfImage(const KrTensor* images, int axis,
                                                    const strided::Window& window);

struct Factor {
  // Strides are in bytes. That of an axis of one element has to be 0.
  static Factor Strided(const KrTensor* tensor, int64_t line_stride, int64_t depth_stride);
  // The windows of `images` that give the last two axes of `result`. Declines the call beyond 2^30
  // taps or pixels.
  static Factor Patches(const KrTensor* images, Sizes result, int64_t depth,
                        const strided::Window& rows, const strided::Window& cols);
  // `args` are (codes, scales, bits, offsets), all contiguous.
  static Factor Codes(const KrValue* args);

  // Says whether it is dense. `batch_strides` has the bits of all the strides between its matrices.
  void Settle(const Dialect& dialect, uint64_t batch_strides);

  int64_t order() const { return (is_deep ? kDeepOrder : 0) | (is_dense ? kDenseOrder : 0); }
  bool is_strided() const { return form[kFactorKind] == kStridedFactor; }
  std::span<const int64_t> used_measures() const {
    return std::span(measures).first(form[kFactorKind] == kPatchFactor ? measures.size()
                                                                       : kGroupShift + 1);
  }

  Place place;
  Place scales;
  Place offsets;
  std::array<int64_t, kFactorForms> form = {};
  bool is_deep = false;  // These two are as in FactorOrder.
  bool is_dense = false;
  std::array<int64_t, kImageAxes + 2 * kImageMeasures> measures = {};
};

}  // namespace keyrail::codegen
