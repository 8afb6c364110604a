// The three transforms of Winograd's F(2x2, 3x3), which computes a 2x2 tile of a 3x3 correlation
// from 16 products where the definition has 36. They only add and halve, so every instruction set
// gives the same bits.
#pragma once

#include <cstdint>

namespace keyrail::loops::winograd {

inline constexpr int kPoints = 16;
// Each of these may read and write this many elements past the end of a run or of a row.
inline constexpr int64_t kSlack = 32;

// A run for each of the points, `gap` elements apart, with an element for each filter or tile.
struct Runs {
  float* first;
  int64_t gap;
};

// Rows of an image, `stride` elements apart, under `down` by `across` tiles.
struct Band {
  float* first;
  int64_t stride;
  int64_t down;
  int64_t across;
};

// From `count` dense filters, past which it reads nothing.
void TransformFilters(Runs to, const float* filters, int64_t count);
// The band has two more rows and columns than its tiles cover.
void TransformInputs(Runs to, Band from);
// Adds `bias`. Returns whether all that it wrote is finite, the slack included.
bool TransformOutputs(Band to, Runs from, float bias);

}  // namespace keyrail::loops::winograd
