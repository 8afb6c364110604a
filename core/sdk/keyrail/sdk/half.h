// The 16-bit floating-point types. They only convert; arithmetic is done in float.
#pragma once

#include <bit>
#include <cmath>
#include <cstdint>

namespace keyrail {

// Narrows so that a second rounding, to 16 bits or fewer, equals one direct rounding.
inline float RoundToOdd(double value) {
  const auto nearest = static_cast<float>(value);
  if (static_cast<double>(nearest) == value || std::isnan(value)) return nearest;
  auto bits = std::bit_cast<uint32_t>(nearest);
  if (std::fabs(static_cast<double>(nearest)) > std::fabs(value)) --bits;
  return std::bit_cast<float>(bits | 1U);
}

struct Float16 {
  uint16_t bits;

  Float16() = default;
  explicit Float16(double value) : Float16(RoundToOdd(value)) {}
  explicit Float16(float value) {
    const auto wide = std::bit_cast<uint32_t>(value);
    const uint32_t magnitude = wide & 0x7FFFFFFFU;
    uint32_t narrow = 0;
    if (magnitude >= 0x47800000U) {  // 65536 and up, infinity or NaN.
      narrow = magnitude > 0x7F800000U ? 0x7E00U : 0x7C00U;
    } else if (magnitude < 0x38800000U) {
      // Subnormal: the last place of 0.5 is 2^-24, so adding it makes the hardware round.
      narrow = std::bit_cast<uint32_t>(std::bit_cast<float>(magnitude) + 0.5F) - 0x3F000000U;
    } else {
      narrow = (magnitude - 0x38000000U + 0xFFFU + ((magnitude >> 13) & 1U)) >> 13;
    }
    bits = static_cast<uint16_t>(narrow | ((wide >> 16) & 0x8000U));
  }

  explicit operator float() const {
    const uint32_t magnitude = bits & 0x7FFFU;
    uint32_t wide = (magnitude << 13) + 0x38000000U;
    if (magnitude >= 0x7C00U) wide |= 0x7F800000U;
    if (magnitude < 0x400U)
      wide = std::bit_cast<uint32_t>(static_cast<float>(magnitude) * 0x1p-24F);
    return std::bit_cast<float>(wide | ((bits & 0x8000U) << 16));
  }
};

struct BFloat16 {
  uint16_t bits;

  BFloat16() = default;
  explicit BFloat16(double value) : BFloat16(RoundToOdd(value)) {}
  explicit BFloat16(float value) {
    const auto wide = std::bit_cast<uint32_t>(value);
    const uint32_t rounded = wide + 0x7FFFU + ((wide >> 16) & 1U);
    bits = static_cast<uint16_t>((std::isnan(value) ? wide | 0x400000U : rounded) >> 16);
  }

  explicit operator float() const { return std::bit_cast<float>(uint32_t{bits} << 16); }
};

}  // namespace keyrail
