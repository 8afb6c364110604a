// The loops of a network's layers, in float32, for images whose channels lie side by side. Each
// gives a block of results with a row for each pixel, and finishes it while it is in registers.
//
// Vectors run along the channels, of which there are at least kFewestCols. Where they do not come
// out even, the last vector overlaps the one before it, so results must not lie on any operand.
#pragma once

#include <cstdint>
#include <span>

#include "libs/loops/loops.h"

namespace keyrail::loops::tiles {

inline constexpr int64_t kFewestCols = 16;
inline constexpr int64_t kStrip = 64;  // The most columns that one product takes.

// data = clip(sum * scale + shift + residual, low, high). Strides count elements.
struct Output {
  float* data;
  int64_t stride;
  const float* scale;  // One for each column.
  const float* shift;
  const float* residual;  // Or null.
  int64_t residual_stride;
  float low;
  float high;

  Output From(int64_t row, int64_t col) const {
    const float* added = residual != nullptr ? residual + row * residual_stride + col : nullptr;
    return {data + row * stride + col, stride, scale + col, shift + col, added,
            residual_stride,           low,    high};
  }
};

// Rows of a matrix, `stride` elements apart.
struct Rows {
  const float* first;
  int64_t stride;
  int64_t count;
};

// Consecutive terms of every sum. They meet the next `length` rows of the weights.
struct Terms {
  int64_t offset;  // From the start of a row of the left operand.
  int32_t length;
  // The sum so far is put aside, since rounding errors grow with the length of a chain of sums.
  bool ends_chain;
};

struct Multiplication {
  std::span<const float* const> left;  // Where each row starts.
  std::span<const Terms> terms;        // The last one ends a chain.
  Rows weights;
  int64_t cols;
  float* partial;        // Room for kStrip sums for each row.
  bool resumes;          // Whether that holds the sums of earlier terms.
  const Output* output;  // Or null, to leave the sums in `partial`.
  Matrix upcoming;       // Weights to fetch meanwhile, with dense rows. It may be empty.
};

// A row of windows over an image that is given by the address of each pixel, padding included.
struct Windows {
  const float* const* pixels;
  int64_t count;
  int64_t cols;
  int64_t taps_down;
  int64_t taps_across;
  // Distances in `pixels`: from one window to the next, and from a tap to the one below or beside.
  int64_t stride;
  int64_t step_down;
  int64_t step_across;
};

// Winograd's F(4x4, 3x3) gives a tile of 4 by 4 results from 36 products, where the definition has
// 144. Each of those *points* has a matrix of its own.
inline constexpr int kTileSide = 4;
inline constexpr int kPatchSide = 6;
inline constexpr int kPoints = kPatchSide * kPatchSide;

struct Points {
  float* first;
  int64_t gap;  // From one point's matrix to the next.
};

struct TileLoops {
  int64_t cols_at_once;  // In the registers of a product.
  void (*multiply)(const Multiplication& job);
  // `sums` may be where the output goes.
  void (*finish)(const Output& output, Rows sums, int64_t cols);
  bool (*are_finite)(const float* numbers, int64_t count);
  // `weights` has a row for each tap.
  void (*weigh_windows)(const Output& output, const Windows& windows, Rows weights);
  void (*largest_of_windows)(const Output& output, const Windows& windows);

  // `patch` has the addresses of one tile's 6 by 6 pixels.
  void (*transform_patch)(Points to, const float* const* patch, int64_t cols);
  // `filters` are the rows of the first tap. Those that it writes are kStrip elements apart.
  void (*transform_filters)(Points to, Rows filters, int64_t tap_stride, int64_t cols);
  // Writes a tile whose pixels are kStrip elements apart. Returns whether all of it is finite.
  bool (*transform_sums)(float* to, int64_t row_stride, Points from, int64_t cols);
};

// Those for the instruction set of `loops`.
const TileLoops& TileLoopsLike(const Loops& loops);

void AddMultiplyLoops(int64_t target, TileLoops& loops);
void AddWindowLoops(int64_t target, TileLoops& loops);
void AddWinogradLoops(int64_t target, TileLoops& loops);

}  // namespace keyrail::loops::tiles
