// Moving elements of any dtype between memory and a kernel's type T.
//
// Under NVRTC the settings are constants, so each switch on them leaves one case. The tests'
// stand-in for the driver compiles the same code once, with the settings in a variable.
#pragma once

#include <bit>
#include <type_traits>

#include "keyrail/sdk/half.h"
#include "plugins/cuda/kernels/complex.h"
#include "plugins/cuda/kernels/interface.h"

namespace keyrail::cuda {

#ifdef __CUDACC_RTC__
constexpr Settings kSettings = {KEYRAIL_SETTINGS};
#define KEYRAIL_UNROLL _Pragma("unroll")
#define KEYRAIL_INLINE __forceinline__
#define KEYRAIL_CHECK_ACCESS(address, nbytes)

// The hardware may drop the sign of a NaN.
KEYRAIL_INLINE float FromHalf(uint16_t bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return std::copysign(value, std::bit_cast<float>(uint32_t{bits} << 16));
}
KEYRAIL_INLINE uint16_t ToHalf(float value) {
  uint16_t bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  return bits | (std::bit_cast<uint32_t>(value) >> 16 & 0x8000);
}
#else
inline Settings kSettings;
#define KEYRAIL_UNROLL
#define KEYRAIL_INLINE inline

inline float FromHalf(uint16_t bits) { return static_cast<float>(std::bit_cast<Float16>(bits)); }
inline uint16_t ToHalf(float value) { return Float16(value).bits; }
#endif

// One access, of 1 to 16 bytes, at an address that is a multiple of that.
KEYRAIL_INLINE Bits Read(const char* address, int nbytes) {
  KEYRAIL_CHECK_ACCESS(address, nbytes);
  switch (nbytes) {
    case 1:
      return {*reinterpret_cast<const uint8_t*>(address), 0};
    case 2:
      return {*reinterpret_cast<const uint16_t*>(address), 0};
    case 4:
      return {*reinterpret_cast<const uint32_t*>(address), 0};
    case 8:
      return {*reinterpret_cast<const uint64_t*>(address), 0};
    default:
      return *reinterpret_cast<const Bits*>(address);
  }
}

KEYRAIL_INLINE void Write(char* address, int nbytes, Bits bits) {
  KEYRAIL_CHECK_ACCESS(address, nbytes);
  if (nbytes == 1) *reinterpret_cast<uint8_t*>(address) = static_cast<uint8_t>(bits.low);
  if (nbytes == 2) *reinterpret_cast<uint16_t*>(address) = static_cast<uint16_t>(bits.low);
  if (nbytes == 4) *reinterpret_cast<uint32_t*>(address) = static_cast<uint32_t>(bits.low);
  if (nbytes == 8) *reinterpret_cast<uint64_t*>(address) = bits.low;
  if (nbytes == 16) *reinterpret_cast<Bits*>(address) = bits;
}

// Brings one element of a pack to the front. What lies above it stays.
KEYRAIL_INLINE Bits Extract(Bits pack, int index, int size) {
  const int offset = index * size;
  return {(offset < 8 ? pack.low : pack.high) >> (offset % 8 * 8), pack.high};
}

// Into a pack that started as zeros.
KEYRAIL_INLINE void Insert(Bits& pack, int index, int size, Bits element) {
  const int offset = index * size;
  const uint64_t shifted = element.low << (offset % 8 * 8);
  pack.low |= offset < 8 ? shifted : 0;
  pack.high |= offset < 8 ? element.high : shifted;
}

// As `astype` does: floats truncate and saturate, with NaN as 0; integers wrap.
template <typename To, typename From>
KEYRAIL_INLINE To Convert(From from) {
  if constexpr (std::is_same_v<To, bool>) {
    return !(from == From(0));
  } else if constexpr (kIsComplexNumber<From> && !kIsComplexNumber<To>) {
    return Convert<To>(from.real());
  } else if constexpr (kIsComplexNumber<To> && !kIsComplexNumber<From>) {
    return To(static_cast<typename To::Part>(from));
  } else if constexpr (std::is_integral_v<To> && std::is_floating_point_v<From>) {
    constexpr bool kSigned = To(-1) < To(0);
    constexpr To kMax = To(~uint64_t{0} >> (64 - 8 * sizeof(To) + kSigned));
    constexpr To kMin = To(~kMax);
    if (from >= From(kMax)) return kMax;
    if (from > From(kMin)) return static_cast<To>(from);
    return from < 0 ? kMin : To(0);
  } else {
    return static_cast<To>(from);
  }
}

template <typename T>
KEYRAIL_INLINE T Decode(Bits bits, uint8_t dtype) {
  const auto single = [](uint64_t word) { return std::bit_cast<float>(uint32_t(word)); };
  // clang-format off
  switch (dtype) {
    case kBool: return Convert<T>(uint8_t(bits.low) != 0);
    case kInt8: return Convert<T>(int8_t(bits.low));
    case kInt16: return Convert<T>(int16_t(bits.low));
    case kInt32: return Convert<T>(int32_t(bits.low));
    case kInt64: return Convert<T>(int64_t(bits.low));
    case kUInt8: return Convert<T>(uint8_t(bits.low));
    case kUInt16: return Convert<T>(uint16_t(bits.low));
    case kUInt32: return Convert<T>(uint32_t(bits.low));
    case kUInt64: return Convert<T>(bits.low);
    case kFloat16: return Convert<T>(FromHalf(uint16_t(bits.low)));
    case kBFloat16: return Convert<T>(single(bits.low << 16));
    case kFloat32: return Convert<T>(single(bits.low));
    case kFloat64: return Convert<T>(std::bit_cast<double>(bits.low));
    case kComplex64: return Convert<T>(Complex<float>(single(bits.low), single(bits.low >> 32)));
    default: return Convert<T>(std::bit_cast<Complex<double>>(bits));
  }
  // clang-format on
}

// A float from which one rounding gives the nearest number of a half type.
template <typename T>
KEYRAIL_INLINE float BeforeHalf(T value) {
  if constexpr (std::is_same_v<T, float>) return value;
  return RoundToOdd(Convert<double>(value));
}

// The bits above the element are zero.
template <typename T>
KEYRAIL_INLINE Bits Encode(T value, uint8_t dtype) {
  // clang-format off
  switch (dtype) {
    case kBool: return {Convert<bool>(value), 0};
    case kInt8: return {uint8_t(Convert<int8_t>(value)), 0};
    case kInt16: return {uint16_t(Convert<int16_t>(value)), 0};
    case kInt32: return {uint32_t(Convert<int32_t>(value)), 0};
    case kInt64: return {uint64_t(Convert<int64_t>(value)), 0};
    case kUInt8: return {Convert<uint8_t>(value), 0};
    case kUInt16: return {Convert<uint16_t>(value), 0};
    case kUInt32: return {Convert<uint32_t>(value), 0};
    case kUInt64: return {Convert<uint64_t>(value), 0};
    case kFloat16: return {ToHalf(BeforeHalf(value)), 0};
    case kBFloat16: return {BFloat16(BeforeHalf(value)).bits, 0};
    case kFloat32: return {std::bit_cast<uint32_t>(Convert<float>(value)), 0};
    case kFloat64: return {std::bit_cast<uint64_t>(Convert<double>(value)), 0};
    case kComplex64: return {std::bit_cast<uint64_t>(Convert<Complex<float>>(value)), 0};
    default: return std::bit_cast<Bits>(Convert<Complex<double>>(value));
  }
  // clang-format on
}

// An element of input `k`.
template <typename T>
KEYRAIL_INLINE T DecodeInput(Bits bits, int k) {
  const uint8_t dtype = kSettings.in[k];
  return kSettings.truth != 0 ? Convert<T>(Decode<bool>(bits, dtype)) : Decode<T>(bits, dtype);
}

// These two are for contiguous tensors.
template <typename T>
KEYRAIL_INLINE T LoadInput(const char* first, int64_t index, int k = 0) {
  const int size = SizeOf(kSettings.in[k]);
  return DecodeInput<T>(Read(first + index * size, size), k);
}

template <typename T>
KEYRAIL_INLINE void StoreOutput(char* first, int64_t index, T value) {
  const int size = SizeOf(kSettings.out);
  Write(first + index * size, size, Encode(value, kSettings.out));
}

}  // namespace keyrail::cuda
