// What batch_norm applies to each channel, for its kernel and for fusion alike.
#pragma once

#include <cmath>

#include "plugins/cpu/nn/layers.h"

namespace keyrail::cpu {

// `parameters` are batch_norm's arguments after the input. Writes the mean, the scale and the bias
// to the three rows of `factors`, which has a LayerDType.
inline void FindChannelFactors(const KrValue* parameters, const Matrix& factors) {
  Scratch scratch[4];
  VisitLayerDType(factors.dtype, [&]<typename T>() {
    const auto vector = [&](int i) {
      return static_cast<const T*>(StageVector(parameters[i], factors.dtype, scratch[i]));
    };
    const T* mean = vector(0);
    const T* variance = vector(1);
    const T* weight = vector(2);
    const T* bias = vector(3);
    const auto eps = static_cast<T>(parameters[4].as.f);
    for (int64_t c = 0; c < factors.cols; ++c) {
      factors.At<T>(0)[c] = mean[c];
      factors.At<T>(1)[c] = (weight != nullptr ? weight[c] : 1) / std::sqrt(variance[c] + eps);
      factors.At<T>(2)[c] = bias != nullptr ? bias[c] : -T{0};
    }
  });
}

}  // namespace keyrail::cpu
