// What the host and the kernels of draws.h agree on. It is both C++ and the kernel language.
#pragma once

#include <cstdint>

namespace keyrail::codegen {

enum DrawLaw : uint8_t {
  kUniformLaw,
  kNormalLaw,
  kIntegersLaw,
  kGammaLaw,
  kPoissonLaw,
  kBinomialLaw,
};

// How many blocks of Philox a CPU's thread draws at once, so that it can use vectors.
inline constexpr int kSerialDrawBlocks = 32;

}  // namespace keyrail::codegen
