// What the host and the kernels of products agree on. It is both C++ and the kernel language.
#pragma once

#include <cstdint>

namespace keyrail::codegen {

// A *factor* is a matrix of *lines*, each of which runs along the *depth* that the product sums:
// the rows of the left operand, or the columns of the right one.
enum FactorKind : uint8_t {
  kStridedFactor,
  kPatchFactor,  // A line is what one window of a convolution reads from an image.
  kByteCodeFactor,
  kNibbleCodeFactor,
};

// The places in a factor's hints.
enum FactorForm : uint8_t {
  kFactorKind,
  kFactorDType,       // For codes, that of the scales.
  kFactorOffsetType,  // The dtype of what is added to scaled codes.
  kFactorForms,
};

// The bits of a factor's order.
enum FactorOrder : uint8_t {
  kDeepOrder = 1,   // Neighbours in memory are in one line, and not across the lines.
  kDenseOrder = 2,  // They are side by side, and aligned if threads read packs.
};

// The places in a factor's numbers. Strides count bytes, or codes.
enum FactorMeasure : uint8_t {
  kLineStride,
  kDepthStride,  // For patches, from one channel to the next.
  kCodesInGroup,
  kGroupShift,  // The logarithm of that, or -1 if it is not whole.
  kTapsInWindow,
  kTapsInRow,
  kWindowsInRow,
  kImageAxes,  // From here on patches have each ImageMeasure of the rows, and then of the columns.
};

enum ImageMeasure : uint8_t {
  kImageSize,
  kImageStride,
  kWindowStride,
  kWindowDilation,
  kWindowPadding,
  kImageMeasures,
};

enum ProductMethod : uint8_t {
  kPlainMethod,     // A thread sums one result.
  kStreamedMethod,  // For few rows. It reads the right factor straight from memory.
  kTiledMethod,
  kSlicesMethod,  // Adds up the sums of slices of the depth, which an earlier launch has written.
};

// A sum takes about this many terms before it is added to the total, which keeps it accurate.
inline constexpr int kTermsAtOnce = 256;

// For one thread on its own: the rows that it keeps in registers, and the limits of its tile.
inline constexpr int kSliverRows = 6;
inline constexpr int kMostTileRows = 264;
inline constexpr int kMostTileBytes = 512;  // Of a row.
inline constexpr int kMostStreamedCols = 512;
inline constexpr int kMostPooledWindows = 64;

// A group of threads that shares a tile has this many of them along a row.
inline constexpr int kThreadsAcross = 16;
// The depth of a shared tile, times the rows or columns that each thread has.
inline constexpr int kSharedTileArea = 64;

// The places in attention's flags.
enum AttentionFlag : uint8_t {
  kIsCausal,
  kAddsFill,
  kSkipsHiddenKeys,  // Whether the scores that `kIsCausal` hides are always -inf.
  kZeroesBlindRows,
  kWritesLogTotals,
  kAttentionOrders,  // The FactorOrder of the queries, and then of the keys and the values.
};

// Attention's limits for one thread on its own.
inline constexpr int kMostHeadWidth = 256;
inline constexpr int kMostQueryBytes = 256;  // Of one element of each query in a block.
inline constexpr int kValuesOfLoneThread = 128;

}  // namespace keyrail::codegen
