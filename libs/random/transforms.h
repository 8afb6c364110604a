// From random bits to numbers. T is float or double. Only operations that IEEE 754 rounds exactly
// are used, so every processor gives the same bits, provided that the compiler fuses no product
// with a sum (-ffp-contract=off). Generated kernels use this file too, so it keeps to the kernel
// language (docs/reference/kernel-language.md).
#pragma once

#include <cmath>
#include <type_traits>

#include "libs/random/philox.h"
#include "libs/random/traits.h"

namespace keyrail::random {

// How many elements one block gives.
template <typename T>
inline constexpr int kDrawsPerBlock = 16 / sizeof(T);

template <typename T>
inline constexpr int kFloatDigits = sizeof(T) == 4 ? 24 : 53;

template <typename T>
using SignedBitsOf = std::conditional_t<sizeof(T) == 4, int32_t, int64_t>;

// An element that needs more bits takes them from the block this much further on.
inline constexpr uint64_t kRetryStep = uint64_t(1) << 56;

// The top `digits` bits of an element's share of a block, as a fraction in [0, 1).
template <typename T>
T UnitFraction(PhiloxBlock block, int index, int digits) {
  const T scale = 1 / static_cast<T>(int64_t(1) << digits);
  // By way of a signed integer of T's width, which converts fastest.
  if constexpr (sizeof(T) == 4) {
    return static_cast<T>(static_cast<int32_t>(block.words[index] >> (32 - digits))) * scale;
  } else {
    return static_cast<T>(static_cast<int64_t>(WideWord(block, index) >> (64 - digits))) * scale;
  }
}

// 1 / kFirst + z / (kFirst + 2) + z² / (kFirst + 4) ... as far as T needs.
template <typename T, int kFirst>
T ArtanhSeries(T z) {
  if constexpr (kFirst == (sizeof(T) == 4 ? 9 : 21)) {
    return T(1) / kFirst;
  } else {
    return T(1) / kFirst + z * ArtanhSeries<T, kFirst + 2>(z);
  }
}

// For a normal, positive x.
template <typename T>
T PortableLog(T x) {
  using Word = SignedBitsOf<T>;
  const Word bits = BitCast<Word, T>(x);
  const Word least = BitCast<Word, T>(static_cast<T>(0.70710678118654752));
  // Scales x into [sqrt(1/2), sqrt(2)).
  const Word exponent = (bits - least) >> (kFloatDigits<T> - 1);
  const T scaled = BitCast<T, Word>(bits - exponent * (Word(1) << (kFloatDigits<T> - 1)));
  const T s = (scaled - 1) / (scaled + 1);
  return static_cast<T>(exponent) * static_cast<T>(0.69314718055994531) +
         2 * s * ArtanhSeries<T, 1>(s * s);
}

// With z = x², Taylor's series of cos(x) if kFirst is 1, and of sin(x) / x if it is 2.
template <typename T, int kFirst>
T CircularSeries(T z) {
  if constexpr (kFirst > (sizeof(T) == 4 ? 8 : 16)) {
    return 1;
  } else {
    return 1 - z * (T(1) / (kFirst * (kFirst + 1))) * CircularSeries<T, kFirst + 2>(z);
  }
}

// Box and Muller's transform, of two fractions in [0, 1) into two standard normal numbers.
template <typename T>
void NormalPair(T u, T v, T* pair) {
  using Word = std::conditional_t<sizeof(T) == 4, uint32_t, uint64_t>;
  constexpr int kSignPlace = 8 * sizeof(T) - 1;
  const T radius = std::sqrt(0 - 2 * PortableLog<T>(1 - u));
  const int quarters = (static_cast<int>(8 * v) + 1) / 2;
  const T angle = (4 * v - static_cast<T>(quarters)) * static_cast<T>(1.5707963267948966);
  const Word cosine = BitCast<Word, T>(CircularSeries<T, 1>(angle * angle));
  const Word sine = BitCast<Word, T>(angle * CircularSeries<T, 2>(angle * angle));
  // Turns the point by so many quarters. It works on the bits, since no branch could be predicted.
  const Word exchange = (cosine ^ sine) & (0 - Word(quarters & 1));
  pair[0] = radius * BitCast<T, Word>(cosine ^ exchange ^ (Word((quarters + 1) / 2) << kSignPlace));
  pair[1] = radius * BitCast<T, Word>(sine ^ exchange ^ (Word(quarters / 2) << kSignPlace));
}

// Each of the next three writes the kDrawsPerBlock elements of one block.

// `digits` are fewer than T's if the result will be narrowed: rounding must not reach 1.
template <typename T>
void UniformOfBlock(PhiloxBlock block, T low, T width, int digits, T* out) {
  KR_UNROLL
  for (int i = 0; i < kDrawsPerBlock<T>; ++i) {
    out[i] = low + width * UnitFraction<T>(block, i, digits);
  }
}

template <typename T>
void NormalOfBlock(PhiloxBlock block, T mean, T deviation, T* out) {
  KR_UNROLL
  for (int i = 0; i < kDrawsPerBlock<T>; i += 2) {
    NormalPair<T>(UnitFraction<T>(block, i, kFloatDigits<T>),
                  UnitFraction<T>(block, i + 1, kFloatDigits<T>), out + i);
  }
  KR_UNROLL
  for (int i = 0; i < kDrawsPerBlock<T>; ++i) out[i] = mean + deviation * out[i];
}

// Lemire's multiplication, which rejects the few values that would bias it. The block is the one at
// `position`. A `count` of 0 stands for 2^64.
inline void IntegersOfBlock(PhiloxBlock block, PhiloxState state, uint64_t position, uint64_t low,
                            uint64_t count, uint64_t* out) {
  for (int i = 0; i < kDrawsPerBlock<uint64_t>; ++i) {
    uint64_t bits = WideWord(block, i);
    uint64_t retry = position;
    while (bits * count < count && bits * count < (0 - count) % count) {
      retry += kRetryStep;
      bits = WideWord(Philox(state, retry), i);
    }
    out[i] = low + (count == 0 ? bits : HighProduct(bits, count));
  }
}

}  // namespace keyrail::random
