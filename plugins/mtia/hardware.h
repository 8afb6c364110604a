// The figures of the simulated accelerator. docs/mtia.md says which are published and which ours.
#pragma once

#include <cstdint>

#include "keyrail/keyrail.h"

namespace keyrail::mtia {

inline constexpr char kDevice[] = "mtia";

// Published for MTIA 2i (ISCA 2025).
inline constexpr int64_t kGridSide = 8;
inline constexpr int64_t kProcessingElements = kGridSide * kGridSide;
inline constexpr double kCyclesPerSecond = 1.35e9;
inline constexpr int64_t kLocalBytes = 384 << 10;
inline constexpr uint64_t kSramBytes = 256 << 20;
inline constexpr double kSramBytesPerSecond = 2.7e12;
inline constexpr double kLpddrBytesPerSecond = 204.8e9;
inline constexpr double kHostLinkBytesPerSecond = 32e9;
inline constexpr double kHalfMatrixRate = 177e12;
inline constexpr double kInt8MatrixRate = 354e12;
inline constexpr double kSimdRate = 5.5e12;

// Our assumptions.
inline constexpr double kLaunchCycles = 1350;
inline constexpr double kPeerLinkBytesPerSecond = kHostLinkBytesPerSecond;
inline constexpr int64_t kMatrixBlock = 32;  // A matrix engine works on whole squares of this side.
inline constexpr uint64_t kDefaultCapacity = uint64_t{64} << 30;
inline constexpr int kDefaultDevices = 2;
inline constexpr int kMaxDevices = 64;

inline constexpr uint64_t kFloatDTypes = KR_DTYPE_BIT(KR_DTYPE_FLOAT16) |
                                         KR_DTYPE_BIT(KR_DTYPE_BFLOAT16) |
                                         KR_DTYPE_BIT(KR_DTYPE_FLOAT32);
// Everything but float64, the complex types and float8.
inline constexpr uint64_t kNativeDTypes =
    KR_DTYPE_BIT(KR_DTYPE_FLOAT64) - KR_DTYPE_BIT(KR_DTYPE_BOOL);

constexpr bool IsNative(KrDType dtype) { return (kNativeDTypes & KR_DTYPE_BIT(dtype)) != 0; }

// Operations a second. We assume that the SIMD engines multiply what the matrix engines cannot.
constexpr double MatrixRate(KrDType dtype) {
  if (dtype == KR_DTYPE_INT8) return kInt8MatrixRate;
  return dtype == KR_DTYPE_FLOAT16 || dtype == KR_DTYPE_BFLOAT16 ? kHalfMatrixRate : kSimdRate;
}

}  // namespace keyrail::mtia
