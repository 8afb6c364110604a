// How `quantize` chooses a group's scale. The decomposition and every kernel follow these steps in
// float32, so that all give the same codes.
//
// 1. The peak is the group's first element of the largest magnitude.
// 2. Each divisor proposes the scale |peak| / divisor, rounded to float16. All but the first are
//    kept from kSmallestScale to kLargestScale. At 4 bits a positive peak makes them negative.
// 3. An element's code is element / scale, rounded to even and clipped, or 0 if the scale is 0.
// 4. A proposal's error is the sum of trunc(((element - code * scale) * units)^2), with
//    units = kUnitsPerStep / max(|peak| / first divisor, kSmallestStep). It is a sum of integers,
//    so the order of adding does not matter.
// 5. The first proposal with the least error wins. All but the first have kHandicap added for each
//    element. That is more than truncation can hide, so they win only if they are truly better.
#pragma once

#include <array>

namespace keyrail::quantized {

inline constexpr int kProposals = 8;
inline constexpr int kOperationsPerElement = 9 * kProposals;  // For estimates of cost.

struct Search {
  float lowest_code;
  float highest_code;
  // Whether the scale's sign is chosen to give the peak a negative code, of which there is one
  // more.
  bool is_signed;
  std::array<float, kProposals> divisors;  // The first is that of GGUF's Q4_0 or Q8_0.
};

// These keep the peak within 4% of its value. Divisors that clip it more lower the squared error
// further, but make a language model's predictions worse.
inline constexpr Search kFourBits = {-8, 7, true, {8, 7, 7.1F, 7.8F, 7.9F, 8.1F, 8.2F, 8.3F}};
inline constexpr Search kEightBits = {-127, 127, false, {127, 126, 125, 124, 123, 122, 121, 120}};

constexpr const Search& SearchFor(int bits) { return bits == 4 ? kFourBits : kEightBits; }

inline constexpr float kSmallestScale = 0x1p-24F;
inline constexpr float kLargestScale = 65504;
inline constexpr float kOverflowingScale = 65520;  // The least that float16 rounds to infinity.

// With these, one element's error is below 2^21.
inline constexpr float kUnitsPerStep = 128;
inline constexpr float kSmallestStep = 0x1p-20F;
inline constexpr int kHandicap = 2;

// An element is refused unless its magnitude is below this. Rounding can add a fourteenth to an
// element, and one that came as float16 has to fit that dtype again.
constexpr float LimitOf(const Search& search, bool was_float16) {
  return was_float16 ? 60000 : kOverflowingScale * search.divisors[0];
}
// The element takes the place of the braces.
inline constexpr char kRefusal[] =
    "the weights must be finite, and small enough for float16, but one is {}";

}  // namespace keyrail::quantized
