// What the host and every kernel agree on. It is both C++ and the kernel language.
#pragma once

#include <cstdint>

namespace keyrail::codegen {

// The ABI's numbers.
// clang-format off
enum DType : uint8_t {
  kNoDType, kBool, kInt8, kInt16, kInt32, kInt64, kUInt8, kUInt16, kUInt32, kUInt64, kFloat16,
  kBFloat16, kFloat32, kFloat64, kComplex64, kComplex128, kFloat8E4M3FN, kFloat8E5M2,
};
// clang-format on

inline constexpr int kMaxRank = 8;
// The widest access to memory, which needs an address that is a multiple of its width.
inline constexpr int kPackBytes = 16;
// The shared memory that teams.h needs.
inline constexpr int kTeamBytesPerThread = 32;

// In place of a row of the pointwise table: any cheap one, chosen when the kernel runs.
inline constexpr int kAnyCheapFormula = -1;

}  // namespace keyrail::codegen
