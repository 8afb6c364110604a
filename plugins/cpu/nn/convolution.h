// One call of conv2d, as its algorithms see it.
#pragma once

#include "plugins/cpu/nn/sliding.h"

namespace keyrail::cpu {

struct Convolution {
  const KrTensor* in;
  const KrTensor* bias;  // Or null.
  const KrTensor* out;
  Matrix filters;  // A dense row for each output, in the dtype of the arithmetic.
  Window rows;
  Window cols;
  int64_t groups;

  int64_t taps() const { return rows.taps * cols.taps; }
  int64_t inputs() const { return filters.cols / taps(); }  // Of a group.
  int64_t outputs() const { return filters.rows / groups; }
};

bool SuitsWinograd(const Convolution& job);
// False if it met an infinity or a NaN. Its differences turn the one into the other, so then the
// result has to be computed again.
bool ConvolveByWinograd(const Convolution& job);

}  // namespace keyrail::cpu
