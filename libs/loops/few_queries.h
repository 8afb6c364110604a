// Attention of a few queries to a stretch of keys, as when a language model generates a token.
#pragma once

#include "libs/loops/matrix.h"

namespace keyrail::loops {

inline constexpr int64_t kMostKeysAtOnce = 128;

// All the matrices have dense rows. Keys and values are float32 or a half type, which is widened in
// registers, and their widths are multiples of 16. The others are float32.
struct Stretch {
  Matrix queries;
  Matrix keys;
  Matrix values;
  float scale;
  // What to add to the scores, with room for kMostKeysAtOnce in each row. It is overwritten.
  Matrix scores;
  // For each query: the sum of the values times exp(score - largest), then the sum of those
  // weights, and then the largest score.
  Matrix sums;
};

// Values beyond the last key have no weight, but make the sums NaN if they are not finite.
void AttendToStretch(const Stretch& stretch);

}  // namespace keyrail::loops
