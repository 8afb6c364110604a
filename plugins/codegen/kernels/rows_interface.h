// What the host and the kernels `Rows` and `ScanLines` agree on. It is both C++ and the kernel
// language.
#pragma once

#include <cstdint>

namespace keyrail::codegen {

// How the elements of one operand's runs lie.
enum RunAccess : uint8_t {
  kStridedRun,
  kDenseRun,      // Side by side. For a group of threads, also in whole packs that are aligned.
  kRaggedRun,     // Side by side, but a run may start anywhere, or be cut short.
  kFixedRun,      // They are all the same one.
  kScatteredRun,  // A run may go on past the end of the innermost axis.
};

// What a fold finds: a value, and an extra that goes with it.
enum RowFoldKind : uint8_t {
  kTotalFold,   // The terms joined by an operation. The extra is the fold's own business.
  kSearchFold,  // The largest or the smallest term, and the first column that has it.
  kPowersFold,  // The largest term, and the sum of `exp(term - largest)`.
};

// In place of a pass: a launch that makes all of them, as no row is split.
inline constexpr int kEveryPass = -1;
// The room for a value or an extra that one launch leaves for the next.
inline constexpr int kPartialBytes = 16;

// How many neighbouring elements a thread of a scan takes at a time.
inline constexpr int kScanRun = 8;
// How many neighbouring lines a processor scans at once.
inline constexpr int kScanWidth = 256;

}  // namespace keyrail::codegen
