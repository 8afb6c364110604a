// The 8-bit floating-point types. They only convert, and round to the nearest, with ties to even.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>

#include "keyrail/sdk/half.h"

namespace keyrail {

// A type with no infinity has numbers in its last exponent too, and overflows to its one NaN.
template <int kFractionBits, bool kHasInfinity>
struct Float8 {
  uint8_t bits;

  Float8() = default;
  explicit Float8(double value) : Float8(RoundToOdd(value)) {}
  explicit Float8(float value) {
    const auto wide = std::bit_cast<uint32_t>(value);
    const uint32_t magnitude = wide & 0x7FFFFFFFU;
    const uint32_t odd = (magnitude >> kDropped) & 1U;
    const uint32_t normal = (magnitude - kRebias + (1U << (kDropped - 1)) - 1 + odd) >> kDropped;
    // Adding kGrid makes the hardware round to a whole number of the smallest steps.
    const uint32_t subnormal = std::bit_cast<uint32_t>(std::bit_cast<float>(magnitude) + kGrid) -
                               std::bit_cast<uint32_t>(kGrid);
    uint32_t narrow = magnitude < kRebias + (1U << 23) ? subnormal : std::min(normal, kOverflow);
    if (magnitude > 0x7F800000U) narrow = kNan;
    bits = static_cast<uint8_t>(narrow | ((wide >> 24) & 0x80U));
  }

  explicit operator float() const {
    const uint32_t magnitude = bits & 0x7FU;
    const auto subnormal = std::bit_cast<uint32_t>(
        std::bit_cast<float>(std::bit_cast<uint32_t>(kGrid) + magnitude) - kGrid);
    uint32_t wide = magnitude >> kFractionBits == 0 ? subnormal : (magnitude << kDropped) + kRebias;
    if (magnitude >= kOverflow) {
      wide = kHasInfinity && magnitude == kOverflow ? 0x7F800000U : 0x7FC00000U;
    }
    return std::bit_cast<float>(wide | ((bits & 0x80U) << 24));
  }

 private:
  static constexpr uint32_t kBias = (1U << (6 - kFractionBits)) - 1;
  static constexpr uint32_t kDropped = 23 - kFractionBits;
  static constexpr uint32_t kRebias = (127 - kBias) << 23;
  static constexpr uint32_t kOverflow = kHasInfinity ? 0x80U - (1U << kFractionBits) : 0x7FU;
  static constexpr uint32_t kNan = kOverflow | (1U << (kFractionBits - 1));
  // The float whose last place is the smallest subnormal number.
  static constexpr float kGrid = std::bit_cast<float>(kRebias + ((kDropped + 1) << 23));
};

using Float8E4M3FN = Float8<3, false>;
using Float8E5M2 = Float8<2, true>;

}  // namespace keyrail
