// Philox4x32-10, from Salmon, Moraes, Dror and Shaw, "Parallel random numbers: as easy as 1, 2, 3".
// docs/random.md defines the stream that Keyrail makes of it. Generated kernels use this file too,
// so it keeps to the kernel language (docs/reference/kernel-language.md).
#pragma once

#include <cstdint>

#include "libs/random/traits.h"

namespace keyrail::random {

// A generator's state, which names one draw: a tensor of any size.
struct PhiloxState {
  uint64_t seed;
  uint64_t draw;
};

struct PhiloxBlock {
  uint32_t words[4];
};

// One half of a block. The low word comes first.
inline uint64_t WideWord(PhiloxBlock block, int index) {
  return block.words[2 * index] | static_cast<uint64_t>(block.words[2 * index + 1]) << 32;
}

inline constexpr uint32_t kRounds = 10;
inline constexpr uint32_t kFirstFactor = 0xD2511F53;
inline constexpr uint32_t kSecondFactor = 0xCD9E8D57;
inline constexpr uint32_t kLowKeyStep = 0x9E3779B9;
inline constexpr uint32_t kHighKeyStep = 0xBB67AE85;

// The key is the seed, and the counter is `position` followed by the draw.
inline PhiloxBlock Philox(PhiloxState state, uint64_t position) {
  PhiloxBlock x = {{uint32_t(position), uint32_t(position >> 32), uint32_t(state.draw),
                    uint32_t(state.draw >> 32)}};
  KR_UNROLL
  for (uint32_t turn = 0; turn < kRounds; ++turn) {
    const uint64_t first = uint64_t(kFirstFactor) * x.words[0];
    const uint64_t second = uint64_t(kSecondFactor) * x.words[2];
    const uint32_t low_key = uint32_t(state.seed) + turn * kLowKeyStep;
    const uint32_t high_key = uint32_t(state.seed >> 32) + turn * kHighKeyStep;
    x.words[0] = uint32_t(second >> 32) ^ x.words[1] ^ low_key;
    x.words[1] = uint32_t(second);
    x.words[2] = uint32_t(first >> 32) ^ x.words[3] ^ high_key;
    x.words[3] = uint32_t(first);
  }
  return x;
}

}  // namespace keyrail::random
