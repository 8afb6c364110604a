// The distributions of transforms.h with their parameters, for code that serves any of them. Each
// `Convert` writes the kDrawsPerBlock elements of the block at `position`.
#pragma once

#include "libs/random/transforms.h"

namespace keyrail::random {

template <typename T>
struct Uniform {
  T low;
  T width;
  int digits;

  void Convert(PhiloxBlock block, PhiloxState, uint64_t, T* out) const {
    UniformOfBlock(block, low, width, digits, out);
  }
};

template <typename T>
struct Normal {
  T mean;
  T deviation;

  void Convert(PhiloxBlock block, PhiloxState, uint64_t, T* out) const {
    NormalOfBlock(block, mean, deviation, out);
  }
};

struct Integers {
  uint64_t low;
  uint64_t count;

  void Convert(PhiloxBlock block, PhiloxState state, uint64_t position, uint64_t* out) const {
    IntegersOfBlock(block, state, position, low, count, out);
  }
};

}  // namespace keyrail::random
