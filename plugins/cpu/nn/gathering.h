// Convolutions, transposed or not, in which each place of the result gathers what its taps read in
// a channels-last copy of the input. Places that have the same taps inside the input share a
// product, across all the images, so no work goes into padding or into the gaps of a stride.
#pragma once

#include "keyrail/sdk/tensor.h"

namespace keyrail::cpu {

// For the arguments of conv2d. False if that does not pay, or if a weight that is not finite would
// meet padding: the result then has to be computed in another way.
bool TryToConvolveByGathering(const KrValue* args, const KrValue& result);

}  // namespace keyrail::cpu
