// Single elements of any dtype in host memory.
#pragma once

#include <complex>
#include <cstring>
#include <limits>
#include <type_traits>

#include "keyrail/sdk/dtype.h"
#include "keyrail/sdk/float8.h"
#include "keyrail/sdk/half.h"
#include "keyrail/sdk/value.h"

namespace keyrail {

template <typename T>
inline constexpr bool kIsHalf = std::is_same_v<T, Float16> || std::is_same_v<T, BFloat16>;
template <typename T>
inline constexpr bool kIsFloat8 = std::is_same_v<T, Float8E4M3FN> || std::is_same_v<T, Float8E5M2>;
template <typename T>
inline constexpr bool kIsComplex =
    std::is_same_v<T, std::complex<float>> || std::is_same_v<T, std::complex<double>>;

[[noreturn]] inline void RefuseDType(KrDType dtype) {
  if (!IsDType(dtype)) Fail(KR_ERROR_TYPE, "there is no dtype number ", dtype);
  Fail(KR_ERROR_TYPE, "the dtype ", DTypeName(dtype), " is not supported");
}

// Calls `body.operator()<T>()` with the dtype's C++ type: pass `[&]<typename T>() { ... }`.
// It refuses the float8 types, so that code that computes is not compiled for them.
template <typename Body>
decltype(auto) VisitDType(KrDType dtype, Body&& body) {
  // clang-format off
  switch (dtype) {
    case KR_DTYPE_BOOL: return body.template operator()<bool>();
    case KR_DTYPE_INT8: return body.template operator()<int8_t>();
    case KR_DTYPE_INT16: return body.template operator()<int16_t>();
    case KR_DTYPE_INT32: return body.template operator()<int32_t>();
    case KR_DTYPE_INT64: return body.template operator()<int64_t>();
    case KR_DTYPE_UINT8: return body.template operator()<uint8_t>();
    case KR_DTYPE_UINT16: return body.template operator()<uint16_t>();
    case KR_DTYPE_UINT32: return body.template operator()<uint32_t>();
    case KR_DTYPE_UINT64: return body.template operator()<uint64_t>();
    case KR_DTYPE_FLOAT16: return body.template operator()<Float16>();
    case KR_DTYPE_BFLOAT16: return body.template operator()<BFloat16>();
    case KR_DTYPE_FLOAT32: return body.template operator()<float>();
    case KR_DTYPE_FLOAT64: return body.template operator()<double>();
    case KR_DTYPE_COMPLEX64: return body.template operator()<std::complex<float>>();
    case KR_DTYPE_COMPLEX128: return body.template operator()<std::complex<double>>();
    default: RefuseDType(dtype);
  }
  // clang-format on
}

// The same with the float8 types, for code that only stores or converts.
template <typename Body>
decltype(auto) VisitStoredDType(KrDType dtype, Body&& body) {
  if (dtype == KR_DTYPE_FLOAT8_E4M3FN) return body.template operator()<Float8E4M3FN>();
  if (dtype == KR_DTYPE_FLOAT8_E5M2) return body.template operator()<Float8E5M2>();
  return VisitDType(dtype, body);
}

// Converts as `astype` does. A real type takes a complex number's real part. A float truncates to
// the nearest integer that the type holds, and NaN to 0. An integer wraps.
template <typename To, typename From>
To ConvertElement(From from) {
  if constexpr (std::is_same_v<To, From>) {
    return from;
  } else if constexpr (kIsHalf<From> || kIsFloat8<From>) {
    return ConvertElement<To>(static_cast<float>(from));
  } else if constexpr (std::is_same_v<To, bool>) {
    return from != From(0);
  } else if constexpr (kIsComplex<To> && kIsComplex<From>) {
    return To(from);
  } else if constexpr (kIsComplex<From>) {
    return ConvertElement<To>(from.real());
  } else if constexpr (kIsComplex<To>) {
    return To(static_cast<typename To::value_type>(from));
  } else if constexpr (kIsHalf<To> || kIsFloat8<To>) {
    return To(static_cast<std::conditional_t<std::is_same_v<From, float>, float, double>>(from));
  } else if constexpr (std::is_integral_v<To> && std::is_floating_point_v<From>) {
    using Limits = std::numeric_limits<To>;
    if (from >= static_cast<From>(Limits::max())) return Limits::max();
    if (from > static_cast<From>(Limits::min())) return static_cast<To>(from);
    return from < 0 ? Limits::min() : To{0};
  } else {
    return static_cast<To>(from);
  }
}

// `number` is a bool, an int, a uint, a float or a complex.
template <typename T>
T NumberAs(const KrValue& number) {
  if (number.tag == KR_FLOAT) return ConvertElement<T>(number.as.f);
  if (number.tag == KR_UINT) return ConvertElement<T>(number.as.u);
  if (number.tag != KR_COMPLEX) return ConvertElement<T>(number.as.i);
  return ConvertElement<T>(std::complex<double>(number.as.parts[0], number.as.parts[1]));
}

// The address need not be aligned.
inline void StoreElement(const KrValue& number, KrDType dtype, void* address) {
  VisitStoredDType(dtype, [&]<typename T>() {
    const T element = NumberAs<T>(number);
    std::memcpy(address, &element, sizeof(element));
  });
}

inline Value LoadElement(KrDType dtype, const void* address) {
  return VisitStoredDType(dtype, [&]<typename T>() {
    // A foreign bool may hold any byte.
    std::conditional_t<std::is_same_v<T, bool>, uint8_t, T> element;
    std::memcpy(&element, address, sizeof(element));
    if constexpr (std::is_same_v<T, bool>) {
      return Value::Adopt(kr_bool(element));
    } else if constexpr (kIsComplex<T>) {
      const double parts[] = {element.real(), element.imag()};
      return Value::Copy(kr_complex(parts));
    } else if constexpr (std::is_same_v<T, uint64_t>) {
      return Value::Adopt(kr_uint(element));
    } else if constexpr (std::is_integral_v<T>) {
      return Value::Adopt(kr_int(element));
    } else {
      return Value::Adopt(kr_float(ConvertElement<double>(element)));
    }
  });
}

// Whether an integer dtype holds a KR_INT or KR_UINT exactly.
inline bool IntegerFits(const KrValue& number, KrDType dtype) {
  if (number.tag == KR_UINT) return dtype == KR_DTYPE_UINT64;
  const int bits = ItemSize(dtype) * 8;
  if (KindOf(dtype) == Kind::kUnsigned) {
    return number.as.i >= 0 && (bits == 64 || number.as.i >> bits == 0);
  }
  return number.as.i >> (bits - 1) == 0 || number.as.i >> (bits - 1) == -1;
}

}  // namespace keyrail
