// What the host and the kernel `Map` agree on. It is both C++ and the kernel language.
#pragma once

#include <cstdint>

namespace keyrail::codegen {

// How an operand's elements lie along the innermost axis.
enum Access : uint8_t {
  kStridedAccess,
  kDenseAccess,      // Side by side. If a thread takes a pack, one access moves it.
  kFixedAccess,      // They are all the same one.
  kScatteredAccess,  // A pack may span rows, so each has to be found anew.
  kInPlaceAccess,    // They are those of the first result, which is dense.
};

// The places in the `settings` of one operator's `Compute`.
enum MapSetting : uint8_t {
  kFormulaSetting,
  kTruthSetting,    // Whether operands count only as zero or not.
  kNumbersSetting,  // Bit k: operand k is in `numbers`, at words 2k and 2k + 1.
  kResultSetting,   // A dtype, as are the three that follow it, of the operands.
};

// In place of a row of the pointwise table: the operand's bits, unchanged.
inline constexpr int kBitsFormula = -2;

}  // namespace keyrail::codegen
